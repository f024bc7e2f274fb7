//! Keeping a sampler to the steps of recent policies.

use std::collections::VecDeque;

use super::view::LaneView;
use crate::batch::Number;
use crate::error::bail;
use crate::lane::{Copied, Flags, Lanes};
use crate::values::Values;
use crate::{DType, Result};

pub(crate) struct Staleness {
    leaf: usize,
    dtype: DType,
    pub lag: u64,
    /// The policy version: the one that the learner set last, or a later one that a writer stored
    /// and that was above `highest_stored`.
    pub version: Option<i64>,
    highest_stored: Option<i64>,
    /// The highest version that was left out as stale.
    pub highest_stale: Option<i64>,
    histories: Vec<LaneVersions>,
}

/// The versions of one lane's steps.
#[derive(Clone, Default)]
struct LaneVersions {
    /// Rising versions, each with its newest row. No later row has a lower one.
    versions: VecDeque<(i64, u64)>,
    /// The row up to which versions have been read.
    scanned: u64,
    /// The row after the newest stale step.
    fresh_from: u64,
}

impl Staleness {
    pub fn new(lanes: &Lanes, key: &str, lag: u64, views: usize) -> Result<Self> {
        let fits = |&leaf: &usize| {
            let field = &lanes.schema.leaves()[leaf].field;
            let is_integer =
                field.dtype.is_number() && !field.dtype.is_float() && !field.is_in_heap();
            is_integer && field.shape.is_empty() && !field.mutable
        };
        let Some(leaf) = lanes.schema.position(key).filter(fits) else {
            bail!(
                Schema,
                "staleness needs an immutable integer field, and the schema has none at {key:?}"
            )
        };
        let dtype = lanes.schema.leaves()[leaf].field.dtype;
        let histories = vec![LaneVersions::default(); views];
        let (version, highest_stored, highest_stale) = (None, None, None);
        Ok(Self { leaf, dtype, lag, version, highest_stored, highest_stale, histories })
    }

    /// The lowest version that is fresh.
    fn oldest(&self) -> i64 {
        self.version.map_or(i64::MIN, |version| version.saturating_sub_unsigned(self.lag))
    }

    /// Sets the version, and says whether that makes stale steps fresh again.
    pub fn set_version(&mut self, values: &Values, views: &[LaneView], version: i64) -> bool {
        // Read the stored versions first, so that they cannot raise the new one afterwards.
        (0..views.len()).for_each(|at| self.scan(values, at, &views[at]));
        self.version = Some(version);
        let revives = self.highest_stale >= Some(self.oldest());
        if revives {
            self.histories.fill(LaneVersions::default());
            self.highest_stale = None;
        }
        revives
    }

    /// Moves each view's first row past its newest stale step.
    pub fn narrow(&mut self, values: &Values, views: &mut [LaneView]) {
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

    /// Reads the versions of the steps that have entered the view at position `at`.
    fn scan(&mut self, values: &Values, at: usize, view: &LaneView) {
        const CHUNK: u64 = 4096;
        let lanes = &*values.lanes;
        let (history, size) = (&mut self.histories[at], self.dtype.size());
        for start in (history.scanned.max(view.first)..view.end).step_by(CHUNK as usize) {
            let rows = start..(start + CHUNK).min(view.end);
            let rows: Vec<_> =
                rows.filter(|&row| view.flags(lanes, row).intersects(Flags::STEP)).collect();
            let slots: Vec<_> = rows.iter().map(|&row| view.held.slot(row)).collect();
            let mut bytes = vec![0; slots.len() * size];
            values.gather_one(self.leaf, &slots, &mut bytes).expect("integers need no decoding");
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
