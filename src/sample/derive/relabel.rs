//! Applying a [`Hindsight`] to a batch: choosing goals, and deriving rewards and flags from them.

use std::ops::Range;

use rand::RngExt;

use super::returns::discount;
use crate::batch::memory::check_memory;
use crate::batch::{memory, same_when_squeezed};
use crate::error::{bail, ensure};
use crate::lane::{Flags, Lanes, NO_SLOT};
use crate::sample::choose::Generator;
use crate::sample::eligible::{ItemPool, LaneView};
use crate::sample::gather::{Destination, varying_column};
use crate::sample::hindsight::GoalFunction;
use crate::sample::output::{ColumnSource, OutputColumn, SlotChoice};
use crate::sample::plan::Plan;
use crate::values::Values;
use crate::{Column, DType, Goals, Hindsight, Result, Schema, Value};

/// A [`Hindsight`], checked against a schema.
pub(crate) struct Relabeller {
    options: Hindsight,
    achieved: usize,
    desired: usize,

    /// For each position of the plan's main list, the slot of its new goal, if it has one.
    goals: Vec<u32>,
    /// With a `terminated` function: each relabelled position, and whether its goal ends the episode.
    ends: Vec<(usize, bool)>,
}

/// The arguments of a goal function, copied from rows that may yet prove torn.
pub(crate) struct GoalPairs {
    /// Positions in an output, each with the number of pairs that it sums.
    positions: Vec<(usize, u32)>,
    achieved: Column,
    desired: Column,
}

impl GoalPairs {
    /// Calls `function`, which gives a value of `shape` for each pair.
    fn ask(
        &self,
        function: &dyn GoalFunction,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Column> {
        let shape = [&[self.achieved.rows()], shape].concat();
        let given = function.answer(&self.achieved, &self.desired)?;
        ensure!(
            same_when_squeezed(given.shape(), &shape),
            Schema,
            "the {name} function gave {given:?} for {} pairs of goals; it must give shape {shape:?}",
            shape[0]
        );
        Value::from(&given).ensure_regular(name)?;
        given.reshaped(&shape)?.cast(dtype, name)
    }
}

impl Relabeller {
    /// Marks the outputs that it will rewrite.
    pub fn new(options: &Hindsight, schema: &Schema, outputs: &mut [OutputColumn]) -> Result<Self> {
        ensure!(options.k >= 0.0, Schema, "k is {}; use 0 or more", options.k);
        ensure!(schema.has_episodes(), Schema, "a table has no episodes, which hindsight needs");
        schema.ensure_reward("hindsight")?;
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
                && (one.field.dtype, &one.field.shape) == (other.field.dtype, &other.field.shape)
                && one.field.varies() == other.field.varies(),
            Schema,
            "{:?} cannot stand in for {:?}; the goals must be two fields of one shape and type",
            one.key,
            other.key
        );
        let Some(reward) = schema.position("reward") else {
            bail!(Schema, "hindsight needs a reward that is one array, not a dict")
        };
        for output in outputs {
            if let ColumnSource::Stored(leaf) | ColumnSource::Return(leaf, _) = output.source {
                output.is_rewritten = leaf == desired || leaf == reward;
            }
        }
        Ok(Self { options: options.clone(), achieved, desired, goals: vec![], ends: vec![] })
    }

    /// Picks a goal for each episode of each item, and adds the goals' rows to the plan's needs.
    pub fn choose(&mut self, pool: &ItemPool, plan: &mut Plan, rng: &mut Generator) -> Result<()> {
        let lanes = &*pool.lanes;
        self.goals.clear();
        memory::reserve(&mut self.goals, plan.main.ids.len())?;
        self.goals.resize(plan.main.ids.len(), NO_SLOT);
        for item in 0..plan.items {
            let view = &pool.views[plan.picks[item].view as usize];
            let positions = plan.positions(item);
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
                let last = last.filter_map(|&id| lanes.ids().locate(id)).next();
                let reach = plan.reach.get(item).map_or(1, |&steps| u64::from(steps));
                let rows = last.and_then(|(_, row)| self.candidates(lanes, view, row, reach));
                if let Some(row) = rows.map(|rows| rng.random_range(rows)) {
                    memory::reserve(&mut plan.oldest, 1)?;
                    plan.need(lanes, view, row);
                    self.goals[run].fill(view.held.slot(row));
                }
            }
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        (self.goals, self.ends) = Default::default();
    }

    /// The rows that may give a goal to `steps` steps from `row` on, if they all have successors.
    fn candidates(
        &self,
        lanes: &Lanes,
        view: &LaneView,
        row: u64,
        steps: u64,
    ) -> Option<Range<u64>> {
        let place = lanes.place_at(view.held.slot(row));
        let achieves = |later: u64| {
            let (flags, its) = (view.flags(lanes, later), lanes.place_at(view.held.slot(later)));
            its.episode == place.episode
                && flags.intersects(Flags::STEP)
                && !flags.intersects(Flags::NO_NEXT)
        };
        // The episode's last step is found by doubling the distance and then halving it, which
        // takes time in the logarithm of the episode's length.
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

    /// Asks the `terminated` function which new goals end their episode. That can shorten a return,
    /// so it comes before the gather. False if `is_whole` rejects the rows that the question needs.
    pub fn find_ends(
        &mut self,
        pool: &ItemPool,

        plan: &mut Plan,
        outputs: &[OutputColumn],
        is_whole: impl Fn(&Plan) -> bool,
    ) -> Result<bool> {
        self.ends.clear();
        let shown = outputs.iter().find(|it| {
            matches!(it.source, ColumnSource::Flag(Flags::TERMINATED) | ColumnSource::Discount(_))
        });
        let Some((function, output)) = self.options.terminated.as_ref().zip(shown) else {
            return Ok(true);
        };
        let pairs = self.pairs(&pool.values, plan, output.slots)?;
        let is_whole = is_whole(plan);
        if is_whole && !pairs.positions.is_empty() {
            let given = pairs.ask(&**function, "terminated", DType::Bool, &[])?;
            let mut rest = given.bytes();
            self.ends = memory::collect(pairs.positions.iter().map(|&(at, steps)| {
                let own = rest.split_off(..steps as usize).unwrap_or_default();
                let end = own.iter().position(|&has_ended| has_ended != 0);
                if let Some((end, reach)) = end.zip(plan.reach.get_mut(at)) {
                    *reach = end as u32 + 1;
                }
                (at, end.is_some())
            }))?;
            if !plan.reach.is_empty() {
                plan.lay_out_returns(pool)?;
            }
        }
        Ok(is_whole)
    }

    /// Puts the new goals and ends into a gathered batch. If it has rewards, gives their output's
    /// position and the goals for [`Self::put_rewards`].
    pub fn gather_goals(
        &self,
        pool: &ItemPool,
        plan: &Plan,
        outputs: &[OutputColumn],
        destination: &mut dyn Destination,
    ) -> Result<Option<(usize, GoalPairs)>> {
        let (values, mut rewards) = (&*pool.values, None);
        self.gather_varying_goals(values, plan, outputs, destination)?;
        for (index, (output, out)) in outputs.iter().zip(destination.columns()).enumerate() {
            match output.source {
                ColumnSource::Flag(Flags::TERMINATED) => {
                    self.ends.iter().for_each(|&(at, has_ended)| out[at] = has_ended.into());
                }
                ColumnSource::Discount(gamma) => {
                    for &(at, has_ended) in &self.ends {
                        let discount =
                            if has_ended { 0.0 } else { gamma.powf(plan.reach[at].into()) };
                        out.as_chunks_mut().0[at] = (discount as f32).to_ne_bytes();
                    }
                }
                _ if output.varies => {}
                ColumnSource::Stored(leaf) if leaf == self.desired => {
                    let relabelled = || self.relabelled(plan, output.slots);
                    let goals = memory::collect(relabelled().map(|(.., goal)| goal))?;
                    let goals = self.achieved_at(values, &goals)?;
                    let width = values.lanes.schema.leaves()[leaf].width;
                    for (row, (at, ..)) in relabelled().enumerate() {
                        out[at * width..][..width].copy_from_slice(goals.row(row));
                    }
                }
                _ if output.is_rewritten => {
                    rewards = Some((index, self.pairs(values, plan, output.slots)?))
                }
                _ => {}
            }
        }
        Ok(rewards.filter(|(_, pairs)| !pairs.positions.is_empty()))
    }

    /// Makes the columns of desired goals anew if they vary in length, since a new goal may not fit.
    fn gather_varying_goals(
        &self,
        values: &Values,
        plan: &Plan,
        outputs: &[OutputColumn],
        destination: &mut dyn Destination,
    ) -> Result<()> {
        for (index, output) in outputs.iter().enumerate() {
            if output.varies && output.is_rewritten {
                let relabelled = || self.relabelled(plan, output.slots);
                let goals = memory::collect(relabelled().map(|(.., goal)| goal))?;
                let mut records = values.records(self.desired, output.slots.of(plan))?;
                for ((at, ..), goal) in relabelled().zip(values.records(self.achieved, &goals)?) {
                    records[at] = goal;
                }
                let shape = output.column_shape(plan.items, plan.length);
                destination.replace(index, varying_column(values, self.desired, &shape, &records)?);
            }
        }
        Ok(())
    }

    /// The positions among `slots` that have a new goal, each with its own slot and the goal's.
    fn relabelled<'a>(
        &'a self,
        plan: &'a Plan,
        slots: SlotChoice,
    ) -> impl Iterator<Item = (usize, u32, u32)> {
        let goal_of = move |at: usize| match slots.side {
            true => plan.positions(at).find(|&at| plan.main.ids[at] >= 0),
            false => Some(at / slots.offsets.unwrap_or(1)),
        };
        let positions = slots.of(plan).iter().enumerate();
        (positions.filter_map(move |(at, &slot)| Some((at, slot, self.goals[goal_of(at)?]))))
            .filter(|&(_, slot, goal)| slot != NO_SLOT && goal != NO_SLOT)
    }

    fn achieved_at(&self, values: &Values, slots: &[u32]) -> Result<Column> {
        let field = &values.lanes.schema.leaves()[self.achieved].field;
        let shape = [&[slots.len()], &field.shape[..]].concat();
        if field.varies() {
            let records = values.records(self.achieved, slots)?;
            return varying_column(values, self.achieved, &shape, &records);
        }
        let mut column = Column::unfilled(field.dtype, &shape)?;
        values.gather_one(self.achieved, slots, column.bytes_mut())?;
        Ok(column)
    }

    /// The goals of every relabelled step among `slots` or, in n-step returns, of all that it sums.
    fn pairs(&self, values: &Values, plan: &Plan, slots: SlotChoice) -> Result<GoalPairs> {
        check_memory(plan.steps(), 80)?;
        let mut rest = &plan.summed[..];
        let summed = plan.reach.iter().map(|&steps| rest.split_off(..steps as usize));
        let summed: Vec<_> = summed.map(Option::unwrap_or_default).collect();
        let (mut positions, mut steps, mut goals) = (Vec::new(), Vec::new(), Vec::new());
        for (at, slot, goal) in self.relabelled(plan, slots) {
            if values.lanes.flags_at(slot).intersects(Flags::STEP) {
                let own = summed.get(at).copied().unwrap_or(std::slice::from_ref(&slot));
                positions.push((at, own.len() as u32));
                steps.extend_from_slice(own);
                goals.resize(steps.len(), goal);
            }
        }
        let (achieved, desired) =
            (self.achieved_at(values, &steps)?, self.achieved_at(values, &goals)?);
        Ok(GoalPairs { positions, achieved, desired })
    }

    /// Replaces the rewards of the relabelled positions by what the `reward` function says.
    pub fn put_rewards(&self, pairs: &GoalPairs, to: &OutputColumn, out: &mut [u8]) -> Result<()> {
        let (dtype, given) =
            (to.dtype, pairs.ask(&*self.options.reward, "reward", to.dtype, &to.shape)?);
        let gamma = if let ColumnSource::Return(_, gamma) = to.source { gamma } else { 0.0 };
        let (width, mut rest) = (given.row_bytes(), given.bytes());
        for &(at, steps) in &pairs.positions {
            let own = rest.split_off(..steps as usize * width).unwrap_or_default();
            discount(own, dtype, width, &[steps], gamma, dtype, &mut out[at * width..][..width]);
        }
        Ok(())
    }
}
