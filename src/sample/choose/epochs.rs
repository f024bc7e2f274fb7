//! Passes over the items that were eligible when each began.

use std::ops::Range;
use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::pass::PassItems;
use super::{Generator, Totals};
use crate::batch::memory;
use crate::error::ensure;
use crate::lane::Lane;
use crate::sample::eligible::{Exclusion, ItemPool, Pick};
use crate::sample::stored::StoredPass;
use crate::{Epochs, Result, SamplerOptions, host};

const MOST_SHARES: usize = 1 << 24;

/// How far the passes have come.
#[derive(Clone, Default)]
pub(crate) struct PassProgress {
    /// Passes done.
    pub epoch: u64,
    /// The items of the current pass. None between passes.
    items: Option<Arc<PassItems>>,
    seed: u64,
    /// Items of the pass that were drawn, or were gone when their turn came. It counts those of
    /// every share, so that one sampler's state suits all.
    done: usize,
}

impl PassProgress {
    /// Before the first pass of a sampler that has this generator.
    pub fn new(options: Epochs, generator: &Generator) -> Self {
        let seed = if options.world > 1 { generator.clone().next_u64() } else { 0 };
        Self { seed, ..Self::default() }
    }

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
    options: Epochs,
    /// The ranks of a pass's items as `order_seed` shuffles them. Empty without a shuffle.
    order: Vec<u32>,
    order_seed: u64,
    /// Where the filter makes holes, the items that it last allowed, and its `revivals` then.
    allowed: Option<(Arc<PassItems>, u64)>,
    warned: bool,
}

impl EpochsChooser {
    pub fn new(options: Epochs) -> Self {
        Self { options, ..Self::default() }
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
                // Hindsight moves each share's generator by another amount.
                progress.seed = match self.options.world {
                    1 => generator.next_u64(),
                    _ => Generator::seed_from_u64(progress.seed).next_u64(),
                };
            }
            let items = progress.items.take().map_or_else(|| self.list(pool), Ok)?;
            self.shuffle(items.len(), progress.seed)?;
            let Epochs { world, drop_last, .. } = self.options;
            let turn = |at: usize| {
                let pick = items.pick(pool, self.order.get(at).map_or(at, |&it| it as usize))?;
                (pool.draws_left(pick) > 0).then_some(pick)
            };
            memory::reserve(picks, n.min(items.len()))?;
            let first_left = if world > 1 {
                deal(self.options, turn, progress.done..items.len(), n, picks)
            } else {
                // An item that is gone or filtered out keeps its rank, and is skipped in its turn.
                (progress.done..items.len()).find(|&at| {
                    let Some(pick) = turn(at) else { return false };
                    let fits = picks.len() < n && totals.admits(pool, pick);
                    picks.extend(fits.then_some(pick));
                    !fits
                })
            };
            if drop_last && picks.len() < n {
                picks.clear();
            }
            let listed = items.len();
            match first_left.filter(|at| !drop_last || (listed - at) / world >= n) {
                Some(at) => (progress.done, progress.items) = (at, Some(items)),
                None => (progress.done, progress.epoch) = (0, epoch.saturating_add(1)),
            }
            if !picks.is_empty() {
                return Ok(Some(epoch));
            }
            if is_new {
                let too_few = (listed > 0).then_some(Exclusion::DropLast { world });
                let because = too_few.or(pool.filter.reason_for_holes());
                return Err(pool.shortage(n, (listed / world) as u64, because));
            }
        }
        Ok(None)
    }

    /// How many batches of `n` a share has in the pass of `progress`, or in one that began now.
    pub fn batches(
        &mut self,
        pool: &mut ItemPool,
        progress: &PassProgress,
        n: usize,
    ) -> Result<usize> {
        pool.begin_draw()?;
        pool.refresh(|_| {});
        let items = progress.items.clone().map_or_else(|| self.list(pool), Ok)?.len();
        let round = n.saturating_mul(self.options.world);
        Ok(if self.options.drop_last { items / round } else { items.div_ceil(round) })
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
        if self.options.shuffle && (self.order.len(), self.order_seed) != (items, seed) {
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

/// Adds one share's next batch from the `rest` of a pass, and gives the turn at which the batch after
/// it begins. `turn` gives the item that has a turn, if it may still be drawn.
///
/// How many items it adds depends on nothing but the pass's length, so that the shares stay in step
/// whatever each of them finds gone. Other items of the pass fill the gaps.
fn deal(
    Epochs { rank, world, drop_last, .. }: Epochs,
    turn: impl Fn(usize) -> Option<Pick>,
    rest: Range<usize>,
    n: usize,
    picks: &mut Vec<Pick>,
) -> Option<usize> {
    let count = if drop_last { rest.len() / world } else { rest.len().div_ceil(world) }.min(n);
    let (first, items) = (rest.start, rest.end);
    picks.extend((0..count).filter_map(|at| turn((first + at * world + rank) % items)));
    if picks.len() < count {
        // Far from this batch, and from where the other shares look.
        let start = first + items / 2 + rank * items / world;
        let others = (start..start + items).filter_map(|at| turn(at % items));
        picks.extend(others.take(count - picks.len()));
    }
    while (1..count).contains(&picks.len()) {
        picks.extend_from_within(..picks.len().min(count - picks.len()));
    }
    Some(first + count * world).filter(|&next| !picks.is_empty() && next < items)
}

impl Epochs {
    /// Refuses what would let the shares overlap, or have different numbers of batches.
    pub(in crate::sample) fn check(self, options: &SamplerOptions) -> Result<()> {
        let Self { rank, world, shuffle, drop_last } = self;
        ensure!(
            rank < world && world <= MOST_SHARES,
            Schema,
            "share is ({rank}, {world}); give a rank from 0 and the number of ranks, which is \
             larger, and at most {MOST_SHARES}"
        );
        ensure!(
            world == 1 || !shuffle || options.seed.is_some(),
            Schema,
            "share needs a seed, or each rank would shuffle in its own way; give all the same one"
        );
        ensure!(
            world == 1 || options.max_uses.is_none(),
            Schema,
            "share cannot go with max_uses, which each rank would count by itself; leave one out"
        );
        ensure!(
            world == 1 && !drop_last || options.max_total.is_empty(),
            Schema,
            "share and drop_last count the items of a batch, which max_total would vary; leave one out"
        );
        Ok(())
    }
}
