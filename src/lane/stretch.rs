//! Consecutive rows of a lane with its counters: what a file keeps, and how a lane resumes from it.

use std::sync::atomic::Ordering::{Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::rows::capped;
use super::{Finished, Flags, Lane, Place};

/// A lane at one moment, but for the contents of its rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stretch {
    /// The oldest row, which may serve only as a frame.
    pub start: u64,
    /// The steps from this row on belong to the stretch.
    pub first: u64,
    pub end: u64,
    /// How many those are.
    pub steps: u64,
    /// Of the row `start`. Those of the others follow from it and their flags.
    pub place: Place,
    pub floor: u64,
    pub cleared_steps: u64,
    pub steps_written: u64,
    pub episodes_begun: u64,
    pub finished: Vec<Finished>,
}

impl Stretch {
    pub fn rows(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// Whether a lane could have these counters.
    pub fn is_plausible(&self) -> bool {
        let Place { step, lead, episode, count } = self.place;
        let counts = [self.end, self.steps_written, self.episodes_begun, step, episode, count];
        counts.iter().all(|&count| count < capped(u64::MAX))
            && self.finished.iter().all(|episode| episode.number < capped(u64::MAX))
            && lead <= crate::schema::limits::STACK as u64
            && [self.start, self.first, self.end].is_sorted()
            && self.floor <= self.end
            && self.steps <= (self.end - self.first).min(self.steps_written)
    }
}

impl Flags {
    /// Whether a writer could have made a row with these flags after one with `before`.
    pub fn may_follow(self, before: Self) -> bool {
        let after_step = before.has(Self::STEP);
        if !self.has(Self::STEP) {
            return self == Self::HEAD.when(after_step);
        }
        let ends = Self::ENDED | Self::NO_NEXT;
        self.0 & !ends.0 == (Self::STEP | Self::FIRST.when(!after_step)).0 && !before.has(ends)
    }
}

impl Place {
    /// The place of the next row, which has `flags`.
    pub fn next(self, flags: Flags) -> Self {
        let Self { step, lead, episode, count } = self;
        if flags.has(Flags::STEP) {
            let step = if flags.has(Flags::FIRST) { 0 } else { step + 1 };
            Self { step, lead, episode, count: count + 1 }
        } else if flags.has(Flags::HEAD) {
            Self { step: 0, lead: 1, episode: episode + 1, count }
        } else {
            Self { lead: (lead + 1).min(crate::schema::limits::STACK as u64), ..self }
        }
    }
}

impl Lane<'_> {
    /// The steps held, with the frames that they need. The caller has every row pinned.
    pub fn stretch(self) -> Stretch {
        let (census, finished) = self.census_with_finished();
        let (first, end) = (census.window.first, census.window.end);
        // Of cleared rows, keep only the frames of steps that are held, or are yet to come.
        let start = first.saturating_sub(self.segment.depth()).max(census.window.start);
        Stretch {
            start,
            first,
            end,
            steps: census.steps_held,
            place: self.place_of(start, end),
            floor: self.head.floor.load(Relaxed).min(first),
            cleared_steps: self.cleared_steps().min(census.steps_written - census.steps_held),
            steps_written: census.steps_written,
            episodes_begun: census.episodes_begun,
            finished,
        }
    }

    /// The place of a row that is pinned, if it lies below `end`.
    pub fn place_of(self, row: u64, end: u64) -> Place {
        if row < end { self.segment.place_at(self.slot(row)) } else { Place::default() }
    }

    /// Rows that can still be committed before a pin at `row` stops the writer.
    pub fn slack(self, row: u64) -> u64 {
        (row + self.segment.geometry.lane_slots).saturating_sub(self.head.committed.load(Relaxed))
    }

    /// Sets the counters of a new lane whose rows have been filled. Its open episode is cut.
    pub fn resume_from(self, stretch: &Stretch) {
        let head = self.head;
        head.reclaimed.store(stretch.start, Relaxed);
        head.floor.store(stretch.floor, Relaxed);
        head.cut_at.store(stretch.end, Relaxed);
        head.cleared_steps.store(stretch.cleared_steps, Relaxed);
        head.earlier_steps.store(stretch.steps_written, Relaxed);
        head.earlier_episodes.store(stretch.episodes_begun, Relaxed);
        stretch.finished.iter().for_each(|&episode| self.record_finished(episode));
        head.committed.store(stretch.end, Release);
    }

    /// Counts steps and finished episodes that came before any of this lane's. Only while nobody
    /// else has the buffer.
    pub fn credit(self, steps: u64, episodes: u64) {
        let window = self.window();
        for slot in (window.start..window.end).map(|row| window.slot(row)) {
            self.segment.places()[slot as usize].count.fetch_add(steps, Relaxed);
            if !self.segment.schema.has_episodes() {
                self.segment.places()[slot as usize].step.fetch_add(steps << 16, Relaxed);
            }
        }
        self.head.earlier_steps.fetch_add(steps, Relaxed);
        self.head.cleared_steps.fetch_add(steps, Relaxed);
        let finished = self.finished(window.end);
        self.forget_finished_after(0);
        for episode in finished {
            self.record_finished(Finished { number: episode.number + episodes, ..episode });
        }
    }
}
