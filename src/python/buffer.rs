//! The native half of `stepring.Buffer`.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use super::Object;
use super::array::Loans;
use super::batch::{flatten, to_python};
use super::convert::{self, count, location, optional_count};
use super::episodes;
use super::exit::argument;
use super::options::{configure, queue_unit};
use super::progress::long_work;
use super::sampler::DETACH_BYTES;
use super::sampler::PySampler;
use super::writer::{PyVectorWriter, PyWriter};
use crate::error::bail;
use crate::sample::flat_ids;
use crate::segment::Segment;
use crate::{AttachOptions, Autoreset, Error, Location, Record, Result, Schema};

#[pyclass(frozen, module = "stepring._core", name = "Buffer")]
pub(super) struct PyBuffer(pub crate::Buffer);

#[pymethods]
impl PyBuffer {
    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are those of `stepring.create`")]
    fn create(
        name: &Object<'_>,
        schema: &str,
        capacity: &Object<'_>,
        lanes: &Object<'_>,
        exist_ok: bool,
        mode: u32,
        #[pyo3(from_py_with = argument)] restore: Option<std::path::PathBuf>,
        max_bytes: Option<&Object<'_>>,
        owned: bool,
        queue: &Object<'_>,
    ) -> Result<Self> {
        let options = crate::Buffer::options(
            &Schema::from_json(schema.as_bytes())?,
            count(capacity, "capacity")?,
        );
        let mut options = options.lanes(count(lanes, "lanes")?).exist_ok(exist_ok).mode(mode);
        options.max_bytes = max_bytes.map(|it| count::<u64>(it, "max_bytes")).transpose()?;
        options.owned = owned;
        options.queue = queue_unit(queue)?;
        let location = location(name)?;
        match restore {
            Some(path) => long_work(name.py(), || options.restore(path).create(location)),
            None => name.py().detach(|| options.create(location)),
        }
        .map(Self)
    }

    #[staticmethod]
    fn attach(
        name: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
        any_owner: bool,
    ) -> Result<Self> {
        let options = AttachOptions::new().timeout(convert::timeout(timeout)?).any_owner(any_owner);
        options.attach(location(name)?).map(Self)
    }

    #[staticmethod]
    fn from_handle(handle: &str) -> Result<Self> {
        crate::Buffer::from_segment(Segment::from_handle(handle)?, false).map(Self)
    }

    fn handle(&self) -> String {
        self.0.lanes.segment().handle()
    }

    /// The name, schema, capacity, lanes and bytes.
    fn describe(&self) -> (Option<std::ffi::OsString>, String, usize, usize, usize) {
        let name = match self.0.location() {
            Location::Temporary => None,
            Location::Named(name) => Some(name.into()),
            // With a slash, it is taken for a path again.
            Location::File(path) if path.components().count() == 1 => {
                Some(std::path::Path::new(".").join(path).into())
            }
            Location::File(path) => Some(path.into()),
        };
        (name, self.0.schema().to_json(), self.0.capacity(), self.0.lanes(), self.0.nbytes())
    }

    /// A queue's unit, as JSON.
    fn queue(&self) -> Option<String> {
        self.0.lanes.queue().map(|queue| queue.unit.to_json())
    }

    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn steps_written(&self) -> u64 {
        self.0.steps_written()
    }

    fn wait_for(
        &self,
        steps: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<()> {
        self.0.wait_for(count(steps, "steps")?, convert::timeout(timeout)?)
    }

    fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.0.stats()?).expect("numbers always serialise"))
    }

    fn clear(&self, lanes: Option<Vec<Object<'_>>>) -> Result<()> {
        let Some(lanes) = lanes else {
            self.0.clear();
            return Ok(());
        };
        self.0.clear_lanes(lanes.iter().map(|it| count(it, "a lane")).collect::<Result<Vec<_>>>()?)
    }

    /// As JSON.
    fn metadata(&self) -> Result<Option<String>> {
        Ok(self.0.lanes.provenance()?.metadata.map(|json| json.get().into()))
    }

    fn ensure_owner(&self) -> Result<()> {
        self.0.lanes.segment().ensure_owner()
    }

    fn origin(&self) -> Result<u64> {
        Ok(self.0.lanes.lineage()?.origin)
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| self.0.clone().close())
    }

    fn flush(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| self.0.flush())
    }

    fn read<'py>(&self, lane: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, lane) = (lane.py(), optional_count(lane, "lane")?);
        to_python(
            py,
            py.detach(|| lane.map_or_else(|| self.0.read(), |lane| self.0.read_lane(lane)))?,
        )
    }

    fn read_fields<'py>(
        &self,
        lane: &Object<'py>,
        #[pyo3(from_py_with = argument)] keys: Vec<String>,
    ) -> PyResult<Object<'py>> {
        let (py, lane) = (lane.py(), optional_count(lane, "lane")?);
        to_python(py, py.detach(|| self.0.read_fields(lane, keys))?)
    }

    fn episodes<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        to_python(py, py.detach(|| self.0.episodes())?)
    }

    fn episode<'py>(
        &self,
        id: &Object<'py>,
        #[pyo3(from_py_with = argument)] keys: Option<Vec<String>>,
    ) -> PyResult<Object<'py>> {
        let (py, ids) = (id.py(), episodes::owned_ids(id, "id")?);
        let &[id] = &ids[..] else {
            let count = ids.len();
            return Err(Error::Schema(format!("{count} ids were given; give one step's")).into());
        };
        let read = || keys.map_or_else(|| self.0.episode(id), |it| self.0.episode_fields(id, it));
        to_python(py, py.detach(read)?)
    }

    fn describe_fields<'py>(
        &self,
        #[pyo3(from_py_with = argument)] keys: Option<Vec<String>>,
        episodes: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        episodes::describe(&self.0, keys, episodes).map(Bound::into_any)
    }

    fn disable(&self, ids: &Object<'_>) -> Result<usize> {
        self.0.disable(&episodes::owned_ids(ids, "ids")?)
    }

    fn enable(&self, ids: &Object<'_>) -> Result<usize> {
        self.0.enable(&episodes::owned_ids(ids, "ids")?)
    }

    fn is_enabled<'py>(&self, ids: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, loans) = (ids.py(), Loans::new());
        let ids = loans.value(ids, "ids")?;
        let shape = ids.shape.to_vec();
        Ok(PyArray1::from_vec(py, self.0.is_enabled(ids)?).reshape(shape)?.into_any())
    }

    fn get<'py>(
        &self,
        ids: &Object<'py>,
        #[pyo3(from_py_with = argument)] keys: Option<Vec<String>>,
    ) -> PyResult<Object<'py>> {
        let get =
            |ids: &[i64]| keys.map_or_else(|| self.0.get(ids), |it| self.0.get_fields(ids, it));
        let (py, loans) = (ids.py(), Loans::new());
        let ids = loans.value(ids, "ids")?;
        let flat = flat_ids(&ids)?;
        let row_bytes = self.0.schema().leaves().iter().map(|leaf| leaf.width).sum::<usize>();
        let mut batch = match flat.len().saturating_mul(row_bytes) >= DETACH_BYTES {
            // Another Python thread could change the caller's array.
            true => {
                let own = crate::batch::memory::collect(flat.iter().copied())?;
                py.detach(|| get(&own))?
            }
            false => get(&flat)?,
        };
        if ids.shape.len() != 1 {
            let columns = batch.columns.into_iter().map(|(key, column)| {
                let shape = [&ids.shape, column.row_shape()].concat();
                Ok((key, column.reshaped(&shape)?))
            });
            batch.columns = columns.collect::<Result<_>>()?;
        }
        to_python(py, batch)
    }

    fn update<'py>(&self, ids: &Object<'py>, values: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, loans, leaves) = (ids.py(), Loans::new(), flatten(values, "the values")?);
        let values = leaves.iter().map(|(key, value)| Ok((key.as_str(), loans.value(value, key)?)));
        let (ids, values) = (loans.value(ids, "ids")?, Record(values.collect::<Result<_>>()?));
        let shape = ids.shape.to_vec();
        Ok(PyArray1::from_slice(py, &self.0.update(ids, values)?).reshape(shape)?.into_any())
    }

    fn update_priorities<'py>(&self, ids: &Object<'py>, values: &Object<'py>) -> Result<usize> {
        let loans = Loans::new();
        self.0.update_priorities(loans.value(ids, "ids")?, loans.value(values, "priority")?)
    }

    fn writer(
        &self,
        lane: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<PyWriter> {
        let timeout = convert::timeout(timeout)?;
        match optional_count(lane, "lane")? {
            Some(lane) => self.0.lane_writer(lane, timeout).map(Into::into),
            None => self.0.writer(timeout).map(Into::into),
        }
    }

    fn vector_writer(
        &self,
        envs: &Object<'_>,
        autoreset: &str,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<PyVectorWriter> {
        let autoreset = match &*autoreset.replace('_', "").to_lowercase() {
            "nextstep" => Autoreset::NextStep,
            "samestep" => Autoreset::SameStep,
            "disabled" => Autoreset::Disabled,
            _ => bail!(
                Schema,
                "the autoreset mode is {autoreset:.60?}; give autoreset=\"next_step\", \"same_step\" or \"disabled\""
            ),
        };
        self.0
            .vector_writer(count(envs, "envs")?, autoreset, convert::timeout(timeout)?)
            .map(Into::into)
    }

    /// The buffer that has the steps now, if they have moved.
    fn moved(&self) -> Result<Option<Self>> {
        let follow = |mut moved: crate::Buffer| moved.follow().map(|()| Self(moved));
        self.0.lanes.segment().has_ended().then(|| follow(self.0.clone())).transpose()
    }

    fn move_to(&self, py: Python<'_>, schema: &str, capacity: usize) -> Result<PyVectorWriter> {
        let schema = Schema::from_json(schema.as_bytes())?;
        long_work(py, || self.0.move_to(&schema, capacity)).map(Into::into)
    }

    fn continuing_writer(&self) -> Result<PyVectorWriter> {
        self.0.continuing_writer(|_| true).map(Into::into)
    }

    fn room_for(&self, steps: u64, most_rows: u64) -> (u64, u64) {
        self.0.room_for(steps, most_rows)
    }

    fn sampler(&self, arguments: &Object<'_>) -> PyResult<PySampler> {
        let mut builder = self.0.sampler();
        configure(&mut builder, arguments)?;
        PySampler::new(arguments.py(), builder.build()?)
    }
}
