//! Keeping daemon threads out of Python code under Rust frames while the interpreter ends.
//!
//! Up to 3.13, a thread that asks for the GIL then is ended by `pthread_exit`. PyO3 parks those that
//! ask from Rust. One that asks from Python code which we called would unwind through our frames,
//! and that crashes the process.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::segment::{Wait, thread_mark};

/// How long the exit waits for calls that have begun.
const DRAIN: Duration = Duration::from_secs(1);
/// How long other threads hold back. Not for ever: a later exit handler may be waiting for them.
const HOLD_BACK: Duration = Duration::from_secs(5);

/// The thread that is ending the interpreter, and since when.
static EXIT: OnceLock<(u64, Instant)> = OnceLock::new();
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Runs `call`, which runs Python code.
#[inline]
pub(super) fn in_python<T>(py: Python<'_>, call: impl FnOnce() -> T) -> T {
    if let Some(&(_, since)) = EXIT.get().filter(|&&(thread, _)| thread != thread_mark()) {
        py.detach(|| std::thread::sleep(HOLD_BACK.saturating_sub(since.elapsed())));
    }
    // The GIL orders these.
    CALLS.store(CALLS.load(Relaxed) + 1, Relaxed);
    let result = call();
    CALLS.store(CALLS.load(Relaxed) - 1, Relaxed);
    result
}

#[pyfunction]
fn before_exit() {
    let _ = EXIT.set((thread_mark(), Instant::now()));
    let mut wait = Wait::new(DRAIN);
    while CALLS.load(Relaxed) > 0 && wait.pause(crate::Error::Interrupted).is_ok() {}
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let handler = wrap_pyfunction!(before_exit, module)?;
    module.py().import("atexit")?.call_method1("register", (handler,)).map(drop)
}
