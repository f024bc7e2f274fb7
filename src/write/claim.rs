//! Owning lanes.

use std::sync::Arc;
use std::time::Duration;

use super::pen::Pen;
use crate::error::ensure;
use crate::lane::{Lanes, Owners};
use crate::segment::{FOREVER, Job, Locks, Token, Wait, os};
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
            // Others may remember an id as dead, so each try has a new one.
            let (id, mut owners) = (os::random() | 1, Owners::default());
            if !locks.try_lock(&Token::Worker(Job::Writing, id))? {
                continue;
            }
            let mut candidates: Vec<_> = candidates.clone().collect();
            candidates.sort_by_cached_key(|&lane| lanes.lane(lane).window().end);
            for lane in candidates {
                if taken.len() < count && owners.try_claim(lanes.lane(lane), id)? {
                    taken.push(lane);
                }
            }
            if taken.len() == count {
                break;
            }
            taken.iter().for_each(|&lane| lanes.lane(lane).disown());
            locks.unlock(&Token::WRITERS);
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
            self.lanes.lane(pen.appender.lane).disown();
        }
        self.locks.unlock(&Token::WRITERS);
        self.lanes.flush_if_kept(FOREVER)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Whoever wants to hear of a failed flush closes the writer.
        let _ = self.release();
    }
}
