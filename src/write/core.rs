//! Resetting, stepping and adding in any number of lanes: check all, reserve all, then write all.

use std::sync::Arc;
use std::time::Duration;

use super::Autoreset;
use super::claim::{Claim, Wanted};
use super::input::{Input, Ports, Rows};
use super::lane_writer::{LaneWriter, State, check_older_frames, lead_rows};
use crate::batch::memory;
use crate::error::{bail, ensure};
use crate::host::Checkpoints;
use crate::lane::{Flags, Lanes};
use crate::segment::Wait;
use crate::values::Values;
use crate::{Error, Result};

/// The envs of one call.
pub(crate) struct Selection<'s> {
    pub rows: Rows,
    /// Each env, with its row among the values.
    pub pairs: &'s [(usize, usize)],
}

impl Selection<'_> {
    pub const SINGLE: Selection<'static> = Selection { rows: Rows::One, pairs: &[(0, 0)] };
}

/// Which rows of a call will be steps. The others only start episodes, or belong to no chosen env.
#[derive(Clone, Copy)]
pub(crate) struct Steps<'s> {
    envs: &'s Selection<'s>,
    writers: &'s [LaneWriter],
}

impl Steps<'_> {
    pub fn by_row(self) -> Vec<bool> {
        let rows = if let Rows::Many(rows) = self.envs.rows { rows } else { 1 };
        let mut is_step = vec![false; rows];
        for &(env, row) in self.envs.pairs {
            is_step[row] = self.writers[env].state == State::Open;
        }
        is_step
    }
}

/// The lanes that a writer has claimed, and the code that single and vector writers share.
///
/// `fill` functions put a call's values into an [`Input`].
pub(crate) struct WriterCore {
    claim: Claim,
    ports: Ports,
}

impl WriterCore {
    pub fn new(values: &Arc<Values>, wanted: Wanted, timeout: Duration) -> Result<Self> {
        Ok(Self {
            claim: Claim::new(values, wanted, timeout)?,
            ports: Ports::new(&values.lanes.schema),
        })
    }

    /// The lane of each env.
    pub fn lanes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.claim.writers.iter().map(|writer| writer.appender.lane)
    }

    /// What bounds each wait of a call.
    pub fn timeout(&self) -> Duration {
        self.claim.timeout
    }

    /// Bounds each later wait for a reader or a rate limit.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.claim.timeout = timeout;
    }

    pub fn appenders(&mut self) -> impl Iterator<Item = &mut crate::lane::Appender> {
        self.claim.writers.iter_mut().map(|writer| &mut writer.appender)
    }

    #[inline]
    pub fn steps<'s>(&'s self, envs: &'s Selection<'s>) -> Steps<'s> {
        Steps { envs, writers: &self.claim.writers }
    }

    pub fn close(mut self) -> Result<()> {
        self.claim.release()
    }

    pub fn cut(&mut self, envs: &Selection<'_>) {
        if self.claim.locks.is_ours() {
            envs.pairs.iter().for_each(|&(env, _)| self.claim.writers[env].cut(&self.claim.lanes));
        }
    }

    #[inline]
    fn ensure_episodes(&self) -> Result<()> {
        let episodic = self.ports.schema.has_episodes();
        ensure!(episodic, Schema, "a table has no episodes; write its rows with add or extend");
        self.claim.ensure_ours()
    }

    pub fn reset<'a>(
        &mut self,
        envs: &Selection<'_>,
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.ensure_episodes()?;
        self.cut(envs);
        let mut input = Input::new(&self.ports, envs.rows);
        fill(&mut input)?;
        input.require_obs()?;
        let Claim { lanes, values, locks, writers, timeout, .. } = &mut self.claim;
        let mut wait = Wait::new(*timeout);
        for &(env, row) in envs.pairs {
            let rows = lead_rows(lanes, |leaf| input.obs(leaf, row));
            writers[env].reserve(values, locks, rows, &mut wait)?;
        }
        for &(env, row) in envs.pairs {
            writers[env].begin(values, |leaf| input.obs(leaf, row));
        }
        Ok(())
    }

    /// Sets `ids` at the rows that became steps. In [`Autoreset::SameStep`], `fill_final` is given
    /// the row of each env that ended, and puts its last observation in as `obs`, if it has one.
    #[inline]
    pub fn step<'a>(
        &mut self,
        envs: &Selection<'_>,
        autoreset: Autoreset,
        ids: &mut [i64],
        fill: impl FnOnce(&mut Input<'_, 'a>, Steps<'_>) -> Result<()>,
        fill_final: impl FnMut(usize, &mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.ensure_episodes()?;
        self.try_step(envs, autoreset, ids, fill, fill_final)
            .map_err(|error| self.fail(envs, error))
    }

    /// Cuts the episodes of a step that was lost, so that going on cannot pair the wrong steps.
    #[cold]
    pub fn fail(&mut self, envs: &Selection<'_>, error: Error) -> Error {
        self.cut(envs);
        let remedy = "The step is lost and its episode is cut: reset with the current observation";
        match error {
            Error::Schema(cause) => Error::Schema(format!("{cause}. {remedy}")),
            Error::Timeout(cause) => Error::Timeout(format!("{cause}. {remedy}")),
            other => other,
        }
    }

    #[inline]
    fn try_step<'a>(
        &mut self,
        envs: &Selection<'_>,
        autoreset: Autoreset,
        ids: &mut [i64],
        fill: impl FnOnce(&mut Input<'_, 'a>, Steps<'_>) -> Result<()>,
        mut fill_final: impl FnMut(usize, &mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (mut input, stepping) = (Input::new(&self.ports, envs.rows), self.steps(envs));
        fill(&mut input, stepping)?;
        input.require_step(|| stepping.by_row().contains(&true))?;
        let Claim { lanes, values, locks, writers, timeout, .. } = &mut self.claim;
        let restarts =
            |row| autoreset == Autoreset::SameStep && input.flags(row).intersects(Flags::ENDED);
        let (mut finals, mut steps, mut wait) = (Vec::new(), 0, Wait::new(*timeout));
        let has_successors = !input.gives_has_next();
        ensure!(
            has_successors || input.flags(0).intersects(Flags::ENDED),
            Schema,
            "\"next_obs\" is None, which only the last step of an episode may have; give the observation"
        );
        for &(env, row) in envs.pairs {
            let (writer, next_obs) = (&mut writers[env], |leaf| input.stored(leaf, row));
            let rows = match writer.state {
                State::Open if restarts(row) => {
                    let mut last = Input::new(&self.ports, Rows::One);
                    fill_final(row, &mut last)?;
                    if !last.is_empty() {
                        last.require_obs()?;
                        writer.check_stacks(values, |leaf| last.obs(leaf, 0))?;
                    }
                    finals.push(last);
                    1 + lead_rows(lanes, next_obs)
                }
                State::Open => writer.check_stacks(values, next_obs).map(|()| 1)?,
                State::Ended if autoreset == Autoreset::NextStep => lead_rows(lanes, next_obs),
                // A row with a flag set is no first observation.
                State::New
                    if autoreset == Autoreset::NextStep
                        && !input.flags(row).intersects(Flags::ENDED) =>
                {
                    lead_rows(lanes, next_obs)
                }
                _ => bail!(
                    Episode,
                    "lane {} has no open episode; reset with the current observation before a \
                     step, as is needed at first, after an episode's end and after a failed step",
                    writer.appender.lane
                ),
            };
            steps += usize::from(writer.state == State::Open);
            writer.reserve(values, locks, rows, &mut wait)?;
        }
        lanes.admit(steps, locks, &mut wait)?;

        let mut finals = finals.iter();
        for &(env, row) in envs.pairs {
            let (writer, next_obs) = (&mut writers[env], |leaf| input.stored(leaf, row));
            if writer.state != State::Open {
                writer.begin(values, next_obs);
            } else if let Some(last) = restarts(row).then(|| finals.next()).flatten() {
                let flags =
                    (input.flags(row) - Flags::NO_NEXT) | Flags::NO_NEXT.when(last.is_empty());
                ids[row] = writer.step(values, &input, row, flags, |leaf| last.obs(leaf, 0));
                if has_successors {
                    writer.begin(values, next_obs);
                }
            } else {
                ids[row] = writer.step(values, &input, row, input.flags(row), next_obs);
            }
        }
        Ok(())
    }

    /// Writes a whole transition, or a table's row, for each env.
    pub fn add<'a>(
        &mut self,
        envs: &Selection<'_>,
        ids: &mut [i64],
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.claim.ensure_ours()?;
        let mut input = Input::new(&self.ports, envs.rows);
        fill(&mut input)?;
        check_transitions(&self.claim.lanes, &input, envs.pairs.iter().map(|&(_, row)| row))?;
        add(&mut self.claim, &input, envs.pairs, ids)
    }

    /// Writes any number of transitions, in time order, into the first lane.
    pub fn extend<'a>(
        &mut self,
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        self.extend_env(0, fill)
    }

    /// The same for the lane of `env`.
    pub fn extend_env<'a>(
        &mut self,
        env: usize,
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        self.claim.ensure_ours()?;
        let mut input = Input::new(&self.ports, Rows::Unknown);
        fill(&mut input)?;
        let rows = input.rows();
        if rows == 0 {
            return Ok(Vec::new());
        }
        check_transitions(&self.claim.lanes, &input, 0..rows)?;
        for (at, leaf) in self.ports.schema.observations().iter().enumerate() {
            // Such stacks could be checked only while writing, and too late to write nothing.
            ensure!(
                rows == 1 || input.obs(at, 0).len() >= input.stored(at, 0).len(),
                Schema,
                "{:?} has single frames and {:?} whole stacks; give both in the same form",
                leaf.key,
                leaf.next_key()
            );
        }
        let (mut ids, mut checkpoints) = (memory::zeros(rows)?, Checkpoints::new());
        let row_bytes = row_work(&self.claim.lanes);
        for row in 0..rows {
            checkpoints.after(row_bytes)?;
            add(&mut self.claim, &input, &[(env, row)], &mut ids).map_err(|error| match error {
                Error::Timeout(cause) => {
                    Error::Timeout(format!("{cause}. The first {row} of {rows} rows were written"))
                }
                other => other,
            })?;
        }
        Ok(ids)
    }
}

/// The cost of writing a row, as the bytes that could be copied meanwhile.
fn row_work(lanes: &Lanes) -> usize {
    lanes.schema.leaves().iter().map(|leaf| 512 + leaf.width * leaf.field.stack).sum()
}

/// Checks all that can be told of whole transitions without their lanes.
fn check_transitions(
    lanes: &Lanes,
    input: &Input<'_, '_>,
    rows: impl Iterator<Item = usize>,
) -> Result<()> {
    input.require_step(|| true)?;
    input.require_obs()?;
    if lanes.schema.stack() > 1 {
        let (row_bytes, mut checkpoints) = (row_work(lanes), Checkpoints::new());
        for row in rows.filter(|&row| !input.flags(row).intersects(Flags::NO_NEXT)) {
            checkpoints.after(row_bytes)?;
            check_older_frames(
                lanes,
                |leaf| input.stored(leaf, row),
                |leaf, older| {
                    let obs = input.obs(leaf, row);
                    obs.len() <= older.len() || obs.ends_with(older)
                },
            )?;
        }
    }
    Ok(())
}

#[inline]
fn add(
    claim: &mut Claim,
    input: &Input<'_, '_>,
    pairs: &[(usize, usize)],
    ids: &mut [i64],
) -> Result<()> {
    let Claim { lanes, values, locks, writers, timeout, .. } = claim;
    let mut wait = Wait::new(*timeout);
    for &(env, row) in pairs {
        let (writer, obs) = (&mut writers[env], |leaf| input.obs(leaf, row));
        if !writer.is_at(values, obs)
            || input.origin(row).is_some_and(|it| !writer.may_continue(&it))
        {
            writer.reserve(values, locks, lead_rows(lanes, obs), &mut wait)?;
            writer.begin(values, obs);
        }
        if !input.flags(row).intersects(Flags::NO_NEXT) {
            writer.check_stacks(values, |leaf| input.stored(leaf, row))?;
        }
        writer.reserve(values, locks, 1, &mut wait)?;
    }
    lanes.admit(pairs.len(), locks, &mut wait)?;
    for &(env, row) in pairs {
        let writer = &mut writers[env];
        ids[row] =
            writer.step(values, input, row, input.flags(row), |leaf| input.stored(leaf, row));
        writer.set_origin(input.origin(row));
    }
    Ok(())
}
