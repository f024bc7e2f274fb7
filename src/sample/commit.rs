//! The last stage of a draw: the commit, which makes a draw a transaction.
//!
//! Until the commit nothing of the sampler's has changed but its generator and the rate limit's
//! balance, and a failure puts those back. A batch that a prefetching loop or a mix draws is
//! committed in two parts: the sampler moves past it at once, and can move back until the batch is
//! delivered. Its state, its rate limit and any other draw count only what was delivered.

use std::sync::Arc;

use rand::SeedableRng;

use super::choose::Generator;
use super::plan::Plan;
use super::sampler::UndeliveredBatch;
use crate::segment::{Generation, os};
use crate::{Error, Result, Sampler};

/// A draw of more steps than this is long enough to check for Ctrl-C, and its lists are not kept.
pub(super) const MANY_STEPS: usize = 1 << 19;

impl Sampler {
    /// Runs `attempt`, a draw of `n` that goes straight to the caller, and commits or undoes it.
    #[inline]
    pub(super) fn commit<T>(
        &mut self,
        n: usize,
        attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.rewind();
        self.check_still_ahead(n)?;
        let drawn = self.advance(n, attempt);
        match &drawn {
            Ok(_) => self.settle(self.plan.picks.len()),
            Err(_) => self.refund(),
        }
        if self.pool.is_short {
            self.release_writers();
        }
        self.trim();
        drawn
    }

    /// Runs `attempt`. Only if it succeeds does the sampler move past the items that it chose.
    #[inline]
    pub(super) fn advance<T>(
        &mut self,
        n: usize,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.reseed_after_fork();
        let generator = self.chooser.now.generator.clone();
        loop {
            match attempt(self).inspect_err(|_| self.chooser.now.generator = generator.clone()) {
                // Ending a dead writer's episode may complete the items that were lacking.
                Err(Error::NotEnoughData(_))
                    if self.pool.is_short && self.pool.cut_abandoned()? => {}
                Err(shortage @ Error::NotEnoughData(_)) => {
                    return self.pool.lanes.segment().ensure_owner().and(Err(shortage));
                }
                Ok(drawn) if n > 0 => {
                    self.chooser.commit(&mut self.pool, &self.plan.picks);
                    return Ok(drawn);
                }
                done => return done,
            }
        }
    }

    /// Begins an undelivered batch, with no items.
    pub(super) fn begin_undelivered(&mut self) {
        self.reseed_after_fork();
        let before = self.chooser.now.clone();
        self.undelivered.push_back(UndeliveredBatch { before, picks: Vec::new(), items: 0 });
    }

    /// Without a seed, a forked child must not draw what its parent draws.
    #[inline]
    fn reseed_after_fork(&mut self) {
        if self.seeded_in.is_some_and(|generation| !generation.is_current()) {
            self.chooser.now.generator = Generator::seed_from_u64(os::random());
            self.seeded_in = Some(Generation::now());
        }
    }

    /// Frees the lists of a large draw.
    #[inline]
    pub(super) fn trim(&mut self) {
        if self.plan.capacity() > MANY_STEPS {
            self.plan = Plan::default();
            self.chooser.trim();
            self.relabeller.iter_mut().for_each(|relabeller| relabeller.trim());
        }
    }

    /// Fails, before any work, if the rate limit refused the last batch and would refuse this one.
    pub(super) fn check_still_ahead(&self, n: usize) -> Result<()> {
        self.limiter.as_ref().map_or(Ok(()), |limiter| limiter.check_again(&self.pool.lanes, n))
    }

    /// Pays the rate limit for `items`, in place of any payment that is not yet settled.
    #[inline]
    pub(super) fn pay(&mut self, items: usize, may_overdraw: bool) -> Result<()> {
        let limiter = self.limiter.as_mut().filter(|_| items > 0);
        limiter.map_or(Ok(()), |limiter| limiter.spend(&self.pool.lanes, items, may_overdraw))
    }

    fn refund(&mut self) {
        self.limiter.iter_mut().for_each(|limiter| limiter.refund(&self.pool.lanes));
    }

    /// Notes that `items` have reached the caller.
    #[inline]
    fn settle(&mut self, items: usize) {
        self.limiter.iter_mut().for_each(|limiter| limiter.settle());
        self.pool.lanes.count_drawn(items);
    }

    /// Releases the writers that this sampler's rate limit holds back, since only they can end a
    /// shortage of data.
    pub(super) fn release_writers(&self) {
        self.limiter.iter().for_each(|limiter| limiter.forgive(&self.pool.lanes));
    }
}

/// Commits the oldest undelivered batch of each sampler, or of none if a rate limit refuses one.
/// False, and none is committed, if another consumer of a queue has taken items first.
pub(super) fn deliver_oldest(samplers: &mut [&mut Sampler]) -> Result<bool> {
    let items = |sampler: &Sampler| sampler.undelivered.front().map_or(0, |it| it.items);
    for at in 0..samplers.len() {
        // A buffer's balance decides once for the whole batch. Otherwise a batch larger than
        // twice the tolerance could never pass.
        let has_paid = samplers[..at].iter().any(|other| {
            let is_limited = other.limiter.is_some() && items(other) > 0;
            is_limited && Arc::ptr_eq(&other.pool.lanes, &samplers[at].pool.lanes)
        });
        let items = items(samplers[at]);
        if let Err(error) = samplers[at].pay(items, has_paid) {
            samplers.iter_mut().for_each(|sampler| sampler.refund());
            return Err(error);
        }
    }
    // Only one of them can take from a queue, and that cannot be undone, so it comes last.
    let taker = samplers.iter_mut().find(|it| it.options.takes() && items(it) > 0);
    if let taken @ (Ok(false) | Err(_)) =
        taker.map_or(Ok(true), |it| it.chooser.take(&it.pool.lanes))
    {
        samplers.iter_mut().for_each(|sampler| sampler.refund());
        return taken;
    }
    for sampler in samplers {
        sampler.settle(items(sampler));
        sampler.undelivered.pop_front();
    }
    Ok(true)
}
