//! The formats with one root dataset for each key: D4RL's and DI-engine's.

use super::sink::{Sink, Sinks};
use super::steps::{LastObservations, Steps};
use super::{below, refuse_nested, refuse_text_extras};
use crate::error::ensure;
use crate::schema::{Role, is_under, top_key};
use crate::store::hdf5::Output;
use crate::store::import::is_plain_extra;
use crate::{DType, Field, Result};

pub(super) fn d4rl(steps: &mut Steps<'_>, output: &Output) -> Result<()> {
    let has_successors = steps.last_observations() != LastObservations::None;
    let mut sinks = Sinks::default();
    for leaf in steps.leaves() {
        let (key, field) = (&*leaf.key, &leaf.field);
        let place = match leaf.role {
            Role::Obs => format!("observations{}", below(key)),
            Role::Action => format!("actions{}", below(key)),
            Role::Reward => format!("rewards{}", below(key)),
            Role::Extra if is_under(key, "info") => format!("infos{}", below(key)),
            Role::Extra if is_plain_extra(top_key(key)) => key.into(),
            Role::Extra => format!("infos/{key}"),
        };
        if leaf.role == Role::Obs && has_successors {
            sinks.add(&*leaf.next_key(), Sink::new(output, format!("next_{place}"), field))?;
        }
        sinks.add(key, Sink::new(output, place, field))?;
    }
    add_flags(
        &mut sinks,
        output,
        steps,
        &[("terminated", "terminals"), ("truncated", "timeouts")],
    )?;
    let lanes = steps.lanes_in_use();
    for (at, &lane) in lanes.iter().enumerate() {
        // Nothing follows the file's last step, so it needs no flag that it does not have.
        let is_final = at + 1 == lanes.len();
        steps.each(lane, |mut run| {
            run.truncate_cuts(!is_final)?;
            if has_successors {
                // D4RL's readers pass over the steps that have `timeouts`.
                run.truncate_unknown_successors()?;
            }
            sinks.append(&run.steps)
        })?;
    }
    sinks.finish()
}

/// Like its own collector's files, these have no flag where an episode was cut: `done` would
/// stop the bootstrap there. Only a step with no successor to bootstrap from gets one.
pub(super) fn ding(steps: &mut Steps<'_>, output: &Output) -> Result<()> {
    refuse_nested(steps.schema(), "ding", &["obs", "action", "reward"])?;
    refuse_text_extras(steps, "DI-engine")?;
    ensure!(!steps.drops_last_observations(), Schema, "a ding file needs next_obs; keep it");
    let mut sinks = Sinks::default();
    for leaf in steps.leaves() {
        let (key, mut field) = (&*leaf.key, leaf.field.clone());
        if matches!(leaf.role, Role::Action | Role::Reward) && field.shape.is_empty() {
            field.shape = vec![1];
        }
        // A group at the root would make its reader fail.
        let mut place = key.replace('/', ".");
        match leaf.role {
            Role::Obs => sinks.add("next_obs", Sink::new(output, "next_obs", &field))?,
            Role::Reward => field.dtype = DType::F32,
            Role::Extra if !is_plain_extra(&place) => place.insert_str(0, "info."),
            Role::Action | Role::Extra => {}
        }
        sinks.add(key, Sink::new(output, place, &field))?;
    }
    add_flags(&mut sinks, output, steps, &["done", "terminated", "truncated"].map(|it| (it, it)))?;
    for lane in steps.lanes_in_use() {
        steps.each(lane, |mut run| {
            run.truncate_unknown_successors()?;
            run.add_done()?;
            sinks.append(&run.steps)
        })?;
    }
    sinks.finish()
}

/// Adds flags by key and place, and `has_next` unless every successor is known.
fn add_flags<'o>(
    sinks: &mut Sinks<'o>,
    output: &'o Output,
    steps: &Steps<'_>,
    flags: &[(&str, &str)],
) -> Result<()> {
    let has_next = ("has_next", "has_next");
    let has_next = (steps.last_observations() != LastObservations::All).then_some(&has_next);
    flags.iter().chain(has_next).try_for_each(|&(key, place)| {
        sinks.add(key, Sink::new(output, place, &Field::scalar(DType::Bool)))
    })
}
