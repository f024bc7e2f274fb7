//! Keeping a sampler to the steps of recent policies.

use std::collections::VecDeque;

use super::view::View;
use crate::batch::Number;
use crate::error::bail;
use crate::lane::{Copied, Flags, Lanes};
use crate::{DType, Result};

pub(super) struct Staleness {
    leaf: usize,
    dtype: DType,
    lag: u64,
    /// The highest that the learner has set or a writer has stored.
    pub version: Option<i64>,
    histories: Vec<History>,
}

#[derive(Clone, Default)]
struct History {
    /// Rising versions, each with its newest row. No later row has a lower one.
    versions: VecDeque<(i64, u64)>,
    scanned: u64,
    /// The row after the newest stale step.
    fresh_from: u64,
}

impl Staleness {
    pub fn new(lanes: &Lanes, key: &str, lag: u64, views: usize) -> Result<Self> {
        let fits = |&leaf: &usize| {
            let field = &lanes.schema.leaves()[leaf].field;
            let is_integer = field.dtype.is_number() && !field.dtype.is_float();
            is_integer && field.shape.is_empty() && !field.mutable
        };
        let Some(leaf) = lanes.schema.position(key).filter(fits) else {
            bail!(
                Schema,
                "staleness needs an immutable integer field, and the schema has none at {key:?}"
            )
        };
        let dtype = lanes.schema.leaves()[leaf].field.dtype;
        Ok(Self { leaf, dtype, lag, version: None, histories: vec![History::default(); views] })
    }

    /// Moves each view's first row past its newest stale step.
    pub fn apply(&mut self, lanes: &Lanes, views: &mut [View]) {
        (0..views.len()).for_each(|at| self.scan(lanes, at, &views[at]));
        let oldest =
            self.version.map_or(i64::MIN, |version| version.saturating_sub_unsigned(self.lag));
        for (history, view) in self.histories.iter_mut().zip(views) {
            let is_past = |&&(version, row): &&(i64, u64)| version < oldest || row < view.first;
            while let Some(&(_, row)) = history.versions.front().filter(is_past) {
                history.fresh_from = row + 1;
                history.versions.pop_front();
            }
            view.first = view.first.max(history.fresh_from).min(view.end);
        }
    }

    fn scan(&mut self, lanes: &Lanes, at: usize, view: &View) {
        const CHUNK: u64 = 4096;
        let (history, size) = (&mut self.histories[at], self.dtype.size());
        for start in (history.scanned.max(view.first)..view.end).step_by(CHUNK as usize) {
            let rows = start..(start + CHUNK).min(view.end);
            let rows: Vec<_> =
                rows.filter(|&row| view.flags(lanes, row).has(Flags::STEP)).collect();
            let slots: Vec<_> = rows.iter().map(|&row| view.window.slot(row)).collect();
            let mut bytes = vec![0; slots.len() * size];
            lanes.strip(self.leaf).gather(&slots, &mut bytes);
            let copied = Copied::now();
            for (row, bytes) in rows.into_iter().zip(bytes.chunks_exact(size)) {
                let Number::Int(version) = Number::read(self.dtype, bytes) else { continue };
                if view.lane(lanes).was_intact(row, copied) {
                    let version = i64::try_from(version).unwrap_or(i64::MAX);
                    let lower = history.versions.partition_point(|&(older, _)| older < version);
                    history.versions.truncate(lower);
                    history.versions.push_back((version, row));
                    self.version = self.version.max(Some(version));
                }
            }
        }
        history.scanned = view.end;
    }
}
