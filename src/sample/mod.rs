//! Samplers: what to draw, in which order, the gather, and leases.

mod feedback;
mod fields;
mod gather;
mod hindsight;
mod index;
mod lease;
mod mix;
mod options;
mod order;
mod output;
mod plan;
mod pool;
mod read;
mod rule;
mod sampler;
mod staleness;
mod threads;
mod unit;
mod view;

pub(crate) use feedback::{Feedback, flat_ids};
pub(crate) use fields::runs;
#[cfg(feature = "python")]
pub(crate) use gather::Sink;
pub use hindsight::{Goals, Hindsight};
pub use lease::Lease;
#[cfg(feature = "python")]
pub(crate) use lease::Leased;
pub use mix::Mix;
#[cfg(feature = "python")]
pub(crate) use mix::{Blend, route};
pub use options::{Epochs, Fifo, Normalize, Order, Prioritized, SamplerOptions, Uniform};
pub(crate) use output::{Output, narrowed, of_read};
#[cfg(feature = "hdf5")]
pub(crate) use read::read_rows;
pub(crate) use read::{get, read};
pub(crate) use sampler::Supply;
pub use sampler::{Batches, Sampler, SamplerState};
pub(crate) use unit::setters;
pub use unit::{ClosingRows, Episodes, Sequences, Transitions, Unit};
