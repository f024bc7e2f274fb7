//! Loading files, and exporting to other libraries' formats.

use std::path::PathBuf;

use pyo3::prelude::*;

use super::Object;
use super::buffer::PyBuffer;
use super::convert::{count, location, optional_count};
use super::exit::argument;
use super::progress::long_work;
use super::tree;
use crate::error::bail;
use crate::formats::Input;
use crate::formats::tianshou::settings;
use crate::{ExportFormat, LoadOptions, Result};

/// What `source_of` in `_sources.py` gives.
#[derive(FromPyObject)]
pub(super) enum Source {
    Path(PathBuf),
    Tree(Py<PyAny>),
}

impl Source {
    fn with<T>(&self, work: impl FnOnce(Input<'_>) -> Result<T>) -> Result<T> {
        match self {
            Self::Path(path) => work(Input::Path(path)),
            Self::Tree(tree) => work(Input::Arrays(&tree::of_mapping(tree)?)),
        }
    }
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are those of `stepring.load`")]
pub(super) fn load(
    source: Source,
    name: &Object<'_>,
    capacity: &Object<'_>,
    lanes: &Object<'_>,
    keys: &Object<'_>,
    episode_length: &Object<'_>,
    exist_ok: bool,
    #[pyo3(from_py_with = argument)] codecs: Vec<(Option<String>, Option<String>)>,
    max_bytes: &Object<'_>,
    image_size: &Object<'_>,
) -> Result<PyBuffer> {
    let mut options = reading(keys, episode_length, image_size)?.exist_ok(exist_ok);
    options.capacity = optional_count(capacity, "capacity")?;
    options.lanes = optional_count(lanes, "lanes")?;
    options.max_bytes = optional_count(max_bytes, "max_bytes")?;
    for (key, name) in codecs {
        options.codecs.push((key, name.as_deref().map(str::parse).transpose()?));
    }
    let location = location(name)?;
    long_work(name.py(), || source.with(|input| options.load_input(input, location))).map(PyBuffer)
}

#[pyfunction]
pub(super) fn append(
    buffer: &PyBuffer,
    source: Source,
    keys: &Object<'_>,
    episode_length: &Object<'_>,
    image_size: &Object<'_>,
) -> Result<()> {
    let options = reading(keys, episode_length, image_size)?;
    long_work(keys.py(), || source.with(|input| options.append_input(input, &buffer.0)))
}

#[pyfunction]
pub(super) fn export(
    py: Python<'_>,
    buffer: &PyBuffer,
    #[pyo3(from_py_with = argument)] path: PathBuf,
    format: &str,
    without: Vec<String>,
    fps: &Object<'_>,
    video: bool,
) -> Result<()> {
    let format = format.parse::<ExportFormat>()?.with_video(optional_count(fps, "fps")?, video)?;
    long_work(py, || buffer.0.export_without(path, format, &without))
}

#[pyfunction]
pub(super) fn read_tianshou(py: Python<'_>, path: PathBuf) -> Result<settings::SavedBuffer> {
    long_work(py, || settings::read(&path))
}

fn reading(
    keys: &Object<'_>,
    episode_length: &Object<'_>,
    image_size: &Object<'_>,
) -> Result<LoadOptions> {
    let mut options = LoadOptions::new();
    if !image_size.is_none() {
        let Ok([height, width]) = argument::<[Object<'_>; 2]>(image_size) else {
            bail!(Schema, "image_size must be a height and a width, as in (224, 224)")
        };
        options = options.image_size(count(&height, "image_size")?, count(&width, "image_size")?);
    }
    options.reading.episode_length = optional_count(episode_length, "episode_length")?;
    if !keys.is_none() {
        let pairs = keys.call_method0("items").and_then(|items| items.try_iter());
        // None and the empty name both stand for nothing.
        let names = |pair: PyResult<Object<'_>>| {
            let (ours, theirs): (Option<String>, Option<String>) = pair?.extract()?;
            Ok((ours.unwrap_or_default(), theirs.unwrap_or_default()))
        };
        match pairs.and_then(|pairs| pairs.map(names).collect()) {
            Ok(pairs) => options.reading.keys = pairs,
            Err(_) => bail!(
                Schema,
                "keys must map our keys to the file's names, as in {{\"obs\": \"sensors/joints\"}}"
            ),
        }
    }
    Ok(options)
}
