//! What `stepring.ray` needs for Fifo and Epochs: a sampler's items by name.

use numpy::{PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;

use super::Object;
use super::adapters::{CodedRows, coded_rows};
use super::array::Loans;
use super::sampler::PySampler;
use super::threads::Deadline;
use crate::sample::flat_ids;
use crate::{Error, Result};

type Bools<'py> = Bound<'py, PyArray1<bool>>;
type Numbers<'py> = Bound<'py, PyArray1<i64>>;

/// Each method is that of the sampler's with the same name.
#[pyclass(frozen, module = "stepring._core")]
pub(super) struct NamedItems(Py<PySampler>);

impl NamedItems {
    fn locked<T: Send>(
        &self,
        py: Python<'_>,
        copied_items: usize,
        work: impl FnOnce(&mut crate::Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        self.0.get().locked(py, Deadline::NEVER, copied_items, work)
    }
}

fn read_ids(ids: &Object<'_>) -> Result<Vec<i64>> {
    Ok(flat_ids(&Loans::new().value(ids, "ids")?)?.to_vec())
}

#[pymethods]
impl NamedItems {
    #[new]
    fn new(sampler: Py<PySampler>) -> Self {
        Self(sampler)
    }

    fn next_items<'py>(
        &self,
        py: Python<'py>,
        n: usize,
    ) -> Result<(Numbers<'py>, Numbers<'py>, bool)> {
        let (ids, depths, is_full) = self.locked(py, 0, |it| it.next_items(n))?;
        Ok((PyArray1::from_vec(py, ids), PyArray1::from_vec(py, depths), is_full))
    }

    fn all_items<'py>(&self, py: Python<'py>) -> Result<(Numbers<'py>, Numbers<'py>, i64)> {
        let (firsts, counts, step) = self.locked(py, 0, |it| it.all_items())?;
        Ok((PyArray1::from_vec(py, firsts), PyArray1::from_vec(py, counts), step))
    }

    fn measure<'py>(&self, ids: &Object<'py>) -> PyResult<(Bools<'py>, Bound<'py, PyArray2<i64>>)> {
        let (py, ids) = (ids.py(), read_ids(ids)?);
        let measure = |it: &mut crate::Sampler| Ok((it.measure(&ids)?, it.options.max_total.len()));
        let ((eligible, lengths), keys) = self.locked(py, 0, measure)?;
        let lengths = PyArray1::from_vec(py, lengths).reshape([ids.len(), keys])?;
        Ok((PyArray1::from_vec(py, eligible), lengths))
    }

    fn fetch<'py>(&self, ids: &Object<'py>, shard: u16) -> PyResult<Option<CodedRows<'py>>> {
        let (py, ids) = (ids.py(), read_ids(ids)?);
        let batch = self.locked(py, ids.len(), |it| it.fetch(&ids, shard))?;
        batch.map(|batch| coded_rows(py, batch)).transpose()
    }

    fn claim(&self, ids: &Object<'_>, receipt: Option<u64>) -> Result<bool> {
        let (py, ids) = (ids.py(), read_ids(ids)?);
        self.locked(py, 0, |it| it.claim(&ids, receipt))
    }

    fn receipt(&self, py: Python<'_>) -> Result<u64> {
        self.locked(py, 0, |it| Ok(it.receipt()))
    }

    fn writers_wait(&self, py: Python<'_>) -> Result<Option<bool>> {
        self.locked(py, 0, |it| it.writers_wait())
    }

    fn position(&self, py: Python<'_>) -> Result<String> {
        let position = self.locked(py, 0, |it| Ok(it.position()))?;
        Ok(serde_json::to_string(&position).expect("numbers always serialise"))
    }

    fn set_position(&self, py: Python<'_>, json: &str) -> Result<()> {
        let position: Option<_> = serde_json::from_str(json)
            .map_err(|error| Error::Schema(format!("this is no position of a Fifo: {error}")))?;
        position.map_or(Ok(()), |position| self.locked(py, 0, |it| it.set_position(&position)))
    }
}
