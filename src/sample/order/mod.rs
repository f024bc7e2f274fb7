//! Choosing items. An order moves on only when its choice has been delivered.

mod epochs;
mod fifo;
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

/// How far an order has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Position {
    Uniform,
    Prioritized { beta: f64 },
    Fifo(fifo::Position),
    Epochs(epochs::Position),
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

    /// Adds `n` picks, or fewer where the order allows it. None at all mean that a pass has ended.
    #[inline]
    pub fn choose(
        &mut self,
        pool: &mut Pool,
        generator: &mut Generator,
        n: usize,
        picks: &mut Vec<Pick>,
        plan: &mut Plan,
    ) -> Result<()> {
        match self {
            Self::Uniform { replace } => uniform::choose(pool, generator, *replace, n, picks),
            Self::Weighted(order) => order.choose(pool, generator, n, picks, plan),
            Self::Fifo(order) => order.choose(pool, n, picks),
            Self::Epochs(order) => order.choose(pool, generator, n, picks),
        }
    }

    /// Reads what [`Self::accept`] will need of the rows, before they are checked to be whole.
    pub fn review(&mut self, pool: &Pool, picks: &[Pick], plan: &Plan) {
        if let Self::Fifo(order) = self {
            order.review(pool, picks, plan);
        }
    }

    /// The last choice was delivered.
    pub fn accept(&mut self, pool: &Pool, picks: &[Pick]) {
        match self {
            Self::Uniform { .. } => {}
            Self::Weighted(order) => order.accept(pool, picks),
            Self::Fifo(order) => order.accept(),
            Self::Epochs(order) => order.accept(pool, picks),
        }
    }

    pub fn position(&self) -> Position {
        match self {
            Self::Uniform { .. } => Position::Uniform,
            Self::Weighted(order) => Position::Prioritized { beta: order.options.beta },
            Self::Fifo(order) => Position::Fifo(order.position.clone()),
            Self::Epochs(order) => Position::Epochs(order.position.clone()),
        }
    }

    pub fn seek(&mut self, pool: &Pool, position: Position) -> Result<()> {
        match (self, position) {
            (Self::Uniform { .. }, Position::Uniform) => Ok(()),
            (Self::Weighted(order), Position::Prioritized { beta }) => {
                check_exponent("beta", beta).map(|()| order.options.beta = beta)
            }
            (Self::Fifo(order), Position::Fifo(position)) => order.seek(pool, position),
            (Self::Epochs(order), Position::Epochs(position)) => order.seek(pool, position),
            _ => bail!(Schema, "the state is that of a sampler with another order"),
        }
    }
}
