//! Files with one group for each episode: Minari, robomimic, and their hand-made kin.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::input::{Values, common_field};
use super::jpeg::Frames;
use super::spelling::{self, Keys};
use super::table::{Found, Part, Table};
use crate::schema::top_key;
use crate::store::hdf5::Group;
use crate::store::source::{Chunk, Source, Summary};
use crate::{Column, DType, Field, Result, Value, host};

/// Finds the columns in one episode's group.
type Columns = Box<dyn Fn(&Group) -> Result<Vec<Found>>>;

/// The members of `parent` named like `episode_7`, in order of their numbers; none unless all
/// such names have one stem.
pub(super) fn numbered(parent: &Group) -> Result<Vec<String>> {
    let mut stems = BTreeSet::new();
    let mut members = Vec::new();
    for name in parent.names()? {
        let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
        if let Ok(number) = name[stem.len()..].parse::<u64>() {
            stems.insert(stem.to_owned());
            members.push((number, name));
        }
    }
    members.sort();
    Ok(members.into_iter().filter(|_| stems.len() == 1).map(|(_, name)| name).collect())
}

pub(super) fn minari(root: &Group, names: Vec<String>) -> Result<Box<dyn Source>> {
    let columns = |group: &Group| {
        let mut columns = Vec::new();
        for (name, dataset) in group.datasets()? {
            let is_space = matches!(top_key(&name), "observations" | "actions");
            let values = if is_space { Frames::detect(dataset)? } else { Values::Stored(dataset) };
            columns.push((name, values));
        }
        let mut found = spelling::assign(group, columns, &[])?;
        for Found { below, .. } in &mut found {
            let parts = below.split('/').map(|part| part.strip_prefix("_index_").unwrap_or(part));
            *below = parts.collect::<Vec<_>>().join("/");
        }
        Ok(found)
    };
    Episodes::open("minari", root, names, Box::new(columns), Vec::new())
}

pub(super) fn robomimic(root: &Group, data: &Group, names: Vec<String>) -> Result<Box<dyn Source>> {
    let columns = |group: &Group| {
        // Raw demonstrations have only the simulator's states.
        let obs = if group.has("obs")? { "obs" } else { "states" };
        let keys = [("obs".to_owned(), obs.to_owned())];
        let mut found = spelling::assign(group, super::stored(group)?, &keys)?;
        // `dones` may mark success, on any number of steps. The group ends the episode.
        let mut has_succeeded = false;
        if let Some(column) = found.iter_mut().find(|column| column.part == Part::Done) {
            (column.part, column.below) = (Part::Extra, column.name.clone());
            let dones = group.dataset(&column.name)?;
            let last = dones.read(dones.rows().saturating_sub(1)..dones.rows())?;
            has_succeeded = Value::from(&last).floats().any(|done| done != 0.0);
        }
        let actions = group.dataset("actions")?;
        actions.verify()?;
        let mut ends = Column::zeros(DType::Bool, &[actions.rows()])?;
        if let Some(last) = ends.bytes_mut().last_mut() {
            *last = 1;
        }
        let part = if has_succeeded { Part::Terminated } else { Part::Truncated };
        found.push(Found {
            part,
            below: String::new(),
            name: "dones".into(),
            values: Values::Held(ends),
        });
        Ok(found)
    };
    let masks = root.has("mask")?.then(|| "\"mask\" (lists of demonstrations)".to_owned());
    Episodes::open("robomimic", data, names, Box::new(columns), masks.into_iter().collect())
}

pub(super) fn hand_made(
    parent: &Group,
    names: Vec<String>,
    keys: &Keys,
) -> Result<Box<dyn Source>> {
    let keys = keys.to_vec();
    let columns = move |group: &Group| spelling::assign(group, super::stored(group)?, &keys);
    Episodes::open("episodes", parent, names, Box::new(columns), Vec::new())
}

/// One lane of episodes, of which only one is open at a time.
struct Episodes {
    summary: Summary,
    parent: Group,
    columns: Columns,
    /// Each episode's first step and the name of its group. None is empty.
    starts: Vec<(usize, String)>,
    current: RefCell<Option<(usize, Table)>>,
}

impl Episodes {
    fn open(
        format: &'static str,
        parent: &Group,
        names: Vec<String>,
        columns: Columns,
        left_out: Vec<String>,
    ) -> Result<Box<dyn Source>> {
        let mut left_out = BTreeSet::from_iter(left_out);
        let mut fields = BTreeMap::<String, Field>::new();
        let (mut starts, mut steps) = (Vec::new(), 0);
        for name in names {
            let group = parent.group(&name)?;
            let table = Table::new(&group, columns(&group)?, true)?;
            if table.rows() == 0 {
                continue;
            }
            let own = table.fields().map(|(key, field)| (key.to_owned(), field.clone())).collect();
            if starts.is_empty() {
                fields = own;
            } else {
                left_out.extend(merge(&group, &mut fields, &own)?);
            }
            starts.push((steps, name));
            steps += table.rows();
            left_out.extend(table.left_out);
            host::check()?;
        }
        if starts.is_empty() {
            return Ok(super::empty(format, 1));
        }
        let (schema, left_out) = (super::schema(parent, fields)?, Vec::from_iter(left_out));
        let summary = Summary { format, schema, steps: vec![steps], left_out };
        let (parent, current) = (parent.clone(), RefCell::default());
        Ok(Box::new(Self { summary, parent, columns, starts, current }))
    }
}

/// Widens `fields` to hold those of one more episode. Extras that it cannot hold are taken out,
/// and named in the result.
fn merge(
    episode: &Group,
    fields: &mut BTreeMap<String, Field>,
    own: &BTreeMap<String, Field>,
) -> Result<Vec<String>> {
    let mut dropped = Vec::new();
    for key in fields.keys().chain(own.keys()).cloned().collect::<BTreeSet<_>>() {
        let both = fields.remove(&key).zip(own.get(&key)).filter(|(a, b)| a.shape == b.shape);
        match both.and_then(|(a, b)| common_field(&a, b)) {
            Some(common) => _ = fields.insert(key, common),
            None if matches!(top_key(&key), "obs" | "action" | "reward") => {
                return Err(episode.error(format_args!(
                    "differs from the episodes before it in the shape, type or presence of {key:?}"
                )));
            }
            None => dropped.push(format!("{key:?} (it differs between episodes)")),
        }
    }
    Ok(dropped)
}

impl Source for Episodes {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self, _lane: usize, steps: Range<usize>) -> Result<Chunk> {
        let episode = self.starts.partition_point(|&(start, _)| start <= steps.start) - 1;
        let (start, name) = &self.starts[episode];
        let mut current = self.current.borrow_mut();
        current.take_if(|(open, _)| *open != episode);
        let (_, table) = match &mut *current {
            Some(current) => current,
            none => {
                let group = self.parent.group(name)?;
                none.insert((episode, Table::new(&group, (self.columns)(&group)?, true)?))
            }
        };
        let rows = steps.start - start..table.rows().min(steps.end - start);
        if rows.is_empty() {
            return Err(self.parent.error("changed while it was read"));
        }
        let following = Some(rows.end).filter(|&row| row < table.rows());
        let mut steps = table.read(rows, following)?;
        for (key, _) in table.fields().filter(|(key, _)| self.summary.schema.field(key).is_none()) {
            steps.remove(key);
        }
        Ok(Chunk { steps, cut: following.is_none() })
    }

    fn marked_episodes(&self, _lane: usize) -> Result<usize> {
        Ok(self.starts.len())
    }
}
