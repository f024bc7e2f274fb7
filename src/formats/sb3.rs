//! What Stable-Baselines3's `save_replay_buffer` pickles: rings of [size, n_envs, ...].

use std::io::Write;
use std::rc::Rc;
use std::slice;

use super::carrier;
use crate::dataset::import::assign::assign;
use crate::dataset::import::lanes::{self, MarkedLane};
use crate::dataset::import::table::{Table, check_step_count};
use crate::dataset::import::values::ColumnData;
use crate::dataset::import::{Reading, marks, spelling};
use crate::dataset::views::{Part, SharedArray, View};
use crate::dataset::{Attr, Group, Member, READ_BYTES, Readable, StepSource, ranges};
use crate::schema::{limits, top_key};
use crate::{Error, Result};

/// Members that have axes or are objects, and hold nothing of a step.
const BOOKKEEPING: &str = "observation_space action_space obs_shape device env ep_start ep_length \
    _current_ep_start goal_selection_strategy";
const STEP_COLUMNS: &str = "observations next_observations actions rewards dones timeouts";

pub(super) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.has("n_envs")? && root.has("pos")? && root.has("full")? && root.has("observations")?)
}

/// The snapshot whose bytes are in the pickle of stepring's own adapter, if `root` is one.
pub(super) fn adapters_snapshot(root: &Group) -> Result<Option<Group>> {
    // Two members that tell the pickle, and the snapshot's. The second set is the first release's.
    for [one, other, name] in
        [["arguments", "uncounted", "snapshot"], ["n_envs", "_lanes", "_buffer"]]
    {
        if !(root.has(one)? && root.has(other)?) {
            continue;
        }
        let bytes = match root.get(name)? {
            Some(Member::Array(bytes)) if bytes.shape().len() == 1 => bytes,
            _ => {
                return Err(root.error(
                    "is from stepring's SB3 adapter, and has no steps or a pickle protocol below 3; \
                     open it with load_replay_buffer",
                ));
            }
        };
        let failed = |error| Error::io("cannot unpack the snapshot in the pickle", error);
        let mut file = tempfile::NamedTempFile::new().map_err(failed)?;
        for piece in ranges(0..bytes.rows(), READ_BYTES) {
            file.write_all(bytes.read(piece)?.bytes()).map_err(failed)?;
        }
        return carrier::open(file.path()).map(Some);
    }
    Ok(None)
}

fn count(root: &Group, name: &str) -> Result<usize> {
    let array = root.array(name)?;
    let value = array.shape().is_empty().then(|| array.read_all()).transpose()?;
    match value.as_ref().and_then(Attr::of_column) {
        Some(Attr::Bool(flag)) => Ok(flag.into()),
        Some(Attr::Int(count @ 0..)) => Ok(count as usize),
        _ => Err(array.error("is not a count")),
    }
}

pub(super) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    if !root.has("dones")? {
        return Err(root.error(
            "is a rollout buffer of Stable-Baselines3, which is not read; save a replay buffer",
        ));
    }
    let (size, envs) = (root.array("dones")?.rows(), count(root, "n_envs")?);
    let (position, is_full) = (count(root, "pos")?, count(root, "full")? != 0);
    if position >= size || !(1..=limits::LANES).contains(&envs) {
        return Err(root.error(format_args!("is at row {position} of {size}, with {envs} envs")));
    }
    // With `optimize_memory_usage`, the newest step's successor lies in the row after it, and has
    // replaced the oldest step's observation.
    let closing = usize::from(!root.has("next_observations")?);
    let (first, steps) = if is_full { (position + closing, size - closing) } else { (0, position) };

    check_step_count(root, steps.saturating_mul(envs))?;

    let mut arrays = Vec::<(String, Readable<SharedArray>)>::new();
    let is_among = |list: &str, name: &str| list.split(' ').any(|it| it == top_key(name));
    for (name, array) in root.arrays()?.into_iter().filter(|it| !is_among(BOOKKEEPING, &it.0)) {
        match array {
            Ok(it) if it.shape().starts_with(&[size, envs]) => arrays.push((name, Ok(it.into()))),
            Ok(it) if is_among(STEP_COLUMNS, &name) => {
                return Err(it.error(format_args!("is not of the shape [{size}, {envs}, ...]")));
            }
            // A setting.
            Ok(it) if it.shape().is_empty() => {}
            Ok(_) => arrays.push((name, Err("not one value for each step".into()))),
            Err(reason) => arrays.push((name, Err(reason))),
        }
    }
    let (origin, own_reading) = (root.clone(), reading.clone());
    let table = move |env: usize| {
        let column = |(name, array): &(String, Readable<SharedArray>)| {
            let rows = steps + if top_key(name) == "observations" { closing } else { 0 };
            let view = |array| Box::new(View::new(array, Part::Ring { env, first }, rows));
            let values = array.clone().map(|array| ColumnData::Stored(view(array)));
            (name.clone(), values.unwrap_or_else(ColumnData::Unusable))
        };
        let columns = arrays.iter().map(column).collect();
        let found = assign(&origin, columns, &own_reading, spelling::part_of)?;
        Table::new(&origin, found, true, &own_reading).map(Rc::new)
    };
    let lane = |env| {
        let (table, rows, mut lane) = (table(env)?, 0..steps, MarkedLane::default());
        let rows = slice::from_ref(&rows);
        lane.push((env, &table), rows, marks::from_flags(&table, rows, false)?, &[], reading)?;
        Ok(lane)
    };
    let (lanes, example) = ((0..envs).map(lane).collect::<Result<_>>()?, table(0)?);
    let schema = lanes::schema(root, example.fields().map(|(key, it)| (key, it.clone())))?;
    Ok(lanes::source("sb3", schema, lanes, Box::new(table), example.left_out().collect()))
}
