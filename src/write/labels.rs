//! The labels that `read` gives each row: `id`, `lane`, `episode` and `step`.
//!
//! When such rows are written again, their labels show where a new episode starts. Observations
//! alone cannot show it, because an episode often starts where the one before it was cut.

use crate::Value;
use crate::batch::Number;

/// The keys of the labels. A writer accepts them, and never stores them.
const KEYS: [&str; 4] = ["id", "lane", "episode", "step"];

/// The values of a call under [`KEYS`].
#[derive(Default)]
pub(super) struct LabelColumns<'a>([Option<Value<'a>>; 4]);

impl<'a> LabelColumns<'a> {
    pub fn takes(key: &str) -> bool {
        KEYS.contains(&key)
    }

    pub fn set(&mut self, key: &str, value: Value<'a>) {
        if let Some(at) = KEYS.iter().position(|&own| own == key) {
            self.0[at] = Some(value).filter(|value| value.dtype.is_number());
        }
    }

    /// The labels of one of `rows` rows. A column without exactly one number a row is ignored.
    pub fn of(&self, row: usize, rows: usize) -> RowLabels {
        let [id, lane, episode, step] = self.0.each_ref().map(|value| {
            let value = value.as_ref().filter(|it| it.bytes.len() == rows * it.dtype.size())?;
            let size = value.dtype.size();
            Some(Number::read(value.dtype, &value.bytes[row * size..][..size]).as_f64())
        });
        RowLabels { has_id: id.is_some(), lane, episode, step }
    }
}

/// The labels that one row came with.
#[derive(Clone, Copy, Default)]
pub(super) struct RowLabels {
    has_id: bool,
    lane: Option<f64>,
    episode: Option<f64>,
    step: Option<f64>,
}

impl RowLabels {
    /// Whether this row may be the step after `before` in one episode.
    pub fn may_follow(&self, before: &Self) -> bool {
        let differ = |a: Option<f64>, b: Option<f64>| a.zip(b).is_some_and(|(a, b)| a != b);
        // Without an id, `step` may be the caller's own counter, which need not rise by one.
        let skips = self.has_id && differ(self.step, before.step.map(|step| step + 1.0));
        !(self.step == Some(0.0)
            || skips
            || differ(self.lane, before.lane)
            || differ(self.episode, before.episode))
    }
}
