//! The codings that keep only some bytes of a frame, and a bit for each byte that marks those kept.
//!
//! Most bytes of those bits are zero, so they are thinned in the same way, twice over. The coded
//! form is four parts, end to end, with the bits of a byte counted from the lowest:
//!
//! 1. block marks: a bit for each block of 64 bytes, set if the block has a marked byte;
//! 2. octet marks: for each marked block, a byte with a bit for each of its octets (8 bytes);
//! 3. byte marks: for each marked octet, a byte with a bit for each of its bytes;
//! 4. values: a zero, then each marked byte.

use std::collections::TryReserveError;

use super::kernels::{BLOCK, Bits64, Block, Kernels, REACH, count_ones, mark_nonzero, pack_marked};
use super::padded::Padded;
use super::{Damaged, xor, zeroed};

/// Which bytes are marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Marked {
    /// Those that are not zero.
    Nonzero,
    /// Those that differ from the byte before, so that each starts a run of equal bytes.
    RunStarts,
}

/// The three levels of marks of one frame, before they are thinned.
pub(super) struct ByteMarks {
    frame_bytes: usize,
    /// Byte marks, octet marks and block marks, each padded with zeros to whole blocks.
    levels: [Vec<Block>; 3],
}

impl ByteMarks {
    pub(super) fn new(frame_bytes: usize) -> Result<Self, TryReserveError> {
        let level =
            |bytes_for_a_bit: usize| zeroed(frame_bytes.div_ceil(bytes_for_a_bit * 8 * BLOCK));
        Ok(Self { frame_bytes, levels: [level(1)?, level(8)?, level(BLOCK)?] })
    }

    /// ByteMarks the bytes of `source`, and returns the length that [`Self::write`] would give.
    pub(super) fn find(&mut self, kernels: impl Kernels, marked: Marked, source: &Padded) -> usize {
        kernels.enabled(
            #[inline(always)]
            || {
                let [bytes, octets, blocks] = &mut self.levels;
                let values = match marked {
                    Marked::Nonzero => mark_nonzero(kernels, source.blocks(), bytes),
                    Marked::RunStarts => mark_run_starts(kernels, source, bytes),
                };
                let marks =
                    mark_nonzero(kernels, bytes, octets) + mark_nonzero(kernels, octets, blocks);
                block_marks_len(self.frame_bytes) + marks + 1 + values
            },
        )
    }

    /// Codes `source`, whose marks were last found, into `out`, which needs [`REACH`] spare bytes.
    pub(super) fn write(&self, kernels: impl Kernels, source: &Padded, out: &mut [u8]) {
        kernels.enabled(
            #[inline(always)]
            || {
                let [bytes, octets, blocks] = &self.levels;
                let mut end = block_marks_len(self.frame_bytes);
                out[..end].copy_from_slice(&blocks.as_flattened()[..end]);
                end += pack_marked(kernels, octets, blocks, &mut out[end..]);
                end += pack_marked(kernels, bytes, octets, &mut out[end..]);
                out[end] = 0;
                pack_marked(kernels, source.blocks(), bytes, &mut out[end + 1..]);
            },
        );
    }
}

fn block_marks_len(frame_bytes: usize) -> usize {
    frame_bytes.div_ceil(8 * BLOCK)
}

/// Sets a bit of `marks` for each byte of `source` that differs from the one before, and counts them.
#[inline(always)]
fn mark_run_starts(kernels: impl Kernels, source: &Padded, marks: &mut [Block]) -> usize {
    let (marks, mut count) = (marks.as_flattened_mut(), 0);
    let pairs = source.blocks().iter().zip(source.shifted_blocks());
    for ((block, before), marks) in pairs.zip(marks.as_chunks_mut().0) {
        let bits = kernels.differing_bytes(block, before);
        *marks = bits.to_le_bytes();
        count += bits.count_ones() as usize;
    }
    // The padding may start a run, but is no part of the frame.
    if let Some(last) = marks.get_mut(source.frame().len() / 8) {
        let padding = *last & 1 << (source.frame().len() % 8);
        *last ^= padding;
        count -= usize::from(padding != 0);
    }
    count
}

/// Replaces `out` with the runs that `coded` stands for.
pub(super) fn decode_runs(
    kernels: impl Kernels,
    coded: &[u8],
    out: &mut [u8],
) -> Result<(), Damaged> {
    kernels.enabled(
        #[inline(always)]
        || decode::<true, false>(kernels, coded, out),
    )
}

/// XORs `frame` with the bytes that `coded` stands for.
pub(super) fn apply(
    kernels: impl Kernels,
    marked: Marked,
    coded: &[u8],
    frame: &mut [u8],
) -> Result<(), Damaged> {
    kernels.enabled(
        #[inline(always)]
        || match marked {
            Marked::Nonzero => decode::<false, true>(kernels, coded, frame),
            Marked::RunStarts => decode::<true, true>(kernels, coded, frame),
        },
    )
}

/// Eight blocks, whose byte marks fill one block.
type Blocks = [Block; 8];
/// The bytes that the kernels may read for [`Blocks`].
const BLOCKS_REACH: usize = 7 * BLOCK + REACH;

/// Expands every block, marked or not: these codings are for frames that have marks all over, and
/// branches would cost more than they save. Each level of marks is expanded as marked bytes are.
#[inline(always)]
fn decode<const RUNS: bool, const XOR: bool>(
    kernels: impl Kernels,
    coded: &[u8],
    frame: &mut [u8],
) -> Result<(), Damaged> {
    let (block_marks, rest) =
        coded.split_at_checked(block_marks_len(frame.len())).ok_or(Damaged)?;
    let octet_marks = rest.get(..count_ones(block_marks)).ok_or(Damaged)?;
    // A kernel reads from the byte before its first, so each of these is one behind.
    let mut octet_marks_at = block_marks.len().checked_sub(1).ok_or(Damaged)?;
    let mut byte_marks_at = octet_marks_at + octet_marks.len();
    let mut value_at = byte_marks_at + count_ones(octet_marks) + 1;

    // Kernels read past what they use, so near the end they read from a padded copy.
    let (mut tail, tail_at) = ([0; 2 * BLOCKS_REACH], coded.len().saturating_sub(BLOCKS_REACH));
    tail[..coded.len() - tail_at].copy_from_slice(&coded[tail_at..]);
    let read = |at: usize| {
        let bytes = if at < tail_at { coded.get(at..) } else { tail.get(at - tail_at..) };
        bytes.and_then(<[u8]>::first_chunk::<BLOCKS_REACH>).ok_or(Damaged)
    };

    for (part, block_marks) in frame.chunks_mut(64 * BLOCK).zip(Bits64(block_marks)) {
        let (mut octet_marks, mut byte_marks) = ([0; BLOCK], [[0; BLOCK]; 8]);
        kernels.apply_bytes::<false>(
            &read(octet_marks_at)?.as_chunks().0[0],
            block_marks,
            &mut octet_marks,
        );
        octet_marks_at += block_marks.count_ones() as usize;
        byte_marks_at +=
            expand::<false, false>(kernels, read(byte_marks_at)?, &octet_marks, &mut byte_marks);

        for (out, marks) in part.chunks_mut(size_of::<Blocks>()).zip(&byte_marks) {
            let values = read(value_at)?;
            if let Some(whole) = out.as_chunks_mut().0.first_chunk_mut() {
                value_at += expand::<RUNS, XOR>(kernels, values, marks, whole);
            } else {
                let mut padded = [[0; BLOCK]; 8];
                value_at += expand::<RUNS, false>(kernels, values, marks, &mut padded);
                let last = &padded.as_flattened()[..out.len()];
                if XOR { xor(out, last) } else { out.copy_from_slice(last) }
            }
        }
    }
    if value_at + 1 == coded.len() { Ok(()) } else { Err(Damaged) }
}

/// Replaces `out`, or XORs it, with the expanded `values`, and counts those used.
#[inline(always)]
fn expand<const RUNS: bool, const XOR: bool>(
    kernels: impl Kernels,
    values: &[u8; BLOCKS_REACH],
    marks: &Block,
    out: &mut Blocks,
) -> usize {
    let mut used = 0;
    for (&marks, out) in marks.as_chunks().0.iter().zip(out) {
        let (marks, mut block) = (u64::from_le_bytes(marks), if XOR { *out } else { [0; BLOCK] });
        kernels.apply_bytes::<RUNS>(&values[used..].as_chunks().0[0], marks, &mut block);
        *out = block;
        used += marks.count_ones() as usize;
    }
    used
}
