//! Writing many environments, a lane each.

use std::borrow::Cow;
use std::fmt;

use super::{Input, Part, Rows, Selection, Step, Steps, WriterCore};
use crate::error::{bail, ensure};
use crate::{Error, Record, Result};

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

/// A [`VectorWriter`] whose values come from `fill` functions.
pub(crate) struct Fleet {
    pub core: WriterCore,
    pub autoreset: Autoreset,
    /// Every env, with its own row.
    all: Vec<(usize, usize)>,
}

/// The number of rows, and each chosen env with its row.
type Chosen<'a> = (usize, Cow<'a, [(usize, usize)]>);

fn choose<'a>(all: &'a [(usize, usize)], envs: Envs<'_>) -> Result<Chosen<'a>> {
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

impl Fleet {
    pub fn new(core: WriterCore, autoreset: Autoreset) -> Self {
        let all = (0..core.lanes().len()).map(|env| (env, env)).collect();
        Self { core, autoreset, all }
    }

    pub fn reset<'a>(
        &mut self,
        envs: Envs<'_>,
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (rows, pairs) = choose(&self.all, envs)?;
        self.core.reset(&Selection { rows: Rows::Many(rows), pairs: &pairs }, fill)
    }

    /// Cuts every episode, after a step of which it is unknown whose it was.
    pub fn fail(&mut self, error: Error) -> Error {
        self.core.fail(&Selection { rows: Rows::Unknown, pairs: &self.all }, error)
    }

    /// Cuts every episode.
    pub fn cut(&mut self) {
        self.core.cut(&Selection { rows: Rows::Unknown, pairs: &self.all });
    }

    /// Whether each env's next row will be a step.
    pub fn stepping(&self) -> Vec<bool> {
        self.core.steps(&Selection { rows: Rows::Many(self.all.len()), pairs: &self.all }).by_row()
    }

    pub fn step<'a>(
        &mut self,
        envs: Envs<'_>,
        fill: impl FnOnce(&mut Input<'_, 'a>, Steps<'_>) -> Result<()>,
        fill_final: impl FnMut(usize, &mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        let (rows, pairs) = match choose(&self.all, envs) {
            Ok(chosen) => chosen,
            Err(error) => return Err(self.fail(error)),
        };
        let (envs, mut ids) = (Selection { rows: Rows::Many(rows), pairs: &pairs }, vec![-1; rows]);
        self.core.step(&envs, self.autoreset, &mut ids, fill, fill_final)?;
        Ok(ids)
    }

    pub fn add<'a>(
        &mut self,
        envs: Envs<'_>,
        fill: impl FnOnce(&mut Input<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        let (rows, pairs) = choose(&self.all, envs)?;
        let mut ids = vec![-1; rows];
        self.core.add(&Selection { rows: Rows::Many(rows), pairs: &pairs }, &mut ids, fill)?;
        Ok(ids)
    }
}

/// Writes a lane for each of many environments. Every value has a leading axis of envs.
///
/// A call writes to all of its lanes or to none.
pub struct VectorWriter {
    pub(crate) fleet: Fleet,
}

impl VectorWriter {
    /// The lane of each env.
    pub fn lanes(&self) -> Vec<usize> {
        self.fleet.core.lanes().collect()
    }

    /// Starts an episode in each of `envs`, cutting those that were open.
    pub fn reset<'a>(&mut self, envs: Envs<'_>, obs: impl Into<Record<'a>>) -> Result<()> {
        self.fleet.reset(envs, |input| input.set_part(Part::Obs, obs.into()))
    }

    /// Writes a step of each of `envs`. Returns an id for each row, -1 where it became no step.
    ///
    /// A failure cuts the episodes of all of `envs`.
    pub fn step(&mut self, envs: Envs<'_>, step: Step<'_>) -> Result<Vec<i64>> {
        let finals = step.final_obs.0.clone();
        self.fleet.step(
            envs,
            |input, _| step.fill(input),
            |row, input| {
                let rows =
                    finals.iter().map(|(key, value)| Ok((*key, value.row(row, "final_obs")?)));
                input.set_part(Part::Obs, Record(rows.collect::<Result<_>>()?))
            },
        )
    }

    /// Like [`Writer::add`](crate::Writer::add), with a row for each of `envs`.
    pub fn add<'a>(&mut self, envs: Envs<'_>, rows: impl Into<Record<'a>>) -> Result<Vec<i64>> {
        self.fleet.add(envs, |input| input.set_part(Part::Row, rows.into()))
    }

    /// Frees the lanes, as dropping does, and reports a failure to flush a buffer that is a file.
    pub fn close(self) -> Result<()> {
        self.fleet.core.close()
    }
}

impl fmt::Debug for VectorWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VectorWriter").field("lanes", &self.lanes()).finish()
    }
}
