//! The conversions for whole episodes and for `describe`.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet};

use super::Object;
use super::arguments::{put_member, put_priority};
use super::array::Loans;
use super::batch::{as_dict, for_each_entry};
use super::progress::long_work;
use crate::error::bail;
use crate::sample::flat_ids;
use crate::write::{Argument, EpisodeValues};
use crate::{Buffer, FieldSummary, Result};

/// Puts the arguments of `add_episode` into `episode`.
pub(super) fn put_episode<'a, 'py>(
    episode: &mut EpisodeValues<'_, 'a>,
    loans: &'a Loans<'py>,
    steps: &Object<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    let Some(steps) = as_dict(steps)? else {
        bail!(
            Schema,
            "an episode comes as a dict of arrays with time first, or a Batch, not as {}",
            steps.get_type().name()?
        )
    };
    for_each_entry(&steps, &mut String::new(), |key, value| match episode.call_for(key) {
        Some(call) => put_member(call, loans, Argument::Row, key, value),
        None => loans.value(value, key).map(|flag| episode.set_flag(key, flag)),
    })?;
    episode.call_for("priority").map_or(Ok(()), |call| put_priority(call, loans, priority))
}

/// A copy of ids of any shape and type, flat. `what` names the argument.
pub(super) fn owned_ids(ids: &Object<'_>, what: &str) -> Result<Vec<i64>> {
    let is_unordered = ids.is_instance_of::<PySet>() || ids.is_instance_of::<PyFrozenSet>();
    let ids = if is_unordered { &ids.py().get_type::<PyList>().call1((ids,))? } else { ids };
    Ok(flat_ids(&Loans::new().value(ids, what)?)?.into_owned())
}

pub(super) fn describe<'py>(
    buffer: &Buffer,
    fields: Option<Vec<String>>,
    episodes: &Object<'py>,
) -> PyResult<Bound<'py, PyDict>> {
    let py = episodes.py();
    let ids = (!episodes.is_none()).then(|| owned_ids(episodes, "episodes")).transpose()?;
    let keys: Option<Vec<_>> = fields.as_ref().map(|keys| keys.iter().map(|it| &**it).collect());
    let described = PyDict::new(py);
    for (key, summary) in long_work(py, || buffer.describe(keys.as_deref(), ids.as_deref()))? {
        let (FieldSummary { shape, mean, std, min, max, nonfinite }, own) =
            (summary, PyDict::new(py));
        for (name, values) in [("mean", mean), ("std", std), ("min", min), ("max", max)] {
            own.set_item(name, PyArray1::from_vec(py, values).reshape(&shape[..])?)?;
        }
        own.set_item("nonfinite", nonfinite)?;
        described.set_item(key, own)?;
    }
    Ok(described)
}
