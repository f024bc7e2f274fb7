//! The atomic replace, for the files that Python code writes.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;

use super::exit::in_python;
use crate::formats::atomic;
use crate::{Error, Result};

/// Calls `write` with a path at which it must make a file, and moves that file to `path`.
#[pyfunction]
pub(super) fn replace_file(py: Python<'_>, path: PathBuf, write: Py<PyAny>) -> Result<()> {
    let write = |draft: &Path| {
        let written =
            Python::try_attach(|py| in_python(py, || write.call1(py, (draft,)).map(drop)));
        Ok(written.ok_or(Error::Interrupted)??)
    };
    py.detach(|| atomic::replace_file(&path, write))
}

/// Makes a folder and those above it, so that they outlast a power cut.
#[pyfunction]
pub(super) fn make_folder(py: Python<'_>, path: PathBuf) -> Result<()> {
    py.detach(|| atomic::make_folder(&path))
}
