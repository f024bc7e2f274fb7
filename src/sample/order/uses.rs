//! How often a sampler has drawn each item.

use crate::Result;
use crate::error::ensure;
use crate::lane::Lanes;

pub(super) struct Uses {
    limit: u32,
    /// For each slot, the low half of a row's number and its count. A newer row starts from 0.
    cells: Vec<u64>,
}

impl Uses {
    pub fn new(limit: u32, lanes: &Lanes) -> Result<Self> {
        ensure!(limit > 0, Schema, "max_uses is 0; use 1 or more");
        Ok(Self { limit, cells: vec![0; lanes.geometry.slots] })
    }

    pub fn left(&self, slot: u32, row: u64) -> u32 {
        let cell = self.cells[slot as usize];
        self.limit - if (cell >> 32) as u32 == row as u32 { cell as u32 } else { 0 }
    }

    /// Counts a draw, and says whether it was the last one allowed.
    pub fn spend(&mut self, slot: u32, row: u64) -> bool {
        let left = self.left(slot, row).saturating_sub(1);
        self.cells[slot as usize] = row << 32 | u64::from(self.limit - left);
        left == 0
    }

    pub fn explain(&self) -> String {
        format!("an item is drawn at most {} times", self.limit)
    }
}
