//! Which items a sampler may draw.
//!
//! This folder owns eligibility. It reads the lanes and their values, and knows nothing of how an
//! order chooses. An item is known by its *anchor*, the row of its first step after any burn-in.
//!
//! A `view` is a lane's held rows as one draw sees them. The `rule` says which of those rows anchor
//! an item of the unit, and `contents` which steps an item has. The `index` lists the anchors in
//! runs, or those of a `selection`. The `filter` then passes over items for reasons that may change:
//! `disabled`, `staleness` and `uses`. The `pool` holds all of these for the sampler's lanes, and is
//! what an order is given.

mod contents;
mod disabled;
mod filter;
mod index;
mod pool;
mod rule;
mod selection;
mod staleness;
mod uses;
mod view;

pub(super) use filter::Exclusion;
pub(super) use index::ItemChange;
pub(super) use pool::ItemPool;
pub(super) use rule::{Rule, SequenceRule, TransitionRule};
pub(super) use view::{LaneView, Pick};
