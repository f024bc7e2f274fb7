//! Writing a whole episode, which is checked here and then written as the transitions that it is.

use super::check::{CallValues, GivenValue, RowCount};
use super::fields::Argument;
use super::single::Writer;
use crate::batch::{Bytes, memory};
use crate::error::{bail, ensure};
use crate::lane::Flags;
use crate::schema::top_key;
use crate::{DType, Record, Result, Value};

const FLAG_KEYS: [&str; 2] = ["terminated", "truncated"];

/// The values of an episode, whose observations may have one row more than the rest.
pub(crate) struct EpisodeValues<'p, 'a> {
    /// Owned, because Rust 1.90 cannot check a closure that borrows them through two references.
    steps: CallValues<'p, 'a>,
    observations: CallValues<'p, 'a>,
    /// What was given under each of [`FLAG_KEYS`].
    flags: [Option<Value<'a>>; 2],
}

impl<'p, 'a> EpisodeValues<'p, 'a> {
    /// Where the value of a key goes. None for a flag, which [`Self::set_flag`] takes.
    pub fn call_for(&mut self, key: &str) -> Option<&mut CallValues<'p, 'a>> {
        match top_key(key) {
            "obs" => Some(&mut self.observations),
            _ => (!FLAG_KEYS.contains(&key)).then_some(&mut self.steps),
        }
    }

    pub fn set_flag(&mut self, key: &str, value: Value<'a>) {
        self.flags[usize::from(key == FLAG_KEYS[1])] = Some(value);
    }

    /// Puts the steps in `call`, complete with `obs`, `next_obs` and the flags of every row.
    fn finish(self, call: &mut CallValues<'p, 'a>) -> Result<()> {
        let Self { steps, mut observations, flags } = self;
        *call = steps;
        observations.require_obs()?;
        let (fields, steps, rows) = (call.fields, call.rows(), observations.rows());
        ensure!(!call.is_empty(), Schema, "\"action\" is missing; give every field");
        ensure!(
            rows == steps || rows == steps + 1,
            Schema,
            "\"obs\" has {rows} rows for {steps} steps; give {}, or {steps} if the last step's \
             successor is unknown",
            steps + 1
        );
        call.rows = RowCount::Many(steps);
        if steps == 0 {
            return Ok(());
        }
        call.set_end(flags)?;
        let leaves = 0..fields.schema.observations().len();
        let gives_next_obs = leaves.clone().any(|leaf| call.given[leaf].is_some());
        for leaf in leaves {
            let obs = observations.given[fields.obs + leaf].take().expect("it was required");
            if !gives_next_obs {
                call.keep(leaf, obs.successors(steps)?)?;
                let files = observations.jpegs.iter().find(|it| it.0 == fields.obs + leaf);
                call.jpegs.extend(files.map(|(_, files)| (leaf, files.without_first_row())));
            }
            call.keep(fields.obs + leaf, obs)?;
        }
        call.jpegs.append(&mut observations.jpegs);
        if gives_next_obs {
            call.require_step(|| true)?;
            call.check_successors(rows)?;
        } else if rows == steps {
            let given = call.given[fields.terminated + 2].take();
            let known = |row| given.as_ref().is_none_or(|given| given.row(row)[0] != 0);
            call.set_bools(2, (0..steps).map(|row| row + 1 < steps && known(row)))?;
        }
        let ends = |&row: &usize| call.flags(row).intersects(Flags::ENDED | Flags::NO_NEXT);
        if let Some(row) = (0..steps - 1).find(ends) {
            bail!(
                Schema,
                "a flag ends the episode at step {row}, and it has {steps} steps; set flags only \
                 on the last step, or write several episodes with extend"
            );
        }
        // A step 0 starts a new episode, even where the open one stands at the same observation.
        let numbers = memory::collect((0..steps as i64).flat_map(i64::to_ne_bytes))?;
        let numbers = Value::array(DType::I64, [steps][..].into(), Bytes::Owned(numbers.into()));
        call.label_columns = None;
        call.set_labels("step", numbers);
        Ok(())
    }
}

impl GivenValue<'_> {
    /// The rows from the second on, for `steps` steps. One that is lacking is zero.
    fn successors(&self, steps: usize) -> Result<Self> {
        Ok(match self {
            &Self::Rows { ref bytes, stride } if bytes.len() == (steps + 1) * stride => {
                Self::Rows { bytes: bytes.part(stride..bytes.len()), stride }
            }
            &Self::Rows { ref bytes, stride } => {
                let mut later = memory::zeros(bytes.len())?;
                later[..bytes.len() - stride].copy_from_slice(&bytes[stride..]);
                Self::Rows { bytes: Bytes::Owned(later.into()), stride }
            }
            Self::Items(items) => {
                let later = items[1..].iter().cloned().chain([Bytes::Borrowed(&[])]);
                Self::Items(memory::collect(later.take(steps))?)
            }
        })
    }
}

impl<'a> CallValues<'_, 'a> {
    /// Sets both flags, from an array or the last step's bool. The last step gets one of them.
    fn set_end(&mut self, flags: [Option<Value<'a>>; 2]) -> Result<()> {
        let last = self.rows() - 1;
        for (at, flag) in flags.into_iter().enumerate() {
            match flag.unwrap_or(false.into()) {
                flag if flag.shape.is_empty() => {
                    let is_set = flag.into_dtype(DType::Bool, FLAG_KEYS[at])?.first() > Some(&0);
                    self.set_bools(at, (0..=last).map(|row| is_set && row == last))?;
                }
                flags => self.set(self.fields.terminated + at, flags)?,
            }
        }
        if self.flags(last).intersects(Flags::ENDED) {
            return Ok(());
        }
        let given = self.given[self.fields.terminated + 1].take().expect("it has just been set");
        self.set_bools(1, (0..=last).map(|row| row == last || given.row(row)[0] != 0))
    }

    /// Sets `terminated`, `truncated` or `has_next`, which `flag` counts from 0.
    fn set_bools(&mut self, flag: usize, values: impl Iterator<Item = bool>) -> Result<()> {
        let bytes = Bytes::Owned(memory::collect(values.map(u8::from))?.into());
        self.keep(self.fields.terminated + flag, GivenValue::Rows { bytes, stride: 1 })
    }

    /// Checks a `next_obs` that was given against the `rows` of `obs`.
    fn check_successors(&self, rows: usize) -> Result<()> {
        for (at, leaf) in self.fields.schema.observations().iter().enumerate() {
            let differs = |&row: &usize| {
                let (obs, next_obs) = (self.obs(at, row), self.stored(at, row - 1));
                match obs.split_at_checked(obs.len().wrapping_sub(next_obs.len())) {
                    // Whole stacks may come with only the newest frame of their successors.
                    Some((older, newest)) if leaf.field.stack > 1 => {
                        newest != next_obs || !self.obs(at, row - 1).ends_with(older)
                    }
                    _ => obs != leaf.newest_frame(next_obs),
                }
            };
            if let Some(row) = (1..rows).find(differs) {
                bail!(
                    Schema,
                    "{:?} of step {row} is not {:?} of the step before, so these steps are no one \
                     episode; leave next_obs out, or write them with extend",
                    leaf.key,
                    leaf.next_key()
                );
            }
        }
        Ok(())
    }
}

impl Writer {
    /// Writes one episode from arrays with time first, and returns the ids of its T steps.
    ///
    /// `obs` has T + 1 rows, or T if the last successor is unknown. `terminated` and `truncated` are
    /// arrays, or one bool for the last step; with neither set, it is truncated. What
    /// [`Buffer::episode`](crate::Buffer::episode) gives is taken too. An open episode is cut.
    pub fn add_episode<'a>(&mut self, steps: impl Into<Record<'a>>) -> Result<Vec<i64>> {
        self.add_episode_with(|episode| {
            for (key, value) in steps.into().0 {
                match episode.call_for(key) {
                    Some(call) => call.set_key(Argument::Row, key, value)?,
                    None => episode.set_flag(key, value),
                }
            }
            Ok(())
        })
    }

    pub(crate) fn add_episode_with<'a>(
        &mut self,
        give: impl FnOnce(&mut EpisodeValues<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        self.base.ensure_episodes()?;
        self.base.extend_envs(0..1, |call| {
            let [steps, observations] =
                std::array::from_fn(|_| CallValues::new(call.fields, RowCount::Unknown));
            let mut episode = EpisodeValues { steps, observations, flags: [None, None] };
            give(&mut episode)?;
            episode.finish(call)
        })
    }
}
