//! The package's writer of LeRobot data sets, for exports that run without the GIL.

use std::path::Path;

use pyo3::prelude::*;

use super::batch::to_python;
use super::callbacks::callbacks;
use super::exit::in_python;
use crate::formats::lerobot::export::DataSetWriter;
use crate::{Batch, Result, Schema};

/// An `Export` of `_lerobot/_export.py`.
struct PythonWriter(Py<PyAny>);

pub(super) fn start_writer(
    folder: &Path,
    schema: &Schema,
    fps: Option<u32>,
    video: bool,
) -> Result<Box<dyn DataSetWriter>> {
    let arguments = (folder, schema.to_json(), fps, video);
    Ok(Box::new(PythonWriter(call(|py| callbacks().start_lerobot.call1(py, arguments))?)))
}

fn call<T>(code: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Ok(Python::attach(|py| in_python(py, || code(py)))?)
}

impl DataSetWriter for PythonWriter {
    fn append(&mut self, steps: Batch, ends: Vec<usize>) -> Result<()> {
        call(|py| self.0.call_method1(py, "append", (to_python(py, steps)?, ends)).map(drop))
    }

    fn finish(&mut self) -> Result<()> {
        call(|py| self.0.call_method0(py, "finish").map(drop))
    }
}

impl Drop for PythonWriter {
    fn drop(&mut self) {
        let _ = call(|py| self.0.call_method0(py, "close").map(drop));
    }
}
