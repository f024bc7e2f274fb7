//! Minari's dataset: a group for each episode, and a JSON file that describes the spaces.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::Path;

use serde_json::json;

use super::id;
use crate::dataset::export::{
    LastObservations, ReadSteps, StepReader, info_key, refuse_nested, refuse_varying, texts,
};
use crate::error::{bail, ensure};
use crate::formats::atomic::{self, cannot_write};
use crate::formats::hdf5::{Address, Hdf5Appender};
use crate::schema::{Leaf, Role, is_under};
use crate::{DType, Field, Result, Schema, Value};

const FILES: [&str; 2] = ["main_data.hdf5", "metadata.json"];

/// Writes the dataset folder `path`. Of one that exists, only Minari's own `data` is replaced.
pub(crate) fn write(steps: &mut StepReader<'_>, path: &Path) -> Result<()> {
    refuse_nested(steps.schema(), "minari", &["reward"])?;
    refuse_varying(steps, "minari", true)?;
    ensure!(
        steps.last_observations() == LastObservations::All,
        Schema,
        "Minari needs the last observation of every episode, and some are unknown (`has_next` is \
         false) or were asked to be left out; export to d4rl, which does without them"
    );
    let text =
        |leaf: &&Leaf| leaf.role < Role::Reward && matches!(leaf.field.dtype, DType::Bytes(_));
    if let Some(Leaf { key, .. }) = steps.schema().leaves().iter().find(text) {
        bail!(Schema, "no Minari space holds the bytes of {key:?}; export to d4rl");
    }
    let id = id::of(path)?;
    let data = path.join("data");
    if !path.exists() {
        return atomic::replace_folder(path, |folder| {
            let folder = folder.join("data");
            fs::create_dir(&folder).map_err(|error| cannot_write(path, error))?;
            write_files(steps, &folder, path, &id)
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
    atomic::replace_folder(&data, |folder| write_files(steps, folder, path, &id))
}

fn write_files(steps: &mut StepReader<'_>, folder: &Path, path: &Path, id: &str) -> Result<()> {
    let schema = Schema::new(steps.leaves().map(|leaf| (&leaf.key, leaf.field.clone())))?;
    let file = Hdf5Appender::create(&folder.join(FILES[0]), path)?;
    let mut dataset = MinariWriter::new(file, &schema, steps);
    for lane in steps.lanes_in_use() {
        steps.each(lane, |mut run| {
            run.truncate_cuts(true)?;
            dataset.append(&run)
        })?;
    }
    // The oldest version that reads the dataset. Those before 0.5.4 take every image for a JPEG.
    let version =
        if dataset.members.iter().any(EpisodeArray::is_image) { "0.5.4" } else { "0.5.0" };
    let mut metadata = json!({
        "total_episodes": dataset.episodes.len(),
        "total_steps": dataset.steps,
        "data_format": "hdf5",
        "jpeg_encoding": false,
        "dataset_id": id,
        "minari_version": version,
        "observation_space": dataset.space("obs"),
        "action_space": dataset.space("action"),
    });
    let bytes = dataset.file.close(&dataset.episodes)?;
    // In MB. Minari's command line fails without it.
    metadata["dataset_size"] = json!((bytes as f64 / 1e5).round() / 10.0);
    fs::write(folder.join(FILES[1]), metadata.to_string()).map_err(|it| cannot_write(path, it))
}

/// A column of ours, and where it goes in each episode's group.
struct EpisodeArray {
    key: String,
    place: String,
    field: Field,
    role: Role,
    /// The least and the greatest value so far, of what becomes a Discrete space.
    bounds: Option<(i64, i64)>,
    /// The characters so far, of what becomes a Text space.
    characters: BTreeSet<char>,
    /// Where its next row goes in the file.
    cursor: u64,
}

struct MinariWriter<'s> {
    file: Hdf5Appender,
    schema: &'s Schema,
    members: Vec<EpisodeArray>,
    /// The name and the group of each episode that has begun.
    episodes: Vec<(String, Address)>,
    is_mid_episode: bool,
    steps: usize,
}

impl<'s> MinariWriter<'s> {
    /// `schema` has only the fields that go into the file.
    fn new(file: Hdf5Appender, schema: &'s Schema, steps: &StepReader<'_>) -> Self {
        let fields = steps.leaves().map(|Leaf { key, role, field, .. }| {
            let place = match role {
                Role::Obs => place_in_space(schema, key, "observations"),
                Role::Action => place_in_space(schema, key, "actions"),
                Role::Reward => "rewards".into(),
                Role::Extra => format!("infos/{}", info_key(steps.schema(), key)),
            };
            EpisodeArray::new(key, place, field.clone(), *role)
        });
        let flags =
            [("terminated", "terminations"), ("truncated", "truncations")].map(|(key, place)| {
                EpisodeArray::new(key, place.into(), Field::scalar(DType::Bool), Role::Reward)
            });
        let members = fields.chain(flags).collect();
        Self { file, schema, members, episodes: Vec::new(), is_mid_episode: false, steps: 0 }
    }

    fn append(&mut self, run: &ReadSteps) -> Result<()> {
        let mut start = 0;
        for following in run.following.split_inclusive(|&more| more == 0) {
            if !self.is_mid_episode {
                self.begin_episode(following[0] + 1)?;
            }
            let rows = start..start + following.len();
            (start, self.is_mid_episode) = (rows.end, following.last() != Some(&0));
            for member in &mut self.members {
                member.copy(run, &member.key.clone(), rows.clone(), &mut self.file)?;
                if member.role == Role::Obs && !self.is_mid_episode {
                    let key = format!("next_{}", member.key);
                    member.copy(run, &key, rows.end - 1..rows.end, &mut self.file)?;
                }
            }
            crate::host::check()?;
        }
        Ok(())
    }

    /// Makes an episode's group, with room for its rows.
    fn begin_episode(&mut self, steps: usize) -> Result<()> {
        let mut datasets = Vec::new();
        for EpisodeArray { place, field, role, cursor, .. } in &mut self.members {
            // Observations and infos begin with the reset's.
            let rows = steps + usize::from(matches!(role, Role::Obs | Role::Extra));
            let shape = [&[rows], &field.shape[..]].concat();
            let (dataset, values) = self.file.dataset(field.dtype, &shape)?;
            // A buffer does not keep the reset's info, so that row stays zero.
            let row_bytes = if field.varies() { Hdf5Appender::TEXT_BYTES } else { field.width() };
            *cursor = values + if *role == Role::Extra { row_bytes as u64 } else { 0 };
            datasets.push((place.as_str(), dataset));
        }
        let id = self.episodes.len();
        let group = self.file.group(&datasets, &[("id", id), ("total_steps", steps)])?;
        self.episodes.push((format!("episode_{id}"), group));
        self.steps += steps;
        Ok(())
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

impl EpisodeArray {
    fn new(key: &str, place: String, field: Field, role: Role) -> Self {
        let field = Field::new(field.stacked_shape(), field.dtype.exported());
        let is_scalar = field.shape.is_empty();
        let is_discrete = role < Role::Reward && field.dtype == DType::I64 && is_scalar;
        let bounds = is_discrete.then_some((0, 0));
        Self { key: key.into(), place, field, role, bounds, characters: BTreeSet::new(), cursor: 0 }
    }

    fn is_image(&self) -> bool {
        self.role < Role::Reward
            && self.field.dtype == DType::U8
            && matches!(self.field.shape[..], [h, w] | [h, w, _] if h.min(w) >= 32)
    }

    fn copy(
        &mut self,
        run: &ReadSteps,
        key: &str,
        rows: Range<usize>,
        file: &mut Hdf5Appender,
    ) -> Result<()> {
        let column = run.steps.column(key)?;
        if self.field.dtype == DType::Str {
            let texts = texts(key, column, rows)?;
            if self.role < Role::Reward {
                self.characters.extend(texts.iter().flat_map(|text| text.chars()));
            }
            file.write_texts(self.cursor, &texts)?;
            self.cursor += (texts.len() * Hdf5Appender::TEXT_BYTES) as u64;
            return Ok(());
        }
        if let Some((least, greatest)) = &mut self.bounds {
            for &value in &column.as_slice::<i64>()?[rows.clone()] {
                (*least, *greatest) = (value.min(*least), value.max(*greatest));
            }
        }
        let width = column.row_bytes();
        let bytes = &column.bytes()[rows.start * width..rows.end * width];
        let values =
            Value::from_bytes(column.dtype(), &[bytes.len() / column.dtype().size()], bytes)?;
        let bytes = values.into_dtype(self.field.dtype, key)?;
        file.write(self.cursor, &bytes)?;
        self.cursor += bytes.len() as u64;
        Ok(())
    }

    /// A schema has no bounds, so a Box spans its type.
    fn space(&self) -> String {
        if let Some(most) = self.field.max_length {
            let charset = String::from_iter(&self.characters);
            return json!({"type": "Text", "max_length": most, "min_length": 0, "charset": charset})
                .to_string();
        }
        let count = |(least, greatest): (i64, i64)| {
            Some((least, greatest.checked_sub(least)?.checked_add(1)?))
        };
        if let Some((start, n)) = self.bounds.and_then(count) {
            return json!({"type": "Discrete", "dtype": "int64", "start": start, "n": n})
                .to_string();
        }
        let (dtype, shape) = (self.field.dtype, &self.field.shape);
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
