//! Arrays of a sink whose length is known only at the end.

use std::collections::BTreeMap;

use super::keys::{texts, without};
use super::steps::{LastObservations, StepReader};
use crate::dataset::{ArraySink, Attrs, CHUNK_BYTES, RowSink, Storage, ranges};
use crate::error::bail;
use crate::schema::is_under;
use crate::{Batch, Column, DType, Field, Result, Value, host};

/// One array, to which rows are appended.
pub(crate) struct GrowingArray<'o> {
    output: &'o dyn ArraySink,
    place: String,
    field: Field,
    attrs: Box<Attrs>,
    rows: usize,
    /// The rows, until they fill a chunk. A small array is written in one piece, and wastes none.
    held: Vec<u8>,
    writer: Option<Box<dyn RowSink>>,
}

impl<'o> GrowingArray<'o> {
    /// A row is one value of `field`: a whole stack, if it has one.
    pub fn new(output: &'o dyn ArraySink, place: &str, field: &Field, attrs: &Attrs) -> Self {
        let field = Field::new(field.stacked_shape(), field.dtype.exported());
        let attrs = attrs.into();
        Self { output, place: place.into(), field, attrs, rows: 0, held: Vec::new(), writer: None }
    }

    /// Appends whole rows, converted to the array's type.
    pub fn append<'v>(&mut self, rows: impl Into<Value<'v>>) -> Result<()> {
        let rows = rows.into();
        let count = rows.shape[0];
        self.append_rows(count, &rows.into_dtype(self.field.dtype, &self.place)?)
    }

    /// Appends to an array whose rows are single bytes.
    pub fn append_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.append_rows(bytes.len(), bytes)
    }

    fn append_rows(&mut self, rows: usize, bytes: &[u8]) -> Result<()> {
        if self.writer.is_none() && self.held.len() + bytes.len() > CHUNK_BYTES {
            let (row, storage) =
                ((self.field.dtype, &*self.field.shape), Storage::chunked(None, None));
            let writer = self.output.start(&self.place, row, storage, &self.attrs)?;
            self.writer.insert(writer).write(0, &std::mem::take(&mut self.held))?;
        }
        match &mut self.writer {
            Some(writer) => writer.write(self.rows, bytes)?,
            None => self.held.extend_from_slice(bytes),
        }
        self.rows += rows;
        Ok(())
    }

    pub fn append_zeros(&mut self, rows: usize) -> Result<()> {
        let width = self.field.width();
        let at_once = (CHUNK_BYTES / width.max(1)).clamp(1, rows.max(1));
        let zeros = Column::zeros(DType::U8, &[at_once * width])?;
        for count in ranges(0..rows, at_once).map(|rows| rows.len()) {
            host::check()?;
            self.append_rows(count, &zeros.bytes()[..count * width])?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if let Some(mut writer) = self.writer {
            return writer.finish();
        } else if self.field.dtype == DType::Str {
            return self.output.append_texts(&self.place, &[]);
        }
        let shape = [&[self.rows], &self.field.shape[..]].concat();
        let value = Value::from_bytes(self.field.dtype, &shape, &self.held)?;
        self.output.write(&self.place, value, &self.attrs)
    }
}

/// Arrays by the key of the column that fills each. All get the same attributes.
pub(crate) struct GrowingArrays<'o> {
    output: &'o dyn ArraySink,
    attrs: Box<Attrs>,
    arrays: BTreeMap<String, GrowingArray<'o>>,
}

impl<'o> GrowingArrays<'o> {
    pub fn new(output: &'o dyn ArraySink, attrs: &Attrs) -> Self {
        Self { output, attrs: attrs.into(), arrays: BTreeMap::new() }
    }

    pub fn add(&mut self, key: &str, place: &str, field: &Field) -> Result<()> {
        let collides = |other: &str| is_under(other, place) || is_under(place, other);
        if let Some((other, _)) = self.arrays.iter().find(|(_, it)| collides(&it.place)) {
            bail!(
                Schema,
                "this format would put both {other:?} and {key:?} at {place:?}; choose another, \
                 or leave one out with {}",
                without(key)
            );
        }
        self.arrays.insert(key.into(), GrowingArray::new(self.output, place, field, &self.attrs));
        Ok(())
    }

    /// Adds flags by key and place, and `has_next` unless every successor is known.
    pub fn add_flags(&mut self, steps: &StepReader<'_>, flags: &[(&str, &str)]) -> Result<()> {
        let has_next = (steps.last_observations() != LastObservations::All)
            .then_some(&("has_next", "has_next"));
        let flag = Field::scalar(DType::Bool);
        flags.iter().chain(has_next).try_for_each(|(key, place)| self.add(key, place, &flag))
    }

    pub fn append(&mut self, steps: &Batch) -> Result<()> {
        self.arrays.iter_mut().try_for_each(|(key, array)| match steps.column(key)? {
            column if column.dtype() == DType::Str => {
                array.output.append_texts(&array.place, &texts(key, column, 0..column.rows())?)
            }
            column => array.append(column),
        })
    }

    pub fn append_zeros(&mut self, rows: usize) -> Result<()> {
        self.arrays.values_mut().try_for_each(|array| array.append_zeros(rows))
    }

    pub fn finish(self) -> Result<()> {
        self.arrays.into_values().try_for_each(GrowingArray::finish)
    }
}
