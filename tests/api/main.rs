//! The crate, as a Rust program or an outside client uses it.

mod cartpole;
mod episodes;
mod format;
mod jpeg;
mod model;
mod queue;
mod varying;
mod views;
mod windows;

const NOW: std::time::Duration = std::time::Duration::ZERO;
