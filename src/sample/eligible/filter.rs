//! The one filter, which passes over items for every order.
//!
//! A reason works in one of two ways. If it leaves out all that is older than some step, it moves
//! the start of the lane's view, in [`ItemFilter::narrow`], and costs a draw nothing for each item.
//! Otherwise it makes *holes*: the index keeps the item, so that no other item's rank moves, and
//! every order asks the pool for its `draws_left` before it takes one. A reason may count the draws
//! of an item, or *bar* steps, and with them every item that contains one. When its answer changes,
//! it adds the item to `changed`, or the steps to `changed_steps`.

use std::ops::Range;

use super::disabled::DisabledSteps;
use super::staleness::Staleness;
use super::uses::UseCounts;
use super::view::{LaneView, Pick};
use crate::lane::Lanes;
use crate::values::Values;
use crate::{Order, Result, SamplerOptions};

pub(crate) struct ItemFilter {
    pub staleness: Option<Staleness>,
    pub uses: Option<UseCounts>,
    pub disabled: DisabledSteps,
    /// The rows of the steps that were barred, or ceased to be, since the pool was last refreshed,
    /// each with the position of their view.
    pub changed_steps: Vec<(u32, Range<u64>)>,
    /// The items that became holes, or ceased to be, since the pool was last refreshed.
    pub changed: Vec<Pick>,
    /// Rises whenever a hole closes. A list of allowed items is complete for as long as it stays.
    pub revivals: u64,
}

/// Why items were left out, for the message of a shortage.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Exclusion {
    #[error("each item is drawn once, and only a Fifo that is partial gives a short batch")]
    DrawnOnce,
    #[error("each item is drawn once, and none is left")]
    AllDrawn,
    #[error("items that contain a disabled step are left out")]
    Disabled,
    #[error("drop_last needs a whole batch for each of {world} shares")]
    DropLast { world: usize },
    #[error("an item is drawn at most {limit} times")]
    UsedUp { limit: u32 },
    #[error("steps more than {lag} behind policy version {version} are stale")]
    Stale { lag: u64, version: i64 },
}

impl ItemFilter {
    pub fn new(options: &SamplerOptions, views: usize) -> Result<Self> {
        let (lanes, staleness) = (&options.source.lanes, options.max_staleness.as_ref());
        let staleness = staleness.map(|(key, lag)| Staleness::new(lanes, key, *lag, views));
        let staleness = staleness.transpose()?;
        let uses = options.max_uses.map(|limit| UseCounts::new(limit, lanes)).transpose()?;
        // Fifo gives no item twice, so it needs no counts.
        let uses = uses.filter(|_| !matches!(options.order, Order::Fifo(_)));
        let (disabled, changed_steps, changed) = Default::default();
        Ok(Self { staleness, uses, disabled, changed_steps, changed, revivals: 0 })
    }

    /// Moves the start of each refreshed view past its oldest steps that are stale, and bars the others.
    pub fn narrow(&mut self, values: &Values, views: &mut [LaneView]) {
        if let Some(staleness) = &mut self.staleness {
            staleness.narrow(values, views, |view, rows| self.changed_steps.push((view, rows)));
        }
    }

    /// Finds the steps of the narrowed views that were disabled or enabled since the last draw.
    #[inline]
    pub fn follow_disabled(&mut self, lanes: &Lanes, views: &[LaneView], draw: u32) {
        self.disabled.catch_up(lanes, views, draw, |view, row, is_disabled| {
            self.revivals += u64::from(!is_disabled);
            match self.changed_steps.last_mut() {
                Some((last, rows)) if (*last, rows.end) == (view, row) => rows.end += 1,
                _ => self.changed_steps.push((view, row..row + 1)),
            }
        });
    }

    /// Forgets what it knew of the views, which begin anew.
    pub fn forget_views(&mut self) {
        (self.disabled, self.changed_steps, self.changed) = Default::default();
        self.revivals += 1;
    }

    /// False if there are no holes, whatever the views would show once they are refreshed.
    #[inline]
    pub fn may_have_holes(&self, lanes: &Lanes) -> bool {
        self.uses.is_some() || self.staleness.is_some() || lanes.disablings() > 0
    }

    /// Whether the refreshed views may have holes. Without any, orders need not ask for each item.
    #[inline]
    pub fn has_holes(&self) -> bool {
        self.uses.is_some() || self.has_barred_steps()
    }

    #[inline]
    pub fn has_barred_steps(&self) -> bool {
        !self.disabled.is_empty() || self.staleness.as_ref().is_some_and(Staleness::has_holes)
    }

    /// Whether a step among `rows` of the view at position `at` is barred.
    #[inline]
    pub fn bars(&self, views: &[LaneView], at: u32, rows: Range<u64>) -> bool {
        self.staleness.as_ref().is_some_and(|it| it.any_stale(at as usize, rows.clone()))
            || self.disabled.has_any(&views[at as usize], rows)
    }

    /// A row from `row` on, before which every step of the view at position `at` is barred.
    pub fn past_barred(&self, views: &[LaneView], at: u32, row: u64) -> u64 {
        let enabled = self.disabled.first_enabled(&views[at as usize], row);
        self.staleness.as_ref().map_or(enabled, |it| it.first_fresh(at as usize, enabled))
    }

    /// How often the item at `row` of `view` may still be drawn, if it has no barred step.
    #[inline]
    pub fn draws_left(&self, view: &LaneView, row: u64) -> u32 {
        self.uses.as_ref().map_or(u32::MAX, |uses| uses.left(view.held.slot(row), row))
    }

    /// Counts one draw of each of `picks`.
    #[inline]
    pub fn count_draws(&mut self, views: &[LaneView], picks: &[Pick]) {
        let Some(uses) = &mut self.uses else { return };
        let slot = |pick: &Pick| views[pick.view as usize].held.slot(pick.row);
        self.changed.extend(picks.iter().filter(|pick| uses.spend(slot(pick), pick.row)));
    }

    /// Takes back [`Self::count_draws`], for a batch that was not delivered.
    pub fn uncount_draws(&mut self, lanes: &Lanes, views: &[LaneView], picks: &[Pick]) {
        let Some(uses) = self.uses.as_mut().filter(|_| !picks.is_empty()) else { return };
        for pick in picks {
            uses.give_back(views[pick.view as usize].lane(lanes).slot(pick.row), pick.row);
        }
        self.changed.extend(picks);
        self.revivals += 1;
    }

    /// Why there are holes, if there can be any.
    pub fn reason_for_holes(&self) -> Option<Exclusion> {
        let used_up = self.uses.as_ref().map(|uses| Exclusion::UsedUp { limit: uses.limit });
        let stale = self.reason_for_narrowing().filter(|_| self.has_barred_steps());
        used_up.or((!self.disabled.is_empty()).then_some(Exclusion::Disabled)).or(stale)
    }

    /// Why steps are stale, if any is.
    pub fn reason_for_narrowing(&self) -> Option<Exclusion> {
        let Staleness { lag, version, highest_stale, .. } = *self.staleness.as_ref()?;
        Some(Exclusion::Stale { lag, version: highest_stale.and(version)? })
    }
}
