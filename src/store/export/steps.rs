//! A buffer's steps in runs of a few MB, with what the formats need to know of episodes.

use std::time::Duration;

use crate::error::ensure;
use crate::lane::{Flags, Lane, Pins, Window};
use crate::store::transfer::{Progress, steps_at_once};
use crate::{Batch, Buffer, Column, Result, Schema, sample};

/// How long a hung disk may stop a collector.
const MAX_STALL: Duration = Duration::from_secs(10);

/// Which of the steps that end an episode have their `next_obs`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Successors {
    All,
    Some,
    None,
}

pub(super) struct Steps<'b> {
    buffer: &'b Buffer,
    successors: Successors,
    /// Whether the file has no `next_obs`, so that no step can lack it there.
    omits_successors: bool,
    progress: Progress,
    skipped: usize,
    /// What the buffer has and the file will not.
    pub left_out: Vec<String>,
}

/// Consecutive steps of one lane, as `read` shows them.
pub(super) struct Run {
    pub steps: Batch,
    /// For each step, whether it is the last of its episode in the file.
    pub ends: Vec<bool>,
    is_newest: bool,
}

impl<'b> Steps<'b> {
    pub fn new(buffer: &'b Buffer, task: String) -> Self {
        let (mut known, mut unknown) = (false, false);
        for lane in buffer.lanes.iter() {
            let (own_known, own_unknown) = lane.read(|window| {
                let steps = (window.first..window.end).map(|row| (row, flags(lane, window, row)));
                let steps = steps.filter(|(_, flags)| flags.has(Flags::STEP));
                let ends = steps.filter(|&(row, it)| is_end(lane, window, row, it));
                let lacking = ends.map(|(_, flags)| flags.has(Flags::NO_NEXT));
                lacking.fold((false, false), |seen, lacks| (seen.0 | !lacks, seen.1 | lacks))
            });
            (known, unknown) = (known | own_known, unknown | own_unknown);
        }
        let successors = match (known, unknown) {
            (_, false) => Successors::All,
            (true, true) => Successors::Some,
            (false, true) => Successors::None,
        };
        let progress = Progress::new(task, buffer.schema(), buffer.len());
        let left_out = Vec::new();
        Self { buffer, successors, omits_successors: false, progress, skipped: 0, left_out }
    }

    pub fn schema(&self) -> &'b Schema {
        self.buffer.schema()
    }

    pub fn lanes(&self) -> usize {
        self.buffer.lanes()
    }

    pub fn lane_capacity(&self) -> usize {
        self.buffer.capacity() / self.lanes()
    }

    pub fn lanes_in_use(&self) -> Vec<usize> {
        let lanes = self.buffer.lanes.iter().filter(|lane| lane.census().steps_held > 0);
        lanes.map(|lane| lane.index).collect()
    }

    /// Whether the file will have zeros where a terminated step's successor is unknown.
    pub fn has_zero_successors(&self) -> bool {
        self.successors != Successors::All && !self.omits_successors
    }

    /// Says that the file has no `next_obs`.
    pub fn omit_successors(&mut self) {
        self.omits_successors = true;
    }

    /// The same if the observations tell all that is known. Returns whether they are omitted.
    pub fn omit_successors_if_lossless(&mut self) -> bool {
        self.omits_successors |= self.successors == Successors::None;
        self.omits_successors
    }

    /// Visits the steps that `lane` holds now, oldest first, while its writer keeps off the rest.
    pub fn each(&mut self, lane: usize, mut visit: impl FnMut(Run) -> Result<()>) -> Result<()> {
        let lanes = &self.buffer.lanes;
        let (lane, outputs) = (lanes.lane(lane), sample::of_read(self.schema()));
        let mut pins = Pins::revocable(lanes, MAX_STALL)?;
        let window = lane.window();
        pins.need(lane.index, window.start);
        pins.narrow();
        let is_kept = |row| {
            let flags = flags(lane, &window, row);
            flags.has(Flags::STEP) && (self.omits_successors || !flags.lacks_successor())
        };
        let newest = (window.first..window.end).rfind(|&row| is_kept(row));
        let at_once = steps_at_once(self.schema());
        for start in (window.first..window.end).step_by(at_once) {
            let rows = start..window.end.min(start + at_once as u64);
            let steps = rows.clone().filter(|&row| flags(lane, &window, row).has(Flags::STEP));
            let (count, kept): (_, Vec<_>) =
                (steps.count(), rows.filter(|&it| is_kept(it)).collect());
            let ends = kept.iter().map(|&row| {
                is_end(lane, &window, row, flags(lane, &window, row)) || !is_kept(row + 1)
            });
            let (ends, is_newest) = (ends.collect(), kept.last() == newest.as_ref());
            let steps = sample::read_rows(lanes, lane.index, window, &kept, &outputs)?;
            ensure!(
                pins.held(),
                Timeout,
                "the export kept a collector waiting for {MAX_STALL:?}, and was given up; \
                 write to a faster disk, or pause the collectors"
            );
            let needed = (start + at_once as u64).min(window.end).saturating_sub(lanes.depth());
            pins.raise(lane.index, Some(needed.max(window.start)));
            self.skipped += count - kept.len();
            if !kept.is_empty() {
                visit(Run { steps, ends, is_newest })?;
            }
            self.progress.advance(count)?;
        }
        Ok(())
    }

    /// All that was left out.
    pub fn finish(mut self) -> Vec<String> {
        if self.skipped > 0 {
            let steps = if self.skipped == 1 { "step" } else { "steps" };
            self.left_out.push(format!("{} {steps} whose next_obs is unknown", self.skipped));
        }
        self.left_out
    }
}

fn flags(lane: Lane<'_>, window: &Window, row: u64) -> Flags {
    lane.segment.flags_at(window.slot(row))
}

/// Whether no step of its episode follows the one in `row`, so far.
fn is_end(lane: Lane<'_>, window: &Window, row: u64, flags: Flags) -> bool {
    row + 1 == window.end || lane.is_final(window, row, flags)
}

impl Run {
    /// Marks as truncated every end without a flag: that of the lane's newest step if asked to.
    pub fn truncate_cuts(&mut self, newest_too: bool) -> Result<()> {
        let terminated = self.steps.column("terminated")?.as_slice::<bool>()?.to_vec();
        let truncated = self.steps.column_mut("truncated")?.as_slice_mut::<bool>()?;
        for at in 0..self.ends.len() - usize::from(self.is_newest && !newest_too) {
            truncated[at] |= self.ends[at] && !terminated[at];
        }
        Ok(())
    }

    /// Adds the column `done`: terminated or truncated.
    pub fn add_done(&mut self) -> Result<()> {
        let flag = |key| self.steps.column(key).map(Column::bytes);
        let pairs = flag("terminated")?.iter().zip(flag("truncated")?);
        let done: Vec<_> =
            pairs.map(|(terminated, truncated)| terminated | truncated != 0).collect();
        self.steps.insert("done", Column::new(&done)?)
    }
}
