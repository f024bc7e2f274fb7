//! How waits and long work talk to the program around them.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::Result;

/// Receives warnings and progress, and can interrupt any wait or long piece of work.
///
/// Without one, warnings go to standard error and nothing is interrupted.
pub trait Host: Send + Sync {
    /// Reports something that the user should know. An error ends the call that warned.
    fn warn(&self, message: &str) -> Result<()> {
        eprintln!("stepring: warning: {message}");
        Ok(())
    }

    /// Called often during waits and long work. An error ends that work cleanly.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Says that `done` of `total` bytes of `task` are finished.
    fn progress(&self, task: &str, done: u64, total: u64) {
        let _ = (task, done, total);
    }

    /// Whether nothing of the program can run while this thread waits. If so, the host first frees
    /// what is unreachable, since that may end the wait.
    fn is_only_thread(&self) -> bool {
        false
    }

    /// Sleeps for one short slice of a wait.
    fn sleep(&self, slice: Duration) {
        self.block(&|| std::thread::sleep(slice));
    }

    /// Runs `sleep`, which blocks for one short slice of a wait, or until another process wakes it.
    fn block(&self, sleep: &(dyn Fn() + Sync)) {
        sleep();
    }
}

struct DefaultHost;

impl Host for DefaultHost {}

static PROCESS: OnceLock<Arc<dyn Host>> = OnceLock::new();

thread_local! {
    static THREAD: RefCell<Option<Arc<dyn Host>>> = const { RefCell::new(None) };
}

/// Sets the host of every thread that has none of its own. Only the first call counts.
#[cfg(feature = "python")]
pub(crate) fn set_default(host: Arc<dyn Host>) {
    let _ = PROCESS.set(host);
}

/// Runs `work` with `host` as this thread's [`Host`].
pub fn with_host<T>(host: Arc<dyn Host>, work: impl FnOnce() -> T) -> T {
    struct RestoreHost(Option<Arc<dyn Host>>);
    impl Drop for RestoreHost {
        fn drop(&mut self) {
            THREAD.set(self.0.take());
        }
    }
    let _restore = RestoreHost(THREAD.replace(Some(host)));
    work()
}

/// Runs `work`, which nothing may interrupt.
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    with_host(Arc::new(DefaultHost), work)
}

/// This thread's host.
pub(crate) fn current() -> Arc<dyn Host> {
    THREAD
        .with_borrow(Clone::clone)
        .or_else(|| PROCESS.get().cloned())
        .unwrap_or_else(|| Arc::new(DefaultHost))
}

pub(crate) fn warn(message: &str) -> Result<()> {
    current().warn(message)
}

pub(crate) fn check() -> Result<()> {
    current().check()
}

/// Reports progress in bytes, and gives the host its chance to interrupt.
pub(crate) fn progress(task: &str, done: u64, total: u64) -> Result<()> {
    let host = current();
    host.progress(task, done, total);
    host.check()
}

/// Lets the host interrupt a long loop, and run its other threads now and then.
pub(crate) struct Checkpoints {
    bytes: usize,
    yielded: Option<Instant>,
}

impl Checkpoints {
    const BYTES: usize = 4 << 20;
    /// How often other threads get a turn. Getting Python's GIL back from a busy one takes 5 ms.
    const TURN: Duration = Duration::from_millis(50);

    #[inline]
    pub fn new() -> Self {
        Self { bytes: 0, yielded: None }
    }

    /// Counts work that took as long as copying so many bytes, and asks the host when it adds up.
    #[inline]
    pub fn after(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes < Self::BYTES { Ok(()) } else { self.check() }
    }

    #[cold]
    fn check(&mut self) -> Result<()> {
        let host = current();
        if self.yielded.get_or_insert_with(Instant::now).elapsed() >= Self::TURN {
            host.sleep(Duration::ZERO);
            self.yielded = None;
        }
        self.bytes = 0;
        host.check()
    }
}
