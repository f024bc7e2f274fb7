//! A buffer's steps in runs of a few MB, with what the formats need to know of episodes.

use crate::dataset::scan::{ScannedLane, scan};
use crate::dataset::transfer::{StepProgress, steps_at_once};
use crate::error::ensure;
use crate::lane::Flags;
use crate::schema::{Leaf, Role, is_under};
use crate::{Batch, Buffer, Column, Result, Schema, host, sample};

/// Which episodes have their last observation: the `next_obs` of their last step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastObservations {
    All,
    Some,
    None,
}

pub(crate) struct StepReader<'b> {
    buffer: &'b Buffer,
    /// The keys that the user asked to leave out.
    without: &'b [&'b str],
    /// What the format lays its file out for.
    last_observations: LastObservations,
    /// Whether a collector has since written an episode that does not fit that layout.
    is_outdated: bool,
    task: String,
    progress: StepProgress,
}

/// Consecutive steps of one lane, as `read` shows them.
pub(crate) struct ReadSteps {
    pub steps: Batch,
    /// For each step, how many more of its episode the file will have.
    pub following: Vec<usize>,
    is_newest: bool,
}

impl<'b> StepReader<'b> {
    pub fn new(buffer: &'b Buffer, without: &'b [&'b str], task: String) -> Result<Self> {
        let leaves = buffer.schema().leaves();
        let is_named = |leaf: &Leaf| without.iter().any(|key| is_under(&leaf.key, key));
        let may_go = |leaf: &Leaf| {
            let has_other = || leaves.iter().any(|it| it.role == leaf.role && !is_named(it));
            leaf.role == Role::Extra || leaf.field.varies() && has_other()
        };
        for key in without.iter().filter(|&&key| key != "next_obs") {
            let mut named = leaves.iter().filter(|leaf| is_under(&leaf.key, key)).peekable();
            ensure!(
                named.peek().is_some() && named.all(may_go),
                Schema,
                "{key:?} cannot be left out of an export; name an extra of the buffer, next_obs, or \
                 a part of obs or action that varies in length and is not their only one"
            );
        }
        let progress = StepProgress::new(task.clone(), buffer.schema(), buffer.len());
        let last_observations = LastObservations::None;
        let mut steps =
            Self { buffer, without, last_observations, is_outdated: false, task, progress };
        if !steps.drops_last_observations() {
            steps.last_observations = steps.survey()?;
        }
        Ok(steps)
    }

    fn survey(&self) -> Result<LastObservations> {
        let (mut known, mut unknown) = (false, false);
        for lane in self.buffer.lanes.iter() {
            let look = |scanned: &ScannedLane<'_>, rows: &[u64]| {
                for &row in rows.iter().filter(|&&row| scanned.is_end(row)) {
                    let is_unknown = scanned.flags(row).intersects(Flags::NO_NEXT);
                    (known, unknown) = (known | !is_unknown, unknown | is_unknown);
                }
                Ok(())
            };
            scan(self.buffer, lane, 1 << 16, look, |()| host::check())?;
        }
        Ok(match (known, unknown) {
            (_, false) => LastObservations::All,
            (true, true) => LastObservations::Some,
            (false, true) => LastObservations::None,
        })
    }

    /// Whether the export failed because its layout was outdated. If so, the next try gets one
    /// that suits every episode, so this is true once at most.
    pub fn start_over(&mut self) -> bool {
        if self.is_outdated {
            self.last_observations = LastObservations::Some;
            self.progress = StepProgress::new(self.task.clone(), self.schema(), self.buffer.len());
        }
        std::mem::take(&mut self.is_outdated)
    }

    /// The fields that go into the file.
    pub fn leaves(&self) -> impl Iterator<Item = &'b Leaf> + use<'b> {
        let without = self.without;
        let is_wanted = move |leaf: &&Leaf| !without.iter().any(|key| is_under(&leaf.key, key));
        self.schema().leaves().iter().filter(is_wanted)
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

    pub fn last_observations(&self) -> LastObservations {
        self.last_observations
    }

    /// Whether the user asked for a file without `next_obs`.
    pub fn drops_last_observations(&self) -> bool {
        self.without.contains(&"next_obs")
    }

    /// Visits the enabled steps that `lane` holds now, oldest first. A disabled one cuts its episode.
    pub fn each(
        &mut self,
        lane: usize,
        mut visit: impl FnMut(ReadSteps) -> Result<()>,
    ) -> Result<()> {
        let lanes = &self.buffer.lanes;
        let (lane, outputs) = (lanes.lane(lane), sample::of_read(self.schema()));
        // The row after the last step of the episode that is being read.
        let mut episode_end = 0;
        let copy = |scanned: &ScannedLane<'_>, rows: &[u64]| {
            let following = rows.iter().map(|&row| {
                if row >= episode_end {
                    let last = (row..scanned.held.end).find(|&row| scanned.is_end(row));
                    episode_end = last.unwrap_or(row) + 1;
                }
                (episode_end - row - 1) as usize
            });
            let following = following.collect();
            let is_newest =
                !(rows[rows.len() - 1] + 1..scanned.held.end).any(|row| scanned.has_step(row));
            let steps =
                sample::read_rows(&self.buffer.values, lane.index, scanned.held, rows, &outputs)?;
            Ok(ReadSteps { steps, following, is_newest })
        };
        let (values, own) = (&self.buffer.values, lane.index..lane.index + 1);
        let varying = values.heap_leaves().filter(|&at| self.schema().leaves()[at].field.varies());
        let bytes: f64 = varying.filter_map(|at| values.mean_heap_bytes(at, own.clone())).sum();
        scan(self.buffer, lane, steps_at_once(self.schema(), bytes as usize), copy, |run| {
            self.is_outdated =
                !self.drops_last_observations() && !run.fits(self.last_observations)?;
            ensure!(!self.is_outdated, Schema, "the buffer's episodes changed during the export");
            let count = run.steps.len();
            visit(run)?;
            self.progress.advance(count)
        })
    }
}

impl ReadSteps {
    fn flags(&self, key: &str) -> Result<&[bool]> {
        self.steps.column(key)?.as_slice()
    }

    fn fits(&self, layout: LastObservations) -> Result<bool> {
        let ends = self.following.iter().zip(self.flags("has_next")?).filter(|it| *it.0 == 0);
        let mut are_known = ends.map(|(_, &is_known)| is_known);
        Ok(match layout {
            LastObservations::All => are_known.all(|is_known| is_known),
            LastObservations::Some => true,
            LastObservations::None => !are_known.any(|is_known| is_known),
        })
    }

    /// Marks as truncated every end without a flag: that of the lane's newest step if asked to.
    pub fn truncate_cuts(&mut self, newest_too: bool) -> Result<()> {
        let mut cuts: Vec<_> = self.following.iter().map(|&more| more == 0).collect();
        cuts.truncate(cuts.len() - usize::from(self.is_newest && !newest_too));
        self.truncate(&cuts)
    }

    /// Marks as truncated every step that has neither a successor nor a flag.
    pub fn truncate_unknown_successors(&mut self) -> Result<()> {
        self.truncate(&self.flags("has_next")?.iter().map(|known| !known).collect::<Vec<_>>())
    }

    fn truncate(&mut self, chosen: &[bool]) -> Result<()> {
        let terminated = self.flags("terminated")?.to_vec();
        let truncated = self.steps.column_mut("truncated")?.as_slice_mut::<bool>()?;
        for (at, &is_chosen) in chosen.iter().enumerate() {
            truncated[at] |= is_chosen && !terminated[at];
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
