//! A borrowed array of any type: what writers accept.

use std::ops::{Deref, Range};
use std::sync::Arc;

use ndarray::{ArrayBase, Dimension};
use smallvec::{SmallVec, smallvec};

use super::cast::{self, Number};
use super::{Column, Offsets, Shape, memory};
use crate::error::ensure;
use crate::host::Checkpoints;
use crate::{DType, Element, Error, Result};

/// Elements in row-major order and native byte order. A scalar needs no allocation.
#[derive(Clone, Debug)]
pub(crate) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    Owned(SmallVec<[u8; 16]>),
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl Bytes<'_> {
    /// Some of them. Those that are borrowed stay so.
    pub fn part(&self, range: Range<usize>) -> Self {
        match self {
            Self::Borrowed(bytes) => Self::Borrowed(&bytes[range]),
            Self::Owned(bytes) => Self::Owned(bytes[range].into()),
        }
    }

    /// These elements of type `from`, as `to`. An error names `key`.
    pub fn converted(&self, from: DType, to: DType, key: &str) -> Result<Bytes<'static>> {
        const AT_ONCE: usize = 1 << 16;
        let len = (self.len() / from.size()).saturating_mul(to.size());
        let mut out =
            if len <= 16 { smallvec![0; len] } else { memory::zeros_to_fill(len)?.into() };
        let (mut source, mut rest, mut checkpoints) = (&**self, &mut out[..], Checkpoints::new());
        // An empty list has no type of its own to object to.
        while !rest.is_empty() {
            let (piece, target);
            (piece, source) = source.split_at(source.len().min(AT_ONCE * from.size()));
            (target, rest) = rest.split_at_mut(rest.len().min(AT_ONCE * to.size()));
            cast::convert(from, piece, to, target).map_err(|what| {
                Error::Schema(format!(
                    "{key:?} is {to} and cannot hold {what}; convert the value, or widen the field"
                ))
            })?;
            checkpoints.after(piece.len() + target.len())?;
        }
        Ok(Bytes::Owned(out))
    }
}

/// An array on its way into a buffer: made `From` a scalar, a slice, an `ndarray`, a `str` or a
/// [`Column`].
#[derive(Clone, Debug)]
pub struct Value<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) bytes: Bytes<'a>,
    /// None unless its items vary in length. `shape` then leaves that axis out.
    pub(crate) offsets: Option<Arc<Offsets>>,
}

impl<'a> Value<'a> {
    /// An array of one shape, which `bytes` fill.
    #[inline]
    pub(crate) fn array(dtype: DType, shape: Shape, bytes: Bytes<'a>) -> Self {
        Self { dtype, shape, bytes, offsets: None }
    }

    /// Views `bytes` as an array, in row-major order and native byte order.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        ensure!(dtype != DType::Str, Schema, "text has no fixed size; make the value from a str");
        ensure!(
            dtype.size() > 0 && super::byte_count(dtype, shape) == Some(bytes.len()),
            Schema,
            "{} bytes do not make an array of {dtype} with shape {shape:?}",
            bytes.len()
        );
        Ok(Self::array(dtype, Shape::from_slice(shape), Bytes::Borrowed(bytes)))
    }

    /// The elements as `dtype`, borrowed if they are that already. An error names `key`.
    #[inline]
    pub(crate) fn into_dtype(self, dtype: DType, key: &str) -> Result<Bytes<'a>> {
        if self.dtype == dtype {
            Ok(self.bytes)
        } else {
            self.bytes.converted(self.dtype, dtype, key)
        }
    }

    /// A copy of one row of the first axis. An error names `key`.
    pub(crate) fn row(&self, row: usize, key: &str) -> Result<Value<'static>> {
        let rows = self.shape.first().copied().unwrap_or(0);
        ensure!(row < rows, Schema, "{key:?} has {rows} rows, and row {row} is needed");
        if let Some(offsets) = &self.offsets {
            ensure!(self.shape.len() > offsets.entry_axes, Schema, "{key:?} has no axis of rows");
            let bytes = Bytes::Owned(self.bytes[offsets.bytes(offsets.of_row(row, rows))].into());
            let sizes = self.row_items(row).map(<[u8]>::len);
            return Value::of_items(self.dtype, &self.shape[1..], offsets.entry_axes, sizes, bytes);
        }
        let width = self.bytes.len() / rows;
        let bytes = Bytes::Owned(self.bytes[row * width..][..width].into());
        Ok(Value::array(self.dtype, self.shape[1..].into(), bytes))
    }

    /// Every element as a float. Bytes read as 0.
    pub(crate) fn floats(&self) -> impl ExactSizeIterator<Item = f64> {
        let elements = self.bytes.chunks_exact(self.dtype.size());
        elements.map(|bytes| Number::read(self.dtype, bytes).as_f64())
    }
}

impl<T: Element> From<T> for Value<'_> {
    #[inline]
    fn from(scalar: T) -> Self {
        let bytes = Bytes::Owned(SmallVec::from_slice(bytemuck::bytes_of(&scalar)));
        Self::array(T::DTYPE, Shape::new(), bytes)
    }
}

impl<'a, T: Element> From<&'a [T]> for Value<'a> {
    #[inline]
    fn from(elements: &'a [T]) -> Self {
        let bytes = Bytes::Borrowed(bytemuck::cast_slice(elements));
        Self::array(T::DTYPE, smallvec![elements.len()], bytes)
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Value<'a> {
    fn from(elements: &'a [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Value<'a> {
    fn from(elements: &'a Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T, S, D> From<&'a ArrayBase<S, D>> for Value<'a>
where
    T: Element,
    S: ndarray::Data<Elem = T>,
    D: Dimension,
{
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        let bytes = match array.as_slice() {
            Some(elements) => Bytes::Borrowed(bytemuck::cast_slice(elements)),
            None => Bytes::Owned(array.iter().flat_map(bytemuck::bytes_of).copied().collect()),
        };
        Self::array(T::DTYPE, Shape::from_slice(array.shape()), bytes)
    }
}

impl<'a> From<&'a Column> for Value<'a> {
    fn from(column: &'a Column) -> Self {
        let (shape, offsets) = (Shape::from_slice(column.shape()), column.offsets.clone());
        Self { dtype: column.dtype(), shape, bytes: Bytes::Borrowed(column.bytes()), offsets }
    }
}

/// Values by key: one row or many, or the parts of a nested observation, action or reward.
///
/// A lone [`Value`] converts into a record, and so does a [`Batch`](crate::Batch).
#[derive(Clone, Debug, Default)]
pub struct Record<'a>(pub(crate) SmallVec<[(&'a str, Value<'a>); 1]>);

impl<'a> Record<'a> {
    /// A record without keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value. Nested keys are joined by `/`.
    #[must_use]
    pub fn with(mut self, key: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.0.push((key, value.into()));
        self
    }
}

impl<'a, V: Into<Value<'a>>> From<V> for Record<'a> {
    #[inline]
    fn from(value: V) -> Self {
        Self(SmallVec::from_buf([("", value.into())]))
    }
}

impl<'a> From<&'a super::Batch> for Record<'a> {
    fn from(batch: &'a super::Batch) -> Self {
        Self(batch.columns().map(|(key, column)| (key, column.into())).collect())
    }
}
