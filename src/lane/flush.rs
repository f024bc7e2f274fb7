//! Buffers on a disk: what a flush promises, and what is left of it after a reboot.
//!
//! The kernel writes pages back in any order, so after a crash only flushed rows are known to be
//! whole, and of those only the ones that `reclaimed` has not given up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::{Lane, Lanes};
use crate::error::ensure;
use crate::segment::{FOREVER, Location, Locks, Token, Wait, kill_point, os};
use crate::{Error, Result};

impl Lanes {
    /// Waits until every step committed so far would survive a reboot.
    pub fn flush(&self) -> Result<()> {
        if !self.is_durable() {
            return Ok(());
        }
        let _updating = self.lock_updates()?;
        let censuses: Vec<_> = self.iter().map(Lane::census).collect();
        self.sync()?;
        for (lane, census) in self.iter().zip(censuses) {
            lane.head.earlier_steps.store(census.steps_written, Relaxed);
            lane.head.earlier_episodes.store(census.episodes_begun, Relaxed);
            lane.head.flushed.store(census.window.end, Relaxed);
            kill_point("flush.marked");
        }
        // A writer that reclaims now sees `flushed`, or its `reclaimed` goes to the disk with it.
        fence(SeqCst);
        self.sync()?;
        self.control().recoverable.store(1, Relaxed);
        self.sync_word(&self.control().recoverable)
    }

    /// Flushes a buffer that was given a path, which says that it is meant to last.
    pub fn flush_if_kept(&self) -> Result<()> {
        if matches!(self.location, Location::File(_)) && self.is_published() {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Puts a file that was last used in another boot back to its last flush.
    pub fn recover(&self) -> Result<()> {
        let (control, boot) = (self.control(), os::boot()?);
        if control.boot.load(SeqCst) == boot {
            return Ok(());
        }
        let _recovering = self.lock(&Token::Recovering, "recovering")?;
        if control.boot.load(SeqCst) == boot {
            return Ok(());
        }
        ensure!(
            control.recoverable.load(Relaxed) == 1,
            Format,
            "{} cannot be trusted: it comes from before a reboot or from another machine, and was \
             never flushed, or not since its last update; remove it, and restore a snapshot",
            self.location
        );
        for lane @ Lane { head, .. } in self.iter() {
            let end = head.flushed.load(Relaxed).max(head.reclaimed.load(Relaxed));
            head.committed.store(end, Relaxed);
            head.cut_at.store(end, Relaxed);
            head.floor.fetch_min(end, Relaxed);
            head.cleared_steps.fetch_min(head.earlier_steps.load(Relaxed), Relaxed);
            head.resumed_at.store(end, Relaxed);
            head.resumed_steps.store(lane.census().steps_written, Relaxed);
        }
        control.boot.store(boot, SeqCst);
        Ok(())
    }

    /// Keeps out whoever else would rewrite mutable fields, or flush them.
    pub(super) fn lock_updates(&self) -> Result<Locks> {
        self.lock(&Token::Updating, "updating or flushing")
    }

    /// Half of a rewritten value may reach the disk, so the disk must first say not to trust it.
    pub(super) fn before_updating(&self) -> Result<()> {
        let recoverable = &self.control().recoverable;
        recoverable.store(0, Relaxed);
        if self.is_durable() { self.sync_word(recoverable) } else { Ok(()) }
    }

    fn lock(&self, token: &Token, doing: &str) -> Result<Locks> {
        let (locks, mut wait) = (self.locks()?, Wait::new(FOREVER));
        while !locks.try_lock(token)? {
            let location = &self.location;
            wait.pause(Error::Timeout(format!("another process is {doing} {location}")))?;
        }
        Ok(locks)
    }
}

impl Lane<'_> {
    /// Before flushed rows from `row` on are overwritten, the disk must know that they are gone.
    pub(super) fn before_overwriting(self, row: u64) -> Result<()> {
        let at_risk =
            row < self.head.flushed.load(Relaxed) && self.head.reclaimed.load(Relaxed) > row;
        if at_risk { self.segment.sync_word(&self.head.reclaimed) } else { Ok(()) }
    }
}
