//! Real processes are stopped and killed, and those that are left check every row.
#![cfg_attr(not(feature = "kill-points"), allow(dead_code))]

mod actor;
#[cfg(feature = "kill-points")]
mod points;
mod roles;
mod stage;
mod stamps;
mod storm;
