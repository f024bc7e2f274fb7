//! What all orders share: the generator, the position, and the way from a choice to its commit.

use super::Generator;
use super::epochs::{EpochsChooser, PassProgress};
use super::fifo::FifoPosition;
use super::taker::Taker;
use super::totals::Totals;
use super::uniform::uniformly;
use super::weighted::{WeightedChooser, check_exponent};
use crate::error::bail;
use crate::lane::Lanes;
use crate::sample::eligible::{ItemPool, Pick};
use crate::sample::plan::Plan;
use crate::sample::stored::StoredOrder;
use crate::{Fifo, Order, Prioritized, Result, Uniform};

enum OrderKind {
    /// It has a tree from its first hole on, since only that can take single items out of a
    /// random draw.
    Uniform {
        replace: bool,
        tree: Option<Box<WeightedChooser>>,
    },
    Weighted(Box<WeightedChooser>),
    Fifo {
        partial: bool,
    },
    Queue(Box<Taker>),
    Epochs(EpochsChooser),
}

/// How far a sampler has come. Each order keeps to its own part, and a random one has none.
#[derive(Clone, Default)]
pub(crate) struct OrderPosition {
    pub fifo: FifoPosition,
    pub pass: PassProgress,
}

/// All that a draw changes in a [`Chooser`]. Putting an earlier copy back undoes the draws since.
#[derive(Clone)]
pub(crate) struct Bookmark {
    pub generator: Generator,
    pub position: OrderPosition,
}

pub(crate) struct Chooser {
    kind: OrderKind,
    pub totals: Totals,
    pub now: Bookmark,
    /// The position that committing the last choice leads to.
    next: OrderPosition,
}

impl Chooser {
    pub fn new(order: Order, generator: Generator, pool: &mut ItemPool) -> Result<Self> {
        let (mut position, next) = (OrderPosition::default(), OrderPosition::default());
        let kind = match order {
            Order::Uniform(Uniform { replace }) => OrderKind::Uniform { replace, tree: None },
            Order::Prioritized(options) => {
                OrderKind::Weighted(WeightedChooser::new(options, pool)?.into())
            }
            Order::Fifo(Fifo { partial }) if pool.lanes.queue().is_some() => {
                OrderKind::Queue(Box::new(Taker::new(partial)))
            }
            Order::Fifo(Fifo { partial }) => {
                position.fifo = FifoPosition::new(pool);
                OrderKind::Fifo { partial }
            }
            Order::Epochs(options) => {
                position.pass = PassProgress::new(options, &generator);
                OrderKind::Epochs(EpochsChooser::new(options))
            }
        };
        let now = Bookmark { generator, position };
        Ok(Self { kind, totals: Totals::default(), now, next })
    }

    /// Adds `n` picks to `plan`, or fewer where the order allows it. Gives their pass, which is 0 in an
    /// order that has none, or nothing if the pass `within` has ended.
    #[inline]
    pub fn choose(
        &mut self,
        pool: &mut ItemPool,
        n: usize,
        within: Option<u64>,
        plan: &mut Plan,
    ) -> Result<Option<u64>> {
        let Self { now: Bookmark { generator, position }, next, totals, .. } = self;
        totals.reset();
        match &mut self.kind {
            OrderKind::Uniform { replace, tree } => match tree_for_holes(tree, pool, *replace)? {
                Some(tree) => tree.choose(pool, generator, n, plan)?,
                None => uniformly(pool, generator, *replace, n, plan)?,
            },
            OrderKind::Weighted(order) => order.choose(pool, generator, n, plan)?,
            OrderKind::Fifo { partial } => {
                next.fifo = position.fifo.choose(pool, *partial, n, totals, plan)?
            }
            OrderKind::Queue(taker) => taker.choose(pool, n, totals, plan)?,
            OrderKind::Epochs(order) => {
                next.pass = position.pass.clone();
                let (progress, picks) = (&mut next.pass, &mut plan.picks);
                return order.choose(pool, generator, progress, (n, totals), within, picks);
            }
        }
        Ok(Some(0))
    }

    /// Reads what the next position needs of the planned rows, before those are validated.
    pub fn note_plan(&mut self, pool: &ItemPool, plan: &Plan) {
        match &mut self.kind {
            OrderKind::Fifo { .. } => self.next.fifo.move_past(pool, plan),
            OrderKind::Queue(taker) if plan.items > 0 => taker.move_past(pool, plan),
            _ => {}
        }
    }

    /// In a queue, takes the last choice from all other consumers. False if one of them was first.
    pub fn take(&mut self, lanes: &Lanes) -> Result<bool> {
        if let OrderKind::Queue(taker) = &mut self.kind { taker.take(lanes) } else { Ok(true) }
    }

    /// The steps that a Fifo has passed over on its way to `position`.
    pub fn passed_over(&self, position: &OrderPosition) -> u64 {
        match &self.kind {
            OrderKind::Queue(taker) => taker.passed_over,
            _ => position.fifo.passed_over,
        }
    }

    /// Moves past the last choice.
    #[inline]
    pub fn commit(&mut self, pool: &mut ItemPool, picks: &[Pick]) {
        pool.filter.count_draws(&pool.views, picks);
        std::mem::swap(&mut self.now.position, &mut self.next);
    }

    pub fn beta(&self) -> Option<f64> {
        let OrderKind::Weighted(order) = &self.kind else { return None };
        Some(order.options.beta)
    }

    pub fn set_beta(&mut self, beta: f64) -> Result<()> {
        check_exponent("beta", beta)?;
        match &mut self.kind {
            OrderKind::Weighted(order) => order.options.beta = beta,
            _ => bail!(Schema, "only a Prioritized sampler has a beta"),
        }
        Ok(())
    }

    #[cfg(feature = "python")]
    pub fn supply(&mut self, pool: &mut ItemPool) -> Result<super::Supply> {
        pool.begin_draw()?;
        if let OrderKind::Weighted(order) = &mut self.kind {
            return Ok(order.catch_up(pool));
        }
        if let OrderKind::Uniform { replace, tree } = &mut self.kind
            && let Some(tree) = tree_for_holes(tree, pool, *replace)?
        {
            return Ok(tree.catch_up(pool));
        }
        let mut items = pool.refresh(|_| {});
        if let OrderKind::Epochs(order) = &mut self.kind {
            items = order.list(pool)?.len() as u64;
        }
        Ok(super::Supply { items, mass: items as f64, least: None })
    }

    /// Makes the next draw find every item anew, since some that had left are eligible again.
    pub fn forget_items(&mut self, pool: &mut ItemPool) {
        pool.forget_items();
        self.weighted().into_iter().for_each(WeightedChooser::forget_items);
    }

    fn weighted(&mut self) -> Option<&mut WeightedChooser> {
        match &mut self.kind {
            OrderKind::Weighted(order) | OrderKind::Uniform { tree: Some(order), .. } => {
                Some(order)
            }
            _ => None,
        }
    }

    /// How many batches of `n` the pass at `position` has, or one that began now. None in an order
    /// without passes.
    pub fn batches_per_epoch(
        &mut self,
        pool: &mut ItemPool,
        position: &OrderPosition,
        n: usize,
    ) -> Result<Option<usize>> {
        let OrderKind::Epochs(order) = &mut self.kind else { return Ok(None) };
        order.batches(pool, &position.pass, n).map(Some)
    }

    /// Frees the lists of a large draw.
    pub fn trim(&mut self) {
        if let Some(order) = self.weighted() {
            order.slots = Vec::new();
        }
    }

    /// The stored form of this order at `position`.
    pub fn stored(&self, position: &OrderPosition) -> StoredOrder {
        match self.kind {
            OrderKind::Fifo { .. } => StoredOrder::Fifo(position.fifo.stored()),
            OrderKind::Queue(_) => StoredOrder::Queue { passed_over: self.passed_over(position) },
            OrderKind::Epochs(_) => StoredOrder::Epochs(position.pass.stored()),
            _ => self.beta().map_or(StoredOrder::Uniform, |beta| StoredOrder::Prioritized { beta }),
        }
    }

    /// Goes to a stored position, which holds for each view's rows below its entry in `shared`.
    pub fn load(&mut self, pool: &mut ItemPool, order: &StoredOrder, shared: &[u64]) -> Result<()> {
        let position = &mut self.now.position;
        match (&mut self.kind, order) {
            (OrderKind::Weighted(_), &StoredOrder::Prioritized { beta }) => self.set_beta(beta)?,
            (OrderKind::Uniform { .. }, StoredOrder::Uniform) => {}
            // The first release stored `Uniform` with `max_uses` as prioritized, with a beta of 0.
            (OrderKind::Uniform { .. }, StoredOrder::Prioritized { beta: 0.0 })
                if pool.filter.uses.is_some() => {}
            (OrderKind::Fifo { .. }, StoredOrder::Fifo(fifo)) => {
                position.fifo = FifoPosition::load(pool, fifo, shared)?;
            }
            (OrderKind::Queue(taker), &StoredOrder::Queue { passed_over }) => {
                taker.passed_over = passed_over;
            }
            (OrderKind::Epochs(_), StoredOrder::Epochs(pass)) => {
                position.pass = PassProgress::load(pool, pass, shared)?;
            }
            _ => bail!(Schema, "the state is that of a sampler with another order"),
        }
        Ok(())
    }
}

/// For a cluster, whose learner chooses the items.
#[cfg(feature = "python")]
impl Chooser {
    pub fn taker(&mut self) -> Option<&mut Taker> {
        if let OrderKind::Queue(taker) = &mut self.kind { Some(taker) } else { None }
    }

    /// Goes on as if it had chosen `picks` itself. A pass stays where it is.
    pub fn follow(&mut self, pool: &mut ItemPool, picks: &[Pick]) {
        self.next = self.now.position.clone();
        match &mut self.kind {
            OrderKind::Fifo { .. } => {
                self.next.fifo.count_missed(pool);
                self.next.fifo.turn_after(picks);
            }
            OrderKind::Queue(taker) => taker.catch_up(pool),
            _ => {}
        }
    }

    /// The items of a pass that began now. The caller has refreshed the pool.
    pub fn runs_of_a_pass(
        &mut self,
        pool: &ItemPool,
    ) -> Result<Vec<crate::sample::stored::StoredRun>> {
        let OrderKind::Epochs(order) = &mut self.kind else { return Ok(Vec::new()) };
        Ok(order.list(pool)?.stored())
    }
}

/// The tree that a uniform draw must use, if there are holes now. Without any it is only kept up to
/// date, so that the batches depend on the rows, and not on the holes that they once had.
#[inline]
fn tree_for_holes<'t>(
    tree: &'t mut Option<Box<WeightedChooser>>,
    pool: &mut ItemPool,
    replace: bool,
) -> Result<Option<&'t mut WeightedChooser>> {
    if tree.is_none() && !pool.filter.may_have_holes(&pool.lanes) {
        return Ok(None);
    }
    pool.refresh_views();
    match tree {
        None if pool.filter.has_holes() => {
            let alike = Prioritized::new(0.0, 0.0).replace(replace);
            *tree = Some(WeightedChooser::new(alike, pool)?.into());
            // New indexes report every item, which is how the tree learns of them.
            pool.indexes.clear();
        }
        Some(tree) if !pool.filter.has_holes() => {
            tree.catch_up(pool);
        }
        _ => {}
    }
    Ok(tree.as_deref_mut().filter(|_| pool.filter.has_holes()))
}
