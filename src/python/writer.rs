//! The writers. They are native classes, because a Python method around a step would double its cost.

use std::ops::Range;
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

/// Writes one environment's steps to one lane. Get one from `Buffer.writer`.
///
/// Values may be arrays of any strides or byte order, lists, scalars, or tensors on any device.
/// Shape (1,) passes for a scalar, text is stored as UTF-8, and floats may narrow. A row or a
/// nested part may be a dict, a Batch, a named tuple or a dataclass. Where the schema's keys are
/// "0", "1" and so on, a tuple or a list goes by position.
///
/// For a stacked field, give one frame or the whole stack. For a field of varying length, give an
/// array, a list or a tensor (or `bytes`, for uint8). Many rows of it are a list of those, a
/// `Ragged`, or a regular array. A JPEG field also takes a file's `bytes`.
///
/// A value that its field cannot hold (1.7 or 300 in a uint8), a wrong shape, a value longer than
/// `max_length`, or a missing or unknown key raises a `SchemaError` that names the field, and
/// nothing of that call is written. Leaving a `with` block calls `close`.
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
    /// Start an episode with its first observation.
    ///
    /// An episode that was left open is cut: its steps stay, and bootstrap as usual. Of a stack,
    /// all frames that differ from the padding are kept.
    fn reset(&self, obs: &Object<'_>) -> Result<()> {
        let arguments = [Some(obs)];
        let loans = Loans::of(&arguments);
        self.writer
            .lock_within(obs.py(), self.timeout)?
            .base
            .reset(&ChosenEnvs::SINGLE, |call| put(call, &loans, Argument::Obs, obs))
    }

    /// Write a step of the open episode, and return its id.
    ///
    /// `writer.step(action, *env.step(action))` works. A step that fails cuts the episode, so call
    /// `reset` with the current observation before you go on.
    ///
    /// Args:
    ///     action: The action that was taken.
    ///     next_obs: The observation that followed, or None in a last step where it is unknown. Of
    ///         a stack the newest frame is kept, and the older ones must be those given before.
    ///     reward: The reward.
    ///     terminated: Whether the episode ended in a state with no future.
    ///     truncated: Whether the episode was stopped, as by a time limit.
    ///     info: It is not stored. But if the episode ends and it has `final_obs`,
    ///         `final_observation` or `terminal_observation`, that is stored as the final
    ///         observation, and `next_obs` starts the next episode.
    ///     extras: A dict of the schema's extras. A mutable one that is left out is zero.
    ///     priority: The step's priority. By default it is the largest so far, which is 1 at first.
    ///
    /// Raises:
    ///     EpisodeError: No episode is open.
    ///     SchemaError: A value does not fit its field.
    ///     Timeout: A wait took longer than the writer's `timeout`.
    ///     Closed: The writer is closed, or the buffer has ended with its owner.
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

    /// Write one row from a dict, and return its id. `priority` is as for `step`.
    ///
    /// The row is a table's, or a whole transition with `obs` and `next_obs`. A new episode starts
    /// where `obs` is not the last `next_obs`, where the episode had ended, and where the row's
    /// `lane`, `episode` or `step` says so.
    #[pyo3(signature = (row, *, priority=None))]
    fn add<'py>(&self, row: &Object<'py>, priority: Option<&Object<'py>>) -> Result<i64> {
        let arguments = [Some(row), priority];
        let loans = Loans::of(&arguments);
        self.writer
            .lock_within(row.py(), self.timeout)?
            .add_with(|call| put_rows(call, &loans, row, priority))
    }

    /// Write many rows in time order as `add` would, and return their ids.
    ///
    /// `rows` is a Batch, a dict of columns or a list of dicts. `writer.extend(other.read())` keeps
    /// the episodes, `priority` and `has_next`. Ctrl-C stops it between two rows, and the earlier
    /// ones stay.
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
            .extend_envs(0..1, |call| put_rows(call, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }

    /// Write a whole episode from a dict of arrays with time first, and return its steps' ids.
    ///
    /// For T steps, `action`, `reward` and the extras have T rows, and `obs` has T + 1. If `obs`
    /// has only T rows, the last step's successor is unknown, and its `has_next` is false.
    /// `terminated` and `truncated` are T rows, or one bool for the last step. With neither set the
    /// episode is truncated, and a flag before the last step is refused.
    ///
    /// It also takes what `Buffer.episode` returns, which copies an episode to another buffer. An
    /// episode that was left open is cut. `priority` is as for `step`.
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

/// Writes a lane for each of many environments. Get one from `Buffer.vector_writer`.
///
/// Its methods are those of `Writer`, and every value has a leading axis of envs. A call writes to
/// all of its lanes or to none. For asynchronous envs, `envs` chooses some of them: give indices
/// with rows for just those envs, or a bool mask with rows for all. By default a call is for all.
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

    /// Write a step of each env, and return an id for each row, or -1 where it became no step.
    ///
    /// In `next_step` mode, the row after an episode's end only starts the next episode. So does an
    /// env's very first row if no `reset` came before it, as in EnvPool.
    ///
    /// In `same_step` mode, final observations come from `info`, which is a dict of columns or a
    /// list with a dict for each env. They lie under `final_obs`, `final_observation` or
    /// `terminal_observation`, in an object array or a dense one. A step without one is kept with
    /// `has_next` false and zeros for `next_obs`. It is drawn as a transition only if it
    /// terminated.
    ///
    /// `extras` may come as Gymnasium's vector infos have them, with a mask `_key` beside a key and
    /// None in an object array. Only a row that becomes a step needs a value.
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
        let (env, envs) = (count(env, "env")?, self.lanes.len());
        ensure!(env < envs, Schema, "env is {env}, and this writer has {envs}; count from 0");
        self.extend_envs(env..env + 1, rows, priority)
    }

    /// Like `extend`, with the rows of one env after another, and as many for each.
    fn _extend_all<'py>(&self, rows: &Object<'py>) -> Result<IdArray<'py>> {
        self.extend_envs(0..self.lanes.len(), rows, None)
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

impl PyVectorWriter {
    fn extend_envs<'py>(
        &self,
        envs: Range<usize>,
        rows: &Object<'py>,
        priority: Option<&Object<'py>>,
    ) -> Result<IdArray<'py>> {
        let (py, rows) = (rows.py(), columns_of(rows)?);
        let arguments = [Some(&rows), priority];
        let loans = Loans::of(&arguments);
        let base = &mut self.writer.lock_within(py, self.timeout)?.base;
        let ids = base.extend_envs(envs, |call| put_rows(call, &loans, &rows, priority))?;
        Ok(PyArray1::from_vec(py, ids))
    }
}
