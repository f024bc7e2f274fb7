//! Taking and loading the state of a mix.

use serde::{Deserialize, Serialize};

use super::mix_draw::{MixDraw, MixShares};
use crate::error::ensure;
use crate::{Error, Result, SamplerState};

/// The states of a mix's samplers, its weights, and what rounding owes each sampler, to carry over
/// a restart in any `serde` format.
// This is a stored form: its names are in users' checkpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MixState {
    samplers: Vec<SamplerState>,
    weights: Option<Vec<f64>>,
    owed: Vec<f64>,
}

impl MixState {
    pub(crate) fn new(shares: &MixShares, samplers: Vec<SamplerState>) -> Self {
        Self { samplers, weights: shares.weights().map(Into::into), owed: shares.owed.clone() }
    }
}

impl MixDraw<'_> {
    #[cfg(feature = "python")]
    pub fn state(&self) -> MixState {
        MixState::new(self.shares, self.samplers.iter().map(|sampler| sampler.state()).collect())
    }

    /// Loads all of a state, or none of it.
    pub fn set_state(&mut self, state: MixState) -> Result<()> {
        let (count, given) = (self.samplers.len(), state.samplers.len());
        ensure!(
            given == count,
            Schema,
            "the state is that of a mix of {given} samplers, and this one has {count}; mix the same \
             samplers in the same order"
        );
        ensure!(
            state.owed.len() == count && state.owed.iter().all(|owed| owed.abs() <= 1.0),
            Schema,
            "the state is damaged: `owed` must have a number from -1 to 1 for each sampler"
        );
        // New samplers refuse what ours would, and leave ours as they are.
        for (source, (sampler, state)) in self.samplers.iter().zip(&state.samplers).enumerate() {
            sampler.options.build()?.set_state(state.clone()).map_err(|error| match error {
                Error::Schema(why) => Error::Schema(format!("sampler {source} of the mix: {why}")),
                other => other,
            })?;
        }
        self.shares.set_weights(state.weights.as_deref())?;
        self.rewind();
        self.shares.owed = state.owed;
        let mut states = self.samplers.iter_mut().zip(state.samplers);
        states.try_for_each(|(sampler, state)| sampler.set_state(state))
    }
}
