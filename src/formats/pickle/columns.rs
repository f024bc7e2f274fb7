//! Pickles that a file stores as arrays of bytes, and the columns that are made of their values.

use super::{Pickle, Pickled};
use crate::dataset::import::values::{ColumnData, common_field};
use crate::dataset::{Array, Group};
use crate::{Column, Error, Field, Result, Value};

/// Parses the pickle in `array`. `read` is also told how many bytes of arrays it may make of it.
pub(crate) fn with_pickle<T>(
    root: &Group,
    array: &Array,
    read: impl FnOnce(Pickled<'_, '_>, usize) -> Result<T>,
) -> Result<T> {
    let bytes = array.read_all()?;
    // Real pickles have several bytes for each opcode, which leaves room for compression.
    let most_opcodes = (root.file_bytes() as usize).saturating_mul(8).saturating_add(1 << 20);
    let pickle = Pickle::parse(&mut bytes.bytes(), most_opcodes).map_err(|error| match error {
        Error::Format(reason) => array.error(format_args!("is not a readable pickle: {reason}")),
        other => other,
    })?;
    read(pickle.root(), bytes.bytes().len().saturating_mul(16).max(64 << 20))
}

/// Builds a column from pickled values, one for each row, in two passes over them.
#[derive(Default)]
pub(crate) struct ColumnBuilder {
    field: Option<Field>,
    is_mixed: bool,
    present: usize,
    column: Option<Column>,
}

impl ColumnBuilder {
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

    pub fn finish(self) -> ColumnData {
        let reason = "it holds None, Python objects or values of several shapes";
        self.column.map_or_else(
            || ColumnData::Unusable(reason.into()),
            |it| ColumnData::Stored(Box::new(it)),
        )
    }
}
