//! The public writer of one environment, and the [`Step`] that both writers take.

use super::base::{BaseWriter, ChosenEnvs};
use super::check::CallValues;
use super::fields::Argument;
use super::step::Autoreset;
use crate::{Record, Result, Value};

/// What one `env.step` gave, with the action that caused it.
///
/// For a [`VectorWriter`](crate::VectorWriter), every value has a leading axis of envs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Step<'a> {
    action: Record<'a>,
    next_obs: Record<'a>,
    reward: Record<'a>,
    terminated: Value<'a>,
    truncated: Value<'a>,
    extras: Record<'a>,
    priority: Option<Value<'a>>,
    pub(super) final_obs: Record<'a>,
}

impl<'a> Step<'a> {
    /// A step without extras, with the default priority. A nested part is a [`Record`].
    pub fn new(
        action: impl Into<Record<'a>>,
        next_obs: impl Into<Record<'a>>,
        reward: impl Into<Record<'a>>,
        terminated: impl Into<Value<'a>>,
        truncated: impl Into<Value<'a>>,
    ) -> Self {
        Self {
            action: action.into(),
            next_obs: next_obs.into(),
            reward: reward.into(),
            terminated: terminated.into(),
            truncated: truncated.into(),
            extras: Record::new(),
            priority: None,
            final_obs: Record::new(),
        }
    }

    /// Adds the value of an extra.
    pub fn extra(self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        Self { extras: self.extras.with(key, value), ..self }
    }

    /// Sets the priority, which is stored as by [`Buffer::update_priorities`](crate::Buffer::update_priorities).
    pub fn priority(self, priority: impl Into<Value<'a>>) -> Self {
        Self { priority: Some(priority.into()), ..self }
    }

    /// For [`Autoreset::SameStep`]: a row for every env, read where a flag is set. Without it,
    /// the last step of an episode has no successor.
    pub fn final_obs(self, final_obs: impl Into<Record<'a>>) -> Self {
        Self { final_obs: final_obs.into(), ..self }
    }

    #[inline]
    pub(super) fn give(self, call: &mut CallValues<'_, 'a>) -> Result<()> {
        call.set_argument(Argument::Action, self.action)?;
        call.set_argument(Argument::NextObs, self.next_obs)?;
        if call.fields.schema.has_reward() {
            call.set_argument(Argument::Reward, self.reward)?;
        }
        call.set_argument(Argument::Terminated, self.terminated.into())?;
        call.set_argument(Argument::Truncated, self.truncated.into())?;
        call.set_argument(Argument::Extras, self.extras)?;
        self.priority.map_or(Ok(()), |priority| call.set_priority(&priority))
    }
}

/// Writes one lane, which it owns until it is dropped or its process dies.
///
/// A call that fails with [`Error::Schema`](crate::Error::Schema) has written nothing.
pub struct Writer {
    pub(crate) base: BaseWriter,
}

impl Writer {
    /// The lane that it writes.
    pub fn lane(&self) -> usize {
        self.base.lanes().sum()
    }

    /// Starts an episode. One that was left open is cut: its steps stay, and bootstrap as usual.
    pub fn reset<'a>(&mut self, obs: impl Into<Record<'a>>) -> Result<()> {
        self.base.reset(&ChosenEnvs::SINGLE, |call| call.set_argument(Argument::Obs, obs.into()))
    }

    /// Writes a step of the open episode, and returns its id. A failure cuts the episode.
    pub fn step(&mut self, step: Step<'_>) -> Result<i64> {
        let (mut id, envs, mode) = ([-1], &ChosenEnvs::SINGLE, Autoreset::Disabled);
        self.base.step(envs, mode, &mut id, |call, _| step.give(call), |_, _| Ok(()))?;
        Ok(id[0])
    }

    /// Ends the open episode after its last step: as terminated, or else as truncated.
    ///
    /// Every later draw, snapshot and load of a recording shows that on the step. It fails with
    /// [`Error::Episode`](crate::Error::Episode) unless an episode is open and has a step.
    pub fn end(&mut self, terminated: bool) -> Result<()> {
        self.base.end(&ChosenEnvs::SINGLE, terminated)
    }

    /// Writes a table's row, or a whole transition with `obs` and `next_obs`, and returns its id.
    ///
    /// Where `obs` is not the last `next_obs`, or the episode had ended, a new one starts.
    /// So it does where `lane`, `episode` and `step` say so. `priority` and `has_next` are kept.
    pub fn add<'a>(&mut self, row: impl Into<Record<'a>>) -> Result<i64> {
        self.add_with(|call| call.set_argument(Argument::Row, row.into()))
    }

    pub(crate) fn add_with<'a>(
        &mut self,
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<i64> {
        let mut id = [-1];
        self.base.add(&ChosenEnvs::SINGLE, &mut id, give)?;
        Ok(id[0])
    }

    /// Like [`add`](Self::add) for many rows, in time order, such as a [`Batch`](crate::Batch).
    pub fn extend<'a>(&mut self, rows: impl Into<Record<'a>>) -> Result<Vec<i64>> {
        self.base.extend_envs(0..1, |call| call.set_argument(Argument::Row, rows.into()))
    }

    /// Frees the lane, as dropping does, and reports a failure to flush a buffer that is a file.
    pub fn close(self) -> Result<()> {
        self.base.close()
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writer").field("lane", &self.lane()).finish()
    }
}
