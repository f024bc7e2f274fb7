//! A lane's anchors. Keeping them up to date takes work for each episode, and none for each row.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::rule::{EpisodeEnd, Rule};
use super::selection::Selection;
use super::view::{LaneView, Pick};
use crate::lane::{Flags, Lanes};
use crate::segment::prefetch;

/// `count` anchors from `row` on, each a stride after the one before.
#[derive(Clone, Copy)]
struct AnchorRun {
    row: u64,
    count: u64,
    /// How many anchors came before this run, with those that have left the index.
    rank: u64,
}

/// `count` items, a stride apart, that have entered or left the index. Items of which the filter
/// has changed its mind are reported as entering again.
#[derive(Clone, Copy)]
pub(crate) struct ItemChange {
    pub entered: bool,
    pub first: Pick,
    pub count: u64,
}

#[derive(Default)]
pub(crate) struct ItemIndex {
    runs: VecDeque<AnchorRun>,
    /// The ranks of the oldest anchor, and after the newest.
    first_rank: u64,
    end_rank: u64,
    /// Every row below this one is known to be an anchor, or never to become one.
    decided: u64,
    stride: u64,
    /// The view's bounds, the lane's end and whether it was cut, at the last refresh.
    seen: (u64, u64, u64, bool),
    /// The last row and the length of the newest episode that was wanted but outgrew the lane.
    pub outgrown: Option<(u64, u64)>,
}

/// The anchors in so many rows, of which the first is one. A vector step costs each lane several of
/// these, and most units can do without the division.
#[inline(always)]
fn anchors_in(rows: u64, stride: u64) -> u64 {
    if stride < 2 { rows } else { rows.div_ceil(stride) }
}

impl ItemIndex {
    pub fn new(rule: &Rule) -> Self {
        Self { stride: rule.stride(), ..Self::default() }
    }

    #[inline]
    pub fn len(&self) -> u64 {
        self.end_rank - self.first_rank
    }

    /// The row of the anchor that has `older` anchors before it. `older` must be below `len`.
    #[inline]
    pub fn row(&self, older: u64) -> u64 {
        let rank = self.first_rank + older;
        let run = self.runs[self.runs.partition_point(|run| run.rank <= rank) - 1];
        run.row + (rank - run.rank) * self.stride
    }

    /// How many anchors lie below `row`.
    pub fn below(&self, row: u64) -> u64 {
        self.runs.partition_point(|run| run.row < row).checked_sub(1).map_or(0, |last| {
            let run = self.runs[last];
            run.rank - self.first_rank + anchors_in(row - run.row, self.stride).min(run.count)
        })
    }

    /// Every row below this one is an anchor, or will never be one.
    pub fn decided(&self) -> u64 {
        self.decided
    }

    /// Whether `row` is an anchor.
    pub fn holds(&self, row: u64) -> bool {
        self.below(row + 1) > self.below(row)
    }

    /// Whether a former anchor has left. Anchors leave oldest first, so one comparison tells.
    #[inline]
    pub fn has_dropped(&self, row: u64) -> bool {
        self.runs.front().is_none_or(|oldest| row < oldest.row)
    }

    /// The anchors from `first` on, as the row and the count of each run.
    pub fn runs_from(&self, first: u64) -> impl Iterator<Item = (u64, u64)> {
        let start = self.runs.partition_point(|run| run.row < first).saturating_sub(1);
        self.runs.range(start..).filter_map(move |run| {
            let skipped = anchors_in(first.saturating_sub(run.row), self.stride);
            (skipped < run.count).then(|| (run.row + skipped * self.stride, run.count - skipped))
        })
    }

    /// Asks for the runs that a refresh changes.
    #[inline]
    pub fn prefetch(&self) {
        [self.runs.front(), self.runs.back()].into_iter().flatten().for_each(prefetch);
    }

    /// Catches up with `view`, and reports each run that entered (true) or left, as row and count.
    #[inline]
    pub fn refresh(
        &mut self,
        lanes: &Lanes,
        (rule, selection): (&Rule, Option<&Selection>),
        view: &LaneView,
        mut report: impl FnMut(bool, u64, u64),
    ) {
        let seen = (view.first, view.end, view.held.end, view.held.cut);
        if std::mem::replace(&mut self.seen, seen) != seen {
            let lowest = rule.lowest_anchor(lanes, view);
            self.drop_below(lowest, |row, count| report(false, row, count));
            self.decided = self.decided.max(lowest);
            for (row, count) in self.scan(lanes, rule, view).into_iter().rev() {
                let mut enter = |row, count| {
                    self.push(row, count);
                    report(true, row, count);
                };
                match selection {
                    Some(selection) => selection.split(rule, view, (row, count), enter),
                    None => enter(row, count),
                }
            }
        }
    }

    fn drop_below(&mut self, lowest: u64, mut report: impl FnMut(u64, u64)) {
        while let Some(run) = self.runs.front_mut().filter(|run| run.row < lowest) {
            let gone = anchors_in(lowest - run.row, self.stride).min(run.count);
            report(run.row, gone);
            self.first_rank += gone;
            (run.row, run.count) = (run.row + gone * self.stride, run.count - gone);
            run.rank = self.first_rank;
            if run.count == 0 {
                self.runs.pop_front();
            }
        }
    }

    /// Finds the new anchors, newest first, hopping from each episode's end to the one before.
    ///
    /// Metadata that is being overwritten can only spoil anchors that are older still. A draw of
    /// those fails its check, and the next refresh drops them.
    fn scan(&mut self, lanes: &Lanes, rule: &Rule, view: &LaneView) -> SmallVec<[(u64, u64); 4]> {
        let (from, mut found) = (self.decided, SmallVec::new());
        let (mut end, mut undecided, mut later) = (view.end, view.end, 0);
        while end > from {
            let (last, slot) = (end - 1, view.held.slot(end - 1));
            let (flags, place) = (lanes.flags_at(slot), lanes.place_at(slot));
            if !flags.intersects(Flags::STEP) {
                end = end.saturating_sub(place.lead.max(1));
                continue;
            }
            let episode = EpisodeEnd { flags, place, is_final: view.is_final(lanes, last, flags) };
            let anchors = rule.anchors(&episode, &mut later);
            let row_of = |step: u64| (last + step).saturating_sub(place.step);
            let oldest_step = place.step.saturating_sub(last - from);
            let skipped = oldest_step.saturating_sub(anchors.steps.start);
            let start =
                anchors.steps.start.saturating_add(anchors_in(skipped, self.stride) * self.stride);
            if rule.begins_at_closing_row(&episode) {
                found.push((last, 1));
            }
            if rule.outgrows_lane(lanes, &episode) {
                self.outgrown = self.outgrown.max(Some((last, place.step + 1)));
            }
            if start < anchors.steps.end {
                found.push((row_of(start), anchors_in(anchors.steps.end - start, self.stride)));
            }
            if !anchors.settled {
                // If the episode ends here, its last step may anchor a sequence at the closing row.
                let latest = last + u64::from(!rule.has_closing_items());
                undecided = row_of(anchors.steps.end).min(latest);
            }
            end = last.saturating_sub(place.step + place.lead);
        }
        let newest = found.first().map_or(0, |&(row, count)| row + (count - 1) * self.stride + 1);
        self.decided = from.max(undecided).max(newest);
        found
    }

    fn push(&mut self, row: u64, count: u64) {
        match self.runs.back_mut() {
            Some(run) if run.row + run.count * self.stride == row => run.count += count,
            _ => self.runs.push_back(AnchorRun { row, count, rank: self.end_rank }),
        }
        self.end_rank += count;
    }
}
