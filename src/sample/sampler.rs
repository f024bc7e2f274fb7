//! The sampler as its users see it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;

use super::gather::Sink;
use super::order::{Chooser, Generator, check_exponent};
use super::output::{OutputColumn, of_sampler};
use super::plan::Plan;
use super::pool::{Pick, Pool};
use super::relabel::Relabeller;
use super::rule::Rule;
use super::tentative::Undelivered;
use super::waiting::wait_for_data;
use super::{Lease, Order, PriorityUpdater, SamplerOptions};
use crate::error::{bail, ensure};
use crate::lane::RateLimiter;
use crate::schema::top_key;
use crate::segment::{Generation, os};
use crate::{Batch, Result, Value};

/// Draws batches from a buffer, while other threads and processes write to it.
///
/// Every draw takes a timeout. With [`Duration::ZERO`], too little data is
/// [`NotEnoughData`](crate::Error::NotEnoughData) at once; otherwise it is waited for, up to
/// [`Timeout`](crate::Error::Timeout). A draw that fails changes nothing.
pub struct Sampler {
    pub(crate) options: SamplerOptions,
    pub(crate) outputs: Arc<[OutputColumn]>,
    pub(crate) feedback: PriorityUpdater,
    pub(super) pool: Pool,
    pub(super) chooser: Chooser,
    pub(super) relabeller: Option<Relabeller>,
    pub(super) generator: Generator,
    /// Where the generator was seeded, if not by the user.
    pub(super) seeded_in: Option<Generation>,
    pub(super) limiter: Option<RateLimiter>,
    pub(super) undelivered: Undelivered,
    /// No draw can have more items than this, even from a full buffer.
    pub(super) most_items: u64,
    pub(super) picks: Vec<Pick>,
    pub(super) plan: Plan,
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
        let lanes = &options.source.lanes;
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
        let repeats = match options.order.replaces() {
            true => options.max_uses.map_or(u64::MAX, u64::from),
            false => 1,
        };
        let generator = Generator::seed_from_u64(options.seed.unwrap_or_else(os::random));
        lanes.segment().warm();
        Ok(Self {
            options: options.clone(),
            outputs: outputs.into(),
            feedback: PriorityUpdater::of_items(lanes, &rule),
            most_items: pool.most_items().saturating_mul(repeats),
            undelivered: Undelivered::default(),
            pool,
            chooser,
            relabeller,
            generator,
            seeded_in: options.seed.is_none().then(Generation::now),
            limiter: options.rate_limit.map(RateLimiter::new).transpose()?,
            picks: Vec::new(),
            plan: Plan::default(),
        })
    }

    /// Draws `n` items now, or fails with [`NotEnoughData`](crate::Error::NotEnoughData).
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
        self.check_wait_of(n, timeout)?;
        wait_for_data(timeout, || self.try_lease(n))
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
        self.rewind_if_abandoned();
        let Chooser::Fifo(queue) = &mut self.chooser else { return 0 };
        self.pool.next_draw();
        self.pool.refresh_views();
        queue.missed(&self.pool)
    }

    /// The passes that [`Epochs`](crate::Epochs) has done; 0 in other orders.
    pub fn epoch(&self) -> u64 {
        match (&self.chooser, self.undelivered.batches.front()) {
            (_, Some(oldest)) => oldest.bookmark.epoch(),
            (Chooser::Epochs(passes), None) => passes.progress.epoch,
            _ => 0,
        }
    }

    /// What staleness is measured from: the version that was set last, or a higher one that a
    /// writer has stored since.
    pub fn policy_version(&self) -> Option<i64> {
        self.pool.staleness.as_ref()?.version
    }

    /// Sets the [policy version](Self::policy_version), to a lower one too, as after a restart
    /// from an older checkpoint. From then on only a version above all that are stored now raises
    /// it. Fails without a limit on staleness.
    pub fn set_policy_version(&mut self, version: i64) -> Result<()> {
        ensure!(
            self.pool.staleness.is_some(),
            Schema,
            "only a sampler with max_staleness has a policy version"
        );
        if self.policy_version() != Some(version) {
            // What was drawn ahead may be stale now.
            self.rewind();
        }
        if self.pool.set_policy_version(version) {
            self.rewind();
            self.chooser.forget_items(&mut self.pool);
        }
        Ok(())
    }

    /// About how many bytes an item has.
    #[cfg(feature = "python")]
    pub(crate) fn item_bytes(&self) -> usize {
        let is_single = matches!(self.pool.rule, Rule::Transitions(_));
        let length = (!is_single).then(|| self.pool.rule.length().unwrap_or(256));
        let bytes = |output: &OutputColumn| {
            let shape = output.column_shape(1, length.map(|length| length as usize));
            crate::batch::byte_count(output.dtype, &shape).unwrap_or(usize::MAX)
        };
        self.outputs.iter().map(bytes).fold(0, usize::saturating_add)
    }

    pub(crate) fn supply(&mut self) -> Result<Supply> {
        self.pool.begin_draw()?;
        if let Chooser::Weighted(order) = &mut self.chooser {
            return Ok(order.catch_up(&mut self.pool));
        }
        let mut items = self.pool.refresh(|_| {});
        if let Chooser::Epochs(passes) = &mut self.chooser {
            items = passes.list(&self.pool)?.len() as u64;
        }
        Ok(Supply { items, mass: items as f64, least: None })
    }

    /// Fails if a draw of `n` that may wait for `timeout` would wait in vain.
    #[inline]
    pub(crate) fn check_wait_of(&self, n: usize, timeout: Duration) -> Result<()> {
        if timeout.is_zero() { Ok(()) } else { self.check_reachable(n) }
    }

    #[inline]
    fn draw(
        &mut self,
        n: usize,
        sink: &mut dyn Sink,
        timeout: Duration,
        pass: Option<u64>,
    ) -> Result<Option<u64>> {
        self.check_wait_of(n, timeout)?;
        wait_for_data(timeout, || self.try_draw(n, sink, pass))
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
