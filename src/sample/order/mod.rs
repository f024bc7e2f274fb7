//! Choosing items. An order moves on only once its choice has been gathered whole.

mod epochs;
mod fifo;
mod pass;
mod tree;
mod uniform;
mod uses;
mod weighted;

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use super::pool::{Pick, Pool};
use super::{Order, Prioritized};
use crate::Result;
use crate::error::bail;
use epochs::Passes;
use fifo::Queue;
pub(super) use uses::UsedRows;
use uses::Uses;
use weighted::Weighted;
pub(super) use weighted::check_exponent;

pub(super) type Generator = rand_xoshiro::Xoshiro256PlusPlus;

pub(super) enum Chooser {
    Uniform { replace: bool },
    Weighted(Box<Weighted>),
    Fifo(Queue),
    Epochs(Passes),
}

/// How far an order had come, to move back to.
#[derive(Clone)]
pub(super) enum Bookmark {
    /// The order has no position, only a generator.
    Random,
    Fifo(fifo::Position),
    Epochs(epochs::Progress),
}

impl Bookmark {
    pub fn epoch(&self) -> u64 {
        if let Self::Epochs(progress) = self { progress.epoch } else { 0 }
    }

    pub fn stored(self, beta: Option<f64>) -> Position {
        match self {
            Self::Random => beta.map_or(Position::Uniform, |beta| Position::Prioritized { beta }),
            Self::Fifo(position) => Position::Fifo(position),
            Self::Epochs(progress) => Position::Epochs(progress.stored()),
        }
    }
}

/// How far an order has come, as a state stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Position {
    Uniform,
    Prioritized { beta: f64 },
    Fifo(fifo::Position),
    Epochs(pass::StoredPass),
}

impl Position {
    /// Whether it means anything only in the buffer that it was taken in.
    pub fn names_rows(&self) -> bool {
        match self {
            Self::Uniform | Self::Prioritized { .. } => false,
            Self::Fifo(position) => position.has_moved(),
            Self::Epochs(pass) => pass.has_begun(),
        }
    }
}

impl Chooser {
    pub fn new(order: Order, max_uses: Option<u32>, pool: &mut Pool) -> Result<Self> {
        let uses = max_uses.map(|limit| Uses::new(limit, &pool.lanes)).transpose()?;
        Ok(match order {
            Order::Uniform(order) if uses.is_none() => Self::Uniform { replace: order.replace },
            // Only a tree can take single items out of the draw.
            Order::Uniform(order) => {
                let alike = Prioritized::new(0.0, 0.0).replace(order.replace);
                Self::Weighted(Box::new(Weighted::new(alike, uses, pool)?))
            }
            Order::Prioritized(order) => {
                Self::Weighted(Box::new(Weighted::new(order, uses, pool)?))
            }
            Order::Fifo(order) => Self::Fifo(Queue::new(order, pool)),
            Order::Epochs(order) => Self::Epochs(Passes::new(order, uses)),
        })
    }

    /// Adds `n` picks, or fewer where the order allows it. Gives their pass, which is 0 in an
    /// order that has none, or nothing if the pass `within` has ended.
    #[inline]
    pub fn choose(
        &mut self,
        pool: &mut Pool,
        generator: &mut Generator,
        n: usize,
        within: Option<u64>,
        picks: &mut Vec<Pick>,
        plan: &mut Plan,
    ) -> Result<Option<u64>> {
        let chosen = match self {
            Self::Uniform { replace } => uniform::choose(pool, generator, *replace, n, picks),
            Self::Weighted(order) => order.choose(pool, generator, n, picks, plan),
            Self::Fifo(order) => order.choose(pool, n, picks),
            Self::Epochs(order) => return order.choose(pool, generator, n, within, picks),
        };
        chosen.map(|()| Some(0))
    }

    /// Reads what [`Self::accept`] will need of the rows, before they are checked to be whole.
    pub fn review(&mut self, pool: &Pool, picks: &[Pick], plan: &Plan) {
        if let Self::Fifo(order) = self {
            order.review(pool, picks, plan);
        }
    }

    /// Moves past the last choice.
    pub fn accept(&mut self, pool: &Pool, picks: &[Pick]) {
        match self {
            Self::Uniform { .. } => {}
            Self::Weighted(order) => order.accept(pool, picks),
            Self::Fifo(order) => order.accept(),
            Self::Epochs(order) => order.accept(pool, picks),
        }
    }

    pub fn bookmark(&self) -> Bookmark {
        match self {
            Self::Uniform { .. } | Self::Weighted(_) => Bookmark::Random,
            Self::Fifo(order) => Bookmark::Fifo(order.position.clone()),
            Self::Epochs(order) => Bookmark::Epochs(order.progress.clone()),
        }
    }

    /// Moves back to `bookmark`, and takes back the uses of the `picks` that were accepted since.
    pub fn move_back(&mut self, pool: &Pool, bookmark: Bookmark, picks: &[Pick]) {
        match (self, bookmark) {
            (Self::Weighted(order), _) => order.give_back(pool, picks),
            (Self::Fifo(order), Bookmark::Fifo(position)) => order.position = position,
            (Self::Epochs(order), Bookmark::Epochs(progress)) => {
                order.progress = progress;
                if let Some(uses) = &mut order.uses {
                    picks.iter().for_each(|&pick| _ = uses.give_back(pool, pick));
                }
            }
            _ => {}
        }
    }

    /// The counts for `max_uses`, in an order that could otherwise repeat an item.
    pub fn uses(&self) -> Option<&Uses> {
        match self {
            Self::Weighted(order) => order.uses.as_ref(),
            Self::Epochs(order) => order.uses.as_ref(),
            Self::Uniform { .. } | Self::Fifo(_) => None,
        }
    }

    /// Makes the next draw find every item anew, since some that had left are eligible again.
    pub fn forget_items(&mut self, pool: &mut Pool) {
        pool.forget_items();
        match self {
            Self::Weighted(order) => order.forget_items(),
            Self::Epochs(order) => order.forget_unspent(),
            Self::Uniform { .. } | Self::Fifo(_) => {}
        }
    }

    /// Frees the lists of a large draw.
    pub fn trim(&mut self) {
        if let Self::Weighted(order) = self {
            order.trim();
        }
    }

    /// Goes to a stored position and counts, which hold for each view's rows below `shared`.
    pub fn seek(
        &mut self,
        pool: &mut Pool,
        position: Position,
        is_prioritized: bool,
        used: &[UsedRows],
        shared: &[u64],
    ) -> Result<()> {
        let uses = self.uses().map(|uses| uses.loaded(pool, used, shared)).transpose()?;
        match (&mut *self, position) {
            (Self::Uniform { .. }, Position::Uniform) => {}
            // The first release stored `Uniform` with `max_uses` as prioritized, with a beta of 0.
            (Self::Weighted(order), Position::Uniform | Position::Prioritized { beta: 0.0 })
                if !is_prioritized =>
            {
                order.uses = uses;
            }
            (Self::Weighted(order), Position::Prioritized { beta }) if is_prioritized => {
                check_exponent("beta", beta)?;
                (order.options.beta, order.uses) = (beta, uses);
            }
            (Self::Fifo(order), Position::Fifo(position)) => order.seek(pool, position, shared)?,
            (Self::Epochs(order), Position::Epochs(pass)) => {
                order.seek(pool, pass, shared)?;
                order.uses = uses;
            }
            _ => bail!(Schema, "the state is that of a sampler with another order"),
        }
        if self.uses().is_some() {
            self.forget_items(pool);
        }
        Ok(())
    }
}
