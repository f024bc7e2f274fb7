//! NumPy arrays in and out, without copies. All of the bindings' `unsafe` is here.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyFloat, PyInt};
use smallvec::SmallVec;

use super::exit::in_python;
use crate::batch::{Bytes, Shape};
use crate::error::bail;
use crate::{Column, DType, Result, Value};

/// The type of NumPy's elements, if it is one of ours, in native byte order.
#[inline]
fn dtype_of(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    // NumPy's type numbers, on a system whose `long` has 64 bits.
    const NUMBERS: [DType; 13] = [Bool, I8, U8, I16, U16, I32, U32, I64, U64, I64, U64, F32, F64];
    const _: () = assert!(size_of::<std::ffi::c_long>() == 8);
    let dtype = match descr.num() {
        18 => DType::Bytes(descr.itemsize().try_into().ok().filter(|&width| width > 0)?),
        23 => F16,
        number => *NUMBERS.get(number as usize)?,
    };
    (descr.is_native_byteorder() != Some(false)).then_some(dtype)
}

/// Keeps alive the arrays that one call's values borrow from.
pub(super) struct Loans<'py>(RefCell<SmallVec<[Bound<'py, PyUntypedArray>; 8]>>);

impl<'py> Loans<'py> {
    #[inline]
    pub fn new() -> Self {
        Self(RefCell::new(SmallVec::new()))
    }

    /// Any array, list, scalar or tensor. An error names `key`.
    #[inline]
    pub fn value(&self, object: &Bound<'py, PyAny>, key: &str) -> Result<Value<'_>> {
        self.direct(object).map_or_else(|| self.converted(object, key), Ok)
    }

    #[cold]
    fn converted(&self, object: &Bound<'py, PyAny>, key: &str) -> Result<Value<'_>> {
        static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let plain = PLAIN.import(object.py(), "stepring._arrays", "plain")?;
        let array = in_python(object.py(), || plain.call1((object, key)))?;
        match self.direct(&array) {
            Some(value) => Ok(value),
            None => {
                bail!(Schema, "{key:?} is of a type that cannot be stored; give numbers or bytes")
            }
        }
    }

    #[inline]
    fn direct(&self, object: &Bound<'py, PyAny>) -> Option<Value<'_>> {
        if let Ok(flag) = object.cast_exact::<PyBool>() {
            Some(flag.is_true().into())
        } else if let Ok(float) = object.cast_exact::<PyFloat>() {
            Some(float.value().into())
        } else if object.is_exact_instance_of::<PyInt>() {
            object.extract::<i64>().ok().map(Into::into)
        } else if let Ok(array) = object.cast::<PyUntypedArray>() {
            let (dtype, shape, data, len) = contiguous(array)?;
            self.0.borrow_mut().push(array.clone());
            // SAFETY: these are the array's bytes. We hold a reference to it for as long as the
            // result lives, and NumPy does not move the data of an array that others refer to.
            let bytes = unsafe { std::slice::from_raw_parts(data, len) };
            Some(Value { dtype, shape, bytes: Bytes::Borrowed(bytes) })
        } else {
            scalar(object)
        }
    }
}

/// The type, shape, start and size of an array that needs no conversion.
#[inline]
fn contiguous(array: &Bound<'_, PyUntypedArray>) -> Option<(DType, Shape, *mut u8, usize)> {
    let dtype = dtype_of(&array.dtype()).filter(|_| array.is_c_contiguous())?;
    let shape: Shape = array.shape().iter().copied().collect();
    let len = shape.iter().product::<usize>() * dtype.size();
    // SAFETY: the pointer is that of a live array.
    let data = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
    Some((dtype, shape, if len == 0 { ptr::dangling_mut() } else { data.cast() }, len))
}

fn scalar(object: &Bound<'_, PyAny>) -> Option<Value<'static>> {
    let (py, pointer) = (object.py(), object.as_ptr());
    // SAFETY: the object is live, and is checked to be a NumPy scalar before it is used as one.
    // A number of one of our types has at most the 8 bytes that it is copied into.
    unsafe {
        let generic = npyffi::get_type_object(py, NpyTypes::PyGenericArrType_Type);
        if pyo3::ffi::PyObject_TypeCheck(pointer, generic) == 0 {
            return None;
        }
        let descr = PY_ARRAY_API.PyArray_DescrFromScalar(py, pointer);
        let descr = Bound::from_owned_ptr_or_err(py, descr.cast()).ok()?;
        let dtype = dtype_of(descr.cast_unchecked()).filter(|dtype| dtype.is_number())?;
        let mut bits = 0_u64;
        PY_ARRAY_API.PyArray_ScalarAsCtype(py, pointer, (&raw mut bits).cast());
        let bytes = Bytes::Owned(SmallVec::from_slice(&bits.to_ne_bytes()[..dtype.size()]));
        Some(Value { dtype, shape: Shape::new(), bytes })
    }
}

/// A caller's array that a batch can be gathered into, with or without the GIL.
pub(super) struct Target {
    pub dtype: DType,
    pub shape: Shape,
    pub array: Py<PyUntypedArray>,
    address: usize,
    len: usize,
}

impl Target {
    pub fn new(object: &Bound<'_, PyAny>) -> Option<Self> {
        let array = object.cast::<PyUntypedArray>().ok()?;
        let (dtype, shape, data, len) = contiguous(array)?;
        // SAFETY: the pointer is that of a live array.
        let flags = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags };
        let (array, address) = (array.clone().unbind(), data.expose_provenance());
        (flags & NPY_ARRAY_WRITEABLE != 0).then_some(Self { dtype, shape, array, address, len })
    }

    /// Targets may overlap, so use one at a time.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let data = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: these are the bytes of a writable array that we keep alive, and that the caller
        // has handed over to be filled.
        unsafe { std::slice::from_raw_parts_mut(data, self.len) }
    }
}

/// Owns what an array points at.
#[pyclass(frozen, module = "stepring._core")]
struct Memory(#[allow(dead_code, reason = "it is only kept")] Owner);

#[allow(dead_code, reason = "it is only kept")]
enum Owner {
    Column(Column),
    Segment(std::sync::Arc<crate::lane::Lanes>),
}

pub(super) fn descr(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    Ok(match dtype {
        DType::Bool => numpy::dtype::<bool>(py),
        DType::U8 => numpy::dtype::<u8>(py),
        DType::I64 => numpy::dtype::<i64>(py),
        DType::F32 => numpy::dtype::<f32>(py),
        DType::F64 => numpy::dtype::<f64>(py),
        other => PyArrayDescr::new(py, other.to_string())?,
    })
}

/// Hands a column over to NumPy. `descr` must be that of its type.
pub(super) fn from_column<'py>(
    descr: Bound<'py, PyArrayDescr>,
    mut column: Column,
    writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    assert_eq!(dtype_of(&descr), Some(column.dtype()));
    let (data, shape) = (column.bytes_mut().as_mut_ptr(), Shape::from_slice(column.shape()));
    let flags = if writable { NPY_ARRAY_WRITEABLE } else { 0 };
    // SAFETY: the column has that type and shape, and its heap block stays where it is.
    unsafe { wrap(descr, &shape, None, data, flags, Owner::Column(column)) }
}

/// A read-only array over rows that a lease has pinned. It keeps the segment mapped.
pub(super) fn from_lease<'py>(
    py: Python<'py>,
    lease: &crate::Lease,
    item: usize,
    output: &crate::sample::Output,
) -> PyResult<Bound<'py, PyAny>> {
    let descr = descr(py, output.dtype)?;
    match lease.value(item, output)? {
        crate::sample::Leased::Copied(column) => from_column(descr, column, false),
        crate::sample::Leased::InPlace { bytes, shape, strides } => {
            let owner = Owner::Segment(lease.lanes().clone());
            // SAFETY: the shape and strides stay within `bytes`, which lie in the owner's map.
            unsafe { wrap(descr, &shape, Some(&strides), bytes.as_ptr().cast_mut(), 0, owner) }
        }
    }
}

/// # Safety
/// Every element that `shape` and `strides` reach from `data` stays valid while `owner` lives.
unsafe fn wrap<'py>(
    descr: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    strides: Option<&[usize]>,
    data: *mut u8,
    flags: c_int,
    owner: Owner,
) -> PyResult<Bound<'py, PyAny>> {
    let py = descr.py();
    let owner = Bound::new(py, Memory(owner))?;
    let axes = |axes: &[usize]| axes.as_ptr().cast::<npy_intp>().cast_mut();
    // SAFETY: the caller vouches for the memory. NumPy only reads the axes, and takes over the
    // references to the descriptor and the owner.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descr.into_dtype_ptr(),
            shape.len() as c_int,
            axes(shape),
            strides.map_or(ptr::null_mut(), axes),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr());
        Ok(array)
    }
}
