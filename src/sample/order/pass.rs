//! The items of one pass, named by their rows so that no change to the buffer renumbers them.

use serde::{Deserialize, Serialize};

use super::Uses;
use crate::Result;
use crate::batch::memory;
use crate::error::ensure;
use crate::sample::pool::{Pick, Pool};

/// Anchors a stride apart: the position of their lane's view, the first one's row, and how many.
/// Without a view they are gone, and only keep the numbers of the others in place.
type Run = (Option<u32>, u64, u64);

#[derive(Default)]
pub(crate) struct PassItems {
    /// Lane after lane, oldest first.
    runs: Vec<Run>,
    /// For each run, the items up to and including its own.
    totals: Vec<u64>,
    stride: u64,
    /// For each view, the row after the newest anchor that was considered.
    ends: Vec<u64>,
    /// Whether it comes from a state, and so may name rows that anchor nothing in this buffer.
    is_loaded: bool,
}

impl PassItems {
    fn new(pool: &Pool) -> Self {
        Self { stride: pool.rule.stride(), ..Self::default() }
    }

    /// Every eligible item.
    pub(super) fn all(pool: &Pool) -> Result<Self> {
        let mut items = Self::new(pool);
        for (view, index) in (0..).zip(&pool.indexes) {
            index.runs_from(0).try_for_each(|(row, count)| items.push((Some(view), row, count)))?;
        }
        Ok(items)
    }

    /// The eligible items that have a use left. Of those that `earlier` considered, only its own
    /// can, so items that are used up cost nothing again.
    pub(super) fn unspent(pool: &Pool, uses: &Uses, earlier: Option<&Self>) -> Result<Self> {
        let mut items = Self::new(pool);
        let mut kept = earlier.map_or(&[][..], |earlier| &earlier.runs).iter().peekable();
        for (view, index) in (0..).zip(&pool.indexes) {
            let end = earlier.map_or(0, |earlier| earlier.ends[view as usize]);
            let old = std::iter::from_fn(|| kept.next_if(|run| run.0 == Some(view)));
            for (row, count) in old.map(|run| (run.1, run.2)).chain(index.runs_from(end)) {
                for row in (0..count).map(|at| row + at * pool.rule.stride()) {
                    if !index.has_dropped(row) && uses.allows(pool, Pick { view, row }) {
                        items.push((Some(view), row, 1))?;
                    }
                }
            }
            items.ends.push(index.len().checked_sub(1).map_or(end, |last| index.row(last) + 1));
        }
        Ok(items)
    }

    fn push(&mut self, (view, row, count): Run) -> Result<()> {
        let total = self.len() as u64 + count;
        match self.runs.last_mut().zip(self.totals.last_mut()) {
            _ if count == 0 => {}
            Some((last, end)) if last.0 == view && last.1 + last.2 * self.stride == row => {
                (last.2, *end) = (last.2 + count, total);
            }
            _ => {
                memory::reserve(&mut self.runs, 1)?;
                memory::reserve(&mut self.totals, 1)?;
                self.runs.push((view, row, count));
                self.totals.push(total);
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.totals.last().map_or(0, |&total| total as usize)
    }

    /// The item with this number, if it is still eligible.
    #[inline]
    pub(super) fn pick(&self, pool: &Pool, number: usize) -> Option<Pick> {
        let at = self.totals.partition_point(|&total| total <= number as u64);
        let (view, first, count) = self.runs[at];
        let row = first + (number as u64 + count - self.totals[at]) * self.stride;
        let index = &pool.indexes[view? as usize];
        let is_eligible = if self.is_loaded { index.holds(row) } else { !index.has_dropped(row) };
        is_eligible.then_some(Pick { view: view?, row })
    }
}

/// How far the passes have come, as a state stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredPass {
    pub epoch: u64,
    /// What the first release wrote in place of `runs`: for each lane, the row after the pass's
    /// newest item, and the number of its items.
    lanes: Option<Vec<(u64, u64)>>,
    /// Empty between passes.
    #[serde(default)]
    runs: Vec<Run>,
    pub seed: u64,
    pub done: usize,
}

impl StoredPass {
    pub(super) fn new(epoch: u64, items: Option<&PassItems>, seed: u64, done: usize) -> Self {
        let runs = items.map_or(Vec::new(), |items| items.runs.clone());
        Self { epoch, lanes: None, runs, seed, done }
    }

    pub(super) fn has_begun(&self) -> bool {
        !self.runs.is_empty()
    }

    /// The pass's items, if one had begun. Those from a view's `shared` row on are gone.
    pub(super) fn items(&self, pool: &Pool, shared: &[u64]) -> Result<Option<PassItems>> {
        let mut items = PassItems { is_loaded: true, ..PassItems::new(pool) };
        let mut room = pool.views.len() as u64 * pool.lanes.lane_capacity();
        for &(view, row, count) in self.runs.iter().chain(&self.first_release_runs(pool, shared)?) {
            let end = view.map_or(Some(&0), |view| shared.get(view as usize));
            ensure!(count <= room && end.is_some(), Schema, "{OTHER_SIZE}");
            room -= count;
            let held = end.map_or(0, |end| end.saturating_sub(row).div_ceil(items.stride));
            items.push((view, row, held.min(count)))?;
            items.push((None, 0, count.saturating_sub(held)))?;
        }
        Ok((items.len() > 0).then_some(items))
    }

    /// Finds the rows of a pass that was stored as counts, back from each lane's newest item.
    fn first_release_runs(&self, pool: &Pool, shared: &[u64]) -> Result<Vec<Run>> {
        let (lanes, mut runs) = (self.lanes.as_deref().unwrap_or_default(), Vec::new());
        ensure!(lanes.is_empty() || lanes.len() == pool.views.len(), Schema, "{OTHER_SIZE}");
        for ((view, index), &(end, items)) in (0..).zip(&pool.indexes).zip(lanes) {
            let shared = shared[view as usize];
            // Unless the lane is empty, counting back from a row that it lacks would shift the pass.
            ensure!(
                end <= shared || shared == 0,
                Schema,
                "the state is in a pass over rows that {} lacks; restore a snapshot that is no \
                 older than the state, or start without the state",
                pool.lanes.location()
            );
            let (below, stride) = (index.below(end), pool.rule.stride());
            runs.push((None, 0, items.saturating_sub(below)));
            let first =
                if items.min(below) > 0 { index.row(below - items.min(below)) } else { end };
            let held = index.runs_from(first).take_while(|&(row, _)| row < end);
            runs.extend(
                held.map(|(row, n)| (Some(view), row, n.min((end - row).div_ceil(stride)))),
            );
        }
        Ok(runs)
    }
}

const OTHER_SIZE: &str = "the state is for a buffer of another size";
