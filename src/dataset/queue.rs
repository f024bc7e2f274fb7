//! Carrying a queue's position from a file into the buffer that is made from it.

use super::transfer::Transfer;
use crate::error::ensure;
use crate::lane::{QueueUnit, SavedCursor};
use crate::{Buffer, Result};

/// The queue that wrote a file, as it stood then.
#[derive(Clone)]
pub(crate) struct SavedQueue {
    pub unit: QueueUnit,
    /// One for each lane.
    pub cursors: Vec<SavedCursor>,
    pub passed_over: u64,
}

/// Sets the position of a new buffer, if it is a queue. Fails if an item would be lost or repeated.
/// `kept_lanes` says whether each of the source's lanes went into the lane of the same number.
pub(super) fn restore_position(
    transfer: Transfer<'_>,
    buffer: &Buffer,
    kept_lanes: bool,
) -> Result<()> {
    let Some(queue) = buffer.lanes.queue() else { return Ok(()) };
    let (path, steps) = (transfer.path, &transfer.source.summary().steps);
    let all = |steps: u64| SavedCursor { untaken: steps, unseen: steps };
    let (mut cursors, passed_over) = match transfer.source.queue() {
        Some(saved) => {
            ensure!(
                saved.unit.items() == queue.unit.items(),
                Schema,
                "{path:?} is of a queue of {}, whose position means nothing for {}; create the \
                 queue with that unit",
                saved.unit,
                queue.unit
            );
            (saved.cursors, saved.passed_over)
        }
        None => (steps.iter().map(|&steps| all(steps as u64)).collect(), 0),
    };
    // A recording may have missed some, and may have lanes that its newest file lacks.
    cursors.resize(steps.len(), SavedCursor::default());
    for (cursor, &steps) in cursors.iter_mut().zip(steps) {
        cursor.untaken = cursor.untaken.min(steps as u64);
    }
    let untaken: u64 = cursors.iter().map(|cursor| cursor.untaken).sum();
    let held: Vec<_> = buffer.lanes.iter().map(|lane| lane.census().steps_held).collect();
    if !kept_lanes {
        ensure!(
            untaken == 0 || untaken == transfer.steps() as u64,
            Schema,
            "{path:?} is of a queue whose position is kept for each of its {} lanes; restore it \
             into as many, each no smaller than before",
            steps.len()
        );
        cursors = held.iter().map(|&steps| all(steps.min(untaken))).collect();
    }
    let kept: u64 = cursors.iter().zip(&held).map(|(it, &held)| it.untaken.min(held)).sum();
    ensure!(
        kept == untaken,
        NoSpace,
        "{path:?} has {untaken} steps that were not taken, and this queue would keep only {kept} of \
         them; raise its capacity, and any max_bytes"
    );
    queue.restore(&cursors, passed_over)
}
