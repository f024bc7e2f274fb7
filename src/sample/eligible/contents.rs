//! Which steps an item contains, and which items contain a step.
//!
//! An item contains every step that a batch shows or sums for it: its anchor, a burn-in, and the
//! steps of returns and windows. The frames of a stack and the goals of hindsight do not count.

use std::ops::Range;

use super::rule::{Rule, SequenceRule};
use super::view::LaneView;
use crate::lane::{Flags, Lanes};
use crate::{Pad, Windows};

impl Rule {
    /// The rows from the first step of the item at `anchor` to its last.
    #[inline]
    pub fn rows_of(&self, lanes: &Lanes, view: &LaneView, anchor: u64) -> Range<u64> {
        match self {
            Self::Transitions(rule) => {
                anchor
                    ..anchor
                        + u64::from(rule.steps_covered(
                            lanes.all_flags(),
                            view,
                            anchor,
                            view.held.slot(anchor),
                        ))
            }
            Self::Sequences(rule) => rule.rows_of(lanes, view, anchor, self.steps_behind()),
            Self::Episodes { .. } => view.steps_around(lanes, anchor, 0, u64::MAX),
            &Self::Windows { behind, ahead, .. } => view.steps_around(lanes, anchor, behind, ahead),
        }
    }

    /// Rows that include the anchor of every item that contains one of `rows`.
    pub fn anchors_near(&self, lanes: &Lanes, view: &LaneView, rows: Range<u64>) -> Range<u64> {
        let first = rows.start.max(view.first);
        let step = lanes.place_at(view.held.slot(first)).step;
        let before = match *self {
            Self::Transitions(rule) => step.min(rule.n_step - 1),
            // Every step on the way may have begun an episode, with rows that lead into it.
            Self::Sequences(rule) if rule.cross_episodes => {
                rule.length.saturating_mul(lanes.depth() + 1).saturating_add(rule.steps_beyond())
            }
            Self::Sequences(rule) => step.min(rule.length - 1 + rule.steps_beyond()),
            Self::Episodes { .. } => step,
            Self::Windows { ahead, .. } => step.min(ahead),
        };
        first.saturating_sub(before)..rows.end.saturating_add(self.steps_behind())
    }
}

impl SequenceRule {
    fn rows_of(&self, lanes: &Lanes, view: &LaneView, anchor: u64, behind: u64) -> Range<u64> {
        let step = || lanes.place_at(view.held.slot(anchor)).step;
        if self.has_closing_items() && (step() + 1).is_multiple_of(self.stride) {
            // It begins at the closing row, so its anchor is the last of the steps behind it.
            return view.steps_around(lanes, anchor, behind.saturating_sub(1), 0);
        }
        let Range { start, mut end } = view.steps_around(lanes, anchor, behind, self.length - 1);
        let mut left = self.length.saturating_sub(end - anchor);
        while self.cross_episodes && left > 0 {
            left -= u64::from(self.closes(view.flags(lanes, end - 1)));
            let is_step = |&row: &u64| view.flags(lanes, row).intersects(Flags::STEP);
            let Some(next) = (end..view.end).find(is_step).filter(|_| left > 0) else { break };
            end = view.steps_around(lanes, next, 0, left - 1).end;
            left -= end - next;
        }
        let summed = self.returns.map_or(1, |it| {
            it.steps_covered(lanes.all_flags(), view, end - 1, view.held.slot(end - 1))
        });
        start..end - 1 + u64::from(summed)
    }
}

impl Windows {
    /// The steps among `rows`, which lie around `anchor`, that its item shows. Offsets may skip some.
    pub(super) fn rows_shown(&self, anchor: u64, rows: Range<u64>) -> impl Iterator<Item = u64> {
        let offsets = self.offsets.iter().flat_map(|(_, offsets)| offsets).chain(&[0]);
        offsets.filter_map(move |&offset| {
            let row = anchor.checked_add_signed(offset).filter(|row| rows.contains(row));
            let edge = if offset < 0 { rows.start } else { rows.end - 1 };
            row.or((self.pad == Some(Pad::Repeat)).then_some(edge))
        })
    }
}
