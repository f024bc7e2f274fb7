//! `stepring._core`, the private module behind the Python package.
//!
//! It owns the conversion of arguments, results and errors, and how calls live with the GIL, signals
//! and forks. It may use any other module, and none uses it. It imports no Python module of ours:
//! the package passes in `callbacks`.
//!
//! On the way in, `array` borrows NumPy's bytes, and `arguments` hands them to a writer. On the way
//! out, `batch` gives each column to NumPy without a copy, and `convert` makes errors exceptions.
//! A class named `PyThing` wraps the crate's `Thing`, and Python knows it as `Thing`.

mod adapters;
mod arguments;
mod array;
mod batch;
mod batches;
mod buffer;
mod callbacks;
mod convert;
mod episodes;
mod exit;
mod forks;
mod formats;
mod lerobot;
mod mix;
mod named;
mod options;
mod out;
mod progress;
mod replace;
mod reuse;
mod sampler;
mod store;
mod targets;
mod tensor;
mod threads;
mod tree;
mod varying;
mod view;
mod writer;

use std::sync::Arc;

use pyo3::prelude::*;

use crate::{Result, Schema};

/// Any Python object.
type Object<'py> = Bound<'py, PyAny>;

/// Checks a schema's JSON, and gives its canonical form.
#[pyfunction]
fn check_schema(json: &str) -> Result<String> {
    Ok(Schema::from_json(json.as_bytes())?.to_json())
}

/// Compresses a schema's images, or the fields that `key` names.
#[pyfunction]
fn compress_schema(json: &str, key: Option<&str>, compression: Option<&str>) -> Result<String> {
    let (schema, compression) =
        (Schema::from_json(json.as_bytes())?, compression.map(str::parse).transpose()?);
    Ok(match (key, compression) {
        (Some(key), _) => schema.with_compression(key, compression)?,
        (None, Some(compression)) => schema.with_images_compressed(compression)?,
        (None, None) => schema,
    }
    .to_json())
}

#[pyfunction]
fn remove(name: &Bound<'_, PyAny>) -> Result<()> {
    crate::remove(convert::location(name)?)
}

#[pyfunction]
fn list_buffers() -> Result<Vec<String>> {
    crate::list_buffers()
}

// `Shared` and the borrowing of arrays rely on the GIL.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::host::set_default(Arc::new(threads::Interpreter::default()));
    crate::formats::offer_reader(tree::read_path);
    crate::formats::lerobot::export::offer_writer(lerobot::start_writer);
    crate::cli::view::offer_viewer(view::show);
    forks::initialise_libraries(module.py())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<batches::PyBatches>()?;
    module.add_class::<batches::Prefetch>()?;
    module.add_class::<buffer::PyBuffer>()?;
    module.add_class::<mix::PyMix>()?;
    module.add_class::<sampler::PyLease>()?;
    module.add_class::<sampler::PySampler>()?;
    module.add_class::<store::PyRecorder>()?;
    module.add_class::<store::PySnapshotter>()?;
    module.add_class::<threads::Stop>()?;
    module.add_class::<named::NamedItems>()?;
    module.add_class::<writer::PyVectorWriter>()?;
    module.add_class::<writer::PyWriter>()?;
    module.add_function(wrap_pyfunction!(callbacks::set_callbacks, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::checked_priorities, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::decode_frames, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::draw_coded, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::draw_from_groups, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::join_shard_rows, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::merge_shard_draws, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::pidfd_open, module)?)?;
    module.add_function(wrap_pyfunction!(adapters::read_coded, module)?)?;
    module.add_function(wrap_pyfunction!(check_schema, module)?)?;
    module.add_function(wrap_pyfunction!(compress_schema, module)?)?;
    module.add_function(wrap_pyfunction!(formats::append, module)?)?;
    module.add_function(wrap_pyfunction!(formats::export, module)?)?;
    module.add_function(wrap_pyfunction!(formats::load, module)?)?;
    module.add_function(wrap_pyfunction!(formats::read_tianshou, module)?)?;
    module.add_function(wrap_pyfunction!(list_buffers, module)?)?;
    module.add_function(wrap_pyfunction!(remove, module)?)?;
    module.add_function(wrap_pyfunction!(replace::make_folder, module)?)?;
    module.add_function(wrap_pyfunction!(replace::replace_file, module)?)?;
    module.add_function(wrap_pyfunction!(store::check_metadata, module)?)?;
    module.add_function(wrap_pyfunction!(store::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(store::save, module)?)?;
    module.add_function(wrap_pyfunction!(targets::discounted_returns, module)?)?;
    module.add_function(wrap_pyfunction!(targets::gae, module)?)?;
    Ok(())
}
