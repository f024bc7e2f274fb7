//! Every memory ordering that one process relies on in another, and the logic between them.
//!
//! These files see atomics only through `super::sync`, so `tests/loom` compiles them as they are,
//! and fails if any ordering here could be weaker.

mod cells;
mod counters;
mod pins;
mod position;

pub(crate) use cells::{Log, Owner, PriorityCell, Stamped, Version};
pub(crate) use counters::{Copied, Counters, OldRows, Ring, Room};
pub(crate) use pins::{Pin, PinWords};
pub(crate) use position::Position;

use super::sync;
