//! What single and vector writers share, and `reset`. `step` and `add` have files of their own.

use std::sync::Arc;
use std::time::Duration;

use super::check::{CallValues, RowCount};
use super::claim::{ClaimedLanes, WantedLanes};
use super::fields::InputFields;
use super::lane_writer::{EpisodeState, LaneWriter, lead_rows};
use crate::Result;
use crate::error::ensure;
use crate::segment::Wait;
use crate::values::Values;

/// The envs that one call writes to.
pub(crate) struct ChosenEnvs<'s> {
    pub rows: RowCount,
    /// Each env, with the row of the call's values that belongs to it.
    pub pairs: &'s [(usize, usize)],
}

impl ChosenEnvs<'_> {
    pub const SINGLE: ChosenEnvs<'static> = ChosenEnvs { rows: RowCount::One, pairs: &[(0, 0)] };
}

/// Which rows of a call will be steps. The others only start episodes, or belong to no chosen env.
#[derive(Clone, Copy)]
pub(crate) struct StepRows<'s> {
    envs: &'s ChosenEnvs<'s>,
    writers: &'s [LaneWriter],
}

impl StepRows<'_> {
    pub fn by_row(self) -> Vec<bool> {
        let rows = if let RowCount::Many(rows) = self.envs.rows { rows } else { 1 };
        let mut is_step = vec![false; rows];
        for &(env, row) in self.envs.pairs {
            is_step[row] = self.writers[env].state == EpisodeState::Open;
        }
        is_step
    }
}

/// The lanes that a writer has claimed, and the code that single and vector writers share.
///
/// Each call takes a function `give`, which puts the caller's values into a [`CallValues`]. So Rust
/// and Python pass their own kinds of value through the same checks, without a copy.
pub(crate) struct BaseWriter {
    pub(super) claim: ClaimedLanes,
    pub(super) fields: InputFields,
}

impl BaseWriter {
    pub fn new(values: &Arc<Values>, wanted: WantedLanes, timeout: Duration) -> Result<Self> {
        Ok(Self {
            claim: ClaimedLanes::new(values, wanted, timeout)?,
            fields: InputFields::new(&values.lanes.schema),
        })
    }

    /// The lane of each env.
    pub fn lanes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.claim.writers.iter().map(|writer| writer.appender.lane)
    }

    /// The longest that a call waits for a reader or a rate limit.
    #[cfg(feature = "python")]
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
    pub fn steps<'s>(&'s self, envs: &'s ChosenEnvs<'s>) -> StepRows<'s> {
        StepRows { envs, writers: &self.claim.writers }
    }

    /// Must come before it writes a step that is [disabled](CallValues::disable).
    pub fn expect_disabled(&self) -> Result<()> {
        self.claim.lanes.expect_disabled()
    }

    pub fn close(mut self) -> Result<()> {
        self.claim.release()
    }

    /// Ends the open episodes of `envs` without a flag. In a forked child it does nothing.
    pub fn cut(&mut self, envs: &ChosenEnvs<'_>) {
        if self.claim.locks.is_ours() {
            envs.pairs.iter().for_each(|&(env, _)| self.claim.writers[env].cut(&self.claim.lanes));
        }
    }

    #[inline]
    pub(super) fn ensure_episodes(&self) -> Result<()> {
        let episodic = self.fields.schema.has_episodes();
        ensure!(episodic, Schema, "a table has no episodes; write its rows with add or extend");
        self.claim.ensure_ours()
    }

    /// Starts an episode in each of `envs`.
    pub fn reset<'a>(
        &mut self,
        envs: &ChosenEnvs<'_>,
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.ensure_episodes()?;
        self.cut(envs);

        // Check.
        let mut call = CallValues::new(&self.fields, envs.rows);
        give(&mut call)?;
        call.require_obs()?;

        // Reserve.
        let ClaimedLanes { lanes, values, locks, writers, timeout, .. } = &mut self.claim;
        let mut wait = Wait::new(*timeout);
        for &(env, row) in envs.pairs {
            let rows = lead_rows(lanes, |leaf| call.obs(leaf, row));
            writers[env].reserve(
                values,
                locks,
                rows,
                |leaf| call.obs_bytes(leaf, row),
                &mut wait,
            )?;
        }

        // Fill. These rows are committed with the episode's first step.
        for &(env, row) in envs.pairs {
            writers[env].begin(values, &call, |leaf| call.obs(leaf, row));
        }
        Ok(())
    }
}
