//! The rate limit: one shared balance, which writers raise and samplers spend.
//!
//! Writers wait at the top of the band and samplers at the bottom, so never both. Each waits only
//! while a lock shows that the other side is alive.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{bail, ensure};
use crate::segment::{Locks, Segment, Token, Wait, kill_point, thread_mark};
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
}

impl RateLimit {
    /// A limit with these two figures, both of which must be positive.
    pub fn new(samples_per_insert: f64, tolerance: f64) -> Self {
        Self { samples_per_insert, tolerance }
    }
}

fn load(word: &AtomicU64) -> f64 {
    f64::from_bits(word.load(Relaxed))
}

impl Segment {
    #[cfg(feature = "cli")]
    pub fn is_rate_limited(&self) -> bool {
        self.control().pace_ratio.load(Relaxed) != 0
    }

    fn rate_limit(&self) -> RateLimit {
        RateLimit::new(load(&self.control().pace_ratio), load(&self.control().pace_tolerance))
    }

    fn change_balance(&self, change: impl Fn(f64) -> Option<f64>) -> bool {
        let change = |bits| change(f64::from_bits(bits)).map(f64::to_bits);
        self.control().pace_balance.fetch_update(Relaxed, Relaxed, change).is_ok()
    }

    /// Waits until the rate limit, if there is one, lets a writer add `steps`.
    #[inline]
    pub fn admit(&self, steps: usize, locks: &Locks, wait: &mut Wait) -> Result<()> {
        let limited = self.control().pace_ratio.load(Relaxed) != 0;
        if limited { self.admit_limited(steps, locks, wait) } else { Ok(()) }
    }

    fn admit_limited(&self, steps: usize, locks: &Locks, wait: &mut Wait) -> Result<()> {
        loop {
            let RateLimit { samples_per_insert, tolerance } = self.rate_limit();
            let earned = samples_per_insert * steps as f64;
            let admitted = |balance| (balance < tolerance).then_some(balance + earned);
            if samples_per_insert == 0.0 || self.change_balance(admitted) {
                return Ok(());
            }
            if locks.try_lock(&Token::Pacing)? {
                kill_point("lift.locked");
                self.control().pace_ratio.store(0, Relaxed);
                locks.unlock(&Token::Pacing);
                return Ok(());
            }
            // No sampler shares it, then. Another writer has it, and may have been stopped.
            if self.is_held_alone(&Token::Pacing)? {
                return Ok(());
            }
            let ahead = format!(
                "the writers of {} are ahead of its rate limit of {samples_per_insert} samples per \
                 insert",
                self.location
            );
            if self.control().pace_thread.load(Relaxed) == thread_mark() {
                bail!(Timeout, "{ahead}, and this thread is the one that samples; sample first");
            }
            wait.pause(Error::Timeout(format!("{ahead}; let the learner sample, or end it")))?;
        }
    }
}

/// A sampler's side of a rate limit.
pub(crate) struct Pacer {
    limit: RateLimit,
    /// Shares [`Token::Pacing`] from the first batch on.
    locks: Option<Locks>,
    /// What was paid for a batch that is not yet handed out.
    paid: f64,
    /// The items of the last batch, if it was refused.
    refused: Option<usize>,
}

impl Pacer {
    pub fn new(limit: RateLimit) -> Result<Self> {
        let RateLimit { samples_per_insert, tolerance } = limit;
        ensure!(
            [samples_per_insert, tolerance].iter().all(|it| it.is_finite() && *it > 0.0),
            Schema,
            "a rate limit of {samples_per_insert} samples per insert, with a tolerance of \
             {tolerance}, makes no sense; both must be positive"
        );
        Ok(Self { limit, locks: None, paid: 0.0, refused: None })
    }

    /// With the writers stopped, even a batch wider than the band must pass.
    fn affords(&self, balance: f64, items: usize) -> bool {
        balance - items as f64 >= -self.limit.tolerance || balance >= self.limit.tolerance
    }

    /// Pays for `items`, or says that the sampler is ahead. A batch that is gathered again has
    /// paid already, and keeps its turn.
    pub fn spend(&mut self, segment: &Segment, items: usize, may_overdraw: bool) -> Result<()> {
        self.join(segment)?;
        let (is_certain, due) = (may_overdraw || self.paid > 0.0, items as f64 - self.paid);
        let paid = segment.change_balance(|balance| {
            (is_certain || self.affords(balance, items)).then_some(balance - due)
        });
        self.paid = if paid { items as f64 } else { 0.0 };
        kill_point("pace.spent");
        let outcome = self.check_paid(segment, paid);
        self.refused = outcome.is_err().then_some(items);
        outcome
    }

    /// Fails if the last batch was refused, and one of up to `items` would be refused again.
    pub fn check_again(&self, segment: &Segment, items: usize) -> Result<()> {
        let Some(items) = self.refused.map(|refused| refused.min(items)) else { return Ok(()) };
        let balance = load(&segment.control().pace_balance);
        self.check_paid(segment, items == 0 || self.affords(balance, items))
    }

    /// Without a live writer, nothing has to be paid.
    fn check_paid(&self, segment: &Segment, paid: bool) -> Result<()> {
        let samples_per_insert = self.limit.samples_per_insert;
        ensure!(
            paid || !segment.is_held(&Token::WRITERS)?,
            NotEnoughData,
            "the samplers of {} are ahead of its rate limit of {samples_per_insert} samples per \
             insert; wait for the writers by giving a timeout",
            segment.location
        );
        Ok(())
    }

    /// Takes back the payment for a batch that was not handed out after all.
    pub fn refund(&mut self, segment: &Segment) {
        let paid = std::mem::take(&mut self.paid);
        segment.change_balance(|balance| (paid > 0.0).then_some(balance + paid));
    }

    /// The batch that was paid for is handed out.
    pub fn settle(&mut self) {
        self.paid = 0.0;
    }

    /// Lets the writers go on when there is too little to draw, as only they can change that.
    pub fn forgive(&self, segment: &Segment) {
        if self.locks.is_some() {
            segment.change_balance(|balance| (balance >= self.limit.tolerance).then_some(0.0));
        }
    }

    fn join(&mut self, segment: &Segment) -> Result<()> {
        let control = segment.control();
        if !self.locks.as_ref().is_some_and(Locks::is_ours) {
            let locks = segment.locks()?;
            if locks.try_lock(&Token::Pacing)? {
                kill_point("pace.alone");
                control.pace_balance.store(0, Relaxed);
                control.pace_ratio.store(0, Relaxed);
            }
            // Somebody else has it alone for a moment. The next draw tries again.
            if !locks.try_share(&Token::Pacing)? {
                return Ok(());
            }
            if control.pace_ratio.load(Relaxed) == 0 {
                control.pace_tolerance.store(self.limit.tolerance.to_bits(), Relaxed);
                kill_point("pace.half_set");
                control.pace_ratio.store(self.limit.samples_per_insert.to_bits(), Relaxed);
            }
            let shared = segment.rate_limit();
            ensure!(
                shared == self.limit,
                Schema,
                "another sampler has set {shared:?} on {}; give every sampler the same limit",
                segment.location
            );
            self.locks = Some(locks);
        }
        if control.pace_thread.load(Relaxed) != thread_mark() {
            control.pace_thread.store(thread_mark(), Relaxed);
        }
        Ok(())
    }
}
