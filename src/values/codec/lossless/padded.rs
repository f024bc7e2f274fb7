//! The encoder's copy of a frame, laid out so that its loops see only whole blocks.

use std::collections::TryReserveError;

use super::kernels::{BLOCK, Block};
use super::zeroed;

/// A frame with a block of zeros before it, and zeros after it up to a whole block.
pub(super) struct Padded {
    frame_bytes: usize,
    blocks: Vec<AlignedBlock>,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct AlignedBlock(Block);

impl Padded {
    pub(super) fn new(frame_bytes: usize) -> Result<Self, TryReserveError> {
        Ok(Self { frame_bytes, blocks: zeroed(1 + frame_bytes.div_ceil(BLOCK))? })
    }

    pub(super) fn frame(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.blocks[1..])[..self.frame_bytes]
    }

    pub(super) fn frame_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.blocks[1..])[..self.frame_bytes]
    }

    pub(super) fn blocks(&self) -> &[Block] {
        bytemuck::cast_slice(&self.blocks[1..])
    }

    /// The blocks that begin one byte earlier.
    pub(super) fn shifted_blocks(&self) -> &[Block] {
        bytemuck::cast_slice::<_, u8>(&self.blocks)[BLOCK - 1..].as_chunks().0
    }
}
