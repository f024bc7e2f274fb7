//! Where each field's values lie and how they are coded. Nobody else sees a column's bytes.
//!
//! It uses `lane` for slots, flags, pins and versions, and `segment` for the copies. A writer
//! [puts](Values::put) each value of a row into a slot that it has reserved. A reader
//! [gathers](Values::gather) many fields at many slots, which may be torn until `lane` says that
//! they were not, or [views](Values::view) rows that it has pinned. The kind of a field is looked
//! at once for each call, never for each row.

pub(crate) mod codec;
mod gather;
mod heap;
mod join;
mod mutable;
mod packing;
mod view;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use gather::{Access, Request};
pub(crate) use heap::HeapRestorer;
#[cfg(feature = "python")]
pub(crate) use heap::{CodedFrames, FrameCollector};
pub(crate) use heap::{Extent, HeapDemand, HeapRecord, HeapWriter};
pub(crate) use packing::lay_out;
pub(crate) use view::InPlace;

use crate::Result;
use crate::batch::Interleaving;
use crate::lane::{Lane, Lanes};
use crate::segment::{Feed, SharedBytes, SharedColumn};

/// The values of all fields of a buffer.
pub(crate) struct Values {
    pub lanes: Arc<Lanes>,
    /// One for each leaf of the schema.
    fields: Box<[FieldColumn]>,
    /// None if no field lies there.
    heap: Option<SharedBytes>,
    /// The leaves that vary in length.
    varying: Box<[usize]>,
    /// Whether the frames of some field are joined along an inner axis.
    interleaves: bool,
}

struct FieldColumn {
    kind: Kind,
    column: SharedColumn,
    /// The bytes from a value to the end of the record that it shares with other fields, if it does.
    rest_of_record: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// One value or frame for each slot, which never changes while its row is held.
    Plain,
    /// Two copies for each slot, side by side. The row's version says which is current.
    Mutable,
    /// A record for each slot, of a compressed frame in the heap.
    Coded,
    /// A record for each slot, of a value in the heap whose length varies.
    Varying,
}

impl Values {
    /// Finds the columns by the segment's own table.
    pub fn new(lanes: Arc<Lanes>) -> Result<Arc<Self>> {
        let fields = packing::read(&lanes)?;
        let heap = packing::read_heap(&lanes)?;
        if lanes.segment().is_durable() {
            fields.iter().for_each(|field| field.column.bytes.expect_random_reads());
            heap.iter().for_each(|heap| heap.0.expect_random_reads());
        }
        let varying =
            (0..fields.len()).filter(|&leaf| fields[leaf].kind == Kind::Varying).collect();
        let interleaves = lanes.schema.fields().any(|(_, field)| Interleaving::of(field).is_some());
        Ok(Arc::new(Self { lanes, fields, heap, varying, interleaves }))
    }

    /// Stores a value in a new row: of a stack its newest frame, and zeros for an empty one. A
    /// field that lies in the heap needs a [`HeapWriter`].
    #[inline(always)]
    pub fn put(&self, leaf: usize, slot: u32, value: &[u8]) {
        let field = &self.fields[leaf];
        field.column.set(field.position(slot, 0), value);
    }

    /// Stores `values`, which lie end to end, in new rows from `first_slot` on.
    pub fn put_run(&self, leaf: usize, first_slot: u32, values: &[u8]) {
        let width = self.fields[leaf].column.width();
        if let Some(rows) = values.len().checked_div(width) {
            let feed = self.feed(leaf, values, width).expect("the field does not lie in the heap");
            feed.put_run(0..rows, first_slot);
        }
    }

    /// Like [`Self::put`] for any of many values, which are `stride` apart. None if the field lies
    /// in the heap, or is wide and was left out.
    #[inline]
    pub fn feed<'a>(&'a self, leaf: usize, values: &'a [u8], stride: usize) -> Option<Feed<'a>> {
        static ZEROS: [u8; 4096] = [0; 4096];
        let field = Some(&self.fields[leaf]);
        let field = field.filter(|it| matches!(it.kind, Kind::Plain | Kind::Mutable))?;
        let source = if stride == 0 { &ZEROS } else { values };
        let step = field.position(1, 0) as usize;
        Feed::new((&field.column, step), (source, stride))
    }

    /// For a lane's writer: whether a row that it has filled has this frame of an immutable field.
    #[inline]
    pub fn equals(&self, leaf: usize, slot: u32, frame: &[u8]) -> bool {
        self.fields[leaf].column.equals(slot, frame)
    }

    /// Starts reading these rows if they are on a disk, where a touch reads only its own page.
    pub fn read_ahead(&self, lane: Lane<'_>, rows: Range<u64>) {
        for field in self.fields.iter().filter(|_| self.lanes.segment().is_durable()) {
            let offset = |slot| field.position(slot, 0) as usize * field.column.stride();
            for slots in lane.slots(rows.clone()) {
                field.column.bytes.read_ahead(offset(slots.start)..offset(slots.end));
            }
        }
    }

    /// Like [`Self::read_ahead`], with the rows' bytes in the heap, for a reader that has pinned them.
    pub fn read_all_ahead(&self, lane: Lane<'_>, rows: Range<u64>) {
        self.read_ahead(lane, rows.clone());
        for leaf in self.heap_leaves().filter(|_| self.lanes.segment().is_durable()) {
            lane.slots(rows.clone())
                .into_iter()
                .for_each(|slots| self.read_heap_ahead(leaf, slots));
        }
    }
}

impl FieldColumn {
    /// Where in the column a slot's value is. `copy` counts only in a mutable field.
    #[inline(always)]
    fn position(&self, slot: u32, copy: u32) -> u32 {
        if self.kind == Kind::Mutable { slot.saturating_mul(2) | copy } else { slot }
    }
}
