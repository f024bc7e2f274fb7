//! Checking and converting the values of a field that varies in length.

use super::check::{CallValues, GivenValue, RowCount};
use super::fields::InputField;
use crate::batch::{Bytes, memory};
use crate::error::{bail, ensure};
use crate::{DType, Error, Result, Value};

impl<'a> CallValues<'_, 'a> {
    pub(super) fn set_varying(&mut self, at: usize, value: Value<'a>) -> Result<()> {
        let field = &self.fields.all[at];
        if !self.is_one_row() {
            return self.set_checked_items(at, field.items(&value)?);
        }
        let bytes = field.item(value)?;
        self.keep(at, GivenValue::Rows { stride: bytes.len(), bytes })
    }

    /// Sets a field that varies in length from a value for each of many rows.
    #[cfg(feature = "python")]
    pub fn set_items(
        &mut self,
        at: usize,
        rows: impl ExactSizeIterator<Item = Result<Value<'a>>>,
    ) -> Result<()> {
        let mut items = memory::with_capacity(rows.len())?;
        for row in rows {
            items.push(self.fields.all[at].item(row?)?);
        }
        self.set_checked_items(at, items)
    }

    fn set_checked_items(&mut self, at: usize, items: Vec<Bytes<'a>>) -> Result<()> {
        if let RowCount::Unknown = self.rows {
            self.rows = RowCount::Many(items.len());
        }
        ensure!(
            items.len() == self.rows(),
            Schema,
            "{:?} has {} values for {} rows; give one for each",
            self.fields.all[at].key,
            items.len(),
            self.rows()
        );
        self.keep(at, GivenValue::Items(items))
    }
}

impl InputField {
    /// The bytes to store for the value of one row.
    fn item<'a>(&self, value: Value<'a>) -> Result<Bytes<'a>> {
        let Value { dtype, shape, bytes, offsets } = value;
        let Some(offsets) = offsets else { return self.checked_item(dtype, &shape, bytes) };
        ensure!(
            matches!(offsets.split(&shape).0, [] | [1]),
            Schema,
            "{:?} has {} values for one row; give one",
            self.key,
            offsets.len()
        );
        self.checked_item(dtype, &offsets.flat_shape(&shape, offsets.entries[1] as usize), bytes)
    }

    /// The bytes to store for each row of a column: one whose items vary, or a regular array.
    fn items<'a>(&self, column: &Value<'a>) -> Result<Vec<Bytes<'a>>> {
        let Value { dtype, shape, bytes, offsets } = column;
        let rows = match offsets.as_ref().map_or(shape.get(..1), |it| Some(it.split(shape).0)) {
            Some(&[rows]) => rows,
            _ => bail!(
                Schema,
                "{:?} needs one axis of rows; give a list with a value for each row, or a Ragged",
                self.key
            ),
        };
        let mut items = memory::with_capacity(rows)?;
        for row in 0..rows {
            let width = bytes.len() / rows;
            let (shape, range) = match offsets {
                Some(offsets) => {
                    let length = offsets.entries[row + 1] - offsets.entries[row];
                    (offsets.flat_shape(shape, length as usize), offsets.bytes(row..row + 1))
                }
                None => (shape[1..].into(), row * width..(row + 1) * width),
            };
            items.push(self.checked_item(*dtype, &shape, bytes.part(range))?);
        }
        Ok(items)
    }

    /// `shape` has the axis that varies. Text counts its bytes there.
    fn checked_item<'a>(
        &self,
        dtype: DType,
        shape: &[usize],
        bytes: Bytes<'a>,
    ) -> Result<Bytes<'a>> {
        let Self { key, field, .. } = self;
        if field.dtype == DType::Str {
            return self.checked_text(dtype, shape, bytes);
        }
        let length = match shape {
            _ if dtype == DType::Str => bail!(Schema, "{key:?} holds {}, not text", field.dtype),
            [length, entry @ ..] if entry == field.shape => *length,
            // An empty list cannot show the shape of its entries.
            [0] => 0,
            _ => bail!(
                Schema,
                "a value of {key:?} has shape {shape:?}; give each row an array of shape [length{}]",
                field.shape.iter().map(|axis| format!(", {axis}")).collect::<String>()
            ),
        };
        self.check_length(length, "entries")?;
        if dtype == field.dtype { Ok(bytes) } else { bytes.converted(dtype, field.dtype, key) }
    }

    fn checked_text<'a>(
        &self,
        dtype: DType,
        shape: &[usize],
        bytes: Bytes<'a>,
    ) -> Result<Bytes<'a>> {
        let text = match (dtype, shape) {
            (DType::Str, _) => bytes,
            // Bytes of a fixed width are padded with zeros.
            (DType::Bytes(_), [] | [1]) => {
                bytes.part(0..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1))
            }
            _ => bail!(
                Schema,
                "{:?} is text, and a value is {dtype}{shape:?}; give one string for each row",
                self.key
            ),
        };
        self.check_length(text.len(), "bytes of UTF-8")?;
        str::from_utf8(&text).map_err(|error| {
            Error::Schema(format!(
                "a value of {:?} is not UTF-8 ({error}); decode it, or store it in a uint8 field",
                self.key
            ))
        })?;
        Ok(text)
    }

    fn check_length(&self, length: usize, unit: &str) -> Result<()> {
        let most = self.field.max_length.unwrap_or(0);
        ensure!(
            length <= most,
            Schema,
            "a value of {:?} has {length} {unit}, and its max_length is {most}; shorten the value, \
             or create the buffer with a larger max_length",
            self.key
        );
        Ok(())
    }
}
