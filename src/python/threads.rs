//! Living with Python's threads, signals and forks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use super::exit::in_python;
use crate::error::{bail, ensure};
use crate::segment::{Generation, Wait, thread_mark};
use crate::{Error, FOREVER, Host, Result, with_host};

/// Makes warnings Python's, lets Ctrl-C end a wait, and releases the GIL while sleeping.
#[derive(Default)]
pub(super) struct Interpreter {
    stopped: AtomicBool,
}

impl Host for Interpreter {
    fn warn(&self, message: &str) -> Result<()> {
        let warn = |py: Python<'_>| {
            in_python(py, || {
                py.import("stepring._errors")?.call_method1("warn", (message,)).map(drop)
            })
        };
        Ok(Python::try_attach(warn).unwrap_or(Ok(()))?)
    }

    fn check(&self) -> Result<()> {
        if self.stopped.load(Relaxed) {
            return Err(Error::Interrupted);
        }
        Ok(Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))?)
    }

    fn sleep(&self, slice: Duration) {
        let sleep = || std::thread::sleep(slice);
        Python::try_attach(|py| py.detach(sleep)).unwrap_or_else(sleep);
    }
}

/// Ends the waits of a thread that no signal reaches.
#[pyclass(frozen, module = "stepring._core")]
#[derive(Default)]
pub(super) struct Stop(Arc<Interpreter>);

#[pymethods]
impl Stop {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Calls `work`, whose waits raise KeyboardInterrupt once this is set.
    fn run<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        with_host(self.0.clone(), || work.call0())
    }

    fn set(&self) {
        self.0.stopped.store(true, Relaxed);
    }
}

/// Something that Python threads share, and that can be closed.
///
/// Its lock is polled rather than waited on, so that Ctrl-C works and a fork cannot hang on it.
pub(super) struct Shared<T> {
    value: Mutex<Option<T>>,
    /// Who locked it last. Touched only under the GIL, so never locked at a fork.
    holder: Mutex<(Generation, u64)>,
    noun: &'static str,
}

impl<T> Shared<T> {
    pub fn new(noun: &'static str, value: T) -> Self {
        Self { value: Mutex::new(Some(value)), holder: Mutex::new((Generation::now(), 0)), noun }
    }

    #[inline]
    pub fn lock(&self, py: Python<'_>) -> Result<MappedMutexGuard<'_, T>> {
        MutexGuard::try_map(self.lock_slot(py)?, Option::as_mut)
            .map_err(|_| Error::Closed(format!("this {} is closed; make a new one", self.noun)))
    }

    /// Takes the value out, unless that was done before.
    pub fn close(&self, py: Python<'_>) -> Result<Option<T>> {
        Ok(self.lock_slot(py)?.take())
    }

    #[inline]
    fn lock_slot(&self, _attached: Python<'_>) -> Result<MutexGuard<'_, Option<T>>> {
        let (mut wait, noun) = (Wait::new(FOREVER), self.noun);
        loop {
            if let Some(guard) = self.value.try_lock() {
                *self.holder.lock() = (Generation::now(), thread_mark());
                return Ok(guard);
            }
            let (generation, thread) = *self.holder.lock();
            ensure!(
                generation.is_current(),
                Closed,
                "another thread was using this {noun} when the process forked; make a new one here"
            );
            if thread == thread_mark() {
                bail!(Timeout, "this {noun} was called from within one of its own calls");
            }
            wait.pause(Error::Timeout(format!("another thread is using this {noun}")))?;
        }
    }
}
