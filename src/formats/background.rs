//! Work that recurs until it is stopped, in the caller's thread or in one of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::segment::Generation;
use crate::{Error, Host, Result, host, with_host};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Something that writes a file now and then.
pub(crate) trait Routine {
    /// What was written.
    type Written;

    fn is_due(&mut self) -> bool;

    /// Whether the buffer has ended with its creator, so that nothing new will come.
    fn is_over(&self) -> bool;

    /// Writes the next file, if there is anything to put in it.
    fn write(&mut self) -> Result<Option<Self::Written>>;

    /// Writes whenever that is due, until the host interrupts or all is over. A failure is a warning.
    fn repeat(&mut self, mut report: impl FnMut(Self::Written) -> Result<()>) -> Result<()> {
        let (host, mut tried, mut pause) = (host::current(), Instant::now(), Duration::ZERO);
        while !self.is_over() {
            host.check()?;
            if tried.elapsed() < pause || !self.is_due() {
                // Soon after one file the next may be due as soon: a small ring fills quickly.
                let (least, most) = (Duration::from_millis(1), Duration::from_millis(20));
                host.sleep((tried.elapsed() / 8).clamp(least, most));
                continue;
            }
            pause = match self.write() {
                Ok(written) => written.map_or(Ok(()), &mut report).map(|()| Duration::ZERO)?,
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(error) => {
                    host.warn(&format!(
                        "a file was not written, and will be tried again: {error}"
                    ))?;
                    (2 * pause).clamp(FIRST_RETRY, LONGEST_RETRY)
                }
            };
            tried = Instant::now();
        }
        Ok(())
    }
}

/// The host of a routine's own thread. It passes warnings on, and stops for nothing but its owner.
struct BackgroundHost {
    outer: Arc<dyn Host>,
    stopping: AtomicBool,
}

impl Host for BackgroundHost {
    fn warn(&self, message: &str) -> Result<()> {
        // There is no caller that an error could reach.
        if self.outer.warn(message).is_err() {
            eprintln!("stepring: warning: {message}");
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if self.stopping.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

/// A routine in a thread of its own. Dropping it ends that thread.
pub(super) struct Background<R> {
    thread: Option<JoinHandle<R>>,
    host: Arc<BackgroundHost>,
    generation: Generation,
}

impl<R: Routine + Send + 'static> Background<R> {
    pub fn start(
        name: &str,
        mut routine: R,
        mut report: impl FnMut(R::Written) + Send + 'static,
    ) -> Result<Self> {
        let host =
            Arc::new(BackgroundHost { outer: host::current(), stopping: AtomicBool::new(false) });
        let own = host.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let report = |written| {
                report(written);
                Ok(())
            };
            // Its only error is the interruption.
            let _ = with_host(own, || routine.repeat(report));
            routine
        });
        let thread = thread.map_err(|error| Error::io("cannot start a thread", error))?;
        Ok(Self { thread: Some(thread), host, generation: Generation::now() })
    }
}

impl<R> Background<R> {
    /// False in a forked child.
    pub fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    /// Ends the thread, and gives the routine back.
    pub fn stop(&mut self) -> Result<R> {
        let closed = |why: &str| Error::Closed(why.into());
        let thread = self.thread.take().ok_or_else(|| closed("it has been stopped already"))?;
        if !self.generation.is_current() {
            // A fork has no such thread to join or to detach.
            std::mem::forget(thread);
            return Err(closed("it belongs to the process that this one was forked from"));
        }
        self.host.stopping.store(true, Relaxed);
        thread.join().map_err(|_| closed("its thread has failed"))
    }
}

impl<R> Drop for Background<R> {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
