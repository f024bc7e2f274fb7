//! Files that keep each episode apart: Minari, robomimic, d3rlpy 2, and their hand-made kin.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::slice;

use super::assign::{Found, assign};
use super::input::{Named, Values, common_field, stored};
use super::jpeg::Frames;
use super::lanes::{self, Lane};
use super::layout::{self, Layout};
use super::marks::{self, Mark, TERMINATED, TRUNCATED};
use super::reading::{Reading, key_option};
use super::spelling::{self, Part};
use super::table::Table;
use super::{conventions, doubts};
use crate::schema::top_key;
use crate::store::hdf5::{Group, Member};
use crate::store::source::Source;
use crate::{Field, Result, Value, host};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Minari,
    Robomimic,
    D3rlpy,
    HandMade,
}

/// Gives an episode's group and columns, by its number.
pub(super) type Columns = Box<dyn Fn(usize) -> Result<(Group, Vec<Named>)>>;

/// Opens a file each of whose holders is an episode.
pub(super) fn in_groups(
    root: &Group,
    layout: Layout,
    reading: &Reading,
) -> Result<Box<dyn Source>> {
    let (first, name) = (root.group(&layout.holders[0])?, spelling::leaf(&layout.holders[0]));
    let format = if name.starts_with("episode_") && first.has("terminations")? {
        Format::Minari
    } else if name.starts_with("demo_") && first.has("actions")? {
        Format::Robomimic
    } else {
        Format::HandMade
    };
    let left_out = name_others(root, &layout, reading)?;
    let (root, episodes) = (root.clone(), layout.holders.len());
    let reading = reading.within(&layout.holders[0]);
    let columns = move |number: usize| {
        let group = root.group(&layout.holders[number])?;
        stored(&group).map(|columns| (group, columns))
    };
    open(format, episodes, Box::new(columns), &reading, left_out)
}

/// Says why each member beside the episodes is left out, or refuses one that holds a part of them.
fn name_others(root: &Group, layout: &Layout, reading: &Reading) -> Result<Vec<String>> {
    let (family, first) = (layout::family(&layout.holders[0]), root.group(&layout.holders[0])?);
    let needs_flags = reading.groups().is_none()
        && !first.names()?.iter().any(|name| spelling::part_of(name).is_end_flag());
    let mut left_out = Vec::new();
    for path in &layout.others {
        host::check()?;
        let is_episode = reading.groups().is_none() && layout::family(path) == family;
        let part = spelling::part_of(spelling::leaf(path));
        let reason = match root.get(path)? {
            Some(Member::Unreadable(reason)) if is_episode => {
                return Err(root.error(format_args!("has the episode {path:?}, which is {reason}")));
            }
            Some(Member::Unreadable(reason)) => reason,
            Some(Member::Group(group)) if is_episode => {
                let has_rows = |(_, values): &Named| values.rows().is_some_and(|rows| rows > 1);
                let is_part = |(name, _): &&Named| spelling::part_of(top_key(name)) != Part::Extra;
                if let Some((name, _)) =
                    stored(&group)?.iter().filter(is_part).find(|it| has_rows(it))
                {
                    return Err(group.error(format_args!(
                        "has {name:?}, but lacks other columns that the episodes beside it have; \
                         add them, or remove it"
                    )));
                }
                "an episode without steps".into()
            }
            Some(Member::Dataset(dataset))
                if part.is_end_flag()
                    && needs_flags
                    && !dataset.shape().is_empty()
                    && !reading.denies(part) =>
            {
                return Err(root.error(format_args!(
                    "has {path:?} beside its episodes; save it in each episode's group or, if it is \
                     no end flag, say so with {}",
                    key_option(part.key(), "")
                )));
            }
            _ => "beside the episodes that are loaded".into(),
        };
        left_out.push(format!("{path:?} ({reason})"));
    }
    Ok(left_out)
}

/// One lane of so many `episodes`.
pub(super) fn open(
    format: Format,
    episodes: usize,
    columns: Columns,
    reading: &Reading,
    left_out: Vec<String>,
) -> Result<Box<dyn Source>> {
    let mut left_out = BTreeSet::from_iter(left_out);
    let (mut lane, mut held) = (Lane::default(), None::<(Group, BTreeMap<String, Field>)>);
    for number in 0..episodes {
        host::check()?;
        let (table, ending) = episode(format, columns(number)?, reading)?;
        left_out.extend(table.left_out());
        if table.rows == 0 {
            continue;
        }
        let own = table.fields().map(|(key, field)| (key.to_owned(), field.clone())).collect();
        match &mut held {
            Some((_, fields)) => left_out.extend(merge(&table.origin, fields, &own)?),
            none => *none = Some((table.origin.clone(), own)),
        }
        let (rows, is_hand_made) = (0..table.rows, format == Format::HandMade);
        let all = slice::from_ref(&rows);
        let mut marks = marks::from_flags(&table, all, is_hand_made)?;
        if let Some(last) = marks.last_mut().filter(|last| **last & (TERMINATED | TRUNCATED) == 0) {
            *last |= ending;
        }
        let mut late = None;
        if is_hand_made {
            marks::cut_at_markers(&table, rows.clone(), &mut marks)?;
            late = conventions::time_steps(&table, rows.clone(), &mut marks)?;
            if late.is_none() {
                doubts::refuse_unknown_flags(&table, rows.clone(), &marks, false, reading)?;
            }
        }
        lane.push((number, &table), all, marks, late.unwrap_or_default(), reading)?;
    }
    let name = match format {
        Format::Minari => "minari",
        Format::Robomimic => "robomimic",
        Format::D3rlpy => "d3rlpy",
        Format::HandMade => "episodes",
    };
    let left_out = Vec::from_iter(left_out);
    let Some((origin, fields)) = held else { return Ok(lanes::empty(name, 1, left_out)) };
    let (schema, reading) = (lanes::schema(&origin, fields)?, reading.clone());
    let tables = move |number| Ok(Rc::new(episode(format, columns(number)?, &reading)?.0));
    Ok(lanes::source(name, schema, vec![lane], Box::new(tables), left_out))
}

/// An episode's table, and how it ends if its columns of flags do not say.
fn episode(
    format: Format,
    (group, columns): (Group, Vec<Named>),
    reading: &Reading,
) -> Result<(Table, Mark)> {
    // robomimic's raw demonstrations have only the simulator's states.
    let has_obs =
        |(name, _): &Named| name != "states" && spelling::part_of(top_key(name)) == Part::Obs;
    let has_obs = format == Format::Robomimic && columns.iter().any(has_obs);
    let part_of = |name: &str| match spelling::part_of(name) {
        Part::Obs if has_obs && name == "states" => Part::Extra,
        // Its `dones` may mark success, on any number of steps. The group ends the episode.
        Part::Done if format == Format::Robomimic => Part::Extra,
        part => part,
    };
    let mut found = assign(&group, columns, reading, part_of)?;
    if format == Format::Minari {
        found = found.into_iter().map(as_minari_reads).collect::<Result<_>>()?;
    }
    let mut ending = take_ending(&group, &mut found, reading)?;
    let table = Table::new(&group, found, true, reading)?;
    if format == Format::Robomimic && ending == 0 && table.rows > 0 {
        let dones = table.markers().find(|it| spelling::part_of(&it.name) == Part::Done);
        let last = table.rows - 1..table.rows;
        let is_set = dones.map(|it| table.test(it, &[last], |done| done != 0.0)).transpose()?;
        ending = if is_set.is_some_and(|it| it[0]) { TERMINATED } else { TRUNCATED };
    } else if format == Format::D3rlpy && ending == 0 {
        ending = TRUNCATED;
    }
    Ok((table, ending))
}

/// Minari stores images as JPEG files, and the members of a tuple as `_index_0` and so on.
fn as_minari_reads(mut column: Found) -> Result<Found> {
    let is_space = matches!(top_key(&column.name), "observations" | "actions");
    column.values = match column.values {
        Values::Stored(dataset) if is_space => {
            Frames::detect(dataset)?.map_or_else(Values::Stored, Values::Jpeg)
        }
        other => other,
    };
    let parts = column.below.split('/').map(|part| part.strip_prefix("_index_").unwrap_or(part));
    column.below = parts.collect::<Vec<_>>().join("/");
    Ok(column)
}

/// Takes out the flags that have one value for the whole episode, and adds those that are
/// attributes of its group. They are about its last step.
fn take_ending(group: &Group, found: &mut Vec<Found>, reading: &Reading) -> Result<Mark> {
    let is_flag = |part: Part| part.is_end_flag() && !reading.denies(part);
    // Alone, `d` is more likely a dimension.
    let part_of = |name: &str| if name.len() > 1 { spelling::part_of(name) } else { Part::Extra };
    let attributes = group.numbers(|name| is_flag(part_of(name)))?;
    let mut flags: Vec<_> =
        attributes.iter().map(|(name, value)| (part_of(name), *value)).collect();
    let has_steps = found.iter().any(|it| it.part == Part::Action && it.values.rows() > Some(1));
    for column in std::mem::take(found) {
        let is_scalar = column.values.is_scalar();
        let part = if is_scalar && !column.is_chosen { part_of(&column.name) } else { column.part };
        let value = if is_flag(part) && (is_scalar || has_steps) {
            column.values.numbers(1)?
        } else {
            None
        };
        match value
            .and_then(|it| Value::from(&it).floats().next())
            .filter(|it| matches!(it, 0.0 | 1.0))
        {
            Some(value) => flags.push((part, value)),
            None => found.push(column),
        }
    }
    let is = |part, value: f64| flags.contains(&(part, value));
    let is_done = is(Part::Done, 1.0) || is(Part::EpisodeDone, 1.0) || is(Part::NotDone, 0.0);
    let is_ruled_out = is(Part::Truncated, 1.0) || is(Part::Terminated, 0.0);
    let is_terminated = is(Part::Terminated, 1.0) || (is_done && !is_ruled_out);
    let is_truncated = is(Part::Truncated, 1.0) || (is_done && !is_terminated);
    Ok((TERMINATED * Mark::from(is_terminated)) | (TRUNCATED * Mark::from(is_truncated)))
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
