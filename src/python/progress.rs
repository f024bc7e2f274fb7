//! Long work without the GIL, which shows its progress and stops on Ctrl-C.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::exit::in_python;
use crate::{Host, Result, host, with_host};

/// Taking the GIL from a busy thread costs 5 ms, so it is not done for every chunk.
const PAUSE: Duration = Duration::from_millis(50);

/// Runs `work` with the GIL released.
pub(super) fn long_work<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let line = in_python(py, || py.import("stepring._progress")?.call_method0("Line"))?.unbind();
    let state = Mutex::new((Instant::now(), None));
    let host = Arc::new(Working { outer: host::current(), line, state });
    let done = py.detach(|| with_host(host.clone(), work));
    in_python(py, || host.line.call_method0(py, "clear"))?;
    done
}

struct Working {
    outer: Arc<dyn Host>,
    line: Py<PyAny>,
    /// When Python was last called, and the progress since.
    state: Mutex<(Instant, Option<Report>)>,
}

type Report = (String, u64, u64);

impl Host for Working {
    fn warn(&self, message: &str) -> Result<()> {
        Python::try_attach(|py| in_python(py, || self.line.call_method0(py, "clear")))
            .transpose()?;
        self.outer.warn(message)
    }

    fn check(&self) -> Result<()> {
        let mut state = self.state.lock();
        if state.0.elapsed() < PAUSE {
            return Ok(());
        }
        let (_, report) = std::mem::replace(&mut *state, (Instant::now(), None));
        drop(state);
        if let Some(report) = report {
            Python::try_attach(|py| in_python(py, || self.line.call_method1(py, "show", report)))
                .transpose()?;
        }
        self.outer.check()
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.state.lock().1 = Some((task.into(), done, total));
    }
}
