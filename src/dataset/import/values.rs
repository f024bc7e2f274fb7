//! One column of a foreign file, however it is stored.

use std::ops::Range;

use crate::batch::Shape;
use crate::dataset::{Array, ArrayKind, Group, Readable, ranges};
use crate::{Column, DType, Error, Field, Result};

/// The longest string that becomes a field; every row pays for it.
const TEXT_BYTES: usize = 1 << 16;

pub(crate) const RECORDS: &str =
    "a table of records or complex numbers, in a compound type; save each field as a dataset";

/// Where a column's values are.
pub(crate) enum ColumnData {
    Stored(Array),
    /// Nothing that a field can hold, for this reason.
    Unusable(String),
}

pub(crate) const NOT_FOR_EACH_STEP: &str = "not one value for each step";

/// A column with its path in the file.
pub(crate) type NamedData = (String, ColumnData);

/// Every member below `group`.
pub(crate) fn stored(group: &Group) -> Result<Vec<NamedData>> {
    let members = group.arrays()?.into_iter();
    Ok(members
        .map(|(name, it)| (name, it.map_or_else(ColumnData::Unusable, ColumnData::Stored)))
        .collect())
}

impl ColumnData {
    pub fn array(&self) -> Option<&Array> {
        if let Self::Stored(array) = self { Some(array) } else { None }
    }

    /// `None` if it has no axis of rows.
    pub fn rows(&self) -> Option<usize> {
        self.array()?.shape().first().copied()
    }

    pub fn is_scalar(&self) -> bool {
        self.array().is_some_and(|array| array.shape().is_empty())
    }

    /// The type of its elements, unless it depends on their values.
    pub fn dtype(&self) -> Option<DType> {
        if let ArrayKind::Fixed(dtype) = self.array()?.kind() { Some(dtype) } else { None }
    }

    /// All of it, if it is a stored list of at most so many numbers.
    pub fn numbers(&self, most: usize) -> Result<Option<Column>> {
        let Self::Stored(array) = self else { return Ok(None) };
        let is_list = self.dtype().is_some_and(DType::is_number)
            && array.rows() <= most
            && array.shape().iter().skip(1).all(|&axis| axis == 1);
        (is_list && array.readable()?.is_ok()).then(|| array.read_all()).transpose()
    }

    /// The field that holds one row, or the reason why none can.
    pub fn field(&self) -> Result<Readable<Field>> {
        let array = match self {
            Self::Unusable(reason) => return Ok(Err(reason.clone())),
            Self::Stored(_) if self.is_scalar() => return Ok(Err(NOT_FOR_EACH_STEP.into())),
            Self::Stored(array) => array,
        };
        if let Err(reason) = array.readable()? {
            return Ok(Err(reason));
        }
        let dtype = match array.kind() {
            ArrayKind::Fixed(DType::Str) if long_axes(&array.shape()[1..]).is_empty() => {
                return Ok(Ok(Field::text(array.longest().unwrap_or(0).max(TEXT_BYTES))));
            }
            ArrayKind::Fixed(DType::Str) => Err("it has several texts in a row"),
            ArrayKind::Fixed(dtype) => Ok(dtype),
            ArrayKind::Text => text_type(array)?.ok_or("a string is longer than 64 KiB"),
            ArrayKind::Blobs => Err("its rows differ in length"),
            ArrayKind::Records => Err(RECORDS),
            ArrayKind::Unsupported => Err("neither plain numbers nor strings"),
        };
        let max_length = array.longest().map(|longest| longest.max(1));
        let field = |dtype| Field { max_length, ..Field::new(&array.shape()[1..], dtype) };
        Ok(dtype.map(field).map_err(Into::into))
    }

    /// The given rows, as `field`. Its shape may differ from theirs in axes of length 1.
    pub fn read(&self, rows: Range<usize>, field: &Field) -> Result<Column> {
        let shape = [&[rows.len()], &field.shape[..]].concat();
        match self {
            Self::Stored(array) if array.kind() == ArrayKind::Text => {
                let mut column = Column::zeros(field.dtype, &shape)?;
                let mut cells = column.bytes_mut().chunks_exact_mut(field.dtype.size());
                array.for_each_string(rows, &mut |string| {
                    let cell = cells.next().and_then(|cell| cell.get_mut(..string.len()));
                    let cell = cell.ok_or_else(|| array.error("changed while it was read"))?;
                    cell.copy_from_slice(string);
                    Ok(())
                })?;
                Ok(column)
            }
            Self::Stored(array) => array.read(rows)?.reshaped(&shape),
            Self::Unusable(reason) => Err(Error::Format(reason.clone())),
        }
    }
}

/// The type that holds the longest string in `array`, unless that is too long.
fn text_type(array: &Array) -> Result<Option<DType>> {
    const ROWS_AT_ONCE: usize = 256;
    let mut longest = 1;
    let rows = if array.shape().contains(&0) { 0 } else { array.rows() };
    for rows in ranges(0..rows, ROWS_AT_ONCE) {
        array.for_each_string(rows, &mut |string| {
            longest = longest.max(string.len());
            Ok(())
        })?;
        if longest > TEXT_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(DType::Bytes(longest as u32)))
}

/// A field that holds the values of both, if there is one.
pub(crate) fn common_field(a: &Field, b: &Field) -> Option<Field> {
    let dtype = match (a.dtype, b.dtype) {
        _ if a.varies() != b.varies() => return None,
        (a, b) if a == b => a,
        (DType::Bytes(a), DType::Bytes(b)) => DType::Bytes(a.max(b)),
        (a, b) if !a.is_number() || !b.is_number() => return None,
        (a, b) if a.is_float() || b.is_float() => DType::F64,
        _ => DType::I64,
    };
    let max_length = a.max_length.max(b.max_length);
    (long_axes(&a.shape) == long_axes(&b.shape)).then(|| Field { dtype, max_length, ..a.clone() })
}

/// The bytes of a row, in a column that may have one item of varying length in each.
pub(crate) fn row_of(column: &Column, row: usize) -> &[u8] {
    column.row_items(row).next().unwrap_or_else(|| column.row(row))
}

fn long_axes(shape: &[usize]) -> Shape {
    shape.iter().copied().filter(|&axis| axis != 1).collect()
}
