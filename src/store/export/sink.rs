//! Datasets whose length is known only at the end.

use std::collections::BTreeMap;

use super::without;
use crate::error::bail;
use crate::schema::is_under;
use crate::store::hdf5::{Attr, Layout, Output, RowWriter};
use crate::{Column, DType, Field, Result, Value};

/// A dataset up to this size is written in one piece, so that small ones waste no chunk.
const HELD_BYTES: usize = 256 << 10;

/// One dataset, to which rows are appended.
pub(super) struct Sink<'o> {
    output: &'o Output,
    place: String,
    field: Field,
    attrs: Vec<(&'static str, Attr)>,
    rows: usize,
    held: Vec<u8>,
    writer: Option<RowWriter>,
}

impl<'o> Sink<'o> {
    /// A row is one value of `field`: a whole stack, if it has one.
    pub fn new(output: &'o Output, place: impl Into<String>, field: &Field) -> Self {
        let field = Field::new(field.stacked_shape(), field.dtype);
        let (attrs, held, writer) = Default::default();
        Self { output, place: place.into(), field, attrs, rows: 0, held, writer }
    }

    pub fn with(mut self, name: &'static str, value: impl Into<Attr>) -> Self {
        self.attrs.push((name, value.into()));
        self
    }

    /// Appends whole rows, converted to the dataset's type.
    pub fn append<'v>(&mut self, rows: impl Into<Value<'v>>) -> Result<()> {
        let rows = rows.into();
        let count = rows.shape[0];
        self.append_rows(count, &rows.into_dtype(self.field.dtype, &self.place)?)
    }

    /// Appends to a dataset whose rows are single bytes.
    pub fn append_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.append_rows(bytes.len(), bytes)
    }

    fn append_rows(&mut self, rows: usize, bytes: &[u8]) -> Result<()> {
        self.rows += rows;
        if self.writer.is_none() && self.held.len() + bytes.len() > HELD_BYTES {
            let row = (self.field.dtype, &self.field.shape[..]);
            let mut writer = self.output.rows(&self.place, row, None, Layout::default())?;
            self.attrs.iter().try_for_each(|(name, value)| writer.set(name, value.clone()))?;
            writer.append(&std::mem::take(&mut self.held))?;
            self.writer = Some(writer);
        }
        match &mut self.writer {
            Some(writer) => writer.append(bytes)?,
            None => self.held.extend_from_slice(bytes),
        }
        Ok(())
    }

    pub fn append_zeros(&mut self, rows: usize) -> Result<()> {
        let width = self.field.width();
        let at_once = (HELD_BYTES / width.max(1)).clamp(1, rows.max(1));
        let zeros = Column::zeros(DType::U8, &[at_once * width])?;
        for start in (0..rows).step_by(at_once) {
            crate::host::check()?;
            let count = at_once.min(rows - start);
            self.append_rows(count, &zeros.bytes()[..count * width])?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if let Some(writer) = self.writer {
            return writer.finish();
        }
        let shape = [&[self.rows], &self.field.shape[..]].concat();
        let value = Value::from_bytes(self.field.dtype, &shape, &self.held)?;
        self.output.write(&self.place, value, &self.attrs)
    }
}

/// Datasets by the key of the column that fills each.
#[derive(Default)]
pub(super) struct Sinks<'o>(BTreeMap<String, Sink<'o>>);

impl<'o> Sinks<'o> {
    pub fn add(&mut self, key: impl Into<String>, sink: Sink<'o>) -> Result<()> {
        let (key, place) = (key.into(), &sink.place);
        let collides = |other: &str| is_under(other, place) || is_under(place, other);
        if let Some((other, _)) = self.0.iter().find(|(_, it)| collides(&it.place)) {
            bail!(
                Schema,
                "this format would put both {other:?} and {key:?} at {place:?}; choose another, \
                 or leave one out with {}",
                without(&key)
            );
        }
        self.0.insert(key, sink);
        Ok(())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut Sink<'o>)> {
        self.0.iter_mut().map(|(key, sink)| (key.as_str(), sink))
    }

    pub fn append(&mut self, steps: &crate::Batch) -> Result<()> {
        self.iter_mut().try_for_each(|(key, sink)| sink.append(steps.column(key)?))
    }

    pub fn finish(self) -> Result<()> {
        self.0.into_values().try_for_each(Sink::finish)
    }
}
