//! Choosing where each field's values lie in a new segment, and reading that from a segment's table.

use super::{FieldColumn, Kind};
use crate::lane::Lanes;
use crate::schema::Leaf;
use crate::segment::{Blueprint, SharedColumn};
use crate::{Result, Schema};

const RECORD_BYTES: usize = 512;

fn copies(leaf: &Leaf) -> usize {
    1 + usize::from(leaf.field.mutable)
}

fn alignment(leaf: &Leaf) -> usize {
    if leaf.field.dtype.is_number() { leaf.field.dtype.size() } else { 1 }
}

fn may_share_record(leaf: &Leaf) -> bool {
    !leaf.field.mutable && leaf.field.stack == 1
}

/// Adds the values of so many slots to the plan of a segment.
///
/// A draw pays for every cache line and page that it touches, so narrow fields share one record for
/// each slot. Observations come last in it, beside the step that follows from them.
pub(crate) fn lay_out(schema: &Schema, slots: usize, blueprint: &mut Blueprint) {
    let (leaves, observations) = (schema.leaves(), schema.observations().len());
    let (mut in_record, mut end, mut widest) = (vec![None; leaves.len()], 0_usize, 1);
    for at in (observations..leaves.len()).chain(0..observations) {
        let (leaf, offset) = (&leaves[at], end.next_multiple_of(alignment(&leaves[at])));
        if may_share_record(leaf) && offset + leaf.width <= RECORD_BYTES {
            (in_record[at], end, widest) =
                (Some(offset), offset + leaf.width, widest.max(alignment(leaf)));
        }
    }
    let record_bytes = end.next_multiple_of(widest);
    let records = blueprint.add_region(slots * record_bytes);
    for (leaf, offset) in leaves.iter().zip(in_record) {
        let own = copies(leaf) * leaf.width;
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
        let bytes = segment.region(offset as u64, SharedColumn::span(leaf.width, stride, count))?;
        let column = SharedColumn::new(bytes, leaf.width, stride, count)
            .filter(|_| (offset | stride).is_multiple_of(alignment(leaf)));
        Ok(FieldColumn {
            kind: if leaf.field.mutable { Kind::Mutable } else { Kind::Plain },
            column: column.ok_or_else(|| segment.damaged())?,
            rest_of_record: record_end
                .checked_sub(offset)
                .filter(|&rest| rest > 0 && may_share_record(leaf)),
        })
    };
    leaves.iter().zip(&table).map(field).collect()
}
