//! One column of a foreign file, however it is stored.

use std::ops::Range;

use super::jpeg::Frames;
use crate::batch::Shape;
use crate::store::hdf5::{Dataset, Group, Kind, Readable};
use crate::store::pickle::{Item, Pickle};
use crate::{Column, DType, Error, Field, Result, Value};

/// The longest string that becomes a field; every row pays for it.
const TEXT_BYTES: usize = 1 << 16;

const RECORDS: &str =
    "a table of records or complex numbers, in a compound type; save each field as a dataset";

/// Where a column's values are.
pub(super) enum Values {
    Stored(Dataset),
    Jpeg(Frames),
    /// Taken out of a pickle, or computed.
    Held(Column),
    /// Nothing that a field can hold, for this reason.
    Unusable(String),
}

pub(super) const NOT_FOR_EACH_STEP: &str = "not one value for each step";

/// A column with its path in the file.
pub(super) type Named = (String, Values);

/// Every member below `group`.
pub(super) fn stored(group: &Group) -> Result<Vec<Named>> {
    let members = group.datasets()?.into_iter();
    Ok(members.map(|(name, it)| (name, it.map_or_else(Values::Unusable, Values::Stored))).collect())
}

/// Parses the pickle in `dataset`. `read` is also told how many bytes of arrays it may make of it.
pub(super) fn with_pickle<T>(
    root: &Group,
    dataset: &Dataset,
    read: impl FnOnce(Item<'_, '_>, usize) -> Result<T>,
) -> Result<T> {
    let bytes = dataset.read_all()?;
    // Real pickles have several bytes for each opcode, which leaves room for compression.
    let most_opcodes = (root.file_bytes() as usize).saturating_mul(8).saturating_add(1 << 20);
    let pickle = Pickle::parse(&mut bytes.bytes(), most_opcodes).map_err(|error| match error {
        Error::Format(reason) => dataset.error(format_args!("is not a readable pickle: {reason}")),
        other => other,
    })?;
    read(pickle.root(), bytes.bytes().len().saturating_mul(16).max(64 << 20))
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

    /// The shape of a stored array that has rows.
    pub fn shape(&self) -> Option<&[usize]> {
        let Self::Stored(dataset) = self else { return None };
        Some(dataset.shape()).filter(|shape| !shape.is_empty())
    }

    pub fn is_scalar(&self) -> bool {
        matches!(self, Self::Stored(dataset) if dataset.shape().is_empty())
    }

    /// The type of its elements, unless it depends on their values.
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Stored(dataset) => match dataset.kind() {
                Kind::Fixed(dtype) => Some(dtype),
                _ => None,
            },
            Self::Held(column) => Some(column.dtype()),
            Self::Jpeg(_) | Self::Unusable(_) => None,
        }
    }

    /// All of it, if it is a stored list of at most so many numbers.
    pub fn numbers(&self, most: usize) -> Result<Option<Column>> {
        let Self::Stored(dataset) = self else { return Ok(None) };
        let is_list = self.dtype().is_some_and(DType::is_number)
            && dataset.rows() <= most
            && dataset.shape().iter().skip(1).all(|&axis| axis == 1);
        (is_list && dataset.readable()?.is_ok()).then(|| dataset.read_all()).transpose()
    }

    /// The field that holds one row, or the reason why none can.
    pub fn field(&self) -> Result<Readable<Field>> {
        let field = match self {
            Self::Unusable(reason) => return Ok(Err(reason.clone())),
            _ if self.rows().is_none() => return Ok(Err(NOT_FOR_EACH_STEP.into())),
            Self::Held(column) => Field::new(column.row_shape(), column.dtype()),
            Self::Jpeg(frames) => Field::new(frames.shape(), DType::U8),
            Self::Stored(dataset) => {
                if let Err(reason) = dataset.readable()? {
                    return Ok(Err(reason.clone()));
                }
                let dtype = match dataset.kind() {
                    Kind::Fixed(dtype) => dtype,
                    Kind::Text => match longest_string(dataset)? {
                        Some(width) => DType::Bytes(width.max(1) as u32),
                        None => return Ok(Err("a string is longer than 64 KiB".into())),
                    },
                    Kind::Blobs => return Ok(Err("its rows differ in length".into())),
                    Kind::Records => return Ok(Err(RECORDS.into())),
                    Kind::Unsupported => {
                        return Ok(Err("neither plain numbers nor strings".into()));
                    }
                };
                Field::new(&dataset.shape()[1..], dtype)
            }
        };
        Ok(Ok(field))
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
                    cell.copy_from_slice(string);
                    Ok(())
                })?;
                column
            }
            Self::Stored(dataset) => dataset.read(rows)?,
            Self::Jpeg(frames) => frames.read(rows)?,
            Self::Held(column) => column.take(&rows.collect::<Vec<_>>())?,
            Self::Unusable(reason) => return Err(Error::Format(reason.clone())),
        };
        column.reshaped(&shape)
    }
}

fn longest_string(dataset: &Dataset) -> Result<Option<usize>> {
    const ROWS_AT_ONCE: usize = 256;
    let mut longest = 0;
    if dataset.shape().contains(&0) {
        return Ok(Some(0));
    }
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
        let reason = "it holds None, Python objects or values of several shapes";
        self.column.map_or_else(|| Values::Unusable(reason.into()), Values::Held)
    }
}
