//! A replay buffer for reinforcement learning: lock-free columnar rings in shared memory.

mod batch;
mod buffer;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod error;
mod host;
mod lane;
#[cfg(feature = "python")]
mod python;
mod sample;
mod schema;
mod segment;
#[cfg(feature = "hdf5")]
mod store;
mod write;

pub use batch::{Batch, Column, Record, Value, discounted_returns, gae};
pub use buffer::{AttachOptions, Buffer, CreateOptions, LaneStats, Stats};
pub use error::{Error, Result};
pub use host::{Host, with_host};
pub use lane::RateLimit;
pub use sample::{
    Batches, ClosingRows, Episodes, Epochs, Fifo, Goals, Hindsight, Lease, Mix, Normalize, Order,
    Prioritized, Sampler, SamplerBuilder, SamplerState, Sequences, Transitions, Uniform, Unit,
};
pub use schema::{DType, Element, Field, Pad, Schema};
pub use segment::location::{list_buffers, remove};
pub use segment::{FOREVER, Location};
#[cfg(feature = "hdf5")]
pub use store::{
    Compression, ExportFormat, FileInfo, LoadOptions, Recorded, Recorder, RecorderOptions,
    SaveOptions, Snapshotter, SnapshotterOptions, load,
};
pub use write::{Autoreset, Envs, Step, VectorWriter, Writer};
