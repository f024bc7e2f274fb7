//! Waiting for another process, in bounded slices: it may die before it could wake us.

use std::time::{Duration, Instant};

use super::Bell;
use crate::{Error, Result, host};

/// Waits for as long as it takes. After ten seconds, a warning says what for.
pub const FOREVER: Duration = Duration::MAX;

const FIRST_SLICE: Duration = Duration::from_micros(20);
const LONGEST_SLICE: Duration = Duration::from_millis(5);
/// A listener's first slice covers a ring that crossed with its last look. Later ones only cover
/// a ringer's death, and what does not ring.
const FIRST_LISTEN: Duration = Duration::from_micros(500);
const LONGEST_LISTEN: Duration = Duration::from_millis(50);
/// After a ring that was not enough, a listener rests, or it would cost a writer a system call at
/// every step.
const LONGEST_REST: Duration = Duration::from_micros(200);
const WARN_AFTER_SECONDS: u64 = 10;

/// One wait. It reads no clock until it first has to pause.
pub(crate) struct Wait {
    timeout: Duration,
    since: Option<Instant>,
    warned: bool,
    /// The bell's value when it began to listen, and its next slice.
    listening: Option<(u32, Duration)>,
}

impl Wait {
    #[inline]
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, since: None, warned: false, listening: None }
    }

    /// Sleeps for a slice. `obstacle` makes the error that says what is waited for, and is called
    /// only when the wait ends or warns.
    #[cold]
    pub fn pause(&mut self, obstacle: impl FnOnce() -> Error) -> Result<()> {
        let (waited, host) = (self.waited(obstacle)?, host::current());
        host.sleep((waited / 4).clamp(FIRST_SLICE, LONGEST_SLICE).min(self.timeout - waited));
        host.check()
    }

    /// Like [`Self::pause`], but a ring of `bell` ends the slice. The first call only begins to
    /// listen, so that the caller looks once more before it sleeps.
    #[cold]
    pub fn listen(&mut self, bell: Bell<'_>, obstacle: impl FnOnce() -> Error) -> Result<()> {
        let (waited, host) = (self.waited(obstacle)?, host::current());
        let left = self.timeout - waited;
        let (longest, rest) = match bell.is_reliable {
            true => (LONGEST_LISTEN, LONGEST_REST),
            false => (LONGEST_SLICE, LONGEST_SLICE),
        };
        self.listening = Some(match self.listening {
            Some((value, slice)) if !bell.has_rung(value) => {
                host.block(&|| bell.sleep(value, slice.min(left)));
                (value, (4 * slice).min(longest))
            }
            rung => {
                if rung.is_some() {
                    host.sleep((waited / 4).clamp(FIRST_SLICE, rest).min(left));
                }
                (bell.listen(), FIRST_LISTEN)
            }
        });
        host.check()
    }

    /// The time since the first pause. Fails once that is the timeout, and warns of a long wait.
    fn waited(&mut self, obstacle: impl FnOnce() -> Error) -> Result<Duration> {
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
        if self.timeout == FOREVER && waited.as_secs() >= WARN_AFTER_SECONDS && !self.warned {
            self.warned = true;
            host::warn(&format!("still waiting after {WARN_AFTER_SECONDS} s: {}", obstacle()))?;
        }
        Ok(waited)
    }
}
