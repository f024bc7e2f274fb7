//! A lane's counters: how its writer makes room and commits, and what readers learn from them.

use std::ops::Range;

use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU64, fence, kill_point};
use super::{Pin, PinWords};

/// The size of a lane, in rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    /// The most rows that it holds.
    pub capacity: u64,
    /// Those and the spare rows, which the writer fills so that it never touches a row that is held.
    pub slots: u64,
    /// Counters are read no higher than this, so that ids and sums of rows never overflow.
    pub row_limit: u64,
}

/// What a writer knows of its own rows when it needs room.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub lane: usize,
    pub committed: u64,
    /// The rows below this one were known to be free.
    pub had: u64,
    /// The rows below this one must be free now.
    pub needed: u64,
}

/// The old rows that a writer gives up. Each number is the row below which they lie.
#[derive(Clone, Copy)]
pub(crate) struct OldRows {
    pub lane: usize,
    pub known_free: u64,
    /// A pin on one of these is waited for.
    pub needed: u64,
    pub wanted: u64,
}

/// Row numbers that only grow.
#[derive(Clone, Copy)]
pub(crate) struct Counters<'a> {
    /// Rows below this one are complete.
    pub committed: &'a AtomicU64,
    /// Rows below this one may have been overwritten.
    pub reclaimed: &'a AtomicU64,
    /// Steps below this row were cleared, or dropped to make room in the heap.
    pub floor: &'a AtomicU64,
    /// The newest episode is cut if this equals `committed`.
    pub cut_at: &'a AtomicU64,
    /// Rows below this one are on the disk.
    pub flushed: &'a AtomicU64,
}

impl Counters<'_> {
    /// Publishes the rows below `end`.
    #[inline]
    pub fn commit(self, end: u64) {
        kill_point("write.filled");
        self.committed.store(end, Release);
        kill_point("write.committed");
    }

    /// Says that no step will follow row `end - 1` in its episode. This also publishes a flag that
    /// the row was given after its commit.
    #[inline]
    pub fn cut(self, end: u64) {
        self.cut_at.store(end, Release);
    }

    /// Whether the episode of the rows before `end` is cut, so that their flags are final.
    #[inline]
    pub fn is_cut_at(self, end: u64) -> bool {
        self.cut_at.load(Acquire) == end
    }

    /// Gives up old rows, waits for the pins that are in the way, and gives the row below which the
    /// writer may now fill.
    ///
    /// `sync` must put `reclaimed` on the disk. `pinning` gives the reader slots that may hold pins,
    /// each with its number, and `wait` is called for as long as one of those is in the way.
    pub fn make_room<'p, E, Readers: Iterator<Item = (usize, PinWords<'p>)>>(
        self,
        ring: Ring,
        room: Room,
        sync: impl FnOnce() -> Result<(), E>,
        pinning: impl FnOnce() -> Readers,
        wait: impl FnMut(usize, Pin) -> Result<(), E>,
    ) -> Result<u64, E> {
        // Going half the spare further than needed makes this rare, and never reaches a held row.
        let wanted = (room.needed + (ring.slots - ring.capacity) / 2).saturating_sub(ring.slots);
        let rows = OldRows {
            lane: room.lane,
            known_free: room.had.saturating_sub(ring.slots),
            needed: room.needed.saturating_sub(ring.slots),
            wanted: wanted.min(room.committed.saturating_sub(ring.capacity)),
        };
        Ok(self.reclaim(rows, sync, pinning, wait)? + ring.slots)
    }

    /// Gives up rows that no held step needs, and gives the row below which slots and bytes of the
    /// heap may be reused. The functions are those of [`Self::make_room`].
    pub fn reclaim<'p, E, Readers: Iterator<Item = (usize, PinWords<'p>)>>(
        self,
        rows: OldRows,
        sync: impl FnOnce() -> Result<(), E>,
        pinning: impl FnOnce() -> Readers,
        mut wait: impl FnMut(usize, Pin) -> Result<(), E>,
    ) -> Result<u64, E> {
        let reclaimed = rows.wanted.max(self.reclaimed.load(Relaxed));
        self.reclaimed.store(reclaimed, Release);
        kill_point("reclaim.announced");
        // Either we see a reader's pin and a flusher's mark, or they see our counters. And whoever
        // sees a byte that we write after this also sees `reclaimed`.
        fence(SeqCst);
        // Before a flushed row is overwritten, the disk must know that it is gone.
        if rows.known_free < reclaimed.min(self.flushed.load(Relaxed)) {
            sync()?;
        }
        let mut free_below = reclaimed;
        for (reader, pins) in pinning() {
            let pinned = pins.outwait(rows.lane, rows.needed, |pin| wait(reader, pin))?;
            free_below = pinned.map_or(free_below, |row| row.min(free_below));
        }
        kill_point("reclaim.cleared");
        Ok(free_below)
    }

    /// Stops holding the steps below a committed row. That changes the revision, which `reclaimed`
    /// does not, so it must come before their rows are [reclaimed](Self::reclaim).
    pub fn raise_floor(self, row: u64) {
        self.floor.fetch_max(row, Release);
        kill_point("floor.raised");
    }

    /// The rows that are held, those that serve only as frames or were cleared included, and the floor.
    #[inline]
    pub fn held(self, ring: Ring) -> (Range<u64>, u64) {
        // In this order, `committed` is no older than the others.
        let floor = self.floor.load(Acquire);
        let reclaimed = self.reclaimed.load(Acquire);
        let end = self.committed.load(Acquire).min(ring.row_limit);
        (end.saturating_sub(ring.capacity).max(reclaimed).min(end)..end, floor)
    }

    /// Changes whenever the steps that are held do, and costs one cache line.
    #[inline]
    pub fn revision(self) -> u64 {
        let words = [self.committed, self.floor, self.cut_at];
        words.iter().fold(1, |sum, word| sum.wrapping_add(word.load(Relaxed)))
    }

    /// Whether the rows from `row` on were whole during the copies that `_copied` followed.
    #[inline]
    pub fn were_intact(self, ring: Ring, row: u64, _copied: Copied) -> bool {
        self.reclaimed.load(Relaxed).min(ring.row_limit) <= row
    }

    /// Says of each lane that its rows below an end are on the disk. The caller then syncs the
    /// counters: a writer that reclaims meanwhile sees its mark, or has `reclaimed` synced with it.
    pub fn mark_flushed(lanes: impl Iterator<Item = (Self, u64)>) {
        for (counters, end) in lanes {
            counters.flushed.store(end, Relaxed);
            kill_point("flush.marked");
        }
        fence(SeqCst);
    }

    /// Starts a new lane whose slots have been filled with `rows`. Its open episode is cut.
    pub fn resume(self, rows: Range<u64>, floor: u64) {
        self.reclaimed.store(rows.start, Relaxed);
        self.floor.store(floor, Relaxed);
        self.cut_at.store(rows.end, Relaxed);
        self.commit(rows.end);
    }
}

/// Proof that checks made from now on come after the copies made so far.
#[derive(Clone, Copy)]
pub(crate) struct Copied(());

impl Copied {
    #[inline]
    pub fn now() -> Self {
        fence(Acquire);
        Self(())
    }
}
