//! What a row keeps of a value that lies in the heap.

use std::ops::Range;

use super::ALIGNMENT;
use crate::values::codec::Coding;
use crate::{Codec, Field};

/// An offset from the start of the lane's heap with the coding in its top byte, and a 32-bit length.
const EXTENT_BYTES: usize = 12;
pub(super) const MOST_RECORD_BYTES: usize = 2 * EXTENT_BYTES;
const OFFSET_BITS: u32 = 56;

/// Coded bytes in the heaps of all lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub offset: u64,
    pub len: u32,
    pub coding: Coding,
}

/// A value, and the keyframe that it refers to. Only a lossless field stores the second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HeapRecord {
    pub value: Extent,
    pub keyframe: Extent,
}

impl Extent {
    #[inline]
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// How much of the heap it takes.
    pub fn footprint(self) -> u64 {
        self.bytes().end - self.offset
    }

    /// The bytes that it takes, with the padding after them.
    #[inline]
    pub(super) fn bytes(self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len).next_multiple_of(ALIGNMENT)
    }

    #[inline]
    fn read(bytes: &[u8; EXTENT_BYTES], backed: &Range<u64>) -> Option<Self> {
        let (word, len) = (u64::from_ne_bytes(*bytes.first_chunk()?), *bytes.last_chunk()?);
        let extent = Self {
            offset: backed.start + (word & ((1 << OFFSET_BITS) - 1)),
            len: u32::from_ne_bytes(len),
            coding: Coding::from_byte((word >> OFFSET_BITS) as u8)?,
        };
        (extent.offset.is_multiple_of(ALIGNMENT) && extent.bytes().end <= backed.end)
            .then_some(extent)
    }
}

impl HeapRecord {
    /// The bytes that a row of `field` keeps.
    pub fn stored_bytes(field: &Field) -> usize {
        EXTENT_BYTES * if field.compression == Some(Codec::Lossless) { 2 } else { 1 }
    }

    /// None unless all that it names lies in `backed`, the part of its lane's heap that has memory.
    #[inline]
    pub(super) fn read(bytes: &[u8], backed: Range<u64>) -> Option<Self> {
        let mut extents = bytes.as_chunks().0.iter().map(|bytes| Extent::read(bytes, &backed));
        let value = extents.next()??;
        let keyframe =
            if value.coding.needs_keyframe() { extents.next()?? } else { Extent::default() };
        Some(Self { value, keyframe })
    }

    #[inline]
    pub(super) fn to_bytes(self, heap_start: u64) -> [u8; MOST_RECORD_BYTES] {
        let mut stored = [0; MOST_RECORD_BYTES];
        let cells = stored.as_chunks_mut::<EXTENT_BYTES>().0;
        for (cell, Extent { offset, len, coding }) in
            cells.iter_mut().zip([self.value, self.keyframe])
        {
            let word = offset.saturating_sub(heap_start) | (coding as u64) << OFFSET_BITS;
            cell[..8].copy_from_slice(&word.to_ne_bytes());
            cell[8..].copy_from_slice(&len.to_ne_bytes());
        }
        stored
    }

    /// Whether a writer of `field` could have made it. The bytes themselves may still be damaged.
    #[inline]
    pub fn suits(self, field: &Field) -> bool {
        let suits = |Extent { len, coding, .. }| {
            let len = len as usize;
            len <= field.most_heap_bytes()
                && match (coding, field.compression) {
                    (Coding::Zeros, _) => len == 0,
                    (Coding::Raw, None) => len.is_multiple_of(field.entry_bytes()),
                    (Coding::Raw, Some(_)) => len == field.entry_bytes(),
                    (Coding::Jpeg, compression) => matches!(compression, Some(Codec::Jpeg { .. })),
                    (_, compression) => compression == Some(Codec::Lossless),
                }
        };
        suits(self.value)
            && (!self.value.coding.needs_keyframe()
                || self.keyframe.coding.is_keyframe() && suits(self.keyframe))
    }
}
