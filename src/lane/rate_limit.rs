//! The rate limit: one shared balance, which writers raise and samplers spend.
//!
//! Writers wait while the balance is above the tolerance, and samplers while it is below minus the
//! tolerance, so both sides never wait at once. Each waits only while a lock shows that the other
//! side is alive.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Lanes;
use crate::error::ensure;
use crate::segment::{Locks, Token, Wait, kill_point, thread_mark};
use crate::{Error, Result};

/// Keeps the items drawn near a multiple of the steps written, over all processes.
///
/// It holds from a sampler's first batch until the last such sampler is gone. Writers wait when
/// they are ahead; a sampler that is ahead has too little data, unless no writer is alive.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RateLimit {
    /// Items drawn for each step written.
    pub samples_per_insert: f64,
    /// By how many items either side may run ahead.
    pub tolerance: f64,
    /// If false, only samplers are held back, and they may later draw all that they are owed.
    pub writers_wait: bool,
}

impl RateLimit {
    /// A limit with these two figures, both of which must be positive.
    pub fn new(samples_per_insert: f64, tolerance: f64) -> Self {
        Self { samples_per_insert, tolerance, writers_wait: true }
    }

    /// Says whether writers wait when they are ahead, as they do by default. A robot's must not.
    #[must_use]
    pub fn writers_wait(self, writers_wait: bool) -> Self {
        Self { writers_wait, ..self }
    }

    /// The tolerance as the control block has it, with `writers_wait` as its sign.
    fn signed_tolerance(self) -> f64 {
        if self.writers_wait { self.tolerance } else { -self.tolerance }
    }
}

fn load(word: &AtomicU64) -> f64 {
    f64::from_bits(word.load(Relaxed))
}

impl Lanes {
    #[inline]
    pub fn is_rate_limited(&self) -> bool {
        self.control().rate_ratio.load(Relaxed) != 0
    }

    /// Whether a rate limit can make writers wait.
    #[cfg(feature = "cli")]
    pub fn limits_writers(&self) -> bool {
        self.is_rate_limited() && self.rate_limit().writers_wait
    }

    fn rate_limit(&self) -> RateLimit {
        let (ratio, tolerance) = (&self.control().rate_ratio, load(&self.control().rate_tolerance));
        RateLimit::new(load(ratio), tolerance.abs()).writers_wait(tolerance > 0.0)
    }

    fn change_balance(&self, change: impl Fn(f64) -> Option<f64>) -> bool {
        let change = |bits| change(f64::from_bits(bits)).map(f64::to_bits);
        self.control().rate_balance.fetch_update(Relaxed, Relaxed, change).is_ok()
    }

    /// Waits until the rate limit, if there is one, lets a writer add `steps`.
    #[inline]
    pub fn admit(&self, steps: usize, locks: &Locks, wait: &mut Wait) -> Result<()> {
        if self.is_rate_limited() { self.admit_limited(steps, locks, wait) } else { Ok(()) }
    }

    fn admit_limited(&self, steps: usize, locks: &Locks, wait: &mut Wait) -> Result<()> {
        loop {
            let RateLimit { samples_per_insert, tolerance, writers_wait } = self.rate_limit();
            let earned = samples_per_insert * steps as f64;
            let admitted =
                |balance| (balance < tolerance || !writers_wait).then_some(balance + earned);
            if samples_per_insert == 0.0 || self.change_balance(admitted) {
                return Ok(());
            }
            self.segment.ensure_owner()?;
            if locks.try_lock(&Token::RateLimit)? {
                kill_point("lift.locked");
                self.control().rate_ratio.store(0, Relaxed);
                locks.unlock(&Token::RateLimit);
                return Ok(());
            }
            // If the lock is held exclusively, no sampler shares it. Another writer is lifting the
            // limit, and may have been stopped, so this one does not wait.
            if self.segment.is_held_alone(&Token::RateLimit)? {
                return Ok(());
            }
            let ahead = |remedy: &str| {
                Error::Timeout(format!(
                    "the writers of {} are ahead of its rate limit of {samples_per_insert} samples per \
                 insert{remedy}",
                    self.location()
                ))
            };
            if self.control().rate_thread.load(Relaxed) == thread_mark() {
                return Err(ahead(", and this thread is the one that samples; sample first"));
            }
            wait.listen(self.room_bell(), || ahead("; let the learner sample, or end it"))?;
        }
    }
}

/// A sampler's side of a rate limit.
pub(crate) struct RateLimiter {
    limit: RateLimit,
    /// Shares [`Token::RateLimit`] from the first batch on.
    locks: Option<Locks>,
    /// What was paid for a batch that is not yet handed out.
    paid: f64,
    /// The items of the last batch, if it was refused.
    refused: Option<usize>,
}

impl RateLimiter {
    pub fn new(limit: RateLimit) -> Result<Self> {
        let RateLimit { samples_per_insert, tolerance, .. } = limit;
        ensure!(
            [samples_per_insert, tolerance].iter().all(|it| it.is_finite() && *it > 0.0),
            Schema,
            "a rate limit of {samples_per_insert} samples per insert, with a tolerance of \
             {tolerance}, makes no sense; both must be positive"
        );
        Ok(Self { limit, locks: None, paid: 0.0, refused: None })
    }

    /// Once writers wait at the tolerance, a batch of any size must pass, or both sides would wait.
    fn affords(&self, balance: f64, items: usize) -> bool {
        balance - items as f64 >= -self.limit.tolerance || balance >= self.limit.tolerance
    }

    /// Pays for `items`, or says that the sampler is ahead. A batch that is gathered again has
    /// paid already, and keeps its turn.
    pub fn spend(&mut self, lanes: &Arc<Lanes>, items: usize, may_overdraw: bool) -> Result<()> {
        self.join(lanes)?;
        let (is_certain, due) = (may_overdraw || self.paid > 0.0, items as f64 - self.paid);
        let paid = lanes.change_balance(|balance| {
            (is_certain || self.affords(balance, items)).then_some(balance - due)
        });
        self.paid = if paid { items as f64 } else { 0.0 };
        kill_point("rate.spent");
        if paid {
            lanes.room_bell().ring();
        }
        let outcome = self.check_paid(lanes, items, paid);
        self.refused = outcome.is_err().then_some(items);
        outcome
    }

    /// Fails if the last batch was refused, and one of up to `items` would be refused again.
    pub fn check_again(&self, lanes: &Arc<Lanes>, items: usize) -> Result<()> {
        let Some(items) = self.refused.map(|refused| refused.min(items)) else { return Ok(()) };
        let balance = load(&lanes.control().rate_balance);
        self.check_paid(lanes, items, items == 0 || self.affords(balance, items))
    }

    /// Fails unless `items` were paid for. Without a live writer, nothing has to be paid.
    fn check_paid(&self, lanes: &Arc<Lanes>, items: usize, paid: bool) -> Result<()> {
        if paid || !lanes.segment.is_held(&Token::WRITERS)? {
            return Ok(());
        }
        lanes.segment.ensure_owner()?;
        let (lanes, samples_per_insert) = (lanes.clone(), self.limit.samples_per_insert);
        Err(Error::shortage(items, 0, move || {
            format!(
                "the samplers of {} are ahead of its rate limit of {samples_per_insert} samples \
             per insert; wait for the writers by giving a timeout",
                lanes.location()
            )
        }))
    }

    /// Takes back the payment for a batch that was not handed out after all.
    pub fn refund(&mut self, lanes: &Lanes) {
        let paid = std::mem::take(&mut self.paid);
        lanes.change_balance(|balance| (paid > 0.0).then_some(balance + paid));
    }

    /// Notes that the batch that was paid for is handed out, so that it cannot be refunded.
    pub fn settle(&mut self) {
        self.paid = 0.0;
    }

    /// Lets the writers go on when there is too little to draw, as only they can change that.
    pub fn forgive(&self, lanes: &Lanes) {
        if self.locks.is_some() && self.limit.writers_wait {
            lanes.change_balance(|balance| (balance >= self.limit.tolerance).then_some(0.0));
        }
    }

    fn join(&mut self, lanes: &Lanes) -> Result<()> {
        let control = lanes.control();
        if !self.locks.as_ref().is_some_and(Locks::is_ours) {
            let locks = lanes.segment.locks()?;
            if locks.try_lock(&Token::RateLimit)? {
                kill_point("rate.alone");
                control.rate_balance.store(0, Relaxed);
                control.rate_ratio.store(0, Relaxed);
            }
            // Somebody else holds the lock exclusively for a moment. The next draw tries again.
            if !locks.try_share(&Token::RateLimit)? {
                return Ok(());
            }
            if control.rate_ratio.load(Relaxed) == 0 {
                control.rate_tolerance.store(self.limit.signed_tolerance().to_bits(), Relaxed);
                kill_point("rate.half_set");
                control.rate_ratio.store(self.limit.samples_per_insert.to_bits(), Relaxed);
            }
            let shared = lanes.rate_limit();
            ensure!(
                shared == self.limit,
                Schema,
                "another sampler has set {shared:?} on {}; give every sampler the same limit",
                lanes.location()
            );
            self.locks = Some(locks);
        }
        if control.rate_thread.load(Relaxed) != thread_mark() {
            control.rate_thread.store(thread_mark(), Relaxed);
        }
        Ok(())
    }
}
