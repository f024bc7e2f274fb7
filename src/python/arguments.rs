//! Putting a writer's arguments, in all the forms that they may have, into an [`Input`].

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyTuple};

use super::array::{self, Loans};
use super::batch::{as_dict, for_each_entry, within};
use super::forks::Cached;
use crate::error::{bail, ensure};
use crate::write::{Input, Part};
use crate::{Error, Result};

type Object<'py> = Bound<'py, PyAny>;

/// Puts an argument into `input`: one array, or dicts and tuples of them.
#[inline(always)]
pub(super) fn put<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    object: &'a Object<'py>,
) -> Result<()> {
    if let Some(port) = input.ports.lone(part)
        && let Some((dtype, shape, bytes)) = array::parts(object)
    {
        return input.set_array(port, dtype, shape, bytes);
    }
    if part == Part::NextObs && object.is_none() {
        return input.set_no_successor();
    }
    put_any(input, loans, part, object)
}

/// [`put`] for an object that may not outlive the call, or needs a conversion.
pub(super) fn put_any<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    object: &Object<'py>,
) -> Result<()> {
    match input.ports.lone(part) {
        Some(port) => input.set(port, loans.value(object, part.key())?),
        None => {
            let mut key = String::with_capacity(64);
            key.push_str(part.key());
            put_group(input, loans, part, &mut key, object)
        }
    }
}

fn put_group<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    key: &mut String,
    object: &Object<'py>,
) -> Result<()> {
    let ports = input.ports;
    let mut child =
        |key: &mut String, object: &Object<'py>| put_member(input, loans, part, key, object);
    if let Some(dict) = as_dict(object)? {
        return for_each_entry(&dict, key, child);
    }
    let is_sequence = !key.is_empty()
        && (object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>());
    // A named tuple goes by position where the schema numbers the members, as for a Tuple space.
    if !(is_sequence && within(key, "0", |first| ports.has(first)))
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
        ports.find(part, key).map(drop)
    }
}

fn put_member<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    part: Part,
    key: &mut String,
    object: &Object<'py>,
) -> Result<()> {
    ensure!(!key.is_empty(), Schema, "a key is empty; use the schema's keys");
    if input.ports.is_group(key) {
        return put_group(input, loans, part, key, object);
    } else if part == Part::Row && key == "priority" {
        return input.set_priority(&loans.value(object, key)?);
    }
    match input.ports.find(part, key) {
        Ok(Some(port)) => input.set(port, loans.value(object, key)?),
        Ok(None) => match loans.value(object, key) {
            // What is not stored may be of any type.
            Err(Error::Schema(_)) => Ok(()),
            value => value.map(|value| input.set_origin(key, value)),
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
    static MEMBERS: Cached<Py<PyAny>> = Cached::new();
    let members = MEMBERS.member(object.py(), "stepring._rows", "members")?.call1((object,))?;
    Ok(members.cast_into().ok())
}

fn put_priority<'py>(
    input: &mut Input<'_, '_>,
    loans: &Loans<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    priority.map_or(Ok(()), |priority| input.set_priority(&loans.value(priority, "priority")?))
}

/// The arguments of a step, but for its extras.
pub(super) struct Step<'s, 'py> {
    /// The action, `next_obs`, the reward and the two flags.
    pub parts: [&'s Object<'py>; 5],
    pub priority: Option<&'s Object<'py>>,
}

impl<'a, 'py> Step<'a, 'py> {
    #[inline]
    pub fn fill(&self, input: &mut Input<'_, 'a>, loans: &'a Loans<'py>) -> Result<()> {
        let parts = [Part::Action, Part::NextObs, Part::Reward, Part::Terminated, Part::Truncated];
        for (part, object) in parts.into_iter().zip(self.parts) {
            put(input, loans, part, object)?;
        }
        put_priority(input, loans, self.priority)
    }

    /// Whether it is plain, without a conversion, that neither flag is set.
    #[inline]
    pub fn surely_goes_on(&self) -> bool {
        self.parts[3..].iter().all(|flag| {
            flag.is(PyBool::new(flag.py(), false))
                || array::parts(flag).is_some_and(|(.., bytes)| bytes.iter().all(|&it| it == 0))
        })
    }
}

/// Puts a vector step's extras, which may have the masks and gaps of Gymnasium's infos.
#[inline]
pub(super) fn put_vector_extras<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    extras: &Object<'py>,
    is_step: impl FnOnce() -> Vec<bool>,
) -> Result<()> {
    static WITHOUT_GAPS: Cached<Py<PyAny>> = Cached::new();
    match put_any(input, loans, Part::Extras, extras) {
        Err(Error::Schema(_)) => {
            let without_gaps =
                WITHOUT_GAPS.member(extras.py(), "stepring._infos", "without_gaps")?;
            input.forget_extras();
            put_any(input, loans, Part::Extras, &without_gaps.call1((extras, is_step()))?)
        }
        done => done,
    }
}

/// The observation that `info` gives for an ended episode: of the env in `row`, or of a lone env.
pub(super) fn final_obs<'py>(
    info: &Object<'py>,
    row: Option<usize>,
) -> PyResult<Option<Object<'py>>> {
    static FINAL_OBS: Cached<Py<PyAny>> = Cached::new();
    if info.cast::<PyDict>().is_ok_and(|info| info.is_empty()) {
        return Ok(None);
    }
    let obs = FINAL_OBS.member(info.py(), "stepring._infos", "final_obs")?.call1((info, row))?;
    Ok(Some(obs).filter(|obs| !obs.is_none()))
}

pub(super) fn put_rows<'a, 'py>(
    input: &mut Input<'_, 'a>,
    loans: &'a Loans<'py>,
    rows: &Object<'py>,
    priority: Option<&Object<'py>>,
) -> Result<()> {
    put_any(input, loans, Part::Row, rows)?;
    put_priority(input, loans, priority)
}

/// Turns a list of rows into columns, and leaves columns as they are.
pub(super) fn columns_of<'py>(rows: &Object<'py>) -> PyResult<Object<'py>> {
    static COLUMNS: Cached<Py<PyAny>> = Cached::new();
    match as_dict(rows)? {
        Some(columns) => Ok(columns.into_any()),
        None => COLUMNS.member(rows.py(), "stepring._rows", "columns")?.call1((rows,)),
    }
}
