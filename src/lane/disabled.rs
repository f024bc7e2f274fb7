//! Disabling steps, which samplers then pass over.
//!
//! The state is a bit of the row's priority cell, so it changes by the same swap, and samplers follow
//! it through the same logs. Nobody looks at that bit until the control block says to.

use std::sync::atomic::Ordering::Relaxed;

use super::protocol::PriorityCell;
use super::{HeldRows, Lanes};
use crate::Result;
use crate::batch::memory;

impl Lanes {
    /// 0 if no step was ever disabled. It rises with every call that disables or enables one.
    #[inline]
    pub fn disablings(&self) -> u64 {
        self.control().disablings.load(Relaxed)
    }

    /// Rises when a committed step changes so that a batch which was drawn ahead may be wrong.
    #[cfg(feature = "python")]
    #[inline]
    pub fn late_changes(&self) -> u64 {
        self.disablings().wrapping_add(self.control().endings.load(Relaxed))
    }

    /// Makes samplers look for disabled steps. It comes before the first such step, on the disk too.
    pub fn expect_disabled(&self) -> Result<()> {
        let word = &self.control().disablings;
        if word.fetch_max(1, Relaxed) == 0 && self.segment.is_durable() {
            self.segment.sync_word(word)?;
        }
        Ok(())
    }

    /// Whether the slot has this row, and its step is disabled.
    #[inline]
    pub fn is_disabled(&self, slot: u32, row: u64) -> bool {
        self.priorities.get(slot).is_some_and(|[cell]| PriorityCell(cell).is_disabled(row))
    }

    /// A row's priority as [`Self::describe`] takes it: negative if the step is disabled.
    pub fn signed_priority_at(&self, slot: u32) -> f32 {
        self.priorities.get(slot).map_or(0.0, |[cell]| PriorityCell(cell).signed())
    }

    /// Disables or enables the steps that are still held, and says how many those were.
    pub fn set_disabled(&self, ids: &[i64], is_disabled: bool) -> Result<usize> {
        self.segment.ensure_owner()?;
        let mut changes = memory::with_capacity(ids.len())?;
        self.find_held(ids, |_, _, row, held| changes.push((held.slot(row), is_disabled, row)));
        if is_disabled && !changes.is_empty() {
            self.expect_disabled()?;
        }
        let count = self.change_cells(&changes, PriorityCell::set_disabled)?;
        if count > 0 && self.disablings() > 0 {
            self.control().disablings.fetch_add(1, Relaxed);
        }
        Ok(count)
    }

    /// For each id, whether it is that of a step which is held and not disabled.
    pub fn are_enabled(&self, ids: &[i64]) -> Result<Vec<bool>> {
        let mut enabled = memory::zeros(ids.len())?;
        self.find_held(ids, |at, _, row, held| {
            enabled[at] = PriorityCell(&self.priorities.at(held.slot(row))[0]).is_enabled(row);
        });
        Ok(enabled)
    }

    /// The rows of the disabled steps among those that a lane holds, in rising order.
    pub fn disabled_rows(&self, held: HeldRows) -> impl Iterator<Item = u64> {
        let end = if self.disablings() == 0 { 0 } else { held.end };
        (held.first..end).filter(move |&row| self.is_disabled(held.slot(row), row))
    }
}
