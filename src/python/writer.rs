//! The writers. They are native classes, because a Python method around a step would double its cost.

use std::time::Duration;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::array::{self, Loans};
use super::batch::{as_dict, for_each_entry, within};
use super::exit::in_python;
use super::forks::Cached;
use super::threads::Shared;
use crate::error::{bail, ensure};
use crate::sample::flat_ids;
use crate::write::{Fleet, Input, Part};
use crate::{DType, Envs, Result};

type Object<'py> = Bound<'py, PyAny>;
type Ids<'py> = Bound<'py, PyArray1<i64>>;

/// Puts an argument into `input`: one array, or dicts and tuples of them.
#[inline(always)]
fn put<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    object: &'a Object<'py>,
) -> Result<()> {
    if let Some(port) = input.ports.lone(part)
        && let Some((dtype, shape, bytes)) = array::parts(object)
    {
        return input.set_array(port, dtype, shape, bytes);
    }
    put_any(input, loans, part, object)
}

/// [`put`] for an object that may not outlive the call, or needs a conversion.
fn put_any<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    object: &Object<'py>,
) -> Result<()> {
    match input.ports.lone(part) {
        Some(port) => input.set(port, loans.value(object, part.key())?),
        None => {
            let mut key = String::with_capacity(64);
            key.push_str(part.key());
            put_nested(input, loans, part, &mut key, object)
        }
    }
}

fn put_nested<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    key: &mut String,
    object: &Object<'py>,
) -> Result<()> {
    let is_top = key.is_empty();
    let mut child = |key: &mut String, object: &Object<'py>| {
        ensure!(!key.is_empty(), Schema, "a key is empty; use the schema's keys");
        if input.ports.is_group(key) {
            put_nested(input, loans, part, key, object)
        } else if part == Part::Row && key == "priority" {
            input.set_priority(&loans.value(object, key)?)
        } else {
            input
                .ports
                .find(part, key)?
                .map_or(Ok(()), |port| input.set(port, loans.value(object, key)?))
        }
    };
    if let Some(dict) = as_dict(object)? {
        for_each_entry(&dict, key, child)
    } else if !is_top && (object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>()) {
        let mut members = object.try_iter()?.enumerate();
        members
            .try_for_each(|(at, member)| within(key, &at.to_string(), |key| child(key, &member?)))
    } else if is_top {
        bail!(
            Schema,
            "rows and extras come as a dict or a Batch, not as {}",
            object.get_type().name()?
        )
    } else {
        input.ports.find(part, key).map(drop)
    }
}

fn put_priority<'py>(
    input: &mut Input<'_, '_>,
    loans: &Loans<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    priority.map_or(Ok(()), |priority| input.set_priority(&loans.value(priority, "priority")?))
}

/// The arguments of a step.
struct Step<'s, 'py> {
    parts: [&'s Object<'py>; 5],
    extras: Option<&'s Object<'py>>,
    priority: Option<&'s Object<'py>>,
}

impl<'a, 'py> Step<'a, 'py> {
    #[inline]
    fn fill(&self, input: &mut Input<'_, 'a>, loans: &'a Loans<'py>) -> Result<()> {
        let parts = [Part::Action, Part::NextObs, Part::Reward, Part::Terminated, Part::Truncated];
        for (part, object) in parts.into_iter().zip(self.parts) {
            put(input, loans, part, object)?;
        }
        self.extras.map_or(Ok(()), |extras| put_any(input, loans, Part::Extras, extras))?;
        put_priority(input, loans, self.priority)
    }
}

fn put_rows<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    rows: &Object<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    put_any(input, loans, Part::Row, rows)?;
    put_priority(input, loans, priority)
}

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
            timeout: writer.crew.timeout(),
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
    /// `writer.step(action, *env.step(action))` works. `info` is not stored.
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
        let (loans, _) = (Loans::new(), info);
        let step =
            Step { parts: [action, next_obs, reward, terminated, truncated], extras, priority };
        self.writer
            .lock_within(action.py(), self.timeout)?
            .step_with(|input| step.fill(input, &loans))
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
            .crew
            .extend(|input| put_rows(input, &loans, &rows, priority))?;
        Ok(PyArray1::from_slice(py, &ids))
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

/// Turns a list of rows into columns, and leaves columns as they are.
fn columns_of<'py>(rows: &Object<'py>) -> PyResult<Object<'py>> {
    match as_dict(rows)? {
        Some(columns) => Ok(columns.into_any()),
        None => in_python(rows.py(), || {
            rows.py().import("stepring._rows")?.call_method1("columns", (rows,))
        }),
    }
}

/// Writes a lane for each of many environments. Every value has a leading axis of envs.
///
/// Get one from `Buffer.vector_writer`. A call writes to all of its lanes or to none. `envs` is
/// indices, with rows for just those, or a bool mask, with rows for all.
#[pyclass(frozen, weakref, module = "stepring")]
pub(super) struct VectorWriter {
    fleet: Shared<Fleet>,
    timeout: Duration,
    /// The lane of each env.
    #[pyo3(get)]
    lanes: Vec<usize>,
}

impl From<crate::VectorWriter> for VectorWriter {
    fn from(writer: crate::VectorWriter) -> Self {
        Self {
            lanes: writer.lanes(),
            timeout: writer.fleet.crew.timeout(),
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
    /// In `same_step` mode, last observations come from `info["final_obs"]`.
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
        static FINAL_OBS: Cached<Py<PyAny>> = Cached::new();
        let (py, loans) = (action.py(), Loans::new());
        let step =
            Step { parts: [action, next_obs, reward, terminated, truncated], extras, priority };
        let mut fleet = self.fleet.lock_within(py, self.timeout)?;
        let chosen = Chosen::new(envs).map_err(|error| fleet.fail(error))?;
        let ids = fleet.step(
            chosen.envs(),
            |input| step.fill(input, &loans),
            |row, input| {
                let final_obs = FINAL_OBS.member(py, "stepring._rows", "final_obs")?;
                let obs = final_obs.call1((info, row))?;
                put_any(input, &loans, Part::Obs, &obs)
            },
        )?;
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

    /// Cut the open episodes and free the lanes. A buffer that was given a path is flushed.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.fleet.close(py)?.map_or(Ok(()), |fleet| py.detach(|| fleet.crew.close()))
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
