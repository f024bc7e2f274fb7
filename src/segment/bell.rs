//! A word by which one process wakes those that wait for it.
//!
//! It only shortens waits, and so needs no memory ordering. A ring can be missed and a ringer can
//! die, so whoever listens also wakes by a timeout.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::thread::futex;

/// A futex whose value is odd while somebody listens. Each ring makes it the next even number.
#[derive(Clone, Copy)]
pub(crate) struct Bell<'a> {
    pub word: &'a AtomicU32,
    /// Whether nearly all that its listeners wait for rings it, so that they may sleep long.
    pub is_reliable: bool,
}

impl Bell<'_> {
    /// Wakes all who listen. Without a listener it is one load, of a word that nobody is changing.
    #[inline]
    pub fn ring(self) {
        let value = self.word.load(Relaxed);
        if value & 1 == 1 {
            self.wake(value);
        }
    }

    #[cold]
    fn wake(self, value: u32) {
        if self.word.compare_exchange(value, value.wrapping_add(1), Relaxed, Relaxed).is_ok() {
            // If this fails, the listeners' timeouts wake them.
            let _ = futex::wake(self.word, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Asks for the next ring, and gives the value that the word has until then.
    pub(super) fn listen(self) -> u32 {
        self.word.fetch_or(1, Relaxed) | 1
    }

    pub(super) fn has_rung(self, listened_at: u32) -> bool {
        self.word.load(Relaxed) != listened_at
    }

    /// Sleeps until the ring, a signal, or the end of `slice`. The caller looks again in each case.
    pub(super) fn sleep(self, listened_at: u32, slice: Duration) {
        let slice = futex::Timespec::try_from(slice).expect("a slice is a fraction of a second");
        let _ = futex::wait(self.word, futex::Flags::empty(), listened_at, Some(&slice));
    }
}
