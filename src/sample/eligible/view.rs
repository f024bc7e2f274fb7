//! What a sampler sees of a lane.

use std::ops::Range;

use crate::lane::{Flags, HeldRows, Lane, Lanes};

/// A chosen item: the position of its lane's view among the sampler's, and its anchor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pick {
    pub view: u32,
    pub row: u64,
}

/// Which of a lane's steps a sampler may see.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    pub newest: Option<u64>,
    pub skip_newest: u64,
    /// Whether views keep `steps_before`, from which Fifo counts the steps that it missed.
    pub counts: bool,
}

impl Scope {
    pub fn is_whole(&self) -> bool {
        self.newest.is_none() && self.skip_newest == 0 && !self.counts
    }
}

/// The rows `first..end` of a lane, which a sampler sees. It treats older rows as overwritten, and
/// newer ones as not yet written.
#[derive(Clone, Copy, Default)]
pub(crate) struct LaneView {
    pub held: HeldRows,
    pub first: u64,
    pub end: u64,
    /// The steps before `first`, if the scope counts them.
    pub steps_before: u64,
    revision: u64,
    pub lane: u32,
    /// The draw that it was last refreshed for.
    pub draw: u32,
}

impl LaneView {
    /// An empty view, until it is refreshed.
    pub fn new(lane: usize) -> Self {
        Self { lane: lane as u32, ..Self::default() }
    }

    /// A view of all the `held` rows.
    pub fn whole(lane: usize, held: HeldRows) -> Self {
        Self { held, first: held.first, end: held.end, ..Self::new(lane) }
    }

    /// Catches up with the lane, unless it has done so for this draw.
    #[inline(always)]
    pub fn refresh(&mut self, lanes: &Lanes, scope: &Scope, draw: u32) {
        if std::mem::replace(&mut self.draw, draw) != draw {
            let (lane, revision) = (self.lane(lanes), self.lane(lanes).revision());
            if revision != self.revision {
                *self = Self { revision, draw, ..Self::load(lane, scope) };
            }
        }
    }

    fn load(lane: Lane<'_>, scope: &Scope) -> Self {
        if scope.is_whole() {
            return Self::whole(lane.index, lane.held());
        }
        lane.read(|held| {
            let first = scope.newest.map_or(held.first, |steps| lane.row_of_newest(held, steps));
            let end = lane.row_of_newest(held, scope.skip_newest).max(first);
            let steps_before = lane.steps_before(held, first);
            Self { first, end, steps_before, ..Self::whole(lane.index, *held) }
        })
    }

    #[inline]
    pub fn lane<'a>(&self, lanes: &'a Lanes) -> Lane<'a> {
        lanes.lane(self.lane as usize)
    }

    pub fn rows(&self) -> u64 {
        self.end - self.first
    }

    #[inline]
    pub fn flags(&self, lanes: &Lanes, row: u64) -> Flags {
        lanes.flags_at(self.held.slot(row))
    }

    #[inline]
    pub fn is_final(&self, lanes: &Lanes, row: u64, flags: Flags) -> bool {
        self.lane(lanes).is_final(&self.held, row, flags)
    }

    /// The visible steps of an episode from `row` on: at least that one, and at most `most`.
    #[inline]
    pub fn steps_from(&self, lanes: &Lanes, row: u64, most: u64) -> Range<u64> {
        let end = row.saturating_add(most).min(self.end).max(row + 1);
        let (flags, later) = (lanes.all_flags(), self.held.slots(row + 1, end - row - 1));
        let steps =
            later.into_iter().flatten().take_while(|&slot| flags.at(slot).intersects(Flags::STEP));
        row..row + 1 + steps.count() as u64
    }

    /// The visible steps of the episode of `row`, from `behind` before it to `ahead` after it.
    #[inline]
    pub fn steps_around(&self, lanes: &Lanes, row: u64, behind: u64, ahead: u64) -> Range<u64> {
        let place = lanes.place_at(self.held.slot(row));
        // Rows that lead into the next episode are no steps, so the count falls behind after them.
        let follows =
            |steps| lanes.place_at(self.held.slot(row + steps)).count == place.count + steps;
        let (mut inside, mut most) = (0, ahead.min(self.end.saturating_sub(row + 1)));
        let mut tried = most;
        while inside < most {
            (inside, most) = if follows(tried) { (tried, most) } else { (inside, tried - 1) };
            tried = (inside + most).div_ceil(2);
        }
        row - behind.min(place.step).min(row.saturating_sub(self.first))..row + inside + 1
    }
}
