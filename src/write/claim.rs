//! Owning lanes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::pen::Pen;
use crate::error::ensure;
use crate::lane::Lanes;
use crate::segment::{Locks, Token, Wait};
use crate::{Error, Result};

/// Which lanes to claim.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    Lane(usize),
    /// So many free ones, those written least.
    Any(usize),
}

/// Lanes with their writers' state. Dropping it cuts their episodes and frees them.
pub(super) struct Claim {
    pub lanes: Arc<Lanes>,
    pub locks: Locks,
    pub pens: Vec<Pen>,
    pub timeout: Duration,
}

impl Claim {
    /// Takes all the lanes wanted, or none.
    pub fn new(lanes: &Arc<Lanes>, wanted: Wanted, timeout: Duration) -> Result<Self> {
        let (total, location) = (lanes.geometry.lanes, &lanes.location);
        let (candidates, count) = match wanted {
            Wanted::Lane(lane) => (lanes.checked_lane(lane)?.index..lane + 1, 1),
            Wanted::Any(count) => (0..total, count),
        };
        ensure!(count > 0, Schema, "a vector writer needs at least one env");
        ensure!(
            count <= total,
            NoFreeLane,
            "{count} envs need a lane each, and {location} has {total}; create it with lanes={count}"
        );
        let (locks, mut wait) = (lanes.locks()?, Wait::new(timeout));
        let mut taken = Vec::with_capacity(count);
        loop {
            let mut candidates: Vec<_> = candidates.clone().collect();
            // Among equals, those that look taken come last: that saves a system call for each.
            candidates.sort_by_cached_key(|&lane| {
                let lane = lanes.lane(lane);
                (lane.window().end, lane.head.writer_pid.load(Relaxed) != 0)
            });
            for lane in candidates {
                if taken.len() < count && locks.try_lock(&Token::Lanes(lane..lane + 1))? {
                    taken.push(lane);
                }
            }
            if taken.len() == count {
                break;
            }
            locks.unlock(&Token::Lanes(0..total));
            let obstacle = match wanted {
                Wanted::Lane(lane) => format!("lane {lane} of {location} has a writer"),
                Wanted::Any(_) => {
                    format!("{location} has {} of {total} lanes free, not {count}", taken.len())
                }
            };
            taken.clear();
            wait.pause(Error::NoFreeLane(format!(
                "{obstacle}; close a writer, or create the buffer with more lanes"
            )))?;
        }
        taken.sort_unstable();
        lanes.warm();
        let pens = taken.into_iter().map(|lane| Pen::resume(lanes, lane)).collect();
        Ok(Self { lanes: lanes.clone(), locks, pens, timeout })
    }

    #[inline]
    pub fn ensure_ours(&self) -> Result<()> {
        ensure!(
            self.locks.is_ours(),
            Closed,
            "this writer belongs to the process that this one was forked from; make a new one here"
        );
        Ok(())
    }

    /// Frees the lanes, once only, and makes what was written to a disk last.
    pub fn release(&mut self) -> Result<()> {
        if self.pens.is_empty() || !self.locks.is_ours() {
            return Ok(());
        }
        for mut pen in self.pens.drain(..) {
            pen.cut(&self.lanes);
            self.lanes.lane(pen.appender.lane).head.writer_pid.store(0, Relaxed);
        }
        self.locks.unlock(&Token::Lanes(0..self.lanes.geometry.lanes));
        self.lanes.flush_if_kept()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Whoever wants to hear of a failed flush closes the writer.
        let _ = self.release();
    }
}
