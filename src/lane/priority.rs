//! Changing priorities, and following the changes that others make.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};

use super::pins::{Reader, set_bits};
use super::protocol::{Log, PriorityCell};
use super::{HeldRows, Lanes};
use crate::Result;
use crate::batch::memory;
use crate::error::ensure;
use crate::segment::layout::READERS;
use crate::segment::{kill_point, prefetch};

/// What is added to a priority that a user gives.
pub(crate) const PRIORITY_EPSILON: f64 = 1e-6;

/// The most reader slots whose logs one update uses.
const MOST_LOGS: usize = 32;

/// What is stored for a priority that a user gives. Never 0, so that every step can be drawn.
#[inline]
pub(crate) fn stored_priority(value: f64) -> Result<f32> {
    let stored = (value.abs() + PRIORITY_EPSILON) as f32;
    ensure!(
        stored.is_finite(),
        Schema,
        "a \"priority\" of {value:?} is no finite float32; look for a loss that has diverged"
    );
    Ok(stored)
}

impl Lanes {
    /// The priority of a step that is written without one: the largest so far.
    #[inline]
    pub fn default_priority(&self) -> f32 {
        let priority = f32::from_bits(self.control().max_priority.load(Relaxed) as u32);
        if priority > 0.0 && priority.is_finite() { priority } else { 1.0 }
    }

    #[inline]
    pub fn raise_default_priority(&self, priority: f32) {
        if priority > self.default_priority() {
            // Positive floats are ordered as their bits are.
            self.control().max_priority.fetch_max(priority.to_bits().into(), Relaxed);
        }
    }

    pub fn reset_default_priority(&self) {
        self.control().max_priority.store(1_f32.to_bits().into(), Relaxed);
    }

    pub(super) fn log(&self, slot: usize) -> Log<'_> {
        let (head, _, entries) = self.reader(slot);
        Log { begun: &head.begun, done: &head.done, entries }
    }
}

impl Lanes {
    /// Finds the rows of `ids` that are in the held part of their lanes, loading few counters.
    /// `found` gets the id's position, its lane, its row, and the rows that the lane holds.
    #[inline]
    pub fn find_held(&self, ids: &[i64], mut found: impl FnMut(usize, usize, u64, &HeldRows)) {
        const CACHED: usize = 32;
        let mut cache = [(usize::MAX, HeldRows::default()); CACHED];
        for (at, &id) in ids.iter().enumerate() {
            let Some((lane, row)) = self.ids().locate(id) else { continue };
            let (cached, held) = &mut cache[lane % CACHED];
            if *cached != lane {
                (*cached, *held) = (lane, self.lane(lane).held());
            }
            if held.holds(row) {
                found(at, lane, row, held);
            }
        }
    }

    /// Sets the priorities of the steps that are still held, and says how many those were.
    pub fn update_priorities(
        &self,
        ids: &[i64],
        values: impl ExactSizeIterator<Item = f64>,
    ) -> Result<usize> {
        ensure!(
            ids.len() == values.len(),
            Schema,
            "{} priorities were given for {} ids; give one for each",
            values.len(),
            ids.len()
        );
        let mut stored = memory::with_capacity(ids.len())?;
        for (value, &id) in values.zip(ids) {
            // A masked loss is often NaN at padding.
            stored.push(if id == -1 { 0.0 } else { stored_priority(value)? });
        }
        let mut changes = memory::with_capacity(ids.len())?;
        self.find_held(ids, |at, _, row, held| {
            let slot = held.slot(row);
            prefetch(&self.priorities.at(slot)[0]);
            changes.push((slot, stored[at], row));
        });
        let mut largest = 0.0_f32;
        let count = self.change_cells(&changes, |cell, row, priority| {
            let is_held = cell.update(row, priority);
            largest = if is_held { largest.max(priority) } else { largest };
            is_held
        })?;
        self.raise_default_priority(largest);
        Ok(count)
    }

    /// Logs the slot of each change, and gives its cell, row and value to `swap`. Counts the swaps
    /// that found their row still there.
    #[inline]
    pub(super) fn change_cells<'a, T: Copy>(
        &'a self,
        changes: &[(u32, T, u64)],
        mut swap: impl FnMut(PriorityCell<'a>, u64, T) -> bool,
    ) -> Result<usize> {
        if changes.is_empty() {
            return Ok(0);
        }

        // A sampler that a log has lapped must reread every priority, so a large update is spread
        // over several logs, and fills each to about half.
        let mut readers: SmallVec<[Reader; 1]> = smallvec![self.claim_reader()?];
        let entries = self.log(readers[0].slot).entries.len();
        if changes.len() <= MOST_LOGS * entries {
            let logs = changes.len().div_ceil(entries / 2).min(MOST_LOGS);
            readers.extend((1..logs).map_while(|_| self.claim_reader().ok()));
        }
        let parts = readers.iter().zip(changes.chunks(changes.len().div_ceil(readers.len())));
        let count = parts.map(|(reader, part)| self.change_in_log(reader, part, &mut swap)).sum();
        readers.into_iter().for_each(|reader| self.keep_reader(reader));
        Ok(count)
    }

    /// [`Self::change_cells`] with one reader's log.
    #[inline]
    fn change_in_log<'a, T: Copy>(
        &'a self,
        reader: &Reader,
        changes: &[(u32, T, u64)],
        swap: &mut impl FnMut(PriorityCell<'a>, u64, T) -> bool,
    ) -> usize {
        let (logging, bit) = (&self.control().logging[reader.slot / 64], 1 << (reader.slot % 64));
        if logging.load(Relaxed) & bit == 0 {
            logging.fetch_or(bit, Relaxed);
        }
        let log = self.log(reader.slot);
        let mut count = 0;
        for chunk in changes.chunks(log.chunk()) {
            log.record(chunk.iter().map(|&(slot, ..)| slot), || {
                for &(slot, value, row) in chunk {
                    if swap(PriorityCell(&self.priorities.at(slot)[0]), row, value) {
                        count += 1;
                        kill_point("priority.swapping");
                    }
                }
            });
        }
        count
    }
}

/// How far one sampler has read every reader's log.
pub(crate) struct Follower {
    cursors: Box<[u64; READERS]>,
}

impl Follower {
    /// Starts from now: cells read after this are up to date but for what it will report.
    pub fn new(lanes: &Lanes) -> Self {
        let mut follower = Self { cursors: Box::new([0; READERS]) };
        follower.follow(lanes, |_| {});
        follower
    }

    /// Visits the slots, untrusted, whose priorities may have changed. False if any may have.
    pub fn follow(&mut self, lanes: &Lanes, mut visit: impl FnMut(u32)) -> bool {
        let slots = set_bits(lanes.control().logging.iter().map(|word| word.load(Relaxed)));
        // Counting, unlike `all`, moves every cursor.
        slots.filter(|&slot| !lanes.log(slot).follow(&mut self.cursors[slot], &mut visit)).count()
            == 0
    }
}
