//! Keeping a sampler to the steps of recent policies.

use std::collections::VecDeque;

use super::view::View;
use crate::batch::Number;
use crate::error::bail;
use crate::lane::{Copied, Flags, Lanes};
use crate::values::Values;
use crate::{DType, Result};

pub(super) struct Staleness {
    leaf: usize,
    dtype: DType,
    lag: u64,
    /// What the learner set last, or what a writer has stored since above `highest_stored`.
    pub version: Option<i64>,
    highest_stored: Option<i64>,
    /// The highest version that was left out as stale.
    highest_stale: Option<i64>,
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
        let histories = vec![History::default(); views];
        let (version, highest_stored, highest_stale) = (None, None, None);
        Ok(Self { leaf, dtype, lag, version, highest_stored, highest_stale, histories })
    }

    /// The lowest version that is fresh.
    fn oldest(&self) -> i64 {
        self.version.map_or(i64::MIN, |version| version.saturating_sub_unsigned(self.lag))
    }

    /// Sets the version, and says whether that makes stale steps fresh again.
    pub fn set_version(&mut self, values: &Values, views: &[View], version: i64) -> bool {
        // Versions that are already stored must not raise it again.
        (0..views.len()).for_each(|at| self.scan(values, at, &views[at]));
        self.version = Some(version);
        let revives = self.highest_stale >= Some(self.oldest());
        if revives {
            self.histories.fill(History::default());
            self.highest_stale = None;
        }
        revives
    }

    /// Why steps are left out, if any were.
    pub fn explain(&self) -> Option<String> {
        let (version, lag) = (self.highest_stale.and(self.version)?, self.lag);
        Some(format!("steps more than {lag} behind policy version {version} are stale"))
    }

    /// Moves each view's first row past its newest stale step.
    pub fn apply(&mut self, values: &Values, views: &mut [View]) {
        (0..views.len()).for_each(|at| self.scan(values, at, &views[at]));
        let oldest = self.oldest();
        for (history, view) in self.histories.iter_mut().zip(views) {
            let is_past = |&&(version, row): &&(i64, u64)| version < oldest || row < view.first;
            while let Some(&(version, row)) = history.versions.front().filter(is_past) {
                if version < oldest {
                    self.highest_stale = self.highest_stale.max(Some(version));
                }
                history.fresh_from = row + 1;
                history.versions.pop_front();
            }
            view.first = view.first.max(history.fresh_from).min(view.end);
        }
    }

    fn scan(&mut self, values: &Values, at: usize, view: &View) {
        const CHUNK: u64 = 4096;
        let lanes = &*values.lanes;
        let (history, size) = (&mut self.histories[at], self.dtype.size());
        for start in (history.scanned.max(view.first)..view.end).step_by(CHUNK as usize) {
            let rows = start..(start + CHUNK).min(view.end);
            let rows: Vec<_> =
                rows.filter(|&row| view.flags(lanes, row).intersects(Flags::STEP)).collect();
            let slots: Vec<_> = rows.iter().map(|&row| view.held.slot(row)).collect();
            let mut bytes = vec![0; slots.len() * size];
            values
                .gather_one(self.leaf, &slots, &mut bytes)
                .expect("plain numbers need no decoding");
            let copied = Copied::now();
            for (row, bytes) in rows.into_iter().zip(bytes.chunks_exact(size)) {
                let Number::Int(version) = Number::read(self.dtype, bytes) else { continue };
                if view.lane(lanes).was_intact(row, copied) {
                    let version = i64::try_from(version).unwrap_or(i64::MAX);
                    let lower = history.versions.partition_point(|&(older, _)| older < version);
                    history.versions.truncate(lower);
                    history.versions.push_back((version, row));
                    if Some(version) > self.highest_stored {
                        self.highest_stored = Some(version);
                        self.version = self.version.max(Some(version));
                    }
                }
            }
        }
        history.scanned = view.end;
    }
}
