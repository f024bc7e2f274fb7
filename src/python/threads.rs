//! Living with Python's threads, signals and forks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use super::callbacks::callbacks;
use super::exit::{in_python, is_exiting, protect_thread};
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
        let warn =
            |py: Python<'_>| in_python(py, || callbacks().warn.call1(py, (message,)).map(drop));
        Ok(Python::try_attach(warn).unwrap_or(Ok(()))?)
    }

    fn check(&self) -> Result<()> {
        if self.stopped.load(Relaxed) {
            return Err(Error::Interrupted);
        }
        Ok(Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))?)
    }

    fn is_only_thread(&self) -> bool {
        let ask =
            |py: Python<'_>| in_python(py, || callbacks().is_only_thread.call0(py)?.extract(py));
        matches!(Python::try_attach(ask), Some(Ok(true)))
    }

    fn block(&self, sleep: &(dyn Fn() + Sync)) {
        Python::try_attach(|py| py.detach(sleep)).unwrap_or_else(sleep);
    }
}

/// Lets one thread interrupt another's waits. Signals cannot: Python handles them in the main thread.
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
        in_python(work.py(), || with_host(self.0.clone(), || work.call0()))
    }

    fn set(&self) {
        self.0.stopped.store(true, Relaxed);
    }
}

/// When a call that was given a timeout must have had its turn at a [`Shared`] value.
///
/// A timeout of zero says not to wait for data. Such a call still waits for its turn, or any two
/// threads that share a sampler would fail at random.
#[derive(Clone, Copy)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    #[inline]
    pub fn after(timeout: Duration) -> Self {
        let is_timed = !timeout.is_zero() && timeout != FOREVER;
        Self(is_timed.then(|| Instant::now().checked_add(timeout)).flatten())
    }

    fn left(self) -> Duration {
        self.0.map_or(FOREVER, |end| end.saturating_duration_since(Instant::now()))
    }
}

/// Something that Python threads take turns at, in the order of asking, and that can be closed.
///
/// Its lock is polled rather than waited on, so that Ctrl-C works and a fork cannot hang on it.
pub(super) struct Shared<T> {
    value: Mutex<Option<T>>,
    /// This is locked only while the GIL is held, so a fork never finds it locked.
    turns: Mutex<Turns>,
    /// The mark of the thread that locked the value last, if no other has asked since; or 0. That
    /// thread need not look at the turns. It changes only under the GIL.
    only_user: AtomicU64,
    noun: &'static str,
}

/// A thread, of this process or of one that it was forked from.
type Thread = (Generation, u64);

struct Turns {
    /// Who locked the value last.
    holder: Thread,
    waiting: Vec<Thread>,
}

impl<T> Shared<T> {
    pub fn new(noun: &'static str, value: T) -> Self {
        let turns = Turns { holder: (Generation::now(), 0), waiting: Vec::new() };
        Self { value: Mutex::new(Some(value)), turns: Mutex::new(turns), only_user: 0.into(), noun }
    }

    #[inline]
    pub fn lock(&self, py: Python<'_>) -> Result<MappedMutexGuard<'_, T>> {
        self.lock_by(py, Deadline::NEVER)
    }

    /// Like [`Self::lock`], but a Timeout if other threads still have the value at `deadline`.
    #[inline]
    pub fn lock_by(&self, py: Python<'_>, deadline: Deadline) -> Result<MappedMutexGuard<'_, T>> {
        self.opened(self.lock_slot(py, || deadline)?)
    }

    /// Like [`Self::lock_by`] with a deadline that starts now. It reads no clock unless it waits.
    #[inline]
    pub fn lock_within(
        &self,
        py: Python<'_>,
        timeout: Duration,
    ) -> Result<MappedMutexGuard<'_, T>> {
        self.opened(self.lock_slot(py, || Deadline::after(timeout))?)
    }

    /// Takes the value out, unless that was done before, or the thread that has it is gone.
    pub fn close(&self, py: Python<'_>) -> Result<Option<T>> {
        match self.lock_slot(py, || Deadline::NEVER) {
            Err(Error::Closed(_)) => Ok(None),
            slot => Ok(slot?.take()),
        }
    }

    #[inline]
    fn opened<'a>(&self, slot: MutexGuard<'a, Option<T>>) -> Result<MappedMutexGuard<'a, T>> {
        MutexGuard::try_map(slot, Option::as_mut)
            .map_err(|_| Error::Closed(format!("this {} is closed; make a new one", self.noun)))
    }

    #[inline]
    fn lock_slot(
        &self,
        _attached: Python<'_>,
        deadline: impl FnOnce() -> Deadline,
    ) -> Result<MutexGuard<'_, Option<T>>> {
        let is_alone = self.only_user.load(Relaxed) == thread_mark();
        is_alone
            .then(|| self.value.try_lock())
            .flatten()
            .map_or_else(|| self.take_turn(deadline), Ok)
    }

    #[inline(never)]
    fn take_turn(&self, deadline: impl FnOnce() -> Deadline) -> Result<MutexGuard<'_, Option<T>>> {
        let (thread, mut turns) = ((Generation::now(), thread_mark()), self.turns.lock());
        if turns.waiting.is_empty()
            && let Some(slot) = self.value.try_lock()
        {
            if std::mem::replace(&mut turns.holder, thread) != thread {
                protect_thread();
            }
            self.only_user.store(thread.1, Relaxed);
            return Ok(slot);
        }
        self.only_user.store(0, Relaxed);
        turns.waiting.push(thread);
        drop(turns);
        let slot = self.wait_for_turn(thread, deadline());
        let waiting = &mut self.turns.lock().waiting;
        // A signal handler may have queued this thread a second time.
        if let Some(at) = waiting.iter().rposition(|&other| other == thread) {
            waiting.remove(at);
        }
        slot
    }

    #[cold]
    fn wait_for_turn(
        &self,
        thread: Thread,
        deadline: Deadline,
    ) -> Result<MutexGuard<'_, Option<T>>> {
        let (mut wait, noun) = (Wait::new(deadline.left()), self.noun);
        protect_thread();
        loop {
            let mut turns = self.turns.lock();
            turns.waiting.retain(|(generation, _)| generation.is_current());
            if (turns.waiting.first().is_none_or(|&first| first == thread) || is_exiting())
                && let Some(slot) = self.value.try_lock()
            {
                turns.holder = thread;
                return Ok(slot);
            }
            let holder = self.value.is_locked().then_some(turns.holder);
            drop(turns);
            ensure!(
                holder.is_none_or(|(generation, _)| generation.is_current()),
                Closed,
                "another thread was using this {noun} when the process forked; make a new one here"
            );
            if holder == Some(thread) {
                bail!(Timeout, "this {noun} was called from within one of its own calls");
            }
            ensure!(!is_exiting(), Closed, "the exit stopped a thread that was using this {noun}");
            wait.pause(|| Error::Timeout(format!("another thread is using this {noun}")))?;
        }
    }
}
