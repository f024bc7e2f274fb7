//! What a file says once for a whole episode becomes an extra of each of its steps.

use std::collections::HashSet;

use super::assign::Assigned;
use super::reading::{Reading, key_option};
use super::spelling::{self, StepPart};
use super::values::ColumnData;
use crate::dataset::views::{Part, View};
use crate::dataset::{ArrayKind, Group};
use crate::schema::top_key;
use crate::{DType, Field, Result, Schema};

/// The largest attribute that is repeated. robomimic keeps a simulator's whole model in one.
const MOST_BYTES: usize = 1 << 10;
/// Attributes that only count an episode's steps, or that PyTables puts on every group.
const BOOKKEEPING: [&str; 5] = ["num_samples", "total_steps", "CLASS", "TITLE", "VERSION"];

fn action_shape(found: &[Assigned]) -> &[usize] {
    let action = found.iter().find(|it| it.part == StepPart::Action && !it.values.is_scalar());
    action.and_then(|it| it.values.array()).map_or(&[], |array| array.shape())
}

/// In a list of transitions, the elements of one action would pass for an episode's steps.
pub(super) fn refuse_single_step(
    group: &Group,
    found: &[Assigned],
    reading: &Reading,
) -> Result<()> {
    let is_one_reward = |it: &Assigned| {
        it.values.is_scalar() && !it.is_chosen && spelling::part_of(&it.name) == StepPart::Reward
    };
    if action_shape(found).len() == 1
        && found.iter().any(is_one_reward)
        && found.iter().all(|it| it.part != StepPart::Reward)
        && !reading.denies(StepPart::Reward)
    {
        return Err(group.error(format_args!(
            "has one reward, so it may be a single step and no episode; stack the steps into an \
             array for each key or, if that is an episode's return, keep it as with {}",
            key_option("return", "reward")
        )));
    }
    Ok(())
}

pub(super) fn repeat_scalars(found: &mut [Assigned]) -> Result<()> {
    let Some(&rows) = action_shape(found).first() else { return Ok(()) };
    for column in found.iter_mut().filter(|it| it.part == StepPart::Extra) {
        // Isaac Lab and ManiSkill keep the simulator's first state so.
        let is_initial = matches!(top_key(&column.name), "initial_state" | "env_init_state")
            && column.values.rows() == Some(1);
        if is_initial || (column.values.is_scalar() && is_small(&column.values)?) {
            let values = std::mem::replace(&mut column.values, ColumnData::Unusable(String::new()));
            if let ColumnData::Stored(array) = values {
                let view = View::new(array.into(), Part::Repeating(0), rows);
                column.values = ColumnData::Stored(Box::new(view));
            }
        }
    }
    Ok(())
}

/// Adds the attributes of `group`, but for end flags and the format's `own`.
pub(super) fn add_attributes(group: &Group, found: &mut Vec<Assigned>, own: &[&str]) -> Result<()> {
    let Some(&rows) = action_shape(found).first() else { return Ok(()) };
    let extras = found.iter().filter(|it| it.part == StepPart::Extra);
    let taken: HashSet<_> = extras.map(|it| top_key(&it.below).to_owned()).collect();
    for name in group.attr_names()? {
        let is_flag = name.len() > 1 && spelling::part_of(&name).is_end_flag();
        if is_flag || BOOKKEEPING.contains(&&*name) || own.contains(&&*name) {
            continue;
        }
        let is_key = !name.contains('/')
            && Schema::table([(format!("of/{name}"), Field::scalar(DType::Bool))]).is_ok();
        let reason = |reason: &str| ColumnData::Unusable(format!("an attribute {reason}"));
        let values = match group.attr_values(&name)? {
            _ if !is_key || taken.contains(&name) => reason("whose name cannot be an extra's"),
            None => reason("that holds neither numbers nor one string"),
            Some(it) if it.bytes().len() > MOST_BYTES || name == "model_file" => {
                reason("that is too large to repeat for each step")
            }
            Some(value) => ColumnData::Stored(Box::new(View::constant(value, rows)?)),
        };
        let (part, below) = (StepPart::Extra, name.clone());
        found.push(Assigned { part, below, name, values, is_chosen: false });
    }
    Ok(())
}

fn is_small(scalar: &ColumnData) -> Result<bool> {
    let Some(array) = scalar.array() else { return Ok(false) };
    if array.readable()?.is_err() {
        return Ok(false);
    }
    let mut bytes = array.longest().or(scalar.dtype().map(DType::size)).unwrap_or(0);
    if array.kind() == ArrayKind::Text {
        array.for_each_string(0..1, &mut |string| {
            bytes = string.len();
            Ok(())
        })?;
    }
    Ok(bytes <= MOST_BYTES)
}
