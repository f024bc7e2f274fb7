//! Compressed frames outside their buffer, as they cross the network.
//!
//! The bytes are a 64-bit count, so many records, and then what the records name: each frame and
//! each keyframe once. They are never stored, so only the same release reads them.

use std::collections::HashMap;

use super::decode::{CodedBytes, Decoder};
use super::record::MOST_RECORD_BYTES;
use super::{ALIGNMENT, Extent, HeapRecord};
use crate::batch::memory;
use crate::lane::NO_SLOT;
use crate::schema::{Leaf, Picture};
use crate::values::Values;
use crate::values::gather::frames;
use crate::{Column, DType, Error, Result};

const COUNT_BYTES: usize = size_of::<u64>();

/// Collects frames and numbers them. Number 0 is a frame of zeros, as padding needs.
pub(crate) struct FrameCollector<'a> {
    values: &'a Values,
    /// Their offsets count from the first coded byte.
    records: Vec<HeapRecord>,
    /// The number of each leaf's frame at a slot.
    numbers: HashMap<(usize, u32), u32>,
    /// What is to be copied from the heap, in order, and its offset among the copies.
    extents: Vec<Extent>,
    offsets: HashMap<(u64, u32), u64>,
    coded_bytes: u64,
}

impl<'a> FrameCollector<'a> {
    pub fn new(values: &'a Values) -> Self {
        let (records, numbers, offsets) =
            (vec![HeapRecord::default()], HashMap::new(), HashMap::new());
        Self { values, records, numbers, extents: Vec::new(), offsets, coded_bytes: 0 }
    }

    /// Adds the frames of the stacks that end at `newest`, and gives their numbers, oldest first.
    pub fn add(&mut self, leaf: usize, newest: &[u32]) -> Result<Vec<u32>> {
        let values = self.values;
        let mut slots = frames(&values.lanes, &values.lanes.schema.leaves()[leaf].field, newest)?;
        let is_new = |slot: &u32| *slot != NO_SLOT && !self.numbers.contains_key(&(leaf, *slot));
        let mut new = memory::collect(slots.iter().copied().filter(is_new))?;
        // The frames of one keyframe then get neighbouring numbers.
        new.sort_unstable();
        new.dedup();
        self.reserve(new.len())?;
        for (&slot, record) in new.iter().zip(values.records(leaf, &new)?) {
            let (keyframe, value) = (self.place(record.keyframe), self.place(record.value));
            let number = self.records.len().try_into().map_err(|_| too_many())?;
            self.numbers.insert((leaf, slot), number);
            self.records.push(HeapRecord { value, keyframe });
        }
        slots.iter_mut().for_each(|it| *it = self.numbers.get(&(leaf, *it)).copied().unwrap_or(0));
        Ok(slots)
    }

    fn reserve(&mut self, frames: usize) -> Result<()> {
        self.numbers.try_reserve(frames).map_err(|_| too_many())?;
        self.offsets.try_reserve(2 * frames).map_err(|_| too_many())?;
        memory::reserve(&mut self.extents, 2 * frames)?;
        memory::reserve(&mut self.records, frames)
    }

    /// Where the copy of `extent` will lie.
    fn place(&mut self, extent: Extent) -> Extent {
        let offset = *self.offsets.entry((extent.offset, extent.len)).or_insert_with(|| {
            let offset = self.coded_bytes;
            self.coded_bytes += u64::from(extent.len).next_multiple_of(ALIGNMENT);
            self.extents.push(extent);
            offset
        });
        Extent { offset, ..extent }
    }

    /// Copies the frames. They may be torn until `lane` says that their rows were whole.
    pub fn finish(self) -> Result<Column> {
        let head = COUNT_BYTES + self.records.len() * MOST_RECORD_BYTES;
        let mut column = Column::zeros(DType::U8, &[head + self.coded_bytes as usize])?;
        let (head, mut coded) = column.bytes_mut().split_at_mut(head);
        head[..COUNT_BYTES].copy_from_slice(&(self.records.len() as u64).to_ne_bytes());
        for (cell, record) in head[COUNT_BYTES..].as_chunks_mut().0.iter_mut().zip(self.records) {
            *cell = record.to_bytes(0);
        }
        for extent in self.extents {
            let padded = coded.split_off_mut(..extent.len().next_multiple_of(ALIGNMENT as usize));
            self.values.heap().read(extent.offset, &mut padded.unwrap_or_default()[..extent.len()]);
        }
        Ok(column)
    }
}

/// What a [`FrameCollector`] has made.
#[derive(Clone, Copy)]
pub(crate) struct CodedFrames<'a> {
    records: &'a [[u8; MOST_RECORD_BYTES]],
    coded: &'a [u8],
}

impl<'a> CodedFrames<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let split = || {
            let (count, rest) = bytes.split_first_chunk()?;
            let count = usize::try_from(u64::from_ne_bytes(*count)).ok()?;
            rest.split_at_checked(count.checked_mul(MOST_RECORD_BYTES)?)
        };
        let (records, coded) = split().ok_or_else(Self::damaged)?;
        Ok(Self { records: records.as_chunks().0, coded })
    }

    /// Fills each place with the frame of that number. A frame is decoded once for neighbouring places.
    pub fn decode(self, leaf: &Leaf, places: &mut [(u32, &mut [u8])]) -> Result<()> {
        let mut records = memory::with_capacity(places.len())?;
        for uses in places.chunk_by(|a, b| a.0 == b.0) {
            let stored = self.records.get(uses[0].0 as usize);
            let record = stored.and_then(|it| HeapRecord::read(it, 0..self.coded.len() as u64));
            records.push(record.filter(|it| it.suits(&leaf.field)).ok_or_else(Self::damaged)?);
        }
        let picture = Picture::of(&leaf.field.shape);
        let mut decoder = Decoder::new(self.coded, picture, leaf.width, &records)?;
        for (uses, &record) in places.chunk_by_mut(|a, b| a.0 == b.0).zip(&records) {
            if let [(_, first), others @ ..] = uses {
                decoder.decode(record, first).map_err(|_| Self::damaged())?;
                others.iter_mut().for_each(|(_, other)| other.copy_from_slice(first));
            }
        }
        Ok(())
    }

    pub fn damaged() -> Error {
        Error::Format(
            "the compressed frames from a shard are damaged; run one version of stepring on every \
             node, or restore the buffer from a snapshot"
                .into(),
        )
    }
}

impl CodedBytes for [u8] {
    fn read(&self, offset: u64, out: &mut [u8]) {
        out.copy_from_slice(&self[offset as usize..][..out.len()]);
    }
}

fn too_many() -> Error {
    Error::NoSpace("there is no memory to list so many frames; ask for fewer steps at once".into())
}
