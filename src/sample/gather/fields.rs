//! Copying immutable fields, which is where a gather spends its time.

use std::ops::Range;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::destination::Destination;
use super::threads::{Limit, share_work};
use crate::sample::output::OutputColumn;
use crate::sample::plan::Plan;
use crate::values::codec::jpeg;
use crate::values::{Access, Request, Values};
use crate::{Codec, Result};

/// Items go tile by tile, so that what one field has fetched is still in the cache for the next.
const TILE_BYTES: usize = 128 << 10;
/// Neighbouring steps share frames, which are decoded once for each tile that shows them.
const LEAST_DECODED_STEPS: usize = 16;

/// A return's later steps are fetched whole, with its first, if their records take no more than this.
const LATER_STEPS_BYTES: usize = 384;

/// An immutable field's output, and the part of its column that is still to be filled.
type FieldCopy<'a> = (&'a OutputColumn, usize, &'a mut [u8]);

pub(crate) fn copy_fields(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    destination: &mut dyn Destination,
) -> Result<()> {
    let columns = outputs.iter().zip(destination.columns()).filter(|(output, _)| !output.varies);
    let mut jobs: SmallVec<[FieldCopy<'_>; 8]> = columns
        .filter_map(|(output, out)| Some((output, output.immutable_leaf(&values.lanes)?, out)))
        .collect();
    let bytes: usize = jobs.iter().map(|(.., out)| out.len()).sum();
    if bytes <= TILE_BYTES {
        return copy_tile(values, plan, 0..plan.items, &mut jobs);
    }
    let leaves = values.lanes.schema.leaves();
    let is_jpeg = |leaf: usize| matches!(leaves[leaf].field.compression, Some(Codec::Jpeg { .. }));
    let decoded: usize = jobs.iter().filter(|job| is_jpeg(job.1)).map(|job| job.2.len()).sum();
    let is_scan = plan.length.is_none() && plan.access() == Access::Runs;
    let least = if decoded > 0 && is_scan { LEAST_DECODED_STEPS } else { 1 };
    let size = (plan.items * TILE_BYTES / bytes).max(least);
    let limit = if decoded > 0 { Limit::Processor } else { Limit::Memory };
    let tiles = Mutex::new((0..plan.items).step_by(size).map(|first| {
        let (items, left) = (first..(first + size).min(plan.items), plan.items - first);
        let parts = jobs.iter_mut().map(|(output, leaf, out)| {
            let len = out.len() / left * items.len();
            (*output, *leaf, out.split_off_mut(..len).unwrap_or_default())
        });
        (parts.collect::<SmallVec<[FieldCopy<'_>; 8]>>(), items)
    }));
    let next = || tiles.lock().next();
    let failure = Mutex::new(None);
    share_work(bytes + decoded * jpeg::COST_OF_A_BYTE, limit, || {
        let mut tiles = 0;
        while let Some((mut jobs, items)) = next() {
            tiles += 1;
            if let Err(error) = copy_tile(values, plan, items, &mut jobs) {
                *failure.lock() = Some(error);
            }
        }
        tiles
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn copy_tile(
    values: &Values,
    plan: &Plan,
    items: Range<usize>,
    jobs: &mut [FieldCopy<'_>],
) -> Result<()> {
    let reach = plan.reach.get(items.clone()).filter(|_| plan.length.is_none());
    let later_steps = (reach.map(|reach| reach.iter().copied().fold(1, u32::max) as usize - 1))
        .filter(|steps| steps * values.record_bytes() <= LATER_STEPS_BYTES);
    let requests = jobs.iter_mut().map(|(output, leaf, out)| {
        let slots = &output.slots.of(plan)[output.slots.positions(plan, items.clone())];
        // An item's step lies in the row after its `obs`, so that is prefetched with it.
        let is_before_step = output.slots.obs && plan.access() == Access::Scattered;
        let rows_after = match output.slots.side {
            true => later_steps.and(Some(0)),
            false => Some(usize::from(is_before_step) + later_steps.unwrap_or(0)),
        };
        let rows_after = rows_after.filter(|_| plan.shifted.is_empty());
        Request { leaf: *leaf, slots, out, rows_after }
    });
    values.gather(&mut requests.collect::<SmallVec<[_; 8]>>(), plan.access())
}
