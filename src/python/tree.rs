//! The carrier for Python's mappings, and for the paths that the package's readers open.
//!
//! Loading runs without the GIL, so each call here takes it. `_trees.py` has the other half.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use pyo3::exceptions::{PyException, PyImportError, PyMemoryError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use super::array::Loans;
use super::callbacks::callbacks;
use super::exit::in_python;
use super::{Object, varying};
use crate::dataset::{
    ArrayKind, ArraySource, Attr, Group, GroupSource, Member, Readable, VisitBytes,
};
use crate::formats::Offered;
use crate::{Column, Error, Result};

/// What the package's readers call their formats.
const FORMATS: [&str; 3] = ["imitation", "lerobot", "zarr"];

/// What all groups and arrays of one source share.
struct Source {
    /// Whether a reader opened it, so that an exception is the file's fault and not the caller's.
    is_file: bool,
    close: Option<Py<PyAny>>,
}

impl Source {
    /// Runs Python code that reads what messages call `label`.
    fn call<T>(&self, label: &str, call: impl FnOnce(Python<'_>) -> Result<T>) -> Result<T> {
        Python::attach(|py| {
            in_python(py, || call(py)).map_err(|error| match error {
                Error::Schema(cause) => Error::Format(format!("{label} cannot be read: {cause}")),
                Error::Callback(inner) => match inner.downcast_ref::<PyErr>() {
                    Some(raised) if self.is_file && is_the_files(py, raised) => {
                        Error::Format(format!("{label} cannot be read: {raised}"))
                    }
                    _ => Error::Callback(inner),
                },
                other => other,
            })
        })
    }
}

fn is_the_files(py: Python<'_>, raised: &PyErr) -> bool {
    let ours = callbacks().errors.bind(py).getattr("Error");
    raised.is_instance_of::<PyException>(py)
        && !raised.is_instance_of::<PyImportError>(py)
        && !raised.is_instance_of::<PyMemoryError>(py)
        && !ours.is_ok_and(|ours| raised.is_instance(py, &ours))
}

impl Drop for Source {
    fn drop(&mut self) {
        // All has been read, or another error is on its way, so a failure here changes nothing.
        let close = |close: Py<PyAny>| Python::attach(|py| _ = in_python(py, || close.call0(py)));
        self.close.take().map(close);
    }
}

struct PythonGroup {
    source: Rc<Source>,
    tree: Py<PyAny>,
    label: String,
}

struct PythonArray {
    source: Rc<Source>,
    leaf: Py<PyAny>,
    label: String,
    kind: ArrayKind,
    shape: Vec<usize>,
    longest: Option<usize>,
}

/// The root group of a `Tree` that the caller's mapping was wrapped in.
pub(super) fn of_mapping(tree: &Py<PyAny>) -> Result<Group> {
    let source = Rc::new(Source { is_file: false, close: None });
    source.call("the mapping", |py| group(&source, tree.bind(py)))
}

/// Asks the package's readers for `path`.
pub(super) fn read_path(path: &Path) -> Result<Option<Offered>> {
    let label = format!("{path:?}");
    Source { is_file: true, close: None }.call(&label, |py| {
        let found = callbacks().read_path.bind(py).call1((path, &label))?;
        let found: Option<(Object<'_>, String, _, _)> = found.extract()?;
        let Some((tree, format, left_out, close)) = found else { return Ok(None) };
        let root = group(&Rc::new(Source { is_file: true, close }), &tree)?;
        let format = FORMATS.into_iter().find(|it| *it == format).unwrap_or("arrays");
        Ok(Some(Offered { root, format, left_out }))
    })
}

fn group(source: &Rc<Source>, tree: &Object<'_>) -> Result<Group> {
    let label = tree.getattr("label")?.extract()?;
    Ok(Rc::new(PythonGroup { source: source.clone(), tree: tree.clone().unbind(), label }))
}

fn array(source: &Rc<Source>, leaf: &Object<'_>) -> Result<PythonArray> {
    let kind = match &*leaf.getattr("kind")?.extract::<String>()? {
        "strings" => ArrayKind::Text,
        "blobs" => ArrayKind::Blobs,
        "records" => ArrayKind::Records,
        dtype => dtype.parse().map_or(ArrayKind::Unsupported, ArrayKind::Fixed),
    };
    Ok(PythonArray {
        source: source.clone(),
        leaf: leaf.clone().unbind(),
        label: leaf.getattr("label")?.extract()?,
        kind,
        shape: leaf.getattr("shape")?.extract()?,
        longest: leaf.getattr("longest")?.extract()?,
    })
}

impl PythonGroup {
    fn call<T>(&self, call: impl FnOnce(&Object<'_>) -> Result<T>) -> Result<T> {
        self.source.call(&self.label, |py| call(self.tree.bind(py)))
    }
}

impl GroupSource for PythonGroup {
    fn label(&self) -> String {
        self.label.clone()
    }

    fn file_bytes(&self) -> u64 {
        1 << 30
    }

    fn try_names(&self) -> Result<Readable<Vec<String>>> {
        self.call(|tree| Ok(Ok(tree.call_method0("names")?.extract()?)))
    }

    fn get(&self, path: &str) -> Result<Option<Member>> {
        self.call(|tree| {
            let mut member = tree.clone();
            for name in path.split('/').filter(|name| !name.is_empty()) {
                if !member.get_type().is(tree.get_type()) {
                    return Ok(None);
                }
                member = member.call_method1("get", (name,))?;
                if member.is_instance_of::<PyString>() {
                    return Ok(Some(Member::Unreadable(member.extract()?)));
                }
            }
            Ok(if member.is_none() {
                None
            } else if member.get_type().is(tree.get_type()) {
                Some(Member::Group(group(&self.source, &member)?))
            } else {
                Some(Member::Array(Box::new(array(&self.source, &member)?)))
            })
        })
    }

    fn attr_names(&self) -> Result<Vec<String>> {
        self.call(|tree| Ok(tree.call_method0("attr_names")?.extract()?))
    }

    fn attr(&self, name: &str) -> Result<Option<Attr>> {
        Ok(self.attr_values(name)?.as_ref().and_then(Attr::of_column))
    }

    fn attr_values(&self, name: &str) -> Result<Option<Column>> {
        let leaf = self.call(|tree| {
            let leaf = tree.call_method1("attr", (name,))?;
            (!leaf.is_none()).then(|| array(&self.source, &leaf)).transpose()
        })?;
        let leaf = leaf.filter(|leaf| matches!(leaf.kind, ArrayKind::Fixed(_)));
        leaf.map(|leaf| leaf.read(0..leaf.shape.first().copied().unwrap_or(1))).transpose()
    }
}

impl PythonArray {
    fn call<T>(
        &self,
        rows: &Range<usize>,
        take: impl FnOnce(&Object<'_>) -> Result<T>,
    ) -> Result<T> {
        self.source.call(&self.label, |py| {
            take(&self.leaf.bind(py).call_method1("read", (rows.start, rows.end))?)
        })
    }
}

impl ArraySource for PythonArray {
    fn label(&self) -> String {
        self.label.clone()
    }

    fn kind(&self) -> ArrayKind {
        self.kind
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn longest(&self) -> Option<usize> {
        self.longest
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        let column =
            self.call(&rows, |values| Column::new(varying::column(&Loans::new(), values, "it")?))?;
        let (this, mut shape): (&dyn ArraySource, _) = (self, self.shape.clone());
        shape.iter_mut().take(1).for_each(|first| *first = rows.len());
        if column.shape() != shape || column.offsets().is_some() != self.longest.is_some() {
            return Err(this.error(format_args!(
                "gave {column:?} for its rows {rows:?}, and its shape is {:?}",
                self.shape
            )));
        }
        column.cast(this.dtype()?, &self.label)
    }

    fn for_each_string(&self, rows: Range<usize>, visit: &mut VisitBytes<'_>) -> Result<()> {
        self.call(&rows, |strings| {
            let strings: Vec<Bound<'_, PyBytes>> = strings.extract()?;
            strings.iter().try_for_each(|string| visit(string.as_bytes()))
        })
    }
}
