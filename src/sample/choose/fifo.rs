//! Each item once, oldest first within a lane.

use super::Totals;
use crate::batch::memory;
use crate::batch::memory::check_memory;
use crate::error::ensure;
use crate::lane::{Cursor, NO_SLOT};
use crate::sample::eligible::{Exclusion, ItemPool, Pick};
use crate::sample::plan::Plan;
use crate::sample::stored::{StoredCursor, StoredFifo};
use crate::{Result, Sequences, Unit};

/// Refuses sequences that seem to leave no gaps, and would.
pub(crate) fn check_skips_no_step(unit: &Unit) -> Result<()> {
    let Unit::Sequences(Sequences {
        length,
        stride,
        cross_episodes: true,
        closing_rows: Some(_),
        ..
    }) = unit
    else {
        return Ok(());
    };
    // The length counts closing rows and the stride does not, and any step may have one.
    let most = length.div_ceil(2);
    ensure!(
        !(most + 1..=*length).contains(stride),
        Schema,
        "Fifo would lose steps between sequences of length {length} and stride {stride}: closing rows \
         take up some of the length, and the stride counts only steps; use a stride of {most} or \
         less, or leave out one of cross_episodes and closing_rows"
    );
    Ok(())
}

#[derive(Clone, Default)]
pub(crate) struct FifoPosition {
    /// One for each view.
    pub(super) cursors: Vec<Cursor>,
    /// The view that is served first. It goes round, so that no lane starves.
    pub(super) turn: usize,
    missed: u64,
    /// The steps that were still held when a cursor moved past them, and that no item had.
    pub passed_over: u64,
}

impl FifoPosition {
    /// The position before the oldest step that each lane shows now.
    pub fn new(pool: &mut ItemPool) -> Self {
        pool.refresh_views();
        let cursors = pool.views.iter().map(|view| Cursor { row: 0, steps: view.steps_before });
        Self { cursors: cursors.collect(), ..Self::default() }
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
            pool.allowed(view, ranks).peekable()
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
            let because = if found == 0 { Exclusion::AllDrawn } else { Exclusion::DrawnOnce };
            return Err(pool.shortage(n, found as u64, Some(because)));
        }
        picks.sort_by_key(|pick| pick.view);
        Ok(Self { turn, ..self.clone() })
    }

    /// Moves each lane's cursor past the last of its planned items, and counts the steps between them.
    pub fn move_past(&mut self, pool: &ItemPool, plan: &Plan) {
        let (mut items, count) = (0, |slot| pool.lanes.place_at(slot).count);
        // Single steps are counted for a whole lane at once, which saves reading each one's place.
        let are_steps = plan.length.is_none();
        for picks in plan.picks.chunk_by(|a, b| are_steps && a.view == b.view) {
            items += picks.len();
            let slots = &plan.main.step[plan.positions(items - 1)];
            let mut steps = slots.iter().copied().filter(|&slot| slot != NO_SLOT);
            let (first, cursor) = (steps.clone().next(), &mut self.cursors[picks[0].view as usize]);
            let before = first.map_or(0, count).saturating_sub(picks.len() as u64);
            self.passed_over = self.passed_over.saturating_add(before.saturating_sub(cursor.steps));
            cursor.row = picks[picks.len() - 1].row + 1;
            cursor.steps = cursor.steps.max(steps.next_back().map_or(0, count));
        }
    }

    /// Gives the next turn to the lane after those of `picks`, which someone else has chosen.
    #[cfg(feature = "python")]
    pub(super) fn turn_after(&mut self, picks: &[Pick]) {
        self.turn =
            picks.last().map_or(self.turn, |it| (it.view as usize + 1) % self.cursors.len());
    }

    pub fn stored(&self) -> StoredFifo {
        let cursors = self.cursors.iter().map(|it| StoredCursor { row: it.row, steps: it.steps });
        StoredFifo {
            cursors: cursors.collect(),
            turn: self.turn,
            missed: self.missed,
            passed_over: self.passed_over,
        }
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
            Cursor { row: cursor.row.min(shared), steps: cursor.steps.min(steps) }
        });
        Ok(Self {
            cursors: cursors.collect(),
            turn,
            missed: stored.missed,
            passed_over: stored.passed_over,
        })
    }
}
