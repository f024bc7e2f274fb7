//! The words by which a reader keeps writers off its rows.

use super::Copied;
use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU64, fence, kill_point};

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
    /// Pins every row of every lane. The rows that are found held after this stay whole.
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
