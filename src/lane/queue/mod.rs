//! A buffer that is a queue: its items, the position that all of its consumers share, and the
//! writers that wait for them.
//!
//! The position has a [`Cursor`] for each lane, which only rises. A consumer reads the position,
//! chooses items from there, and takes them by one swap. A writer waits until the rows that its
//! call would push out of the lane lie behind the cursor. `unit` says how far items reach,
//! `position` reads and moves the cursors, and `room` is the writer's side.

mod position;
mod room;
mod unit;

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use position::vector_words;
pub(crate) use position::{Cursor, PositionTotals, SavedCursor};
pub(crate) use unit::{QueueUnit, StoredEpisodes, StoredSequences};

use super::{Lane, Lanes, Owners};
use crate::Result;
use crate::segment::{Locks, Token};

/// The lanes of a buffer that is a queue.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    pub lanes: &'a Lanes,
    pub unit: &'a QueueUnit,
}

impl Lanes {
    #[inline]
    pub fn queue(&self) -> Option<Queue<'_>> {
        self.queue_unit.as_ref().map(|unit| Queue { lanes: self, unit })
    }
}

impl Queue<'_> {
    /// Whether the last call of the lane's writer found no room, and still would at `cursor`. The
    /// writer may be dead.
    pub fn is_full(self, lane: Lane<'_>, cursor: Cursor) -> bool {
        lane.head.wanted_cursor.load(Relaxed) > cursor.row.max(lane.head.floor.load(Relaxed))
    }

    /// Whether some writer is alive, and none can write before more is taken than `cursors` say.
    pub fn all_writers_wait(self, cursors: &[Cursor]) -> Result<bool> {
        let (mut owners, mut waiting) = (Owners::default(), HashSet::new());
        let ids = |lane: Lane<'_>| [&lane.head.owner, &lane.head.thread].map(|it| it.load(Relaxed));
        for (lane, &cursor) in self.lanes.iter().zip(cursors) {
            if self.is_full(lane, cursor) && owners.has_writer(lane)? {
                let [owner, thread] = ids(lane);
                waiting.insert(owner);
                // A thread that sleeps in one writer cannot use its others either.
                waiting.extend(room::sleeping_thread(thread));
            }
        }
        if waiting.is_empty() {
            return Ok(false);
        }
        for lane in self.lanes.iter() {
            if !ids(lane).iter().any(|id| waiting.contains(id)) && owners.has_writer(lane)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Says, for as long as the result is kept, that a sampler waits. It is only for display, so a
    /// failure is no error.
    pub fn show_waiting_sampler(self) -> Option<Locks> {
        let locks = self.lanes.segment.locks().ok()?;
        locks.try_share(&Token::Starved).ok().map(|_| locks)
    }

    /// Whether a live sampler has been waiting for items for more than a moment.
    pub fn has_waiting_sampler(self) -> Result<bool> {
        self.lanes.segment.is_held(&Token::Starved)
    }
}
