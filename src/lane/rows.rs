//! What a lane's rows are, and which of them it holds.
//!
//! Counters and metadata are untrusted. Whatever they say, a row maps to a slot of its lane.

use std::ops::{BitOr, Range};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::protocol::{Copied, Counters, PriorityCell, Version};
use crate::segment::layout::Head;
use crate::segment::{Segment, kill_point, prefetch};

/// The byte of a row's metadata that sampling reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(pub u8);

impl Flags {
    /// A step. Any other row leads into an episode, and holds only a frame.
    pub const STEP: Self = Self(1);
    pub const TERMINATED: Self = Self(2);
    pub const TRUNCATED: Self = Self(4);
    /// A step whose successor is unknown. It is the last of its episode.
    pub const NO_NEXT: Self = Self(8);
    /// An episode's step 0.
    pub const FIRST: Self = Self(16);
    /// An episode's first row.
    pub const HEAD: Self = Self(32);
    pub const ENDED: Self = Self(Self::TERMINATED.0 | Self::TRUNCATED.0);

    /// Whether any of `other` is set.
    #[inline]
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub fn when(self, condition: bool) -> Self {
        Self(self.0 * u8::from(condition))
    }

    /// Whether a learner would bootstrap from this step's successor, and there is none.
    #[inline]
    pub fn lacks_successor(self) -> bool {
        self.0 & (Self::NO_NEXT.0 | Self::TERMINATED.0) == Self::NO_NEXT.0
    }
}

impl BitOr for Flags {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Where a row stands. A table is one episode that never ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Place {
    /// A step's number in its episode; 0 in other rows.
    pub step: u64,
    /// The rows that lead into the episode, up to and including this one.
    pub lead: u64,
    pub episode: u64,
    /// Steps in the lane up to and including this row.
    pub count: u64,
}

/// A lane's rows at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Window {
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

impl Window {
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

/// The flags of every slot. A loop that keeps this need not find the column again.
#[derive(Clone, Copy)]
pub(crate) struct AllFlags<'a>(&'a [AtomicU8]);

impl AllFlags<'_> {
    /// None are set for a slot that does not exist.
    #[inline(always)]
    pub fn at(self, slot: u32) -> Flags {
        Flags(self.0.get(slot as usize).map_or(0, |flags| flags.load(Relaxed)))
    }

    #[inline(always)]
    pub fn prefetch(self, slot: u32) {
        self.0.get(slot as usize).inspect(|flags| prefetch(*flags));
    }
}

impl Segment {
    #[inline(always)]
    pub fn all_flags(&self) -> AllFlags<'_> {
        AllFlags(self.flags())
    }

    #[inline(always)]
    pub fn flags_at(&self, slot: u32) -> Flags {
        self.all_flags().at(slot)
    }

    /// Zeros for a slot that does not exist. Numbers are capped so that their sums never overflow.
    #[inline]
    pub fn place_at(&self, slot: u32) -> Place {
        self.places().get(slot as usize).map_or_else(Place::default, |words| {
            let step = words.step.load(Relaxed);
            let [episode, count] =
                [&words.episode, &words.count].map(|it| capped(it.load(Relaxed)));
            Place { step: step >> 16, lead: step & 0xffff, episode, count }
        })
    }

    #[inline]
    pub fn priority_at(&self, slot: u32) -> f32 {
        self.priorities().get(slot as usize).map_or(0.0, |cell| PriorityCell(cell).get())
    }

    /// Sets all of a row's metadata. For its lane's writer, which has put mutable fields in copy 0.
    #[inline(always)]
    pub fn describe(&self, slot: u32, row: u64, flags: Flags, place: Place, priority: f32) {
        let slot = slot as usize;
        kill_point("write.values");
        self.flags()[slot].store(flags.0, Relaxed);
        kill_point("write.flags");
        let words = &self.places()[slot];
        words.step.store(place.step << 16 | place.lead, Relaxed);
        words.episode.store(place.episode, Relaxed);
        words.count.store(place.count, Relaxed);
        PriorityCell(&self.priorities()[slot]).init(row, priority);
        if let Some(version) = self.versions().get(slot) {
            Version(version).init();
        }
    }

    /// [`Lane::was_intact`] for each lane and row.
    pub fn were_intact(&self, rows: &[(u32, u64)], copied: Copied) -> bool {
        let (heads, limit) = (self.heads(), self.geometry.row_limit());
        rows.iter().all(|&(lane, row)| {
            counters(&heads[lane as usize]).oldest_intact(copied).min(limit) <= row
        })
    }

    /// The slot before this one in its lane.
    #[inline]
    pub fn slot_before(&self, slot: u32) -> u32 {
        let slots = self.geometry.lane_slots as u32;
        if slot.is_multiple_of(slots) { slot + slots - 1 } else { slot - 1 }
    }

    /// How many rows before a step its `obs` can reach.
    #[inline]
    pub fn depth(&self) -> u64 {
        if self.schema.has_episodes() { self.schema.stack() as u64 } else { 0 }
    }
}

#[inline(always)]
fn counters(head: &Head) -> Counters<'_> {
    Counters { committed: &head.committed, reclaimed: &head.reclaimed }
}

/// Low enough that a sum over all lanes fits an `i64`.
pub(super) fn capped(count: u64) -> u64 {
    count.min(1 << 46)
}

/// A lane's totals at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Census {
    pub window: Window,
    pub steps_held: u64,
    pub steps_written: u64,
    /// The number that the next episode gets.
    pub episodes_begun: u64,
}

/// One ring.
#[derive(Clone, Copy)]
pub(crate) struct Lane<'a> {
    pub segment: &'a Segment,
    pub index: usize,
    pub head: &'a Head,
}

impl<'a> Lane<'a> {
    #[inline]
    pub(super) fn new(segment: &'a Segment, index: usize) -> Self {
        Self { segment, index, head: &segment.heads()[index] }
    }

    #[inline]
    pub(super) fn counters(self) -> Counters<'a> {
        counters(self.head)
    }

    #[inline]
    pub fn slot(self, row: u64) -> u32 {
        let slots = self.segment.geometry.lane_slots;
        (self.index as u64 * slots + row % slots) as u32
    }

    /// Whether the rows from `row` on were whole during the copies that `copied` followed.
    #[inline]
    pub fn was_intact(self, row: u64, copied: Copied) -> bool {
        self.bounded(self.counters().oldest_intact(copied)) <= row
    }

    #[inline]
    fn bounded(self, row: u64) -> u64 {
        row.min(self.segment.geometry.row_limit())
    }

    /// Changes whenever the window does, and costs one cache line.
    #[inline]
    pub fn revision(self) -> u64 {
        let Head { committed, floor, cut_at, .. } = self.head;
        [committed, floor, cut_at].iter().fold(1, |sum, word| sum.wrapping_add(word.load(Relaxed)))
    }

    #[inline]
    pub fn window(self) -> Window {
        if self.segment.depth() <= 1 { self.racy_window() } else { self.read(|window| *window) }
    }

    /// Runs `look` over a window's metadata, again if that was overwritten meanwhile.
    pub fn read<T>(self, mut look: impl FnMut(&Window) -> T) -> T {
        loop {
            let window = self.racy_window();
            let seen = look(&window);
            if window.start == window.end || self.was_intact(window.start, Copied::now()) {
                return seen;
            }
        }
    }

    #[inline]
    fn racy_window(self) -> Window {
        let geometry = &self.segment.geometry;
        let (reclaimed, end) = self.counters().load();
        let end = self.bounded(end);
        let start = end.saturating_sub(geometry.lane_capacity).max(reclaimed).min(end);
        let slots = geometry.lane_slots as u32;
        let mut window = Window {
            start,
            first: start + self.segment.depth(),
            end,
            cut: self.head.cut_at.load(Relaxed) == end && self.segment.schema.has_episodes(),
            start_position: (start % geometry.lane_slots) as u32,
            base: self.index as u32 * slots,
            slots,
        };
        // The steps of an episode that begins here need none of the frames that are gone.
        let is_head = |&row: &u64| self.segment.flags_at(window.slot(row)).has(Flags::HEAD);
        let head = (start..window.first.min(end).saturating_sub(1)).find(is_head);
        let first = head.map_or(window.first, |head| head + 1);
        window.first = first.max(self.head.floor.load(Relaxed)).min(end);
        window
    }

    /// The steps ever written before `row`, which lies in the window or at its end.
    pub fn steps_before(self, window: &Window, row: u64) -> u64 {
        if row > window.start {
            self.segment.place_at(window.slot(row - 1)).count
        } else if row < window.end {
            let is_step = self.segment.flags_at(window.slot(row)).has(Flags::STEP);
            self.segment.place_at(window.slot(row)).count.saturating_sub(is_step.into())
        } else {
            capped(self.head.earlier_steps.load(Relaxed))
        }
    }

    /// The row of the oldest of the newest `steps` steps, or `window.first` if fewer are held.
    pub fn row_of_newest(self, window: &Window, steps: u64) -> u64 {
        let older = self.steps_before(window, window.end).saturating_sub(steps);
        let mut row = window.end;
        // No row holds two steps, so a jump by the difference never goes too far.
        while row > window.first {
            match self.steps_before(window, row).saturating_sub(older) {
                0 => break,
                surplus => row = row.saturating_sub(surplus).max(window.first),
            }
        }
        row
    }

    /// Whether no step will follow the one in `row`, whose flags these are, in its episode.
    #[inline]
    pub fn is_final(self, window: &Window, row: u64, flags: Flags) -> bool {
        flags.has(Flags::ENDED | Flags::NO_NEXT)
            || if row + 1 < window.end {
                !self.segment.flags_at(window.slot(row + 1)).has(Flags::STEP)
            } else {
                window.cut
            }
    }

    pub fn census(self) -> Census {
        self.read(|window| {
            let steps_written = self.steps_before(window, window.end);
            let steps_held = steps_written.saturating_sub(self.steps_before(window, window.first));
            Census {
                window: *window,
                steps_held: steps_held.min(window.end - window.first),
                steps_written,
                episodes_begun: if window.start < window.end {
                    self.segment.place_at(window.slot(window.end - 1)).episode + 1
                } else {
                    capped(self.head.earlier_episodes.load(Relaxed))
                },
            }
        })
    }

    /// The rows that can be written before a step that is held would go.
    pub fn free_rows(self) -> u64 {
        let Census { window, steps_held, .. } = self.census();
        let oldest = window.first.saturating_sub(self.segment.depth()).max(window.start);
        self.segment.geometry.lane_capacity - if steps_held == 0 { 0 } else { window.end - oldest }
    }

    /// The steps that were written before the last `clear`.
    pub fn cleared_steps(self) -> u64 {
        capped(self.head.cleared_steps.load(Relaxed))
    }

    /// Drops every step held.
    pub fn clear(self) {
        let Census { window, steps_written, .. } = self.census();
        self.head.cleared_steps.fetch_max(steps_written, Relaxed);
        kill_point("clear.counted");
        self.head.floor.fetch_max(window.end, Relaxed);
        kill_point("clear.raised");
    }

    /// Starts reading these rows from the disk, if that is where they are.
    pub fn read_ahead(self, rows: Range<u64>) {
        let slots = self.segment.geometry.lane_slots;
        let (first, count) =
            (self.slot(rows.start), rows.end.saturating_sub(rows.start).min(slots));
        let before_wrap = count.min(slots - rows.start % slots);
        self.segment.read_ahead(first..first + before_wrap as u32);
        self.segment.read_ahead(self.slot(0)..self.slot(0) + (count - before_wrap) as u32);
    }
}
