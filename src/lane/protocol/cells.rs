//! Words that belong to one row, one episode or one lane, and the log of changed priorities.

use super::Copied;
use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{AtomicU32, AtomicU64, fence, kill_point};

/// The id of the writer that has claimed a lane, or 0.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'a>(pub &'a AtomicU64);

impl Owner<'_> {
    pub fn id(self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Takes the lane from `last`, who is nobody or dead, and sees all that was written to it.
    pub fn replace(self, last: u64, writer: u64) -> bool {
        self.0.compare_exchange(last, writer, Acquire, Relaxed).is_ok()
    }

    pub fn give_up(self) {
        self.0.store(0, Release);
    }
}

/// A row's priority, tagged with the low bits of the row's number. Its sign bit is set while the
/// step is disabled.
#[derive(Clone, Copy)]
pub(crate) struct PriorityCell<'a>(pub &'a AtomicU64);

impl PriorityCell<'_> {
    const DISABLED: u32 = 1 << 31;

    /// For the lane's writer, before it commits. A row that is no step has 0.
    #[inline]
    pub fn init(self, row: u64, priority: f32) {
        self.0.store(row << 32 | u64::from(priority.to_bits()), Relaxed);
    }

    #[inline]
    pub fn get(self) -> f32 {
        self.signed().abs()
    }

    #[inline]
    pub fn signed(self) -> f32 {
        f32::from_bits(self.0.load(Relaxed) as u32)
    }

    /// The priority's bits in `word`, if that belongs to a step in `row`.
    #[inline]
    fn bits_of(word: u64, row: u64) -> Option<u32> {
        Some(word as u32).filter(|&bits| (word >> 32) as u32 == row as u32 && bits != 0)
    }

    #[inline]
    pub fn is_disabled(self, row: u64) -> bool {
        Self::bits_of(self.0.load(Relaxed), row).is_some_and(|bits| bits >= Self::DISABLED)
    }

    pub fn is_enabled(self, row: u64) -> bool {
        Self::bits_of(self.0.load(Relaxed), row).is_some_and(|bits| bits < Self::DISABLED)
    }

    /// Sets the priority if the cell still belongs to the step in `row`.
    #[inline]
    pub fn update(self, row: u64, priority: f32) -> bool {
        self.change(row, |bits| bits & Self::DISABLED | priority.to_bits())
    }

    /// Disables or enables the step in `row`, if the cell still belongs to it.
    pub fn set_disabled(self, row: u64, is_disabled: bool) -> bool {
        self.change(row, |bits| {
            bits & !Self::DISABLED | if is_disabled { Self::DISABLED } else { 0 }
        })
    }

    #[inline]
    fn change(self, row: u64, change: impl Fn(u32) -> u32) -> bool {
        let swap = |old| Self::bits_of(old, row).map(|bits| row << 32 | u64::from(change(bits)));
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
