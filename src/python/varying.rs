//! Text and `Ragged`, on their way in and out.

use numpy::{PyArray1, PyArrayDescr, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use super::Object;
use super::array::{self, Loans};
use super::callbacks::callbacks;
use crate::batch::{Bytes, Shape, memory};
use crate::error::bail;
use crate::sample::flat_ids;
use crate::write::CallValues;
use crate::{Column, DType, Result, Value};

/// Sets the field at `at`, which varies in length, from the value of one row or of many.
pub(super) fn put<'a, 'py>(
    call: &mut CallValues<'_, 'a>,
    loans: &'a Loans<'py>,
    at: usize,
    object: &Object<'py>,
    key: &str,
) -> Result<()> {
    let dtype = call.fields.field(at).dtype;
    if call.is_one_row() {
        return call.set(at, item(loans, object, dtype, key)?);
    }
    let rows = callbacks().varying_rows.bind(object.py()).call1((object, key))?;
    match rows.cast::<PyList>() {
        Ok(rows) => call.set_items(at, rows.iter().map(|row| item(loans, &row, dtype, key))),
        Err(_) => call.set(at, column(loans, &rows, key)?),
    }
}

/// One row's value for a field of `dtype`.
fn item<'a, 'py>(
    loans: &'a Loans<'py>,
    object: &Object<'py>,
    dtype: DType,
    key: &str,
) -> Result<Value<'a>> {
    let given = match (object.cast::<PyString>(), object.cast::<PyBytes>()) {
        (Ok(text), _) => utf8(text, key)?,
        (_, Ok(bytes)) if matches!(dtype, DType::Str | DType::U8) => bytes.as_bytes(),
        _ => return loans.value(object, key),
    };
    let bytes = Bytes::Owned(memory::collect(given.iter().copied())?.into());
    if dtype == DType::U8 && !object.is_instance_of::<PyString>() {
        return Ok(Value::array(dtype, Shape::from_slice(&[given.len()]), bytes));
    }
    Value::of_items(DType::Str, &[], 0, std::iter::once(given.len()), bytes)
}

fn utf8<'t>(text: &'t Bound<'_, PyString>, key: &str) -> Result<&'t [u8]> {
    match text.to_str() {
        Ok(text) => Ok(text.as_bytes()),
        Err(_) => {
            bail!(Schema, "a value of {key:?} has a surrogate, which UTF-8 lacks; replace it")
        }
    }
}

/// A column as a batch holds it: a `Ragged`, an object array of text, or a regular array.
pub(super) fn column<'a, 'py>(
    loans: &'a Loans<'py>,
    object: &Object<'py>,
    key: &str,
) -> Result<Value<'a>> {
    let parts = callbacks().varying_parts.bind(object.py()).call1((object,))?;
    let Some((values, offsets, shape)) = parts.extract::<Option<(Object, Object, Vec<_>)>>()?
    else {
        return loans.value(object, key);
    };
    if !offsets.is_none() {
        let offsets = loans.value(&offsets, key)?;
        return (loans.value(&values, key)?.divided(&flat_ids(&offsets)?, &shape))
            .map_err(|error| crate::Error::Schema(format!("{key:?}: {error}")));
    }
    let texts: Vec<Bound<'py, PyString>> = values.extract()?;
    let texts = texts.iter().map(|text| utf8(text, key)).collect::<Result<Vec<_>>>()?;
    let sizes = texts.iter().map(|text| text.len());
    Value::of_items(DType::Str, &shape, 0, sizes, Bytes::Owned(texts.concat().into()))
}

/// Hands any column over to Python. One item that varies in length is an array or a `str`.
pub(super) fn from_column<'py>(
    descr: Bound<'py, PyArrayDescr>,
    column: Column,
    writable: bool,
) -> PyResult<Object<'py>> {
    let Some(offsets) = column.offsets() else {
        return array::from_column(descr, column, writable);
    };
    let (py, shape) = (descr.py(), column.shape());
    let shape = Shape::from_slice(&shape[..shape.len() - column.entry_axes().unwrap_or(0)]);
    if column.dtype() == DType::Str {
        let text = |item| Ok(PyString::new(py, column.text(item)?).into_any());
        if shape.is_empty() {
            return text(0);
        }
        let texts = (0..offsets.len() - 1).map(|item| text(item).map(Bound::unbind));
        let texts = PyArray1::from_vec(py, texts.collect::<PyResult<_>>()?);
        return Ok(texts.reshape(&shape[..])?.into_any());
    }
    let offsets = array::from_column(numpy::dtype::<i64>(py), Column::new(offsets)?, writable)?;
    let values = array::from_column(descr, column.into_entries(), writable)?;
    if shape.is_empty() {
        return Ok(values);
    }
    callbacks().wrap_ragged.bind(py).call1((values, offsets, PyTuple::new(py, shape)?))
}
