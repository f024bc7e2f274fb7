//! Reading a sampler's options from Python's dataclasses.

use pyo3::prelude::*;

use super::batch::flatten;
use super::convert::{count, optional_count};
use super::episodes::owned_ids;
use crate::error::{bail, ensure};
use crate::schema::limits;
use crate::{
    ClosingRows, Episodes, Epochs, Error, Fifo, Goals, Hindsight, Normalize, Order, Pad,
    Prioritized, RateLimit, Result, SamplerOptions, Sequences, Transitions, Uniform, Unit, Windows,
};

const CLOSING_ROWS: &[(&str, ClosingRows)] =
    &[("rlds", ClosingRows::Rlds), ("dreamer", ClosingRows::Dreamer)];
const GOALS: &[(&str, Goals)] =
    &[("future", Goals::Future), ("final", Goals::Final), ("episode", Goals::Episode)];
const PADS: &[(&str, Pad)] = &[("repeat", Pad::Repeat), ("zero", Pad::Zero)];
const NORMALIZE: &[(&str, Normalize)] =
    &[("batch", Normalize::Batch), ("buffer", Normalize::Buffer)];

/// An object whose attributes are options. Errors name the option.
struct Options<'a, 'py>(&'a Bound<'py, PyAny>);

impl<'py> Options<'_, 'py> {
    fn kind(&self) -> String {
        self.0.getattr("_kind").and_then(|kind| kind.extract()).unwrap_or_default()
    }

    fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> Result<T> {
        let value = self.0.getattr(name)?;
        match value.extract() {
            Ok(value) => Ok(value),
            Err(_) => bail!(Schema, "{name} cannot be {:.60}", value.repr()?.to_string()),
        }
    }

    /// A bool, or the 0 or 1 of a configuration file.
    fn flag(&self, name: &str) -> Result<bool> {
        self.get(name).or_else(|error| match self.get(name) {
            Ok(number @ 0..=1_u8) => Ok(number == 1),
            _ => Err(error),
        })
    }

    fn count(&self, name: &str) -> Result<usize> {
        count(&self.0.getattr(name)?, name)
    }

    fn optional_count<T: TryFrom<u64>>(&self, name: &str) -> Result<Option<T>> {
        optional_count(&self.0.getattr(name)?, name)
    }

    /// Keys in any collection, or a lone one.
    fn keys(&self, name: &str) -> Result<Vec<String>> {
        if let Ok(key) = self.get(name) {
            return Ok(vec![key]);
        }
        let keys = self.0.getattr(name)?.try_iter();
        let keys = keys.and_then(|keys| keys.map(|key| key?.extract()).collect());
        keys.map_err(|_| Error::Schema(format!("{name} must be a list of keys")))
    }

    fn counts_by_key(&self, name: &str) -> Result<Vec<(String, u64)>> {
        let items = self.0.getattr(name)?.call_method0("items").and_then(|items| items.try_iter());
        let items: PyResult<Vec<(String, Bound<'py, PyAny>)>> =
            items.and_then(|items| items.map(|item| item?.extract()).collect());
        let Ok(items) = items else {
            bail!(
                Schema,
                "{name} must be a dict from a field's key to a count: {{\"tokens\": 4096}}"
            )
        };
        items.into_iter().map(|(key, value)| Ok((key, count(&value, name)?))).collect()
    }

    /// The value that the option's text names among `choices`.
    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given: String = self.get(name)?;
        choices.iter().find(|it| it.0 == given).map(|it| it.1).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|it| format!("{:?}", it.0)).collect();
            let (others, last) = (names[..names.len() - 1].join(", "), &names[names.len() - 1]);
            Error::Schema(format!("{name} is {given:?}; use {others} or {last}"))
        })
    }

    /// What `read` makes of the option, unless that is None.
    fn optional<T>(
        &self,
        name: &str,
        read: impl Fn(&Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        (!self.0.getattr(name)?.is_none()).then(|| read(self, name)).transpose()
    }

    fn unit(&self) -> Result<Unit> {
        let closing_rows =
            || self.optional("closing_rows", |it, name| it.choice(name, CLOSING_ROWS));
        Ok(match &*self.kind() {
            "transitions" => Unit::from(Transitions {
                n_step: self.count("n_step")?,
                gamma: self.get("gamma")?,
                min_step: self.count("min_step")?,
                from_last: self.keys("from_last")?,
            }),
            "sequences" => Unit::from(Sequences {
                length: self.count("length")?,
                burn_in: self.count("burn_in")?,
                stride: self.count("stride")?,
                pad: self.optional("pad", Self::flag)?,
                cross_episodes: self.flag("cross_episodes")?,
                closing_rows: closing_rows()?,
                first_only: self.keys("first_only")?,
                previous: self.keys("previous")?,
                n_step: self.count("n_step")?,
                gamma: self.get("gamma")?,
            }),
            "episodes" => Unit::from(Episodes {
                max_length: self.optional_count("max_length")?,
                closing_rows: closing_rows()?,
            }),
            "windows" => Unit::from(Windows {
                offsets: (flatten(&self.0.getattr("offsets")?, "offsets")?.into_iter())
                    .map(|(key, steps)| offsets(&key, &steps).map(|steps| (key, steps)))
                    .collect::<Result<_>>()?,
                pad: self.optional("pad", |it, name| it.choice(name, PADS))?,
            }),
            _ => {
                bail!(
                    Schema,
                    "the unit must be Transitions(...), Sequences(...), Episodes(...) or Windows(...)"
                )
            }
        })
    }

    fn hindsight(&self) -> Result<Hindsight> {
        let reward = self.0.getattr("reward").ok().filter(|it| it.is_callable());
        let Some(reward) = reward.filter(|_| self.kind() == "hindsight") else {
            bail!(Schema, "hindsight must be a Hindsight(reward), whose reward is a function")
        };
        let terminated: Option<Bound<'_, PyAny>> = self.get("terminated")?;
        if terminated.as_ref().is_some_and(|it| !it.is_callable()) {
            bail!(Schema, "a Hindsight's terminated must be a function of goals, as its reward is")
        }
        let hindsight = super::targets::hindsight(reward.unbind(), terminated.map(Bound::unbind));
        Ok((hindsight.goals(self.choice("goals", GOALS)?).k(self.get("k")?))
            .achieved(self.get::<String>("achieved")?)
            .desired(self.get::<String>("desired")?))
    }

    fn share(&self, name: &str) -> Result<(usize, usize)> {
        let Ok([rank, world]) = self.get::<[Bound<'py, PyAny>; 2]>(name) else {
            bail!(Schema, "share must be a pair of this sampler's rank and the number of ranks")
        };
        Ok((count(&rank, "the rank of share")?, count(&world, "the world of share")?))
    }

    fn order(&self) -> Result<Order> {
        Ok(match &*self.kind() {
            "uniform" => Uniform { replace: self.flag("replace")? }.into(),
            "prioritized" => Order::from(Prioritized {
                alpha: self.get("alpha")?,
                beta: self.get("beta")?,
                replace: self.flag("replace")?,
                normalize: self.choice("normalize", NORMALIZE)?,
            }),
            "fifo" => Fifo { partial: self.flag("partial")? }.into(),
            "epochs" => {
                let (rank, world) = self.optional("share", Self::share)?.unwrap_or((0, 1));
                let (shuffle, drop_last) = (self.flag("shuffle")?, self.flag("drop_last")?);
                Epochs { shuffle, rank, world, drop_last }.into()
            }
            _ => bail!(Schema, "the order must be Uniform(), Prioritized(), Fifo() or Epochs()"),
        })
    }
}

/// The whole numbers that a window has for `key`.
fn offsets(key: &str, given: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    let steps = given.try_iter().ok().and_then(|steps| {
        steps.take(limits::OFFSETS + 1).map(|step| step.ok()?.extract().ok()).collect::<Option<_>>()
    });
    // Floats are refused even if they are whole, since other libraries give these in seconds.
    steps.ok_or_else(|| {
        Error::Schema(format!(
            "the offsets of {key:.300?} must be a list of integers, such as [-1, 0]; they count \
             steps, so multiply seconds by the frame rate and round"
        ))
    })
}

/// The unit that `create` was given as `queue`: None or False for no queue, and True for single steps.
pub(super) fn queue_unit(queue: &Bound<'_, PyAny>) -> Result<Option<Unit>> {
    match queue.extract::<Option<bool>>() {
        Ok(is_queue) => Ok((is_queue == Some(true)).then(|| Transitions::new().into())),
        Err(_)
            if Options(queue).kind().is_empty()
                || queue.is_instance_of::<pyo3::types::PyType>() =>
        {
            bail!(Schema, "queue must be True, Sequences(...) or Episodes(...)")
        }
        Err(_) => Options(queue).unit().map(Some),
    }
}

/// Sets every option of `builder` from the arguments of `Buffer.sampler`.
pub(super) fn configure(builder: &mut SamplerOptions, arguments: &Bound<'_, PyAny>) -> Result<()> {
    super::exit::protect_thread();
    let options = Options(arguments);
    let given = |name| options.get::<Option<Bound<'_, PyAny>>>(name);
    builder.unit = Options(&arguments.getattr("unit")?).unit()?;
    builder.order = Options(&arguments.getattr("order")?).order()?;
    builder.seed = options.optional_count("seed")?;
    builder.fields = options.optional("fields", Options::keys)?;
    if let Some(lanes) = given("lanes")? {
        let Ok(lanes) = lanes.try_iter() else { bail!(Schema, "lanes must be a list of lanes") };
        let lanes = lanes.take(limits::LANES + 1);
        builder.lanes = Some(lanes.map(|lane| count(&lane?, "a lane")).collect::<Result<_>>()?);
    }
    builder.episodes = given("episodes")?.map(|ids| owned_ids(&ids, "episodes")).transpose()?;
    builder.where_key = options.get("where")?;
    builder.newest = options.optional_count("newest")?;
    builder.skip_newest = options.count("skip_newest")?;
    builder.max_uses = options.optional_count("max_uses")?;
    if let Some(lag) = options.optional_count("max_staleness")? {
        builder.max_staleness = Some((options.get("version_key")?, lag));
    }
    builder.max_total = options.optional("max_total", Options::counts_by_key)?.unwrap_or_default();
    builder.hindsight = given("hindsight")?.map(|it| Options(&it).hindsight()).transpose()?;
    if let Some(limit) = given("rate_limit")? {
        let limit = Options(&limit);
        ensure!(limit.kind() == "rate_limit", Schema, "rate_limit must be a RateLimit(...)");
        let rate = RateLimit::new(limit.get("samples_per_insert")?, limit.get("tolerance")?);
        builder.rate_limit = Some(rate.writers_wait(limit.get("writers_wait")?));
    }
    Ok(())
}
