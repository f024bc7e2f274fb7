//! Drawing by priority, from a private tree that follows the shared cells.

use std::collections::HashMap;

use smallvec::SmallVec;
use wide::f32x8;

use super::tree::Tree;
use super::{Generator, Uses};
use crate::Result;
use crate::error::ensure;
use crate::lane::{Follower, Lanes};
use crate::sample::index::Change;
use crate::sample::plan::{Plan, check_memory};
use crate::sample::pool::{Pick, Pool};
use crate::sample::{Normalize, Prioritized, Supply};

/// Leaves are scaled down so that the sum of any number of them is finite.
const SCALE: f32 = 1.0 / (1_u64 << 32) as f32;
const LIGHTEST: f32 = f32::MIN_POSITIVE * 64.0;
/// With an alpha above 1, priority^alpha can leave the range of a float32. Leaves are then
/// relative to a reference priority, which weighs this much, in the middle of that range.
const REFERENCE_WEIGHT: f64 = (1_u64 << 40) as f64;
/// Outside of these totals, leaves are cut off or the lightest count too much.
const SAFE_TOTALS: std::ops::Range<f32> = 1e-9 * SCALE..1e36 * SCALE;

pub(crate) struct Weighted {
    pub options: Prioritized,
    /// A leaf for each slot, positive just where that anchors an eligible item.
    tree: Tree,
    follower: Follower,
    pub(super) uses: Option<Uses>,
    /// The priority that weighs [`REFERENCE_WEIGHT`].
    reference: f64,
    /// The position of each lane's view.
    view_of_lane: Vec<u32>,
    slots: Vec<u32>,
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
        let powers = (f32x8::new(eight).ln() * exponent as f32).exp();
        values.copy_from_slice(&powers.to_array()[..values.len()]);
    }
}

fn every_item(pool: &Pool) -> impl Iterator<Item = Change> {
    pool.indexes.iter().zip(&pool.views).flat_map(|(index, view)| index.all(view.lane as usize))
}

impl Weighted {
    pub(super) fn new(options: Prioritized, uses: Option<Uses>, pool: &Pool) -> Result<Self> {
        check_exponent("alpha", options.alpha)?;
        check_exponent("beta", options.beta)?;
        let mut view_of_lane = vec![0; pool.lanes.count()];
        (0..).zip(&pool.views).for_each(|(at, view)| view_of_lane[view.lane as usize] = at);
        let tree = Tree::new(pool.lanes.slots(), options.normalize == Normalize::Buffer)?;
        let follower = Follower::new(&pool.lanes);
        Ok(Self { options, tree, follower, uses, reference: 1.0, view_of_lane, slots: Vec::new() })
    }

    /// Sets the leaves of `slots` from their priorities.
    fn weigh(&mut self, lanes: &Lanes, slots: &[u32]) {
        for slots in slots.chunks(256) {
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
                self.tree.set(
                    slot,
                    if leaf >= LIGHTEST { leaf.min(f32::MAX * SCALE) } else { LIGHTEST },
                );
            }
        }
    }

    fn apply(&mut self, lanes: &Lanes, change: Change) {
        let (lane, mut entered) = (lanes.lane(change.lane), SmallVec::<[u32; 256]>::new());
        for (row, slot) in change.rows().map(|row| (row, lane.slot(row))) {
            if change.entered && self.uses.as_ref().is_none_or(|uses| uses.left(slot, row) > 0) {
                entered.push(slot);
            } else {
                self.tree.set(slot, 0.0);
            }
            if entered.len() == entered.inline_size() {
                self.weigh(lanes, &std::mem::take(&mut entered));
            }
        }
        self.weigh(lanes, &entered);
    }

    /// Brings the tree up to date with new and evicted rows, and with everyone's updates.
    pub(in crate::sample) fn catch_up(&mut self, pool: &mut Pool) -> Supply {
        let lanes = pool.lanes.clone();
        let items = pool.refresh(|change| self.apply(&lanes, change));
        let mut changed = std::mem::take(&mut self.slots);
        changed.clear();
        if self.follower.follow(&lanes, |slot| changed.push(slot)) {
            changed.retain(|&slot| self.tree.get(slot) > 0.0);
            self.weigh(&lanes, &changed);
        } else {
            self.weigh_all(pool);
        }
        self.slots = changed;
        self.tree.repair();
        let mut unit = 1.0 / f64::from(SCALE);
        if self.options.alpha > 1.0 {
            self.keep_in_range(pool);
            unit *= self.reference.powf(self.options.alpha) / REFERENCE_WEIGHT;
        }
        let unscaled = |leaf: f32| f64::from(leaf) * unit;
        Supply { items, mass: unscaled(self.tree.total()), least: self.tree.least().map(unscaled) }
    }

    fn weigh_all(&mut self, pool: &Pool) {
        every_item(pool).for_each(|change| self.apply(&pool.lanes, change));
    }

    /// Makes the highest priority the reference, if the leaves have come near the end of their range.
    fn keep_in_range(&mut self, pool: &Pool) {
        let total = self.tree.total();
        if total > 0.0 && !SAFE_TOTALS.contains(&total) {
            let slots = every_item(pool).flat_map(|change| {
                change.rows().map(move |row| pool.lanes.lane(change.lane).slot(row))
            });
            let drawable = slots.filter(|&slot| self.tree.get(slot) > 0.0);
            let priorities = drawable.map(|slot| pool.lanes.priority_at(slot));
            self.reference = priorities.fold(f32::MIN_POSITIVE, f32::max).into();
            self.weigh_all(pool);
            self.tree.repair();
        }
    }

    pub(super) fn forget_items(&mut self) {
        self.tree.clear();
    }

    pub(super) fn trim(&mut self) {
        self.slots = Vec::new();
    }

    /// Takes back the uses of `picks`, so that they can be drawn again.
    pub(super) fn give_back(&mut self, pool: &Pool, picks: &[Pick]) {
        for &pick in picks {
            let Some(uses) = &mut self.uses else { return };
            let slot = uses.give_back(pool, pick);
            if !pool.indexes[pick.view as usize].has_dropped(pick.row) {
                self.weigh(&pool.lanes, &[slot]);
            }
        }
    }

    #[inline]
    fn pick(&self, pool: &Pool, slot: u32) -> Pick {
        let view = self.view_of_lane[pool.lanes.lane_of(slot)];
        Pick { view, row: pool.views[view as usize].held.row(slot) }
    }

    pub(super) fn choose(
        &mut self,
        pool: &mut Pool,
        generator: &mut Generator,
        n: usize,
        picks: &mut Vec<Pick>,
        plan: &mut Plan,
    ) -> Result<()> {
        let items = self.catch_up(pool).items;
        let (total, is_free) = (self.tree.total(), self.options.replace && self.uses.is_none());
        check_memory(n, if is_free { 32 } else { 96 })?;
        if total > 0.0 && is_free {
            self.tree.draw(generator, n, &mut self.slots);
        } else if total > 0.0 && (self.options.replace || items >= n as u64) {
            self.draw_limited(pool, generator, n);
        } else {
            self.slots.clear();
        }
        if self.slots.len() < n {
            let (found, because) = match &self.uses {
                Some(uses) if items >= n as u64 || self.options.replace => {
                    (self.slots.len() as u64, uses.explain())
                }
                _ => (items, String::new()),
            };
            return Err(pool.shortage(n, found, &because));
        }
        self.slots.iter().for_each(|&slot| pool.lanes.all_flags().prefetch(slot));
        picks.extend(self.slots.iter().map(|&slot| self.pick(pool, slot)));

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
    fn draw_limited(&mut self, pool: &Pool, generator: &mut Generator, n: usize) {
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
                let may_repeat =
                    self.uses.as_ref().filter(|_| self.options.replace).is_some_and(|uses| {
                        let count = counts.entry(slot).and_modify(|count| *count += 1).or_insert(1);
                        *count < uses.left(slot, self.pick(pool, slot).row)
                    });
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

    pub(super) fn accept(&mut self, pool: &Pool, picks: &[Pick]) {
        let Some(uses) = &mut self.uses else { return };
        for pick in picks {
            let slot = pool.slot(*pick);
            if uses.spend(slot, pick.row) {
                self.tree.set(slot, 0.0);
            }
        }
    }
}
