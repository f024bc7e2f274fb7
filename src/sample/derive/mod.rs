//! The fifth stage of a draw: computing what is not stored, from rows that were validated.
//!
//! `returns` sums rewards, and `relabel` applies hindsight. Both change only the batch. Hindsight
//! also has a part in the earlier stages, since its goals are rows to plan and to gather; the
//! user's functions are never called on rows that may be torn.

mod relabel;
mod returns;

pub(super) use relabel::Relabeller;
pub(super) use returns::sum_returns;
