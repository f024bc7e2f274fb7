//! The sampler: choose, plan, gather, check.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rand::SeedableRng;
use serde::{Deserialize, Serialize};

use super::gather::{Sink, gather};
use super::hindsight::Relabeller;
use super::order::{Chooser, Generator, Position, check_exponent};
use super::output::{Output, of_sampler};
use super::plan::{Plan, check_size};
use super::pool::{Pick, Pool};
use super::read::until_whole;
use super::rule::Rule;
use super::{Feedback, Lease, Order, SamplerOptions};
use crate::error::bail;
use crate::lane::{Pacer, Pins};
use crate::schema::top_key;
use crate::segment::{Generation, Wait, os};
use crate::{Batch, Error, Result, Value};

/// Draws batches from a buffer, while other threads and processes write to it.
///
/// Every draw takes a timeout. With [`Duration::ZERO`], too little data is
/// [`Error::NotEnoughData`] at once; otherwise it is waited for, up to [`Error::Timeout`].
pub struct Sampler {
    pub(crate) options: SamplerOptions,
    pub(crate) outputs: Arc<[Output]>,
    pub(crate) feedback: Feedback,
    pool: Pool,
    chooser: Chooser,
    relabeller: Option<Relabeller>,
    generator: Generator,
    /// As it was before the last draw.
    generator_before: Generator,
    /// Where the generator was seeded, if not by the user.
    seeded_in: Option<Generation>,
    pacer: Option<Pacer>,
    picks: Vec<Pick>,
    plan: Plan,
}

/// A sampler's generator and position, to carry over a restart in any `serde` format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplerState {
    generator: Generator,
    order: Position,
    policy_version: Option<i64>,
}

/// What a sampler has to draw from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supply {
    pub items: u64,
    /// The sum of priority^alpha over them; their number in an order without priorities.
    pub mass: f64,
    /// The least priority^alpha, where weights are normalised over the buffer.
    pub least: Option<f64>,
}

impl Sampler {
    pub(super) fn new(options: &SamplerOptions) -> Result<Self> {
        let lanes = &options.source;
        let mut outputs =
            of_sampler(&lanes.schema, &options.unit, &options.order, options.fields.as_deref())?;
        let hindsight = options.hindsight.as_ref();
        let relabeller =
            hindsight.map(|it| Relabeller::new(it, &lanes.schema, &mut outputs)).transpose()?;
        let needs_next = outputs.iter().any(|output| top_key(&output.key) == "next_obs");
        let rule = Rule::new(&options.unit, lanes, needs_next)?;
        let mut pool = Pool::new(options, rule)?;
        pool.begin_draw()?;
        let chooser = Chooser::new(options.order, options.max_uses, &mut pool)?;
        let has_positions = !matches!(rule, Rule::Transitions(_));
        let generator = Generator::seed_from_u64(options.seed.unwrap_or_else(os::random));
        lanes.warm();
        Ok(Self {
            options: options.clone(),
            outputs: outputs.into(),
            feedback: Feedback {
                lanes: lanes.clone(),
                burn_in: has_positions.then_some(rule.burn_in() as usize),
            },
            pool,
            chooser,
            relabeller,
            generator_before: generator.clone(),
            generator,
            seeded_in: options.seed.is_none().then(Generation::now),
            pacer: options.rate_limit.map(Pacer::new).transpose()?,
            picks: Vec::new(),
            plan: Plan::default(),
        })
    }

    /// Draws `n` items now, or fails with [`Error::NotEnoughData`].
    pub fn sample(&mut self, n: usize) -> Result<Batch> {
        let mut batch = Batch::new();
        self.sample_into(n, &mut batch, Duration::ZERO)?;
        Ok(batch)
    }

    /// Draws `n` items into `out`, reusing its columns where they fit.
    pub fn sample_into(&mut self, n: usize, out: &mut Batch, timeout: Duration) -> Result<()> {
        self.draw(n, out, timeout, None).map(drop)
    }

    /// Batches of `n`, without end or, with [`Epochs`](crate::Epochs), until a pass ends.
    pub fn batches(&mut self, n: usize, timeout: Duration) -> Batches<'_> {
        Batches { sampler: self, n, timeout, pass: None }
    }

    /// Draws `n` items without copying them.
    pub fn lease(&mut self, n: usize, timeout: Duration) -> Result<Lease> {
        let lanes = self.pool.lanes.clone();
        let copies = self.outputs.iter().filter(|output| output.in_place(&lanes).is_none());
        let (copies, mut copied): (Vec<_>, _) = (copies.cloned().collect(), Batch::new());
        let pins = self.persist(timeout, |sampler| {
            let mut pins = Pins::new(&lanes)?;
            sampler.plan_items(n, None)?;
            sampler.plan.keep(&mut pins);
            sampler.pay()?;
            sampler.gather(&copies, &mut copied, true)?;
            sampler.accept();
            Ok(pins)
        })?;
        Ok(Lease { pins, plan: self.plan.clone(), outputs: self.outputs.clone(), copied })
    }

    /// Sets priorities, as [`Buffer::update_priorities`](crate::Buffer::update_priorities) does.
    ///
    /// For the `[n, T]` ids of sequences and episodes, `[n]` values set each item's priority, and
    /// `[n, T]` values that of every step after the burn-in.
    pub fn update_priorities<'a>(
        &self,
        ids: impl Into<Value<'a>>,
        values: impl Into<Value<'a>>,
    ) -> Result<usize> {
        self.feedback.update_priorities(&ids.into(), &values.into())
    }

    /// The exponent of the importance weights; none unless the order is prioritized.
    pub fn beta(&self) -> Option<f64> {
        match (&self.chooser, self.options.order) {
            (Chooser::Weighted(order), Order::Prioritized(_)) => Some(order.options.beta),
            _ => None,
        }
    }

    /// Sets the exponent of the importance weights. Fails unless the order is prioritized.
    pub fn set_beta(&mut self, beta: f64) -> Result<()> {
        check_exponent("beta", beta)?;
        match (&mut self.chooser, self.options.order) {
            (Chooser::Weighted(order), Order::Prioritized(_)) => order.options.beta = beta,
            _ => bail!(Schema, "only a Prioritized sampler has a beta"),
        }
        Ok(())
    }

    /// Steps that were overwritten before a [`Fifo`](crate::Fifo) read them; 0 in other orders.
    pub fn missed(&mut self) -> u64 {
        let Chooser::Fifo(queue) = &mut self.chooser else { return 0 };
        self.pool.next_draw();
        self.pool.refresh_views();
        queue.missed(&self.pool)
    }

    /// The passes that [`Epochs`](crate::Epochs) has done; 0 in other orders.
    pub fn epoch(&self) -> u64 {
        if let Chooser::Epochs(passes) = &self.chooser { passes.position.epoch } else { 0 }
    }

    /// What staleness is measured from: the highest version that was set, or seen in a draw.
    pub fn policy_version(&self) -> Option<i64> {
        self.pool.staleness.as_ref()?.version
    }

    /// Raises the [policy version](Self::policy_version). Fails without a limit on staleness.
    pub fn set_policy_version(&mut self, version: i64) -> Result<()> {
        let Some(staleness) = &mut self.pool.staleness else {
            bail!(Schema, "only a sampler with max_staleness has a policy version")
        };
        staleness.version = staleness.version.max(Some(version));
        Ok(())
    }

    /// The generator and the position. Counts for `max_uses` are not part of it.
    pub fn state(&self) -> SamplerState {
        let (generator, order) = (self.generator.clone(), self.chooser.position());
        SamplerState { generator, order, policy_version: self.policy_version() }
    }

    /// Goes on from a [`state`](Self::state). Fails, changing nothing, if the order or lanes differ.
    pub fn set_state(&mut self, state: SamplerState) -> Result<()> {
        self.chooser.seek(&self.pool, state.order)?;
        self.generator = state.generator;
        self.seeded_in = self.seeded_in.map(|_| Generation::now());
        if let Some(staleness) = &mut self.pool.staleness {
            staleness.version = staleness.version.max(state.policy_version);
        }
        Ok(())
    }

    /// About how many bytes an item has.
    #[cfg(feature = "python")]
    pub(crate) fn item_bytes(&self) -> usize {
        let length = match self.pool.rule {
            Rule::Transitions(_) => None,
            Rule::Sequences(rule) => Some(rule.burn_in + rule.length),
            Rule::Episodes { max_length } => max_length.or(Some(256)),
        };
        let bytes = |output: &Output| {
            let shape = output.column_shape(1, length.map(|length| length as usize));
            crate::batch::byte_count(output.dtype, &shape).unwrap_or(usize::MAX)
        };
        self.outputs.iter().map(bytes).fold(0, usize::saturating_add)
    }

    pub(crate) fn supply(&mut self) -> Result<Supply> {
        self.pool.begin_draw()?;
        Ok(match &mut self.chooser {
            Chooser::Weighted(order) => order.catch_up(&mut self.pool),
            _ => {
                let items = self.pool.refresh(|_| {});
                Supply { items, mass: items as f64, least: None }
            }
        })
    }

    /// Draws into `sink`, and gives the pass that the batch belongs to. If `pass` is given and
    /// has ended, there is no batch.
    pub(crate) fn draw(
        &mut self,
        n: usize,
        sink: &mut dyn Sink,
        timeout: Duration,
        pass: Option<u64>,
    ) -> Result<Option<u64>> {
        let drawn = self.persist(timeout, |sampler| sampler.fill(n, sink, pass))?;
        Ok(drawn.inspect(|_| self.accept()))
    }

    /// Draws at once, but moves on only by [`Self::accept`]. [`Self::withdraw`] undoes it.
    pub(super) fn offer(&mut self, n: usize, sink: &mut dyn Sink) -> Result<()> {
        self.persist(Duration::ZERO, |sampler| sampler.fill(n, sink, None)).map(drop)
    }

    pub(super) fn withdraw(&mut self) {
        self.generator = self.generator_before.clone();
        if let Some(pacer) = self.pacer.as_mut().filter(|_| !self.picks.is_empty()) {
            pacer.refund(&self.pool.lanes);
        }
    }

    /// Lets writers go on that wait for this sampler, which itself waits for another's data.
    pub(super) fn forgive(&self) {
        self.pacer.iter().for_each(|pacer| pacer.forgive(&self.pool.lanes));
    }

    #[inline]
    fn fill(&mut self, n: usize, sink: &mut dyn Sink, pass: Option<u64>) -> Result<Option<u64>> {
        let (lanes, outputs, mut paid) = (self.pool.lanes.clone(), self.outputs.clone(), false);
        until_whole(&lanes, |mut pins| {
            match self.plan_items(n, pass) {
                // Rows that were being overwritten may have hidden items.
                Err(Error::NotEnoughData(_)) if pins.is_none() && !self.pool.is_intact() => {
                    return Ok(None);
                }
                Ok(false) => return Ok(Some(None)),
                planned => planned?,
            };
            if let Some(pins) = &mut pins {
                self.plan.keep(pins);
            }
            if !std::mem::replace(&mut paid, true) {
                self.pay()?;
            }
            let whole = self.gather(&outputs, sink, pins.is_some())?;
            Ok(whole.then(|| Some(self.epoch())))
        })
    }

    /// Gathers the plan, and says whether its rows were whole.
    #[inline]
    fn gather(&self, outputs: &[Output], sink: &mut dyn Sink, is_pinned: bool) -> Result<bool> {
        let (lanes, plan) = (&*self.pool.lanes, &self.plan);
        gather(lanes, plan, outputs, sink)?;
        let is_whole = || is_pinned || plan.was_intact(lanes);
        let Some(relabeller) = &self.relabeller else { return Ok(is_whole()) };
        let (rewards, is_whole) = (relabeller.gather(lanes, plan, outputs, sink)?, is_whole());
        if let Some(rewards) = rewards.filter(|_| is_whole) {
            relabeller.reward(&lanes.schema, &rewards, outputs, sink)?;
        }
        Ok(is_whole)
    }

    /// Repeats `attempt` while there is too little data. One that fails leaves the generator as it was.
    #[inline]
    fn persist<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.seeded_in.is_some_and(|generation| !generation.is_current()) {
            self.generator = Generator::seed_from_u64(os::random());
            self.seeded_in = Some(Generation::now());
        }
        let mut wait = Wait::new(timeout);
        loop {
            self.generator_before = self.generator.clone();
            match attempt(self).inspect_err(|_| self.generator = self.generator_before.clone()) {
                Err(Error::NotEnoughData(_)) if self.pool.cut_abandoned()? => {}
                Err(shortage @ Error::NotEnoughData(_)) => wait.pause(shortage)?,
                done => return done,
            }
        }
    }

    /// Chooses and lays out the items. False if `pass` has ended.
    fn plan_items(&mut self, n: usize, pass: Option<u64>) -> Result<bool> {
        check_size(n as u64)?;
        self.picks.clear();
        while n > 0 && self.picks.is_empty() {
            if pass.is_some_and(|pass| pass != self.epoch()) {
                return Ok(false);
            }
            self.pool.begin_draw()?;
            let chosen = self.chooser.choose(
                &mut self.pool,
                &mut self.generator,
                n,
                &mut self.picks,
                &mut self.plan,
            );
            if let (Err(Error::NotEnoughData(_)), Some(pacer)) = (&chosen, &self.pacer) {
                pacer.forgive(&self.pool.lanes);
            }
            chosen?;
            if self.picks.is_empty() {
                // What was left of a pass is gone.
                self.chooser.accept(&self.pool, &[]);
            }
        }
        self.plan.lay_out(&self.pool.lanes, &self.pool.rule, &self.pool.views, &self.picks)?;
        if let Some(relabeller) = &mut self.relabeller {
            relabeller.choose(&self.pool, &self.picks, &mut self.plan, &mut self.generator);
        }
        self.chooser.review(&self.pool, &self.picks, &self.plan);
        Ok(true)
    }

    fn pay(&mut self) -> Result<()> {
        let pacer = self.pacer.as_mut().filter(|_| !self.picks.is_empty());
        pacer.map_or(Ok(()), |pacer| pacer.spend(&self.pool.lanes, self.picks.len()))
    }

    pub(super) fn accept(&mut self) {
        if !self.picks.is_empty() {
            self.chooser.accept(&self.pool, &self.picks);
            self.pool.lanes.control().drawn.fetch_add(self.picks.len() as u64, Relaxed);
        }
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sampler").field(&self.options.unit).field(&self.options.order).finish()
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
        let pass = self.sampler.draw(self.n, &mut batch, self.timeout, self.pass).transpose()?;
        Some(pass.map(|pass| self.pass = Some(pass)).map(|()| batch))
    }
}
