//! The writers. They are native classes, because a Python method around a step would double its cost.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::arguments::{Step, columns_of, final_obs, put, put_any, put_rows, put_vector_extras};
use super::array::Loans;
use super::convert::count;
use super::threads::Shared;
use crate::error::ensure;
use crate::sample::flat_ids;
use crate::schema::limits;
use crate::write::{Fleet, Part, Selection};
use crate::{Autoreset, DType, Envs, Result};

type Object<'py> = Bound<'py, PyAny>;
type Ids<'py> = Bound<'py, PyArray1<i64>>;

/// Writes one lane, until it is closed, collected, or its process dies.
///
/// Get one from `Buffer.writer`. A call that raises SchemaError has written nothing.
#[pyclass(frozen, weakref, module = "stepring")]
pub(super) struct Writer {
    writer: Shared<crate::Writer>,
    timeout: Duration,
    /// The lane that it writes.
    #[pyo3(get)]
    lane: usize,
}

impl From<crate::Writer> for Writer {
    fn from(writer: crate::Writer) -> Self {
        Self {
            lane: writer.lane(),
            timeout: writer.core.timeout(),
            writer: Shared::new("writer", writer),
        }
    }
}

#[pymethods]
impl Writer {
    /// Start an episode. One that was left open is cut: its steps stay, and bootstrap as usual.
    fn reset(&self, obs: &Object<'_>) -> Result<()> {
        let loans = Loans::new();
        self.writer
            .lock_within(obs.py(), self.timeout)?
            .reset_with(|input| put(input, &loans, Part::Obs, obs))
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
        let (py, loans) = (action.py(), Loans::new());
        let step = Step { parts: [action, next_obs, reward, terminated, truncated], priority };
        let core = &mut self.writer.lock_within(py, self.timeout)?.core;
        let last = match info {
            Some(info) if !step.surely_goes_on() => final_obs(info, None)
                .map_err(|error| core.fail(&Selection::SINGLE, error.into()))?,
            _ => None,
        };
        let autoreset = if last.is_some() { Autoreset::SameStep } else { Autoreset::Disabled };
        let mut id = [-1];
        core.step(
            &Selection::SINGLE,
            autoreset,
            &mut id,
            |input, _| {
                step.fill(input, &loans)?;
                extras.map_or(Ok(()), |extras| put_any(input, &loans, Part::Extras, extras))
            },
            |_, input| last.as_ref().map_or(Ok(()), |last| put_any(input, &loans, Part::Obs, last)),
        )?;
        Ok(id[0])
    }

    /// Write a table's row, or a whole transition with `obs` and `next_obs`, and return its id.
    ///
    /// Where `obs` is not the last `next_obs`, or the episode had ended, a new one starts.
    #[pyo3(signature = (row, *, priority=None))]
    fn add<'py>(&self, row: &Object<'py>, priority: Option<&Object<'py>>) -> Result<i64> {
        let loans = Loans::new();
        self.writer
            .lock_within(row.py(), self.timeout)?
            .add_with(|input| put_rows(input, &loans, row, priority))
    }

    /// Like `add` for many rows in time order: a Batch, a dict of columns or a list of dicts.
    #[pyo3(signature = (rows, *, priority=None))]
    fn extend<'py>(&self, rows: &Object<'py>, priority: Option<&Object<'py>>) -> Result<Ids<'py>> {
        let (py, loans) = (rows.py(), Loans::new());
        let rows = columns_of(rows)?;
        let ids = self
            .writer
            .lock_within(py, self.timeout)?
            .core
            .extend(|input| put_rows(input, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Cut the open episode, after a step that could not be given to `step`.
    fn _cut(&self, py: Python<'_>) -> Result<()> {
        self.writer.lock(py).map(|mut writer| writer.core.cut(&Selection::SINGLE))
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
#[pyclass(frozen, weakref, module = "stepring")]
pub(super) struct VectorWriter {
    fleet: Shared<Fleet>,
    has_warned: AtomicBool,
    timeout: Duration,
    /// The lane of each env.
    #[pyo3(get)]
    lanes: Vec<usize>,
}

impl From<crate::VectorWriter> for VectorWriter {
    fn from(writer: crate::VectorWriter) -> Self {
        Self {
            lanes: writer.lanes(),
            timeout: writer.fleet.core.timeout(),
            has_warned: AtomicBool::new(false),
            fleet: Shared::new("writer", writer.fleet),
        }
    }
}

/// The argument `envs`.
enum Chosen {
    All,
    Indices(Vec<usize>),
    Mask(Vec<bool>),
}

impl Chosen {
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
impl VectorWriter {
    /// Start an episode in each env, cutting those that were open.
    #[pyo3(signature = (obs, *, envs=None))]
    fn reset(&self, obs: &Object<'_>, envs: Option<&Object<'_>>) -> Result<()> {
        let (chosen, loans) = (Chosen::new(envs)?, Loans::new());
        self.fleet
            .lock_within(obs.py(), self.timeout)?
            .reset(chosen.envs(), |input| put(input, &loans, Part::Obs, obs))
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
    ) -> Result<Ids<'py>> {
        let (py, loans) = (action.py(), Loans::new());
        let step = Step { parts: [action, next_obs, reward, terminated, truncated], priority };
        let mut fleet = self.fleet.lock_within(py, self.timeout)?;
        let chosen = Chosen::new(envs).map_err(|error| fleet.fail(error))?;
        let mut lacks_info = false;
        let ids = fleet.step(
            chosen.envs(),
            |input, steps| {
                step.fill(input, &loans)?;
                extras.map_or(Ok(()), |it| put_vector_extras(input, &loans, it, || steps.by_row()))
            },
            |row, input| match info.map(|info| final_obs(info, Some(row))).transpose()?.flatten() {
                Some(last) => put_any(input, &loans, Part::Obs, &last),
                None => {
                    lacks_info |= info.is_none();
                    Ok(())
                }
            },
        )?;
        drop(fleet);
        if lacks_info && !self.has_warned.swap(true, Relaxed) {
            crate::host::warn(
                "an episode ended in same_step mode and step was given no info, so its last step \
                 has no next_obs; pass the env's info on, or {} if it has no final observation",
            )?;
        }
        Ok(PyArray1::from_slice(py, &ids))
    }

    /// Like `Writer.add`, with a row for each env.
    #[pyo3(signature = (rows, *, priority=None, envs=None))]
    fn add<'py>(
        &self,
        rows: &Object<'py>,
        priority: Option<&Object<'py>>,
        envs: Option<&Object<'py>>,
    ) -> Result<Ids<'py>> {
        let (py, chosen, loans) = (rows.py(), Chosen::new(envs)?, Loans::new());
        let rows = columns_of(rows)?;
        let ids = self
            .fleet
            .lock_within(py, self.timeout)?
            .add(chosen.envs(), |input| put_rows(input, &loans, &rows, priority))?;
        Ok(PyArray1::from_slice(py, &ids))
    }

    /// Like `Writer.extend`, for the lane of one env.
    #[pyo3(signature = (rows, *, env, priority=None))]
    fn extend<'py>(
        &self,
        rows: &Object<'py>,
        env: &Object<'py>,
        priority: Option<&Object<'py>>,
    ) -> Result<Ids<'py>> {
        let (py, loans, env, envs) =
            (rows.py(), Loans::new(), count(env, "env")?, self.lanes.len());
        ensure!(env < envs, Schema, "env is {env}, and this writer has {envs}; count from 0");
        let rows = columns_of(rows)?;
        let core = &mut self.fleet.lock_within(py, self.timeout)?.core;
        let ids = core.extend_env(env, |input| put_rows(input, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Whether each env's next row will be a step, and not just a first observation.
    fn _stepping<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyArray1<bool>>> {
        Ok(PyArray1::from_slice(py, &self.fleet.lock(py)?.stepping()))
    }

    /// Cut the open episodes, after a step that could not be given to `step`.
    fn _cut(&self, py: Python<'_>) -> Result<()> {
        self.fleet.lock(py).map(|mut fleet| fleet.cut())
    }

    /// Cut the open episodes and free the lanes. A buffer that was given a path is flushed.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.fleet.close(py)?.map_or(Ok(()), |fleet| py.detach(|| fleet.core.close()))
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
