//! Long work without the GIL, which shows its progress and stops on Ctrl-C.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::ProgressDrawTarget;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::exit::in_python;
use crate::cli::progress::ProgressLine;
use crate::{Host, Result, host, with_host};

/// How often Python is asked for signals. Taking the GIL from a busy thread costs 5 ms.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Runs `work` with the GIL released.
pub(super) fn long_work<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    // A notebook shows what is written to standard error, although that is no terminal there.
    let screen =
        match in_python(py, || py.import("sys")?.getattr("modules")?.contains("ipykernel"))? {
            true => || ProgressDrawTarget::term_like_with_hz(Box::new(console::Term::stderr()), 5),
            false => ProgressDrawTarget::stderr,
        };
    let (line, checked) =
        (ProgressLine::new(Duration::from_secs(1), screen), Instant::now().into());
    let host = Arc::new(LongWorkHost { outer: host::current(), line, checked });
    let done = py.detach(|| with_host(host.clone(), work));
    host.line.clear();
    done
}

struct LongWorkHost {
    outer: Arc<dyn Host>,
    line: ProgressLine,
    /// When Python was last asked for signals.
    checked: Mutex<Instant>,
}

impl Host for LongWorkHost {
    fn warn(&self, message: &str) -> Result<()> {
        self.line.clear();
        self.outer.warn(message)
    }

    fn check(&self) -> Result<()> {
        if self.checked.lock().elapsed() < CHECK_EVERY {
            return Ok(());
        }
        *self.checked.lock() = Instant::now();
        self.outer.check()
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.line.show(task, done, total);
    }
}
