//! Real processes are stopped and killed, and those that are left check every row.
#![cfg(feature = "hdf5")]
#![cfg_attr(not(feature = "kill-points"), allow(dead_code))]

mod actor;
mod archives;
#[cfg(feature = "kill-points")]
mod points;
mod queue;
mod roles;
mod stage;
mod stamps;
mod storm;
