//! Claiming lanes for a writer, and freeing them again.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::lane_writer::LaneWriter;
use crate::error::ensure;
use crate::lane::{Lanes, Owners};
use crate::segment::{FOREVER, Generation, Job, Locks, Token, Wait, os};
use crate::values::Values;
use crate::{Error, Result, host};

/// Which lanes to claim.
#[derive(Clone, Copy)]
pub(crate) enum WantedLanes {
    Lane(usize),
    /// This many free lanes, preferring those that were written least.
    Any(usize),
}

/// What a thread remembers of each claim that it made, so that it never waits for its own lanes.
struct ClaimRecord {
    buffer: u64,
    generation: Generation,
    lanes: Vec<usize>,
}

thread_local!(static THREAD_CLAIMS: RefCell<Vec<Weak<ClaimRecord>>> = const { RefCell::new(Vec::new()) });

impl WantedLanes {
    /// Whether this thread's own writers leave too few lanes.
    fn is_blocked_by_this_thread(self, lanes: &Lanes) -> bool {
        THREAD_CLAIMS.with_borrow(|claims| {
            let mut own = (claims.iter().filter_map(Weak::upgrade)).filter(|held| {
                held.buffer == lanes.segment().header.identity && held.generation.is_current()
            });
            match self {
                Self::Lane(lane) => own.any(|held| held.lanes.contains(&lane)),
                Self::Any(count) => {
                    count + own.map(|held| held.lanes.len()).sum::<usize>() > lanes.count()
                }
            }
        })
    }
}

/// The lanes that one writer owns. Dropping this cuts their episodes and frees them.
pub(super) struct ClaimedLanes {
    pub lanes: Arc<Lanes>,
    pub values: Arc<Values>,
    pub locks: Locks,
    pub writers: Vec<LaneWriter>,
    pub timeout: Duration,
    _record: Arc<ClaimRecord>,
}

impl ClaimedLanes {
    /// Takes all the lanes wanted, or none.
    pub fn new(values: &Arc<Values>, wanted: WantedLanes, timeout: Duration) -> Result<Self> {
        let lanes = &values.lanes;
        let (total, location) = (lanes.count(), lanes.location());
        let (candidates, count) = match wanted {
            WantedLanes::Lane(lane) => (lanes.checked_lane(lane)?.index..lane + 1, 1),
            WantedLanes::Any(count) => (0..total, count),
        };
        ensure!(count > 0, Schema, "a vector writer needs at least one env");
        ensure!(
            count <= total,
            NoFreeLane,
            "{count} envs need a lane each, and {location} has {total}; create it with lanes={count}"
        );
        let (locks, mut wait) = (lanes.segment().locks()?, Wait::new(timeout));
        let mut taken = Vec::with_capacity(count);
        loop {
            lanes.segment().ensure_owner()?;
            // Other processes may have noted the last try's id as dead, so each try takes a new id.
            let (id, mut owners) = (os::random() | 1, Owners::default());
            if !locks.try_lock(&Token::Worker(Job::Writing, id))? {
                continue;
            }
            let mut candidates: Vec<_> = candidates.clone().collect();
            candidates.sort_by_cached_key(|&lane| lanes.lane(lane).held().end);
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
                WantedLanes::Lane(lane) => format!("lane {lane} of {location} has a writer"),
                WantedLanes::Any(_) => {
                    format!("{location} has {} of {total} lanes free, not {count}", taken.len())
                }
            };
            taken.clear();
            // Asking the host may collect writers that were garbage, so look again afterwards.
            let is_blocked = || wanted.is_blocked_by_this_thread(lanes);
            ensure!(
                !(timeout == FOREVER
                    && is_blocked()
                    && host::current().is_only_thread()
                    && is_blocked()),
                Timeout,
                "{obstacle}, and a wait could never end, since this thread's own writers are in the \
                 way; close one, or create the buffer with more lanes"
            );
            wait.pause(|| {
                Error::NoFreeLane(format!(
                    "{obstacle}; close a writer, or create the buffer with more lanes"
                ))
            })?;
        }
        // Only now, since a move frees the lanes that this writer may have waited for.
        lanes.segment().ensure_live()?;
        taken.sort_unstable();
        lanes.segment().warm();
        let writers =
            taken.iter().map(|&lane| LaneWriter::resume(values, lane)).collect::<Result<_>>()?;
        let held = Arc::new(ClaimRecord {
            buffer: lanes.segment().header.identity,
            generation: Generation::now(),
            lanes: taken,
        });
        THREAD_CLAIMS.with_borrow_mut(|claims| {
            // Ended claims are removed only when the list is full, so a claim takes constant time.
            if claims.len() == claims.capacity() {
                claims.retain(|held| held.strong_count() > 0);
            }
            claims.push(Arc::downgrade(&held));
        });
        Ok(Self {
            lanes: lanes.clone(),
            values: values.clone(),
            locks,
            writers,
            timeout,
            _record: held,
        })
    }

    /// Refuses a call from a forked child, which has a copy of the writer but not its lanes, and
    /// any call once the buffer has ended with its creator.
    #[inline]
    pub fn ensure_ours(&self) -> Result<()> {
        ensure!(
            self.locks.is_ours(),
            Closed,
            "this writer belongs to the process that this one was forked from; make a new one here"
        );
        self.lanes.segment().ensure_owner()
    }

    /// Frees the lanes, and flushes a buffer that is a file. A second call does nothing.
    pub fn release(&mut self) -> Result<()> {
        if self.writers.is_empty() || !self.locks.is_ours() {
            return Ok(());
        }
        for mut writer in self.writers.drain(..) {
            writer.cut(&self.lanes);
            self.lanes.lane(writer.appender.lane).disown();
        }
        self.locks.unlock(&Token::WRITERS);
        self.lanes.flush_if_kept(FOREVER)
    }
}

impl Drop for ClaimedLanes {
    fn drop(&mut self) {
        // A drop cannot report a failed flush. `close` does.
        let _ = self.release();
    }
}
