//! Listing and reading episodes, and disabling steps.

use super::Buffer;
use crate::sample::{self, flat_ids};
use crate::{Batch, Result, Value};

impl Buffer {
    /// A row for each episode that has a step held, in the order of [`read`](Self::read).
    ///
    /// `id` is its first step held, and `length` counts the steps held. `total_reward` is their sum,
    /// as `f64` in the shape of the reward, if there is one. `whole` says that it is held from its
    /// reset to a step that is `terminated` or `truncated`. It also has `lane` and `episode`.
    pub fn episodes(&self) -> Result<Batch> {
        sample::list_episodes(self.live_values()?)
    }

    /// What [`read`](Self::read) gives for the episode that holds this step.
    ///
    /// Fails with [`Error::Gone`](crate::Error::Gone) if the step is not held.
    pub fn episode(&self, id: i64) -> Result<Batch> {
        sample::read_episode(self.live_values()?, id, &self.read_outputs)
    }

    /// Like [`episode`](Self::episode), with only `id` and these keys or groups of keys.
    pub fn episode_fields(
        &self,
        id: i64,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Batch> {
        sample::read_episode(self.live_values()?, id, &self.outputs_under(keys)?)
    }

    /// Keeps every sampler, in any process, from drawing an item that contains one of these steps.
    /// Returns how many of the ids were held.
    ///
    /// A disabled step keeps its priority, and still counts for `len`, `read` and snapshots. Exports
    /// and [`describe`](Self::describe) leave it out.
    pub fn disable<'a>(&self, ids: impl Into<Value<'a>>) -> Result<usize> {
        self.live_values()?.lanes.set_disabled(&flat_ids(&ids.into())?, true)
    }

    /// Undoes [`disable`](Self::disable), and returns how many of the ids were held.
    pub fn enable<'a>(&self, ids: impl Into<Value<'a>>) -> Result<usize> {
        self.live_values()?.lanes.set_disabled(&flat_ids(&ids.into())?, false)
    }

    /// For each id, flat, whether its step is held and not disabled.
    pub fn is_enabled<'a>(&self, ids: impl Into<Value<'a>>) -> Result<Vec<bool>> {
        self.live_values()?.lanes.are_enabled(&flat_ids(&ids.into())?)
    }
}
