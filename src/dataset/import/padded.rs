//! Arrays of [episode, time], in which shorter episodes are padded.

use super::assign::Assigned;
use super::episodes::{self, EpisodeRules, HAND_MADE};
use super::reading::Reading;
use super::spelling::{self, StepPart};
use super::table::only_empty_rows;
use super::values::{ColumnData, NOT_FOR_EACH_STEP};
use crate::batch::memory;
use crate::dataset::views::{Part, SharedArray, View};
use crate::dataset::{Group, Readable, StepSource};
use crate::{Column, Error, Result, Value, host};

const RULES: EpisodeRules = EpisodeRules { format: "padded", has_attributes: false, ..HAND_MADE };
/// Columns that are set on the steps, and not on the padding.
const VALID: &str = "valid isvalid validmask filled mask attentionmask";

/// What was found out about such arrays.
pub(super) struct Padded {
    /// The length of the second axis.
    room: usize,
    /// The steps of each episode.
    lengths: Vec<usize>,
    /// The column that told them.
    told_by: Option<String>,
}

fn shape_of(column: &Assigned) -> &[usize] {
    column.values.array().map_or(&[], |array| array.shape())
}

/// None if a row of the columns is a step. An error if it could be an episode or a vector step.
pub(super) fn find(
    origin: &Group,
    found: &[Assigned],
    reading: &Reading,
) -> Result<Option<Padded>> {
    let shapes = |wanted: fn(StepPart) -> bool| {
        found.iter().filter(move |it| wanted(it.part)).map(shape_of).filter(|it| !it.is_empty())
    };
    let Some(action @ &[episodes, room @ (1..), ..]) = shapes(|it| it == StepPart::Action).next()
    else {
        return Ok(None);
    };
    let has_time = |shape: &[usize]| shape.starts_with(&[episodes, room]);
    let is_closed = |shape: &[usize]| shape.starts_with(&[episodes, room.saturating_add(1)]);
    if !shapes(|it| it == StepPart::Obs).all(|it| has_time(it) || is_closed(it))
        || !shapes(|it| matches!(it, StepPart::Action | StepPart::Reward)).all(has_time)
    {
        return Ok(None);
    }
    let has_flat_flags = shapes(StepPart::is_end_flag).any(|it| room == 1 || !has_time(it));
    let has_rewards = shapes(|it| it == StepPart::Reward).next().is_some() && room > 1;
    let is_suspect = (has_rewards || shapes(StepPart::is_end_flag).next().is_some())
        && room > 1
        && !has_flat_flags;
    let is_deep = action.len() > 2 && shapes(|it| it == StepPart::Obs).all(|it| it.len() > 2);
    if !(is_suspect || has_rewards || is_deep) {
        return Ok(None);
    }
    let padded = |lengths, told_by| Ok(Some(Padded { room, lengths, told_by }));
    for column in found.iter().filter(|it| it.part == StepPart::Extra) {
        let lengths = if is_lengths(&column.below, !has_flat_flags)
            && column.values.rows() == Some(episodes)
        {
            let numbers = column.values.numbers(episodes)?;
            numbers.map(|it| memory::collect(Value::from(&it).floats())).transpose()?
        } else if is_suspect
            && spelling::is_one_of(&column.below, VALID)
            && has_time(shape_of(column))
        {
            valid_lengths(column, room)?
        } else {
            None
        };
        let Some::<Vec<f64>>(lengths) = lengths else { continue };
        match lengths.iter().find(|it| it.fract() != 0.0 || !(0.0..=room as f64).contains(it)) {
            None => {
                let lengths = memory::collect(lengths.iter().map(|&it| it as usize))?;
                return padded(lengths, Some(column.name.clone()));
            }
            Some(odd) if !has_flat_flags => {
                return Err(origin.error(format_args!(
                    "has {odd} among the lengths in {:?}, and room for {room} steps in an episode",
                    column.name
                )));
            }
            Some(_) => {}
        }
    }
    let is_stated = reading.episode_length == Some(room)
        || (is_suspect && shapes(|it| it == StepPart::Obs).any(is_closed));
    if is_stated && !has_flat_flags && room > 1 {
        return padded(flagged_lengths(origin, found, episodes, room)?, None);
    } else if is_suspect && shapes(StepPart::is_end_flag).next().is_some() {
        return Err(two_readings(origin, room));
    }
    Ok(None)
}

pub(super) fn two_readings(origin: &Group, room: usize) -> Error {
    origin.error(format_args!(
        "has {room} steps in each row, as [episode, time] and [time, env] arrays both do. If a row \
         is an episode, say so with episode_length={room} (--episode-length {room}), or save the \
         episodes' lengths beside them; if it is a time, swap the first two axes as well. If these \
         are MATLAB's or Julia's columns of steps, transpose them"
    ))
}

/// Beside flags for each row, a `queue_length` is more likely a step's. So only `loosely` is any
/// name taken that has the word in it.
fn is_lengths(name: &str, loosely: bool) -> bool {
    let name = spelling::leaf(name);
    let is_word = |word| spelling::is_one_of(word, "len length");
    spelling::is_one_of(name, spelling::LENGTHS)
        || is_word(name)
        || loosely && name.split(['_', '-', '.']).any(is_word)
}

/// One row of a column of numbers, if it is one.
fn row_of(column: &Assigned, row: usize) -> Result<Option<Column>> {
    let Some(array) = column.values.array() else { return Ok(None) };
    host::check()?;
    let is_numeric = column.values.dtype().is_some_and(|it| it.is_number())
        && array.longest().is_none()
        && array.readable()?.is_ok();
    is_numeric.then(|| array.read(row..row + 1)).transpose()
}

/// The steps that are set in each row of a mask, if it is set first and some are not.
fn valid_lengths(mask: &Assigned, room: usize) -> Result<Option<Vec<f64>>> {
    let mut lengths = Vec::new();
    for row in 0..mask.values.rows().unwrap_or(0) {
        let Some(row) = row_of(mask, row)? else { return Ok(None) };
        let values = memory::collect(Value::from(&row).floats())?;
        let length = values.iter().take_while(|&&it| it == 1.0).count();
        if values.len() != room || values[length..].iter().any(|&it| it != 0.0) {
            return Ok(None);
        }
        memory::reserve(&mut lengths, 1)?;
        lengths.push(length as f64);
    }
    Ok(lengths.iter().any(|&it| it < room as f64).then_some(lengths))
}

/// Each episode has all its rows, unless only zeros follow its first end flag.
fn flagged_lengths(
    origin: &Group,
    found: &[Assigned],
    episodes: usize,
    room: usize,
) -> Result<Vec<usize>> {
    let length = |episode| -> Result<usize> {
        let mut length = room;
        for flag in found.iter().filter(|it| it.part.is_end_flag()) {
            let Some(row) = row_of(flag, episode)? else { continue };
            let is_end = |value: f64| (value != 0.0) != (flag.part == StepPart::NotDone);
            let first = Value::from(&row).floats().position(is_end);
            length = first.map_or(length, |first| length.min(first + 1));
        }
        let is_value = |it: &&Assigned| it.part.is_nested() && it.part != StepPart::Extra;
        for column in found.iter().filter(is_value).filter(|_| length < room) {
            let Some(&own) = shape_of(column).get(1).filter(|&&own| own >= room) else { continue };
            let Some(row) = row_of(column, episode)? else { continue };
            let padding = &row.bytes()[row.bytes().len() / own * (length + own - room)..];
            if padding.iter().any(|&byte| byte != 0) {
                return Ok(room);
            }
        }
        Ok(length)
    };
    // The count is believed only of arrays that the file can hold.
    found
        .iter()
        .filter(|it| it.part == StepPart::Action)
        .try_for_each(|it| it.values.array().map_or(Ok(()), |array| array.verify()))?;
    let mut is_backed = episodes == 0;
    for array in found.iter().filter_map(|it| it.values.array()) {
        is_backed = is_backed
            || array.rows() == episodes && !array.shape().contains(&0) && array.readable()?.is_ok();
    }
    if !is_backed {
        return Err(only_empty_rows(origin));
    }
    let mut lengths = memory::with_capacity(episodes)?;
    for episode in 0..episodes {
        host::check()?;
        lengths.push(length(episode)?);
    }
    Ok(lengths)
}

pub(super) fn open(
    origin: &Group,
    found: Vec<Assigned>,
    Padded { room, lengths, told_by }: Padded,
    reading: &Reading,
    left_out: Vec<String>,
) -> Result<Box<dyn StepSource>> {
    let (mut reading, count, origin) = (reading.clone(), lengths.len(), origin.clone());
    reading.keys.retain(|(_, theirs)| Some(theirs.trim_matches('/')) != told_by.as_deref());
    let shared = |values| match values {
        ColumnData::Stored(array) if array.shape().first() == Some(&count) => Ok(array.into()),
        ColumnData::Stored(_) => Err(NOT_FOR_EACH_STEP.into()),
        ColumnData::Unusable(reason) => Err(reason),
    };
    let kept = found.into_iter().filter(|it| Some(&it.name) != told_by.as_ref());
    let kept: Vec<(_, _, Readable<SharedArray>)> =
        kept.map(|it| (it.name, it.part, shared(it.values))).collect();
    let columns = move |episode: usize| {
        let length = lengths[episode];
        let view = |part: StepPart, array: &SharedArray| {
            let (part, rows) = match array.shape().get(1) {
                Some(&own) if matches!(own.checked_sub(room), Some(0 | 1)) => {
                    (Part::Within(episode), length + (own - room))
                }
                _ if part.is_end_flag() => (Part::From(episode), length.min(1)),
                _ => (Part::Repeating(episode), length),
            };
            ColumnData::Stored(Box::new(View::new(array.clone(), part, rows)))
        };
        let columns = kept.iter().map(|(name, part, array)| match array {
            Ok(array) => (name.clone(), view(*part, array)),
            Err(reason) => (name.clone(), ColumnData::Unusable(reason.clone())),
        });
        Ok((origin.clone(), columns.collect()))
    };
    episodes::open(&RULES, count, Box::new(columns), &reading, left_out)
}
