//! The one rule that says which rows anchor an item of a unit.
//!
//! An item is known by its anchor: a transition's step, a sequence's first step after the burn-in,
//! an episode's first step, a window's own. A sequence that begins at a closing row has no such
//! step, and is known by its episode's last.

use std::ops::Range;

use super::view::LaneView;
use crate::error::ensure;
use crate::lane::{AllFlags, Flags, Lanes, Place};
use crate::{Result, Unit};

/// A unit, checked against a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Transitions(TransitionRule),
    Sequences(SequenceRule),
    Episodes {
        max_length: Option<u64>,
        closing_rows: bool,
    },
    /// An item reaches so many steps before and after its own.
    Windows {
        behind: u64,
        ahead: u64,
        pad: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TransitionRule {
    pub n_step: u64,
    pub gamma: Option<f64>,
    pub min_step: u64,
    /// Whether batches have `next_obs`, so that a step without one is of no use.
    pub needs_next: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SequenceRule {
    pub length: u64,
    pub burn_in: u64,
    pub stride: u64,
    pub pad: bool,
    pub cross_episodes: bool,
    pub closing_rows: bool,
    /// Whether each row also shows the step before it.
    pub previous: bool,
    /// What each step is the start of, with a gamma.
    pub returns: Option<TransitionRule>,
}

/// The visible end of one episode.
pub(crate) struct EpisodeEnd {
    /// The flags and the place of its last visible step.
    pub flags: Flags,
    pub place: Place,
    /// Whether no step will follow.
    pub is_final: bool,
}

/// The steps of one episode that are anchors.
pub(crate) struct Anchors {
    /// Step numbers within the episode. An item starts at the first, and at every `stride` after it.
    pub steps: Range<u64>,
    /// Whether the range is complete, so that no step written later can extend it.
    pub settled: bool,
}

impl Rule {
    pub fn new(unit: &Unit, lanes: &Lanes, needs_next: bool) -> Result<Self> {
        let episodic = lanes.schema.has_episodes();
        let needs_episodes = |needs: bool, what: &str| {
            ensure!(
                episodic || !needs,
                Schema,
                "a table has no episodes or rewards, which {what} needs"
            );
            Ok(())
        };
        let positive = |value: usize, name: &str| {
            ensure!(value > 0, Schema, "{name} is 0; use 1 or more");
            Ok((value as u64).min(1 << 46))
        };
        let transitions = |n_step: usize, gamma: Option<f64>| {
            let n_step = positive(n_step, "n_step")?;
            needs_episodes(n_step > 1 || gamma.is_some(), "an n-step return")?;
            if n_step > 1 || gamma.is_some() {
                lanes.schema.ensure_reward("a unit with a gamma or an n_step")?;
            }
            ensure!(n_step == 1 || gamma.is_some(), Schema, "n_step={n_step} needs a gamma");
            let gamma_fits = gamma.is_none_or(|gamma| (0.0..=1.0).contains(&gamma));
            ensure!(gamma_fits, Schema, "gamma must lie between 0 and 1");
            Ok(TransitionRule { n_step, gamma, min_step: 0, needs_next: true })
        };
        Ok(match unit {
            Unit::Transitions(unit) => {
                let rule = transitions(unit.n_step, unit.gamma)?;
                Self::Transitions(TransitionRule {
                    min_step: unit.min_step as u64,
                    needs_next,
                    ..rule
                })
            }
            Unit::Sequences(unit) => {
                needs_episodes(unit.closing_rows.is_some(), "closing_rows")?;
                needs_episodes(!unit.previous.is_empty(), "previous")?;
                let returns = transitions(unit.n_step, unit.gamma)?;
                ensure!(
                    unit.stride < 2 || unit.pad.is_some() || unit.cross_episodes || !episodic,
                    Schema,
                    "with stride={} and no pad, most episodes' last steps would never be drawn; \
                     set pad to true to draw them with a mask, or to false to leave them out",
                    unit.stride
                );
                Self::Sequences(SequenceRule {
                    length: positive(unit.length, "length")?,
                    burn_in: (unit.burn_in as u64).min(1 << 46),
                    stride: positive(unit.stride, "stride")?,
                    pad: unit.pad == Some(true) && !unit.cross_episodes,
                    cross_episodes: unit.cross_episodes,
                    closing_rows: unit.closing_rows.is_some(),
                    previous: !unit.previous.is_empty(),
                    returns: unit.gamma.and(Some(returns)),
                })
            }
            Unit::Episodes(unit) => {
                needs_episodes(true, "Episodes")?;
                let max_length =
                    unit.max_length.map(|it| positive(it, "max_length")).transpose()?;
                Self::Episodes { max_length, closing_rows: unit.closing_rows.is_some() }
            }
            Unit::Windows(unit) => {
                let (behind, ahead) = unit.reach();
                Self::Windows { behind, ahead, pad: unit.pad.is_some() }
            }
        })
    }

    /// The fewest steps that an item needs in its lane.
    fn least_steps(&self, lanes: &Lanes) -> u64 {
        match *self {
            Self::Transitions(rule) => rule.n_step,
            Self::Sequences(rule) if rule.pad && lanes.schema.has_episodes() => 1,
            Self::Sequences(rule) => rule.length - u64::from(rule.closing_rows),
            Self::Episodes { .. } => 1,
            Self::Windows { behind, ahead, pad: false } => behind + ahead + 1,
            Self::Windows { ahead, .. } => {
                if lanes.schema.has_episodes() {
                    1
                } else {
                    ahead + 1
                }
            }
        }
    }

    /// Refuses a unit that could never be drawn from `room` steps a lane.
    pub fn check_fit(&self, lanes: &Lanes, room: u64) -> Result<()> {
        let steps = self.least_steps(lanes);
        ensure!(
            steps <= room,
            Schema,
            "an item needs {steps} steps in one lane, and the sampler sees at most {room} there; \
             shorten the unit, raise the capacity or use fewer lanes"
        );
        Ok(())
    }

    /// A lane with `room` steps never has more items than this, whatever its episodes' lengths.
    pub fn most_items(&self, lanes: &Lanes, room: u64) -> u64 {
        match *self {
            Self::Transitions(_) => room,
            Self::Windows { .. } => room.saturating_sub(self.least_steps(lanes)) + 1,
            Self::Sequences(rule) => {
                let steps = self.least_steps(lanes).max(1);
                // Each new episode may begin a sequence, however long the stride.
                let restarts = lanes.schema.has_episodes() && !rule.cross_episodes;
                let spacing = if restarts { rule.stride.min(steps) } else { rule.stride };
                // Across episodes, up to half of a sequence may be closing rows.
                let steps = if rule.cross_episodes && rule.closing_rows { 1 } else { steps };
                room.saturating_sub(steps) / spacing + 1
            }
            Self::Episodes { .. } => room.min(lanes.lane_capacity().div_ceil(2)),
        }
    }

    /// The positions of an item, if it has that axis and all batches agree on it.
    pub fn length(&self) -> Option<u64> {
        match *self {
            Self::Transitions(_) | Self::Windows { .. } => None,
            Self::Sequences(rule) => Some(rule.burn_in + rule.length),
            Self::Episodes { max_length, closing_rows } => {
                max_length.map(|steps| steps + u64::from(closing_rows))
            }
        }
    }

    /// Whether the ids of an item have an axis of time.
    pub fn has_positions(&self) -> bool {
        matches!(self, Self::Sequences(_) | Self::Episodes { .. })
    }

    /// Whether a sequence may begin at a closing row.
    pub fn has_closing_items(&self) -> bool {
        matches!(self, Self::Sequences(rule) if rule.has_closing_items())
    }

    /// Whether a sequence begins at the closing row of this episode.
    pub fn begins_at_closing_row(&self, episode: &EpisodeEnd) -> bool {
        matches!(self, Self::Sequences(rule) if rule.has_closing_items()
            && episode.is_final
            && rule.closes(episode.flags)
            && (episode.place.step + 1).is_multiple_of(rule.stride))
    }

    /// Whether this episode is one that `max_length` asks for, and no lane can hold.
    pub fn outgrows_lane(&self, lanes: &Lanes, episode: &EpisodeEnd) -> bool {
        matches!(*self, Self::Episodes { max_length: Some(most), .. } if episode.flags.intersects(Flags::ENDED)
            && (lanes.lane_capacity()..=most).contains(&(episode.place.step + 1)))
    }

    pub fn stride(&self) -> u64 {
        if let Self::Sequences(rule) = self { rule.stride } else { 1 }
    }

    pub fn burn_in(&self) -> u64 {
        if let Self::Sequences(rule) = self { rule.burn_in } else { 0 }
    }

    /// How many steps before its anchor an item shows, if its episode has so many.
    pub fn steps_behind(&self) -> u64 {
        match *self {
            Self::Sequences(rule) => rule.burn_in + u64::from(rule.previous),
            Self::Windows { behind, .. } => behind,
            Self::Transitions(_) | Self::Episodes { .. } => 0,
        }
    }

    /// Whether ending a dead writer's open episode can complete an item.
    pub fn gains_from_cuts(&self) -> bool {
        match self {
            Self::Transitions(rule) => rule.n_step > 1,
            Self::Sequences(rule) => rule.pad || rule.closing_rows || rule.steps_beyond() > 0,
            Self::Windows { ahead, pad, .. } => *pad && *ahead > 0,
            Self::Episodes { .. } => false,
        }
    }

    /// The lowest row that has the steps behind it, or as many as its episode has, in view.
    pub fn lowest_anchor(&self, lanes: &Lanes, view: &LaneView) -> u64 {
        let mut rows = view.first..(view.first + self.steps_behind()).min(view.end);
        let end = rows.end;
        rows.find(|&row| view.flags(lanes, row).intersects(Flags::FIRST)).unwrap_or(end)
    }

    /// The anchors of an episode. Episodes are given newest first: `later` counts the positions in
    /// those that follow, which a sequence may run on into, and this episode's are added to it.
    pub fn anchors(&self, episode: &EpisodeEnd, later: &mut u64) -> Anchors {
        let EpisodeEnd { flags, place, is_final } = *episode;
        let length = place.step + 1;
        let steps = match *self {
            Self::Transitions(rule) => {
                rule.min_step..length.saturating_sub(rule.incomplete_steps(flags, is_final))
            }
            Self::Sequences(rule) if rule.pad && is_final => 0..length,
            Self::Sequences(rule) => {
                let own = match is_final {
                    true => length + u64::from(rule.closes(flags)),
                    false => length.saturating_sub(rule.steps_beyond()),
                };
                *later = if rule.cross_episodes { later.saturating_add(own) } else { own };
                let end = later.saturating_sub(rule.length - 1).min(length);
                if rule.cross_episodes {
                    let before = place.count.saturating_sub(length);
                    let start = before.next_multiple_of(rule.stride) - before;
                    return Anchors { steps: start..end, settled: end == length };
                }
                0..end
            }
            Self::Episodes { max_length, .. } if max_length.is_some_and(|most| length > most) => {
                0..0
            }
            Self::Episodes { .. } => 0..u64::from(flags.intersects(Flags::ENDED)),
            Self::Windows { pad: true, .. } if is_final => 0..length,
            Self::Windows { behind, ahead, pad } => {
                (if pad { 0 } else { behind })..length.saturating_sub(ahead)
            }
        };
        Anchors { steps, settled: is_final }
    }

    /// Why steps that are held may anchor nothing.
    pub fn explain(&self, lanes: &Lanes) -> Option<String> {
        Some(match *self {
            Self::Transitions(TransitionRule { n_step: 1, min_step: 0, needs_next, .. }) => {
                (needs_next && lanes.schema.has_episodes())
                    .then_some("a step needs its next_obs")?
                    .into()
            }
            Self::Transitions(TransitionRule { n_step, min_step, .. }) => format!(
                "a transition begins at step {min_step} of its episode or later, and needs \
                 {n_step} steps or the episode's end"
            ),
            Self::Sequences(rule @ SequenceRule { length, stride, cross_episodes, pad, .. }) => {
                format!(
                    "a sequence begins at a multiple of {stride}, and needs {length} steps of one {}{}, \
                 with {} of burn-in still held{}{}",
                    if cross_episodes || !lanes.schema.has_episodes() { "lane" } else { "episode" },
                    if pad { " or its end" } else { "" },
                    rule.burn_in,
                    if rule.previous { ", and the step before" } else { "" },
                    if rule.steps_beyond() > 0 { ", and all steps of its returns" } else { "" }
                )
            }
            Self::Windows { behind, ahead, pad } => format!(
                "a window needs {behind} earlier steps that are still held and {ahead} later ones{}",
                if pad {
                    ", or as many as its episode has once that has ended"
                } else {
                    " of its episode"
                }
            ),
            Self::Episodes { max_length, .. } => format!(
                "an episode must be held from its reset to its terminated or truncated step{}",
                max_length.map_or(String::new(), |most| format!(", and have at most {most} steps"))
            ),
        })
    }
}

impl TransitionRule {
    /// How many of an episode's last visible steps anchor no transition, given the flags of the
    /// very last. Both [`Rule::anchors`] and [`Self::admits`] get their answer from this.
    #[inline(always)]
    fn incomplete_steps(&self, last: Flags, is_final: bool) -> u64 {
        if is_final {
            u64::from(self.needs_next && last.lacks_successor())
        } else {
            self.n_step - 1
        }
    }

    /// Whether a row with these flags is a step that a transition can cover.
    #[inline(always)]
    fn can_cover(&self, flags: Flags) -> bool {
        flags.intersects(Flags::STEP) && self.incomplete_steps(flags, true) == 0
    }

    /// Whether the row in `slot` anchors a transition, for an order that has no index.
    #[inline(always)]
    pub fn admits(
        &self,
        lanes: &Lanes,
        all: AllFlags<'_>,
        view: &LaneView,
        row: u64,
        slot: u32,
    ) -> bool {
        // With `n_step` rows in view, they hold either all of its steps or the episode's end.
        (row + self.n_step <= view.end || self.is_complete(lanes, view, row))
            && self.can_cover(all.at(slot))
            && (self.min_step == 0 || lanes.place_at(slot).step >= self.min_step)
    }

    #[cold]
    fn is_complete(&self, lanes: &Lanes, view: &LaneView, row: u64) -> bool {
        let last = view.steps_from(lanes, row, self.n_step).end - 1;
        let flags = view.flags(lanes, last);
        last - row >= self.incomplete_steps(flags, view.is_final(lanes, last, flags))
    }

    /// How many steps the transition that `row`, in `slot`, anchors covers.
    #[inline(always)]
    pub fn steps_covered(&self, all: AllFlags<'_>, view: &LaneView, row: u64, slot: u32) -> u32 {
        // The row after an episode's last step is never a step, so the count stays in the episode.
        let most = self.n_step.min(view.end.saturating_sub(row)) as u32;
        let (mut steps, mut slot) = (1, view.held.after(slot));
        while steps < most && self.can_cover(all.at(slot)) {
            (steps, slot) = (steps + 1, view.held.after(slot));
        }
        steps
    }
}

impl SequenceRule {
    /// How many steps after a sequence's last its return may sum.
    pub fn steps_beyond(&self) -> u64 {
        self.returns.map_or(0, |returns| returns.n_step - 1)
    }

    /// Whether a closing row at a multiple of the stride begins a sequence. Where sequences
    /// overlap it need not, since an earlier one shows it.
    #[inline]
    pub fn has_closing_items(&self) -> bool {
        self.pad && self.closing_rows && self.stride >= self.length.max(2)
    }

    /// Whether an episode whose last step has these flags gets a closing row.
    #[inline]
    pub fn closes(&self, flags: Flags) -> bool {
        self.closing_rows && !flags.lacks_successor()
    }
}
