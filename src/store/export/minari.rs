//! Minari's dataset: a group for each episode, and a JSON file that describes the spaces.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::{fs, iter};

use serde_json::json;

use super::sink::Sink;
use super::steps::{Run, Steps};
use super::{info_key, refuse_nested};
use crate::error::{bail, ensure};
use crate::schema::{Leaf, Role, is_under};
use crate::store::atomic::{self, cannot_write};
use crate::store::hdf5::Output;
use crate::{DType, Field, Result, Schema};

const FILES: [&str; 2] = ["main_data.hdf5", "metadata.json"];
/// The oldest version that reads what is written here.
const VERSION: &str = "0.5.0";

/// Writes the dataset folder `path`. Of one that exists, only Minari's own `data` is replaced.
pub(super) fn export(steps: &mut Steps<'_>, path: &Path) -> Result<()> {
    refuse_nested(steps.schema(), "minari", &["reward"])?;
    let text = |leaf: &&Leaf| leaf.role < Role::Reward && !leaf.field.dtype.is_number();
    if let Some(Leaf { key, .. }) = steps.schema().leaves().iter().find(text) {
        bail!(Schema, "no Minari space holds the bytes of {key:?}; export to d4rl");
    }
    let data = path.join("data");
    if !path.exists() {
        return atomic::replace_folder(path, |folder| {
            let folder = folder.join("data");
            fs::create_dir(&folder).map_err(|error| cannot_write(path, error))?;
            write(steps, &folder, path)
        });
    }
    let is_minaris = |entries: fs::ReadDir| {
        entries.flatten().all(|entry| FILES.iter().any(|name| entry.file_name() == *name))
    };
    ensure!(
        path.is_dir() && (!data.exists() || fs::read_dir(&data).is_ok_and(is_minaris)),
        AlreadyExists,
        "{path:?} exists and is not a Minari dataset's folder; choose another path"
    );
    atomic::replace_folder(&data, |folder| write(steps, folder, path))
}

fn write(steps: &mut Steps<'_>, folder: &Path, path: &Path) -> Result<()> {
    let output = Output::create(&folder.join(FILES[0]), path)?;
    let schema = steps.schema().clone();
    let mut dataset = Dataset::new(&output, &schema);
    for lane in steps.lanes_in_use() {
        steps.each(lane, |mut run| {
            run.truncate_cuts(true)?;
            dataset.append(&run)
        })?;
    }
    let mut metadata = json!({
        "total_episodes": dataset.episodes,
        "total_steps": dataset.steps,
        "data_format": "hdf5",
        "jpeg_encoding": false,
        "dataset_id": dataset_id(path),
        "minari_version": VERSION,
        "observation_space": dataset.space("obs"),
        "action_space": dataset.space("action"),
    });
    output.close()?;
    // In MB. Minari's command line fails without it.
    let bytes = fs::metadata(folder.join(FILES[0])).map_or(0, |metadata| metadata.len());
    metadata["dataset_size"] = json!((bytes as f64 / 1e5).round() / 10.0);
    fs::write(folder.join(FILES[1]), metadata.to_string()).map_err(|it| cannot_write(path, it))
}

/// The folder's name in the form `name-v0`, the only one that Minari parses.
fn dataset_id(path: &Path) -> String {
    let name = path.file_name().map_or("dataset".into(), |name| name.to_string_lossy());
    let name = name.replace(|it: char| !it.is_alphanumeric() && it != '-', "_");
    let version = name.rsplit_once("-v").filter(|(stem, _)| !stem.is_empty());
    if version.is_some_and(|(_, number)| number.parse::<u32>().is_ok()) {
        name
    } else {
        name + "-v0"
    }
}

/// A column of ours, and where it goes in each episode's group.
struct Member {
    key: String,
    place: String,
    field: Field,
    role: Role,
    /// The least and the greatest value so far, of what becomes a Discrete space.
    bounds: Option<(i64, i64)>,
}

struct Dataset<'o> {
    output: &'o Output,
    schema: &'o Schema,
    members: Vec<Member>,
    /// The datasets of the episode that is being written, one for each member, and its steps.
    open: Option<(Vec<Sink<'o>>, usize)>,
    episodes: usize,
    steps: usize,
}

impl<'o> Dataset<'o> {
    fn new(output: &'o Output, schema: &'o Schema) -> Self {
        let fields = schema.leaves().iter().map(|Leaf { key, role, field, .. }| {
            let place = match role {
                Role::Obs => place_in_space(schema, key, "observations"),
                Role::Action => place_in_space(schema, key, "actions"),
                Role::Reward => "rewards".into(),
                Role::Extra => format!("infos/{}", info_key(schema, key)),
            };
            let is_scalar = field.stacked_shape().is_empty();
            let is_discrete = *role < Role::Reward && field.dtype == DType::I64 && is_scalar;
            let bounds = is_discrete.then_some((0, 0));
            Member { key: key.to_string(), place, field: field.clone(), role: *role, bounds }
        });
        let flags = [("terminated", "terminations"), ("truncated", "truncations")];
        let flags = flags.map(|(key, place)| {
            let field = Field::scalar(DType::Bool);
            Member { key: key.into(), place: place.into(), field, role: Role::Reward, bounds: None }
        });
        let members = fields.chain(flags).collect();
        Self { output, schema, members, open: None, episodes: 0, steps: 0 }
    }

    fn append(&mut self, run: &Run) -> Result<()> {
        let mut start = 0;
        for ends in run.ends.split_inclusive(|&is_end| is_end) {
            self.append_part(run, start..start + ends.len())?;
            start += ends.len();
        }
        Ok(())
    }

    /// Appends steps of one episode.
    fn append_part(&mut self, run: &Run, rows: Range<usize>) -> Result<()> {
        let group = format!("episode_{}", self.episodes);
        let (mut sinks, before) = self.open.take().unwrap_or_else(|| {
            let sink =
                |it: &Member| Sink::new(self.output, format!("{group}/{}", it.place), &it.field);
            (self.members.iter().map(sink).collect(), 0)
        });
        let is_end = run.ends[rows.end - 1];
        for (member, sink) in iter::zip(&mut self.members, &mut sinks) {
            // Infos begin with the reset's, which a buffer does not keep.
            if member.role == Role::Extra && before == 0 {
                sink.append_zeros(1)?;
            }
            member.copy(run, &member.key.clone(), rows.clone(), sink)?;
            if member.role == Role::Obs && is_end {
                member.copy(run, &format!("next_{}", member.key), rows.end - 1..rows.end, sink)?;
            }
        }
        let steps = before + rows.len();
        if !is_end {
            self.open = Some((sinks, steps));
            return Ok(());
        }
        sinks.into_iter().try_for_each(Sink::finish)?;
        self.output.set(&group, "id", self.episodes)?;
        self.output.set(&group, "total_steps", steps)?;
        (self.episodes, self.steps) = (self.episodes + 1, self.steps + steps);
        crate::host::check()
    }

    /// The space of `key` as Minari's JSON, in which infinities are bare words.
    fn space(&self, key: &str) -> String {
        if let Some(member) = self.members.iter().find(|member| member.key == key) {
            return member.space();
        }
        let (names, is_tuple) = children(self.schema, key);
        let spaces = names.iter().map(|name| {
            let space = self.space(&format!("{key}/{name}"));
            if is_tuple { space } else { format!("{}:{space}", json!(name)) }
        });
        let spaces = spaces.collect::<Vec<_>>().join(",");
        match is_tuple {
            true => format!(r#"{{"type":"Tuple","subspaces":[{spaces}]}}"#),
            false => format!(r#"{{"type":"Dict","subspaces":{{{spaces}}}}}"#),
        }
    }
}

impl Member {
    fn copy(
        &mut self,
        run: &Run,
        key: &str,
        rows: Range<usize>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let column = run.steps.column(key)?;
        if let Some((least, greatest)) = &mut self.bounds {
            for &value in &column.as_slice::<i64>()?[rows.clone()] {
                (*least, *greatest) = (value.min(*least), value.max(*greatest));
            }
        }
        let width = column.row_bytes();
        sink.append_bytes(&column.bytes()[rows.start * width..rows.end * width])
    }

    /// A schema has no bounds, so a Box spans its type.
    fn space(&self) -> String {
        let count = |(least, greatest): (i64, i64)| {
            Some((least, greatest.checked_sub(least)?.checked_add(1)?))
        };
        if let Some((start, n)) = self.bounds.and_then(count) {
            return json!({"type": "Discrete", "dtype": "int64", "start": start, "n": n})
                .to_string();
        }
        let (dtype, shape) = (self.field.dtype, self.field.stacked_shape());
        let values = 1_i128 << (8 * dtype.size());
        let (low, high) = match dtype {
            _ if dtype.is_float() => ("-Infinity".into(), "Infinity".into()),
            DType::Bool => ("0".into(), "1".into()),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => {
                ("0".into(), (values - 1).to_string())
            }
            _ => ((-values / 2).to_string(), (values / 2 - 1).to_string()),
        };
        let filled = |value: String| {
            let list = |inner: String, &axis: &usize| format!("[{}]", vec![inner; axis].join(","));
            shape.iter().rev().fold(value, list)
        };
        let (low, high) = (filled(low), filled(high));
        format!(r#"{{"type":"Box","dtype":"{dtype}","shape":{shape:?},"low":{low},"high":{high}}}"#)
    }
}

/// The names directly under `group`, and whether they are a tuple's: "0", "1", and so on.
fn children(schema: &Schema, group: &str) -> (Vec<String>, bool) {
    let inner = schema.fields().filter(|(key, _)| is_under(key, group));
    let names: BTreeSet<_> =
        inner.filter_map(|(key, _)| key[group.len()..].split('/').nth(1)).collect();
    let numbers: Vec<_> = (0..names.len()).map(|number| number.to_string()).collect();
    match numbers.iter().all(|number| names.contains(number.as_str())) {
        true => (numbers, true),
        false => (names.into_iter().map(Into::into).collect(), false),
    }
}

fn place_in_space(schema: &Schema, key: &str, top: &str) -> String {
    match key.rsplit_once('/') {
        None => top.into(),
        Some((group, name)) => {
            let prefix = if children(schema, group).1 { "_index_" } else { "" };
            format!("{}/{prefix}{name}", place_in_space(schema, group, top))
        }
    }
}
