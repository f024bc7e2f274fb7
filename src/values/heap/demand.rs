//! The bytes that all rows of a call need, which a queue under `max_bytes` finds before the first.

use super::ALIGNMENT;
use super::writer::FieldEncoder;
use crate::Result;
use crate::error::ensure;
use crate::host::Checkpoints;
use crate::values::Values;

/// Bytes of a lane's heap that a writer needs.
#[derive(Clone, Copy)]
pub(crate) struct HeapDemand {
    pub(super) total: u64,
    /// The most of them that must lie in one piece.
    pub(super) largest: u64,
}

impl HeapDemand {
    pub(super) fn in_one_piece(bytes: u64) -> Self {
        Self { total: bytes, largest: bytes }
    }

    /// The sum of `pieces`, in which compressed frames count at their plain size. Where that is
    /// much, it codes the values that `stored` gives for each leaf, and counts what they take.
    /// Fails if no lane could hold them.
    pub fn new<'a, Stored: Iterator<Item = &'a [u8]>>(
        values: &Values,
        pieces: impl Iterator<Item = u64>,
        stored: impl Fn(usize) -> Stored,
    ) -> Result<Self> {
        let (mut total, largest) = pieces.fold((0, 0), |(sum, most), it| (sum + it, it.max(most)));
        let share = values.lanes.segment().header.lane_heap_bytes;
        if total > (share / 4).max(4 * largest) {
            // The writer's own encoder has its keyframes elsewhere, and may take a little more.
            let coded = total - bytes_saved_by_coding(values, stored)?;
            total = total.min(coded + coded / 8 + 3 * largest);
        }
        ensure!(
            total <= share,
            Schema,
            "rows of {total} bytes could never fit in the queue {}, whose max_bytes leaves each \
             lane {share}; write fewer at once, or create the queue with a larger max_bytes",
            values.lanes.location()
        );
        Ok(Self { total: total.next_multiple_of(ALIGNMENT), largest })
    }
}

fn bytes_saved_by_coding<'a, Stored: Iterator<Item = &'a [u8]>>(
    values: &Values,
    stored: impl Fn(usize) -> Stored,
) -> Result<u64> {
    let padded = |bytes: &[u8]| (bytes.len() as u64).next_multiple_of(ALIGNMENT);
    let (mut saved, mut checkpoints) = (0, Checkpoints::new());
    for leaf in values.heap_leaves() {
        let mut encoder = FieldEncoder::new(&values.lanes.schema.leaves()[leaf].field)?;
        for value in stored(leaf) {
            saved += padded(value).saturating_sub(padded(encoder.encode(value).1));
            checkpoints.after(value.len())?;
        }
    }
    Ok(saved)
}
