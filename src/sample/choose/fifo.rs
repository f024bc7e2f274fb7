//! Each item once, oldest first within a lane.

use super::Totals;
use crate::Result;
use crate::batch::memory;
use crate::error::ensure;
use crate::lane::NO_SLOT;
use crate::sample::eligible::{Exclusion, ItemPool, Pick};
use crate::sample::plan::{Plan, check_memory};
use crate::sample::stored::{StoredCursor, StoredFifo};

#[derive(Clone, Copy)]
struct LaneCursor {
    /// The lowest anchor not yet drawn.
    row: u64,
    /// The lane's steps up to the last one that was read or counted as missed.
    steps: u64,
}

#[derive(Clone, Default)]
pub(crate) struct FifoPosition {
    /// One for each view.
    cursors: Vec<LaneCursor>,
    /// The view that is served first. It goes round, so that no lane starves.
    turn: usize,
    missed: u64,
}

impl FifoPosition {
    /// The position before the oldest step that each lane shows now.
    pub fn new(pool: &mut ItemPool) -> Self {
        pool.refresh_views();
        let cursors = pool.views.iter().map(|view| LaneCursor { row: 0, steps: view.steps_before });
        Self { cursors: cursors.collect(), turn: 0, missed: 0 }
    }

    /// Counts the steps that have left the refreshed views unread. Cleared ones are not missed.
    pub fn count_missed(&mut self, pool: &ItemPool) -> u64 {
        for (cursor, view) in self.cursors.iter_mut().zip(&pool.views) {
            if cursor.steps < view.steps_before {
                let accounted = cursor.steps.max(view.lane(&pool.lanes).cleared_steps());
                let missed = view.steps_before.saturating_sub(accounted);
                (self.missed, cursor.steps) =
                    (self.missed.saturating_add(missed), view.steps_before);
            }
        }
        self.missed
    }

    /// Picks the next items, lane after lane. Gives a copy of the position with the next turn,
    /// which [`Self::move_past`] completes once the items are planned.
    pub fn choose(
        &mut self,
        pool: &mut ItemPool,
        partial: bool,
        n: usize,
        totals: &mut Totals,
        plan: &mut Plan,
    ) -> Result<Self> {
        pool.refresh(|_| {});
        self.count_missed(pool);
        let (pool, least, mut total) = (&*pool, if partial { 1 } else { n }, 0);
        let unread = (0..).zip(&pool.indexes).zip(&self.cursors).map(|((view, index), cursor)| {
            let ranks = index.below(cursor.row)..index.len();
            total += (ranks.end - ranks.start) as usize;
            let items = ranks.map(move |older| Pick { view, row: index.row(older) });
            items.filter(|&pick| pool.draws_left(pick) > 0).peekable()
        });
        let (mut unread, mut turn): (Vec<_>, _) = (unread.collect(), self.turn);
        let wanted = if total < least && !totals.is_limited() { 0 } else { total.min(n) };
        let picks = &mut plan.picks;
        memory::reserve(picks, wanted)?;
        check_memory(wanted, size_of::<Pick>())?;
        // Lanes get equal shares, and what one cannot fill goes round again.
        while picks.len() < wanted && !totals.has_refused() {
            let open = unread.iter_mut().filter_map(|items| items.peek()).count();
            let Some(share) = (wanted - picks.len()).checked_div(open) else { break };
            // A batch that may end at any item takes one from each lane in turn.
            let share = if totals.is_limited() { 1 } else { share.max(1) };
            for view in (turn..unread.len()).chain(0..turn) {
                let before = picks.len();
                let items = unread[view].by_ref().take(share.min(wanted - before));
                picks.extend(items.take_while(|&pick| totals.admits(pool, pick)));
                if picks.len() > before {
                    turn = (view + 1) % unread.len();
                }
            }
        }
        if picks.len() < least && !totals.is_full() {
            let found = if total < least { total } else { picks.len() };
            return Err(pool.shortage(n, found as u64, Some(Exclusion::DrawnOnce)));
        }
        picks.sort_by_key(|pick| pick.view);
        Ok(Self { turn, ..self.clone() })
    }

    /// Moves each lane's cursor past the last of its planned items.
    pub fn move_past(&mut self, pool: &ItemPool, plan: &Plan) {
        let mut items = 0;
        for lane in plan.picks.chunk_by(|a, b| a.view == b.view) {
            items += lane.len();
            let slots = &plan.main.step[plan.positions(items - 1)];
            let last = slots.iter().copied().rfind(|&slot| slot != NO_SLOT).unwrap_or(NO_SLOT);
            let cursor = &mut self.cursors[lane[0].view as usize];
            cursor.row = lane[lane.len() - 1].row + 1;
            cursor.steps = cursor.steps.max(pool.lanes.place_at(last).count);
        }
    }

    pub fn stored(&self) -> StoredFifo {
        let cursors = self.cursors.iter().map(|it| StoredCursor { row: it.row, steps: it.steps });
        StoredFifo { cursors: cursors.collect(), turn: self.turn, missed: self.missed }
    }

    pub fn load(pool: &ItemPool, stored: &StoredFifo, shared: &[u64]) -> Result<Self> {
        let (lanes, saved, turn) = (pool.views.len(), stored.cursors.len(), stored.turn);
        ensure!(
            saved == lanes && turn < lanes,
            Schema,
            "the state is for {saved} lanes, not {lanes}"
        );
        // A buffer restored from an older snapshot gives new steps the numbers of lost ones, so no
        // cursor may stay beyond the rows that the state shares with the buffer.
        let cursors = stored.cursors.iter().zip(&pool.views).zip(shared);
        let cursors = cursors.map(|((cursor, view), &shared)| {
            let lane = view.lane(&pool.lanes);
            let steps = lane.read(|held| lane.steps_before(held, shared.max(held.start)));
            LaneCursor { row: cursor.row.min(shared), steps: cursor.steps.min(steps) }
        });
        Ok(Self { cursors: cursors.collect(), turn, missed: stored.missed })
    }
}
