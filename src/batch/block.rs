//! Aligned memory for columns, recycled so that a sampling loop neither zeroes nor faults pages.

use std::ops::{Deref, DerefMut, RangeInclusive};

use parking_lot::Mutex;

use super::memory;
use crate::Result;

const LINE: usize = 64;
const POOL_BLOCKS: usize = 64;
const POOL_LINES: usize = (128 << 20) / LINE;

/// Whole cache lines, and one more from which to align them. Asked for that alignment, the
/// allocator would zero fresh pages again by hand.
#[derive(Default)]
struct Lines(Box<[u8]>);

impl Lines {
    fn new(count: usize) -> Result<Self> {
        memory::zeros_to_fill((count + 1).saturating_mul(LINE)).map(|bytes| Self(bytes.into()))
    }

    fn len(&self) -> usize {
        (self.0.len() / LINE).saturating_sub(1)
    }

    #[inline]
    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % LINE
    }
}

struct Pool {
    /// Oldest first.
    blocks: Vec<Lines>,
    lines: usize,
}

/// Only ever tried, never waited for: a fork may have copied it locked.
static POOL: Mutex<Pool> = Mutex::new(Pool { blocks: Vec::new(), lines: 0 });

pub(super) struct Block {
    lines: Lines,
    len: usize,
}

impl Block {
    /// `len` bytes that may hold an earlier column's contents.
    pub fn recycled(len: usize) -> Result<Self> {
        let count = len.div_ceil(LINE);
        Self::take(len, count..=count, count)
    }

    /// Like [`Self::recycled`], for a size that differs from batch to batch. A new block has room
    /// to spare, so that it fits the later ones too.
    pub fn of_about(len: usize) -> Result<Self> {
        const MOST_SPARE_LINES: usize = POOL_LINES / 32;
        let count = len.div_ceil(LINE);
        Self::take(len, count..=2 * count, count + (count / 4).min(MOST_SPARE_LINES))
    }

    /// A block of the pool whose lines are within `fitting`, or else one of `new` lines.
    #[inline]
    fn take(len: usize, fitting: RangeInclusive<usize>, new: usize) -> Result<Self> {
        let pooled = POOL.try_lock().and_then(|mut pool| {
            let at = pool.blocks.iter().rposition(|block| fitting.contains(&block.len()))?;
            pool.lines -= pool.blocks[at].len();
            Some(pool.blocks.remove(at))
        });
        let lines = pooled.map_or_else(|| Lines::new(new), Ok)?;
        Ok(Self { lines, len })
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        let mut copy = Self { lines: Lines(vec![0; self.lines.0.len()].into()), len: self.len };
        copy.copy_from_slice(self);
        copy
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if (1..=POOL_LINES / 2).contains(&self.lines.len())
            && let Some(mut pool) = POOL.try_lock()
        {
            pool.lines += self.lines.len();
            pool.blocks.push(std::mem::take(&mut self.lines));
            while pool.blocks.len() > POOL_BLOCKS || pool.lines > POOL_LINES {
                pool.lines -= pool.blocks.remove(0).len();
            }
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.lines.0[self.lines.start()..][..self.len]
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.lines.start();
        &mut self.lines.0[start..][..self.len]
    }
}
