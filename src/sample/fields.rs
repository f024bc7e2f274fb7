//! Copying immutable fields, which is where a gather spends its time.

use std::ops::Range;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::gather::Sink;
use super::output::Output;
use super::plan::Plan;
use super::threads::share_work;
use crate::Pad;
use crate::lane::{Flags, Lanes};
use crate::segment::{NO_SLOT, Strip};

/// Items go tile by tile, so that what one field has fetched is still in the cache for the next.
const TILE_BYTES: usize = 128 << 10;

/// An immutable field's output, and the part of its column that is still to be filled.
type Job<'a> = (&'a Output, usize, &'a mut [u8]);

pub(super) fn copy_fields(lanes: &Lanes, plan: &Plan, outputs: &[Output], sink: &mut dyn Sink) {
    let columns = outputs.iter().zip(sink.columns());
    let mut jobs: SmallVec<[Job<'_>; 8]> = columns
        .filter_map(|(output, out)| Some((output, output.immutable_leaf(lanes)?, out)))
        .collect();
    let bytes: usize = jobs.iter().map(|(.., out)| out.len()).sum();
    if bytes <= TILE_BYTES {
        return copy_tile(lanes, plan, 0..plan.items, &mut jobs);
    }
    let size = (plan.items * TILE_BYTES / bytes).max(1);
    let tiles = Mutex::new((0..plan.items).step_by(size).map(|first| {
        let (items, left) = (first..(first + size).min(plan.items), plan.items - first);
        let parts = jobs.iter_mut().map(|(output, leaf, out)| {
            let len = out.len() / left * items.len();
            (*output, *leaf, out.split_off_mut(..len).unwrap_or_default())
        });
        (parts.collect::<SmallVec<[Job<'_>; 8]>>(), items)
    }));
    let next = || tiles.lock().next();
    share_work(bytes, || {
        std::iter::from_fn(next)
            .map(|(mut jobs, items)| copy_tile(lanes, plan, items, &mut jobs))
            .count()
    });
}

fn copy_tile(lanes: &Lanes, plan: &Plan, items: Range<usize>, jobs: &mut [Job<'_>]) {
    let (has_runs, mut has_records) = (plan.length.is_some() || plan.is_scan, false);
    for (output, leaf, out) in jobs {
        let mut strip = lanes.strip(*leaf);
        if let Some(rest) = lanes.geometry.rest_of_record(*leaf) {
            // The first field fetches the records for all: an `obs` those of its item's steps too.
            let steps = if output.slots.obs && !has_runs { plan.steps_per_item() } else { 0 };
            strip = strip.prefetching(if has_records { 0 } else { rest + steps * strip.stride() });
            has_records |= !output.slots.side;
        }
        let length = plan.length.filter(|_| !output.slots.side).unwrap_or(1);
        let slots = &output.slots.of(plan)[items.start * length..items.end * length];
        copy(lanes, *leaf, strip, slots, has_runs, out);
    }
}

/// Copies an immutable leaf at `slots`, as stacks if it has them.
#[inline]
pub(super) fn copy(
    lanes: &Lanes,
    leaf: usize,
    strip: Strip<'_>,
    slots: &[u32],
    has_runs: bool,
    out: &mut [u8],
) {
    if lanes.schema.leaves()[leaf].field.stack > 1 {
        strip.gather(&runs(&frames(lanes, leaf, slots)), out);
    } else if has_runs && strip.stride() == strip.width() {
        strip.gather(&runs(slots), out);
    } else {
        strip.gather(slots, out);
    }
}

/// The slots of every frame of the stacks that end at `newest`, oldest first.
pub(super) fn frames(lanes: &Lanes, leaf: usize, newest: &[u32]) -> Vec<u32> {
    let field = &lanes.schema.leaves()[leaf].field;
    let mut frames = vec![NO_SLOT; newest.len() * field.stack];
    for (stack, &(mut slot)) in frames.chunks_exact_mut(field.stack).zip(newest) {
        if slot == NO_SLOT || (field.stack > 1 && lanes.flags_at(slot).has(Flags::NO_NEXT)) {
            continue;
        }
        for frame in stack.iter_mut().rev() {
            *frame = slot;
            if !lanes.flags_at(slot).has(Flags::HEAD) {
                slot = lanes.slot_before(slot);
            } else if field.pad == Pad::Zero {
                break;
            }
        }
    }
    frames
}

/// Joins neighbouring slots, and neighbouring padding, so that each run is one copy.
pub(crate) fn runs(slots: &[u32]) -> Vec<(u32, u32)> {
    let runs = slots.chunk_by(|&slot, &next| slot.saturating_add(1) == next);
    runs.map(|run| (run[0], run.len() as u32)).collect()
}
