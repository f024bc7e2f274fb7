//! The native half of `batches`: one loop over a sampler or a mix, and its prefetching.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::Object;
use super::convert::{self, count};
use super::mix::PyMix;
use super::sampler::PySampler;
use super::threads::Deadline;
use crate::sample::{Prefetchable, Ticket, wait_for_data};
use crate::{Batch, Error, Result};

/// Unlike `FOREVER`, this never warns: nobody is waiting for the batch yet.
const UNTIL_ASKED: Duration = Duration::from_secs(u32::MAX as u64);

pub(super) enum BatchSource {
    Sampler(Py<PySampler>),
    Mix(Py<PyMix>),
}

#[pyclass(name = "Batches", frozen, module = "stepring._core")]
pub(super) struct PyBatches {
    source: BatchSource,
    n: usize,
    timeout: Duration,
    /// The pass of the batches delivered so far. Locked only under the GIL.
    pass: Mutex<Option<u64>>,
}

impl PyBatches {
    pub fn new(source: BatchSource, n: &Object<'_>, timeout: Option<f64>) -> Result<Self> {
        let (n, timeout) = (count(n, "n")?, convert::timeout(timeout)?);
        Ok(Self { source, n, timeout, pass: Mutex::new(None) })
    }

    /// Runs `work` with the source locked, and without the GIL if it draws `n` large items.
    fn with_source<T: Send>(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        n: usize,
        work: impl FnOnce(&mut dyn Prefetchable) -> Result<T> + Send,
    ) -> Result<T> {
        match &self.source {
            BatchSource::Sampler(sampler) => sampler.get().locked(py, deadline, n, |it| work(it)),
            BatchSource::Mix(mix) => mix.get().locked(py, deadline, n, |it| work(it)),
        }
    }

    /// Notes a batch's pass in `pass`, and makes a Python object of it.
    fn finish<'py>(
        &self,
        py: Python<'py>,
        drawn: Option<(Batch, u64)>,
        pass: &Mutex<Option<u64>>,
    ) -> PyResult<Option<Object<'py>>> {
        let Some((batch, its_pass)) = drawn else { return Ok(None) };
        *pass.lock() = Some(its_pass);
        match &self.source {
            BatchSource::Sampler(sampler) => sampler.get().layout.batch(py, batch),
            BatchSource::Mix(mix) => mix.get().layout.batch(py, batch),
        }
        .map(Some)
    }
}

#[pymethods]
impl PyBatches {
    /// The next batch, or None once the pass has ended.
    fn draw<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let (deadline, pass) = (Deadline::after(self.timeout), *self.pass.lock());
        let drawn = wait_for_data(self.timeout, || {
            self.with_source(py, deadline, self.n, |it| it.draw_now(self.n, self.timeout, pass))
        })?;
        self.finish(py, drawn, &self.pass)
    }

    /// Fails if its batches cannot be drawn ahead.
    fn check_may_prefetch(&self, py: Python<'_>) -> Result<()> {
        self.with_source(py, Deadline::NEVER, 0, |source| source.check_may_prefetch())
    }

    /// Begins to draw ahead, after the last batch that was delivered.
    fn prefetch(this: Py<Self>, py: Python<'_>) -> Result<Prefetch> {
        let (batches, ticket) = (this.get(), Ticket::default());
        batches.with_source(py, Deadline::after(batches.timeout), 0, |source| {
            source.admit(&ticket);
            Ok(())
        })?;
        let pass = Mutex::new(*batches.pass.lock());
        Ok(Prefetch { batches: this, ticket, pass, drawn: 0.into(), asked: 0.into() })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match &self.source {
            BatchSource::Sampler(sampler) => visit.call(sampler),
            BatchSource::Mix(mix) => visit.call(mix),
        }
    }
}

/// A run of batches that one thread draws ahead, and that count only as another takes them.
#[pyclass(frozen, module = "stepring._core")]
pub(super) struct Prefetch {
    batches: Py<PyBatches>,
    ticket: Ticket,
    /// The pass of the batches drawn so far. Locked only under the GIL.
    pass: Mutex<Option<u64>>,
    drawn: AtomicU64,
    asked: AtomicU64,
}

#[pymethods]
impl Prefetch {
    /// The next batch ahead, or None if the loop must draw it itself: the pass has ended, someone
    /// else has drawn, or the loop asks for a batch that there is no data for yet. Its own draw
    /// then keeps to its timeout.
    fn draw<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let (batches, pass) = (self.batches.get(), *self.pass.lock());
        let drawn = wait_for_data(UNTIL_ASKED, || {
            let draw =
                |source: &mut dyn Prefetchable| source.draw_ahead(&self.ticket, batches.n, pass);
            let is_awaited = || self.asked.load(Relaxed) > self.drawn.load(Relaxed);
            match batches.with_source(py, Deadline::NEVER, batches.n, draw) {
                Err(Error::NotEnoughData(_)) if is_awaited() => Ok(None),
                drawn => drawn,
            }
        })?;
        self.drawn.fetch_add(1, Relaxed);
        batches.finish(py, drawn, &self.pass)
    }

    /// Says that the loop wants one more batch.
    fn ask(&self) {
        self.asked.fetch_add(1, Relaxed);
    }

    /// Commits the oldest batch, once the rate limit allows it. False if it must be dropped.
    fn deliver(&self, py: Python<'_>) -> Result<bool> {
        let batches = self.batches.get();
        let deadline = Deadline::after(batches.timeout);
        let is_delivered = wait_for_data(batches.timeout, || {
            batches.with_source(py, deadline, 0, |source| source.deliver(&self.ticket))
        })?;
        if is_delivered {
            *batches.pass.lock() = *self.pass.lock();
        }
        Ok(is_delivered)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.batches)
    }
}
