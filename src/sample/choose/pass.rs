//! The items of one pass, named by their rows so that no change to the buffer renumbers them.

use crate::Result;
use crate::batch::memory;
use crate::error::ensure;
use crate::sample::eligible::{ItemPool, Pick};
use crate::sample::stored::{StoredPass, StoredRun};

/// Anchors a stride apart: the position of their lane's view, the first one's row, and how many.
/// A run without a view stands for items that are gone, so that the others keep their ranks.
type PassRun = (Option<u32>, u64, u64);

#[derive(Default)]
pub(crate) struct PassItems {
    /// Lane after lane, oldest first.
    runs: Vec<PassRun>,
    /// For each run, the items up to and including its own.
    totals: Vec<u64>,
    stride: u64,
    /// For each view, the row after the newest anchor that was considered.
    ends: Vec<u64>,
    /// Whether it comes from a state, and so may name rows that anchor nothing in this buffer.
    is_loaded: bool,
}

impl PassItems {
    fn new(pool: &ItemPool) -> Self {
        Self { stride: pool.rule.stride(), ..Self::default() }
    }

    /// Every item in the indexes.
    pub fn all(pool: &ItemPool) -> Result<Self> {
        let mut items = Self::new(pool);
        pool.all_items()
            .try_for_each(|it| items.push((Some(it.first.view), it.first.row, it.count)))?;
        Ok(items)
    }

    /// The items that the filter allows. What `earlier` left out is not looked at again, so a pass
    /// takes time in proportion to the items that are left.
    pub fn allowed(pool: &ItemPool, earlier: Option<&Self>) -> Result<Self> {
        let mut items = Self::new(pool);
        let mut kept = earlier.map_or(&[][..], |earlier| &earlier.runs).iter().peekable();
        for (view, index) in (0..).zip(&pool.indexes) {
            let end = earlier.map_or(0, |earlier| earlier.ends[view as usize]);
            let old = std::iter::from_fn(|| kept.next_if(|run| run.0 == Some(view)));
            for (row, count) in old.map(|run| (run.1, run.2)).chain(index.runs_from(end)) {
                for row in (0..count).map(|at| row + at * pool.rule.stride()) {
                    if !index.has_dropped(row) && pool.draws_left(Pick { view, row }) > 0 {
                        items.push((Some(view), row, 1))?;
                    }
                }
            }
            items.ends.push(index.len().checked_sub(1).map_or(end, |last| index.row(last) + 1));
        }
        Ok(items)
    }

    fn push(&mut self, (view, row, count): PassRun) -> Result<()> {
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

    pub fn stored(&self) -> Vec<StoredRun> {
        self.runs.clone()
    }

    /// The item with this rank, if it is still in the index.
    #[inline]
    pub fn pick(&self, pool: &ItemPool, rank: usize) -> Option<Pick> {
        let at = self.totals.partition_point(|&total| total <= rank as u64);
        let (view, first, count) = self.runs[at];
        let row = first + (rank as u64 + count - self.totals[at]) * self.stride;
        let index = &pool.indexes[view? as usize];
        let is_eligible = if self.is_loaded { index.holds(row) } else { !index.has_dropped(row) };
        is_eligible.then_some(Pick { view: view?, row })
    }
}

impl StoredPass {
    /// The pass's items, if one had begun. Those from a view's `shared` row on are gone.
    pub fn items(&self, pool: &ItemPool, shared: &[u64]) -> Result<Option<PassItems>> {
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
    fn first_release_runs(&self, pool: &ItemPool, shared: &[u64]) -> Result<Vec<PassRun>> {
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
