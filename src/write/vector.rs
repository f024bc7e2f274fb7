//! The public writer of many environments, each in a lane of its own.

use std::borrow::Cow;
use std::fmt;

use super::base::{BaseWriter, ChosenEnvs, StepRows};
use super::check::{CallValues, RowCount};
use super::fields::Argument;
use super::single::Step;
use super::step::Autoreset;
use crate::error::{bail, ensure};
use crate::{Error, Record, Result};

/// The environments that a call is about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Envs<'a> {
    /// Every one.
    All,
    /// These, in this order. The values have rows for just them.
    Indices(&'a [usize]),
    /// Those marked true. The values have rows for all.
    Mask(&'a [bool]),
}

/// The number of rows, and each chosen env with its row.
type RowsAndEnvs<'a> = (usize, Cow<'a, [(usize, usize)]>);

fn choose<'a>(all: &'a [(usize, usize)], envs: Envs<'_>) -> Result<RowsAndEnvs<'a>> {
    let count = all.len();
    match envs {
        Envs::All => Ok((count, all.into())),
        Envs::Mask(mask) if mask.len() == count => {
            Ok((count, all.iter().copied().filter(|&(env, _)| mask[env]).collect()))
        }
        Envs::Mask(mask) => bail!(Schema, "the mask has {} entries for {count} envs", mask.len()),
        Envs::Indices(indices) => {
            let mut sorted = indices.to_vec();
            sorted.sort_unstable();
            ensure!(
                sorted.is_sorted_by(|a, b| a < b) && sorted.last().is_none_or(|&env| env < count),
                Schema,
                "envs must be distinct indices below {count}"
            );
            Ok((indices.len(), indices.iter().copied().zip(0..).collect()))
        }
    }
}

/// Writes a lane for each of many environments. Every value has a leading axis of envs.
///
/// A call writes to all of its lanes or to none.
pub struct VectorWriter {
    pub(crate) base: BaseWriter,
    autoreset: Autoreset,
    /// Each env paired with its own row, kept so that a call for all envs allocates no list.
    all: Vec<(usize, usize)>,
}

impl VectorWriter {
    /// The lane of each env.
    pub fn lanes(&self) -> Vec<usize> {
        self.base.lanes().collect()
    }

    /// Starts an episode in each of `envs`, cutting those that were open.
    pub fn reset<'a>(&mut self, envs: Envs<'_>, obs: impl Into<Record<'a>>) -> Result<()> {
        self.reset_with(envs, |call| call.set_argument(Argument::Obs, obs.into()))
    }

    /// Writes a step of each of `envs`. Returns an id for each row, -1 where it became no step.
    ///
    /// A failure cuts the episodes of all of `envs`.
    pub fn step(&mut self, envs: Envs<'_>, step: Step<'_>) -> Result<Vec<i64>> {
        let finals = step.final_obs.0.clone();
        self.step_with(
            envs,
            |call, _| step.give(call),
            |row, call| {
                let rows =
                    finals.iter().map(|(key, value)| Ok((*key, value.row(row, "final_obs")?)));
                call.set_argument(Argument::Obs, Record(rows.collect::<Result<_>>()?))
            },
        )
    }

    /// Like [`Writer::end`](crate::Writer::end), for each of `envs`. They then need a reset.
    pub fn end(&mut self, envs: Envs<'_>, terminated: bool) -> Result<()> {
        let (rows, pairs) = choose(&self.all, envs)?;
        self.base.end(&ChosenEnvs { rows: RowCount::Many(rows), pairs: &pairs }, terminated)
    }

    /// Like [`Writer::add`](crate::Writer::add), with a row for each of `envs`.
    pub fn add<'a>(&mut self, envs: Envs<'_>, rows: impl Into<Record<'a>>) -> Result<Vec<i64>> {
        self.add_with(envs, |call| call.set_argument(Argument::Row, rows.into()))
    }

    /// Frees the lanes, as dropping does, and reports a failure to flush a buffer that is a file.
    pub fn close(self) -> Result<()> {
        self.base.close()
    }
}

/// What the bindings call: each `give` is as for [`BaseWriter`].
impl VectorWriter {
    pub(crate) fn new(base: BaseWriter, autoreset: Autoreset) -> Self {
        let all = (0..base.lanes().len()).map(|env| (env, env)).collect();
        Self { base, autoreset, all }
    }

    #[cfg(feature = "python")]
    pub(crate) fn continue_episode(
        &mut self,
        env: usize,
        newest: crate::lane::Place,
        total: f64,
    ) -> Result<()> {
        let claim = &mut self.base.claim;
        claim.writers[env].continue_episode(&claim.values, newest, total)
    }

    pub(crate) fn reset_with<'a>(
        &mut self,
        envs: Envs<'_>,
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (rows, pairs) = choose(&self.all, envs)?;
        self.base.reset(&ChosenEnvs { rows: RowCount::Many(rows), pairs: &pairs }, give)
    }

    /// Cuts every episode, after a failed step whose `envs` could not be read.
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        self.base.fail(&ChosenEnvs { rows: RowCount::Unknown, pairs: &self.all }, error)
    }

    /// Cuts every episode.
    #[cfg(feature = "python")]
    pub(crate) fn cut(&mut self) {
        self.base.cut(&ChosenEnvs { rows: RowCount::Unknown, pairs: &self.all });
    }

    /// Whether each env's next row will be a step.
    #[cfg(feature = "python")]
    pub(crate) fn stepping(&self) -> Vec<bool> {
        self.base
            .steps(&ChosenEnvs { rows: RowCount::Many(self.all.len()), pairs: &self.all })
            .by_row()
    }

    pub(crate) fn step_with<'a>(
        &mut self,
        envs: Envs<'_>,
        give: impl FnOnce(&mut CallValues<'_, 'a>, StepRows<'_>) -> Result<()>,
        give_final: impl FnMut(usize, &mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        let (rows, pairs) = match choose(&self.all, envs) {
            Ok(chosen) => chosen,
            Err(error) => return Err(self.fail(error)),
        };
        let (envs, mut ids) =
            (ChosenEnvs { rows: RowCount::Many(rows), pairs: &pairs }, vec![-1; rows]);
        self.base.step(&envs, self.autoreset, &mut ids, give, give_final)?;
        Ok(ids)
    }

    pub(crate) fn add_with<'a>(
        &mut self,
        envs: Envs<'_>,
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        let (rows, pairs) = choose(&self.all, envs)?;
        let mut ids = vec![-1; rows];
        self.base.add(&ChosenEnvs { rows: RowCount::Many(rows), pairs: &pairs }, &mut ids, give)?;
        Ok(ids)
    }
}

impl fmt::Debug for VectorWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VectorWriter").field("lanes", &self.lanes()).finish()
    }
}
