//! Which writer owns a lane.
//!
//! A writer locks one byte, named by a random id, and puts that id into the head of each of its
//! lanes. A lock for each lane would do as well, but the kernel walks all locks of a file at every
//! call, which is quadratic in the lanes.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::Lane;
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
            self.is_alive.insert(owner, lane.segment.is_held(&Token::Worker(Job::Writing, owner))?);
        }
        Ok(owner != 0 && self.is_alive[&owner])
    }

    pub fn has_writer(&mut self, lane: Lane<'_>) -> Result<bool> {
        self.is_alive(lane, lane.head.owner.load(Acquire))
    }

    /// The id of the live process that writes this lane, as that process knows it.
    pub fn writer_pid(&mut self, lane: Lane<'_>) -> Result<Option<u32>> {
        let pid = lane.head.writer_pid.load(Relaxed) as u32;
        Ok((pid != 0 && self.has_writer(lane)?).then_some(pid))
    }

    /// Gives a lane without a live writer to `writer`, who must have locked that id.
    pub fn try_claim(&mut self, lane: Lane<'_>, writer: u64) -> Result<bool> {
        let owner = lane.head.owner.load(Acquire);
        Ok(!self.is_alive(lane, owner)?
            && lane.head.owner.compare_exchange(owner, writer, AcqRel, Relaxed).is_ok())
    }

    /// Cuts the episode that a dead writer left open. Says whether there was one.
    pub fn cut_if_abandoned(&mut self, lane: Lane<'_>) -> Result<bool> {
        let window = lane.window();
        let (end, is_open) = (window.end, !window.cut && lane.segment.schema.has_episodes());
        // Whoever has the lane next begins a new episode, so the cut is true even if we are late.
        let abandoned = is_open && end > 0 && !self.has_writer(lane)? && lane.window().end == end;
        Ok(abandoned && lane.head.cut_at.fetch_max(end, Relaxed) < end)
    }
}

impl Lane<'_> {
    /// For the lane's owner.
    pub fn disown(self) {
        self.head.writer_pid.store(0, Relaxed);
        self.head.owner.store(0, Release);
    }

    /// Cuts the episode that a dead writer left open. Says whether there was one.
    pub fn cut_if_abandoned(self) -> Result<bool> {
        Owners::default().cut_if_abandoned(self)
    }
}
