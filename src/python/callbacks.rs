//! The Python code that Rust calls. The package passes it in when it is imported.

use std::sync::OnceLock;

use pyo3::prelude::*;

use super::exit::protect_thread;

/// Each member is described where it is defined; `stepring/__init__.py` says where that is.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(super) struct Callbacks {
    pub batch_class: Py<PyAny>,
    pub wrap_ragged: Py<PyAny>,
    pub varying_rows: Py<PyAny>,
    pub varying_parts: Py<PyAny>,
    /// Has each class of exception as an attribute.
    pub errors: Py<PyAny>,
    pub warn: Py<PyAny>,
    pub is_only_thread: Py<PyAny>,
    pub plain: Py<PyAny>,
    pub from_devices: Py<PyAny>,
    pub bfloat16: Py<PyAny>,
    pub shared_array: Py<PyAny>,
    pub members: Py<PyAny>,
    pub columns: Py<PyAny>,
    pub final_obs: Py<PyAny>,
    pub without_gaps: Py<PyAny>,
    pub start_lerobot: Py<PyAny>,
    pub view: Py<PyAny>,
    pub read_path: Py<PyAny>,
}

static CALLBACKS: OnceLock<Callbacks> = OnceLock::new();

#[pyfunction]
pub(super) fn set_callbacks(callbacks: Callbacks) {
    CALLBACKS.get_or_init(|| callbacks);
}

/// The callbacks. It also prepares this thread for running Python code under Rust frames.
#[inline]
pub(super) fn callbacks() -> &'static Callbacks {
    protect_thread();
    CALLBACKS.get().expect("importing stepring sets the callbacks")
}
