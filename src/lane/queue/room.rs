//! A writer's side of a queue: which of its lane's rows may go, and waiting until more may.
//!
//! The position is no pin. A pin guards slots, but samplers see only the rows that are held, so a
//! writer waits until those will still include all that the untaken items need.

use std::sync::atomic::Ordering::Relaxed;

use super::Queue;
use crate::error::ensure;
use crate::lane::{Flags, Lane};
use crate::segment::{Wait, kill_point, thread_mark};
use crate::{Error, Result};

/// The mark of a head's `thread`, if that thread is asleep in a wait for room. Marks are odd, and a
/// sleeper clears that bit.
pub(super) fn sleeping_thread(word: u64) -> Option<u64> {
    (word != 0 && word & 1 == 0).then_some(word | 1)
}

impl Queue<'_> {
    /// How many rows before its anchor an item needs.
    fn rows_behind(self) -> u64 {
        self.unit.steps_behind().saturating_add(self.lanes.depth())
    }

    /// No item that is still to be taken needs a row of `lane` below this one.
    pub fn unneeded_below(self, lane: Lane<'_>) -> u64 {
        self.taken_below(lane).saturating_sub(self.rows_behind())
    }

    /// For the lane's writer: the cursor from which on no item needs a row below `row`.
    pub fn cursor_past(self, row: u64) -> u64 {
        if row == 0 { 0 } else { row.saturating_add(self.rows_behind()) }
    }

    /// Like [`Self::cursor_past`], but lower where an episode begins, since its items need no
    /// earlier row. `begins` says that one does right after the committed rows.
    pub fn least_cursor_past(self, lane: Lane<'_>, row: u64, begins: bool) -> u64 {
        let (held, most) = (lane.held(), self.cursor_past(row));
        let is_head = |&at: &u64| self.lanes.flags_at(held.slot(at)).intersects(Flags::HEAD);
        let head = (row.max(held.start)..most.min(held.end)).find(is_head);
        head.or((begins && row <= held.end).then_some(held.end)).map_or(most, |it| it.min(most))
    }

    /// The highest that consumers can move the lane's cursor before its writer commits more.
    fn frontier(self, lane: Lane<'_>) -> u64 {
        let held = lane.held();
        let Some(last) = (held.first..held.end).next_back() else { return held.end };
        let (flags, place) =
            (self.lanes.flags_at(held.slot(last)), self.lanes.place_at(held.slot(last)));
        let steps = match self.unit.crosses_episodes() {
            true => place.count,
            false if lane.is_final(&held, last, flags) => 0,
            false => place.step + 1,
        };
        lane.row_of_newest(&held, self.unit.steps_undecided(steps))
    }

    /// For the lane's writer: waits until its cursor is at least `wanted`. Fails at once with
    /// [`Error::Schema`] if it cannot get there.
    pub fn wait_for_cursor(self, lane: Lane<'_>, wanted: u64, wait: &mut Wait) -> Result<()> {
        let (head, location) = (lane.head, self.lanes.location());
        head.thread.store(thread_mark(), Relaxed);
        if self.taken_below(lane) < wanted {
            ensure!(
                wanted <= self.frontier(lane),
                Schema,
                "this call could never fit in the queue {location}: lane {} holds {} rows{}, and \
                 must keep those of an item of {} that is not complete; write fewer rows at once, \
                 or create the queue larger or with fewer lanes",
                lane.index,
                self.lanes.lane_capacity(),
                if self.lanes.segment.header.max_bytes == 0 {
                    ""
                } else {
                    " and its share of max_bytes"
                },
                self.unit
            );
            // The mark outlasts a timeout, so that a writer which tries again and again counts too.
            let is_news = head.wanted_cursor.swap(wanted, Relaxed) != wanted;
            head.thread.store(thread_mark() & !1, Relaxed);
            kill_point("queue.waiting");
            if is_news {
                // A sampler that lacks items may now have a short batch, or rows to pass over.
                self.lanes.data_bell().ring();
            }
            let waited = self.sleep_until(lane, wanted, wait);
            head.thread.store(thread_mark(), Relaxed);
            waited?;
        }
        head.wanted_cursor.store(0, Relaxed);
        Ok(())
    }

    fn sleep_until(self, lane: Lane<'_>, wanted: u64, wait: &mut Wait) -> Result<()> {
        while self.taken_below(lane) < wanted {
            self.lanes.segment.ensure_owner()?;
            wait.listen(self.lanes.room_bell(), || {
                Error::Timeout(format!(
                    "lane {} of the queue {} is full of items that no Fifo sampler has taken; \
                     draw them, or create the queue larger",
                    lane.index,
                    self.lanes.location()
                ))
            })?;
        }
        Ok(())
    }
}
