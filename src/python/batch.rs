//! Between flat keys and Python's nested Batch.

use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};

use super::callbacks::callbacks;
use super::exit::protect_thread;
use super::forks::Cached;
use super::{array, varying};
use crate::error::{bail, ensure};
use crate::schema::limits;
use crate::{Batch, Column, DType, Result};

/// The keys and types of batches, made into Python objects once.
pub(super) struct BatchKeys(Vec<NestedKey>);

struct NestedKey {
    groups: Vec<Py<PyString>>,
    name: Py<PyString>,
    descr: Py<PyArrayDescr>,
}

impl BatchKeys {
    pub fn new<'k>(
        py: Python<'_>,
        columns: impl Iterator<Item = (&'k str, DType)>,
    ) -> PyResult<Self> {
        let key = |(key, dtype): (&str, DType)| {
            let mut parts = key.split('/').map(|part| PyString::intern(py, part).unbind());
            let name = parts.next_back().expect("a split has a part");
            Ok(NestedKey {
                groups: parts.collect(),
                name,
                descr: array::descr(py, dtype)?.unbind(),
            })
        };
        columns.map(key).collect::<PyResult<_>>().map(Self)
    }

    /// The type of the column at this position.
    pub fn descr<'py>(&self, py: Python<'py>, at: usize) -> Bound<'py, PyArrayDescr> {
        self.0[at].descr.bind(py).clone()
    }

    /// The array of the column at this position.
    pub fn array<'py>(
        &self,
        py: Python<'py>,
        at: usize,
        column: Column,
    ) -> PyResult<Bound<'py, PyAny>> {
        varying::from_column(self.descr(py, at), column, true)
    }

    /// A Batch of one that has this layout's columns, in its order.
    pub fn batch<'py>(&self, py: Python<'py>, batch: Batch) -> PyResult<Bound<'py, PyAny>> {
        let columns = batch.columns.into_iter().enumerate();
        self.nest(py, columns.map(|(at, (_, column))| self.array(py, at, column)))
    }

    /// A Batch of an array for each key.
    pub fn nest<'py>(
        &self,
        py: Python<'py>,
        arrays: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (class, name, root) = (class(py)?.cast()?, dict_name(py)?, PyDict::new(py));
        let wrap = |data: &Bound<'py, PyDict>| array::instance_with(class, name, data);
        for (key, array) in self.0.iter().zip(arrays) {
            let mut node = root.clone();
            for group in &key.groups {
                node = if let Some(child) = node.get_item(group)? {
                    dict_of(&child)?
                } else {
                    let data = PyDict::new(py);
                    node.set_item(group, wrap(&data)?)?;
                    data
                };
            }
            node.set_item(&key.name, array?)?;
        }
        wrap(&root)
    }
}

/// Hands any batch over to Python, without a copy.
pub(super) fn to_python(py: Python<'_>, batch: Batch) -> PyResult<Bound<'_, PyAny>> {
    BatchKeys::new(py, batch.columns().map(|(key, column)| (key, column.dtype())))?.batch(py, batch)
}

pub(super) fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    Ok(callbacks().batch_class.bind(py))
}

/// The slot in which a Batch keeps the dict of its columns.
fn dict_name(py: Python<'_>) -> PyResult<&Bound<'_, PyString>> {
    static NAME: Cached<Py<PyString>> = Cached::new();
    Ok(NAME.get(py, || Ok(PyString::intern(py, "_data").unbind()))?.bind(py))
}

fn dict_of<'py>(batch: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    Ok(batch.getattr(dict_name(batch.py())?)?.cast_into()?)
}

/// A dict, a Batch or another mapping, as a dict.
pub(super) fn as_dict<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
    let py = object.py();
    if let Ok(dict) = object.cast::<PyDict>() {
        Ok(Some(dict.clone()))
    } else if object.is_instance_of::<numpy::PyUntypedArray>() {
        Ok(None)
    } else if object.is_instance(class(py)?)? {
        dict_of(object).map(Some)
    } else if let Ok(mapping) = object.cast::<PyMapping>() {
        PyDict::from_sequence(mapping.items()?.as_any()).map(Some)
    } else {
        Ok(None)
    }
}

/// Visits each entry of `dict` with `key` extended by its name.
pub(super) fn for_each_entry<'py>(
    dict: &Bound<'py, PyDict>,
    key: &mut String,
    mut visit: impl FnMut(&mut String, &Bound<'py, PyAny>) -> Result<()>,
) -> Result<()> {
    // Converting a value runs the caller's code, which could change the dict under an iterator.
    let entries: smallvec::SmallVec<[_; 8]> = dict.iter().collect();
    for (name, value) in entries {
        let Some(text) = name.cast::<PyString>().ok().and_then(|name| name.to_str().ok()) else {
            protect_thread();
            bail!(Schema, "the key {} is not text; use strings as keys", name.repr()?)
        };
        within(key, text, |key| visit(key, &value))?;
    }
    Ok(())
}

/// Runs `visit` with `key` extended by `name`.
pub(super) fn within<T>(key: &mut String, name: &str, visit: impl FnOnce(&mut String) -> T) -> T {
    let outer = key.len();
    key.extend([if outer == 0 { "" } else { "/" }, name]);
    let visited = visit(key);
    key.truncate(outer);
    visited
}

/// The leaves of nested dicts, by their full keys. `what` names the argument.
pub(super) fn flatten<'py>(
    object: &Bound<'py, PyAny>,
    what: &str,
) -> Result<Vec<(String, Bound<'py, PyAny>)>> {
    fn walk<'py>(
        dict: &Bound<'py, PyDict>,
        key: &mut String,
        leaves: &mut Vec<(String, Bound<'py, PyAny>)>,
    ) -> Result<()> {
        let (depth, most) = (key.matches('/').count(), limits::NESTING);
        ensure!(
            depth < most && leaves.len() <= 4 * limits::FIELDS,
            Schema,
            "the dict is larger than any schema"
        );
        for_each_entry(dict, key, |key, value| match as_dict(value)? {
            Some(inner) if !key.is_empty() => walk(&inner, key, leaves),
            _ => {
                leaves.push((key.clone(), value.clone()));
                Ok(())
            }
        })
    }
    let Some(dict) = as_dict(object)? else { bail!(Schema, "{what} must be a dict or a Batch") };
    let mut leaves = Vec::with_capacity(dict.len());
    walk(&dict, &mut String::new(), &mut leaves)?;
    Ok(leaves)
}
