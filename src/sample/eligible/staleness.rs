//! Keeping a sampler to the steps of recent policies. Each step is judged alone.
//!
//! Most stale steps are a lane's oldest. Those move the start of its view, and cost a draw nothing.
//! Only one that comes after a fresh step makes holes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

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
    /// The steps that were stale while they were in view, each counted once.
    pub stale_steps: u64,
    has_holes: bool,
    histories: Vec<LaneVersions>,
}

/// Neighbouring steps of one version, with the rows that lead into them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct VersionRun {
    version: i64,
    start: u64,
    end: u64,
}

/// The versions of one lane's steps.
#[derive(Clone, Default)]
struct LaneVersions {
    /// The runs that were fresh when they were last judged, lowest version first.
    fresh: BinaryHeap<Reverse<VersionRun>>,
    /// The start and the end of each stretch of stale rows that follows a fresh step.
    stale: BTreeMap<u64, u64>,
    /// The row up to which versions have been read, and the row after the last step among those.
    scanned: u64,
    judged: u64,
    /// Every step below this row is stale or gone.
    fresh_from: u64,
    /// A row and a version: steps below both were counted before the policy version fell.
    counted: (u64, i64),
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
        Ok(Self {
            leaf,
            dtype: lanes.schema.leaves()[leaf].field.dtype,
            lag,
            version: None,
            highest_stored: None,
            highest_stale: None,
            stale_steps: 0,
            has_holes: false,
            histories: vec![LaneVersions::default(); views],
        })
    }

    /// The lowest version that is fresh.
    fn oldest(&self) -> i64 {
        self.version.map_or(i64::MIN, |version| version.saturating_sub_unsigned(self.lag))
    }

    /// Sets the version, and says whether that makes stale steps fresh again.
    pub fn set_version(&mut self, values: &Values, views: &[LaneView], version: i64) -> bool {
        // Read the stored versions first, so that they cannot raise the new one afterwards.
        let judged: Vec<_> = self.histories.iter().map(|history| history.judged).collect();
        (0..views.len()).for_each(|at| self.scan(values, at, &views[at]));
        self.version = Some(version);
        let Some(highest) = self.highest_stale.filter(|&stale| stale >= self.oldest()) else {
            return false;
        };
        for (history, judged) in self.histories.iter_mut().zip(judged) {
            let counted = (judged, history.counted.1.max(highest + 1));
            *history = LaneVersions { counted, ..LaneVersions::default() };
        }
        (self.highest_stale, self.has_holes) = (None, false);
        true
    }

    /// Whether some stale step is still in a view.
    #[inline]
    pub fn has_holes(&self) -> bool {
        self.has_holes
    }

    /// Whether any of these rows of the view at position `at` is stale.
    #[inline]
    pub fn any_stale(&self, at: usize, rows: Range<u64>) -> bool {
        let stale = &self.histories[at].stale;
        stale.range(..rows.end).next_back().is_some_and(|(_, &end)| rows.start < end)
    }

    /// The first row from `row` on that is not stale, in the view at position `at`.
    pub fn first_fresh(&self, at: usize, row: u64) -> u64 {
        self.histories[at].stale.range(..=row).next_back().map_or(row, |(_, &end)| end.max(row))
    }

    /// Judges the steps, and moves each view's first row past the stale ones that it begins with.
    /// It reports the other rows that have become stale, with the position of their view.
    pub fn narrow(
        &mut self,
        values: &Values,
        views: &mut [LaneView],
        mut report: impl FnMut(u32, Range<u64>),
    ) {
        (0..views.len()).for_each(|at| self.scan(values, at, &views[at]));
        let (oldest, mut newly_stale) = (self.oldest(), Vec::new());
        self.has_holes = false;
        for (at, (history, view)) in self.histories.iter_mut().zip(views).enumerate() {
            while let Some(VersionRun { version, start, end }) = history.pop_below(oldest) {
                if end > view.first {
                    let counted = if version < history.counted.1 { history.counted.0 } else { 0 };
                    let is_step =
                        |&row: &u64| view.flags(&values.lanes, row).intersects(Flags::STEP);
                    let uncounted = start.max(view.first).max(counted)..end;
                    self.stale_steps += uncounted.filter(is_step).count() as u64;
                    self.highest_stale = self.highest_stale.max(Some(version));
                    history.mark_stale(start..end);
                    newly_stale.push(start..end);
                }
            }
            history.narrow(view);
            self.has_holes |= !history.stale.is_empty();
            let in_view = newly_stale.drain(..).filter(|rows| rows.start > view.first);
            in_view.for_each(|rows| report(at as u32, rows));
        }
    }

    /// Reads the versions of the steps that have entered the view at position `at`.
    fn scan(&mut self, values: &Values, at: usize, view: &LaneView) {
        const CHUNK: u64 = 4096;
        let lanes = &*values.lanes;
        let (history, size) = (&mut self.histories[at], self.dtype.size());
        let mut newest: Option<VersionRun> = None;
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
                    let (start, end) = (std::mem::replace(&mut history.judged, row + 1), row + 1);
                    match &mut newest {
                        Some(run) if run.version == version => run.end = end,
                        run => history
                            .fresh
                            .extend(run.replace(VersionRun { version, start, end }).map(Reverse)),
                    }
                    if Some(version) > self.highest_stored {
                        self.highest_stored = Some(version);
                        self.version = self.version.max(Some(version));
                    }
                }
            }
        }
        history.fresh.extend(newest.map(Reverse));
        history.scanned = view.end;
    }
}

impl LaneVersions {
    /// Takes out a run whose version is below `oldest`.
    fn pop_below(&mut self, oldest: i64) -> Option<VersionRun> {
        self.fresh.peek().filter(|run| run.0.version < oldest)?;
        self.fresh.pop().map(|run| run.0)
    }

    /// Joins the rows to their stale neighbours.
    fn mark_stale(&mut self, rows: Range<u64>) {
        let end = self.stale.remove(&rows.end).unwrap_or(rows.end);
        match self.stale.range_mut(..rows.start).next_back() {
            Some((_, earlier)) if *earlier == rows.start => *earlier = end,
            _ => _ = self.stale.insert(rows.start, end),
        }
    }

    /// Moves the view past the stale rows at its start, and forgets the rows before it.
    fn narrow(&mut self, view: &mut LaneView) {
        self.fresh_from = self.fresh_from.max(view.first);
        while let Some(rows) = self.stale.first_entry().filter(|it| *it.key() <= self.fresh_from) {
            self.fresh_from = self.fresh_from.max(rows.remove());
        }
        view.first = self.fresh_from.min(view.end);
        // Runs that leave the lane while they are fresh would otherwise pile up.
        if self.fresh.len() as u64 > 2 * view.rows() {
            self.fresh.retain(|run| run.0.end > view.first);
        }
    }
}
