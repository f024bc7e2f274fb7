//! In which order items are drawn, and from what.

use std::sync::Arc;

use super::unit::{setters, strings, variants};
use crate::values::Values;
use crate::{Hindsight, RateLimit, Transitions, Unit};

/// In which order items are drawn. Each kind converts into this.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Order {
    /// Every item alike.
    Uniform(Uniform),
    /// By priority.
    Prioritized(Prioritized),
    /// As a queue.
    Fifo(Fifo),
    /// In passes.
    Epochs(Epochs),
}

variants!(Order: Uniform, Prioritized, Fifo, Epochs);

impl Order {
    /// Whether a batch may have fewer items than were asked for.
    pub(super) fn allows_short_batches(self) -> bool {
        matches!(
            self,
            Self::Epochs(Epochs { drop_last: false, .. }) | Self::Fifo(Fifo { partial: true })
        )
    }

    /// Whether a batch may hold an item twice.
    pub(super) fn replaces(self) -> bool {
        match self {
            Self::Uniform(order) => order.replace,
            Self::Prioritized(order) => order.replace,
            Self::Fifo(_) | Self::Epochs(_) => false,
        }
    }
}

/// Every eligible item alike, however uneven the lanes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Uniform {
    pub(crate) replace: bool,
}

impl Default for Uniform {
    fn default() -> Self {
        Self { replace: true }
    }
}

impl Uniform {
    /// With replacement.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether a batch may hold an item twice.
        replace(replace: bool) = replace;
    }
}

/// Which importance weight becomes 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Normalize {
    /// The largest in the batch.
    Batch,
    /// The largest among all eligible items.
    Buffer,
}

/// In proportion to priority^alpha. Batches have `probability` and `weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prioritized {
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) replace: bool,
    pub(crate) normalize: Normalize,
}

impl Default for Prioritized {
    fn default() -> Self {
        Self::new(0.6, 0.4)
    }
}

impl Prioritized {
    /// With replacement; `weight` is probability^-beta, over the largest in the batch.
    pub fn new(alpha: f64, beta: f64) -> Self {
        Self { alpha, beta, replace: true, normalize: Normalize::Batch }
    }

    setters! {
        /// Whether a batch may hold an item twice.
        replace(replace: bool) = replace;
        /// Which weight becomes 1.
        normalize(normalize: Normalize) = normalize;
    }
}

/// Each item once, oldest first within a lane. The position is the sampler's own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fifo {
    pub(crate) partial: bool,
}

impl Fifo {
    /// Whole batches only.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether a batch may be short.
        partial(partial: bool) = partial;
    }
}

/// In passes over the items eligible when the pass began. A pass's last batch may be short.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epochs {
    pub(crate) shuffle: bool,
    pub(crate) rank: usize,
    pub(crate) world: usize,
    pub(crate) drop_last: bool,
}

impl Default for Epochs {
    fn default() -> Self {
        Self { shuffle: true, rank: 0, world: 1, drop_last: false }
    }
}

impl Epochs {
    /// Shuffled anew for each pass.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether to shuffle, or to go lane after lane, oldest first.
        shuffle(shuffle: bool) = shuffle;
        /// Whether to leave out a pass's last batch unless it is whole in every share.
        drop_last(drop_last: bool) = drop_last;
    }

    /// Deals each pass out among `world` samplers that have one seed, and takes the part of `rank`.
    /// All get the same number of batches, for which a few items repeat.
    #[must_use]
    pub fn share(self, rank: usize, world: usize) -> Self {
        Self { rank, world, ..self }
    }
}

/// The options of a [`Sampler`](crate::Sampler), from [`Buffer::sampler`](crate::Buffer::sampler).
#[derive(Clone)]
pub struct SamplerOptions {
    pub(super) source: Arc<Values>,
    pub(crate) unit: Unit,
    pub(crate) order: Order,
    pub(crate) seed: Option<u64>,
    pub(crate) fields: Option<Vec<String>>,
    pub(crate) lanes: Option<Vec<usize>>,
    pub(crate) episodes: Option<Vec<i64>>,
    pub(crate) where_key: Option<String>,
    pub(crate) newest: Option<usize>,
    pub(crate) skip_newest: usize,
    pub(crate) max_uses: Option<u32>,
    pub(crate) max_staleness: Option<(String, u64)>,
    pub(crate) max_total: Vec<(String, u64)>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) hindsight: Option<Hindsight>,
}

impl SamplerOptions {
    pub(crate) fn new(source: &Arc<Values>) -> Self {
        Self {
            source: source.clone(),
            unit: Transitions::new().into(),
            order: Uniform::new().into(),
            seed: None,
            fields: None,
            lanes: None,
            episodes: None,
            where_key: None,
            newest: None,
            skip_newest: 0,
            max_uses: None,
            max_staleness: None,
            max_total: Vec::new(),
            rate_limit: None,
            hindsight: None,
        }
    }

    setters! {
        /// What an item is. By default, a step.
        unit(unit: impl Into<Unit>) = unit.into();
        /// How items are drawn. By default, uniformly with replacement.
        order(order: impl Into<Order>) = order.into();
        /// The same seed on the same rows gives the same batches.
        seed(seed: u64) = Some(seed);
        /// Gives only these keys or groups of keys, which may be those that `read` adds.
        fields(keys: impl IntoIterator<Item = impl Into<String>>) = Some(strings(keys));
        /// Draws from these lanes only.
        lanes(lanes: impl IntoIterator<Item = usize>) = Some(lanes.into_iter().collect());
        /// Keeps to the episodes that hold these steps when the sampler is built.
        episodes(ids: impl IntoIterator<Item = i64>) = Some(ids.into_iter().collect());
        /// Keeps to the items whose first step, after any burn-in, has this bool extra set.
        where_key(key: impl Into<String>) = Some(key.into());
        /// Keeps to each lane's newest steps.
        newest(steps: usize) = Some(steps);
        /// Leaves out each lane's newest steps.
        skip_newest(steps: usize) = steps;
        /// Draws no item more often than this. The count is the sampler's own, and part of its state.
        max_uses(draws: u32) = Some(draws);
        /// Holds the items drawn near a multiple of the steps written.
        rate_limit(limit: RateLimit) = Some(limit);
        /// Relabels goals and rewards in the batches.
        hindsight(hindsight: Hindsight) = Some(hindsight);
    }

    /// Leaves out the items that have a step whose integer field `key` is more than `lag` behind
    /// the [policy version](crate::Sampler::set_policy_version).
    /// [`passed_over`](crate::Sampler::passed_over) counts them.
    #[must_use]
    pub fn max_staleness(self, key: &str, lag: u64) -> Self {
        Self { max_staleness: Some((key.into(), lag)), ..self }
    }

    /// With [`Fifo`] or [`Epochs`], ends a batch before the item that would take the summed length
    /// of the varying field `key` past `most`. Such a batch has at least one item, and is not short
    /// of data. Several fields may have a limit each.
    #[must_use]
    pub fn max_total(mut self, key: &str, most: u64) -> Self {
        self.max_total.retain(|(earlier, _)| earlier != key);
        self.max_total.push((key.into(), most));
        self
    }

    /// Whether a batch may have fewer items than were asked for.
    pub(super) fn allows_short_batches(&self) -> bool {
        self.order.allows_short_batches() || !self.max_total.is_empty()
    }
}

impl std::fmt::Debug for SamplerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut options = f.debug_struct("SamplerOptions");
        options.field("unit", &self.unit).field("order", &self.order).finish_non_exhaustive()
    }
}
