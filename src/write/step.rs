//! Writing one step in each of any number of lanes, in every autoreset mode.

use super::base::{BaseWriter, ChosenEnvs, StepRows};
use super::check::{CallValues, RowCount};
use super::claim::ClaimedLanes;
use super::lane_writer::{EpisodeState, LaneWriter, lead_rows};
use super::plain::PlainSteps;
use crate::error::{bail, ensure};
use crate::lane::Flags;
use crate::segment::Wait;
use crate::{Error, Result};

/// How a vector environment starts its next episode. These are Gymnasium's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Autoreset {
    /// The step after an episode's end only gives the next one's first observation. So does an
    /// env's very first step, if no reset came before it.
    NextStep,
    /// The step that ends an episode gives the next one's first observation, and the last one apart.
    SameStep,
    /// The caller resets.
    Disabled,
}

impl BaseWriter {
    /// Writes a step of each of `envs`, and sets `ids` at the rows that became steps.
    ///
    /// In [`Autoreset::SameStep`], `give_final` is called with the row of each env that ended. It
    /// sets that episode's last observation as `obs`, or nothing if the observation is unknown.
    #[inline]
    pub fn step<'a>(
        &mut self,
        envs: &ChosenEnvs<'_>,
        autoreset: Autoreset,
        ids: &mut [i64],
        give: impl FnOnce(&mut CallValues<'_, 'a>, StepRows<'_>) -> Result<()>,
        give_final: impl FnMut(usize, &mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.ensure_episodes()?;
        self.try_step(envs, autoreset, ids, give, give_final)
            .map_err(|error| self.fail(envs, error))
    }

    /// Cuts the episodes of a step that was lost, so that going on cannot pair the wrong steps.
    #[cold]
    pub fn fail(&mut self, envs: &ChosenEnvs<'_>, error: Error) -> Error {
        // A queue loses nothing, so there the caller gives the same step again.
        if matches!(error, Error::Timeout(_)) && self.claim.lanes.queue().is_some() {
            return error;
        }
        self.cut(envs);
        let remedy = "The step is lost and its episode is cut: reset with the current observation";
        match error {
            Error::Schema(cause) => Error::Schema(format!("{cause}. {remedy}")),
            Error::Timeout(cause) => Error::Timeout(format!("{cause}. {remedy}")),
            Error::NoSpace(cause) => Error::NoSpace(format!("{cause}. {remedy}")),
            other => other,
        }
    }

    #[inline]
    fn try_step<'a>(
        &mut self,
        envs: &ChosenEnvs<'_>,
        autoreset: Autoreset,
        ids: &mut [i64],
        give: impl FnOnce(&mut CallValues<'_, 'a>, StepRows<'_>) -> Result<()>,
        mut give_final: impl FnMut(usize, &mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        // Check the values.
        let stepping = self.steps(envs);
        let mut call = CallValues::unprepared(&self.fields, envs.rows);
        call.prepare();
        give(&mut call, stepping)?;
        call.require_step(|| stepping.by_row().contains(&true))?;
        let mut wait = Wait::new(self.claim.timeout);
        self.claim.wait_to_step(envs.pairs, &mut wait)?;
        let ClaimedLanes { lanes, values, locks, writers, .. } = &mut self.claim;
        let restarts =
            |row| autoreset == Autoreset::SameStep && call.flags(row).intersects(Flags::ENDED);
        let (mut finals, mut steps) = (Vec::new(), 0);
        let has_successors = !call.gives_has_next();
        ensure!(
            has_successors || call.flags(0).intersects(Flags::ENDED),
            Schema,
            "\"next_obs\" is None, which only the last step of an episode may have; give the observation"
        );

        // Check each row against its lane's episode, and reserve. Reserving writes no row.
        let plain = PlainSteps::of(values, &call, envs.pairs.len());
        let mut unchecked = envs.pairs;
        loop {
            let ready = plain.as_ref().map_or(0, |plain| plain.count_ready(writers, unchecked));
            steps += ready;
            let Some((&(env, row), rest)) = unchecked[ready..].split_first() else { break };
            unchecked = rest;
            let (writer, next_obs) = (&mut writers[env], |leaf| call.stored(leaf, row));
            let rows = match writer.state {
                EpisodeState::Open if restarts(row) => {
                    let mut last = CallValues::new(&self.fields, RowCount::One);
                    give_final(row, &mut last)?;
                    if !last.is_empty() {
                        last.require_obs()?;
                        writer.check_stacks(values, |leaf| last.obs(leaf, 0))?;
                    }
                    finals.push(last);
                    1 + lead_rows(lanes, next_obs)
                }
                EpisodeState::Open => writer.check_stacks(values, next_obs).map(|()| 1)?,
                EpisodeState::Ended if autoreset == Autoreset::NextStep => {
                    lead_rows(lanes, next_obs)
                }
                // An env's very first row starts an episode, unless a flag says that it ends one.
                EpisodeState::New
                    if autoreset == Autoreset::NextStep
                        && !call.flags(row).intersects(Flags::ENDED) =>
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
            steps += usize::from(writer.state == EpisodeState::Open);
            let last =
                finals.last().filter(|_| writer.state == EpisodeState::Open && restarts(row));
            let given = |leaf| {
                call.stored(leaf, row).len() + last.map_or(0, |last| last.obs_bytes(leaf, 0))
            };
            writer.reserve(values, locks, rows, given, &mut wait)?;
        }
        lanes.admit(steps, locks, &mut wait)?;

        // Fill and commit. Nothing can fail from here on.
        let mut finals = finals.iter();
        PlainSteps::write_each(
            plain.as_ref(),
            writers,
            envs.pairs,
            ids,
            #[inline(always)]
            |writer: &mut LaneWriter, row| {
                let next_obs = |leaf| call.stored(leaf, row);
                if writer.state != EpisodeState::Open {
                    writer.begin(values, &call, next_obs);
                    return -1;
                }
                let Some(last) = restarts(row).then(|| finals.next()).flatten() else {
                    return writer.step(values, &call, row, call.flags(row), (next_obs, &call));
                };
                let flags =
                    (call.flags(row) - Flags::NO_NEXT) | Flags::NO_NEXT.when(last.is_empty());
                let id = writer.step(values, &call, row, flags, (|leaf| last.obs(leaf, 0), last));
                if has_successors {
                    writer.begin(values, &call, next_obs);
                }
                id
            },
        );
        Ok(())
    }
}
