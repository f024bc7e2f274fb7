//! Errors on their way out, and plain arguments on their way in.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::callbacks::callbacks;
use super::exit::{in_python, protect_thread};
use crate::error::bail;
use crate::{Error, FOREVER, Location, Result};

impl From<PyErr> for Error {
    /// Our own `SchemaError` becomes the Rust one again, so that a writer can add its remedy.
    fn from(error: PyErr) -> Self {
        Python::attach(|py| match exception(py, "SchemaError") {
            Ok(class) if error.get_type(py).is(&class) => Self::Schema(error.value(py).to_string()),
            _ => Self::Callback(Box::new(error)),
        })
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let class = match error {
            Error::NotFound(_) => "NotFound",
            Error::AlreadyExists(_) => "AlreadyExists",
            Error::NoSpace(_) => "NoSpace",
            Error::NoFreeLane(_) => "NoFreeLane",
            Error::Episode(_) => "EpisodeError",
            Error::Schema(_) => "SchemaError",
            Error::NotEnoughData(_) => "NotEnoughData",
            Error::Format(_) | Error::Newer { .. } => "FormatError",
            Error::Timeout(_) => "Timeout",
            Error::Gone(_) => "Gone",
            Error::Closed(_) => "Closed",
            Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
            Error::Io { ref source, .. } if source.kind() == ErrorKind::PermissionDenied => {
                "Denied"
            }
            Error::Io { .. } => "SystemFailure",
            Error::Callback(inner) => {
                return inner
                    .downcast()
                    .map_or_else(|other| raise("Error", other.to_string()), |own| *own);
            }
        };
        raise(class, error.to_string())
    }
}

fn exception<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    callbacks().errors.bind(py).getattr(name)
}

fn raise(class: &str, message: String) -> PyErr {
    Python::attach(|py| {
        exception(py, class)
            .and_then(|class| in_python(py, || class.call1((message,))))
            .map_or_else(|error| error, PyErr::from_value)
    })
}

/// Seconds, or none for ever.
#[inline]
pub(super) fn timeout(seconds: Option<f64>) -> Result<Duration> {
    match seconds {
        None => Ok(FOREVER),
        Some(0.0) => Ok(Duration::ZERO),
        Some(seconds) if seconds > 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(FOREVER))
        }
        Some(seconds) => {
            bail!(Schema, "a timeout of {seconds} makes no sense; give seconds, or None")
        }
    }
}

/// A whole number that is not negative, and may be written as `1e6`. An error names it.
pub(super) fn count<T: TryFrom<u64>>(value: &Bound<'_, PyAny>, name: &str) -> Result<T> {
    protect_thread();
    let is_whole = |float: &f64| float.fract() == 0.0 && (0.0..9e15).contains(float);
    let from_float = || value.extract().ok().filter(is_whole).map(|float| float as u64);
    match value.extract().ok().or_else(from_float).and_then(|count| T::try_from(count).ok()) {
        Some(count) => Ok(count),
        None => bail!(
            Schema,
            "{name} is {:.60}; use a whole number, 0 or more",
            value.repr()?.to_string()
        ),
    }
}

pub(super) fn optional_count<T: TryFrom<u64>>(
    value: &Bound<'_, PyAny>,
    name: &str,
) -> Result<Option<T>> {
    (!value.is_none()).then(|| count(value, name)).transpose()
}

/// `None`, a name or a path.
pub(super) fn location(name: &Bound<'_, PyAny>) -> Result<Location> {
    protect_thread();
    if name.is_none() {
        return Ok(Location::Temporary);
    }
    let Ok(path) = name.extract::<PathBuf>() else {
        bail!(Schema, "a buffer's name is a str, a Path or None, not {}", name.get_type().name()?)
    };
    match path.to_str() {
        Some(text) if name.is_instance_of::<PyString>() => Ok(text.into()),
        _ => Ok(path.into()),
    }
}
