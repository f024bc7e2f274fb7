//! A replay buffer for reinforcement learning: lock-free columnar rings in shared memory.

mod batch;
mod error;
mod host;
mod schema;
#[cfg(feature = "hdf5")]
mod store;
mod segment;

pub use batch::{Batch, Column, Record, Value};
pub use error::{Error, Result};
pub use host::{Host, with_host};
pub use schema::{DType, Element, Field, Pad, Schema};
