//! Which writer owns a lane.
//!
//! A writer locks one byte, named by a random id, and puts that id into the head of each of its
//! lanes. A lock for each lane would do as well, but the kernel walks all locks of a file at every
//! call, which is quadratic in the lanes.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use super::Lane;
use super::protocol::Owner;
use crate::Result;
use crate::segment::{Job, Token};

/// Tells which lanes have a live writer, with one system call for each writer.
#[derive(Default)]
pub(crate) struct Owners {
    is_alive: HashMap<u64, bool>,
}

impl Owners {
    fn is_alive(&mut self, lane: Lane<'_>, owner: u64) -> Result<bool> {
        if owner != 0 && !self.is_alive.contains_key(&owner) {
            self.is_alive
                .insert(owner, lane.lanes.segment.is_held(&Token::Worker(Job::Writing, owner))?);
        }
        Ok(owner != 0 && self.is_alive[&owner])
    }

    pub fn has_writer(&mut self, lane: Lane<'_>) -> Result<bool> {
        self.is_alive(lane, Owner(&lane.head.owner).id())
    }

    /// The id of the live process that writes this lane, as that process knows it.
    pub fn writer_pid(&mut self, lane: Lane<'_>) -> Result<Option<u32>> {
        let pid = lane.head.writer_pid.load(Relaxed) as u32;
        Ok((pid != 0 && self.has_writer(lane)?).then_some(pid))
    }

    /// Gives a lane without a live writer to `writer`, who must have locked that id.
    pub fn try_claim(&mut self, lane: Lane<'_>, writer: u64) -> Result<bool> {
        let owner = Owner(&lane.head.owner).id();
        Ok(!self.is_alive(lane, owner)? && Owner(&lane.head.owner).replace(owner, writer))
    }

    /// Cuts the episode that a dead writer left open. Says whether there was one.
    pub fn cut_if_abandoned(&mut self, lane: Lane<'_>) -> Result<bool> {
        let held = lane.held();
        let (end, is_open) = (held.end, !held.cut && lane.lanes.schema.has_episodes());
        // Whoever has the lane next begins a new episode, so the cut is true even if we are late.
        let abandoned = is_open && end > 0 && !self.has_writer(lane)? && lane.held().end == end;
        Ok(abandoned && lane.head.cut_at.fetch_max(end, Relaxed) < end)
    }
}

impl Lane<'_> {
    /// For the lane's owner.
    pub fn disown(self) {
        self.head.writer_pid.store(0, Relaxed);
        Owner(&self.head.owner).give_up();
    }

    /// Whether a writer has it, or died without giving it up.
    #[cfg(feature = "cli")]
    pub fn was_left_claimed(self) -> bool {
        Owner(&self.head.owner).id() != 0
    }
}
