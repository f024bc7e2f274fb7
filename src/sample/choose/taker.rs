//! Fifo on a queue, where the position is the buffer's.
//!
//! Each choice starts from the shared position, and counts only once a swap has moved that.

use super::Totals;
use super::fifo::FifoPosition;
use crate::lane::{Copied, Lanes, PositionTotals, Queue};
use crate::sample::eligible::{ItemPool, Rule};
use crate::sample::plan::Plan;
use crate::{Error, Result};

pub(crate) struct Taker {
    partial: bool,
    /// The shared position as it was last read.
    totals: PositionTotals,
    /// Where the last choice leads. Its `passed_over` counts from that reading.
    next: FifoPosition,
    /// The steps that this sampler's swaps have passed over.
    pub passed_over: u64,
}

fn queue(lanes: &Lanes) -> Queue<'_> {
    lanes.queue().expect("only a queue has takers")
}

impl Taker {
    pub fn new(partial: bool) -> Self {
        Self { partial, totals: Default::default(), next: Default::default(), passed_over: 0 }
    }

    /// Reads the position, and has the views look again so that they are no older than it.
    pub(super) fn catch_up(&mut self, pool: &mut ItemPool) {
        self.totals = queue(&pool.lanes).read(&mut self.next.cursors);
        (self.next.turn, self.next.passed_over) = (self.totals.turn as usize, 0);
        pool.next_draw();
    }

    /// Picks the next items: fewer than `n` if no writer can add any before some are taken.
    pub fn choose(
        &mut self,
        pool: &mut ItemPool,
        n: usize,
        totals: &mut Totals,
        plan: &mut Plan,
    ) -> Result<()> {
        let (mut partial, mut has_passed) = (self.partial, false);
        self.catch_up(pool);
        loop {
            plan.picks.clear();
            totals.reset();
            let (available, shortage) = match self.next.choose(pool, partial, n, totals, plan) {
                Err(Error::NotEnoughData(cause)) => (cause.available, Error::NotEnoughData(cause)),
                chosen => return chosen.map(|next| self.next = next),
            };
            // A writer may be waiting for the very rows that can never be items.
            if !has_passed && self.pass_over(pool) {
                has_passed = self.take(&pool.lanes)?;
                self.catch_up(pool);
            } else if !partial && available > 0 && self.all_writers_wait(&pool.lanes)? {
                // They may have written more before they came to wait.
                pool.next_draw();
                partial = true;
            } else {
                return Err(shortage);
            }
        }
    }

    fn all_writers_wait(&self, lanes: &Lanes) -> Result<bool> {
        queue(lanes).all_writers_wait(&self.next.cursors)
    }

    /// Moves the cursors past the planned items, and on to the next that could be drawn.
    pub fn move_past(&mut self, pool: &ItemPool, plan: &Plan) {
        self.next.move_past(pool, plan);
        self.pass_over(pool);
    }

    /// Makes the last choice the position. False if another consumer has moved that meanwhile.
    pub fn take(&mut self, lanes: &Lanes) -> Result<bool> {
        let mut totals = self.totals;
        totals.turn = self.next.turn as u64;
        totals.passed_over = totals.passed_over.saturating_add(self.next.passed_over);
        let is_taken = queue(lanes).swap(totals, &self.next.cursors)?;
        if is_taken {
            self.passed_over = self.passed_over.saturating_add(self.next.passed_over);
        }
        Ok(is_taken)
    }

    /// Moves each cursor to the lowest row that is or may become an anchor. Says whether any moved.
    fn pass_over(&mut self, pool: &ItemPool) -> bool {
        let mut has_moved = false;
        for ((at, view), cursor) in (0..).zip(&pool.views).zip(&mut self.next.cursors) {
            let (index, lane) = (&pool.indexes[at as usize], view.lane(&pool.lanes));
            let item = pool.allowed(at, index.below(cursor.row)..index.len()).next();
            let row = item.map_or_else(|| next_possible_anchor(pool, at as usize), |it| it.row);
            if row <= cursor.row {
                continue;
            }
            let steps = lane.steps_before(&view.held, row);
            // Only a `clear`, or another consumer's swap, lets a writer overwrite these rows.
            if lane.was_intact(cursor.row.max(view.held.start), Copied::now()) {
                self.next.passed_over +=
                    steps.saturating_sub(cursor.steps.max(lane.cleared_steps()));
                (cursor.row, cursor.steps, has_moved) = (row, cursor.steps.max(steps), true);
            }
        }
        has_moved
    }
}

/// For a cluster, whose learner chooses the items.
#[cfg(feature = "python")]
impl Taker {
    /// Moves the position past the rows that can never be items.
    pub fn pass_over_now(&mut self, pool: &mut ItemPool) -> Result<()> {
        loop {
            self.catch_up(pool);
            pool.refresh(|_| {});
            if !self.pass_over(pool) || self.take(&pool.lanes)? {
                return Ok(());
            }
        }
    }

    /// Takes the picks of `plan`, which come lane after lane, unless any has been taken or cleared.
    pub fn claim(
        &mut self,
        pool: &mut ItemPool,
        plan: &mut Plan,
        receipt: Option<u64>,
    ) -> Result<bool> {
        loop {
            self.catch_up(pool);
            pool.refresh(|_| {});
            let is_untaken = |at: usize, row: u64| {
                let (cursor, view) = (self.next.cursors[at], &pool.views[at]);
                (cursor.row.max(view.held.first)..view.end).contains(&row)
            };
            if !plan.picks.iter().all(|pick| is_untaken(pick.view as usize, pick.row)) {
                return Ok(false);
            }
            plan.lay_out(pool)?;
            self.next.turn_after(&plan.picks);
            self.move_past(pool, plan);
            self.totals.receipt = receipt.unwrap_or(self.totals.receipt);
            if self.take(&pool.lanes)? {
                return Ok(true);
            }
        }
    }
}

/// The lowest row of a view that later steps could make an anchor.
fn next_possible_anchor(pool: &ItemPool, at: usize) -> u64 {
    let (view, row) = (&pool.views[at], pool.indexes[at].decided());
    let place = |row| pool.lanes.place_at(view.held.slot(row));
    let skipped = match pool.rule {
        _ if row >= view.end => 0,
        Rule::Sequences(rule) => {
            let place = place(row);
            let number =
                if rule.cross_episodes { place.count.saturating_sub(1) } else { place.step };
            let to_next = number.next_multiple_of(rule.stride) - number;
            to_next.saturating_sub(rule.has_closing_items().into())
        }
        Rule::Episodes { max_length: Some(most), .. } if place(view.end - 1).step >= most => {
            u64::MAX
        }
        _ => 0,
    };
    row.saturating_add(skipped).min(view.end)
}
