//! Waiting for another process, in bounded slices: it may die before it could wake us.

use std::time::{Duration, Instant};

use crate::{Error, Result, host};

/// Waits for as long as it takes. After ten seconds, a warning says what for.
pub const FOREVER: Duration = Duration::MAX;

const FIRST_SLICE: Duration = Duration::from_micros(20);
const LONGEST_SLICE: Duration = Duration::from_millis(5);
const WARN_AFTER_SECONDS: u64 = 10;

/// One wait. It reads no clock until it first has to pause.
pub(crate) struct Wait {
    timeout: Duration,
    since: Option<Instant>,
    warned: bool,
}

impl Wait {
    #[inline]
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, since: None, warned: false }
    }

    /// Sleeps for a slice. `obstacle` makes the error that says what is waited for, and is called
    /// only when the wait ends or warns.
    #[cold]
    pub fn pause(&mut self, obstacle: impl FnOnce() -> Error) -> Result<()> {
        if self.timeout.is_zero() {
            return Err(obstacle());
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited >= self.timeout {
            return Err(Error::Timeout(format!(
                "gave up after {:?}: {}",
                self.timeout,
                obstacle()
            )));
        }
        let host = host::current();
        if self.timeout == FOREVER && waited.as_secs() >= WARN_AFTER_SECONDS && !self.warned {
            self.warned = true;
            host.warn(&format!("still waiting after {WARN_AFTER_SECONDS} s: {}", obstacle()))?;
        }
        host.sleep((waited / 4).clamp(FIRST_SLICE, LONGEST_SLICE).min(self.timeout - waited));
        host.check()
    }
}
