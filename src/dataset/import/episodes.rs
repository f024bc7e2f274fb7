//! Files that keep each episode apart, in a group or under names of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::slice;

use super::assign::{Assigned, assign};
use super::conventions::{self, Late};
use super::lanes::{self, MarkedLane};
use super::layout::{self, StepGroups};
use super::marks::{self, Mark, TERMINATED, TRUNCATED};
use super::reading::{Reading, key_option};
use super::spelling::{self, StepPart};
use super::table::{Table, check_step_count};
use super::values::{NamedData, common_field, stored};
use super::{constants, doubts};
use crate::dataset::StepSource;
use crate::dataset::{Group, Member};
use crate::schema::top_key;
use crate::{Field, Result, Value, host};

/// What one format does in its own way.
pub(crate) struct EpisodeRules {
    pub format: &'static str,
    /// Gives each of an episode's columns its part.
    pub assign: fn(&Group, Vec<NamedData>, &Reading) -> Result<Vec<Assigned>>,
    /// How an episode that has steps ends, if no flag says so.
    pub ending: fn(&Table) -> Result<Mark>,
    /// Corrects the marks that the flags gave the rows of an episode that has some.
    pub rows: fn(&mut Table, &mut [Mark], &Reading) -> Result<Late>,
    /// Whether an episode has a group of its own, whose attributes are about it.
    pub has_attributes: bool,
    /// The attributes that are the format's bookkeeping, and become no extras.
    pub own_attributes: &'static [&'static str],
}

/// The rules for episodes in which each row is a step.
pub(crate) const PLAIN: EpisodeRules = EpisodeRules { rows: |_, _, _| Ok(&[]), ..HAND_MADE };

/// The rules for a file of no known format, in which any extra may also mark ends.
pub(crate) const HAND_MADE: EpisodeRules = EpisodeRules {
    format: "episodes",
    assign: |group, columns, reading| assign(group, columns, reading, spelling::part_of),
    ending: |_| Ok(0),
    rows: |table, marks, reading| {
        marks::cut_at_lists(table, marks)?;
        marks::cut_at_markers(table, 0..table.rows, marks)?;
        let late = conventions::time_steps(table, 0..table.rows, marks)?;
        if late.is_none() {
            doubts::refuse_unknown_flags(table, 0..table.rows, marks, false, reading)?;
        }
        Ok(late.unwrap_or_default())
    },
    has_attributes: true,
    own_attributes: &[],
};

/// Gives an episode's group and columns, by its number.
pub(crate) type OpenEpisode = Box<dyn Fn(usize) -> Result<(Group, Vec<NamedData>)>>;

/// Opens a file each of whose holders is an episode.
pub(crate) fn in_groups(
    rules: &'static EpisodeRules,
    root: &Group,
    layout: StepGroups,
    reading: &Reading,
) -> Result<Box<dyn StepSource>> {
    let left_out = name_others(root, &layout, reading)?;
    let (root, episodes) = (root.clone(), layout.holders.len());
    let reading = reading.within(&layout.holders[0]);
    let columns = move |number: usize| {
        let group = root.group(&layout.holders[number])?;
        stored(&group).map(|columns| (group, columns))
    };
    open(rules, episodes, Box::new(columns), &reading, left_out)
}

/// Says why each member beside the episodes is left out, or refuses one that holds a part of them.
fn name_others(root: &Group, layout: &StepGroups, reading: &Reading) -> Result<Vec<String>> {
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
                let has_rows = |(_, values): &NamedData| values.rows().is_some_and(|rows| rows > 1);
                let is_part =
                    |(name, _): &&NamedData| spelling::part_of(top_key(name)) != StepPart::Extra;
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
            Some(Member::Array(array))
                if part.is_end_flag()
                    && needs_flags
                    && !array.shape().is_empty()
                    && !reading.denies(part) =>
            {
                return Err(root.error(format_args!(
                    "has {path:?} beside its episodes; save it in each episode's group or, if it is \
                     no end flag, say so with {}",
                    key_option(part.key(), "")
                )));
            }
            Some(Member::Group(_)) if path == "mask" => {
                format!("its splits can be chosen, as with {}", key_option("", "mask/train"))
            }
            _ => "beside the episodes that are loaded".into(),
        };
        left_out.push(format!("{path:?} ({reason})"));
    }
    Ok(left_out)
}

/// One lane of so many `episodes`.
pub(crate) fn open(
    rules: &'static EpisodeRules,
    episodes: usize,
    columns: OpenEpisode,
    reading: &Reading,
    left_out: Vec<String>,
) -> Result<Box<dyn StepSource>> {
    let mut left_out = BTreeSet::from_iter(left_out);
    let (mut lane, mut held) = (MarkedLane::default(), None::<(Group, BTreeMap<String, Field>)>);
    let mut all_rows = 0;
    for number in 0..episodes {
        host::check()?;
        let (mut table, ending) = episode(rules, columns(number)?, reading)?;
        if table.rows == 0 {
            left_out.extend(table.left_out());
            continue;
        }
        all_rows += table.rows;
        check_step_count(&table.origin, all_rows)?;
        let own = table.fields().map(|(key, field)| (key.to_owned(), field.clone())).collect();
        match &mut held {
            Some((_, fields)) => left_out.extend(merge(&table.origin, fields, &own)?),
            none => *none = Some((table.origin.clone(), own)),
        }
        let (rows, is_hand_made) = (0..table.rows, matches!(rules.format, "episodes" | "padded"));
        let all = slice::from_ref(&rows);
        let mut marks = marks::from_flags(&table, all, is_hand_made)?;
        if let Some(last) = marks.last_mut().filter(|last| **last & (TERMINATED | TRUNCATED) == 0) {
            *last |= ending;
        }
        let late = (rules.rows)(&mut table, &mut marks, reading)?;
        left_out.extend(table.left_out());
        lane.push((number, &table), all, marks, late, reading)?;
    }
    let left_out = Vec::from_iter(left_out);
    let Some((origin, fields)) = held else { return Ok(lanes::empty(rules.format, 1, left_out)) };
    let (schema, reading) = (lanes::schema(&origin, fields)?, reading.clone());
    let tables = move |number| Ok(Rc::new(episode(rules, columns(number)?, &reading)?.0));
    Ok(lanes::source(rules.format, schema, vec![lane], Box::new(tables), left_out))
}

/// An episode's table, and how it ends if its columns of flags do not say.
fn episode(
    rules: &'static EpisodeRules,
    (group, columns): (Group, Vec<NamedData>),
    reading: &Reading,
) -> Result<(Table, Mark)> {
    let mut found = (rules.assign)(&group, columns, reading)?;
    let stated = take_ending(&group, &mut found, reading)?;
    constants::refuse_single_step(&group, &found, reading)?;
    constants::repeat_scalars(&mut found)?;
    if rules.has_attributes {
        constants::add_attributes(&group, &mut found, rules.own_attributes)?;
    }
    let table = Table::new(&group, found, true, reading)?;
    let ending = if stated == 0 && table.rows > 0 { (rules.ending)(&table)? } else { stated };
    Ok((table, ending))
}

/// Takes out the flags that have one value for the whole episode, and adds those that are
/// attributes of its group. They are about its last step.
fn take_ending(group: &Group, found: &mut Vec<Assigned>, reading: &Reading) -> Result<Mark> {
    let is_flag = |part: StepPart| part.is_end_flag() && !reading.denies(part);
    // A scalar called `d` is more likely a dimension than `done`.
    let part_of =
        |name: &str| if name.len() > 1 { spelling::part_of(name) } else { StepPart::Extra };
    let attributes = group.numbers(|name| is_flag(part_of(name)))?;
    let mut flags: Vec<_> =
        attributes.iter().map(|(name, value)| (part_of(name), *value)).collect();
    let has_steps =
        found.iter().any(|it| it.part == StepPart::Action && it.values.rows() > Some(1));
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
    let is_done =
        is(StepPart::Done, 1.0) || is(StepPart::EpisodeDone, 1.0) || is(StepPart::NotDone, 0.0);
    let is_ruled_out = is(StepPart::Truncated, 1.0) || is(StepPart::Terminated, 0.0);
    let is_terminated = is(StepPart::Terminated, 1.0) || (is_done && !is_ruled_out);
    let is_truncated = is(StepPart::Truncated, 1.0) || (is_done && !is_terminated);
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
