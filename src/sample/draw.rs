//! A draw as a transaction: choose, plan, gather, validate, derive, and one commit.
//!
//! Until the commit nothing of the sampler's has changed but its generator and the rate limit's
//! balance, and a failure puts those back.

use rand::SeedableRng;

use super::Lease;
use super::gather::{Sink, gather};
use super::order::Generator;
use super::output::OutputColumn;
use super::plan::{Plan, check_size};
use super::read::until_whole;
use super::sampler::Sampler;
use crate::error::ensure;
use crate::lane::Pins;
use crate::segment::{Generation, os};
use crate::{Batch, Error, Result, host};

/// A draw of more steps than this is long enough to check for Ctrl-C, and its lists are not kept.
const MANY_STEPS: usize = 1 << 19;

/// When a draw is counted against the rate limit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Payment {
    /// Between the plan and the gather, so that a sampler that is ahead copies nothing.
    Now,
    /// When the batch is delivered.
    OnDelivery,
}

impl Sampler {
    /// Draws into `sink` without waiting, and gives the pass that the batch belongs to. If `pass`
    /// is given and has ended, there is no batch.
    #[inline]
    pub(crate) fn try_draw(
        &mut self,
        n: usize,
        sink: &mut dyn Sink,
        pass: Option<u64>,
    ) -> Result<Option<u64>> {
        self.commit(n, |sampler| sampler.fill(n, sink, pass, Payment::Now))
    }

    /// Leases `n` items without waiting.
    pub(crate) fn try_lease(&mut self, n: usize) -> Result<Lease> {
        let (lanes, outputs) = (self.pool.lanes.clone(), self.outputs.clone());
        let copies = outputs.iter().filter(|output| output.in_place(&self.pool.values).is_none());
        let copies: Vec<_> = copies.cloned().collect();
        self.commit(n, |sampler| {
            let (mut pins, mut copied) = (Pins::new(&lanes)?, Batch::new());
            sampler.plan_items(n, None)?;
            sampler.plan.keep(&mut pins);
            sampler.pay(sampler.picks.len(), false)?;
            sampler.gather(&copies, &mut copied, true)?;
            let plan = std::mem::take(&mut sampler.plan);
            Ok(Lease {
                pins,
                values: sampler.pool.values.clone(),
                plan,
                outputs: outputs.clone(),
                copied,
            })
        })
    }

    /// Fails if no buffer of this size could ever give `n` items, so that a wait would never end.
    pub(crate) fn check_reachable(&self, n: usize) -> Result<()> {
        if self.options.order.allows_short_batches() { Ok(()) } else { self.check_room(n) }
    }

    /// Fails if the lanes have no room for what `n` items, drawn at once, would need.
    pub(super) fn check_room(&self, n: usize) -> Result<()> {
        let most = self.most_items;
        ensure!(
            n as u64 <= most,
            Timeout,
            "{n} items can never be drawn at once: even when {} is full, this sampler has at most \
             {most} to give; draw fewer, or raise the capacity",
            self.pool.lanes.location()
        );
        Ok(())
    }

    /// Runs a draw of `n` that goes straight to the caller.
    #[inline]
    fn commit<T>(&mut self, n: usize, attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        self.rewind();
        self.check_still_ahead(n)?;
        let drawn = self.advance(n, attempt);
        match &drawn {
            Ok(_) => self.settle(self.picks.len()),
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
        let generator = self.generator.clone();
        loop {
            match attempt(self).inspect_err(|_| self.generator = generator.clone()) {
                Err(Error::NotEnoughData(_))
                    if self.pool.is_short && self.pool.cut_abandoned()? => {}
                Ok(drawn) if n > 0 => {
                    self.chooser.accept(&self.pool, &self.picks);
                    return Ok(drawn);
                }
                done => return done,
            }
        }
    }

    /// Without a seed, a forked child must not draw what its parent draws.
    #[inline]
    pub(super) fn reseed_after_fork(&mut self) {
        if self.seeded_in.is_some_and(|generation| !generation.is_current()) {
            self.generator = Generator::seed_from_u64(os::random());
            self.seeded_in = Some(Generation::now());
        }
    }

    /// Chooses and gathers, again if a writer overwrote the rows meanwhile.
    #[inline]
    pub(super) fn fill(
        &mut self,
        n: usize,
        sink: &mut dyn Sink,
        pass: Option<u64>,
        payment: Payment,
    ) -> Result<Option<u64>> {
        let (lanes, outputs) = (self.pool.lanes.clone(), self.outputs.clone());
        until_whole(&lanes, |mut pins| {
            let pass = match self.plan_items(n, pass) {
                // Rows that were being overwritten may have hidden items.
                Err(Error::NotEnoughData(_)) if pins.is_none() && !self.pool.is_intact() => {
                    return Ok(None);
                }
                Ok(None) => return Ok(Some(None)),
                planned => planned?,
            };
            if let Some(pins) = &mut pins {
                self.plan.keep(pins);
            }
            if payment == Payment::Now {
                self.pay(self.picks.len(), false)?;
            }
            Ok(self.gather(&outputs, sink, pins.is_some())?.then_some(pass))
        })
    }

    /// Chooses and lays out the items, and gives their pass: none if `pass` has ended.
    fn plan_items(&mut self, n: usize, pass: Option<u64>) -> Result<Option<u64>> {
        self.picks.clear();
        self.pool.is_short = false;
        let is_exact = !self.options.order.allows_short_batches();
        let length = self.pool.rule.length().filter(|_| is_exact).unwrap_or(1);
        check_size((n as u64).saturating_mul(length))?;
        let mut pass_of_items = pass.unwrap_or(0);
        if n > 0 {
            let Self { pool, generator, picks, plan, .. } = self;
            pool.begin_draw()?;
            let chosen = self.chooser.choose(pool, generator, n, pass, picks, plan);
            pool.is_short = matches!(chosen, Err(Error::NotEnoughData(_)));
            pool.check_episodes_fit()?;
            let Some(pass) = chosen? else { return Ok(None) };
            pass_of_items = pass;
        }
        self.plan.lay_out(&self.pool.lanes, &self.pool.rule, &self.pool.views, &self.picks)?;
        if let Some(relabeller) = &mut self.relabeller {
            relabeller.choose(&self.pool, &self.picks, &mut self.plan, &mut self.generator)?;
        }
        self.chooser.review(&self.pool, &self.picks, &self.plan);
        self.check_interrupt()?;
        Ok(Some(pass_of_items))
    }

    /// Gathers the plan, and says whether its rows were whole.
    #[inline]
    fn gather(
        &mut self,
        outputs: &[OutputColumn],
        sink: &mut dyn Sink,
        is_pinned: bool,
    ) -> Result<bool> {
        let Self { pool, picks, plan, .. } = self;
        let is_whole = |plan: &Plan| is_pinned || plan.was_intact(&pool.lanes);
        let was_whole = match &mut self.relabeller {
            Some(relabeller) => relabeller.gather(pool, picks, plan, outputs, sink, is_whole)?,
            None => gather(&pool.values, plan, outputs, sink).map(|()| is_whole(plan))?,
        };
        self.check_interrupt()?;
        Ok(was_whole)
    }

    #[inline]
    fn check_interrupt(&self) -> Result<()> {
        if self.plan.steps() > MANY_STEPS { host::check() } else { Ok(()) }
    }

    /// Frees the lists of a large draw.
    #[inline]
    pub(super) fn trim(&mut self) {
        if self.picks.capacity().max(self.plan.capacity()) > MANY_STEPS {
            (self.picks, self.plan) = Default::default();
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

    pub(super) fn refund(&mut self) {
        self.limiter.iter_mut().for_each(|limiter| limiter.refund(&self.pool.lanes));
    }

    /// Notes that `items` have reached the caller.
    #[inline]
    pub(super) fn settle(&mut self, items: usize) {
        self.limiter.iter_mut().for_each(|limiter| limiter.settle());
        self.pool.lanes.count_drawn(items);
    }

    /// Releases the writers that this sampler's rate limit holds back, since only they can end a
    /// shortage of data.
    pub(super) fn release_writers(&self) {
        self.limiter.iter().for_each(|limiter| limiter.forgive(&self.pool.lanes));
    }
}
