//! D4RL's flat file, with one array for each key, in HDF5 or npz. `dataset::import::flat` reads it.

use crate::Result;
use crate::dataset::ArraySink;
use crate::dataset::export::{GrowingArrays, LastObservations, StepReader, below, refuse_varying};
use crate::dataset::import::spelling::is_plain_extra;
use crate::schema::{Role, is_under, top_key};

pub(super) fn write(
    steps: &mut StepReader<'_>,
    output: &dyn ArraySink,
    format: &str,
) -> Result<()> {
    refuse_varying(steps, format, true)?;
    let has_successors = steps.last_observations() != LastObservations::None;
    let mut arrays = GrowingArrays::new(output, &[]);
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
            arrays.add(&leaf.next_key(), &format!("next_{place}"), field)?;
        }
        arrays.add(key, &place, field)?;
    }
    arrays.add_flags(steps, &[("terminated", "terminals"), ("truncated", "timeouts")])?;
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
            arrays.append(&run.steps)
        })?;
    }
    arrays.finish()
}
