//! The writers. They are native classes, because a Python method around a step would double its cost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Object;
use super::arguments::{
    StepArguments, columns_of, final_obs, put, put_any, put_rows, put_vector_extras,
};
use super::array::Loans;
use super::convert::count;
use super::episodes::put_episode;
use super::threads::Shared;
use crate::error::ensure;
use crate::sample::flat_ids;
use crate::schema::limits;
use crate::write::{Argument, ChosenEnvs};
use crate::{Autoreset, DType, Envs, Result};

type IdArray<'py> = Bound<'py, PyArray1<i64>>;

/// The `terminated` of `end`, in any form that `step` takes a flag in.
fn end_flag(terminated: &Object<'_>) -> PyResult<bool> {
    let loans = Loans::new();
    match *loans.value(terminated, "terminated")?.into_dtype(DType::Bool, "terminated")? {
        [flag] => Ok(flag != 0),
        _ => Err(crate::Error::Schema("`end` takes one bool as terminated".into()).into()),
    }
}

/// Writes one lane, until it is closed, collected, or its process dies.
///
/// Get one from `Buffer.writer`. A call that raises SchemaError has written nothing.
#[pyclass(frozen, weakref, module = "stepring", name = "Writer")]
pub(super) struct PyWriter {
    writer: Shared<crate::Writer>,
    timeout: Duration,
    /// The lane that it writes.
    #[pyo3(get)]
    lane: usize,
}

impl From<crate::Writer> for PyWriter {
    fn from(writer: crate::Writer) -> Self {
        Self {
            lane: writer.lane(),
            timeout: writer.base.timeout(),
            writer: Shared::new("writer", writer),
        }
    }
}

#[pymethods]
impl PyWriter {
    /// Start an episode. One that was left open is cut: its steps stay, and bootstrap as usual.
    fn reset(&self, obs: &Object<'_>) -> Result<()> {
        let arguments = [Some(obs)];
        let loans = Loans::of(&arguments);
        self.writer
            .lock_within(obs.py(), self.timeout)?
            .base
            .reset(&ChosenEnvs::SINGLE, |call| put(call, &loans, Argument::Obs, obs))
    }

    /// Write a step of the open episode, and return its id. A failure cuts the episode.
    ///
    /// `writer.step(action, *env.step(action))` works. `info` is not stored, but if the episode ends
    /// and it has a final observation, `next_obs` starts the next episode. A last step whose
    /// observation is unknown takes None for `next_obs`.
    #[pyo3(signature = (action, next_obs, reward, terminated, truncated, info=None, *, extras=None, priority=None))]
    #[allow(clippy::too_many_arguments)]
    fn step<'py>(
        &self,
        action: &Object<'py>,
        next_obs: &Object<'py>,
        reward: &Object<'py>,
        terminated: &Object<'py>,
        truncated: &Object<'py>,
        info: Option<&Object<'py>>,
        extras: Option<&Object<'py>>,
        priority: Option<&Object<'py>>,
    ) -> Result<i64> {
        let step =
            StepArguments { values: [action, next_obs, reward, terminated, truncated], priority };
        let arguments = step.with(extras);
        let (py, loans) = (action.py(), Loans::of(&arguments));
        let base = &mut self.writer.lock_within(py, self.timeout)?.base;
        let last = match info {
            Some(info) if !step.surely_goes_on() => final_obs(info, None)
                .map_err(|error| base.fail(&ChosenEnvs::SINGLE, error.into()))?,
            _ => None,
        };
        let autoreset = if last.is_some() { Autoreset::SameStep } else { Autoreset::Disabled };
        let mut id = [-1];
        base.step(
            &ChosenEnvs::SINGLE,
            autoreset,
            &mut id,
            |call, _| {
                step.give(call, &loans)?;
                extras.map_or(Ok(()), |extras| put_any(call, &loans, Argument::Extras, extras))
            },
            |_, call| {
                last.as_ref().map_or(Ok(()), |last| put_any(call, &loans, Argument::Obs, last))
            },
        )?;
        Ok(id[0])
    }

    /// End the open episode after its last step: as `terminated`, or else as truncated.
    ///
    /// Every later draw, snapshot and load of a recording shows that on the step. It raises
    /// EpisodeError unless an episode is open and has a step.
    #[pyo3(signature = (*, terminated=false))]
    fn end(&self, py: Python<'_>, #[pyo3(from_py_with = end_flag)] terminated: bool) -> Result<()> {
        self.writer.lock_within(py, self.timeout)?.end(terminated)
    }

    /// Write a table's row, or a whole transition with `obs` and `next_obs`, and return its id.
    ///
    /// Where `obs` is not the last `next_obs`, or the episode had ended, a new one starts.
    #[pyo3(signature = (row, *, priority=None))]
    fn add<'py>(&self, row: &Object<'py>, priority: Option<&Object<'py>>) -> Result<i64> {
        let arguments = [Some(row), priority];
        let loans = Loans::of(&arguments);
        self.writer
            .lock_within(row.py(), self.timeout)?
            .add_with(|call| put_rows(call, &loans, row, priority))
    }

    /// Like `add` for many rows in time order: a Batch, a dict of columns or a list of dicts.
    #[pyo3(signature = (rows, *, priority=None))]
    fn extend<'py>(
        &self,
        rows: &Object<'py>,
        priority: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let (py, rows) = (rows.py(), columns_of(rows)?);
        let arguments = [Some(&rows), priority];
        let loans = Loans::of(&arguments);
        let ids = self
            .writer
            .lock_within(py, self.timeout)?
            .base
            .extend_env(0, |call| put_rows(call, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Write one episode from a dict of arrays with time first, and return the ids of its T steps.
    ///
    /// `obs` has T + 1 rows, or T if the last successor is unknown. `terminated` and `truncated` are
    /// arrays, or one bool for the last step; with neither set, it is truncated. What
    /// `Buffer.episode` gives is taken too. An episode that was left open is cut.
    #[pyo3(signature = (steps, *, priority=None))]
    fn add_episode<'py>(
        &self,
        steps: &Object<'py>,
        priority: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let arguments = [Some(steps), priority];
        let (py, loans) = (steps.py(), Loans::of(&arguments));
        let ids = self
            .writer
            .lock_within(py, self.timeout)?
            .add_episode_with(|episode| put_episode(episode, &loans, steps, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Cut the open episode, after a step that could not be given to `step`.
    fn _cut(&self, py: Python<'_>) -> Result<()> {
        self.writer.lock(py).map(|mut writer| writer.base.cut(&ChosenEnvs::SINGLE))
    }

    /// Cut the open episode and free the lane. A buffer that was given a path is flushed.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.writer.close(py)?.map_or(Ok(()), |writer| py.detach(|| writer.close()))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<stepring.Writer of lane {}>", self.lane)
    }
}

/// Writes a lane for each of many environments. Every value has a leading axis of envs.
///
/// Get one from `Buffer.vector_writer`. A call writes to all of its lanes or to none. `envs` is
/// indices, with rows for just those, or a bool mask, with rows for all.
#[pyclass(frozen, weakref, module = "stepring", name = "VectorWriter")]
pub(super) struct PyVectorWriter {
    writer: Shared<crate::VectorWriter>,
    has_warned: AtomicBool,
    timeout: Duration,
    /// The lane of each env.
    #[pyo3(get)]
    lanes: Vec<usize>,
}

impl From<crate::VectorWriter> for PyVectorWriter {
    fn from(writer: crate::VectorWriter) -> Self {
        Self {
            lanes: writer.lanes(),
            timeout: writer.base.timeout(),
            has_warned: AtomicBool::new(false),
            writer: Shared::new("writer", writer),
        }
    }
}

/// The argument `envs`.
enum EnvsArgument {
    All,
    Indices(Vec<usize>),
    Mask(Vec<bool>),
}

impl EnvsArgument {
    fn new(envs: Option<&Object<'_>>) -> Result<Self> {
        let (Some(envs), loans) = (envs, Loans::new()) else { return Ok(Self::All) };
        let envs = loans.value(envs, "envs")?;
        let is_whole = envs.dtype.is_number() && !envs.dtype.is_float();
        ensure!(
            envs.shape.len() == 1 && (is_whole || envs.bytes.is_empty()),
            Schema,
            "envs must be a list of indices, or a bool mask"
        );
        ensure!(
            envs.shape[0] <= limits::LANES,
            Schema,
            "envs has more entries than there are envs"
        );
        if envs.dtype == DType::Bool {
            return Ok(Self::Mask(envs.bytes.iter().map(|&flag| flag != 0).collect()));
        }
        Ok(Self::Indices(flat_ids(&envs)?.iter().map(|&env| env as usize).collect()))
    }

    fn envs(&self) -> Envs<'_> {
        match self {
            Self::All => Envs::All,
            Self::Indices(indices) => Envs::Indices(indices),
            Self::Mask(mask) => Envs::Mask(mask),
        }
    }
}

#[pymethods]
impl PyVectorWriter {
    /// Start an episode in each env, cutting those that were open.
    #[pyo3(signature = (obs, *, envs=None))]
    fn reset(&self, obs: &Object<'_>, envs: Option<&Object<'_>>) -> Result<()> {
        let (chosen, arguments) = (EnvsArgument::new(envs)?, [Some(obs)]);
        let loans = Loans::of(&arguments);
        self.writer
            .lock_within(obs.py(), self.timeout)?
            .reset_with(chosen.envs(), |call| put(call, &loans, Argument::Obs, obs))
    }

    /// Write a step of each env. Returns an id for each row, -1 where it became no step.
    ///
    /// In `same_step` mode, last observations come from `info`. A step without one has no successor.
    #[pyo3(signature = (action, next_obs, reward, terminated, truncated, info=None, *, extras=None, priority=None, envs=None))]
    #[allow(clippy::too_many_arguments)]
    fn step<'py>(
        &self,
        action: &Object<'py>,
        next_obs: &Object<'py>,
        reward: &Object<'py>,
        terminated: &Object<'py>,
        truncated: &Object<'py>,
        info: Option<&Object<'py>>,
        extras: Option<&Object<'py>>,
        priority: Option<&Object<'py>>,
        envs: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let step =
            StepArguments { values: [action, next_obs, reward, terminated, truncated], priority };
        let arguments = step.with(extras);
        let (py, loans) = (action.py(), Loans::of(&arguments));
        let mut writer = self.writer.lock_within(py, self.timeout)?;
        let chosen = EnvsArgument::new(envs).map_err(|error| writer.fail(error))?;
        let mut lacks_info = false;
        let ids = writer.step_with(
            chosen.envs(),
            |call, steps| {
                step.give(call, &loans)?;
                extras.map_or(Ok(()), |it| put_vector_extras(call, &loans, it, || steps.by_row()))
            },
            |row, call| match info
                .map(|info| final_obs(info, Some((row, &call.fields.schema))))
                .transpose()?
                .flatten()
            {
                Some(last) => put_any(call, &loans, Argument::Obs, &last),
                None => {
                    lacks_info |= info.is_none();
                    Ok(())
                }
            },
        )?;
        drop(writer);
        if lacks_info && !self.has_warned.swap(true, Relaxed) {
            crate::host::warn(
                "an episode ended in same_step mode and step was given no info, so its last step \
                 has no next_obs; pass the env's info on, or {} if it has no final observation",
            )?;
        }
        Ok(PyArray1::from_slice(py, &ids))
    }

    /// Like `Writer.end`, for each of `envs`. They then need a reset, in any autoreset mode.
    #[pyo3(signature = (*, terminated=false, envs=None))]
    fn end(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = end_flag)] terminated: bool,
        envs: Option<&Object<'_>>,
    ) -> Result<()> {
        let chosen = EnvsArgument::new(envs)?;
        self.writer.lock_within(py, self.timeout)?.end(chosen.envs(), terminated)
    }

    /// Like `Writer.add`, with a row for each env.
    #[pyo3(signature = (rows, *, priority=None, envs=None))]
    fn add<'py>(
        &self,
        rows: &Object<'py>,
        priority: Option<&Object<'py>>,
        envs: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let (py, chosen, rows) = (rows.py(), EnvsArgument::new(envs)?, columns_of(rows)?);
        let arguments = [Some(&rows), priority];
        let loans = Loans::of(&arguments);
        let ids = self
            .writer
            .lock_within(py, self.timeout)?
            .add_with(chosen.envs(), |call| put_rows(call, &loans, &rows, priority))?;
        Ok(PyArray1::from_slice(py, &ids))
    }

    /// Like `Writer.extend`, for the lane of one env.
    #[pyo3(signature = (rows, *, env, priority=None))]
    fn extend<'py>(
        &self,
        rows: &Object<'py>,
        env: &Object<'py>,
        priority: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let (py, env, envs) = (rows.py(), count(env, "env")?, self.lanes.len());
        ensure!(env < envs, Schema, "env is {env}, and this writer has {envs}; count from 0");
        let rows = columns_of(rows)?;
        let arguments = [Some(&rows), priority];
        let loans = Loans::of(&arguments);
        let base = &mut self.writer.lock_within(py, self.timeout)?.base;
        let ids = base.extend_env(env, |call| put_rows(call, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Whether each env's next row will be a step, and not just a first observation.
    fn _stepping<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArray1<bool>>> {
        Ok(PyArray1::from_slice(py, &self.writer.lock(py)?.stepping()))
    }

    /// Cut the open episodes, after a step that could not be given to `step`.
    fn _cut(&self, py: Python<'_>) -> Result<()> {
        self.writer.lock(py).map(|mut writer| writer.cut())
    }

    /// Cut the open episodes and free the lanes. A buffer that was given a path is flushed.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.writer.close(py)?.map_or(Ok(()), |writer| py.detach(|| writer.close()))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<stepring.VectorWriter of {} lanes>", self.lanes.len())
    }
}
