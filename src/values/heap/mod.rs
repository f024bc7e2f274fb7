//! Values whose size varies: compressed frames, arrays of varying length, and text.
//!
//! The row keeps a small [`HeapRecord`], and the bytes lie in the lane's own heap, which only its writer
//! changes. They are written before the row is committed, and reused only when `lane` has given up
//! the row and no pin holds it. So a reader that has shown its rows to be whole has shown the same of
//! their bytes. Until then it may have met a torn record or torn bytes, and an error from here is
//! no sign of damage.

#[cfg(feature = "python")]
mod coded;
mod decode;
mod demand;
mod record;
mod restore;
mod space;
mod writer;

use std::ops::Range;

#[cfg(feature = "python")]
pub(crate) use coded::{CodedFrames, FrameCollector};
pub(crate) use demand::HeapDemand;
pub(crate) use record::{Extent, HeapRecord};
pub(crate) use restore::HeapRestorer;
pub(crate) use writer::HeapWriter;

use super::{Kind, Values};
use crate::batch::memory;
use crate::lane::{Lane, NO_SLOT};
use crate::segment::SharedBytes;
use crate::{Error, Result};

/// Every value begins at a multiple of this, so that a lease can view it as any type.
pub(super) const ALIGNMENT: u64 = 8;
/// The bytes that a copy of many values keeps in flight.
const PREFETCH_BYTES: usize = 1024;
const PAGE: u64 = 4096;

/// The least that a lane's heap grows by. Little of it lies unused, and few calls go to the kernel.
fn growth(lane: Lane<'_>) -> u64 {
    (lane.heap_bytes() / 32).clamp(4 * PAGE, 2 << 20)
}

impl Values {
    /// For a buffer that has a field in the heap.
    pub(super) fn heap(&self) -> &SharedBytes {
        self.heap.as_ref().expect("a schema with such fields has a heap")
    }

    /// Where in the heaps of all lanes a lane's begins.
    fn heap_start(&self, lane: usize) -> u64 {
        lane as u64 * self.lanes.segment().header.lane_heap_bytes
    }

    /// The leaves whose values lie in the heap.
    pub fn heap_leaves(&self) -> impl Iterator<Item = usize> {
        (0..self.fields.len()).filter(|&leaf| self.fields[leaf].kind.is_in_heap())
    }

    /// The records of a leaf at `slots`, each checked to name bytes that exist. [`NO_SLOT`] gives
    /// an empty one.
    pub fn records(&self, leaf: usize, slots: &[u32]) -> Result<Vec<HeapRecord>> {
        let (stored, field) = (&self.fields[leaf], &self.lanes.schema.leaves()[leaf].field);
        let width = stored.column.width();
        let mut bytes = memory::zeros(slots.len() * width)?;
        stored.column.gather(slots, width, &mut bytes);
        let mut records = memory::with_capacity(slots.len())?;
        for (&slot, bytes) in slots.iter().zip(bytes.chunks_exact(width)) {
            let lane = if slot == NO_SLOT { 0 } else { self.lanes.lane_of(slot) };
            let start = self.heap_start(lane);
            let backed = start..start + self.lanes.lane(lane).heap_bytes();
            let record = HeapRecord::read(bytes, backed).filter(|record| record.suits(field));
            records.push(record.ok_or_else(|| self.damaged(leaf))?);
        }
        Ok(records)
    }

    /// Copies the bytes of `extents` into `out`, end to end and as they are coded.
    pub fn copy_extents(&self, extents: impl Iterator<Item = Extent> + Clone, mut out: &mut [u8]) {
        let (heap, mut later) = (self.heap(), extents.clone().skip(2));
        for extent in extents {
            if let Some(later) = later.next() {
                heap.prefetch(later.offset, later.len().min(PREFETCH_BYTES));
            }
            heap.read(extent.offset, out.split_off_mut(..extent.len()).unwrap_or_default());
        }
    }

    /// The mean bytes that a row takes of the heap for `leaf`, from a sample of the rows held.
    pub fn mean_heap_bytes(&self, leaf: usize, lanes: Range<usize>) -> Option<f64> {
        // Neighbours are read together, since a keyframe costs far more than the frames after it.
        const RUNS: u64 = 64;
        const RUN: u64 = 256;
        let lanes = lanes.clone().step_by(lanes.len().div_ceil(RUNS as usize).max(1));
        let runs = (RUNS / lanes.len().max(1) as u64).max(1);
        let mut slots = Vec::new();
        for held in lanes.map(|lane| self.lanes.lane(lane).held()) {
            let spacing = (held.end - held.first).div_ceil(runs).max(RUN);
            for first in (held.first..held.end).step_by(spacing as usize) {
                slots.extend((first..held.end.min(first + RUN)).map(|row| held.slot(row)));
            }
        }
        let records = self.records(leaf, &slots).ok().filter(|records| !records.is_empty())?;
        Some(records.iter().map(|it| it.value.len() as f64).sum::<f64>() / records.len() as f64)
    }

    /// The memory, or disk, that the buffer takes now.
    pub fn nbytes(&self) -> u64 {
        let header = &self.lanes.segment().header;
        match header.has_sparse_heap() {
            true => header.fixed_bytes + self.lanes.iter().map(Lane::heap_bytes).sum::<u64>(),
            false => header.file_bytes,
        }
    }

    /// Starts reading the bytes of these slots from the disk.
    pub(super) fn read_heap_ahead(&self, leaf: usize, slots: Range<u32>) {
        let ends = [slots.start, slots.end.saturating_sub(1)];
        if let (false, Ok([first, last])) = (slots.is_empty(), self.records(leaf, &ends).as_deref())
        {
            // Bytes that wrap around, or lie far apart, are read when they are touched.
            let most = slots.len() * self.lanes.schema.heap_bytes_of_a_row();
            let bytes = first.value.offset as usize..last.value.bytes().end as usize;
            if bytes.len() <= most {
                self.heap().0.read_ahead(bytes);
            }
        }
    }

    #[cold]
    pub fn damaged(&self, leaf: usize) -> Error {
        Error::Format(format!(
            "a value of {:?} in {} is damaged; restore the buffer from a snapshot",
            self.lanes.schema.leaves()[leaf].key,
            self.lanes.location()
        ))
    }

    /// Stores a row's record, whose bytes have been written.
    #[inline]
    fn set_record(&self, leaf: usize, lane: usize, slot: u32, record: HeapRecord) {
        let (column, bytes) = (&self.fields[leaf].column, record.to_bytes(self.heap_start(lane)));
        column.set(slot, &bytes[..column.width()]);
    }

    /// Backs more of a lane's heap: at least `bytes`, and a little more, so that this is rare. Gives
    /// the part that is new.
    fn grow_heap(&self, lane: Lane<'_>, bytes: u64) -> Result<Range<u64>> {
        let (segment, backed) = (self.lanes.segment(), lane.heap_bytes());
        let wanted = backed + bytes.max(growth(lane));
        let end = wanted.next_multiple_of(PAGE).min(segment.header.lane_heap_bytes);
        if end < backed + bytes {
            return Err(Error::NoSpace(format!("a lane has room for {} MB", end / 1_000_000)));
        }
        let start = self.heap_start(lane.index);
        segment.back(start + backed..start + end)?;
        lane.set_heap_bytes(end);
        Ok(start + backed..start + end)
    }

    /// Words a lack of memory for the heap. `cause` says who lacks it.
    #[cold]
    fn no_room(&self, cause: Error) -> Error {
        let Error::NoSpace(cause) = cause else { return cause };
        let leaves = self.lanes.schema.leaves();
        let keys: Vec<_> =
            self.heap_leaves().take(8).map(|leaf| format!("{:?}", leaves[leaf].key)).collect();
        let remedy = match self.lanes.segment().header.max_bytes {
            0 => "free some, clear the buffer, or create it with max_bytes or a lower capacity",
            _ => "create the buffer with a larger max_bytes",
        };
        Error::NoSpace(format!(
            "{} cannot get memory for more values of {}: {cause}; {remedy}",
            self.lanes.location(),
            keys.join(", ")
        ))
    }
}

impl Kind {
    pub(super) fn is_in_heap(self) -> bool {
        matches!(self, Self::Coded | Self::Varying)
    }
}
