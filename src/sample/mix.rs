//! Batches that several samplers fill, in exact shares.

use std::time::Duration;

use super::feedback::{PriorityUpdater, checked_priorities, flat_ids};
use super::mix_draw::{MixDraw, MixShares};
use super::waiting::wait_for_data;
use crate::batch::memory;
use crate::batch::memory::check_memory;
use crate::error::bail;
use crate::{Batch, Column, DType, MixState, Result, Sampler, Value};

/// Draws each batch from several samplers, interleaved. `source` says which gave an item.
///
/// Shares are exact: what rounding takes from a sampler is given back by later batches. A draw
/// that fails takes nothing from any of them.
pub struct Mix {
    samplers: Vec<Sampler>,
    shares: MixShares,
}

impl Mix {
    /// Shares follow `weights` or, without them, the lengths of the samplers' buffers.
    ///
    /// Fails unless the samplers give the same keys and shapes. But a missing `weight` is 1,
    /// `probability` is dropped unless all have it, floats take the widest type, and
    /// episodes are padded alike.
    pub fn new(samplers: Vec<Sampler>, weights: Option<&[f64]>) -> Result<Self> {
        let shares = MixShares::new(&samplers.iter().collect::<Vec<_>>(), weights)?;
        Ok(Self { samplers, shares })
    }

    /// Whether a sampler that has too little for its share gives what it has, and the others make up
    /// the rest by their weights. It gets its share again as soon as it has enough, and no more.
    #[must_use]
    pub fn fill_up(mut self, fill_up: bool) -> Self {
        self.shares.fills_up = fill_up;
        self
    }

    /// Draws `n` items now, or fails with [`NotEnoughData`](crate::Error::NotEnoughData).
    pub fn sample(&mut self, n: usize) -> Result<Batch> {
        self.draw(n, Duration::ZERO)
    }

    fn draw(&mut self, n: usize, timeout: Duration) -> Result<Batch> {
        let samplers = self.samplers.iter_mut().collect();
        let mut mix = MixDraw { shares: &mut self.shares, samplers };
        wait_for_data(timeout, || mix.try_draw(n, timeout))
    }

    /// Batches of `n`, without end. Each waits for data for up to `timeout`.
    pub fn batches(&mut self, n: usize, timeout: Duration) -> impl Iterator<Item = Result<Batch>> {
        std::iter::repeat_with(move || self.draw(n, timeout))
    }

    /// Gives each item's priority to the sampler that `source` names, as
    /// [`Sampler::update_priorities`] takes them. If any is invalid, none is set.
    pub fn update_priorities<'a>(
        &self,
        ids: impl Into<Value<'a>>,
        values: impl Into<Value<'a>>,
        source: impl Into<Value<'a>>,
    ) -> Result<usize> {
        route(&self.shares.feedbacks, &ids.into(), &values.into(), &source.into())
    }

    /// The weights that the shares follow, if they do not follow the buffers' lengths.
    pub fn weights(&self) -> Option<&[f64]> {
        self.shares.weights()
    }

    /// Changes the [weights](Self::weights), from the next batch on.
    pub fn set_weights(&mut self, weights: Option<&[f64]>) -> Result<()> {
        self.shares.set_weights(weights)
    }

    /// The samplers' states, the weights, and what rounding owes each sampler.
    pub fn state(&self) -> MixState {
        MixState::new(&self.shares, self.samplers.iter().map(Sampler::state).collect())
    }

    /// Goes on from a [`state`](Self::state). If a sampler refuses its part, nothing changes.
    pub fn set_state(&mut self, state: MixState) -> Result<()> {
        let samplers = self.samplers.iter_mut().collect();
        MixDraw { shares: &mut self.shares, samplers }.set_state(state)
    }

    /// The samplers, for instance to set a `beta`.
    pub fn samplers(&mut self) -> &mut [Sampler] {
        &mut self.samplers
    }
}

impl std::fmt::Debug for Mix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Mix").field(&self.samplers).field(&self.weights()).finish()
    }
}

/// Sets priorities through the feedback that each item's `source` names.
pub(crate) fn route(
    feedbacks: &[PriorityUpdater],
    ids: &Value<'_>,
    values: &Value<'_>,
    source: &Value<'_>,
) -> Result<usize> {
    let (flat, items) = (flat_ids(ids)?, ids.shape.first().copied().unwrap_or(1));
    let sources = source.clone().into_dtype(DType::I64, "source")?;
    check_memory(flat.len().max(items), 8)?;
    let sources: Vec<i64> = bytemuck::pod_collect_to_vec(&sources);
    if sources.len() != items || sources.iter().any(|&it| it as usize >= feedbacks.len()) {
        bail!(
            Schema,
            "source must name one of {} samplers for each of {items} items; pass the batch's own",
            feedbacks.len()
        );
    }
    let ids_of = |wanted: i64| {
        let own = |(at, &id)| if sources[at / (flat.len() / items)] == wanted { id } else { -1 };
        Column::new(&memory::collect(flat.iter().enumerate().map(own))?)?.reshaped(&ids.shape)
    };
    let own: Vec<_> = (0..feedbacks.len() as i64).map(ids_of).collect::<Result<_>>()?;
    let routes = || feedbacks.iter().zip(&own);
    routes().try_for_each(|(feedback, ids)| {
        checked_priorities(feedback.burn_in, &ids.into(), values).map(drop)
    })?;
    routes().map(|(feedback, ids)| feedback.update_priorities(&ids.into(), values)).sum()
}
