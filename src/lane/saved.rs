//! Consecutive rows of a lane with its counters: what a file keeps, and how a lane resumes from it.

use std::sync::atomic::Ordering::Relaxed;

use super::rows::capped;
use super::{Finished, Flags, Lane, Place};

/// A lane at one moment, but for the contents of its rows.
#[derive(Clone, Debug, Default)]
pub(crate) struct SavedLane {
    /// The oldest row, which may serve only as a frame.
    pub start: u64,
    /// The steps from this row on are saved.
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

impl SavedLane {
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
        let after_step = before.intersects(Self::STEP);
        if !self.intersects(Self::STEP) {
            return self == Self::HEAD.when(after_step);
        }
        let ends = Self::ENDED | Self::NO_NEXT;
        self - ends == Self::STEP | Self::FIRST.when(!after_step) && !before.intersects(ends)
    }
}

impl Place {
    /// The place of the next row, which has `flags`.
    pub fn next(self, flags: Flags) -> Self {
        let Self { step, lead, episode, count } = self;
        if flags.intersects(Flags::STEP) {
            let step = if flags.intersects(Flags::FIRST) { 0 } else { step + 1 };
            Self { step, lead, episode, count: count + 1 }
        } else if flags.intersects(Flags::HEAD) {
            Self { step: 0, lead: 1, episode: episode + 1, count }
        } else {
            Self { lead: (lead + 1).min(crate::schema::limits::STACK as u64), ..self }
        }
    }
}

impl Lane<'_> {
    /// The steps held, with the frames that they need. The caller has every row pinned.
    pub fn saved(self) -> SavedLane {
        let (census, finished) = self.census_with_finished();
        let (first, end) = (census.held.first, census.held.end);
        // Of cleared rows, keep only the frames of steps that are held, or are yet to come.
        let start = first.saturating_sub(self.lanes.depth()).max(census.held.start);
        SavedLane {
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
        if row < end { self.lanes.place_at(self.slot(row)) } else { Place::default() }
    }

    /// Rows that can still be committed before a pin at `row` stops the writer.
    pub fn slack(self, row: u64) -> u64 {
        let by_slots = (row + self.ring().slots).saturating_sub(self.head.committed.load(Relaxed));
        let header = &self.lanes.segment.header;
        if header.max_bytes == 0 || header.lane_heap_bytes == 0 {
            return by_slots;
        }
        // Under `max_bytes`, each new row may need the bytes of one of the oldest.
        by_slots.min(row.saturating_sub(self.unneeded_below()))
    }

    /// Sets the counters of a new lane whose rows have been filled. Its open episode is cut.
    pub fn resume_from(self, saved: &SavedLane) {
        let head = self.head;
        head.cleared_steps.store(saved.cleared_steps, Relaxed);
        head.earlier_steps.store(saved.steps_written, Relaxed);
        head.earlier_episodes.store(saved.episodes_begun, Relaxed);
        saved.finished.iter().for_each(|&episode| self.record_finished(episode));
        self.counters().resume(saved.start..saved.end, saved.floor);
    }

    /// Counts steps and finished episodes that came before any of this lane's. Only while nobody
    /// else has the buffer.
    pub fn credit(self, steps: u64, episodes: u64) {
        let held = self.held();
        for slot in (held.start..held.end).map(|row| held.slot(row)) {
            let [step, _, count] = self.lanes.places.at(slot);
            count.fetch_add(steps, Relaxed);
            if !self.lanes.schema.has_episodes() {
                step.fetch_add(steps << 16, Relaxed);
            }
        }
        self.head.earlier_steps.fetch_add(steps, Relaxed);
        self.head.cleared_steps.fetch_add(steps, Relaxed);
        let finished = self.finished(held.end);
        self.forget_finished_after(0);
        for episode in finished {
            self.record_finished(Finished { number: episode.number + episodes, ..episode });
        }
    }
}
