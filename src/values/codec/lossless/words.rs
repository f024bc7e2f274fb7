//! The coding that keeps the words of four bytes that are not zero. It is a little longer than a
//! coding of bytes, and several times faster to decode.
//!
//! The coded form is three parts, end to end, with the bits of a byte counted from the lowest:
//!
//! 1. group marks: a bit for each group of 8 words, set if the group has a marked word;
//! 2. word marks: for each marked group, a byte with a bit for each of its words;
//! 3. values: each marked word, with zeros for any bytes past the frame's end.

use std::collections::TryReserveError;

use super::kernels::{
    BLOCK, Block, Group, Kernels, count_ones, mark_nonzero, pack_marked, try_each_set_bit,
};
use super::padded::Padded;
use super::{Damaged, zeroed};

const WORD: usize = 4;
const GROUP: usize = size_of::<Group>();

/// The marks of one frame, each level padded with zeros to whole blocks.
pub(super) struct WordMarks {
    words: Vec<Block>,
    groups: Vec<Block>,
}

impl WordMarks {
    pub(super) fn new(frame_bytes: usize) -> Result<Self, TryReserveError> {
        let level =
            |bytes_for_a_bit: usize| zeroed(frame_bytes.div_ceil(bytes_for_a_bit * 8 * BLOCK));
        Ok(Self { words: level(WORD)?, groups: level(GROUP)? })
    }

    /// Marks the words at which the frames differ, and returns the length of their XOR when coded.
    pub(super) fn find(&mut self, kernels: impl Kernels, one: &Padded, other: &Padded) -> usize {
        kernels.enabled(
            #[inline(always)]
            || {
                let pairs = groups(one).iter().zip(groups(other));
                for ((one, other), marks) in pairs.zip(self.words.as_flattened_mut()) {
                    *marks = kernels.differing_words(one, other);
                }
                let marked_groups = mark_nonzero(kernels, &self.words, &mut self.groups);
                group_marks_len(one.frame().len())
                    + marked_groups
                    + WORD * count_ones(self.words.as_flattened())
            },
        )
    }

    /// Codes the XOR of the frames whose marks were last found into `out`, which needs a spare block and a half.
    pub(super) fn write(
        &self,
        kernels: impl Kernels,
        one: &Padded,
        other: &Padded,
        out: &mut [u8],
    ) {
        kernels.enabled(
            #[inline(always)]
            || {
                let group_marks = &self.groups.as_flattened()[..group_marks_len(one.frame().len())];
                let (head, out) = out.split_at_mut(group_marks.len());
                head.copy_from_slice(group_marks);
                let marked_groups = pack_marked(kernels, &self.words, &self.groups, out);
                let (word_marks, values) = out.split_at_mut(marked_groups);
                let (one, other, mut end) = (groups(one), groups(other), 0);
                let written = try_each_set_bit(
                    group_marks,
                    word_marks,
                    #[inline(always)]
                    |group, marks| {
                        let changes = std::array::from_fn(|at| one[group][at] ^ other[group][at]);
                        values[end..end + GROUP]
                            .copy_from_slice(&kernels.pack_words(&changes, marks));
                        end += WORD * marks.count_ones() as usize;
                        Ok(())
                    },
                );
                written.expect("each marked group has its word marks");
            },
        );
    }
}

fn groups(frame: &Padded) -> &[Group] {
    bytemuck::cast_slice(frame.blocks())
}

fn group_marks_len(frame_bytes: usize) -> usize {
    frame_bytes.div_ceil(8 * GROUP)
}

/// XORs `frame` with the bytes that `coded` stands for.
pub(super) fn apply(kernels: impl Kernels, coded: &[u8], frame: &mut [u8]) -> Result<(), Damaged> {
    kernels.enabled(
        #[inline(always)]
        || {
            let (group_marks, rest) =
                coded.split_at_checked(group_marks_len(frame.len())).ok_or(Damaged)?;
            let mut end = group_marks.len() + count_ones(group_marks);
            try_each_set_bit(
                group_marks,
                rest,
                #[inline(always)]
                |group, marks| {
                    end += WORD * marks.count_ones() as usize;
                    let (values, rest) = (
                        coded.get(..end).ok_or(Damaged)?,
                        frame.get_mut(group * GROUP..).ok_or(Damaged)?,
                    );
                    match (values.last_chunk(), rest.first_chunk_mut()) {
                        (Some(values), Some(whole)) => kernels.apply_words(values, marks, whole),
                        _ => apply_at_edge(values, marks, rest),
                    }
                    Ok(())
                },
            )?;
            if end == coded.len() { Ok(()) } else { Err(Damaged) }
        },
    )
}

/// Does the kernel's work where `values` or `frame` is shorter than a group.
#[cold]
fn apply_at_edge(values: &[u8], marks: u8, frame: &mut [u8]) {
    let values = values[values.len() - WORD * marks.count_ones() as usize..].chunks(WORD);
    let marked =
        frame.chunks_mut(WORD).take(8).enumerate().filter(|(place, _)| marks >> place & 1 == 1);
    marked.zip(values).for_each(|((_, word), value)| super::xor(word, value));
}
