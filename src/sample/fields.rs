//! Copying immutable fields, which is where a gather spends its time.

use super::gather::Sink;
use super::output::Output;
use super::plan::Plan;
use crate::Pad;
use crate::lane::{Flags, Lanes};
use crate::segment::{NO_SLOT, Strip};

/// Items go tile by tile, so that what one field has fetched is still in the cache for the next.
const TILE_BYTES: usize = 128 << 10;

pub(super) fn copy_fields(lanes: &Lanes, plan: &Plan, outputs: &[Output], sink: &mut dyn Sink) {
    let has_runs = plan.length.is_some() || plan.is_scan;
    let stored =
        outputs.iter().enumerate().filter_map(|(at, it)| Some((at, it, it.immutable_leaf(lanes)?)));
    let bytes: usize = stored.clone().map(|(at, ..)| sink.column(at).len()).sum();
    let tile = (plan.items * TILE_BYTES / bytes.max(1)).max(1);
    for first in (0..plan.items).step_by(tile) {
        let items = first..(first + tile).min(plan.items);
        let mut has_records = false;
        for (at, output, leaf) in stored.clone() {
            let mut strip = lanes.strip(leaf);
            if let (Some(rest), false) = (lanes.geometry.rest_of_record(leaf), output.slots.side) {
                // The first field of the records fetches them for all, and an `obs` the next one too.
                let reach = rest + if output.slots.obs && !has_runs { strip.stride() } else { 0 };
                strip = strip.prefetching(if has_records { 0 } else { reach });
                has_records = true;
            }
            let length = plan.length.filter(|_| !output.slots.side).unwrap_or(1);
            let item_bytes = length * strip.width() * lanes.schema.leaves()[leaf].field.stack;
            let slots = &output.slots.of(plan)[items.start * length..items.end * length];
            let out = &mut sink.column(at)[items.start * item_bytes..items.end * item_bytes];
            copy(lanes, leaf, strip, slots, has_runs, out);
        }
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
fn runs(slots: &[u32]) -> Vec<(u32, u32)> {
    let runs = slots.chunk_by(|&slot, &next| slot.saturating_add(1) == next);
    runs.map(|run| (run[0], run.len() as u32)).collect()
}
