//! Other libraries' files as sources of steps, recognised by their contents.

mod deque;
mod episodes;
mod input;
mod jpeg;
mod rings;
mod spelling;
mod table;
mod tianshou;

use std::ops::Range;

pub(crate) use spelling::is_plain_extra;
pub(crate) use tianshou::EXPORTED_SIZE;

use self::input::Values;
use self::rings::{Ring, Rings};
use self::spelling::Keys;
use self::table::{Part, Table};
use super::hdf5::{Dataset, Group, Member};
use super::pickle::{Item, Pickle};
use super::source::{Chunk, Source, Summary};
use crate::error::ensure;
use crate::schema::is_under;
use crate::{Batch, DType, Error, Field, Result, Schema};

/// What the user says about a file that does not say it itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reading {
    /// Our keys, each with the name of an array or group in the file.
    pub keys: Vec<(String, String)>,
    /// An episode is truncated after so many steps.
    pub episode_length: Option<usize>,
}

/// Opens the file whose root group is `root`.
pub(crate) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn Source>> {
    let keys = &reading.keys[..];
    let source = if tianshou::is_its(root)? {
        tianshou::open(root)?
    } else if deque::is_its(root)? {
        return deque::open(root, keys);
    } else {
        return open_columns(root, keys);
    };
    refuse_options(reading, source.summary().format)?;
    Ok(source)
}

/// Opens the file of a Minari dataset, which has nothing in it before the first episode.
pub(crate) fn open_minari(root: &Group, reading: &Reading) -> Result<Box<dyn Source>> {
    if root.names()?.is_empty() { Ok(empty("minari", 1)) } else { open(root, reading) }
}

/// Fails if there are `keys` for a file of a format that names its columns itself.
pub(crate) fn refuse_options(reading: &Reading, format: &str) -> Result<()> {
    let is_plain = reading.keys.is_empty() && reading.episode_length.is_none();
    ensure!(is_plain, Schema, "keys= is for flat files, not {format} ones; leave it out");
    Ok(())
}

/// Opens a file that has its columns at the root, in one group, or in a group for each episode.
fn open_columns(root: &Group, keys: &Keys) -> Result<Box<dyn Source>> {
    let has_steps = |group: &Group| -> Result<bool> {
        Ok(match keys.first() {
            Some((_, theirs)) => group.has(theirs.trim_start_matches('/'))?,
            None => group.names()?.iter().any(|name| spelling::part_of(name) == Part::Action),
        })
    };
    if has_steps(root)? {
        return flat(root, keys, Vec::new());
    }
    let mut parents = vec![root.clone()];
    let members = root.names()?;
    // Besides its steps, a file may have a few groups that describe them.
    for name in members.iter().take(16) {
        if let Some(Member::Group(group)) = root.get(name)? {
            parents.push(group);
        }
    }
    for parent in &parents {
        let names = episodes::numbered(parent)?;
        let first = names.first().map(|name| parent.get(name)).transpose()?.flatten();
        let Some(Member::Group(first)) = first else { continue };
        if !has_steps(&first)? {
            continue;
        } else if keys.is_empty()
            && names[0].starts_with("episode_")
            && first.has("terminations")?
        {
            return episodes::minari(parent, names);
        } else if keys.is_empty() && names[0].starts_with("demo_") && first.has("actions")? {
            return episodes::robomimic(root, parent, names);
        }
        return episodes::hand_made(parent, names, keys);
    }
    let mut holders = Vec::new();
    let mut left_out = Vec::new();
    for name in members {
        match root.get(&name)? {
            Some(Member::Group(group)) if has_steps(&group)? => holders.push(group),
            _ => left_out.push(format!("{name:?} (not one value for each step)")),
        }
    }
    match &holders[..] {
        [only] => flat(only, keys, left_out),
        // This fails, and lists what there is to choose from.
        _ => flat(root, keys, Vec::new()),
    }
}

/// D4RL, d3rlpy, DI-engine's demonstrations and hand-made files: one column for each key.
fn flat(group: &Group, keys: &Keys, mut left_out: Vec<String>) -> Result<Box<dyn Source>> {
    let mut columns = stored(group)?;
    let has = |names: &[&str]| {
        names.iter().all(|name| columns.iter().any(|(own, _)| is_under(own, name)))
    };
    let format = if has(&["observations", "actions", "episode_terminals"]) {
        "d3rlpy"
    } else if has(&["observations", "actions", "rewards", "terminals"]) {
        "d4rl"
    } else if has(&["obs", "action", "reward", "done", "next_obs"]) {
        "ding"
    } else {
        "flat"
    };
    // D4RL keeps network weights there, of which some may happen to have a row for each step.
    if has(&["metadata"]) && !keys.iter().any(|(_, theirs)| is_under(theirs, "metadata")) {
        columns.retain(|(name, _)| !is_under(name, "metadata"));
        left_out.push("\"metadata\" (not one value for each step)".into());
    }
    if format == "d3rlpy" {
        columns.retain(|(name, _)| name != "discrete_action" && name != "version");
    }
    let mut table = Table::new(group, spelling::assign(group, columns, keys)?, false)?;
    table.left_out.append(&mut left_out);
    let lanes = vec![Ring::straight(0..table.rows())];
    Rings::open(format, group, table, lanes, 1)
}

/// Every dataset below `group`, by name.
fn stored(group: &Group) -> Result<Vec<(String, Values)>> {
    let datasets = group.datasets()?.into_iter();
    Ok(datasets.map(|(name, dataset)| (name, Values::Stored(dataset))).collect())
}

/// The schema for the fields of `origin`. That it cannot be made is the file's fault.
fn schema<K: AsRef<str>>(
    origin: &Group,
    fields: impl IntoIterator<Item = (K, Field)>,
) -> Result<Schema> {
    Schema::new(fields).map_err(|error| origin.error(format_args!("cannot be loaded: {error}")))
}

/// Parses the pickle in `dataset`. `read` is also told how many bytes of arrays it may make of it.
fn with_pickle<T>(
    root: &Group,
    dataset: &Dataset,
    read: impl FnOnce(Item<'_, '_>, usize) -> Result<T>,
) -> Result<T> {
    let bytes = dataset.read_all()?;
    // Real pickles have several bytes for each opcode, which leaves room for compression.
    let most_opcodes = (root.file_bytes() as usize).saturating_mul(8).saturating_add(1 << 20);
    let pickle = Pickle::parse(&mut bytes.bytes(), most_opcodes).map_err(|error| match error {
        Error::Format(reason) => dataset.error(format_args!("is not a readable pickle: {reason}")),
        other => other,
    })?;
    read(pickle.root(), bytes.bytes().len().saturating_mul(16).max(64 << 20))
}

/// A file that was never written to, and so does not say what its fields are.
fn empty(format: &'static str, lanes: usize) -> Box<dyn Source> {
    struct Empty(Summary);

    impl Source for Empty {
        fn summary(&self) -> &Summary {
            &self.0
        }

        fn read(&self, _lane: usize, _steps: Range<usize>) -> Result<Chunk> {
            Ok(Chunk { steps: Batch::new(), cut: true })
        }

        fn marked_episodes(&self, _lane: usize) -> Result<usize> {
            Ok(0)
        }
    }

    let fields = ["obs", "action"].map(|key| (key, Field::scalar(DType::F32)));
    let schema = Schema::new(fields).expect("two scalars make a schema");
    let left_out = vec!["the shapes and types of its fields (it has no steps to tell them)".into()];
    Box::new(Empty(Summary { format, schema, steps: vec![0; lanes], left_out }))
}
