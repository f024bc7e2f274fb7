//! The one filter, which passes over items for every order.
//!
//! A reason works in one of two ways. If it leaves out all that is older than some step, it moves
//! the start of the lane's view, in [`ItemFilter::narrow`], and costs a draw nothing for each item.
//! Otherwise it makes *holes*: the index keeps the item, so that no other item's rank moves, and
//! every order asks [`ItemFilter::draws_left`] before it takes one. If that answer changes for an
//! item that is in the index already, the reason adds the item to `changed`.

use super::staleness::Staleness;
use super::uses::UseCounts;
use super::view::{LaneView, Pick};
use crate::lane::Lanes;
use crate::values::Values;
use crate::{Order, Result, SamplerOptions};

pub(crate) struct ItemFilter {
    pub staleness: Option<Staleness>,
    pub uses: Option<UseCounts>,
    /// The items that became holes, or ceased to be, since the pool was last refreshed.
    pub changed: Vec<Pick>,
    /// Rises whenever a hole closes. A list of allowed items is complete for as long as it stays.
    pub revivals: u64,
}

/// Why items were left out, for the message of a shortage.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Exclusion {
    #[error("each item is drawn once")]
    DrawnOnce,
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
        Ok(Self { staleness, uses, changed: Vec::new(), revivals: 0 })
    }

    /// Moves the start of each refreshed view past the steps that are left out.
    pub fn narrow(&mut self, values: &Values, views: &mut [LaneView]) {
        self.staleness.iter_mut().for_each(|staleness| staleness.narrow(values, views));
    }

    /// Whether any reason can make holes. Without one, orders skip the question for each item.
    #[inline]
    pub fn has_holes(&self) -> bool {
        self.uses.is_some()
    }

    /// How often the item at `row` of `view` may still be drawn: 0 for a hole.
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
        self.uses.as_ref().map(|uses| Exclusion::UsedUp { limit: uses.limit })
    }

    /// Why views were narrowed, if any was.
    pub fn reason_for_narrowing(&self) -> Option<Exclusion> {
        let Staleness { lag, version, highest_stale, .. } = *self.staleness.as_ref()?;
        Some(Exclusion::Stale { lag, version: highest_stale.and(version)? })
    }
}
