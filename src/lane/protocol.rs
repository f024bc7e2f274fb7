//! Every memory ordering that one process relies on in another, and nothing else.
//!
//! This file sees atomics only through `super::sync`, so `tests/loom` compiles it as it is, and
//! fails if any ordering here could be weaker.

use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU32, AtomicU64, fence, kill_point};

/// A lane's two counters, which only grow.
#[derive(Clone, Copy)]
pub(crate) struct Counters<'a> {
    /// Rows below this one are complete.
    pub committed: &'a AtomicU64,
    /// Rows below this one may have been overwritten.
    pub reclaimed: &'a AtomicU64,
}

impl Counters<'_> {
    /// Publishes the rows below `end`.
    #[inline]
    pub fn commit(self, end: u64) {
        kill_point("write.filled");
        self.committed.store(end, Release);
        kill_point("write.committed");
    }

    /// Gives up the rows below `row`. After this, the writer looks at the pins.
    pub fn reclaim(self, row: u64) {
        self.reclaimed.store(row, Release);
        kill_point("reclaim.announced");
        // Either we see a reader's pin or it sees our counters. And whoever sees a byte that we
        // write after this also sees `row`.
        fence(SeqCst);
    }

    /// `reclaimed` and `committed`, the second no older than the first.
    #[inline]
    pub fn load(self) -> (u64, u64) {
        let reclaimed = self.reclaimed.load(Acquire);
        (reclaimed, self.committed.load(Acquire))
    }

    /// The oldest row that was whole during the copies that `_copied` followed.
    #[inline]
    pub fn oldest_intact(self, _copied: Copied) -> u64 {
        self.reclaimed.load(Relaxed)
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

const KIND: u64 = 3;
const FREE: u64 = 0;
const EVERY_ROW: u64 = 1;
const BY_LANE: u64 = 2;
const REVOKED: u64 = 3;
/// Counts a slot's uses, so that a revocation cannot hit the next one.
const SERIAL: u64 = 0xffff_fffc;

/// The pins of one reader slot.
#[derive(Clone, Copy)]
pub(crate) struct PinWords<'a> {
    /// The kind, the serial, and above them the milliseconds after which a writer may revoke.
    pub state: &'a AtomicU64,
    /// For each lane, one more than the oldest row pinned, or 0.
    pub lanes: &'a [AtomicU64],
    /// The word of the bitmap of pinning slots, and this slot's bit in it.
    pub bitmap: &'a AtomicU64,
    pub bit: u64,
}

/// A pin, as a writer found it.
#[derive(Clone, Copy)]
pub(crate) struct Pin {
    pub row: u64,
    state: u64,
}

impl Pin {
    /// How long it may stall a writer; 0 for ever.
    pub fn patience_ms(self) -> u64 {
        self.state >> 32
    }
}

impl PinWords<'_> {
    /// Pins every row of every lane. Windows loaded after this stay whole.
    pub fn pin_all(self, patience_ms: u32) {
        let serial = self.state.load(Relaxed).wrapping_add(KIND + 1) & SERIAL;
        self.state.store(u64::from(patience_ms) << 32 | serial | EVERY_ROW, Release);
        kill_point("pin.unannounced");
        self.bitmap.fetch_or(self.bit, Relaxed);
        fence(SeqCst);
        kill_point("pin.every_row");
    }

    /// Needs the rows of `lane` from `row` on, or none. A pin may fall only until [`Self::narrow`].
    #[inline]
    pub fn set(self, lane: usize, row: Option<u64>) {
        self.lanes[lane].store(row.map_or(0, |row| row + 1), Release);
    }

    /// Lets go of every row that [`Self::set`] has not named.
    pub fn narrow(self) {
        kill_point("pin.named");
        let state = self.state.load(Relaxed);
        if state & KIND == EVERY_ROW {
            // This fails only if the pins were revoked, and then they stay so.
            let _ = self.state.compare_exchange(state, state & !KIND | BY_LANE, Release, Relaxed);
        }
        kill_point("pin.narrowed");
    }

    pub fn release(self) {
        self.state.store(self.state.load(Relaxed) & SERIAL | FREE, Release);
        kill_point("pin.freed");
        self.bitmap.fetch_and(!self.bit, Release);
        kill_point("pin.withdrawn");
    }

    /// Whether the pins held during the copies that `_copied` followed.
    pub fn held(self, _copied: Copied) -> bool {
        self.state.load(Relaxed) & KIND != REVOKED
    }

    /// For a writer that has reclaimed: the slots of one word of the bitmap that may hold pins.
    pub fn pinning(bitmap: &AtomicU64) -> u64 {
        bitmap.load(Acquire)
    }

    /// For a writer that has reclaimed: calls `wait` while this slot pins a row of `lane` below
    /// `row`. Gives the row that it pins then, unless that cannot be a reclaimed one.
    pub fn outwait<E>(
        self,
        lane: usize,
        row: u64,
        mut wait: impl FnMut(Pin) -> Result<(), E>,
    ) -> Result<Option<u64>, E> {
        let mut found = self.find(lane);
        while let Some(pin) = found.filter(|pin| pin.row < row) {
            wait(pin)?;
            // A later use has seen our counters. Waiting for that too could starve us.
            found = self.find(lane).filter(|later| (later.state ^ pin.state) & SERIAL == 0);
        }
        Ok(found.map(|pin| pin.row))
    }

    /// This slot's pin in `lane`.
    pub fn find(self, lane: usize) -> Option<Pin> {
        let state = self.state.load(Acquire);
        let row = match state & KIND {
            EVERY_ROW => 0,
            BY_LANE => self.lanes[lane].load(Acquire).checked_sub(1)?,
            FREE => return None,
            _ => {
                // The reader must learn of the revocation if it sees a byte that we write now.
                fence(Release);
                return None;
            }
        };
        Some(Pin { row, state })
    }

    /// Breaks the pins, unless the slot has moved on. The writer then looks again.
    pub fn revoke(self, pin: Pin) {
        let _ = self.state.compare_exchange(pin.state, pin.state | REVOKED, Relaxed, Relaxed);
        kill_point("revoke.done");
    }
}

/// A row's priority, tagged with the low bits of the row's number.
#[derive(Clone, Copy)]
pub(crate) struct PriorityCell<'a>(pub &'a AtomicU64);

impl PriorityCell<'_> {
    /// For the lane's writer, before it commits. A row that is no step has 0.
    #[inline]
    pub fn init(self, row: u64, priority: f32) {
        self.0.store(row << 32 | u64::from(priority.to_bits()), Relaxed);
    }

    #[inline]
    pub fn get(self) -> f32 {
        f32::from_bits(self.0.load(Relaxed) as u32)
    }

    /// Sets the priority if the cell still belongs to the step in `row`.
    #[inline]
    pub fn update(self, row: u64, priority: f32) -> bool {
        let new = row << 32 | u64::from(priority.to_bits());
        let swap = |old: u64| (old >> 32 == new >> 32 && old as u32 != 0).then_some(new);
        self.0.fetch_update(Relaxed, Relaxed, swap).is_ok()
    }
}

/// The slots whose priorities one reader has changed: a ring, of a power of two of entries.
#[derive(Clone, Copy)]
pub(crate) struct Log<'a> {
    pub begun: &'a AtomicU64,
    pub done: &'a AtomicU64,
    pub entries: &'a [AtomicU32],
}

impl Log<'_> {
    /// The most slots that one [`Self::record`] takes.
    pub fn chunk(self) -> usize {
        (self.entries.len() / 4).min(256)
    }

    /// Logs `slots`, then lets `swap` change their cells. Dying in between hides no change.
    pub fn record(self, slots: impl Iterator<Item = u32>, swap: impl FnOnce()) {
        let mut end = self.begun.load(Relaxed);
        // A follower that reads one of these entries in place of an old one sees `begun` too.
        fence(Release);
        for slot in slots {
            self.entry(end).store(slot, Relaxed);
            end = end.wrapping_add(1);
        }
        kill_point("priority.logged");
        self.begun.store(end, Release);
        kill_point("priority.begun");
        swap();
        kill_point("priority.swapped");
        self.finish();
    }

    /// Says that no cell which was logged will change any more. A dead owner's successor says so too.
    pub fn finish(self) {
        self.done.store(self.begun.load(Relaxed), Release);
    }

    /// Visits what was logged from `cursor` on, and moves that. The caller rereads those cells or,
    /// if this is false because the log has lapped it, all cells.
    pub fn follow(self, cursor: &mut u64, mut visit: impl FnMut(u32)) -> bool {
        let from = std::mem::replace(cursor, self.done.load(Acquire));
        let count = self.begun.load(Acquire).wrapping_sub(from);
        let room = (self.entries.len() - self.chunk()) as u64;
        if count > room {
            return false;
        }
        (0..count).for_each(|at| visit(self.entry(from.wrapping_add(at)).load(Relaxed)));
        Copied::now();
        self.begun.load(Relaxed).wrapping_sub(from) <= room
    }

    #[inline]
    fn entry(&self, position: u64) -> &AtomicU32 {
        &self.entries[position as usize & (self.entries.len() - 1)]
    }
}

/// Says which of a row's two copies of its mutable fields is current: the lowest bit does.
#[derive(Clone, Copy)]
pub(crate) struct Version<'a>(pub &'a AtomicU64);

impl Version<'_> {
    /// For the lane's writer, which fills copy 0, before it commits.
    #[inline]
    pub fn init(self) {
        self.0.store(0, Relaxed);
    }

    #[inline]
    pub fn load(self) -> u64 {
        self.0.load(Acquire)
    }

    /// Whether the copy that `version` named was left alone until `_copied`.
    #[inline]
    pub fn is_still(self, version: u64, _copied: Copied) -> bool {
        self.0.load(Relaxed) == version
    }

    /// The period in which the row was last rewritten; 0 if it never was, or lies in memory.
    pub fn period(self) -> u32 {
        (self.0.load(Relaxed) >> 32) as u32
    }

    /// After a crash: goes back to the other copy if this one is of `period` or later.
    pub fn undo_from(self, period: u32) {
        if self.period() >= period.max(1) {
            self.0.store(!self.0.load(Relaxed) & 1, Relaxed);
        }
    }

    /// For the one updater, with the row pinned: `write` fills the idle copy, which it is given.
    pub fn rewrite(self, period: u32, write: impl FnOnce(u32)) {
        let next = u64::from(period) << 32 | u64::from((self.load() as u32).wrapping_add(1));
        // A slow reader of the idle copy that sees our bytes also sees that its version is old.
        fence(Release);
        write(next as u32 & 1);
        kill_point("update.filled");
        self.0.store(next, Release);
        kill_point("update.flipped");
    }
}

/// Words that one writer replaces together, under a stamp that is new each time and never 0.
#[derive(Clone, Copy)]
pub(crate) struct Stamped<'a, const N: usize> {
    pub stamp: &'a AtomicU64,
    pub words: [&'a AtomicU64; N],
}

impl<const N: usize> Stamped<'_, N> {
    pub fn write(self, stamp: u64, values: [u64; N]) {
        self.erase();
        fence(Release);
        self.words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        kill_point("write.episode_unstamped");
        self.stamp.store(stamp, Release);
        kill_point("write.episode_stamped");
    }

    pub fn erase(self) {
        self.stamp.store(0, Relaxed);
    }

    /// The stamp and its words, unless they are erased or being replaced.
    pub fn read(self) -> Option<(u64, [u64; N])> {
        let stamp = self.stamp.load(Acquire);
        let values = self.words.map(|word| word.load(Relaxed));
        Copied::now();
        (stamp != 0 && self.stamp.load(Relaxed) == stamp).then_some((stamp, values))
    }
}
