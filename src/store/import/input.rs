//! One column of a foreign file, however it is stored.

use std::ops::Range;

use super::jpeg::Frames;
use crate::batch::Shape;
use crate::store::hdf5::{Dataset, Kind};
use crate::{Column, DType, Error, Field, Result, Value};

/// The longest string that becomes a field; every row pays for it.
const TEXT_BYTES: usize = 1 << 16;

/// Where a column's values are.
pub(super) enum Values {
    Stored(Dataset),
    Jpeg(Frames),
    /// Taken out of a pickle, or computed.
    Held(Column),
    /// Nothing that a field can hold, for this reason.
    Unusable(&'static str),
}

impl Values {
    /// `None` if it has no axis of rows.
    pub fn rows(&self) -> Option<usize> {
        match self {
            Self::Stored(dataset) => dataset.shape().first().copied(),
            Self::Jpeg(frames) => Some(frames.rows()),
            Self::Held(column) => column.shape().first().copied(),
            Self::Unusable(_) => None,
        }
    }

    /// The field that holds one row, or the reason why none can.
    pub fn field(&self) -> Result<Result<Field, &'static str>> {
        let field = match self {
            Self::Unusable(reason) => return Ok(Err(reason)),
            _ if self.rows().is_none() => return Ok(Err("not one value for each step")),
            Self::Held(column) => Field::new(column.row_shape(), column.dtype()),
            Self::Jpeg(frames) => Field::new(frames.shape(), DType::U8),
            Self::Stored(dataset) => {
                dataset.verify()?;
                let dtype = match dataset.kind() {
                    Kind::Fixed(dtype) => dtype,
                    Kind::Text => match longest_string(dataset)? {
                        Some(width) => DType::Bytes(width.max(1) as u32),
                        None => return Ok(Err("a string is longer than 64 KiB")),
                    },
                    Kind::Blobs => return Ok(Err("its rows differ in length")),
                    Kind::Unsupported => return Ok(Err("neither plain numbers nor strings")),
                };
                Field::new(&dataset.shape()[1..], dtype)
            }
        };
        Ok(if field.width() == 0 { Err("its rows are empty") } else { Ok(field) })
    }

    /// The given rows, as `field`. Its shape may differ from theirs in axes of length 1.
    pub fn read(&self, rows: Range<usize>, field: &Field) -> Result<Column> {
        let shape = [&[rows.len()], &field.shape[..]].concat();
        let column = match self {
            Self::Stored(dataset) if dataset.kind() == Kind::Text => {
                let mut column = Column::zeros(field.dtype, &shape)?;
                let mut cells = column.bytes_mut().chunks_exact_mut(field.dtype.size());
                dataset.for_each_string(rows, |string| {
                    let cell = cells.next().and_then(|cell| cell.get_mut(..string.len()));
                    let cell = cell.ok_or_else(|| dataset.error("changed while it was read"))?;
                    cell.copy_from_slice(string.as_bytes());
                    Ok(())
                })?;
                column
            }
            Self::Stored(dataset) => dataset.read(rows)?,
            Self::Jpeg(frames) => frames.read(rows)?,
            Self::Held(column) => column.take(&rows.collect::<Vec<_>>())?,
            Self::Unusable(reason) => return Err(Error::Format((*reason).into())),
        };
        column.reshaped(&shape)
    }
}

fn longest_string(dataset: &Dataset) -> Result<Option<usize>> {
    const ROWS_AT_ONCE: usize = 256;
    let mut longest = 0;
    for start in (0..dataset.rows()).step_by(ROWS_AT_ONCE) {
        dataset.for_each_string(start..dataset.rows().min(start + ROWS_AT_ONCE), |string| {
            longest = longest.max(string.len());
            Ok(())
        })?;
        if longest > TEXT_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(longest))
}

/// A field that holds the values of both, if there is one.
pub(super) fn common_field(a: &Field, b: &Field) -> Option<Field> {
    let dtype = match (a.dtype, b.dtype) {
        (a, b) if a == b => a,
        (DType::Bytes(a), DType::Bytes(b)) => DType::Bytes(a.max(b)),
        (DType::Bytes(_), _) | (_, DType::Bytes(_)) => return None,
        (a, b) if a.is_float() || b.is_float() => DType::F64,
        _ => DType::I64,
    };
    (long_axes(&a.shape) == long_axes(&b.shape)).then(|| Field { dtype, ..a.clone() })
}

fn long_axes(shape: &[usize]) -> Shape {
    shape.iter().copied().filter(|&axis| axis != 1).collect()
}

/// Builds a column from pickled values, one for each row, which it must be shown twice.
#[derive(Default)]
pub(super) struct Gathering {
    field: Option<Field>,
    is_mixed: bool,
    present: usize,
    column: Option<Column>,
}

impl Gathering {
    /// The first pass. `None` is a value that no field can hold.
    pub fn measure(&mut self, value: Option<&Value<'_>>) {
        self.present += 1;
        let own = value.map(|value| Field::new(&value.shape[..], value.dtype));
        self.field = match (&self.field, own) {
            (Some(field), Some(own)) => common_field(field, &own),
            (_, own) => own,
        };
        self.is_mixed |= self.field.is_none();
    }

    /// Ends the first pass, and returns the bytes that `rows` rows take. Numbers must have been
    /// given for `needed` of them; strings that are missing are empty.
    pub fn settle(&mut self, rows: usize, needed: usize) -> usize {
        let is_whole = |field: &Field| self.present >= needed || !field.dtype.is_number();
        self.field = self.field.take().filter(|field| !self.is_mixed && is_whole(field));
        self.field.as_ref().map_or(0, |field| field.width().saturating_mul(rows))
    }

    /// The second pass.
    pub fn put(&mut self, row: usize, rows: usize, value: Value<'_>) -> Result<()> {
        let Some(field) = &self.field else { return Ok(()) };
        let column = match &mut self.column {
            Some(column) => column,
            none => none.insert(Column::zeros(field.dtype, &[&[rows], &field.shape[..]].concat())?),
        };
        match value.into_dtype(field.dtype, "") {
            Ok(bytes) => column.row_mut(row).copy_from_slice(&bytes),
            Err(_) => (self.field, self.column) = (None, None),
        }
        Ok(())
    }

    pub fn finish(self) -> Values {
        let unusable =
            Values::Unusable("it holds None, Python objects or values of several shapes");
        self.column.map_or(unusable, Values::Held)
    }
}
