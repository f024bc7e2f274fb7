//! Passes over the items that were eligible when each began.

use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::pass::{PassItems, StoredPass};
use super::{Generator, Uses};
use crate::batch::memory;
use crate::lane::Lane;
use crate::sample::pool::{Pick, Pool};
use crate::{Epochs, Result, host};

/// How far the passes have come.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// Passes done.
    pub epoch: u64,
    /// None between passes.
    items: Option<Arc<PassItems>>,
    seed: u64,
    /// Items of the pass that were drawn, or were gone when their turn came.
    done: usize,
    /// With `max_uses`, the items that had a use left when they were last listed.
    unspent: Option<Arc<PassItems>>,
}

impl Progress {
    pub(super) fn stored(&self) -> StoredPass {
        StoredPass::new(self.epoch, self.items.as_deref(), self.seed, self.done)
    }
}

pub(crate) struct Passes {
    shuffle: bool,
    pub(super) uses: Option<Uses>,
    pub progress: Progress,
    /// What accepting the last choice makes of `progress`.
    next: Progress,
    /// The numbers of a pass's items as `order_seed` shuffles them. Empty without a shuffle.
    order: Vec<u32>,
    order_seed: u64,
    warned: bool,
}

impl Passes {
    pub(super) fn new(options: Epochs, uses: Option<Uses>) -> Self {
        let (progress, next, order) = Default::default();
        Self { shuffle: options.shuffle, uses, progress, next, order, order_seed: 0, warned: false }
    }

    /// Adds up to `n` picks of one pass, and gives that pass: none if `within` has ended.
    pub(super) fn choose(
        &mut self,
        pool: &mut Pool,
        generator: &mut Generator,
        n: usize,
        within: Option<u64>,
        picks: &mut Vec<Pick>,
    ) -> Result<Option<u64>> {
        pool.refresh(|_| {});
        self.next = self.progress.clone();
        // A second round begins the next pass, if what was left of this one is gone.
        while within.is_none_or(|epoch| epoch == self.next.epoch) {
            let (epoch, is_new) = (self.next.epoch, self.next.items.is_none());
            let items = match self.next.items.take() {
                Some(items) => items,
                None => self.begin(pool, generator)?,
            };
            self.shuffle(items.len())?;
            let mut rest = (self.next.done..items.len()).filter_map(|at| {
                let pick = items.pick(pool, self.order.get(at).map_or(at, |&it| it as usize))?;
                self.uses.as_ref().is_none_or(|uses| uses.allows(pool, pick)).then_some((at, pick))
            });
            memory::reserve(picks, n.min(items.len()))?;
            picks.extend(rest.by_ref().take(n).map(|(_, pick)| pick));
            match rest.next() {
                Some((at, _)) => (self.next.done, self.next.items) = (at, Some(items)),
                None => (self.next.done, self.next.epoch) = (0, epoch.saturating_add(1)),
            }
            if !picks.is_empty() {
                return Ok(Some(epoch));
            }
            if is_new {
                let because = self.uses.as_ref().map_or(String::new(), Uses::explain);
                return Err(pool.shortage(n, 0, &because));
            }
        }
        Ok(None)
    }

    pub(super) fn accept(&mut self, pool: &Pool, picks: &[Pick]) {
        if let Some(uses) = &mut self.uses {
            for pick in picks {
                uses.spend(pool.slot(*pick), pick.row);
            }
        }
        self.progress = std::mem::take(&mut self.next);
    }

    fn begin(&mut self, pool: &Pool, generator: &mut Generator) -> Result<Arc<PassItems>> {
        self.warn_of_overwritten_steps(pool)?;
        self.next.seed = generator.next_u64();
        self.list(pool)
    }

    /// The items that a pass would have if it began now. The pool is refreshed.
    pub(in crate::sample) fn list(&mut self, pool: &Pool) -> Result<Arc<PassItems>> {
        let Some(uses) = &self.uses else { return PassItems::all(pool).map(Arc::new) };
        let items = Arc::new(PassItems::unspent(pool, uses, self.progress.unspent.as_deref())?);
        (self.progress.unspent, self.next.unspent) = (Some(items.clone()), Some(items.clone()));
        Ok(items)
    }

    /// Items that were passed over may be eligible again.
    pub(super) fn forget_unspent(&mut self) {
        self.progress.unspent = None;
    }

    fn shuffle(&mut self, items: usize) -> Result<()> {
        if self.shuffle && (self.order.len(), self.order_seed) != (items, self.next.seed) {
            self.order = Vec::new();
            self.order = memory::collect(0..items as u32)?;
            self.order_seed = self.next.seed;
            self.order.shuffle(&mut Generator::seed_from_u64(self.order_seed));
        }
        Ok(())
    }

    pub(super) fn seek(&mut self, pool: &mut Pool, pass: StoredPass, shared: &[u64]) -> Result<()> {
        pool.next_draw();
        pool.refresh(|_| {});
        let items = pass.items(pool, shared)?.map(Arc::new);
        let done = if items.is_some() { pass.done } else { 0 };
        self.progress = Progress { epoch: pass.epoch, items, seed: pass.seed, done, unspent: None };
        Ok(())
    }

    fn warn_of_overwritten_steps(&mut self, pool: &Pool) -> Result<()> {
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
