//! Keeping a fork from copying something that another thread has half initialised.
//!
//! A `PyOnceLock` is held while its thread waits for the GIL, and so is the lock of a module that is
//! being imported. A child forked at that moment waits for ever at its first use of either. So our
//! own values are kept in [`Cached`], and those of our libraries are all made on import.

use std::sync::OnceLock;

use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PySequence};
use rust_hdf5::format::messages::filter::{FilterPipeline, apply_filters};

use super::array;
use crate::{Column, DType};

/// A value that is made on first use, under no lock. Two threads may both make it, and one is kept.
pub(super) struct Cached<T>(OnceLock<T>);

impl<T> Cached<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline(always)]
    pub fn get(&self, _attached: Python<'_>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
        if let Some(value) = self.0.get() {
            return Ok(value);
        }
        let value = make()?;
        // Nothing here lets go of the GIL, which a fork needs.
        Ok(self.0.get_or_init(|| value))
    }
}

/// Uses, once, each part of PyO3, NumPy and the HDF5 library that initialises itself on first use.
pub(super) fn initialise_libraries(py: Python<'_>) -> PyResult<()> {
    crate::segment::Generation::now();
    super::tensor::initialise(py)?;
    let column = Column::zeros(DType::I64, &[1])?;
    let array = array::from_column(array::descr(py, DType::I64)?, column, true)?;
    PyArray1::from_vec(py, vec![true]).reshape([1])?;
    let _ = (array.cast::<PyUntypedArray>(), array.cast::<PyMapping>(), array.cast::<PySequence>());
    let _ = array.try_iter()?.size_hint();
    let class = array.get_type();
    let _ = (class.name(), class.qualname(), class.fully_qualified_name());
    std::path::Path::new("").into_pyobject(py)?.extract::<std::path::PathBuf>()?;
    array::descr(py, DType::Bytes(1))?.itemsize();
    numpy::dtype::<bool>(py).typeobj().call0()?.extract::<bool>()?;
    // A conversion that fails has values of its own to make.
    let _ = wrap_pyfunction!(super::check_schema, py)?.call1((0,));
    let _ = class.extract::<f64>().map_err(|error| error.to_string());
    // The shuffle filter looks at the processor once. Its one parameter is the size of an element.
    let mut shuffle = FilterPipeline::shuffle();
    shuffle.filters[0].cd_values = vec![4];
    let _ = apply_filters(&shuffle, &[0; 1024]);
    Ok(())
}
