//! The native half of `stepring.Sampler`, and leases.

use std::sync::Arc;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use super::Object;
use super::array::{self, Loans};
use super::batch::{self, BatchKeys};
use super::batches::{BatchSource, PyBatches};
use super::convert::{self, count};
use super::exit::argument;
use super::out::CallerArrays;
use super::reuse::KeptBatches;
use super::targets::visit_functions;
use super::threads::{Deadline, Shared};
use super::varying;
use crate::sample::{Destination, OutputColumn, PriorityUpdater, wait_for_data};
use crate::{Error, Hindsight, Result};

/// Smaller draws keep the GIL, since getting it back from a busy thread takes longer than they do.
pub(super) const DETACH_BYTES: usize = 512 << 10;

#[pyclass(name = "Sampler", frozen, module = "stepring._core")]
pub(super) struct PySampler {
    pub sampler: Shared<crate::Sampler>,
    outputs: Arc<[OutputColumn]>,
    pub layout: Arc<BatchKeys>,
    feedback: PriorityUpdater,
    /// A copy, so that the garbage collector can reach its functions without the sampler's lock.
    hindsight: Option<Hindsight>,
    item_bytes: usize,
    kept: KeptBatches,
}

impl PySampler {
    pub fn new(py: Python<'_>, sampler: crate::Sampler) -> PyResult<Self> {
        let outputs = sampler.outputs.clone();
        let layout =
            BatchKeys::new(py, outputs.iter().map(|output| (&*output.key, output.dtype)))?.into();
        let (feedback, item_bytes) = (sampler.feedback.clone(), sampler.item_bytes());
        let hindsight = sampler.options.hindsight.clone();
        let (sampler, kept) = (Shared::new("sampler", sampler), KeptBatches::default());
        Ok(Self { sampler, hindsight, outputs, layout, feedback, item_bytes, kept })
    }

    /// Runs a draw of `n`, without the GIL if it is large enough to be worth releasing that.
    #[inline]
    pub fn run_draw<T: Send>(
        &self,
        py: Python<'_>,
        n: usize,
        draw: impl FnOnce() -> T + Send,
    ) -> T {
        if n.saturating_mul(self.item_bytes) >= DETACH_BYTES { py.detach(draw) } else { draw() }
    }

    /// Runs `work` with the sampler locked, and without the GIL if it draws `n` large items.
    #[inline]
    pub fn locked<T: Send>(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        n: usize,
        work: impl FnOnce(&mut crate::Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        let sampler = &mut *self.sampler.lock_by(py, deadline)?;
        self.run_draw(py, n, || work(sampler))
    }

    /// Draws, and holds no lock while it waits for data.
    fn draw(
        &self,
        py: Python<'_>,
        n: usize,
        destination: &mut (dyn Destination + Send),
        timeout: Option<f64>,
    ) -> Result<()> {
        let timeout = convert::timeout(timeout)?;
        let deadline = Deadline::after(timeout);
        wait_for_data(timeout, || {
            self.locked(py, deadline, n, |it| it.try_draw(n, destination, timeout, None).map(drop))
        })
    }
}

#[pymethods]
impl PySampler {
    fn sample<'py>(
        &self,
        n: &Object<'py>,
        out: Option<&Object<'py>>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> PyResult<Object<'py>> {
        let (py, n) = (n.py(), count(n, "n")?);
        if let Some(given) = out {
            let mut out = CallerArrays::new(given, &self.outputs, n)?;
            self.draw(py, n, &mut out, timeout)?;
            if out.is_full() && given.is_instance(batch::class(py)?)? {
                return Ok(given.clone());
            }
            return out.into_batch(py, &self.layout);
        }
        let mut destination = self.kept.destination(py);
        self.draw(py, n, &mut destination, timeout)?;
        self.kept.finish(py, &self.layout, destination)
    }

    fn batches(
        this: Py<Self>,
        n: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<PyBatches> {
        PyBatches::new(BatchSource::Sampler(this), n, timeout)
    }

    fn lease(
        &self,
        n: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<PyLease> {
        let (py, n, timeout) = (n.py(), count(n, "n")?, convert::timeout(timeout)?);
        let deadline = Deadline::after(timeout);
        let lease =
            wait_for_data(timeout, || self.sampler.lock_by(py, deadline)?.try_lease(n, timeout))?;
        let id = array::from_column(numpy::dtype::<i64>(py), lease.id_column()?, true)?.unbind();
        let (outputs, layout) = (self.outputs.clone(), self.layout.clone());
        Ok(PyLease { len: lease.len(), lease: Shared::new("lease", lease), outputs, layout, id })
    }

    fn update_priorities<'py>(&self, ids: &Object<'py>, values: &Object<'py>) -> Result<usize> {
        let loans = Loans::new();
        self.feedback
            .update_priorities(&loans.value(ids, "ids")?, &loans.value(values, "priority")?)
    }

    fn beta(&self, py: Python<'_>) -> Result<Option<f64>> {
        Ok(self.sampler.lock(py)?.beta())
    }

    fn set_beta(&self, py: Python<'_>, #[pyo3(from_py_with = argument)] beta: f64) -> Result<()> {
        self.sampler.lock(py)?.set_beta(beta)
    }

    fn missed(&self, py: Python<'_>) -> Result<u64> {
        Ok(self.sampler.lock(py)?.missed())
    }

    fn passed_over(&self, py: Python<'_>) -> Result<u64> {
        Ok(self.sampler.lock(py)?.passed_over())
    }

    fn epoch(&self, py: Python<'_>) -> Result<u64> {
        Ok(self.sampler.lock(py)?.epoch())
    }

    fn batches_per_epoch(&self, n: &Object<'_>) -> Result<usize> {
        let (py, n) = (n.py(), count(n, "n")?);
        self.sampler.lock(py)?.batches_per_epoch(n)
    }

    fn policy_version(&self, py: Python<'_>) -> Result<Option<i64>> {
        Ok(self.sampler.lock(py)?.policy_version())
    }

    fn set_policy_version(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] version: i64,
    ) -> Result<()> {
        self.sampler.lock(py)?.set_policy_version(version)
    }

    fn state(&self, py: Python<'_>) -> Result<String> {
        Ok(serde_json::to_string(&self.sampler.lock(py)?.state())
            .expect("numbers always serialise"))
    }

    fn set_state(&self, py: Python<'_>, json: &str) -> Result<()> {
        let state = serde_json::from_str(json).map_err(|error| {
            let cause = error.to_string();
            Error::Schema(format!("this is no state_dict of a sampler: {}", cause.escape_debug()))
        })?;
        self.sampler.lock(py)?.set_state(state)
    }

    fn supply(&self, py: Python<'_>) -> Result<(u64, f64, Option<f64>)> {
        let supply = self.sampler.lock(py)?.supply()?;
        Ok((supply.items, supply.mass, supply.least))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.hindsight.as_ref().map_or(Ok(()), |hindsight| visit_functions(hindsight, &visit))
    }
}

/// Drawn items that no writer overwrites until the `with` block ends, so that they need no copy.
///
/// `lease[i]` is a Batch of one item, with no batch axis, whose read-only arrays point into the
/// buffer. An array that is kept after the block stays safe to read, but may change. Mutable,
/// computed, relabelled and compressed keys and text are copies. So is an item that wraps round the
/// ring or needs padding, and the `Ragged` of a sequence or an episode.
#[pyclass(name = "Lease", frozen, module = "stepring")]
pub(super) struct PyLease {
    lease: Shared<crate::Lease>,
    outputs: Arc<[OutputColumn]>,
    layout: Arc<BatchKeys>,
    len: usize,
    /// The ids, as a batch would have them.
    #[pyo3(get)]
    id: Py<PyAny>,
}

#[pymethods]
impl PyLease {
    fn __len__(&self) -> usize {
        self.len
    }

    fn __getitem__<'py>(&self, py: Python<'py>, index: isize) -> PyResult<Object<'py>> {
        let lease = self.lease.lock(py)?;
        let item = if index < 0 { self.len.wrapping_add_signed(index) } else { index as usize };
        if item >= self.len {
            return Err(PyIndexError::new_err(format!("the lease has {} items", self.len)));
        }
        let from_copy = |descr, column| varying::from_column(descr, column, false);
        let value = |output| array::from_lease(py, &lease, item, output, from_copy);
        self.layout.nest(py, self.outputs.iter().map(value))
    }

    /// Let writers have the rows again.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.lease.close(py).map(drop)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<stepring.Lease of {} items>", self.len)
    }
}
