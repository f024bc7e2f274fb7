//! Passes over the items that were eligible when each began.

use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::pass::PassItems;
use super::{Generator, Totals};
use crate::batch::memory;
use crate::lane::Lane;
use crate::sample::eligible::{ItemPool, Pick};
use crate::sample::stored::StoredPass;
use crate::{Epochs, Result, host};

/// How far the passes have come.
#[derive(Clone, Default)]
pub(crate) struct PassProgress {
    /// Passes done.
    pub epoch: u64,
    /// The items of the current pass. None between passes.
    items: Option<Arc<PassItems>>,
    seed: u64,
    /// Items of the pass that were drawn, or were gone when their turn came.
    done: usize,
}

impl PassProgress {
    pub fn stored(&self) -> StoredPass {
        let runs = self.items.as_ref().map_or(Vec::new(), |items| items.stored());
        StoredPass { epoch: self.epoch, lanes: None, runs, seed: self.seed, done: self.done }
    }

    pub fn load(pool: &mut ItemPool, stored: &StoredPass, shared: &[u64]) -> Result<Self> {
        pool.next_draw();
        pool.refresh(|_| {});
        let items = stored.items(pool, shared)?.map(Arc::new);
        let done = if items.is_some() { stored.done } else { 0 };
        Ok(Self { epoch: stored.epoch, items, seed: stored.seed, done })
    }
}

#[derive(Default)]
pub(crate) struct EpochsChooser {
    shuffle: bool,
    /// The ranks of a pass's items as `order_seed` shuffles them. Empty without a shuffle.
    order: Vec<u32>,
    order_seed: u64,
    /// Where the filter makes holes, the items that it last allowed, and its `revivals` then.
    allowed: Option<(Arc<PassItems>, u64)>,
    warned: bool,
}

impl EpochsChooser {
    pub fn new(options: Epochs) -> Self {
        Self { shuffle: options.shuffle, ..Self::default() }
    }

    /// Adds up to `n` picks of one pass, moves `progress` past them, and gives that pass: none if
    /// the pass `within` has ended.
    pub fn choose(
        &mut self,
        pool: &mut ItemPool,
        generator: &mut Generator,
        progress: &mut PassProgress,
        (n, totals): (usize, &mut Totals),
        within: Option<u64>,
        picks: &mut Vec<Pick>,
    ) -> Result<Option<u64>> {
        pool.refresh(|_| {});
        // If all that was left of this pass is gone, a second round begins the next.
        while within.is_none_or(|epoch| epoch == progress.epoch) {
            let (epoch, is_new) = (progress.epoch, progress.items.is_none());
            if is_new {
                self.warn_of_overwritten_steps(pool)?;
                progress.seed = generator.next_u64();
            }
            let items = progress.items.take().map_or_else(|| self.list(pool), Ok)?;
            self.shuffle(items.len(), progress.seed)?;
            // An item that is gone or filtered out keeps its rank, and is skipped in its turn.
            let mut rest = (progress.done..items.len()).filter_map(|at| {
                let pick = items.pick(pool, self.order.get(at).map_or(at, |&it| it as usize))?;
                (pool.draws_left(pick) > 0).then_some((at, pick))
            });
            memory::reserve(picks, n.min(items.len()))?;
            let first_left = rest.find(|&(_, pick)| {
                let fits = picks.len() < n && totals.admits(pool, pick);
                picks.extend(fits.then_some(pick));
                !fits
            });
            match first_left {
                Some((at, _)) => (progress.done, progress.items) = (at, Some(items)),
                None => (progress.done, progress.epoch) = (0, epoch.saturating_add(1)),
            }
            if !picks.is_empty() {
                return Ok(Some(epoch));
            }
            if is_new {
                return Err(pool.shortage(n, 0, pool.filter.reason_for_holes()));
            }
        }
        Ok(None)
    }

    /// The items that a pass would have if it began now. The caller has refreshed the pool.
    pub fn list(&mut self, pool: &ItemPool) -> Result<Arc<PassItems>> {
        if !pool.filter.has_holes() {
            return PassItems::all(pool).map(Arc::new);
        }
        let earlier = self.allowed.take().filter(|it| it.1 == pool.filter.revivals);
        let items = PassItems::allowed(pool, earlier.as_ref().map(|it| &*it.0))?;
        Ok(self.allowed.insert((items.into(), pool.filter.revivals)).0.clone())
    }

    fn shuffle(&mut self, items: usize, seed: u64) -> Result<()> {
        if self.shuffle && (self.order.len(), self.order_seed) != (items, seed) {
            // The old list is freed first, so that two are never in memory together.
            self.order = Vec::new();
            (self.order, self.order_seed) = (memory::collect(0..items as u32)?, seed);
            self.order.shuffle(&mut Generator::seed_from_u64(seed));
        }
        Ok(())
    }

    fn warn_of_overwritten_steps(&mut self, pool: &ItemPool) -> Result<()> {
        let overwritten = |lane: Lane<'_>| {
            let census = lane.census();
            (census.steps_written - census.steps_held).saturating_sub(lane.cleared_steps())
        };
        let steps: u64 = pool.views.iter().map(|view| overwritten(view.lane(&pool.lanes))).sum();
        if steps == 0 || std::mem::replace(&mut self.warned, true) {
            return Ok(());
        }
        host::warn(&format!(
            "{steps} steps of {} were overwritten since the last clear, and no pass sees them; a \
             rollout of T steps needs up to 2T + 1 rows a lane",
            pool.lanes.location()
        ))
    }
}
