//! The trajectories of `imitation`. Its npz has them end to end, each with one more observation.

use crate::batch::memory;
use crate::dataset::import::episodes::{self, EpisodeRules, HAND_MADE};
use crate::dataset::import::values::{ColumnData, NOT_FOR_EACH_STEP};
use crate::dataset::import::{Reading, marks};
use crate::dataset::views::{Part, SharedArray, View};
use crate::dataset::{Group, Readable, StepSource};
use crate::schema::top_key;
use crate::{Result, Value};

/// A trajectory that is not `terminal` is a fragment.
pub(super) const RULES: EpisodeRules =
    EpisodeRules { format: "imitation", ending: |_| Ok(marks::TRUNCATED), ..HAND_MADE };

pub(super) fn is_trajectory(group: &Group) -> Result<bool> {
    Ok(group.has("acts")? && group.has("terminal")? && group.has("obs")?)
}

pub(super) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.has("indices")? && is_trajectory(root)?)
}

pub(super) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    let (steps, indices) = (root.array("acts")?.rows(), root.array("indices")?);
    let inner = indices.read_all()?;
    let inner = Value::from(&inner);
    let bounds = memory::collect([0.0].into_iter().chain(inner.floats()).chain([steps as f64]))?;
    if !bounds.is_sorted() || bounds.iter().any(|it| it.fract() != 0.0) {
        return Err(indices.error(format_args!("does not divide the {steps} rows of \"acts\"")));
    }
    let count = bounds.len() - 1;
    let mut arrays = Vec::<(String, Readable<SharedArray>)>::new();
    for (name, array) in root.arrays()?.into_iter().filter(|(name, _)| name != "indices") {
        let wanted = match top_key(&name) {
            "obs" => steps.saturating_add(count),
            "terminal" => count,
            _ => steps,
        };
        let array = match array {
            Ok(it) if it.shape().first() == Some(&wanted) => Ok(it.into()),
            Ok(it) if matches!(top_key(&name), "obs" | "acts" | "terminal" | "rews") => {
                return Err(root.error(format_args!(
                    "has columns of unequal length: {name:?} has {} rows, and {count} trajectories \
                     of {steps} steps need {wanted}",
                    it.rows()
                )));
            }
            Ok(_) => Err(NOT_FOR_EACH_STEP.into()),
            Err(reason) => Err(reason),
        };
        arrays.push((name, array));
    }
    let root = root.clone();
    let columns = move |number: usize| {
        let (first, rows) =
            (bounds[number] as usize, (bounds[number + 1] - bounds[number]) as usize);
        let column = |(name, array): &(String, Readable<SharedArray>)| {
            let (first, rows) = match top_key(name) {
                "obs" => (first + number, rows + 1),
                "terminal" => (number, rows.min(1)),
                _ => (first, rows),
            };
            let view = |array| Box::new(View::new(array, Part::From(first), rows));
            let values = array.clone().map(|array| ColumnData::Stored(view(array)));
            (name.clone(), values.unwrap_or_else(ColumnData::Unusable))
        };
        Ok((root.clone(), arrays.iter().map(column).collect()))
    };
    episodes::open(&RULES, count, Box::new(columns), reading, Vec::new())
}
