//! How often a sampler has drawn each item.

use std::collections::HashMap;

use crate::Result;
use crate::batch::memory;
use crate::error::ensure;
use crate::lane::{HeldRows, Lanes};
use crate::sample::stored::StoredUses;

pub(crate) struct UseCounts {
    pub limit: u32,
    /// For each slot, the low 32 bits of a row's number and that row's count. The number tells an
    /// overwritten row from the new one, whose count is 0.
    cells: Vec<u64>,
}

impl UseCounts {
    pub fn new(limit: u32, lanes: &Lanes) -> Result<Self> {
        ensure!(limit > 0, Schema, "max_uses is 0; use 1 or more");
        Ok(Self { limit, cells: memory::zeros(lanes.slots())? })
    }

    fn count(&self, slot: u32, row: u64) -> u32 {
        let cell = self.cells[slot as usize];
        if (cell >> 32) as u32 == row as u32 { cell as u32 } else { 0 }
    }

    fn set(&mut self, slot: u32, row: u64, count: u32) {
        self.cells[slot as usize] = row << 32 | u64::from(count);
    }

    pub fn left(&self, slot: u32, row: u64) -> u32 {
        self.limit.saturating_sub(self.count(slot, row))
    }

    /// Counts a draw, and says whether it was the last one allowed.
    pub fn spend(&mut self, slot: u32, row: u64) -> bool {
        self.set(slot, row, self.count(slot, row).saturating_add(1));
        self.left(slot, row) == 0
    }

    /// Takes back a draw, unless the slot counts for a newer row by now.
    pub fn give_back(&mut self, slot: u32, row: u64) {
        if let Some(count) = self.count(slot, row).checked_sub(1) {
            self.set(slot, row, count);
        }
    }

    /// The counts of the rows that are held, less the draws of each view and row in `undelivered`.
    pub fn stored(
        &self,
        held: &[HeldRows],
        undelivered: &HashMap<(u32, u64), u32>,
    ) -> Vec<StoredUses> {
        let mut runs: Vec<StoredUses> = Vec::new();
        for (view, held) in (0..).zip(held) {
            for row in held.first..held.end {
                let ahead = undelivered.get(&(view, row)).copied().unwrap_or(0);
                match (self.count(held.slot(row), row).saturating_sub(ahead), runs.last_mut()) {
                    (0, _) => {}
                    (count, Some(run)) if (run.0, run.1 + run.2, run.3) == (view, row, count) => {
                        run.2 += 1;
                    }
                    (count, _) => runs.push((view, row, 1, count)),
                }
            }
        }
        runs
    }

    /// The same limit with a state's counts, for the rows below each view's `shared` row.
    pub fn loaded(&self, held: &[HeldRows], runs: &[StoredUses], shared: &[u64]) -> Result<Self> {
        let mut uses = Self { limit: self.limit, cells: memory::zeros(self.cells.len())? };
        let mut reached = (0, 0);
        for &(view, first, rows, count) in runs {
            ensure!(
                (view as usize) < shared.len() && (view, first) >= reached,
                Schema,
                "the state's counts for max_uses are damaged, or are for other lanes"
            );
            reached = (view, first.saturating_add(rows));
            let held = &held[view as usize];
            for row in first.max(held.first)..reached.1.min(shared[view as usize]) {
                uses.set(held.slot(row), row, count);
            }
        }
        Ok(uses)
    }
}
