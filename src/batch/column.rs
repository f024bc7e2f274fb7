//! One owned array.

use std::fmt;

use ndarray::{ArrayViewD, ArrayViewMutD};

use super::block::Block;
use super::{Shape, Value, byte_count};
use crate::error::ensure;
use crate::{DType, Element, Error, Result};

/// An owned array whose element type is known at run time. Its memory is aligned to 64 bytes.
#[derive(Clone)]
pub struct Column {
    dtype: DType,
    shape: Shape,
    block: Block,
}

impl Column {
    /// An array of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut column = Self::unfilled(dtype, shape)?;
        column.block.fill(0);
        Ok(column)
    }

    /// An array with arbitrary contents, for a caller that sets every byte.
    pub(crate) fn unfilled(dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure!(dtype.size() > 0, Schema, "an array of {dtype} holds nothing");
        let block = Block::recycled(byte_count(dtype, shape).unwrap_or(usize::MAX))?;
        Ok(Self { dtype, shape: Shape::from_slice(shape), block })
    }

    /// A copy of `value`.
    pub fn new<'a>(value: impl Into<Value<'a>>) -> Result<Self> {
        let value = value.into();
        let mut column = Self::unfilled(value.dtype, &value.shape)?;
        column.block.copy_from_slice(&value.bytes);
        Ok(column)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape, rows first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes, in row-major order and native byte order.
    pub fn bytes(&self) -> &[u8] {
        &self.block
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.block
    }

    /// The elements, flat. Fails if `T` is not their type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        typed(self.dtype, &self.block)
    }

    /// The elements, flat and writable. Fails if `T` is not their type.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.as_slice::<T>()?;
        Ok(bytemuck::checked::cast_slice_mut(&mut self.block))
    }

    /// A typed view. Fails if `T` is not the elements' type.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(too_large)
    }

    /// A typed, writable view. Fails if `T` is not the elements' type.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = self.shape.to_vec();
        ArrayViewMutD::from_shape(shape, self.as_slice_mut()?).map_err(too_large)
    }

    /// The length of the first axis; 1 without axes.
    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The shape after the first axis.
    pub(crate) fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        byte_count(self.dtype, self.row_shape()).unwrap_or(0)
    }

    pub(crate) fn row(&self, row: usize) -> &[u8] {
        &self.block[row * self.row_bytes()..][..self.row_bytes()]
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [u8] {
        let width = self.row_bytes();
        &mut self.block[row * width..][..width]
    }

    /// The same elements under another shape.
    pub(crate) fn reshaped(mut self, shape: &[usize]) -> Result<Self> {
        Value::from_bytes(self.dtype, shape, &self.block)?;
        self.shape = Shape::from_slice(shape);
        Ok(self)
    }

    /// The same values in another type. An error names `key`.
    pub(crate) fn cast(self, dtype: DType, key: &str) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self);
        }
        let bytes = Value::from(&self).into_dtype(dtype, key)?;
        Self::new(Value { dtype, shape: self.shape.clone(), bytes })
    }

    /// The given rows, in that order.
    pub(crate) fn take(&self, rows: &[usize]) -> Result<Self> {
        let mut taken = Self::unfilled(self.dtype, &[&[rows.len()], self.row_shape()].concat())?;
        for (to, &from) in rows.iter().enumerate() {
            ensure!(from < self.rows(), Schema, "row {from} is not among the {} rows", self.rows());
            taken.row_mut(to).copy_from_slice(self.row(from));
        }
        Ok(taken)
    }
}

/// Aligned `bytes` of `dtype`, as elements.
pub(crate) fn typed<T: Element>(dtype: DType, bytes: &[u8]) -> Result<&[T]> {
    ensure!(dtype == T::DTYPE, Schema, "the column holds {dtype}, not {}", T::DTYPE);
    bytemuck::checked::try_cast_slice(bytes)
        .map_err(|_| Error::Format(format!("the column holds bytes that are no valid {dtype}")))
}

fn too_large(error: ndarray::ShapeError) -> Error {
    Error::Schema(format!("the column cannot be viewed: {error}"))
}

impl PartialEq for Column {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
    }
}

impl fmt::Debug for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}
