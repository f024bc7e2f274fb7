//! Snapshots, recordings and the command line.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::value::RawValue;

use super::Object;
use super::buffer::PyBuffer;
use super::convert::{count, optional_count};
use super::exit::{argument, in_python};
use super::progress::long_work;
use super::threads::Shared;
use crate::error::ensure;
use crate::{Error, FOREVER, Result, SaveOptions};

/// The compression and `max_stall`.
type SaveArguments = (Option<String>, Option<f64>);

fn duration(seconds: f64, name: &str) -> Result<std::time::Duration> {
    ensure!(seconds >= 0.0, Schema, "{name} is {seconds}; give a positive number of seconds");
    Ok(std::time::Duration::try_from_secs_f64(seconds).unwrap_or(FOREVER))
}

fn save_options((compression, max_stall): SaveArguments) -> Result<SaveOptions> {
    let options = SaveOptions::new().compression(compression.map(|it| it.parse()).transpose()?);
    Ok(options.max_stall(duration(max_stall.unwrap_or(f64::INFINITY), "max_stall")?))
}

#[pyfunction]
pub(super) fn save(
    py: Python<'_>,
    buffer: &PyBuffer,
    #[pyo3(from_py_with = argument)] path: PathBuf,
    #[pyo3(from_py_with = argument)] saving: SaveArguments,
    metadata: Option<String>,
) -> Result<()> {
    let options = save_options(saving)?;
    long_work(py, || match metadata {
        Some(json) => options.save_with_metadata(&buffer.0, path, &raw_json(json)?),
        None => options.save(&buffer.0, path),
    })
}

/// Gives back the JSON, unless a snapshot would refuse it.
#[pyfunction]
pub(super) fn check_metadata(json: String) -> Result<String> {
    Ok(crate::formats::encode_metadata(&raw_json(json)?)?.get().into())
}

fn raw_json(json: String) -> Result<Box<RawValue>> {
    RawValue::from_string(json)
        .map_err(|it| Error::Schema(format!("the metadata is no JSON: {it}")))
}

/// The package never drops one that is running: the drop would wait, with the GIL, for a thread that
/// may need the GIL to give a warning.
#[pyclass(frozen, module = "stepring._core", name = "Snapshotter")]
pub(super) struct PySnapshotter(Shared<crate::Snapshotter>);

#[pymethods]
impl PySnapshotter {
    #[new]
    fn new(
        buffer: &PyBuffer,
        #[pyo3(from_py_with = argument)] folder: PathBuf,
        #[pyo3(from_py_with = argument)] every_seconds: Option<f64>,
        every_steps: &Object<'_>,
        keep: &Object<'_>,
        #[pyo3(from_py_with = argument)] saving: SaveArguments,
        metadata: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let mut options =
            crate::Snapshotter::options().keep(count(keep, "keep")?).save(save_options(saving)?);
        if let Some(as_json) = metadata {
            options = options.metadata(move || {
                let call = |py: Python<'_>| in_python(py, || as_json.call0(py)?.extract(py));
                raw_json(Python::try_attach(call).ok_or(Error::Interrupted)??)
            });
        }
        if let Some(seconds) = every_seconds {
            options = options.every(duration(seconds, "every_seconds")?);
        }
        if let Some(steps) = optional_count(every_steps, "every_steps")? {
            options = options.every_steps(steps);
        }
        Ok(Self(Shared::new("snapshotter", options.start(&buffer.0, folder)?)))
    }

    fn save_now(&self, py: Python<'_>) -> Result<PathBuf> {
        let running = &*self.0.lock(py)?;
        long_work(py, || running.save_now())
    }

    fn finish(&self, py: Python<'_>) -> Result<()> {
        let running = self.0.close(py)?;
        long_work(py, || running.map(crate::Snapshotter::finish).transpose().map(drop))
    }
}

/// Like [`PySnapshotter`], never dropped while it runs.
#[pyclass(frozen, module = "stepring._core", name = "Recorder")]
pub(super) struct PyRecorder(Shared<crate::Recorder>);

#[pymethods]
impl PyRecorder {
    #[new]
    fn new(
        buffer: &PyBuffer,
        #[pyo3(from_py_with = argument)] folder: PathBuf,
        #[pyo3(from_py_with = argument)] every_seconds: f64,
        file_bytes: &Object<'_>,
        #[pyo3(from_py_with = argument)] saving: SaveArguments,
    ) -> Result<Self> {
        let options = crate::Recorder::options()
            .every(duration(every_seconds, "every_seconds")?)
            .file_bytes(count(file_bytes, "file_bytes")?)
            .save(save_options(saving)?);
        Ok(Self(Shared::new("recorder", options.start(&buffer.0, folder)?)))
    }

    /// The steps recorded and missed.
    fn totals(&self, py: Python<'_>) -> Result<(u64, u64)> {
        let recorded = self.0.lock(py)?.recorded();
        Ok((recorded.steps, recorded.missed))
    }

    fn finish(&self, py: Python<'_>) -> Result<Option<(u64, u64)>> {
        let running = self.0.close(py)?;
        let recorded = long_work(py, || running.map(crate::Recorder::finish).transpose())?;
        Ok(recorded.map(|recorded| (recorded.steps, recorded.missed)))
    }
}

#[pyfunction]
pub(super) fn run_command(py: Python<'_>, words: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| crate::cli::run(words))
}
