//! Putting coded values back into a new buffer's heap, byte for byte, or coding them anew.

use std::collections::BTreeMap;

use super::writer::FieldEncoder;
use super::{ALIGNMENT, Extent, HeapRecord};
use crate::lane::Lane;
use crate::values::Values;
use crate::values::codec::Coding;
use crate::{Error, Result};

/// Fills the heap of one empty lane, which nobody else can see yet.
pub(crate) struct HeapRestorer<'a> {
    values: &'a Values,
    lane: Lane<'a>,
    /// The bytes of the lane's heap that are filled.
    filled: u64,
    /// The newest of each leaf.
    keyframes: Vec<Extent>,
    /// Of the leaves that have been given plain values.
    encoders: BTreeMap<usize, FieldEncoder>,
}

impl<'a> HeapRestorer<'a> {
    pub fn new(values: &'a Values, lane: Lane<'a>) -> Self {
        let keyframes = vec![Extent::default(); values.fields.len()];
        Self { values, lane, filled: 0, keyframes, encoders: BTreeMap::new() }
    }

    #[cfg(feature = "python")]
    pub fn has_keyframe(&self, leaf: usize) -> bool {
        self.keyframes[leaf].coding.is_keyframe()
    }

    /// Stores the next plain value of a leaf of any kind. One that varies must fit its field.
    pub fn put_plain(&mut self, leaf: usize, slot: u32, value: &[u8]) -> Result<()> {
        let field = &self.values.lanes.schema.leaves()[leaf].field;
        if !field.is_in_heap() {
            self.values.put(leaf, slot, value);
            return Ok(());
        }
        let mut encoder =
            self.encoders.remove(&leaf).map_or_else(|| FieldEncoder::new(field), Ok)?;
        // Padding must stay exactly zero, which JPEG does not promise.
        let is_padding = !field.varies() && value.iter().all(|&byte| byte == 0);
        let (coding, bytes) = encoder.encode(if is_padding { &[] } else { value });
        let is_stored = self.put(leaf, Some(slot), coding, bytes)?;
        assert!(is_stored, "a value is larger than its field allows");
        self.encoders.insert(leaf, encoder);
        Ok(())
    }

    /// Stores a leaf's next value, in the order of the rows. Without a slot, it is the keyframe of
    /// the first rows. False if no writer of the field could have made it.
    pub fn put(
        &mut self,
        leaf: usize,
        slot: Option<u32>,
        coding: Coding,
        bytes: &[u8],
    ) -> Result<bool> {
        let (values, lane) = (self.values, self.lane);
        let offset = values.heap_start(lane.index) + self.filled;
        let value = Extent { offset, len: bytes.len().try_into().unwrap_or(u32::MAX), coding };
        let keyframe =
            if coding.needs_keyframe() { self.keyframes[leaf] } else { Extent::default() };
        if !(HeapRecord { value, keyframe }).suits(&values.lanes.schema.leaves()[leaf].field) {
            return Ok(false);
        }
        self.filled += (bytes.len() as u64).next_multiple_of(ALIGNMENT);
        if let Some(lacking @ 1..) = self.filled.checked_sub(lane.heap_bytes()) {
            values.grow_heap(lane, lacking).map_err(|error: Error| values.no_room(error))?;
        }
        values.heap().write(offset, bytes);
        if coding.is_keyframe() {
            self.keyframes[leaf] = value;
        }
        slot.inspect(|&slot| {
            values.set_record(leaf, lane.index, slot, HeapRecord { value, keyframe })
        });
        Ok(true)
    }
}
