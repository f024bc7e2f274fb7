//! The sampler: what it is made of, and all that it does besides drawing.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};

use rand::SeedableRng;

use super::choose::{Bookmark, Chooser, Generator, Totals};
use super::derive::Relabeller;
use super::eligible::{ItemPool, Pick, Rule};
use super::feedback::PriorityUpdater;
use super::output::OutputColumn;
use super::plan::Plan;
use super::unit_columns::of_sampler;
use crate::error::{bail, ensure};
use crate::lane::RateLimiter;
use crate::schema::top_key;
use crate::segment::{Generation, os};
use crate::{Order, Result, SamplerOptions, Value};

/// Draws batches from a buffer, while other threads and processes write to it.
///
/// Every draw takes a timeout. With `Duration::ZERO`, too little data is
/// [`NotEnoughData`](crate::Error::NotEnoughData) at once; otherwise it is waited for, up to
/// [`Timeout`](crate::Error::Timeout). A draw that fails changes nothing.
pub struct Sampler {
    pub(crate) options: SamplerOptions,
    pub(crate) outputs: Arc<[OutputColumn]>,
    pub(crate) feedback: PriorityUpdater,
    pub(super) pool: ItemPool,
    pub(super) chooser: Chooser,
    pub(super) relabeller: Option<Relabeller>,
    /// The process that seeded the generator, unless the user gave a seed.
    pub(super) seeded_in: Option<Generation>,
    pub(super) limiter: Option<RateLimiter>,
    /// Oldest first.
    pub(super) undelivered: VecDeque<UndeliveredBatch>,
    /// The ticket of the loop that may draw ahead, if there is one.
    pub(super) ticket: Option<Weak<()>>,
    /// The buffer's `late_changes` when that ticket was given.
    #[cfg_attr(not(feature = "python"), allow(dead_code, reason = "only Python prefetches"))]
    pub(super) late_changes: u64,
    /// No draw can have more items than this, even from a full buffer.
    pub(super) most_items: u64,
    pub(super) plan: Plan,
}

/// A batch that a prefetching loop or a mix has drawn and not yet handed over. The sampler has
/// moved past it so that the next can be drawn, and this is what it needs to move back.
pub(super) struct UndeliveredBatch {
    pub before: Bookmark,
    /// Kept only where uses are counted.
    pub picks: Vec<Pick>,
    pub items: usize,
}

impl SamplerOptions {
    /// Makes the sampler. Fails if an option is invalid, or no item could ever fit in a lane.
    pub fn build(&self) -> Result<Sampler> {
        let lanes = &self.source.lanes;
        self.check_for_queue()?;
        match self.order {
            Order::Epochs(order) => order.check(self)?,
            Order::Fifo(_) => super::choose::check_skips_no_step(&self.unit)?,
            _ => {}
        }
        let mut outputs = of_sampler(self)?;
        let hindsight = self.hindsight.as_ref();
        let relabeller =
            hindsight.map(|it| Relabeller::new(it, &lanes.schema, &mut outputs)).transpose()?;
        let needs_next = outputs.iter().any(|output| top_key(&output.key) == "next_obs");
        let rule = Rule::new(&self.unit, lanes, needs_next)?;
        let mut pool = ItemPool::new(self, rule)?;
        pool.begin_draw()?;
        let generator = Generator::seed_from_u64(self.seed.unwrap_or_else(os::random));
        let mut chooser = Chooser::new(self.order, generator, &mut pool)?;
        chooser.totals = Totals::new(self)?;
        let repeats = match self.order.replaces() {
            // A queue gives a short batch where it could never give a whole one.
            _ if self.takes() => u64::MAX,
            true => self.max_uses.map_or(u64::MAX, u64::from),
            false => 1,
        };
        lanes.segment().warm();
        Ok(Sampler {
            options: self.clone(),
            outputs: outputs.into(),
            feedback: PriorityUpdater::of_items(lanes, &rule),
            most_items: pool.most_items().saturating_mul(repeats),
            undelivered: VecDeque::new(),
            ticket: None,
            late_changes: 0,
            pool,
            chooser,
            relabeller,
            seeded_in: self.seed.is_none().then(Generation::now),
            limiter: self.rate_limit.map(RateLimiter::new).transpose()?,
            plan: Plan::default(),
        })
    }
}

impl Sampler {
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
        self.chooser.beta()
    }

    /// Sets the exponent of the importance weights. Fails unless the order is prioritized.
    pub fn set_beta(&mut self, beta: f64) -> Result<()> {
        self.chooser.set_beta(beta)
    }

    /// Steps that were overwritten before a [`Fifo`](crate::Fifo) read them; 0 in other orders.
    pub fn missed(&mut self) -> u64 {
        if !matches!(self.options.order, Order::Fifo(_)) || self.options.takes() {
            return 0;
        }
        // What a loop that is gone had drawn ahead was never read.
        if self.ticket.as_ref().is_some_and(|ticket| ticket.strong_count() == 0) {
            self.rewind();
        }
        self.pool.next_draw();
        self.pool.refresh_views();
        self.chooser.now.position.fifo.count_missed(&self.pool)
    }

    /// The steps that a [`Fifo`](crate::Fifo) has moved past although they were held, since no item
    /// could have them: they were stale or disabled, or their episode was cut short. In other orders,
    /// the steps that its draws have found stale, each counted once.
    pub fn passed_over(&self) -> u64 {
        match (self.options.order, &self.pool.filter.staleness) {
            (Order::Fifo(_), _) => self.chooser.passed_over(&self.delivered().position),
            (_, staleness) => staleness.as_ref().map_or(0, |it| it.stale_steps),
        }
    }

    /// The passes that [`Epochs`](crate::Epochs) has done; 0 in other orders.
    pub fn epoch(&self) -> u64 {
        self.delivered().position.pass.epoch
    }

    /// How many batches of `n` the current pass of [`Epochs`](crate::Epochs) has for this sampler,
    /// or between passes the next. Fails in other orders.
    pub fn batches_per_epoch(&mut self, n: usize) -> Result<usize> {
        ensure!(n > 0, Schema, "n is 0; give the size of a batch");
        ensure!(
            self.options.max_total.is_empty(),
            Schema,
            "under max_total the number of batches depends on the order of each pass; count them \
             as they come"
        );
        let position = self.delivered().position.clone();
        match self.chooser.batches_per_epoch(&mut self.pool, &position, n)? {
            Some(batches) => Ok(batches),
            None => bail!(Schema, "only a sampler in the order Epochs has batches_per_epoch"),
        }
    }

    /// What staleness is measured from: the version that was set last, or a higher one that a
    /// writer has stored since.
    pub fn policy_version(&self) -> Option<i64> {
        self.pool.filter.staleness.as_ref()?.version
    }

    /// Sets the [policy version](Self::policy_version), to a lower one too, as after a restart
    /// from an older checkpoint. From then on only a version above all that are stored now raises
    /// it. Fails without a limit on staleness.
    pub fn set_policy_version(&mut self, version: i64) -> Result<()> {
        let has_limit = self.pool.filter.staleness.is_some();
        ensure!(has_limit, Schema, "only a sampler with max_staleness has a policy version");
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
        let length = self.pool.rule.has_positions().then(|| self.pool.rule.length().unwrap_or(256));
        let bytes = |output: &OutputColumn| {
            let shape = output.column_shape(1, length.map(|length| length as usize));
            let bytes = crate::batch::byte_count(output.dtype, &shape).unwrap_or(usize::MAX);
            let leaf = output.immutable_leaf(&self.pool.lanes);
            let most = leaf.and_then(|leaf| self.pool.lanes.schema.leaves()[leaf].field.max_length);
            // Values that vary are mostly far shorter than they may be.
            bytes.saturating_mul(most.map_or(1, |most| most.div_ceil(32)))
        };
        self.outputs.iter().map(bytes).fold(0, usize::saturating_add)
    }

    #[cfg(feature = "python")]
    pub(crate) fn supply(&mut self) -> Result<super::Supply> {
        self.chooser.supply(&mut self.pool)
    }

    /// Moves back to before the newest undelivered batch.
    pub(super) fn undo_newest(&mut self) {
        if let Some(batch) = self.undelivered.pop_back() {
            self.chooser.now = batch.before;
            self.pool.filter.uncount_draws(&self.pool.lanes, &self.pool.views, &batch.picks);
        }
    }

    /// Moves back to the last batch that was delivered, and ends any loop's right to draw ahead.
    #[inline]
    pub(super) fn rewind(&mut self) {
        self.ticket = None;
        while !self.undelivered.is_empty() {
            self.undo_newest();
        }
    }

    /// The generator and the position as the last delivered batch left them.
    pub(super) fn delivered(&self) -> &Bookmark {
        self.undelivered.front().map_or(&self.chooser.now, |oldest| &oldest.before)
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sampler").field(&self.options.unit).field(&self.options.order).finish()
    }
}
