//! Aligned memory for columns, recycled so that a sampling loop neither zeroes nor faults pages.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::memory;
use crate::Result;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

const POOL_BLOCKS: usize = 64;
const POOL_LINES: usize = (128 << 20) / size_of::<Line>();

struct Pool {
    /// Oldest first.
    blocks: Vec<Box<[Line]>>,
    lines: usize,
}

/// Only ever tried, never waited for: a fork may have copied it locked.
static POOL: Mutex<Pool> = Mutex::new(Pool { blocks: Vec::new(), lines: 0 });

#[derive(Clone)]
pub(super) struct Block {
    lines: Box<[Line]>,
    len: usize,
}

impl Block {
    /// `len` bytes that may hold an earlier column's contents.
    pub fn recycled(len: usize) -> Result<Self> {
        let count = len.div_ceil(size_of::<Line>());
        let pooled = POOL.try_lock().and_then(|mut pool| {
            let at = pool.blocks.iter().rposition(|block| block.len() == count)?;
            pool.lines -= count;
            Some(pool.blocks.remove(at))
        });
        pooled.map_or_else(|| Self::zeroed(len), |lines| Ok(Self { lines, len }))
    }

    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { lines: memory::zeros(len.div_ceil(size_of::<Line>()))?.into(), len })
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
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
