//! Which rows a lane holds, as its counters tell.
//!
//! The counters are not trusted. Whatever they say, a row maps to a slot of its own lane.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::protocol::{Copied, Counters, Ring};
use super::rows::capped;
use super::{Flags, Lanes};
use crate::segment::layout::Head;
use crate::segment::{kill_point, prefetch};

/// The rows that a lane held at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HeldRows {
    /// The oldest row, which may serve only as a frame.
    pub start: u64,
    /// The steps from this row on are held.
    pub first: u64,
    pub end: u64,
    /// Whether the newest episode was cut.
    pub cut: bool,
    start_position: u32,
    base: u32,
    slots: u32,
}

impl HeldRows {
    /// The slot of a row from `start` on, without a division.
    #[inline]
    pub fn slot(&self, row: u64) -> u32 {
        let offset = row.wrapping_sub(self.start).min(u64::from(self.slots) - 1) as u32;
        let position = self.start_position + offset;
        self.base + position.min(position.wrapping_sub(self.slots))
    }

    /// The slots of `count` rows from `row` on: those up to the ring's end, and those after it.
    #[inline]
    pub fn slots(&self, row: u64, count: u64) -> [Range<u32>; 2] {
        let (first, count) = (self.slot(row), count.min(self.slots.into()) as u32);
        let before_wrap = count.min(self.base + self.slots - first);
        [first..first + before_wrap, self.base..self.base + count - before_wrap]
    }

    /// The slot before one of this lane.
    #[inline]
    pub fn before(&self, slot: u32) -> u32 {
        slot + if slot == self.base { self.slots } else { 0 } - 1
    }

    /// The slot after one of this lane.
    #[inline]
    pub fn after(&self, slot: u32) -> u32 {
        if slot + 1 == self.base + self.slots { self.base } else { slot + 1 }
    }

    /// The row from `start` on that has this slot of the lane.
    #[inline]
    pub fn row(&self, slot: u32) -> u64 {
        let offset = slot - self.base + self.slots - self.start_position;
        self.start + u64::from(offset.min(offset.wrapping_sub(self.slots)))
    }

    #[inline]
    pub fn holds(&self, row: u64) -> bool {
        (self.first..self.end).contains(&row)
    }
}

impl Lanes {
    /// [`Lane::was_intact`] for each lane and row.
    pub fn were_intact(&self, rows: &[(u32, u64)], copied: Copied) -> bool {
        let (heads, ring) = (&*self.heads, self.geometry.ring);
        rows.iter()
            .all(|&(lane, row)| counters(&heads[lane as usize]).were_intact(ring, row, copied))
    }
}

#[inline(always)]
fn counters(head: &Head) -> Counters<'_> {
    let Head { committed, reclaimed, floor, cut_at, flushed, .. } = head;
    Counters { committed, reclaimed, floor, cut_at, flushed }
}

/// A lane's totals at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Census {
    pub held: HeldRows,
    pub steps_held: u64,
    pub steps_written: u64,
    /// The number that the next episode gets.
    pub episodes_begun: u64,
}

/// One ring.
#[derive(Clone, Copy)]
pub(crate) struct Lane<'a> {
    pub lanes: &'a Lanes,
    pub index: usize,
    pub(super) head: &'a Head,
}

impl<'a> Lane<'a> {
    #[inline]
    pub(super) fn counters(self) -> Counters<'a> {
        counters(self.head)
    }

    #[inline]
    pub fn slot(self, row: u64) -> u32 {
        let slots = self.ring().slots;
        (self.index as u64 * slots + row % slots) as u32
    }

    /// Whether the rows from `row` on were whole during the copies that `copied` followed.
    #[inline]
    pub fn was_intact(self, row: u64, copied: Copied) -> bool {
        self.counters().were_intact(self.ring(), row, copied)
    }

    #[inline]
    pub(super) fn ring(self) -> Ring {
        self.lanes.geometry.ring
    }

    /// Changes whenever the steps that are held do, and costs one cache line.
    #[inline]
    pub fn revision(self) -> u64 {
        self.counters().revision()
    }

    #[inline]
    pub fn held(self) -> HeldRows {
        if self.lanes.depth() <= 1 { self.racy_held() } else { self.read(|held| *held) }
    }

    /// Runs `look` over the held rows, again if their flags or places were overwritten meanwhile.
    pub fn read<T>(self, mut look: impl FnMut(&HeldRows) -> T) -> T {
        loop {
            let held = self.racy_held();
            let seen = look(&held);
            if held.start == held.end || self.was_intact(held.start, Copied::now()) {
                return seen;
            }
        }
    }

    #[inline]
    fn racy_held(self) -> HeldRows {
        let ((Range { start, end }, floor), slots) =
            (self.counters().held(self.ring()), self.ring().slots as u32);
        let mut held = HeldRows {
            start,
            first: start + self.lanes.depth(),
            end,
            cut: self.counters().is_cut_at(end) && self.lanes.schema.has_episodes(),
            start_position: (start % self.ring().slots) as u32,
            base: self.index as u32 * slots,
            slots,
        };
        // The steps of an episode that begins here need none of the frames that are gone.
        let is_head = |&row: &u64| self.lanes.flags_at(held.slot(row)).intersects(Flags::HEAD);
        let head = (start..held.first.min(end).saturating_sub(1)).find(is_head);
        let first = head.map_or(held.first, |head| head + 1);
        held.first = first.max(floor).min(end);
        held
    }

    /// The steps ever written before `row`, which is held or comes next.
    pub fn steps_before(self, held: &HeldRows, row: u64) -> u64 {
        if row > held.start {
            self.lanes.place_at(held.slot(row - 1)).count
        } else if row < held.end {
            let is_step = self.lanes.flags_at(held.slot(row)).intersects(Flags::STEP);
            self.lanes.place_at(held.slot(row)).count.saturating_sub(is_step.into())
        } else {
            capped(self.head.earlier_steps.load(Relaxed))
        }
    }

    /// The row of the oldest of the newest `steps` steps, or `held.first` if fewer are held.
    pub fn row_of_newest(self, held: &HeldRows, steps: u64) -> u64 {
        let older = self.steps_before(held, held.end).saturating_sub(steps);
        let mut row = held.end;
        // No row holds two steps, so a jump by the difference never goes too far.
        while row > held.first {
            match self.steps_before(held, row).saturating_sub(older) {
                0 => break,
                surplus => row = row.saturating_sub(surplus).max(held.first),
            }
        }
        row
    }

    /// Whether no step will follow the one in `row`, whose flags these are, in its episode.
    #[inline]
    pub fn is_final(self, held: &HeldRows, row: u64, flags: Flags) -> bool {
        flags.intersects(Flags::ENDED | Flags::NO_NEXT)
            || if row + 1 < held.end {
                !self.lanes.flags_at(held.slot(row + 1)).intersects(Flags::STEP)
            } else {
                held.cut
            }
    }

    pub fn census(self) -> Census {
        self.read(|held| {
            let steps_written = self.steps_before(held, held.end);
            let steps_held = steps_written.saturating_sub(self.steps_before(held, held.first));
            Census {
                held: *held,
                steps_held: steps_held.min(held.end - held.first),
                steps_written,
                episodes_begun: if held.start < held.end {
                    self.lanes.place_at(held.slot(held.end - 1)).episode + 1
                } else {
                    capped(self.head.earlier_episodes.load(Relaxed))
                },
            }
        })
    }

    /// The rows that can be written before a step that is held would go.
    pub fn free_rows(self) -> u64 {
        let Census { held, steps_held, .. } = self.census();
        let oldest = held.first.saturating_sub(self.lanes.depth()).max(held.start);
        self.ring().capacity - if steps_held == 0 { 0 } else { held.end - oldest }
    }

    /// The steps that were written before the last `clear`.
    pub fn cleared_steps(self) -> u64 {
        capped(self.head.cleared_steps.load(Relaxed))
    }

    /// Drops every step held.
    pub fn clear(self) {
        let Census { held, steps_written, .. } = self.census();
        self.head.cleared_steps.fetch_max(steps_written, Relaxed);
        kill_point("clear.counted");
        self.counters().raise_floor(held.end);
        self.lanes.room_bell().ring();
    }

    /// For its writer: no step that is held or yet to come needs a row below this one. The newest
    /// row always stays, since it tells the lane's counts.
    pub fn unneeded_below(self) -> u64 {
        let held = self.held();
        held.first
            .saturating_sub(self.lanes.depth())
            .max(held.start)
            .min(held.end.saturating_sub(1))
    }

    /// For its writer: the committed rows that have not been given up.
    pub fn unreclaimed(self) -> Range<u64> {
        let end = self.held().end;
        self.head.reclaimed.load(Relaxed).clamp(end.saturating_sub(self.ring().slots), end)..end
    }

    /// The bytes at the start of its heap that have memory.
    #[inline]
    pub fn heap_bytes(self) -> u64 {
        let header = &self.lanes.segment.header;
        let backed =
            if header.max_bytes == 0 { self.head.heap_bytes.load(Relaxed) } else { u64::MAX };
        backed.min(header.lane_heap_bytes) & !7
    }

    /// For its writer, before it commits a row that uses them.
    pub fn set_heap_bytes(self, bytes: u64) {
        self.head.heap_bytes.store(bytes, Relaxed);
    }

    /// The slots of up to a ring's worth of rows: those up to the ring's end, and those after it.
    pub fn slots(self, rows: Range<u64>) -> [Range<u32>; 2] {
        let (first, base, slots) = (self.slot(rows.start), self.slot(0), self.ring().slots);
        let count = rows.end.saturating_sub(rows.start).min(slots) as u32;
        let before_wrap = count.min(base + slots as u32 - first);
        [first..first + before_wrap, base..base + count - before_wrap]
    }

    /// Asks for the cache lines that loading the held rows will need.
    #[inline]
    pub fn prefetch(self) {
        prefetch(&self.head.committed);
        prefetch(&self.head.reclaimed);
    }
}
