//! A sampler's own copy of which steps in its views are disabled.
//!
//! A bit for each slot answers for a whole sequence at once, and stays the same during a draw. Until
//! a step is disabled there is no copy, and a draw pays for one load.

use std::ops::Range;

use super::view::LaneView;
use crate::lane::{Follower, Lanes};

#[derive(Default)]
pub(crate) struct DisabledSteps {
    /// None for as long as no step was ever disabled.
    follower: Option<Follower>,
    bits: Vec<u64>,
    /// How many bits are set.
    count: u64,
    /// For each view, the rows whose bits are up to date but for the log. No other bit is set.
    known: Vec<Range<u64>>,
    /// The draw that it last caught up for.
    draw: u32,
}

impl DisabledSteps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Catches up with the refreshed `views`, once in a draw. `report` gets the position of the
    /// view, the row and the new state of each step that was disabled or enabled.
    #[inline]
    pub fn catch_up(
        &mut self,
        lanes: &Lanes,
        views: &[LaneView],
        draw: u32,
        mut report: impl FnMut(u32, u64, bool),
    ) {
        if std::mem::replace(&mut self.draw, draw) != draw && lanes.disablings() > 0 {
            self.reread(lanes, views, &mut report);
        }
    }

    fn reread(
        &mut self,
        lanes: &Lanes,
        views: &[LaneView],
        report: &mut dyn FnMut(u32, u64, bool),
    ) {
        let follower = self.follower.get_or_insert_with(|| {
            (self.bits, self.known) =
                (vec![0; lanes.slots().div_ceil(64)], vec![0..0; views.len()]);
            Follower::new(lanes)
        });
        let mut logged = Vec::new();
        let is_complete = follower.follow(lanes, |slot| logged.push(slot));
        let mut read = |own: &mut Self, at: usize, row: u64| {
            let slot = views[at].held.slot(row);
            let is_disabled = lanes.is_disabled(slot, row);
            if own.set(slot, is_disabled) {
                report(at as u32, row, is_disabled);
            }
        };
        for (at, view) in views.iter().enumerate() {
            let known = std::mem::replace(&mut self.known[at], view.first..view.end);
            if self.count > 0 && known.start < view.first {
                for slots in view.lane(lanes).slots(known.start..known.end.min(view.first)) {
                    let mut next = slots.start;
                    while let Some(slot) = self.find(next..slots.end, true) {
                        self.set(slot, false);
                        next = slot;
                    }
                }
            }
            let unread = if is_complete && known.start <= view.first {
                known.end.max(view.first)
            } else {
                view.first
            };
            (unread..view.end).for_each(|row| read(self, at, row));
        }
        for slot in logged.into_iter().filter(|_| is_complete) {
            let lane = lanes.lane_of(slot);
            if let Ok(at) = views.binary_search_by_key(&lane, |view| view.lane as usize)
                && !self.known[at].is_empty()
                && self.known[at].contains(&views[at].held.row(slot))
            {
                read(self, at, views[at].held.row(slot));
            }
        }
    }

    /// Says whether that changed the bit.
    #[inline]
    fn set(&mut self, slot: u32, is_disabled: bool) -> bool {
        let (word, bit) = (&mut self.bits[slot as usize / 64], 1 << (slot % 64));
        let differs = (*word & bit != 0) != is_disabled;
        if differs {
            *word ^= bit;
            self.count = if is_disabled { self.count + 1 } else { self.count - 1 };
        }
        differs
    }

    /// The first of `slots` whose bit is `wanted`.
    #[inline]
    fn find(&self, slots: Range<u32>, wanted: bool) -> Option<u32> {
        let mut slot = slots.start;
        while slot < slots.end {
            let word = self.bits[slot as usize / 64];
            match (if wanted { word } else { !word }) >> (slot % 64) {
                0 => slot = (slot | 63).saturating_add(1),
                rest => return Some(slot + rest.trailing_zeros()).filter(|&it| it < slots.end),
            }
        }
        None
    }

    /// Whether one of `rows` is a disabled step.
    #[inline]
    pub fn has_any(&self, view: &LaneView, rows: Range<u64>) -> bool {
        let slots = || view.held.slots(rows.start, rows.end - rows.start).into_iter();
        !self.is_empty() && slots().any(|slots| self.find(slots, true).is_some())
    }

    /// The first row of the view, from `row` on, that is no disabled step; else the view's end.
    pub fn first_enabled(&self, view: &LaneView, row: u64) -> u64 {
        if self.is_empty() {
            return row;
        }
        let mut slots = view.held.slots(row, view.end.saturating_sub(row)).into_iter();
        slots.find_map(|slots| self.find(slots, false)).map_or(view.end, |slot| view.held.row(slot))
    }
}
