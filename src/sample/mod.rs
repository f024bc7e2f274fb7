//! Samplers: what to draw, in which order, the gather, and leases.
//!
//! `draw` takes a batch through its stages: an `order` chooses among the items of the `pool`, a
//! `plan` lists their slots, `gather` copies those, and `relabel` derives what hindsight changes.
//! `tentative` lets a batch be taken back until it is delivered, and `state` stores a position.

mod blend;
mod draw;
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
mod relabel;
mod rule;
mod sampler;
mod staleness;
mod state;
mod tentative;
mod threads;
mod unit;
mod view;
mod waiting;

pub(crate) use feedback::{PriorityUpdater, flat_ids};
#[cfg(feature = "python")]
pub(crate) use gather::Sink;
pub use hindsight::{Goals, Hindsight};
pub use lease::Lease;
#[cfg(feature = "python")]
pub(crate) use lease::Leased;
pub use mix::Mix;
pub use options::{Epochs, Fifo, Normalize, Order, Prioritized, SamplerOptions, Uniform};
pub(crate) use output::{OutputColumn, narrowed, of_read};
pub(crate) use read::read_rows;
pub(crate) use read::{get, read};
pub(crate) use sampler::Supply;
pub use sampler::{Batches, Sampler};
pub use state::SamplerState;
pub(crate) use unit::setters;
pub use unit::{ClosingRows, Episodes, Sequences, Transitions, Unit};
#[cfg(feature = "python")]
pub(crate) use {
    blend::Blend, blend::Blended, hindsight::GoalFunction, mix::route, tentative::Prefetchable,
    tentative::Ticket, waiting::wait_for_data,
};
