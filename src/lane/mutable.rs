//! Rewriting mutable fields, and reading them whole.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::protocol::{Copied, Version};
use super::{Flags, Lanes, Pins};
use crate::Result;
use crate::segment::{FOREVER, NO_SLOT, Segment, kill_point};

impl Lanes {
    /// Rewrites the steps that are still held, and says which those were. `value` gives a leaf's
    /// new value for the id at a position, or none to keep the old one.
    pub fn update<'v>(
        self: &Arc<Self>,
        ids: &[i64],
        value: impl Fn(usize, usize) -> Option<&'v [u8]>,
    ) -> Result<Vec<bool>> {
        let _updating = self.lock_updates(FOREVER)?;
        kill_point("update.locked");
        let mut pins = Pins::new(self)?;
        let mut slots = vec![NO_SLOT; ids.len()];
        // On a disk, a second rewrite of a flushed row would fill the copy that a crash falls back
        // on. So only its last position among the ids counts.
        let mut last_of_flushed = HashMap::new();
        self.find_held(ids, |at, lane, row, window| {
            if self.flags_at(window.slot(row)).has(Flags::STEP) {
                pins.need(lane, row);
                slots[at] = window.slot(row);
                if self.is_durable() && row < self.heads()[lane].flushed.load(Relaxed) {
                    last_of_flushed.insert(slots[at], at);
                }
            }
        });
        pins.narrow();
        let version = |slot: u32| Version(&self.versions()[slot as usize]);
        let period = self.before_updating(|period| {
            last_of_flushed.keys().any(|&slot| version(slot).period() == period)
        })?;
        let counts = |&(at, slot): &(usize, &u32)| {
            *slot != NO_SLOT && last_of_flushed.get(slot).is_none_or(|&last| last == at)
        };
        let leaves = self.schema.leaves();
        let mutable: Vec<_> =
            (0..leaves.len()).filter(|&leaf| leaves[leaf].field.mutable).collect();
        for (at, &slot) in slots.iter().enumerate().filter(counts) {
            version(slot).rewrite(period, |idle| {
                for &leaf in &mutable {
                    let strip = self.strip(leaf);
                    let kept = || strip.frozen(2 * slot + (1 - idle), 1);
                    strip.write(2 * slot + idle, value(leaf, at).unwrap_or_else(kept));
                    kill_point("update.filling");
                }
            });
        }
        Ok(slots.into_iter().map(|slot| slot != NO_SLOT).collect())
    }
}

impl Segment {
    /// Reads mutable fields so that each row is of one version. `copy` is given a position in
    /// `slots`, and what to gather from there on. It is called again for rows that were rewritten.
    pub fn read_mutable(&self, slots: &[u32], mut copy: impl FnMut(usize, &[u32])) {
        let version = |slot: u32| self.versions().get(slot as usize).map(Version);
        let load = |&slot: &u32| version(slot).map_or(0, Version::load);
        let current = |(&slot, &seen): (&u32, &u64)| slot.saturating_mul(2) | seen as u32 & 1;
        let seen: Vec<u64> = slots.iter().map(load).collect();
        copy(0, &slots.iter().zip(&seen).map(current).collect::<Vec<_>>());
        for (at, (slot, mut seen)) in slots.iter().zip(seen).enumerate() {
            while version(*slot).is_some_and(|word| !word.is_still(seen, Copied::now())) {
                seen = load(slot);
                copy(at, &[current((slot, &seen))]);
            }
        }
    }
}
