//! Hindsight relabelling: other goals, and the rewards for them, in the batch alone.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::unit::setters;
use crate::{Column, Result};

/// The steps of an item's own episode whose achieved goal may become its desired one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goals {
    /// Any from the transition's step on, or from a sequence's last.
    Future,
    /// The last, which in an open episode is the newest.
    Final,
    /// Any that is held.
    Episode,
}

/// Gives an answer for each row of achieved goals and of desired ones.
pub(crate) trait GoalFunction: Any + Send + Sync {
    fn answer(&self, achieved: &Column, desired: &Column) -> Result<Column>;
}

impl<F: Fn(&Column, &Column) -> Result<Column> + Send + Sync + 'static> GoalFunction for F {
    fn answer(&self, achieved: &Column, desired: &Column) -> Result<Column> {
        self(achieved, desired)
    }
}

/// Gives k of every k + 1 items a goal that their episode achieved, and the rewards for that goal.
///
/// Only the batch changes. Where reaching a goal ends an episode, give [`Self::terminated`] too.
#[derive(Clone)]
pub struct Hindsight {
    pub(crate) reward: Arc<dyn GoalFunction>,
    pub(crate) terminated: Option<Arc<dyn GoalFunction>>,
    pub(super) goals: Goals,
    pub(super) k: f64,
    pub(super) achieved: String,
    pub(super) desired: String,
}

impl Hindsight {
    /// Future goals, with k = 4. `reward` is called once a batch, with rows of achieved goals and
    /// of desired ones, and gives a reward for each row.
    pub fn new(
        reward: impl Fn(&Column, &Column) -> Result<Column> + Send + Sync + 'static,
    ) -> Self {
        Self::with_reward(Arc::new(reward))
    }

    pub(crate) fn with_reward(reward: Arc<dyn GoalFunction>) -> Self {
        Self {
            reward,
            terminated: None,
            goals: Goals::Future,
            k: 4.0,
            achieved: "achieved_goal".into(),
            desired: "desired_goal".into(),
        }
    }

    setters! {
        /// Says whether a new goal ends the episode, and is called as `reward` is. In relabelled
        /// items `terminated` and `discount` follow it, and an n-step return stops there.
        terminated(function: impl Fn(&Column, &Column) -> Result<Column> + Send + Sync + 'static) =
            Some(Arc::new(function));
        /// Where new goals come from.
        goals(goals: Goals) = goals;
        /// Relabelled items for each one that keeps its goal. Infinity relabels all.
        k(k: f64) = k;
        /// The achieved goal's key within `obs`.
        achieved(key: impl Into<String>) = key.into();
        /// The desired goal's key within `obs`.
        desired(key: impl Into<String>) = key.into();
    }
}

impl fmt::Debug for Hindsight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { goals, k, .. } = self;
        f.debug_struct("Hindsight").field("goals", goals).field("k", k).finish_non_exhaustive()
    }
}
