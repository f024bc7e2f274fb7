//! Drawing by priority, from the sampler's own tree, which follows the buffer's priorities.

use std::collections::HashMap;

use wide::f32x8;

use super::Generator;
use super::tree::SumTree;
use crate::batch::memory::check_memory;
use crate::error::ensure;
use crate::lane::{Follower, Lanes};
use crate::sample::eligible::{ItemChange, ItemPool, Pick};
use crate::sample::plan::Plan;
use crate::{Normalize, Prioritized, Result};

/// Leaves are scaled down so that the sum of any number of them is finite.
const SCALE: f32 = 1.0 / (1_u64 << 32) as f32;
const LIGHTEST: f32 = f32::MIN_POSITIVE * 64.0;
/// With an alpha above 1, priority^alpha can leave the range of a float32. Leaves are then
/// relative to a reference priority, which weighs this much, in the middle of that range.
const REFERENCE_WEIGHT: f64 = (1_u64 << 40) as f64;
/// With a total outside this range, heavy leaves overflow or light ones are rounded up too far.
const SAFE_TOTALS: std::ops::Range<f32> = 1e-9 * SCALE..1e36 * SCALE;
const MOST_UNWEIGHED: usize = 256;
/// How many changes before it is applied a change's leaf is asked for.
const CHANGES_AHEAD: usize = 16;

/// What a sampler has to draw from.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "python"), allow(dead_code, reason = "only a cluster asks"))]
pub(crate) struct Supply {
    pub items: u64,
    /// The sum of priority^alpha over them; their number in an order without priorities.
    pub mass: f64,
    /// The least priority^alpha, where weights are normalised over the buffer.
    pub least: Option<f64>,
}

pub(crate) struct WeightedChooser {
    pub options: Prioritized,
    /// A leaf for each slot. It is positive only if the slot anchors an item that may be drawn.
    tree: SumTree,
    /// How many leaves are positive.
    items: u64,
    follower: Follower,
    /// The priority that weighs [`REFERENCE_WEIGHT`].
    reference: f64,
    /// The position of each lane's view.
    view_of_lane: Vec<u32>,
    /// Scratch space, kept between draws to save its allocations.
    pub slots: Vec<u32>,
    changes: Vec<ItemChange>,
}

pub(crate) fn check_exponent(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), Schema, "{name} is {value}; use 0 or more");
    Ok(())
}

/// Raises positive values to a power, eight at a time: `powf` would take a sixth of a draw.
fn raise(values: &mut [f32], exponent: f64) {
    for values in values.chunks_mut(8).filter(|_| exponent != 1.0) {
        let mut eight = [1.0; 8];
        eight[..values.len()].copy_from_slice(values);
        let powers = (f32x8::from(eight).ln() * exponent as f32).exp();
        values.copy_from_slice(&powers.to_array()[..values.len()]);
    }
}

/// The slot and the row of each item in `change`.
fn slots_and_rows(pool: &ItemPool, change: ItemChange) -> impl Iterator<Item = (u32, u64)> {
    let lane = pool.views[change.first.view as usize].lane(&pool.lanes);
    let rows = (change.first.row..).step_by(pool.rule.stride() as usize);
    rows.take(change.count as usize).map(move |row| (lane.slot(row), row))
}

impl WeightedChooser {
    pub fn new(options: Prioritized, pool: &ItemPool) -> Result<Self> {
        check_exponent("alpha", options.alpha)?;
        check_exponent("beta", options.beta)?;
        let mut view_of_lane = vec![0; pool.lanes.count()];
        (0..).zip(&pool.views).for_each(|(at, view)| view_of_lane[view.lane as usize] = at);
        let tree = SumTree::new(pool.lanes.slots(), options.normalize == Normalize::Buffer)?;
        let follower = Follower::new(&pool.lanes);
        let (items, reference, slots, changes) = (0, 1.0, Vec::new(), Vec::new());
        Ok(Self { options, tree, items, follower, reference, view_of_lane, slots, changes })
    }

    pub fn forget_items(&mut self) {
        self.tree.clear();
        self.items = 0;
    }

    /// Sets those leaves of `unweighed` that have an item from their priorities, and empties it.
    fn weigh(&mut self, lanes: &Lanes, unweighed: &mut Vec<u32>) {
        unweighed.retain(|&slot| self.tree.get(slot) > 0.0);
        for slots in unweighed.chunks(256) {
            let mut leaves = [1.0; 256];
            leaves.iter_mut().zip(slots).for_each(|(leaf, &slot)| *leaf = lanes.priority_at(slot));
            match self.options.alpha {
                alpha @ ..=1.0 => raise(&mut leaves[..slots.len()], alpha),
                alpha => leaves[..slots.len()].iter_mut().for_each(|leaf| {
                    let relative = f64::from(*leaf) / self.reference;
                    *leaf = (relative.powf(alpha) * REFERENCE_WEIGHT) as f32;
                }),
            }
            for (leaf, &slot) in leaves.into_iter().map(|leaf| leaf * SCALE).zip(slots) {
                // Unlike `clamp`, this also makes a number of a NaN from a damaged cell.
                let leaf = if leaf >= LIGHTEST { leaf.min(f32::MAX * SCALE) } else { LIGHTEST };
                self.tree.set(slot, leaf);
            }
        }
        unweighed.clear();
    }

    /// Empties the leaves of items that have left. Those of the others go on `unweighed`, since
    /// weighing takes eight at a time and a vector step brings one item in each lane.
    fn apply(&mut self, pool: &ItemPool, change: ItemChange, unweighed: &mut Vec<u32>) {
        for (slot, row) in slots_and_rows(pool, change) {
            let is_item = change.entered && pool.draws_left(Pick { row, ..change.first }) > 0;
            self.items = self.items + u64::from(is_item) - u64::from(self.tree.get(slot) > 0.0);
            if is_item {
                self.tree.set_for_now(slot, LIGHTEST);
                unweighed.push(slot);
            } else {
                self.tree.set(slot, 0.0);
            }
            if unweighed.len() >= MOST_UNWEIGHED {
                self.weigh(&pool.lanes, unweighed);
            }
        }
    }

    /// Brings the tree up to date with new and evicted rows, and with everyone's updates.
    pub fn catch_up(&mut self, pool: &mut ItemPool) -> Supply {
        let mut changes = std::mem::take(&mut self.changes);
        pool.refresh(|change| changes.push(change));
        let (lanes, mut unweighed) = (&*pool.lanes, std::mem::take(&mut self.slots));
        unweighed.clear();
        for (at, &change) in changes.iter().enumerate() {
            if let Some(ItemChange { first, .. }) = changes.get(at + CHANGES_AHEAD) {
                self.tree.prefetch(pool.views[first.view as usize].held.slot(first.row));
            }
            self.apply(pool, change, &mut unweighed);
        }
        changes.clear();
        changes.shrink_to(2 * pool.views.len());
        self.changes = changes;
        let has_followed = self.follower.follow(lanes, |slot| unweighed.push(slot));
        self.weigh(lanes, &mut unweighed);
        self.slots = unweighed;
        if !has_followed {
            self.weigh_all(pool);
        }
        self.tree.repair();
        let mut unit = 1.0 / f64::from(SCALE);
        if self.options.alpha > 1.0 {
            self.keep_in_range(pool);
            unit *= self.reference.powf(self.options.alpha) / REFERENCE_WEIGHT;
        }
        let unscaled = |leaf: f32| f64::from(leaf) * unit;
        let (mass, least) = (unscaled(self.tree.total()), self.tree.least().map(unscaled));
        Supply { items: self.items, mass, least }
    }

    fn weigh_all(&mut self, pool: &ItemPool) {
        let mut unweighed = Vec::new();
        pool.all_items().for_each(|change| self.apply(pool, change, &mut unweighed));
        self.weigh(&pool.lanes, &mut unweighed);
    }

    /// Makes the highest priority the reference, if the leaves have come near the end of their range.
    fn keep_in_range(&mut self, pool: &ItemPool) {
        let total = self.tree.total();
        if total > 0.0 && !SAFE_TOTALS.contains(&total) {
            let slots = pool.all_items().flat_map(|it| slots_and_rows(pool, it)).map(|it| it.0);
            let drawable = slots.filter(|&slot| self.tree.get(slot) > 0.0);
            let priorities = drawable.map(|slot| pool.lanes.priority_at(slot));
            self.reference = priorities.fold(f32::MIN_POSITIVE, f32::max).into();
            self.weigh_all(pool);
            self.tree.repair();
        }
    }

    #[inline]
    fn pick(&self, pool: &ItemPool, slot: u32) -> Pick {
        let view = self.view_of_lane[pool.lanes.lane_of(slot)];
        Pick { view, row: pool.views[view as usize].held.row(slot) }
    }

    pub fn choose(
        &mut self,
        pool: &mut ItemPool,
        generator: &mut Generator,
        n: usize,

        plan: &mut Plan,
    ) -> Result<()> {
        let items = self.catch_up(pool).items;
        let (total, is_free) =
            (self.tree.total(), self.options.replace && pool.filter.uses.is_none());
        check_memory(n, if is_free { 32 } else { 96 })?;
        if total > 0.0 && is_free {
            self.tree.draw(generator, n, &mut self.slots);
        } else if total > 0.0 && (self.options.replace || items >= n as u64) {
            self.draw_limited(pool, generator, n);
        } else {
            self.slots.clear();
        }
        if self.slots.len() < n {
            let has_holes = items < pool.indexes.iter().map(|index| index.len()).sum();
            let because =
                pool.filter.reason_for_holes().filter(|_| has_holes || self.options.replace);
            return Err(pool.shortage(n, items.max(self.slots.len() as u64), because));
        }
        self.slots.iter().for_each(|&slot| pool.lanes.all_flags().prefetch(slot));
        plan.picks.extend(self.slots.iter().map(|&slot| self.pick(pool, slot)));

        let leaves = || self.slots.iter().map(|&slot| self.tree.get(slot));
        let least = self.tree.least().unwrap_or_else(|| leaves().fold(f32::MAX, f32::min));
        plan.probability.clear();
        plan.probability.extend(leaves().map(|leaf| leaf / total));
        plan.weight.clear();
        plan.weight.extend(leaves().map(|leaf| (least / leaf).max(f32::MIN_POSITIVE)));
        raise(&mut plan.weight, self.options.beta);
        Ok(())
    }

    /// Draws in rounds, hiding an item once the batch has it as often as it may. Every round adds
    /// an item, and passing over a hidden one is the same as drawing among the rest.
    fn draw_limited(&mut self, pool: &ItemPool, generator: &mut Generator, n: usize) {
        let (mut hidden, mut counts, mut round) = (Vec::new(), HashMap::new(), Vec::new());
        self.slots.clear();
        while self.slots.len() < n && self.tree.total() > 0.0 {
            self.tree.draw(generator, n - self.slots.len(), &mut round);
            for &slot in &round {
                let leaf = self.tree.get(slot);
                if leaf == 0.0 {
                    continue;
                }
                self.slots.push(slot);
                let may_repeat = self.options.replace && {
                    let count = counts.entry(slot).and_modify(|count| *count += 1).or_insert(1);
                    *count < pool.draws_left(self.pick(pool, slot))
                };
                if !may_repeat {
                    hidden.push((slot, leaf));
                    self.tree.set(slot, 0.0);
                }
            }
            self.tree.repair();
        }
        hidden.into_iter().for_each(|(slot, leaf)| self.tree.set(slot, leaf));
        self.tree.repair();
    }
}
