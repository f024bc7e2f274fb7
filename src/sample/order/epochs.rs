//! Passes over the items that were eligible when each began.

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use super::{Generator, Uses};
use crate::error::ensure;
use crate::lane::Lane;
use crate::sample::pool::{Pick, Pool, Shares};
use crate::{Epochs, Result, host};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Passes done.
    pub epoch: u64,
    /// For each lane, the row after the pass's newest item and the number of its items.
    /// Empty between passes.
    lanes: Vec<(u64, u64)>,
    seed: u64,
    /// Items of the pass that were drawn, or were gone when their turn came.
    done: usize,
}

pub(crate) struct Passes {
    shuffle: bool,
    uses: Option<Uses>,
    pub position: Position,
    /// The pass's items by their numbers over all lanes, if it is shuffled.
    order: Vec<u32>,
    shares: Shares,
    /// What `done` becomes if the last choice is accepted.
    next_done: usize,
    warned: bool,
}

impl Passes {
    pub(super) fn new(options: Epochs, uses: Option<Uses>) -> Self {
        let (position, shares) = (Position::default(), Shares::new([].into_iter()));
        Self {
            shuffle: options.shuffle,
            uses,
            position,
            order: Vec::new(),
            shares,
            next_done: 0,
            warned: false,
        }
    }

    pub(super) fn choose(
        &mut self,
        pool: &mut Pool,
        generator: &mut Generator,
        n: usize,
        picks: &mut Vec<Pick>,
    ) -> Result<()> {
        pool.refresh(|_| {});
        let is_new = self.position.lanes.is_empty();
        if is_new {
            self.warn_of_overwritten_steps(pool)?;
            let lanes = pool.indexes.iter().map(|index| match index.len() {
                0 => (0, 0),
                items => (index.row(items - 1) + 1, items),
            });
            self.begin(Position {
                lanes: lanes.collect(),
                seed: generator.next_u64(),
                done: 0,
                ..self.position
            });
        }
        let lanes = self.position.lanes.iter().zip(&pool.indexes);
        let gone: Vec<_> =
            lanes.map(|(&(end, items), index)| items.saturating_sub(index.below(end))).collect();
        let mut rest = (self.position.done..self.shares.total() as usize).filter_map(|at| {
            let (view, item) =
                self.shares.locate(self.order.get(at).map_or(at as u64, |&item| item.into()));
            let row = pool.indexes[view].row(item.checked_sub(gone[view])?);
            let is_left = |uses: &Uses| uses.left(pool.views[view].window.slot(row), row) > 0;
            self.uses.as_ref().is_none_or(is_left).then_some((at, Pick { view: view as u32, row }))
        });
        picks.extend(rest.by_ref().take(n).map(|(_, pick)| pick));
        self.next_done = rest.next().map_or(usize::MAX, |(at, _)| at);
        if picks.is_empty() && is_new {
            self.position.lanes.clear();
            return Err(pool.shortage(
                n,
                0,
                &self.uses.as_ref().map_or(String::new(), Uses::explain),
            ));
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, pool: &Pool, picks: &[Pick]) {
        if let Some(uses) = &mut self.uses {
            for pick in picks {
                uses.spend(pool.views[pick.view as usize].window.slot(pick.row), pick.row);
            }
        }
        if self.next_done == usize::MAX {
            self.position =
                Position { epoch: self.position.epoch.saturating_add(1), ..Position::default() };
        } else {
            self.position.done = self.next_done;
        }
    }

    fn begin(&mut self, position: Position) {
        self.shares = Shares::new(position.lanes.iter().map(|&(_, items)| items));
        self.order.clear();
        if self.shuffle {
            self.order.extend(0..self.shares.total() as u32);
            self.order.shuffle(&mut Generator::seed_from_u64(position.seed));
        }
        self.position = position;
    }

    pub(super) fn seek(&mut self, pool: &Pool, position: Position) -> Result<()> {
        let (lanes, saved) = (pool.views.len(), position.lanes.len());
        let fits =
            position.lanes.iter().all(|&(_, items)| items <= pool.lanes.geometry.lane_capacity);
        ensure!(
            fits && (saved == 0 || saved == lanes),
            Schema,
            "the state is for a buffer of another size"
        );
        self.begin(position);
        Ok(())
    }

    fn warn_of_overwritten_steps(&mut self, pool: &Pool) -> Result<()> {
        let overwritten = |lane: Lane<'_>| {
            let census = lane.census();
            (census.steps_written - census.steps_held).saturating_sub(lane.cleared_steps())
        };
        let steps: u64 = pool.views.iter().map(|view| overwritten(view.lane(&pool.lanes))).sum();
        if steps == 0 || std::mem::replace(&mut self.warned, true) {
            return Ok(());
        }
        host::warn(&format!(
            "{steps} steps of {} were overwritten since the last clear, and no pass sees them; a \
             rollout of T steps needs up to 2T + 1 rows a lane",
            pool.lanes.location
        ))
    }
}
