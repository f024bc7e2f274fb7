//! Copying fields that vary in length. Their columns can be made only once the lengths are known.

use parking_lot::Mutex;

use super::destination::Destination;
use super::threads::{Limit, share_work};
use crate::sample::output::{ColumnSource, OutputColumn};
use crate::sample::plan::Plan;
use crate::values::{HeapRecord, Values};
use crate::{Column, DType, Result};

/// About how much a thread copies before it takes more.
const TILE_BYTES: usize = 128 << 10;

pub(super) fn copy_varying_fields(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    destination: &mut dyn Destination,
) -> Result<()> {
    for (at, output) in outputs.iter().enumerate().filter(|(_, output)| output.varies) {
        if let ColumnSource::Stored(leaf) = output.source {
            let records = values.records(leaf, output.slots.of(plan))?;
            let shape = output.column_shape(plan.items, plan.length);
            destination.replace(at, varying_column(values, leaf, &shape, &records)?);
        }
    }
    Ok(())
}

/// A column of `shape`, of the values that `records` name. They are of the type of `leaf`.
pub(crate) fn varying_column(
    values: &Values,
    leaf: usize,
    shape: &[usize],
    records: &[HeapRecord],
) -> Result<Column> {
    let field = &values.lanes.schema.leaves()[leaf].field;
    let size = |record: &HeapRecord| record.value.len();
    let mut column =
        Column::unfilled_items(field.dtype, shape, field.shape.len(), records.iter().map(size))?;
    let mut rest = column.bytes_mut();
    let bytes = rest.len();
    let per_tile = records.len().div_ceil(bytes.div_ceil(TILE_BYTES).max(1)).max(1);
    let tiles = Mutex::new(records.chunks(per_tile).map(|records| {
        (records, rest.split_off_mut(..records.iter().map(size).sum()).unwrap_or_default())
    }));
    let next = || tiles.lock().next();
    share_work(bytes, Limit::Memory, || {
        let copy = |(records, out): (&[HeapRecord], _)| {
            values.copy_extents(records.iter().map(|record| record.value), out)
        };
        std::iter::from_fn(next).map(copy).count()
    });
    if field.dtype == DType::Str && column.items().any(|text| str::from_utf8(text).is_err()) {
        return Err(values.damaged(leaf));
    }
    Ok(column)
}
