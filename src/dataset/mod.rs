//! One stream of steps into a buffer, and one out of it. No type here knows a file format.
//!
//! It owns what all formats share: the names of columns, the layouts of episodes, the checks, and
//! the placing of steps in lanes. It uses `buffer` and what lies below that; `formats` uses it.
//!
//! On the way in, a carrier shows its contents as a `tree` of named arrays. `import` makes a
//! [`StepSource`] of that, `placement` decides which steps go to which lane, `transfer` writes
//! them, and `fill` chooses the size of a new buffer. On the way out, `export` reads the lanes a
//! few MB at a time, and a format lays those steps out in a carrier's `sink`. `describe` sums
//! them up instead, and both go through the lanes with `scan`. `resize` wraps a source.

mod describe;
pub(crate) mod export;
pub(crate) mod fill;
pub(crate) mod import;
pub(crate) mod listing;
mod placement;
mod queue;
pub(crate) mod resize;
mod scan;
#[cfg_attr(not(feature = "hdf5"), allow(dead_code, reason = "only carriers read `Storage`"))]
mod sink;
mod source;
mod transfer;
#[cfg_attr(not(feature = "hdf5"), allow(dead_code, reason = "only carriers make some variants"))]
mod tree;
pub(crate) mod views;

pub use describe::FieldSummary;
pub(crate) use queue::SavedQueue;
pub(crate) use sink::*;
pub(crate) use source::{Bound, Restorable, StepChunk, StepSource, Summary};
pub(crate) use transfer::Transfer;
pub(crate) use tree::*;
