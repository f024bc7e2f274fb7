//! A sampler's state as it is stored. Every name here is in users' checkpoints, and stays as it is.
//!
//! The first release wrote `generator`, `order` and `policy_version` alone. Those states load with
//! no check of the buffer, since nothing in them says whose rows they mean.

use serde::{Deserialize, Serialize};

use crate::lane::Lineage;

/// A sampler's generator, position and use counts, to carry over a restart in any `serde` format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplerState {
    pub(super) generator: rand_xoshiro::Xoshiro256PlusPlus,
    pub(super) order: StoredOrder,
    pub(super) policy_version: Option<i64>,
    #[serde(default)]
    pub(super) uses: Vec<StoredUses>,
    /// None if the position and the uses name no row.
    #[serde(default)]
    pub(super) origin: Option<StoredBuffer>,
}

/// Which buffer's rows the position and the uses refer to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredBuffer {
    pub(super) lineage: Option<Lineage>,
    /// The sampler's lanes, each with the row after its newest.
    pub(super) lanes: Vec<(u32, u64)>,
    /// Some ids, and a hash of their steps. They identify a data set that each run loads into a new
    /// buffer, which has no lineage in common with the last.
    pub(super) fingerprint: Option<(Vec<i64>, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StoredOrder {
    Uniform,
    Prioritized {
        beta: f64,
    },
    Fifo(StoredFifo),
    Epochs(StoredPass),
    /// Fifo on a queue, whose position is in the buffer and its snapshots.
    Queue {
        passed_over: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredFifo {
    pub cursors: Vec<StoredCursor>,
    pub turn: usize,
    pub missed: u64,
    #[serde(default)]
    pub passed_over: u64,
}

/// Of one lane, the lowest row not yet drawn, and the steps that were read or counted as missed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredCursor {
    pub row: u64,
    pub steps: u64,
}

/// How far the passes have come, as a state stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredPass {
    pub epoch: u64,
    /// What the first release wrote in place of `runs`: for each lane, the row after the pass's
    /// newest item, and the number of its items.
    pub lanes: Option<Vec<(u64, u64)>>,
    /// Empty between passes.
    #[serde(default)]
    pub runs: Vec<StoredRun>,
    pub seed: u64,
    pub done: usize,
}

/// Items of a pass that lie a stride apart: the position of their lane among the sampler's (none if
/// they are gone), the first one's row, and how many.
pub(crate) type StoredRun = (Option<u32>, u64, u64);

/// Neighbouring rows that were drawn equally often: the position of their lane among the sampler's,
/// the first row, how many rows, and the draws of each.
pub(crate) type StoredUses = (u32, u64, u64, u32);
