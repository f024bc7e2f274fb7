//! The work on a few dozen bytes that depends on the processor, and the loops that codings share.

use super::Damaged;

pub(super) const BLOCK: usize = 64;
pub(super) type Block = [u8; BLOCK];
/// Eight words of four bytes.
pub(super) type Group = [u8; 32];

/// Bytes that a kernel may touch from the start of a block's values: one value from before the
/// block, one for each byte, and room for a whole vector after the last.
pub(super) const REACH: usize = BLOCK + 16;

/// Each kind of processor does these in its own way, with the same result.
pub(super) trait Kernels: Copy {
    /// Runs `work` with the instructions that these kernels need, so that they are inlined in it.
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R;

    /// A bit for each byte at which the blocks differ.
    fn differing_bytes(self, one: &Block, other: &Block) -> u64;

    /// A bit for each word at which the groups differ.
    fn differing_words(self, one: &Group, other: &Group) -> u8;

    /// Moves the marked bytes to the start. The bytes after them may be anything.
    fn pack(self, octet: [u8; 8], marks: u8) -> [u8; 8];

    /// Moves the marked words to the start. The words after them may be anything.
    fn pack_words(self, group: &Group, marks: u8) -> Group;

    /// XORs each marked byte of `block` with the next of `values[1..]`. With `RUNS`, each other byte
    /// is XORed with the value last used, which at first is `values[0]`.
    fn apply_bytes<const RUNS: bool>(self, values: &[u8; REACH], marks: u64, block: &mut Block);

    /// XORs the marked words of `group` with as many words from the end of `values`.
    fn apply_words(self, values: &Group, marks: u8, group: &mut Group);
}

/// Sets a bit of `marks` for each byte of `source` that is not zero, and counts them.
#[inline(always)]
pub(super) fn mark_nonzero(kernels: impl Kernels, source: &[Block], marks: &mut [Block]) -> usize {
    let mut count = 0;
    for (block, marks) in source.iter().zip(marks.as_flattened_mut().as_chunks_mut().0) {
        let bits = kernels.differing_bytes(block, &[0; BLOCK]);
        *marks = bits.to_le_bytes();
        count += bits.count_ones() as usize;
    }
    count
}

/// Writes the marked bytes of `source` to `out`, and counts them.
#[inline(always)]
pub(super) fn pack_marked(
    kernels: impl Kernels,
    source: &[Block],
    marks: &[Block],
    out: &mut [u8],
) -> usize {
    let mut end = 0;
    for (block, marks) in source.iter().zip(marks.as_flattened().as_chunks::<8>().0) {
        if *marks != [0; 8] {
            let (out, mut at) = (&mut out[end..end + REACH], 0);
            for (&octet, &marks) in block.as_chunks().0.iter().zip(marks) {
                out[at..at + 8].copy_from_slice(&kernels.pack(octet, marks));
                at += marks.count_ones() as usize;
            }
            end += at;
        }
    }
    end
}

#[inline(always)]
pub(super) fn count_ones(bytes: &[u8]) -> usize {
    Bits64(bytes).map(|bits| bits.count_ones() as usize).sum()
}

/// Calls `visit` with the index of each set bit of `bits`, and the byte of `marks` of the same rank.
#[inline(always)]
pub(super) fn try_each_set_bit(
    bits: &[u8],
    mut marks: &[u8],
    mut visit: impl FnMut(usize, u8) -> Result<(), Damaged>,
) -> Result<(), Damaged> {
    for (chunk, mut bits) in Bits64(bits).enumerate() {
        for &marks in marks.split_off(..bits.count_ones() as usize).ok_or(Damaged)? {
            visit(chunk * 64 + bits.trailing_zeros() as usize, marks)?;
            bits &= bits - 1;
        }
    }
    Ok(())
}

/// Bytes as little-endian numbers of 64 bits, the last padded with zeros.
pub(super) struct Bits64<'a>(pub(super) &'a [u8]);

impl Iterator for Bits64<'_> {
    type Item = u64;

    #[inline(always)]
    fn next(&mut self) -> Option<u64> {
        if let Some((&bytes, rest)) = self.0.split_first_chunk() {
            self.0 = rest;
            return Some(u64::from_le_bytes(bytes));
        }
        let last = std::mem::take(&mut self.0);
        (!last.is_empty())
            .then(|| (0..7).map(|at| u64::from(*last.get(at).unwrap_or(&0)) << (8 * at)).sum())
    }
}
