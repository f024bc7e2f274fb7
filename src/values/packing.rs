//! Choosing where each field's values lie in a new segment, and reading that from a segment's table.

use super::heap::{ALIGNMENT, HeapRecord};
use super::{FieldColumn, Kind};
use crate::error::ensure;
use crate::lane::{Geometry, Lanes};
use crate::schema::Leaf;
use crate::segment::{Blueprint, HUGE_PAGE, SharedBytes, SharedColumn};
use crate::{Result, Schema};

const RECORD_BYTES: usize = 512;

/// The addresses that the sparse heaps of one buffer may take, of the 128 TiB that a process has.
const MOST_SPARSE_BYTES: u64 = 4 << 40;
/// Under `max_bytes`, a lane's heap has room for so many of the largest steps. Then the few that
/// must stay leave a gap for the next, wherever they lie.
const FEWEST_STEPS: u64 = 6;

fn kind(Leaf { field, .. }: &Leaf) -> Kind {
    match field {
        _ if field.varies() => Kind::Varying,
        _ if field.is_in_heap() => Kind::Coded,
        _ if field.mutable => Kind::Mutable,
        _ => Kind::Plain,
    }
}

/// The bytes that a column has for one value: the value itself, or its record.
fn width(leaf: &Leaf) -> usize {
    if leaf.field.is_in_heap() { HeapRecord::stored_bytes(&leaf.field) } else { leaf.width }
}

fn copies(leaf: &Leaf) -> usize {
    1 + usize::from(leaf.field.mutable)
}

fn alignment(leaf: &Leaf) -> usize {
    if leaf.field.dtype.is_number() && !leaf.field.is_in_heap() {
        leaf.field.dtype.size()
    } else {
        1
    }
}

fn may_share_record(leaf: &Leaf) -> bool {
    !leaf.field.mutable && leaf.field.stack == 1
}

/// Adds the fields' values to the plan of a segment, as its last regions. Gives the least
/// `max_bytes` that it would have taken.
pub(crate) fn lay_out(
    schema: &Schema,
    geometry: &Geometry,
    max_bytes: Option<u64>,
    blueprint: &mut Blueprint,
) -> Result<u64> {
    lay_out_columns(schema, geometry.slots(), blueprint);
    let (fixed, lanes) = (blueprint.add_region(0), geometry.lanes() as u64);
    let padding =
        schema.leaves().iter().filter(|leaf| leaf.field.varies()).count() as u64 * ALIGNMENT;
    let row_bytes = schema.heap_bytes_of_a_row() as u64 + padding;
    let least_share =
        (FEWEST_STEPS * Geometry::least_rows(schema) as u64 * row_bytes).next_multiple_of(128);
    let least = fixed.saturating_add(lanes.saturating_mul(least_share));
    ensure!(
        max_bytes.is_none_or(|most| most >= least),
        Schema,
        "max_bytes is {}, and the fixed part of this buffer, with a few of the largest rows in each \
         lane, needs {least}; raise it, or lower the capacity, the lanes or max_length",
        max_bytes.unwrap_or(0)
    );
    blueprint.header.max_bytes = max_bytes.unwrap_or(0);
    if row_bytes == 0 {
        return Ok(least);
    }
    let page = HUGE_PAGE as u64;
    let (heap, share) = match max_bytes {
        Some(most) => (fixed, (most - fixed) / lanes / 128 * 128),
        None => {
            // Twice the most that the rows can take leaves room for the gaps between them.
            let most = (2 * geometry.slots() as u64 / lanes).saturating_mul(row_bytes);
            let share = most.min(MOST_SPARSE_BYTES / lanes).next_multiple_of(page);
            (fixed.checked_next_multiple_of(page).unwrap_or(fixed), share)
        }
    };
    let header = &mut blueprint.header;
    (header.fixed_bytes, header.heap, header.lane_heap_bytes) = (fixed, heap, share);
    header.file_bytes = heap.saturating_add(lanes * share);
    Ok(least)
}

/// A draw pays for every cache line and page that it touches, so narrow fields share one record for
/// each slot. Observations come last in it, beside the step that follows from them.
fn lay_out_columns(schema: &Schema, slots: usize, blueprint: &mut Blueprint) {
    let (leaves, observations) = (schema.leaves(), schema.observations().len());
    let (mut in_record, mut end, mut widest) = (vec![None; leaves.len()], 0_usize, 1);
    for at in (observations..leaves.len()).chain(0..observations) {
        let (leaf, offset) = (&leaves[at], end.next_multiple_of(alignment(&leaves[at])));
        if may_share_record(leaf) && offset + width(leaf) <= RECORD_BYTES {
            (in_record[at], end, widest) =
                (Some(offset), offset + width(leaf), widest.max(alignment(leaf)));
        }
    }
    let record_bytes = end.next_multiple_of(widest);
    let records = blueprint.add_region(slots * record_bytes);
    for (leaf, offset) in leaves.iter().zip(in_record) {
        let own = copies(leaf) * width(leaf);
        let entry = match offset {
            Some(offset) => [records + offset as u64, record_bytes as u64],
            None => [blueprint.add_region(slots * own), own as u64],
        };
        blueprint.field_table.push(entry);
    }
}

/// The columns that a segment's table describes, each checked to lie in the file.
pub(super) fn read(lanes: &Lanes) -> Result<Box<[FieldColumn]>> {
    let (segment, leaves) = (lanes.segment(), lanes.schema.leaves());
    let table = segment.field_table(leaves.len())?;
    let shared = leaves.iter().zip(&table).filter(|(leaf, _)| may_share_record(leaf));
    let record_end = shared.map(|(_, entry)| entry).filter(|entry| entry[1] <= RECORD_BYTES).min();
    let record_end = record_end.map_or(0, |[offset, stride]| offset.saturating_add(*stride));
    let field = |(leaf, &[offset, slot_stride]): (&Leaf, &[usize; 2])| {
        let (count, stride) = (lanes.slots() * copies(leaf), slot_stride / copies(leaf));
        let bytes =
            segment.region(offset as u64, SharedColumn::span(width(leaf), stride, count))?;
        let column = SharedColumn::new(bytes, width(leaf), stride, count)
            .filter(|_| (offset | stride).is_multiple_of(alignment(leaf)));
        let rest_of_record =
            record_end.checked_sub(offset).filter(|&rest| rest > 0 && may_share_record(leaf));
        Ok(FieldColumn {
            kind: kind(leaf),
            column: column.ok_or_else(|| segment.damaged())?,
            rest_of_record,
        })
    };
    leaves.iter().zip(&table).map(field).collect()
}

/// The heap that a segment's header describes, which it has just if its schema needs one.
pub(super) fn read_heap(lanes: &Lanes) -> Result<Option<SharedBytes>> {
    let (segment, heap) = (lanes.segment(), lanes.segment().heap()?);
    let is_aligned =
        (segment.header.heap | segment.header.lane_heap_bytes).is_multiple_of(ALIGNMENT);
    let is_sound = is_aligned && heap.is_some() == (lanes.schema.heap_bytes_of_a_row() > 0);
    if is_sound { Ok(heap) } else { Err(segment.damaged()) }
}
