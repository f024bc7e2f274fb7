//! Putting a writer's arguments, in all the forms that they may have, into an [`CallValues`].

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyTuple};

use super::Object;
use super::array::{self, Loans};
use super::batch::{as_dict, for_each_entry, within};
use super::callbacks::callbacks;
use super::varying;
use crate::error::{bail, ensure};
use crate::write::{Argument, CallValues};
use crate::{Error, Result, Schema};

/// Puts an argument into `call`: one array, or dicts and tuples of them.
#[inline(always)]
pub(super) fn put<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    argument: Argument,
    object: &'a Object<'py>,
) -> Result<()> {
    if let Some(at) = call.fields.unnested(argument)
        && let Some((dtype, shape, bytes)) = array::parts(object)
    {
        return call.set_array(at, dtype, shape, bytes);
    }
    if argument == Argument::NextObs && object.is_none() {
        return call.set_no_successor();
    }
    if argument == Argument::Reward && !call.fields.schema.has_reward() {
        return Ok(());
    }
    put_any(call, loans, argument, object)
}

/// [`put`] for an object that may not outlive the call, or needs a conversion.
pub(super) fn put_any<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    argument: Argument,
    object: &Object<'py>,
) -> Result<()> {
    match call.fields.unnested(argument) {
        Some(at) => put_field(call, loans, at, object, argument.key()),
        None => {
            let mut key = String::with_capacity(64);
            key.push_str(argument.key());
            put_group(call, loans, argument, &mut key, object)
        }
    }
}

#[inline]
fn put_field<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    at: usize,
    object: &Object<'py>,
    key: &str,
) -> Result<()> {
    if call.fields.field(at).varies() {
        return varying::put(call, loans, at, object, key);
    }
    call.set(at, loans.value(object, key)?)
}

fn put_group<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    argument: Argument,
    key: &mut String,
    object: &Object<'py>,
) -> Result<()> {
    let fields = call.fields;
    let mut child =
        |key: &mut String, object: &Object<'py>| put_member(call, loans, argument, key, object);
    if let Some(dict) = as_dict(object)? {
        return for_each_entry(&dict, key, child);
    }
    let is_sequence = !key.is_empty()
        && (object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>());
    // A named tuple goes by position where the schema numbers the members, as for a Tuple space.
    if !(is_sequence && within(key, "0", |first| fields.has(first)))
        && let Some(dict) = named_members(object)?
    {
        for_each_entry(&dict, key, child)
    } else if is_sequence {
        let mut members = object.try_iter()?.enumerate();
        members
            .try_for_each(|(at, member)| within(key, &at.to_string(), |key| child(key, &member?)))
    } else if key.is_empty() {
        bail!(
            Schema,
            "rows and extras come as a dict or a Batch, not as {}",
            object.get_type().name()?
        )
    } else {
        fields.find(argument, key).map(drop)
    }
}

pub(super) fn put_member<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    argument: Argument,
    key: &mut String,
    object: &Object<'py>,
) -> Result<()> {
    ensure!(!key.is_empty(), Schema, "a key is empty; use the schema's keys");
    if call.fields.is_group(key) {
        return put_group(call, loans, argument, key, object);
    } else if argument == Argument::Row && key == "priority" {
        return call.set_priority(&loans.value(object, key)?);
    }
    match call.fields.find(argument, key) {
        Ok(Some(at)) => put_field(call, loans, at, object, key),
        Ok(None) => match loans.value(object, key) {
            // What is not stored may be of any type.
            Err(Error::Schema(_)) => Ok(()),
            value => value.map(|value| call.set_labels(key, value)),
        },
        // An empty Dict or Tuple space has no field, and nothing to store.
        Err(_)
            if object.cast::<PyDict>().is_ok_and(|dict| dict.is_empty())
                || object.cast::<PyTuple>().is_ok_and(|tuple| tuple.is_empty()) =>
        {
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// The members of a named tuple or a dataclass.
fn named_members<'py>(object: &Object<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
    let members = callbacks().members.bind(object.py()).call1((object,))?;
    Ok(members.cast_into().ok())
}

pub(super) fn put_priority<'py>(
    call: &mut CallValues<'_, '_>,
    loans: &Loans<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    priority.map_or(Ok(()), |priority| call.set_priority(&loans.value(priority, "priority")?))
}

/// The arguments of a step, but for its extras.
pub(super) struct StepArguments<'s, 'py> {
    /// The action, `next_obs`, the reward and the two flags.
    pub values: [&'s Object<'py>; 5],
    pub priority: Option<&'s Object<'py>>,
}

impl<'a, 'py> StepArguments<'a, 'py> {
    #[inline]
    pub fn give(&self, call: &mut CallValues<'_, 'a>, loans: &'a Loans<'py>) -> Result<()> {
        let values = [
            Argument::Action,
            Argument::NextObs,
            Argument::Reward,
            Argument::Terminated,
            Argument::Truncated,
        ];
        for (argument, object) in values.into_iter().zip(self.values) {
            put(call, loans, argument, object)?;
        }
        put_priority(call, loans, self.priority)
    }

    /// All of them and the extras, for [`Loans::of`].
    #[inline]
    pub fn with(&self, extras: Option<&'a Object<'py>>) -> [Option<&'a Object<'py>>; 7] {
        let [action, next_obs, reward, terminated, truncated] = self.values.map(Some);
        [action, next_obs, reward, terminated, truncated, extras, self.priority]
    }

    /// Whether it is plain, without a conversion, that neither flag is set.
    #[inline]
    pub fn surely_goes_on(&self) -> bool {
        self.values[3..].iter().all(|flag| {
            flag.is(PyBool::new(flag.py(), false))
                || array::parts(flag).is_some_and(|(.., bytes)| bytes.iter().all(|&it| it == 0))
        })
    }
}

/// Puts a vector step's extras, which may have the masks and gaps of Gymnasium's infos.
#[inline]
pub(super) fn put_vector_extras<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    extras: &Object<'py>,
    is_step: impl FnOnce() -> Vec<bool>,
) -> Result<()> {
    match put_any(call, loans, Argument::Extras, extras) {
        Err(Error::Schema(_)) => {
            let without_gaps = callbacks().without_gaps.bind(extras.py());
            call.forget_extras();
            put_any(call, loans, Argument::Extras, &without_gaps.call1((extras, is_step()))?)
        }
        done => done,
    }
}

/// The observation that `info` gives for an ended episode: of the env in `row`, or of a lone env.
pub(super) fn final_obs<'py>(
    info: &Object<'py>,
    row: Option<(usize, &Schema)>,
) -> PyResult<Option<Object<'py>>> {
    if info.cast::<PyDict>().is_ok_and(|info| info.is_empty()) {
        return Ok(None);
    }
    let leaves = row.iter().flat_map(|(_, schema)| schema.observations());
    let varying: Vec<_> = leaves.filter(|it| it.field.varies()).map(|it| &*it.key).collect();
    let obs = callbacks().final_obs.bind(info.py()).call1((info, row.map(|it| it.0), varying))?;
    Ok(Some(obs).filter(|obs| !obs.is_none()))
}

pub(super) fn put_rows<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    rows: &Object<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    put_any(call, loans, Argument::Row, rows)?;
    put_priority(call, loans, priority)
}

/// Turns a list of rows into columns, and leaves columns as they are.
pub(super) fn columns_of<'py>(rows: &Object<'py>) -> PyResult<Object<'py>> {
    match as_dict(rows)? {
        Some(columns) => Ok(columns.into_any()),
        None => callbacks().columns.bind(rows.py()).call1((rows,)),
    }
}
