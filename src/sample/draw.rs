//! A draw, stage by stage: choose, plan, gather, validate, derive, commit.

use std::time::Duration;

use super::commit::MANY_STEPS;
use super::derive::sum_returns;
use super::gather::{Destination, gather};
use super::output::OutputColumn;
use super::plan::{Plan, check_size};
use super::validate::until_whole;
use super::waiting::wait_for_data;
use crate::batch::memory;
use crate::error::ensure;
use crate::lane::Pins;
use crate::{Batch, Error, Lease, Result, Sampler, host};

/// A batch and the number of its pass, or none if there is no batch to give.
pub(super) type Drawn = Result<Option<(Batch, u64)>>;

/// When a draw is counted against the rate limit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Payment {
    /// Between the plan and the gather, so that a sampler that is ahead copies nothing.
    Now,
    /// When the batch is delivered.
    OnDelivery,
}

impl Sampler {
    /// Draws `n` items now, or fails with [`NotEnoughData`](crate::Error::NotEnoughData).
    pub fn sample(&mut self, n: usize) -> Result<Batch> {
        let mut batch = Batch::new();
        self.sample_into(n, &mut batch, Duration::ZERO)?;
        Ok(batch)
    }

    /// Draws `n` items into `out`, reusing its columns where they fit.
    pub fn sample_into(&mut self, n: usize, out: &mut Batch, timeout: Duration) -> Result<()> {
        wait_for_data(timeout, || self.try_draw(n, out, timeout, None)).map(drop)
    }

    /// Batches of `n`, without end or, with [`Epochs`](crate::Epochs), until a pass ends.
    pub fn batches(&mut self, n: usize, timeout: Duration) -> Batches<'_> {
        Batches { sampler: self, n, timeout, pass: None }
    }

    /// Draws `n` items without copying them.
    pub fn lease(&mut self, n: usize, timeout: Duration) -> Result<Lease> {
        wait_for_data(timeout, || self.try_lease(n, timeout))
    }

    /// Tries once to draw into `destination`, for a caller that would wait up to `timeout`. Gives
    /// the pass that the batch belongs to. If `pass` is given and has ended, there is no batch.
    #[inline]
    pub(crate) fn try_draw(
        &mut self,
        n: usize,
        destination: &mut dyn Destination,
        timeout: Duration,
        pass: Option<u64>,
    ) -> Result<Option<u64>> {
        self.check_wait(n, timeout)?;
        if self.options.takes() {
            let outputs = self.outputs.clone();
            return self.commit(n, |it| it.take(n, &outputs, destination, false).map(|_| Some(0)));
        }
        self.commit(n, |sampler| sampler.fill(n, destination, pass, Payment::Now))
    }

    /// Tries once to lease `n` items, for a caller that would wait up to `timeout`.
    pub(crate) fn try_lease(&mut self, n: usize, timeout: Duration) -> Result<Lease> {
        self.check_wait(n, timeout)?;
        let (values, outputs) = (self.pool.values.clone(), self.outputs.clone());
        let copies = outputs.iter().filter(|output| output.in_place(&values).is_none());
        let copies: Vec<_> = copies.cloned().collect();
        self.commit(n, |sampler| {
            let mut copied = Batch::new();
            let pins = sampler.take(n, &copies, &mut copied, true)?.expect("a lease has pins");
            // The lease keeps the plan, but the commit still needs the picks.
            let mut plan = std::mem::take(&mut sampler.plan);
            sampler.plan.picks = std::mem::take(&mut plan.picks);
            Ok(Lease { pins, values: values.clone(), plan, outputs: outputs.clone(), copied })
        })
    }

    /// Fails if the caller would wait for `n` items, and no buffer of this size could give them.
    #[inline]
    fn check_wait(&self, n: usize, timeout: Duration) -> Result<()> {
        let may_end = timeout.is_zero() || self.options.allows_short_batches();
        if may_end { Ok(()) } else { self.check_room(n) }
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

    /// Runs every stage but the commit, and again if a writer overwrote the rows meanwhile.
    #[inline]
    pub(super) fn fill(
        &mut self,
        n: usize,
        destination: &mut dyn Destination,
        pass: Option<u64>,
        payment: Payment,
    ) -> Result<Option<u64>> {
        let (lanes, outputs) = (self.pool.lanes.clone(), self.outputs.clone());
        until_whole(&lanes, |pins| {
            let is_pinned = pins.is_some();
            let pass = match self.choose(n, pass) {
                // Rows that were being overwritten may have hidden items.
                Err(Error::NotEnoughData(_)) if !is_pinned && !self.pool.is_intact() => {
                    return Ok(None);
                }
                Ok(None) => return Ok(Some(None)),
                chosen => chosen?,
            };
            self.plan_rows(pins, payment)?;
            match self.gather_and_derive(&outputs, destination, is_pinned) {
                Err(error) if !is_pinned && self.plan.explains(&error, &self.pool.lanes) => {
                    Ok(None)
                }
                is_whole => Ok(is_whole?.then_some(pass)),
            }
        })
    }

    /// Chooses the items, and gives their pass: none if `pass` has ended.
    pub(super) fn choose(&mut self, n: usize, pass: Option<u64>) -> Result<Option<u64>> {
        self.plan.picks.clear();
        self.pool.is_short = false;
        let is_exact = !self.options.allows_short_batches();
        let length = self.pool.rule.length().filter(|_| is_exact).unwrap_or(1);
        check_size((n as u64).saturating_mul(length))?;
        if n == 0 {
            return Ok(pass.or(Some(0)));
        }
        self.pool.begin_draw()?;
        let chosen = self.chooser.choose(&mut self.pool, n, pass, &mut self.plan);
        self.pool.is_short = matches!(chosen, Err(Error::NotEnoughData(_)));
        self.pool.check_episodes_fit().and(chosen)
    }

    /// Plans the rows of the chosen items, and narrows `pins` to them.
    pub(super) fn plan_rows(&mut self, pins: Option<&mut Pins>, payment: Payment) -> Result<()> {
        let Self { pool, chooser, plan, .. } = self;
        plan.lay_out(pool)?;
        if let Some(relabeller) = &mut self.relabeller {
            relabeller.choose(pool, plan, &mut chooser.now.generator)?;
        }
        chooser.note_plan(pool, plan);
        pins.into_iter().for_each(|pins| plan.keep_pinned(pins));
        self.check_interrupt()?;
        if payment == Payment::Now { self.pay(self.plan.items, false) } else { Ok(()) }
    }

    /// Gathers, validates and derives. False if the rows were not whole.
    #[inline]
    pub(super) fn gather_and_derive(
        &mut self,
        outputs: &[OutputColumn],
        destination: &mut dyn Destination,
        is_pinned: bool,
    ) -> Result<bool> {
        let Self { pool, plan, relabeller, .. } = self;
        let validate = |plan: &Plan| is_pinned || plan.was_intact(&pool.lanes);
        if let Some(relabeller) = relabeller
            && !relabeller.find_ends(pool, plan, outputs, validate)?
        {
            return Ok(false);
        }
        let rewards = gather(&pool.values, plan, outputs, destination)?;
        let goals = relabeller.as_ref().map(|it| it.gather_goals(pool, plan, outputs, destination));
        let goals = goals.transpose()?.flatten();
        if !validate(plan) {
            return self.check_interrupt().map(|()| false);
        }
        sum_returns(&pool.lanes.schema, plan, outputs, &rewards, destination);
        if let Some((relabeller, (at, goals))) = relabeller.as_ref().zip(goals) {
            relabeller.put_rewards(&goals, &outputs[at], destination.column(at))?;
        }
        self.check_interrupt().map(|()| true)
    }

    #[inline]
    fn check_interrupt(&self) -> Result<()> {
        if self.plan.steps() > MANY_STEPS { host::check() } else { Ok(()) }
    }

    /// Draws up to `n` more items for the newest undelivered batch. None if `pass` has ended.
    pub(super) fn draw_undelivered(&mut self, n: usize, pass: Option<u64>) -> Drawn {
        let mut batch = Batch::new();
        let drawn = self.advance(n, |sampler| {
            let pass = sampler.fill(n, &mut batch, pass, Payment::OnDelivery)?;
            if let Some(newest) = sampler.undelivered.back_mut() {
                if sampler.pool.filter.uses.is_some() {
                    memory::reserve(&mut newest.picks, sampler.plan.picks.len())?;
                    newest.picks.extend(&sampler.plan.picks);
                }
                newest.items += sampler.plan.picks.len();
            }
            Ok(pass)
        });
        self.trim();
        Ok(drawn?.map(|pass| (batch, pass)))
    }
}

/// The iterator of [`Sampler::batches`].
#[derive(Debug)]
pub struct Batches<'a> {
    sampler: &'a mut Sampler,
    n: usize,
    timeout: Duration,
    pass: Option<u64>,
}

impl Batches<'_> {
    /// The sampler, for updating priorities between batches.
    pub fn sampler(&mut self) -> &mut Sampler {
        self.sampler
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut batch = Batch::new();
        let attempt = || self.sampler.try_draw(self.n, &mut batch, self.timeout, self.pass);
        let pass = wait_for_data(self.timeout, attempt).transpose()?;
        Some(pass.map(|pass| self.pass = Some(pass)).map(|()| batch))
    }
}
