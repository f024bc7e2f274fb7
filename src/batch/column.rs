//! One owned array.

use std::fmt;
use std::sync::Arc;

use ndarray::{ArrayViewD, ArrayViewMutD};

use super::block::Block;
use super::{Offsets, Shape, Value, byte_count};
use crate::error::{bail, ensure};
use crate::{DType, Element, Error, Result};

/// An owned array whose element type is known at run time. Its memory is aligned to 64 bytes.
///
/// The column of a field that varies in length has [offsets](Self::offsets), and is read by
/// [`item`](Self::item) or [`text`](Self::text).
#[derive(Clone)]
pub struct Column {
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) block: Block,
    /// None unless its items vary in length.
    pub(super) offsets: Option<Arc<Offsets>>,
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
        if dtype == DType::Str {
            let texts = byte_count(dtype, shape).unwrap_or(usize::MAX);
            return Self::unfilled_items(dtype, shape, 0, std::iter::repeat_n(0, texts));
        }
        let block = Block::recycled(byte_count(dtype, shape).unwrap_or(usize::MAX))?;
        Ok(Self { dtype, shape: Shape::from_slice(shape), block, offsets: None })
    }

    /// A copy of `value`.
    pub fn new<'a>(value: impl Into<Value<'a>>) -> Result<Self> {
        let Value { dtype, shape, bytes, offsets } = value.into();
        let allocate = if offsets.is_some() { Block::of_about } else { Block::recycled };
        let mut block = allocate(bytes.len())?;
        block.copy_from_slice(&bytes);
        Ok(Self { dtype, shape, block, offsets })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape, rows first. An axis that varies in length is not listed.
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

    /// A typed view: of items that vary in length, all end to end. Fails if `T` is not their type.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(&self.array_shape()[..], self.as_slice()?).map_err(too_large)
    }

    /// A typed, writable view. Fails if `T` is not the elements' type.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = self.array_shape().to_vec();
        ArrayViewMutD::from_shape(shape, self.as_slice_mut()?).map_err(too_large)
    }

    /// The shape of its elements as one array.
    pub(crate) fn array_shape(&self) -> Shape {
        match &self.offsets {
            None => self.shape.clone(),
            Some(it) => it.flat_shape(&self.shape, it.entries[it.len()] as usize),
        }
    }

    /// The length of the first axis; 1 without axes.
    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The shape after the first axis.
    pub(crate) fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    /// This and the two below are for a column of one shape.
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
        let count = |shape: &[usize]| byte_count(self.dtype, shape);
        let entry = self.offsets.as_ref().map_or(&[][..], |it| it.split(&self.shape).1);
        ensure!(
            count(shape) == count(&self.shape) && shape.ends_with(entry),
            Schema,
            "{self:?} cannot take the shape {shape:?}"
        );
        self.shape = Shape::from_slice(shape);
        Ok(self)
    }

    /// The same values in another type. An error names `key`.
    pub(crate) fn cast(self, dtype: DType, key: &str) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self);
        }
        let bytes = Value::from(&self).into_dtype(dtype, key)?;
        let offsets = self.offsets.as_ref().map(|it| it.retyped(self.dtype, dtype));
        Self::new(Value { dtype, shape: self.shape.clone(), bytes, offsets })
    }

    /// The given rows, in that order.
    pub(crate) fn take(&self, rows: &[usize]) -> Result<Self> {
        if let Some(row) = rows.iter().find(|&&row| row >= self.rows()) {
            bail!(Schema, "row {row} is not among the {} rows", self.rows());
        }
        let shape = [&[rows.len()], self.row_shape()].concat();
        if let Some(entry_axes) = self.entry_axes() {
            let items = rows.iter().flat_map(|&row| self.row_items(row));
            return Self::of_items(self.dtype, &shape, entry_axes, items);
        }
        let mut taken = Self::unfilled(self.dtype, &shape)?;
        for (to, &from) in rows.iter().enumerate() {
            taken.row_mut(to).copy_from_slice(self.row(from));
        }
        Ok(taken)
    }

    /// The rows of all `parts`, which are like this column. A part without one has so many rows of
    /// zeros, or of empty items.
    pub(crate) fn joined(&self, parts: &[(Option<&Self>, usize)]) -> Result<Self> {
        let shape = [&[parts.iter().map(|part| part.1).sum()], self.row_shape()].concat();
        if let Some(offsets) = &self.offsets {
            let each: usize = offsets.split(&self.shape).0.iter().skip(1).product();
            let items = parts.iter().flat_map(|&(part, rows)| {
                let given = part.into_iter().flat_map(Self::items);
                given.chain(std::iter::repeat(&[][..])).take(rows * each)
            });
            return Self::of_items(self.dtype, &shape, offsets.entry_axes, items);
        }
        let mut whole = Self::unfilled(self.dtype, &shape)?;
        let mut rest = whole.bytes_mut();
        for &(part, rows) in parts {
            let out = rest.split_off_mut(..rows * self.row_bytes()).unwrap_or_default();
            match part {
                Some(part) => out.copy_from_slice(part.bytes()),
                None => out.fill(0),
            }
        }
        Ok(whole)
    }
}

/// Aligned `bytes` of `dtype`, as elements.
pub(crate) fn typed<T: Element>(dtype: DType, bytes: &[u8]) -> Result<&[T]> {
    ensure!(dtype == T::DTYPE, Schema, "the column holds {dtype}, not {}", T::DTYPE);
    bytemuck::checked::try_cast_slice(bytes)
        .map_err(|_| Error::Format(format!("the column holds bytes that are no valid {dtype}")))
}

pub(super) fn too_large(error: ndarray::ShapeError) -> Error {
    Error::Schema(format!("the column cannot be viewed: {error}"))
}

impl PartialEq for Column {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
            && self.offsets == other.offsets
    }
}

impl fmt::Debug for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        f.write_str(if self.offsets.is_some() { " of varying length" } else { "" })
    }
}
