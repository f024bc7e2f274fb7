//! Buffers on a disk: what must be synced, and when, for flushed steps to survive a crash.
//!
//! The kernel writes pages back in any order, so after a crash only flushed rows are known to be
//! whole, and of those only the ones that `reclaimed` has not given up. An update leaves the synced
//! copy of a row's mutable fields alone, so that `recover.rs` can go back to it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::protocol::Counters;
use super::{Lane, Lanes};
use crate::segment::{Locks, Token, Wait, kill_point};
use crate::{Error, Result};

/// A handle that is merely dropped does not wait for ever for an updater that was stopped.
const PATIENCE_OF_A_DROP: Duration = Duration::from_secs(10);

impl Lanes {
    /// Waits until every step committed so far would survive a reboot.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        if !self.segment.is_durable() {
            return Ok(());
        }
        let _updating = self.lock_updates(timeout)?;
        let censuses: Vec<_> = self.iter().map(Lane::census).collect();
        self.segment.sync()?;
        for (lane, census) in self.iter().zip(&censuses) {
            lane.head.earlier_steps.store(census.steps_written, Relaxed);
            lane.head.earlier_episodes.store(census.episodes_begun, Relaxed);
        }
        Counters::mark_flushed(
            self.iter().map(Lane::counters).zip(censuses.iter().map(|it| it.held.end)),
        );
        self.queue().inspect(|queue| queue.mark_flushed());
        self.segment.sync()?;
        self.control().updates_flushed.store(1, Relaxed);
        self.end_update_period()
    }

    /// Flushes a buffer that has a name on a disk, unless nothing is new. Whoever closes calls it.
    pub fn flush_if_kept(&self, timeout: Duration) -> Result<()> {
        let is_new = |lane: Lane<'_>| lane.head.flushed.load(Relaxed) != lane.held().end;
        let has_news = || {
            self.control().updates_flushed.load(Relaxed) == 0
                || self.iter().any(is_new)
                || self.queue().is_some_and(|queue| queue.has_moved_since_flush())
        };
        if self.segment.is_durable() && self.segment.is_published() && has_news() {
            self.flush(timeout)
        } else {
            Ok(())
        }
    }

    /// Keeps out whoever else would rewrite mutable fields, or flush them.
    pub fn lock_updates(&self, timeout: Duration) -> Result<Locks> {
        let (locks, mut wait) = (self.segment.locks()?, Wait::new(timeout));
        while !locks.try_lock(&Token::Updating)? {
            let location = self.location();
            wait.pause(|| {
                Error::Timeout(format!("another process is updating or flushing {location}"))
            })?;
        }
        Ok(locks)
    }

    /// Gives the period that an update stamps its rows with. `was_updated_in` says whether one of
    /// its flushed rows has a period's stamp, and so has its synced value in the copy to be filled.
    /// `sync_values` must put the mutable fields on the disk.
    pub fn before_updating(
        &self,
        was_updated_in: impl FnOnce(u32) -> bool,
        sync_values: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<u32> {
        let control = self.control();
        if !self.segment.is_durable() {
            return Ok(0);
        }
        control.updates_flushed.store(0, Relaxed);
        let period = control.update_period.load(Relaxed);
        // The two differ if a process died while it ended a period.
        if period != control.synced_period.load(Relaxed) || was_updated_in(period as u32) {
            sync_values()
                .and_then(|()| self.versions.sync())
                .map_err(|error| self.segment.sync_failure(error))?;
            self.end_update_period()?;
        }
        Ok(control.update_period.load(Relaxed) as u32)
    }

    /// Says that every update so far is on the disk. The caller has synced them, under their lock.
    fn end_update_period(&self) -> Result<()> {
        let control = self.control();
        let next = control.update_period.load(Relaxed).wrapping_add(1);
        control.synced_period.store(next, Relaxed);
        kill_point("flush.period");
        self.segment.sync_word(&control.synced_period)?;
        control.update_period.store(next, Relaxed);
        Ok(())
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        if self.flushes_when_dropped.load(Relaxed) {
            // Whoever wants to hear of a failure closes the buffer.
            let _ = self.flush_if_kept(PATIENCE_OF_A_DROP);
        }
    }
}

impl Lane<'_> {
    /// Whether a crash would leave this row.
    pub fn is_flushed(self, row: u64) -> bool {
        self.lanes.segment.is_durable() && row < self.head.flushed.load(Relaxed)
    }
}
