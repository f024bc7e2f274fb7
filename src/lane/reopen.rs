//! Going on with an episode that was cut only because its rows were copied to a new buffer.

use std::sync::atomic::Ordering::Relaxed;

use super::{Flags, Lane, Place};

impl Lane<'_> {
    /// Takes back the cut after the newest step, unless that step ended its episode. Gives the
    /// step's place, and the slots of those of the episode's steps that are still there.
    ///
    /// Only for the lane's writer, and while the buffer has no sampler, which takes a cut as final.
    pub fn reopen_episode(self) -> Option<(Place, Vec<u32>)> {
        let held = self.held();
        let newest = held.slot((held.start..held.end).next_back()?);
        let (flags, place) = (self.lanes.flags_at(newest), self.lanes.place_at(newest));
        let is_open = flags - Flags::FIRST == Flags::STEP && self.lanes.schema.has_episodes();
        is_open.then(|| {
            self.head.cut_at.store(0, Relaxed);
            let oldest = held.end.saturating_sub(place.step + 1).max(held.start);
            (place, (oldest..held.end).map(|row| held.slot(row)).collect())
        })
    }
}
