//! Going through a lane's enabled steps piece by piece, while its writer goes on.

use std::time::Duration;

use crate::batch::memory;
use crate::error::ensure;
use crate::lane::{Flags, HeldRows, Lane, Pins};
use crate::{Buffer, Result};

/// How long a hung disk may stop a collector.
const MAX_STALL: Duration = Duration::from_secs(10);

/// The steps that a lane held, and that were enabled, when a scan began.
pub(super) struct ScannedLane<'a> {
    lane: Lane<'a>,
    pub held: HeldRows,
    /// A copy, so that an episode keeps the length that a format has laid its file out for.
    disabled: Vec<u64>,
}

impl ScannedLane<'_> {
    pub fn flags(&self, row: u64) -> Flags {
        self.lane.lanes.flags_at(self.held.slot(row))
    }

    /// Whether a row has one of those steps.
    pub fn has_step(&self, row: u64) -> bool {
        self.flags(row).intersects(Flags::STEP) && self.disabled.binary_search(&row).is_err()
    }

    /// Whether the step in `row` is not followed by the next of its episode.
    pub fn is_end(&self, row: u64) -> bool {
        row + 1 == self.held.end || !self.has_step(row + 1)
    }
}

/// Has `copy` read the rows of the enabled steps that `lane` holds now, `at_once` at a time, while
/// its writer keeps off those that are yet to come. Each result goes to `take` if it is whole.
pub(super) fn scan<T>(
    buffer: &Buffer,
    lane: Lane<'_>,
    at_once: usize,
    mut copy: impl FnMut(&ScannedLane<'_>, &[u64]) -> Result<T>,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let mut pins = Pins::revocable(&buffer.lanes, MAX_STALL)?;
    let held = lane.held();
    pins.need(lane.index, held.start);
    pins.narrow();
    let disabled = memory::collect(lane.lanes.disabled_rows(held))?;
    let scanned = ScannedLane { lane, held, disabled };
    for start in (held.first..held.end).step_by(at_once) {
        let end = held.end.min(start + at_once as u64);
        let rows: Vec<_> = (start..end).filter(|&row| scanned.has_step(row)).collect();
        let copied = (!rows.is_empty()).then(|| copy(&scanned, &rows)).transpose();
        ensure!(
            pins.were_kept(),
            Timeout,
            "reading the steps kept a collector waiting for {MAX_STALL:?}, and was given up; \
             pause the collectors, or export to a faster disk"
        );
        pins.raise(lane.index, Some(end.saturating_sub(buffer.lanes.depth()).max(held.start)));
        copied?.map_or(Ok(()), &mut take)?;
    }
    Ok(())
}
