//! Each item once, oldest first within a lane.

use serde::{Deserialize, Serialize};

use crate::batch::memory;
use crate::error::ensure;
use crate::lane::NO_SLOT;
use crate::sample::plan::Plan;
use crate::sample::pool::{Pick, Pool};
use crate::{Fifo, Result};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Cursor {
    /// The lowest anchor not yet drawn.
    row: u64,
    /// The lane's steps up to the last one that was read or counted as missed.
    steps: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    cursors: Vec<Cursor>,
    /// The lane that is served first, so that none starves.
    turn: usize,
    missed: u64,
}

impl Position {
    pub(super) fn has_moved(&self) -> bool {
        self.cursors.iter().any(|cursor| cursor.row > 0)
    }
}

pub(crate) struct Queue {
    partial: bool,
    pub position: Position,
    /// What accepting the last choice changes.
    moved: Vec<(usize, Cursor)>,
    next_turn: usize,
}

impl Queue {
    pub(super) fn new(options: Fifo, pool: &mut Pool) -> Self {
        pool.refresh_views();
        let cursors = pool.views.iter().map(|view| Cursor { row: 0, steps: view.steps_before });
        let position = Position { cursors: cursors.collect(), turn: 0, missed: 0 };
        Self { partial: options.partial, position, moved: Vec::new(), next_turn: 0 }
    }

    /// Counts the steps that have left the refreshed views unread. Cleared ones are not missed.
    pub(in crate::sample) fn missed(&mut self, pool: &Pool) -> u64 {
        for (cursor, view) in self.position.cursors.iter_mut().zip(&pool.views) {
            if cursor.steps < view.steps_before {
                let accounted = cursor.steps.max(view.lane(&pool.lanes).cleared_steps());
                let missed = view.steps_before.saturating_sub(accounted);
                self.position.missed = self.position.missed.saturating_add(missed);
                cursor.steps = view.steps_before;
            }
        }
        self.position.missed
    }

    pub(super) fn choose(
        &mut self,
        pool: &mut Pool,
        n: usize,
        picks: &mut Vec<Pick>,
    ) -> Result<()> {
        pool.refresh(|_| {});
        self.missed(pool);
        let unread = pool.indexes.iter().zip(&self.position.cursors);
        let mut unread: Vec<_> =
            unread.map(|(index, cursor)| index.below(cursor.row)..index.len()).collect();
        let total: u64 = unread.iter().map(|items| items.end - items.start).sum();
        if total < if self.partial { 1 } else { n as u64 } {
            return Err(pool.shortage(n, total, "each item is drawn once"));
        }
        // Lanes get equal shares, and what one cannot fill goes round again.
        let (lanes, mut wanted) = (unread.len(), total.min(n as u64));
        memory::reserve(picks, wanted as usize)?;
        let mut taken: Vec<_> = unread.iter().map(|items| items.start..items.start).collect();
        self.next_turn = self.position.turn;
        while wanted > 0 {
            let share =
                (wanted / unread.iter().filter(|items| !items.is_empty()).count() as u64).max(1);
            for view in (self.next_turn..lanes).chain(0..self.next_turn) {
                let count = share.min(wanted).min(unread[view].end - unread[view].start);
                (unread[view].start, wanted) = (unread[view].start + count, wanted - count);
                taken[view].end += count;
                if count > 0 {
                    self.next_turn = (view + 1) % lanes;
                }
            }
        }
        for (view, items) in taken.into_iter().enumerate() {
            picks.extend(
                items.map(|older| Pick { view: view as u32, row: pool.indexes[view].row(older) }),
            );
        }
        Ok(())
    }

    pub(super) fn review(&mut self, pool: &Pool, picks: &[Pick], plan: &Plan) {
        self.moved.clear();
        let mut items = 0;
        for lane in picks.chunk_by(|a, b| a.view == b.view) {
            items += lane.len();
            let (Pick { view, row }, slots) =
                (lane[lane.len() - 1], &plan.main.step[plan.positions(items - 1)]);
            let last = slots.iter().copied().rfind(|&slot| slot != NO_SLOT).unwrap_or(NO_SLOT);
            self.moved.push((
                view as usize,
                Cursor { row: row + 1, steps: pool.lanes.place_at(last).count },
            ));
        }
    }

    pub(super) fn accept(&mut self) {
        for (view, Cursor { row, steps }) in self.moved.drain(..) {
            let cursor = &mut self.position.cursors[view];
            *cursor = Cursor { row, steps: steps.max(cursor.steps) };
        }
        self.position.turn = self.next_turn;
    }

    pub(super) fn seek(
        &mut self,
        pool: &Pool,
        mut position: Position,
        shared: &[u64],
    ) -> Result<()> {
        let (lanes, saved) = (pool.views.len(), position.cursors.len());
        ensure!(
            saved == lanes && position.turn < lanes,
            Schema,
            "the state is for {saved} lanes, not {lanes}"
        );
        // A buffer restored from an older snapshot gives new steps the numbers of lost ones.
        for ((cursor, view), &shared) in position.cursors.iter_mut().zip(&pool.views).zip(shared) {
            let lane = view.lane(&pool.lanes);
            let steps = lane.read(|held| lane.steps_before(held, shared.max(held.start)));
            *cursor = Cursor { row: cursor.row.min(shared), steps: cursor.steps.min(steps) };
        }
        (self.next_turn, self.position) = (position.turn, position);
        Ok(())
    }
}
