//! Discounted returns and generalised advantage estimates, over steps in time order.

use super::{Column, Record, Shape, Value, memory};
use crate::error::{bail, ensure};
use crate::host::Checkpoints;
use crate::schema::is_under;
use crate::{DType, Result};

/// The keys of a batch that returns depend on.
#[cfg(feature = "python")]
pub(crate) const STEP_KEYS: [&str; 12] = [
    "reward",
    "terminated",
    "truncated",
    "mask",
    "is_first",
    "is_last",
    "has_next",
    "id",
    "lane",
    "episode",
    "step",
    "discount",
];

/// Each step's discounted sum of rewards, up to the last step of its episode that `steps` has.
///
/// Where that step is not terminated, its entry in `next_values`, the value of its `next_obs`, is
/// added; without them, nothing is. See [`gae`] for what `steps` may be, and for the result.
pub fn discounted_returns<'a>(
    steps: impl Into<Record<'a>>,
    gamma: f64,
    next_values: Option<Value<'_>>,
) -> Result<Column> {
    check_factor("gamma", gamma)?;
    let mut steps = Steps::new(&steps.into())?;
    next_values.iter().try_for_each(|values| steps.share_rewards(values))?;
    let next_values = next_values.map(|it| steps.estimates("next_values", &it)).transpose()?;
    let returns = steps.accumulate(gamma, |at, link| match (link, &next_values) {
        (Link::Stops, Some(next_values)) => steps.rewards[at] + gamma * next_values[at],
        _ => steps.rewards[at],
    })?;
    steps.column(&returns)
}

/// Generalised advantage estimates, and the returns that go with them: advantage plus value.
///
/// `steps` is a batch of sequences or episodes, a whole [`read`](crate::Buffer::read), or any
/// `reward`, `terminated` and `truncated` with time along the flags' last axis. `values` and
/// `next_values` are those of `obs` and `next_obs`. They and the results have the shape of
/// `reward`; results are `f32` unless an input is `f64`. With one reward for each step, the values
/// may have further axes, as of the agents in a team, and each of them gets that reward.
///
/// Nothing flows back over an episode's end, a cut or the seam between two lanes, and only a
/// terminated step does not bootstrap. Padding gets zeros. A step without a successor
/// (`has_next`) has no advantage unless it is terminated.
///
/// ```
/// use stepring::{Record, gae};
///
/// let steps = Record::new()
///     .with("reward", &[1.0_f32, 1.0])
///     .with("terminated", &[false, true])
///     .with("truncated", &[false, false]);
/// let (advantages, _) = gae(steps, &[0.0_f32, 4.0], &[4.0_f32, 9.0], 0.5, 1.0)?;
/// assert_eq!(advantages.as_slice::<f32>()?, [1.5, -3.0]);
/// # Ok::<(), stepring::Error>(())
/// ```
pub fn gae<'a>(
    steps: impl Into<Record<'a>>,
    values: impl Into<Value<'a>>,
    next_values: impl Into<Value<'a>>,
    gamma: f64,
    lambda: f64,
) -> Result<(Column, Column)> {
    check_factor("gamma", gamma)?;
    check_factor("lambda", lambda)?;
    let mut steps = Steps::new(&steps.into())?;
    let values = values.into();
    steps.share_rewards(&values)?;
    let values = steps.estimates("values", &values)?;
    let next_values = steps.estimates("next_values", &next_values.into())?;
    let advantages = steps.accumulate(gamma * lambda, |at, link| match link {
        Link::Terminates => steps.rewards[at] - values[at],
        Link::Unknown => 0.0,
        _ => steps.rewards[at] + gamma * next_values[at] - values[at],
    })?;
    let returns = steps.accumulate(0.0, |at, _| advantages[at] + values[at])?;
    Ok((steps.column(&advantages)?, steps.column(&returns)?))
}

fn check_factor(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&value), Schema, "{name} is {value}; it must lie between 0 and 1");
    Ok(())
}

/// What comes after a position.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    Padding,
    /// The next position is the next step of the episode.
    Continues,
    /// The episode could go on from `next_obs`, but not in this batch.
    Stops,
    Terminates,
    /// The step has no successor.
    Unknown,
}

struct Steps {
    links: Vec<Link>,
    /// The same number for each position.
    rewards: Vec<f64>,
    shape: Shape,
    /// How many axes of `shape` the flags have.
    step_axes: usize,
    dtype: DType,
}

impl Steps {
    fn new(steps: &Record<'_>) -> Result<Self> {
        let find = |key: &str| steps.0.iter().find(|(own, _)| *own == key).map(|(_, value)| value);
        let needed = |key: &str| match (find(key), steps.0.iter().find(|it| is_under(it.0, key))) {
            (Some(value), _) if value.dtype.is_number() => {
                value.ensure_regular(key).map(|()| value)
            }
            (_, Some((part, value))) if *part != key => bail!(
                Schema,
                "{key:?} has parts; put one of them, such as {part:?} ({}), in its place",
                value.dtype
            ),
            _ => bail!(Schema, "returns need numbers under {key:?}; add that key to the steps"),
        };
        let (reward, shape) = (needed("reward")?, &needed("terminated")?.shape);
        needed("truncated")?;
        ensure!(
            find("discount").is_none() && find("is_last").is_none(),
            Schema,
            "returns need each step as it was written; sample without gamma and closing_rows"
        );
        ensure!(
            !shape.is_empty() && reward.shape.starts_with(shape),
            Schema,
            "\"reward\" has shape {:?} and \"terminated\" {shape:?}; both need an axis of time",
            reward.shape
        );
        ensure!(
            find("id").is_none() || find("mask").is_some() || find("step").is_some(),
            Schema,
            "nothing says which of these transitions follow each other; use read, sequences or \
             episodes, or add \"lane\", \"episode\" and \"step\" to the sampler's fields"
        );
        let column = |key: &str| {
            let Some(value) = find(key) else { return Ok(None) };
            value.ensure_regular(key)?;
            ensure!(
                value.shape == *shape,
                Schema,
                "{key:?} has shape {:?}, and \"terminated\" has {shape:?}; they must agree",
                value.shape
            );
            memory::collect(value.floats()).map(Some)
        };
        let [terminated, truncated, mask] = ["terminated", "truncated", "mask"].map(column);
        let [is_first, has_next, step] = ["is_first", "has_next", "step"].map(column);
        let (terminated, truncated, mask) = (terminated?, truncated?, mask?);
        let (is_first, has_next, step) = (is_first?, has_next?, step?);
        let constants = [column("lane")?, column("episode")?];
        let flag = |flags: &Option<Vec<f64>>, at: usize| flags.as_ref().map(|it| it[at] != 0.0);
        let goes_on = |at: usize| {
            !(at + 1).is_multiple_of(shape[shape.len() - 1])
                && flag(&truncated, at) != Some(true)
                && flag(&mask, at + 1) != Some(false)
                && flag(&is_first, at + 1) != Some(true)
                && step.as_ref().is_none_or(|step| step[at + 1] == step[at] + 1.0)
                && constants.iter().flatten().all(|same| same[at + 1] == same[at])
        };
        let link = |at| match (flag(&mask, at), flag(&terminated, at), flag(&has_next, at)) {
            (Some(false), ..) => Link::Padding,
            (_, Some(true), _) => Link::Terminates,
            (.., Some(false)) => Link::Unknown,
            _ if goes_on(at) => Link::Continues,
            _ => Link::Stops,
        };
        Ok(Self {
            links: memory::collect((0..shape.iter().product()).map(link))?,
            rewards: memory::collect(reward.floats())?,
            shape: reward.shape.clone(),
            step_axes: shape.len(),
            dtype: if reward.dtype == DType::F64 { DType::F64 } else { DType::F32 },
        })
    }

    /// Repeats each step's one reward for all of its `values`, if it has several.
    fn share_rewards(&mut self, values: &Value<'_>) -> Result<()> {
        let agents = values.shape.strip_prefix(&self.shape[..self.step_axes]).unwrap_or_default();
        let agents: usize = agents.iter().product();
        if agents > 1 && self.shape[self.step_axes..].iter().all(|&axis| axis == 1) {
            let mut shared = memory::with_capacity(self.rewards.len() * agents)?;
            shared.extend(self.rewards.iter().flat_map(|&it| std::iter::repeat_n(it, agents)));
            (self.rewards, self.shape) = (shared, values.shape.clone());
        }
        Ok(())
    }

    /// One number for each reward. A network's trailing axis of 1 does no harm.
    fn estimates(&mut self, name: &str, values: &Value<'_>) -> Result<Vec<f64>> {
        values.ensure_regular(name)?;
        ensure!(
            values.dtype.is_number() && super::same_when_squeezed(&values.shape, &self.shape),
            Schema,
            "{name} is {}{:?}; give a number for each reward, in shape {:?}",
            values.dtype,
            values.shape,
            self.shape
        );
        if values.dtype == DType::F64 {
            self.dtype = DType::F64;
        }
        memory::collect(values.floats())
    }

    /// Adds to each step's `term` the sum of the step after it, times `decay`.
    fn accumulate(&self, decay: f64, term: impl Fn(usize, Link) -> f64) -> Result<Vec<f64>> {
        let mut sums = memory::zeros::<f64>(self.rewards.len())?;
        let width = sums.len() / self.links.len().max(1);
        let mut checkpoints = Checkpoints::new();
        for at in (0..sums.len()).rev() {
            checkpoints.after(size_of::<f64>())?;
            sums[at] = match self.links[at / width] {
                Link::Padding => 0.0,
                link @ Link::Continues if decay > 0.0 => term(at, link) + decay * sums[at + width],
                link => term(at, link),
            };
        }
        Ok(sums)
    }

    fn column(&self, numbers: &[f64]) -> Result<Column> {
        Column::new(numbers)?.reshaped(&self.shape)?.cast(self.dtype, "the result")
    }
}
