//! The part of a plan that lists steps before or after an item's own: its windows, and the previous
//! steps and n-step returns of a sequence. Like the rest of a plan, it stays within bounds when rows
//! are being overwritten.

use std::ops::Range;

use super::eligible::{ItemPool, LaneView, SequenceRule, TransitionRule};
use super::plan::{Plan, StepList, check_size, make_room_to_sum};
use crate::batch::memory;
use crate::lane::{Flags, Lanes, NO_SLOT};
use crate::{Pad, Result, Windows, host};

/// A sequence's list of the step before each position.
pub(super) const PREVIOUS: u32 = 0;
/// A sequence's list of the step at which each position's return ends.
pub(super) const LAST_SUMMED: u32 = 1;

impl StepList {
    #[inline]
    fn push(&mut self, id: i64, view: &LaneView, slot: u32) {
        self.ids.push(id);
        self.step.push(slot);
        self.obs.push(if slot == NO_SLOT { slot } else { view.held.before(slot) });
    }
}

impl Plan {
    /// The slot of the step at which each return ends.
    pub(super) fn last_summed(&self) -> &[u32] {
        &self.shifted.get(LAST_SUMMED as usize).unwrap_or(&self.side).step
    }

    /// Empties the shifted lists, and makes room in each for its number of positions.
    fn prepare_shifted(&mut self, sizes: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        self.shifted.resize_with(sizes.len(), StepList::default);
        self.shifted.iter_mut().zip(sizes).try_for_each(|(list, size)| {
            list.clear();
            list.reserve(size)
        })
    }

    /// Makes a list for each key of `unit`. Padding has id -1, even where it repeats a step.
    pub(super) fn lay_out_windows(&mut self, pool: &ItemPool, unit: &Windows) -> Result<()> {
        let (lanes, items) = (&*pool.lanes, self.items);
        let sizes = || unit.offsets.iter().map(|(_, offsets)| offsets.len().saturating_mul(items));
        check_size(sizes().fold(0, usize::saturating_add) as u64)?;
        self.prepare_shifted(sizes())?;
        let (behind, ahead) = unit.reach();
        for pick in &self.picks {
            let view = &pool.views[pick.view as usize];
            let rows = view.steps_around(lanes, pick.row, behind, ahead);
            for ((_, offsets), list) in unit.offsets.iter().zip(&mut self.shifted) {
                for &offset in offsets {
                    let row = pick.row.checked_add_signed(offset).filter(|row| rows.contains(row));
                    let edge = if offset < 0 { rows.start } else { rows.end - 1 };
                    let shown = row.or((unit.pad == Some(Pad::Repeat)).then_some(edge));
                    let id = row.map_or(-1, |row| lanes.ids().of(view.lane as usize, row));
                    list.push(id, view, shown.map_or(NO_SLOT, |row| view.held.slot(row)));
                }
            }
        }
        Ok(())
    }

    /// Makes the lists that `rule` needs beside the main list of its sequences.
    pub(super) fn shift_sequences(&mut self, pool: &ItemPool, rule: &SequenceRule) -> Result<()> {
        let (lanes, positions) = (&*pool.lanes, self.main.ids.len());
        let needed = [rule.previous, rule.returns.is_some()];
        self.prepare_shifted(
            needed.map(|is_needed| positions * usize::from(is_needed)).into_iter(),
        )?;
        self.reach.clear();
        self.summed.clear();
        for item in 0..self.items {
            let (view, own) = (&pool.views[self.picks[item].view as usize], self.positions(item));
            if rule.previous {
                // A position's `obs` came with the step before it, unless it came with the reset.
                for &slot in &self.main.obs[own.clone()] {
                    let is_step = lanes.flags_at(slot).intersects(Flags::STEP);
                    self.shifted[PREVIOUS as usize].push(
                        -1,
                        view,
                        if is_step { slot } else { NO_SLOT },
                    );
                }
            }
            if let Some(returns) = rule.returns {
                self.push_returns(lanes, view, returns, own)?;
            }
        }
        Ok(())
    }

    /// Adds the return of each of `positions` in the main list. One that is no step sums nothing.
    fn push_returns(
        &mut self,
        lanes: &Lanes,
        view: &LaneView,
        rule: TransitionRule,
        positions: Range<usize>,
    ) -> Result<()> {
        memory::reserve(&mut self.reach, positions.len())?;
        for &slot in &self.main.step[positions] {
            let mut last = NO_SLOT;
            let before = self.summed.len();
            if slot != NO_SLOT {
                let row = view.held.row(slot);
                let steps = rule.steps_covered(lanes.all_flags(), view, row, slot);
                make_room_to_sum(&mut self.summed, before + steps as usize)?;
                self.summed.extend(view.held.slots(row, steps.into()).into_iter().flatten());
                last = view.held.slot(row + u64::from(steps) - 1);
            }
            self.reach.push((self.summed.len() - before) as u32);
            self.shifted[LAST_SUMMED as usize].push(-1, view, last);
            if before >> 20 != self.summed.len() >> 20 {
                host::check()?;
            }
        }
        Ok(())
    }
}
