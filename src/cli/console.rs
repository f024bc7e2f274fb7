//! The terminal and the signals: reports, warnings, the progress bar, and being asked to stop.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::text::safe;
use crate::{Buffer, Error, Host, Result};

/// Work that ends sooner shows no bar.
const QUIET: Duration = Duration::from_millis(300);
/// Signals this close together are one request: `timeout` signals its child and then its group.
const ECHO: Duration = Duration::from_millis(100);

struct Task {
    name: String,
    began: Instant,
    bar: Option<ProgressBar>,
}

impl Drop for Task {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

pub(super) struct Console {
    pub json: bool,
    signalled: Arc<AtomicBool>,
    /// A buffer whose removal stops the work, as a signal does.
    followed: Mutex<Option<Buffer>>,
    task: Mutex<Option<Task>>,
}

impl Console {
    pub fn new(json: bool) -> Result<Arc<Self>> {
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM].into_iter().chain(is_heeded(SIGHUP).then_some(SIGHUP)) {
            signal_hook::flag::register(signal, signalled.clone())
                .map_err(|error| Error::io("cannot handle signals", error))?;
        }
        Ok(Arc::new(Self { json, signalled, followed: Mutex::default(), task: Mutex::default() }))
    }

    /// Prints `value` as JSON or else `text`, unless that is empty.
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
        self.task.lock().take();
    }

    /// Runs `work` until a signal comes or `buffer` is removed. The next signal stops what follows.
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

/// JSON with no control character in it, not even those that the format lets stand.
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
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (signal - 1) & 1 == 0)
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

    fn progress(&self, name: &str, done: u64, total: u64) {
        let mut task = self.task.lock();
        task.take_if(|task| task.name != name);
        let task = task.get_or_insert_with(|| Task {
            name: name.into(),
            began: Instant::now(),
            bar: None,
        });
        if task.began.elapsed() >= QUIET {
            let bar = task.bar.get_or_insert_with(|| {
                let template =
                    "{wide_msg} {bar:24} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
                let style = ProgressStyle::with_template(template).expect("the template is valid");
                ProgressBar::new(total)
                    .with_style(style)
                    .with_message(safe(name))
                    .with_position(done)
            });
            bar.set_position(done);
        }
    }
}
