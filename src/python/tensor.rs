//! PyTorch's tensors and JAX's arrays on their way in, without running any Python code.
//!
//! PyTorch lends a tensor through DLPack's table of C functions. JAX has no such table, and its
//! `__dlpack__` is Python code that takes three times as long as its buffer protocol, so that is used.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::dlpack_device;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyMemoryView};

use super::Object;
use super::exit::protect_thread;
use crate::DType;
use crate::batch::Shape;

/// What an object turned out to be.
pub(super) enum Tensor<'a, 'py> {
    /// Elements in row-major order, which stay while the tensor is referred to and not resized.
    Lent(DType, Shape, &'a [u8]),
    /// A NumPy array over its memory.
    Viewed(Object<'py>),
    OnDevice,
    /// No tensor, or one that Python must convert.
    Other,
}

/// `torch.Tensor` itself. A subclass may stand for other values than its memory has.
struct Torch {
    class: Py<PyAny>,
    exchange: Option<ExchangeApi>,
    is_neg: Py<PyAny>,
}

// SAFETY: DLPack's table is constant, and lives as long as the process.
unsafe impl Send for Torch {}
// SAFETY: as above.
unsafe impl Sync for Torch {}

struct Jax {
    class: Py<PyAny>,
    as_array: Py<PyAny>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();
static JAX: OnceLock<Jax> = OnceLock::new();

/// Looks at an object that is no plain array. Whatever fails here is left to Python, which says why.
pub(super) fn find<'a, 'py>(object: &'a Object<'py>) -> Tensor<'a, 'py> {
    protect_thread();
    let is_of = |class: &Py<PyAny>| object.get_type_ptr().addr() == class.as_ptr().addr();
    if let Some(torch) = TORCH.get().filter(|torch| is_of(&torch.class)) {
        if let Some(lent) = torch.lend(object) {
            return lent;
        }
    } else if let Some(jax) = JAX.get().filter(|jax| is_of(&jax.class)) {
        return jax.view(object).unwrap_or(Tensor::Other);
    } else if learn_class(object).unwrap_or(false) {
        return find(object);
    }
    match object.getattr_opt("is_cpu") {
        Ok(Some(is_cpu)) if is_cpu.is(PyBool::new(object.py(), false)) => Tensor::OnDevice,
        _ => Tensor::Other,
    }
}

/// Whether this is the first object of one of the two classes. Neither library is imported for it.
fn learn_class(object: &Object<'_>) -> PyResult<bool> {
    let class = object.get_type();
    let (name, module) = (class.name()?, || class.module().map(|it| it.to_string()));
    if name == "Tensor" && TORCH.get().is_none() && module()? == "torch" {
        let (exchange, is_neg) =
            (ExchangeApi::from_object(object.as_borrowed())?, class.getattr("is_neg")?.unbind());
        return Ok(TORCH.set(Torch { class: class.into_any().unbind(), exchange, is_neg }).is_ok());
    }
    if name == "ArrayImpl" && JAX.get().is_none() && module()?.starts_with("jaxlib") {
        let as_array = object.py().import("numpy")?.getattr("asarray")?.unbind();
        return Ok(JAX.set(Jax { class: class.into_any().unbind(), as_array }).is_ok());
    }
    Ok(false)
}

impl Torch {
    fn lend<'a, 'py>(&self, object: &'a Object<'py>) -> Option<Tensor<'a, 'py>> {
        let read = |tensor: &DLTensor, _stream| {
            // SAFETY: torch has just described a live tensor, whose memory stays while `object`
            // lives. `cpu_bytes` refuses another device, gaps between elements, and a null address.
            let (shape, bytes) =
                unsafe { (tensor.shape().ok()?, &*std::ptr::from_ref(tensor.cpu_bytes().ok()?)) };
            let shape = shape.iter().map(|&length| length as usize).collect();
            Some((dtype_of(tensor.dtype)?, shape, bytes))
        };
        let (dtype, shape, bytes) =
            self.exchange.as_ref()?.with_tensor_view_no_sync(object.as_borrowed(), read).ok()??;
        // torch may negate a view by a flag alone, of which DLPack knows nothing.
        let is_negated = dtype != DType::Bool
            && self.is_neg.bind(object.py()).call1((object,)).ok()?.is_truthy().ok()?;
        (!is_negated).then_some(Tensor::Lent(dtype, shape, bytes))
    }
}

impl Jax {
    fn view<'a, 'py>(&self, object: &Object<'py>) -> PyResult<Tensor<'a, 'py>> {
        match PyMemoryView::from(object) {
            Ok(memory) => self.as_array.bind(object.py()).call1((memory,)).map(Tensor::Viewed),
            // Not `platform()`, which crashes on an array that was donated or deleted.
            Err(_) => Ok(match dlpack_device(object.as_borrowed())?.device_type {
                DLDeviceType::CPU => Tensor::Other,
                _ => Tensor::OnDevice,
            }),
        }
    }
}

fn dtype_of(DLDataType { code, bits, lanes }: DLDataType) -> Option<DType> {
    use DLDataTypeCode as Code;
    Some(match (code, bits) {
        _ if lanes != 1 => return None,
        (Code::BOOL, 8) => DType::Bool,
        (Code::UINT, 8) => DType::U8,
        (Code::UINT, 16) => DType::U16,
        (Code::UINT, 32) => DType::U32,
        (Code::UINT, 64) => DType::U64,
        (Code::INT, 8) => DType::I8,
        (Code::INT, 16) => DType::I16,
        (Code::INT, 32) => DType::I32,
        (Code::INT, 64) => DType::I64,
        (Code::BFLOAT, 16) => DType::BF16,
        (Code::FLOAT, 16) => DType::F16,
        (Code::FLOAT, 32) => DType::F32,
        (Code::FLOAT, 64) => DType::F64,
        _ => return None,
    })
}

/// Has `dlpark` make what it makes on first use. `forks` says why.
pub(super) fn initialise(py: Python<'_>) -> PyResult<()> {
    ExchangeApi::from_object(py.None().bind(py).as_borrowed()).map(drop)
}
