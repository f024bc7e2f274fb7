//! Samplers: drawing batches and leases from a buffer, and reading steps by lane or by id.
//!
//! This folder owns all that a sampler keeps. It reads rows through `lane` and `values`, and
//! changes nothing in the buffer but priorities, pins and counters, and the open episodes of dead
//! writers. `unit`, `options` and `hindsight` are what users ask for, and `unit_columns` turns that
//! into a list of `output` columns. `draw` takes a batch through these stages:
//!
//! 1. `choose` picks items in the sampler's order, among those that `eligible` offers.
//! 2. `plan` lists the slots that the items are made of, and `shifted` those before and after them.
//! 3. `gather` copies those slots into the batch.
//! 4. `validate` checks that no writer overwrote them meanwhile. If one did, the draw begins again.
//! 5. `derive` computes n-step returns and what hindsight changes.
//! 6. `commit` moves the sampler past the items. A draw that fails before it changes nothing.
//!
//! A `lease` leaves pinned rows in place of copying them, and `read` has no choice and no commit.
//! `prefetch` and `mix_draw` hold drawn batches back until they are delivered. `state` saves and
//! loads a sampler in the forms of `stored`, and `feedback` takes priorities back to the buffer.
//! `shards` merges the draws of a cluster's nodes, with `join`, which also interleaves a mix.
//! `episodes` lists and reads whole episodes, and `queue` takes items from all other consumers.
//! `named` serves the Fifo and Epochs of a cluster. `groups` draws rows that share a label, for DI-engine.

mod choose;
mod commit;
mod derive;
mod draw;
mod eligible;
mod episodes;
mod feedback;
mod gather;
#[cfg(feature = "python")]
mod groups;
mod hindsight;
mod join;
mod lease;
mod mix;
mod mix_draw;
mod mix_state;
#[cfg(feature = "python")]
mod named;
mod options;
mod output;
mod plan;
#[cfg(feature = "python")]
mod prefetch;
mod queue;
mod read;
mod sampler;
#[cfg(feature = "python")]
mod shards;
mod shifted;
mod state;
mod stored;
mod unit;
mod unit_columns;
mod validate;
mod waiting;

pub use draw::Batches;
pub(crate) use episodes::{EpisodeSet, list_episodes, read_episode};
pub(crate) use feedback::{PriorityUpdater, flat_ids};
pub use hindsight::{Goals, Hindsight};
pub use lease::Lease;
pub use mix::Mix;
pub use mix_state::MixState;
pub use options::{Epochs, Fifo, Normalize, Order, Prioritized, SamplerOptions, Uniform};
pub(crate) use output::{OutputColumn, narrowed, of_read};
pub(crate) use queue::check_queue;
pub(crate) use read::{get, read, read_rows};
pub use sampler::Sampler;
pub use stored::SamplerState;
pub(crate) use unit::setters;
pub use unit::{ClosingRows, Episodes, Sequences, Transitions, Unit, Windows};
#[cfg(feature = "python")]
pub(crate) use {
    choose::Supply, feedback::BurnIn, feedback::checked_priorities, gather::Destination,
    gather::coded::FRAMES_KEY, gather::coded::decode_frames, gather::coded::left_coded,
    groups::draw_from_groups, hindsight::GoalFunction, lease::Leased, mix::route,
    mix_draw::MixDraw, mix_draw::MixShares, prefetch::Prefetchable, prefetch::Ticket,
    shards::ShardDraws, shards::join_in_places, waiting::wait_for_data,
};
