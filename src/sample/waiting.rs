//! Waiting for data at little cost, however many lanes a try has to look at.

use std::time::{Duration, Instant};

use crate::lane::Lanes;
use crate::segment::Wait;
use crate::{Error, Result, host};

/// A long wait sleeps this many times as long as a try takes.
const SLEEP_FOR_EACH_TRY: u32 = 50;
const LONGEST_REST: Duration = Duration::from_millis(100);
/// [`Wait::pause`] alone sleeps up to this long.
const SHORTEST_REST: Duration = Duration::from_millis(5);
/// A wait for a queue's items shows in its statistics once it is this long.
const SHOWN_AFTER: Duration = Duration::from_millis(2);

/// Repeats `attempt` while there is too little data, for up to `timeout`.
#[inline]
pub(crate) fn wait_for_data<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    match attempt() {
        Err(shortage @ Error::NotEnoughData(_)) if !timeout.is_zero() => {
            keep_trying(timeout, shortage, &mut attempt)
        }
        done => done,
    }
}

#[cold]
fn keep_trying<T>(
    timeout: Duration,
    mut shortage: Error,
    attempt: &mut dyn FnMut() -> Result<T>,
) -> Result<T> {
    let (mut wait, began, mut cheapest) = (Wait::new(timeout), Instant::now(), LONGEST_REST);
    let mut shown = None;
    loop {
        let awaited =
            if let Error::NotEnoughData(it) = &shortage { it.awaited.clone() } else { None };
        match awaited.and_then(|it| it.downcast::<Lanes>().ok()) {
            Some(lanes) => {
                if shown.is_none() && began.elapsed() >= SHOWN_AFTER {
                    shown = Some(lanes.queue().and_then(|queue| queue.show_waiting_sampler()));
                }
                wait.listen(lanes.data_bell(), || shortage)?;
            }
            None => wait.pause(|| shortage)?,
        }
        let rest = rest(cheapest, began.elapsed(), timeout);
        if !rest.is_zero() {
            host::current().sleep(rest);
        }
        let tried = Instant::now();
        match attempt() {
            Err(again @ Error::NotEnoughData(_)) => shortage = again,
            done => return done,
        }
        cheapest = cheapest.min(tried.elapsed());
    }
}

/// How long to sleep on top of [`Wait::pause`]. It is at most a quarter of the time waited so far,
/// so that a short wait stays short.
fn rest(cost: Duration, waited: Duration, timeout: Duration) -> Duration {
    let wanted = (cost * SLEEP_FOR_EACH_TRY).min(LONGEST_REST).min(waited / 4);
    wanted.saturating_sub(SHORTEST_REST).min(timeout.saturating_sub(waited))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_costly_tries_in_a_long_wait_are_spaced_out() {
        let ms = Duration::from_millis;
        assert_eq!(rest(Duration::from_micros(50), ms(9000), Duration::MAX), ms(0));
        assert_eq!(rest(ms(1), ms(10), Duration::MAX), ms(0));
        assert_eq!(rest(ms(1), ms(9000), Duration::MAX), ms(45));
        assert_eq!(rest(ms(1), ms(9000), ms(9002)), ms(2));
    }
}
