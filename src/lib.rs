//! A replay buffer for reinforcement learning: lock-free rings of fixed layout in shared memory.
//!
//! Describe a row with a [`Schema`], and make or attach to a [`Buffer`]. Collectors write through a
//! [`Writer`] or a [`VectorWriter`]; learners draw a [`Batch`] or a [`Lease`] from a [`Sampler`].
//! Any of their processes may be killed at any moment, and the others go on.

mod batch;
mod buffer;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod dataset;
mod error;
mod formats;
mod host;
mod lane;
#[cfg(feature = "python")]
mod python;
mod sample;
mod schema;
mod segment;
mod values;
mod write;

pub use batch::{Batch, Column, Record, Value, discounted_returns, gae};
pub use buffer::{AttachOptions, Buffer, CreateOptions, LaneStats, QueueStats, Stats};
pub use dataset::FieldSummary;
pub use error::{Error, Result, Shortage};
pub use formats::{
    Compression, ExportFormat, FileInfo, LoadOptions, Recorded, Recorder, RecorderOptions,
    SaveOptions, Snapshotter, SnapshotterOptions, load,
};
pub use host::{Host, with_host};
pub use lane::RateLimit;
pub use sample::{
    Batches, ClosingRows, Episodes, Epochs, Fifo, Goals, Hindsight, Lease, Mix, MixState,
    Normalize, Order, Prioritized, Sampler, SamplerOptions, SamplerState, Sequences, Transitions,
    Uniform, Unit, Windows,
};
pub use schema::{Codec, DType, Element, Field, Pad, Schema};
pub use segment::location::{list_buffers, remove};
pub use segment::{FOREVER, Location};
pub use write::{Autoreset, Envs, Step, VectorWriter, Writer};
/// The crates whose types appear here, in the versions that they have here.
pub use {half, ndarray};

/// Runs the code of the manual as a test.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use values::codec::lossless::oracle::any_bytes as fuzz_lossless;
