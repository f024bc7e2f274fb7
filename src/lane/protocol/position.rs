//! A queue's position: one word that names a vector of cursors, so that one swap moves all lanes.
//!
//! Each reader slot has two vectors, which only its owner fills. The position names at most one of
//! them, so the other is idle, and a consumer that stops while it fills that one holds up nobody.

use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{AtomicU64, fence, kill_point};

/// The bits of the position that name a vector. Those above count the swaps.
const VECTOR: u64 = 0xff;

/// The position's word, and a function that finds a vector by its number.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a, V> {
    pub word: &'a AtomicU64,
    pub vector: V,
}

impl<'a, V: Fn(usize) -> &'a [AtomicU64]> Position<'a, V> {
    /// Gives the word, and what `copy` makes of its vector. None if the position moved meanwhile.
    #[inline]
    pub fn try_read<T>(&self, copy: impl FnOnce(&[AtomicU64]) -> T) -> Option<(u64, T)> {
        let seen = self.word.load(Acquire);
        let copied = copy((self.vector)((seen & VECTOR) as usize));
        fence(Acquire);
        (self.word.load(Relaxed) == seen).then_some((seen, copied))
    }

    /// Moves the position, unless it is no longer `seen`. The caller owns the reader slot. `fill`
    /// gets the word that the position will have, and the vector to fill.
    pub fn swap(&self, seen: u64, slot: usize, fill: impl FnOnce(u64, &[AtomicU64])) -> bool {
        // Since `seen`, an earlier owner of the slot may have put its other vector to use.
        if self.word.load(Relaxed) != seen {
            return false;
        }
        let first = 2 * slot as u64;
        let idle = first + u64::from(seen & VECTOR == first);
        let next = (seen | VECTOR).wrapping_add(1) | idle;
        // Whoever still copies the idle vector and sees a word of ours also sees that it is idle.
        fence(Release);
        fill(next, (self.vector)(idle as usize));
        kill_point("take.filled");
        let is_swapped = self.word.compare_exchange(seen, next, Release, Relaxed).is_ok();
        kill_point("take.swapped");
        is_swapped
    }
}
