//! NumPy arrays in and out, without copies.
#![allow(unsafe_code)]

use std::cell::{OnceCell, RefCell};
use std::ffi::c_int;
use std::ptr;

use numpy::npyffi::{
    self, NPY_ARRAY_BEHAVED, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyType};
use smallvec::SmallVec;

use super::callbacks::callbacks;
use super::exit::protect_thread;
use super::forks::Cached;
use super::tensor::{self, Tensor};
use crate::batch::{Bytes, Shape};
use crate::error::bail;
use crate::{Column, DType, Result, Value};

/// The type of NumPy's elements, if it is one of ours, in native byte order.
#[inline(always)]
fn dtype_of(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    // NumPy's type numbers, on a system whose `long` has 64 bits.
    const NUMBERS: [DType; 13] = [Bool, I8, U8, I16, U16, I32, U32, I64, U64, I64, U64, F32, F64];
    const _: () = assert!(size_of::<std::ffi::c_long>() == 8);
    let dtype = match descr.num() {
        18 => DType::Bytes(descr.itemsize().try_into().ok().filter(|&width| width > 0)?),
        23 => F16,
        256.. if is_bfloat16(descr) => DType::BF16,
        number => *NUMBERS.get(number as usize)?,
    };
    (descr.is_native_byteorder() != Some(false)).then_some(dtype)
}

/// NumPy numbers the types of other packages as they are imported, so this one is told by name.
#[cold]
fn is_bfloat16(descr: &Bound<'_, PyArrayDescr>) -> bool {
    descr.itemsize() == 2 && descr.typeobj().name().is_ok_and(|name| name == "bfloat16")
}

/// An array's type, shape and bytes, for as long as the object that has them is referred to.
pub(super) type ArrayParts<'a> = (DType, &'a [usize], Bytes<'a>);

/// The classes that a value is told by, without a walk through their bases.
struct Classes {
    array: usize,
    /// NumPy's scalars, the usual ones first.
    scalars: Vec<(usize, DType)>,
}

impl Classes {
    #[inline(always)]
    fn get(py: Python<'_>) -> Option<&'static Self> {
        static CLASSES: Cached<Classes> = Cached::new();
        CLASSES.get(py, || Self::find(py)).ok()
    }

    #[cold]
    fn find(py: Python<'_>) -> PyResult<Self> {
        protect_thread();
        let scalars = "?fdlBihHILbeqQ".chars().filter_map(|code| {
            let descr = PyArrayDescr::new(py, code).ok()?;
            Some((descr.typeobj().as_ptr().addr(), dtype_of(&descr)?))
        });
        let array = py.import("numpy")?.getattr("ndarray")?.as_ptr().addr();
        Ok(Self { array, scalars: scalars.collect() })
    }
}

/// The parts of a scalar or an array that needs no conversion.
#[inline(always)]
pub(super) fn parts<'a>(object: &'a Bound<'_, PyAny>) -> Option<ArrayParts<'a>> {
    let (classes, class) = (Classes::get(object.py())?, object.get_type_ptr().addr());
    let owned =
        |dtype, bytes: [u8; 8]| Some((dtype, &[][..], Bytes::Owned(SmallVec::from_slice(&bytes))));
    let (dtype, shape, data, len) = if class == classes.array {
        // SAFETY: its class is `ndarray`.
        contiguous(unsafe { object.cast_unchecked() })?
    } else if object.is_exact_instance_of::<PyBool>() {
        let is_true = object.is(PyBool::new(object.py(), true));
        return Some((DType::Bool, &[], Bytes::Borrowed(if is_true { &[1] } else { &[0] })));
    } else if object.is_exact_instance_of::<PyFloat>() {
        return owned(DType::F64, object.extract::<f64>().ok()?.to_ne_bytes());
    } else if object.is_exact_instance_of::<PyInt>() {
        return owned(DType::I64, object.extract::<i64>().ok()?.to_ne_bytes());
    } else {
        let &(_, dtype) = classes.scalars.iter().find(|scalar| scalar.0 == class)?;
        // By NumPy's ABI, a scalar's value follows the object's header.
        (dtype, &[][..], object.as_ptr().wrapping_add(1).cast(), dtype.size())
    };
    // SAFETY: these are the object's bytes, and NumPy does not move those of an array that others
    // refer to.
    Some((dtype, shape, Bytes::Borrowed(unsafe { std::slice::from_raw_parts(data, len) })))
}

/// The type, shape, start and size of an array that needs no conversion.
#[inline(always)]
fn contiguous<'a>(
    array: &'a Bound<'_, PyUntypedArray>,
) -> Option<(DType, &'a [usize], *mut u8, usize)> {
    // SAFETY: the pointer is that of a live array, which owns a reference to its descriptor.
    let (data, descr) = unsafe {
        let fields = &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        (fields.data, Borrowed::from_ptr(array.py(), fields.descr.cast()).cast_unchecked())
    };
    let dtype = dtype_of(&descr).filter(|_| array.is_c_contiguous())?;
    let len = array.shape().iter().product::<usize>() * dtype.size();
    Some((dtype, array.shape(), if len == 0 { ptr::dangling_mut() } else { data.cast() }, len))
}

/// Keeps alive the objects that one call's values borrow from.
pub(super) struct Loans<'py> {
    kept: RefCell<SmallVec<[Bound<'py, PyAny>; 8]>>,
    /// A write's arguments. Once one value proves to lie on a GPU, all that do are fetched together.
    arguments: &'py [Option<&'py Bound<'py, PyAny>>],
    fetched: OnceCell<Bound<'py, PyDict>>,
}

impl<'py> Loans<'py> {
    #[inline]
    pub fn new() -> Self {
        Self::of(&[])
    }

    #[inline]
    pub fn of(arguments: &'py [Option<&'py Bound<'py, PyAny>>]) -> Self {
        Self { kept: RefCell::default(), arguments, fetched: OnceCell::new() }
    }

    /// Any array, list, scalar or tensor. An error names `key`.
    pub fn value(&self, object: &Bound<'py, PyAny>, key: &str) -> Result<Value<'_>> {
        if let Some(value) = self.keep(object) {
            return Ok(value);
        }
        let on_host = match tensor::find(object) {
            Tensor::Lent(dtype, shape, bytes) => {
                return Ok(Value::array(dtype, shape, self.borrow(object, bytes)));
            }
            Tensor::Viewed(array) => Some(array),
            Tensor::OnDevice => self.fetched(object)?,
            Tensor::Other => None,
        };
        if let Some(on_host) = on_host {
            return self.value(&on_host, key);
        }
        let plain = callbacks().plain.bind(object.py());
        let array = plain.call1((object, key))?;
        match self.keep(&array) {
            Some(value) => Ok(value),
            None => {
                bail!(Schema, "{key:?} is of a type that cannot be stored; give numbers or bytes")
            }
        }
    }

    fn keep(&self, object: &Bound<'py, PyAny>) -> Option<Value<'_>> {
        let (dtype, shape, bytes) = parts(object)?;
        let bytes = match bytes {
            Bytes::Owned(bytes) => Bytes::Owned(bytes),
            Bytes::Borrowed(bytes) => self.borrow(object, bytes),
        };
        Some(Value::array(dtype, Shape::from_slice(shape), bytes))
    }

    /// `bytes` must be those of `object`.
    fn borrow(&self, object: &Bound<'py, PyAny>, bytes: &[u8]) -> Bytes<'_> {
        self.kept.borrow_mut().push(object.clone());
        // SAFETY: we now refer to their object for as long as the result lives.
        Bytes::Borrowed(unsafe { &*ptr::from_ref(bytes) })
    }

    /// The copy in main memory of an array that is among the arguments.
    #[cold]
    fn fetched(&self, object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        if self.fetched.get().is_none() && !self.arguments.is_empty() {
            let copies = callbacks().from_devices.bind(object.py()).call1((self.arguments,))?;
            let _ = self.fetched.set(copies.cast_into()?);
        }
        let pair = self.fetched.get().map(|copies| copies.get_item(object.as_ptr().addr()));
        pair.transpose()?.flatten().map(|pair| pair.get_item(1)).transpose()
    }
}

/// An array that a batch can be gathered into, with or without the GIL.
pub(super) struct OutArray {
    pub dtype: DType,
    pub shape: Shape,
    pub array: Py<PyUntypedArray>,
    address: usize,
    len: usize,
}

impl OutArray {
    pub fn new(object: &Bound<'_, PyAny>) -> Option<Self> {
        let array = object.cast::<PyUntypedArray>().ok()?;
        let (dtype, shape, data, len) = contiguous(array)?;
        // SAFETY: the pointer is that of a live array.
        let flags = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags };
        let (array, address) = (array.clone().unbind(), data.expose_provenance());
        (flags & NPY_ARRAY_WRITEABLE != 0).then_some(Self {
            dtype,
            shape: shape.into(),
            array,
            address,
            len,
        })
    }

    /// For an array of [`from_column`]: whether nobody else refers to it or to its memory, even
    /// weakly, and its type, shape and flags are still those that it was made with.
    #[inline]
    fn is_unused(&self, py: Python<'_>) -> bool {
        let array = self.array.bind(py);
        // SAFETY: the pointer is that of a live array, which owns a reference to its base.
        let is_alone = unsafe {
            let fields = &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
            ffi::Py_REFCNT(array.as_ptr()) == 1
                && fields.weakreflist.is_null()
                && fields.flags & NPY_ARRAY_BEHAVED == NPY_ARRAY_BEHAVED
                && !fields.base.is_null()
                && ffi::Py_REFCNT(fields.base) == 1
        };
        is_alone
            && contiguous(array).is_some_and(|(dtype, shape, data, _)| {
                (dtype, data.addr()) == (self.dtype, self.address) && shape.iter().eq(&self.shape)
            })
    }
}

/// OutArrays of which no two overlap.
#[derive(Default)]
pub(super) struct OutArrays(Vec<OutArray>);

impl OutArrays {
    /// Hands regular columns over to NumPy, each with the descriptor of its type.
    pub fn of_columns<'py>(
        columns: impl Iterator<Item = (Bound<'py, PyArrayDescr>, Column)>,
    ) -> PyResult<Self> {
        let array = |(descr, column)| {
            let array = OutArray::new(&from_column(descr, column, true)?);
            Ok(array.expect("a new array is writable and contiguous"))
        };
        columns.map(array).collect::<PyResult<_>>().map(Self)
    }

    pub fn objects<'py>(&self, py: Python<'py>) -> impl Iterator<Item = Bound<'py, PyAny>> {
        self.0.iter().map(move |it| it.array.bind(py).clone().into_any())
    }

    /// For arrays of [`Self::of_columns`]: whether filling them again would go unseen.
    #[inline]
    pub fn are_unused(&self, py: Python<'_>) -> bool {
        self.0.iter().all(|it| it.is_unused(py))
    }

    /// Adds one and gives its position, unless it overlaps another.
    pub fn push(&mut self, new: OutArray) -> Option<usize> {
        let overlaps = |old: &OutArray| {
            old.address.max(new.address) < (old.address + old.len).min(new.address + new.len)
        };
        (!self.0.iter().any(overlaps)).then(|| self.0.push(new)).map(|()| self.0.len() - 1)
    }

    pub fn bytes_mut(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        let bytes = |target: &mut OutArray| {
            // SAFETY: these are the bytes of a writable array that we keep alive, that the caller
            // has handed over to be filled or no longer refers to, and that overlaps no other.
            unsafe {
                std::slice::from_raw_parts_mut(
                    ptr::with_exposed_provenance_mut(target.address),
                    target.len,
                )
            }
        };
        self.0.iter_mut().map(bytes).collect()
    }
}

impl std::ops::Index<usize> for OutArrays {
    type Output = OutArray;

    fn index(&self, at: usize) -> &OutArray {
        &self.0[at]
    }
}

/// A new instance of a class that derives from `object` in Python, with one attribute. None of the
/// class's own code runs.
#[inline]
pub(super) fn instance_with<'py>(
    class: &Bound<'py, PyType>,
    name: &Bound<'py, PyString>,
    value: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: these calls are what `object.__new__` and `object.__setattr__` do, on live objects.
    unsafe {
        let instance = ffi::PyType_GenericAlloc(class.as_type_ptr(), 0);
        let instance = Bound::from_owned_ptr_or_err(class.py(), instance)?;
        match ffi::PyObject_GenericSetAttr(instance.as_ptr(), name.as_ptr(), value.as_ptr()) {
            0 => Ok(instance),
            _ => Err(PyErr::fetch(class.py())),
        }
    }
}

/// Owns what an array points at.
#[pyclass(frozen, module = "stepring._core")]
struct Memory(#[allow(dead_code, reason = "it is only kept")] MemoryOwner);

#[allow(dead_code, reason = "it is only kept")]
enum MemoryOwner {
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
        DType::BF16 => callbacks().bfloat16.bind(py).call0()?.cast_into()?,
        other => PyArrayDescr::new(py, other.to_string())?,
    })
}

/// Hands a regular column over to NumPy. `descr` must be that of its type.
pub(super) fn from_column<'py>(
    descr: Bound<'py, PyArrayDescr>,
    mut column: Column,
    writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    assert_eq!((dtype_of(&descr), column.offsets()), (Some(column.dtype()), None));
    let (data, shape) = (column.bytes_mut().as_mut_ptr(), Shape::from_slice(column.shape()));
    let flags = if writable { NPY_ARRAY_WRITEABLE } else { 0 };
    // SAFETY: the column has that type and shape, and its heap block stays where it is.
    unsafe { wrap(descr, &shape, None, data, flags, MemoryOwner::Column(column)) }
}

/// A read-only array over rows that a lease has pinned. It keeps the segment mapped. What cannot be
/// viewed goes to `from_copy`.
pub(super) fn from_lease<'py>(
    py: Python<'py>,
    lease: &crate::Lease,
    item: usize,
    output: &crate::sample::OutputColumn,
    from_copy: impl FnOnce(Bound<'py, PyArrayDescr>, Column) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let descr = descr(py, output.dtype)?;
    match lease.value(item, output)? {
        crate::sample::Leased::Copied(column) => from_copy(descr, column),
        crate::sample::Leased::InPlace { bytes, shape, strides } => {
            let owner = MemoryOwner::Segment(lease.lanes().clone());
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
    owner: MemoryOwner,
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
