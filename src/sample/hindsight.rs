//! Hindsight relabelling: other goals, and the rewards for them, in the batch alone.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rand::RngExt;

use super::gather::{Sink, discount};
use super::order::Generator;
use super::output::{Output, Source};
use super::plan::Plan;
use super::pool::{Pick, Pool};
use super::unit::setters;
use super::view::View;
use crate::batch::same_when_squeezed;
use crate::error::{bail, ensure};
use crate::lane::{Flags, Lanes};
use crate::segment::NO_SLOT;
use crate::{Column, Result, Schema};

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

type RewardFunction = dyn Fn(&Column, &Column) -> Result<Column> + Send + Sync;

/// Gives k of every k + 1 items a goal that their episode achieved, and the rewards for that goal.
///
/// Only the batch changes. `terminated` and `truncated` stay as they were written.
#[derive(Clone)]
pub struct Hindsight {
    reward: Arc<RewardFunction>,
    goals: Goals,
    k: f64,
    achieved: String,
    desired: String,
}

impl Hindsight {
    /// Future goals, with k = 4. `reward` is called once a batch, with rows of achieved goals and
    /// of desired ones, and gives a reward for each row.
    pub fn new(
        reward: impl Fn(&Column, &Column) -> Result<Column> + Send + Sync + 'static,
    ) -> Self {
        Self {
            reward: Arc::new(reward),
            goals: Goals::Future,
            k: 4.0,
            achieved: "achieved_goal".into(),
            desired: "desired_goal".into(),
        }
    }

    setters! {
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

/// A [`Hindsight`], checked against a schema.
pub(super) struct Relabeller {
    options: Hindsight,
    achieved: usize,
    desired: usize,
    reward: usize,
    /// For each position of the plan's main track, the slot of its new goal, if it has one.
    goals: Vec<u32>,
}

/// Rewards that are yet to be computed, from copies that may yet prove torn.
pub(super) struct Rewards {
    output: usize,
    /// Positions in that output, each with the number of steps that it sums.
    positions: Vec<(usize, u32)>,
    achieved: Column,
    desired: Column,
}

impl Relabeller {
    /// Marks the outputs that it will rewrite.
    pub fn new(options: &Hindsight, schema: &Schema, outputs: &mut [Output]) -> Result<Self> {
        ensure!(options.k >= 0.0, Schema, "k is {}; use 0 or more", options.k);
        ensure!(schema.has_episodes(), Schema, "a table has no episodes, which hindsight needs");
        let goal = |key: &str| match schema.position(&format!("obs/{key}")) {
            Some(leaf) if schema.leaves()[leaf].field.stack == 1 => Ok(leaf),
            _ => bail!(
                Schema,
                "hindsight needs an observation {key:.300?} that is one array and no stack; name \
                 the goals' keys among {:?}",
                schema.observations().iter().map(|leaf| &leaf.key).take(32).collect::<Vec<_>>()
            ),
        };
        let (achieved, desired) = (goal(&options.achieved)?, goal(&options.desired)?);
        let [one, other] = [achieved, desired].map(|leaf| &schema.leaves()[leaf]);
        ensure!(
            achieved != desired
                && (one.field.dtype, &one.field.shape) == (other.field.dtype, &other.field.shape),
            Schema,
            "{:?} cannot stand in for {:?}; the goals must be two fields of one shape and type",
            one.key,
            other.key
        );
        let Some(reward) = schema.position("reward") else {
            bail!(Schema, "hindsight needs a reward that is one array, not a dict")
        };
        for output in outputs {
            if let Source::Stored(leaf) | Source::Return(leaf, _) = output.source {
                output.is_rewritten = leaf == desired || leaf == reward;
            }
        }
        Ok(Self { options: options.clone(), achieved, desired, reward, goals: Vec::new() })
    }

    /// Picks a goal for each episode of each item, and adds the goals' rows to the plan's needs.
    pub fn choose(&mut self, pool: &Pool, picks: &[Pick], plan: &mut Plan, rng: &mut Generator) {
        let lanes = &*pool.lanes;
        self.goals.clear();
        self.goals.resize(plan.main.ids.len(), NO_SLOT);
        for (item, pick) in picks.iter().enumerate() {
            let (view, positions) = (&pool.views[pick.view as usize], plan.positions(item));
            let mut rest = positions.clone();
            while let Some(start) = rest.find(|&at| plan.main.ids[at] >= 0) {
                // Within an episode, a step's `obs` is the row of the step before it.
                let follows = |at: usize| plan.main.obs[at] == plan.main.step[at - 1];
                let is_shown = |at: usize| plan.main.obs[at] != NO_SLOT;
                let end = (start + 1..positions.end).find(|&at| !is_shown(at) || !follows(at));
                let run = start..end.unwrap_or(positions.end);
                rest = run.end..positions.end;
                if rng.random::<f64>() < 1.0 / (self.options.k + 1.0) {
                    continue;
                }
                let last = plan.main.ids[run.clone()].iter().rev();
                let last = last.filter_map(|&id| lanes.geometry.locate(id)).next();
                let reach = plan.reach.get(item).map_or(1, |&steps| u64::from(steps));
                let rows = last.and_then(|(_, row)| self.candidates(lanes, view, row, reach));
                if let Some(row) = rows.map(|rows| rng.random_range(rows)) {
                    plan.need(lanes, view, row);
                    self.goals[run].fill(view.window.slot(row));
                }
            }
        }
    }

    /// The rows that may give a goal to `steps` steps from `row` on, if they all have successors.
    fn candidates(&self, lanes: &Lanes, view: &View, row: u64, steps: u64) -> Option<Range<u64>> {
        let place = lanes.place_at(view.window.slot(row));
        let achieves = |later: u64| {
            let (flags, its) = (view.flags(lanes, later), lanes.place_at(view.window.slot(later)));
            its.episode == place.episode && flags.has(Flags::STEP) && !flags.has(Flags::NO_NEXT)
        };
        // Doubling and then halving costs the logarithm of the episode's length, not the lane's.
        let (mut last, mut leap) = (Some(row + steps - 1).filter(|&last| achieves(last))?, 1);
        while last + leap < view.end && achieves(last + leap) {
            (last, leap) = (last + leap, 2 * leap);
        }
        while leap > 1 {
            leap /= 2;
            last += leap * u64::from(last + leap < view.end && achieves(last + leap));
        }
        let first = match self.options.goals {
            Goals::Future => row,
            Goals::Final => last,
            Goals::Episode => row.saturating_sub(place.step).max(view.first).min(row),
        };
        Some(first..last + 1)
    }

    /// Puts the new goals into a gathered batch, and copies what the new rewards depend on.
    pub fn gather(
        &self,
        lanes: &Lanes,
        plan: &Plan,
        outputs: &[Output],
        sink: &mut dyn Sink,
    ) -> Result<Option<Rewards>> {
        let (strip, leaf) = (lanes.strip(self.achieved), &lanes.schema.leaves()[self.achieved]);
        let copy = |slots: &[u32]| {
            let shape = [&[slots.len()], &leaf.field.shape[..]].concat();
            let mut column = Column::unfilled(leaf.field.dtype, &shape)?;
            strip.gather(slots, column.bytes_mut());
            Ok::<_, crate::Error>(column)
        };
        let mut rewards = None;
        for (index, output) in outputs.iter().enumerate().filter(|(_, it)| it.is_rewritten) {
            let goal_of = |at: usize| match output.slots.side {
                true => plan.positions(at).find(|&at| plan.main.ids[at] >= 0).unwrap_or(0),
                false => at,
            };
            let relabelled = output.slots.of(plan).iter().enumerate();
            let relabelled = relabelled.map(|(at, &slot)| (at, slot, self.goals[goal_of(at)]));
            let relabelled = relabelled.filter(|it| it.1 != NO_SLOT && it.2 != NO_SLOT);
            if output.source == Source::Stored(self.desired) {
                let (positions, goals): (Vec<_>, Vec<_>) =
                    relabelled.map(|it| (it.0, it.2)).unzip();
                let (goals, out) = (copy(&goals)?, sink.column(index));
                for (row, at) in positions.into_iter().enumerate() {
                    out[at * leaf.width..][..leaf.width].copy_from_slice(goals.row(row));
                }
                continue;
            }
            let ends = plan.reach.iter().scan(0, |end, &steps| {
                *end += steps as usize;
                Some(*end - steps as usize..*end)
            });
            let summed: Vec<_> = ends.map(|steps| &plan.summed[steps]).collect();
            let (mut positions, mut steps, mut goals) = (Vec::new(), Vec::new(), Vec::new());
            for (at, slot, goal) in relabelled.filter(|it| lanes.flags_at(it.1).has(Flags::STEP)) {
                let own = summed.get(at).copied().unwrap_or(std::slice::from_ref(&slot));
                positions.push((at, own.len() as u32));
                steps.extend_from_slice(own);
                goals.resize(steps.len(), goal);
            }
            let (achieved, desired) = (copy(&steps)?, copy(&goals)?);
            rewards = Some(Rewards { output: index, positions, achieved, desired });
        }
        Ok(rewards.filter(|rewards| !rewards.positions.is_empty()))
    }

    /// Calls the reward function, which must never see a torn row, and puts its answers in.
    pub fn reward(
        &self,
        schema: &Schema,
        rewards: &Rewards,
        outputs: &[Output],
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (output, field) = (&outputs[rewards.output], &schema.leaves()[self.reward].field);
        let shape = [&[rewards.achieved.rows()], &field.shape[..]].concat();
        let given = (self.options.reward)(&rewards.achieved, &rewards.desired)?;
        ensure!(
            same_when_squeezed(given.shape(), &shape),
            Schema,
            "the reward function gave {given:?} for {} pairs of goals; it must give shape {shape:?}",
            shape[0]
        );
        let given = given.reshaped(&shape)?.cast(output.dtype, "reward")?;
        let gamma = if let Source::Return(_, gamma) = output.source { gamma } else { 0.0 };
        let (width, out, mut rest) =
            (given.row_bytes(), sink.column(rewards.output), given.bytes());
        for &(at, steps) in &rewards.positions {
            let out = &mut out[at * width..][..width];
            discount(
                &rest[..steps as usize * width],
                output.dtype,
                width,
                &[steps],
                gamma,
                output.dtype,
                out,
            );
            rest = &rest[steps as usize * width..];
        }
        Ok(())
    }
}
