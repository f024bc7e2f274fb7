//! A flat file for DI-engine's `HDF5Dataset`.

use crate::dataset::ArraySink;
use crate::dataset::export::{
    GrowingArrays, StepReader, refuse_nested, refuse_text_extras, refuse_varying,
};
use crate::dataset::import::spelling::is_plain_extra;
use crate::error::ensure;
use crate::schema::Role;
use crate::{DType, Result};

/// Like the files of DI-engine's collector, these have no flag where an episode was cut: `done` would
/// stop the bootstrap there. Only a step with no successor to bootstrap from gets one.
pub(crate) fn write(steps: &mut StepReader<'_>, output: &dyn ArraySink) -> Result<()> {
    refuse_nested(steps.schema(), "ding", &["obs", "action", "reward"])?;
    refuse_text_extras(steps, "DI-engine")?;
    refuse_varying(steps, "ding", false)?;
    ensure!(!steps.drops_last_observations(), Schema, "a ding file needs next_obs; keep it");
    let mut arrays = GrowingArrays::new(output, &[]);
    for leaf in steps.leaves() {
        let (key, mut field) = (&*leaf.key, leaf.field.clone());
        if matches!(leaf.role, Role::Action | Role::Reward) && field.shape.is_empty() {
            field.shape = vec![1];
        }
        // A group at the root would make DI-engine's reader fail.
        let mut place = key.replace('/', ".");
        match leaf.role {
            Role::Obs => arrays.add("next_obs", "next_obs", &field)?,
            Role::Reward => field.dtype = DType::F32,
            Role::Extra if !is_plain_extra(&place) => place.insert_str(0, "info."),
            Role::Action | Role::Extra => {}
        }
        arrays.add(key, &place, &field)?;
    }
    arrays.add_flags(steps, &["done", "terminated", "truncated"].map(|it| (it, it)))?;
    for lane in steps.lanes_in_use() {
        steps.each(lane, |mut run| {
            run.truncate_unknown_successors()?;
            run.add_done()?;
            arrays.append(&run.steps)
        })?;
    }
    arrays.finish()
}
