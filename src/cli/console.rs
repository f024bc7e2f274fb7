//! The terminal and the signals: reports, warnings, the progress bar, and being asked to stop.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use indicatif::ProgressDrawTarget;
use parking_lot::Mutex;
use procfs::FromRead;
use procfs::process::Status;
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::progress::ProgressLine;
use super::text::safe;
use crate::{Buffer, Error, Host, Result};

/// Signals this close together are one request: `timeout` signals its child and then its group.
const ECHO: Duration = Duration::from_millis(100);

/// The [`Host`] of a command, and where its results are printed.
pub(super) struct Console {
    pub json: bool,
    signalled: Arc<AtomicBool>,
    /// A buffer whose removal stops the work, as a signal does.
    followed: Mutex<Option<Buffer>>,
    progress: ProgressLine,
}

impl Console {
    pub fn new(json: bool) -> Result<Arc<Self>> {
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM].into_iter().chain(is_heeded(SIGHUP).then_some(SIGHUP)) {
            signal_hook::flag::register(signal, signalled.clone())
                .map_err(|error| Error::io("cannot handle signals", error))?;
        }
        let progress = ProgressLine::new(Duration::from_millis(300), ProgressDrawTarget::stderr);
        Ok(Arc::new(Self { json, signalled, followed: Mutex::default(), progress }))
    }

    /// Prints `value` under `--json`, and `text` otherwise. An empty text prints nothing.
    pub fn report(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        self.clear();
        let line = if self.json { json(value) } else { text() };
        if line.is_empty() {
            return Ok(());
        }
        writeln!(std::io::stdout(), "{line}").map_err(|error| Error::io("cannot print", error))
    }

    /// Takes the progress bar away.
    pub fn clear(&self) {
        self.progress.clear();
    }

    /// Runs `work` until a signal comes or `buffer` is removed. That signal is then forgotten, so
    /// the command can finish its files, and a second signal stops that too.
    pub fn until_stopped(&self, buffer: &Buffer, work: impl FnOnce() -> Result<()>) -> Result<()> {
        *self.followed.lock() = Some(buffer.clone());
        let ended = work();
        *self.followed.lock() = None;
        if !matches!(ended, Err(Error::Interrupted)) {
            return ended;
        } else if !buffer.lanes.segment().is_published() {
            self.warn(&format!("{} has been removed, so this ends", buffer.location()))?;
        }
        std::thread::sleep(ECHO);
        self.signalled.store(false, Relaxed);
        Ok(())
    }
}

/// JSON with no control character in it, not even those that JSON allows.
fn json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("strings and numbers always serialise");
    let escape = |it: char| match it.is_control() {
        true => format!("\\u{:04x}", u32::from(it)),
        false => it.into(),
    };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text }
}

/// False for a signal that we were started to ignore, as `nohup` does.
fn is_heeded(signal: i32) -> bool {
    Status::from_file("/proc/self/status").is_ok_and(|it| it.sigign >> (signal - 1) & 1 == 0)
}

impl Host for Console {
    fn warn(&self, message: &str) -> Result<()> {
        self.clear();
        let _ = writeln!(std::io::stderr(), "stepring: warning: {}", safe(message));
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let is_removed =
            self.followed.lock().as_ref().is_some_and(|it| !it.lanes.segment().is_published());
        if self.signalled.load(Relaxed) || is_removed { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.progress.show(task, done, total);
    }
}
