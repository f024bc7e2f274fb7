//! The fourth stage of a draw: checking that no writer overwrote the rows that were gathered.
//!
//! A reader first tries without pins, which costs writers nothing. Only a fast writer on a small
//! ring defeats that, and the reader then pins its rows, so that it always finishes.

use std::sync::Arc;

use super::plan::Plan;
use crate::lane::{Copied, Lanes, Pins};
use crate::{Error, Result};

/// Runs `attempt` until it gives something. After a few tries it gets pins, and must then succeed.
#[inline]
pub(super) fn until_whole<T>(
    lanes: &Arc<Lanes>,
    mut attempt: impl FnMut(Option<&mut Pins>) -> Result<Option<T>>,
) -> Result<T> {
    const UNPINNED_TRIES: usize = 3;
    for tries in 0.. {
        let mut pins = (tries >= UNPINNED_TRIES).then(|| Pins::new(lanes)).transpose()?;
        if let Some(done) = attempt(pins.as_mut())? {
            return Ok(done);
        }
    }
    unreachable!("the range has no end")
}

impl Plan {
    /// Whether every row copied so far was whole.
    pub fn was_intact(&self, lanes: &Lanes) -> bool {
        lanes.were_intact(&self.oldest, Copied::now())
    }

    /// Whether a gather's error may come from a row that was being overwritten: its bytes in the
    /// heap may not decode, and its lengths may ask for any amount of memory.
    pub fn explains(&self, error: &Error, lanes: &Lanes) -> bool {
        matches!(error, Error::Format(_) | Error::NoSpace(_)) && !self.was_intact(lanes)
    }

    /// Narrows `pins`, which were taken before the views were refreshed, to the planned rows.
    pub fn keep_pinned(&self, pins: &mut Pins) {
        self.oldest.iter().for_each(|&(lane, row)| pins.need(lane as usize, row));
        pins.narrow();
    }
}
