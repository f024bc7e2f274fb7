//! Columns and values whose items vary in length: arrays with a first axis of any length, and text.
//!
//! Such a column's `shape` leaves out the axis that varies, as a field's does. Its first axes count
//! the items, and the others are those of one entry along the varying axis. The items lie end to end.

use std::ops::Range;
use std::sync::Arc;

use ndarray::ArrayViewD;

use super::block::Block;
use super::column::too_large;
use super::{Bytes, Column, Shape, Value, byte_count, memory, typed};
use crate::error::{bail, ensure};
use crate::{DType, Element, Error, Result};

/// Where the items of a column or value begin and end.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Offsets {
    /// Counted in entries. They rise from 0, and are one more than the items.
    pub entries: Vec<i64>,
    /// How many of the shape's last axes are those of an entry.
    pub entry_axes: usize,
    entry_bytes: usize,
}

impl Offsets {
    /// Of items that have these sizes in bytes, and fill the first axes of `shape`.
    fn new(
        dtype: DType,
        shape: &[usize],
        entry_axes: usize,
        sizes: impl Iterator<Item = usize>,
    ) -> Result<Arc<Self>> {
        let (items, entry) = shape.split_at(shape.len() - entry_axes);
        let Some(entry_bytes @ 1..) = byte_count(dtype, entry) else {
            bail!(Schema, "entries of {dtype}{entry:?} hold nothing, so their number cannot vary")
        };
        let items = byte_count(DType::U8, items).unwrap_or(usize::MAX);
        let (mut entries, mut end) = (memory::with_capacity(items.saturating_add(1))?, 0);
        entries.push(0);
        for size in sizes {
            ensure!(size.is_multiple_of(entry_bytes), Schema, "{size} bytes are no whole entries");
            end += (size / entry_bytes) as i64;
            entries.push(end);
        }
        let given = entries.len() - 1;
        ensure!(given == items, Schema, "{given} items do not fill the shape {shape:?}");
        Ok(Arc::new(Self { entries, entry_axes, entry_bytes }))
    }

    /// The same, for entries that were converted to another type.
    pub fn retyped(&self, from: DType, to: DType) -> Arc<Self> {
        let entry_bytes = self.entry_bytes / from.size() * to.size();
        Arc::new(Self { entries: self.entries.clone(), entry_bytes, ..*self })
    }

    /// How many items there are.
    pub fn len(&self) -> usize {
        self.entries.len() - 1
    }

    /// Where the bytes of neighbouring items lie.
    #[inline]
    pub fn bytes(&self, items: Range<usize>) -> Range<usize> {
        let at = |item: usize| self.entries[item] as usize * self.entry_bytes;
        at(items.start)..at(items.end)
    }

    /// The items in one of `rows` rows.
    pub fn of_row(&self, row: usize, rows: usize) -> Range<usize> {
        let each = self.len() / rows;
        row * each..(row + 1) * each
    }

    /// The axes of `shape` that count items, and those of an entry.
    pub fn split<'s>(&self, shape: &'s [usize]) -> (&'s [usize], &'s [usize]) {
        shape.split_at(shape.len() - self.entry_axes)
    }

    /// The shape of `entries` entries, end to end.
    pub fn flat_shape(&self, shape: &[usize], entries: usize) -> Shape {
        std::iter::once(entries).chain(self.split(shape).1.iter().copied()).collect()
    }
}

impl Column {
    /// A row for each of `items`, which are all text, or arrays that differ only in their first axis.
    ///
    /// ```
    /// # use stepring::Column;
    /// let tokens = Column::from_items([&[1, 2, 3][..], &[], &[4]])?;
    /// assert_eq!(tokens.offsets(), Some(&[0, 3, 3, 4][..]));
    /// assert_eq!(Column::from_items(["left", "right"])?.text(1)?, "right");
    /// # Ok::<(), stepring::Error>(())
    /// ```
    pub fn from_items<'a>(items: impl IntoIterator<Item: Into<Value<'a>>>) -> Result<Self> {
        let items: Vec<Value<'_>> = memory::collect(items.into_iter().map(Into::into))?;
        let (dtype, entry) = items.first().and_then(Value::as_item).unwrap_or((DType::U8, &[]));
        if let Some(odd) = items.iter().find(|item| item.as_item() != Some((dtype, entry))) {
            bail!(
                Schema,
                "an item is {}{:?}; give strings, or arrays that differ only in their first axis",
                odd.dtype,
                odd.shape
            );
        }
        let shape = [&[items.len()], entry].concat();
        Self::of_items(dtype, &shape, entry.len(), items.iter().map(|item| &*item.bytes))
    }

    /// A copy of `values`, divided along its first axis: row `i` is `offsets[i]..offsets[i + 1]`.
    pub fn ragged<'a>(values: impl Into<Value<'a>>, offsets: &[i64]) -> Result<Self> {
        Self::new(values.into().divided(offsets, &[offsets.len().saturating_sub(1)])?)
    }

    /// Where each item begins among all entries, and where the last ends. None unless the items
    /// vary in length. Those of text count bytes.
    pub fn offsets(&self) -> Option<&[i64]> {
        self.offsets.as_ref().map(|offsets| &offsets.entries[..])
    }

    /// One item of a column whose items vary in length. In `[n, T]`, they are counted row after row.
    pub fn item<T: Element>(&self, item: usize) -> Result<ArrayViewD<'_, T>> {
        let (offsets, bytes) = self.find_item(item)?;
        let shape = offsets.flat_shape(self.shape(), bytes.len() / offsets.entry_bytes);
        ArrayViewD::from_shape(&shape[..], typed(self.dtype(), bytes)?).map_err(too_large)
    }

    /// One item of a column of text. In `[n, T]`, they are counted row after row.
    pub fn text(&self, item: usize) -> Result<&str> {
        ensure!(self.dtype() == DType::Str, Schema, "the column holds {}, not text", self.dtype());
        stored_text(self.find_item(item)?.1)
    }

    fn find_item(&self, item: usize) -> Result<(&Offsets, &[u8])> {
        let Some(offsets) = &self.offsets else {
            bail!(Schema, "the column is {self:?}, which does not vary in length; use view")
        };
        ensure!(item < offsets.len(), Schema, "item {item} is not among the {}", offsets.len());
        Ok((offsets, &self.bytes()[offsets.bytes(item..item + 1)]))
    }

    /// Items of these sizes in bytes, with arbitrary contents, for a caller that sets every byte.
    pub(crate) fn unfilled_items(
        dtype: DType,
        shape: &[usize],
        entry_axes: usize,
        sizes: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let offsets = Offsets::new(dtype, shape, entry_axes, sizes)?;
        let block = Block::of_about(offsets.bytes(0..offsets.len()).end)?;
        Ok(Self { dtype, shape: Shape::from_slice(shape), block, offsets: Some(offsets) })
    }

    /// A copy of the bytes of `items`. The last `entry_axes` of `shape` are those of an entry.
    pub(crate) fn of_items<'a>(
        dtype: DType,
        shape: &[usize],
        entry_axes: usize,
        items: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<Self> {
        let sizes = items.clone().map(<[u8]>::len);
        let mut column = Self::unfilled_items(dtype, shape, entry_axes, sizes)?;
        let mut rest = column.bytes_mut();
        for item in items {
            rest.split_off_mut(..item.len()).unwrap_or_default().copy_from_slice(item);
        }
        Ok(column)
    }

    /// All items end to end, as one regular array.
    #[cfg(feature = "python")]
    pub(crate) fn into_entries(self) -> Self {
        Self { shape: self.array_shape(), offsets: None, ..self }
    }

    /// How many of its last axes are those of an entry. None unless the items vary in length.
    pub(crate) fn entry_axes(&self) -> Option<usize> {
        self.offsets.as_ref().map(|offsets| offsets.entry_axes)
    }

    /// The bytes of each item. A column of one shape has none.
    pub(crate) fn items(&self) -> impl Iterator<Item = &[u8]> + Clone {
        items(self.offsets.as_deref(), self.bytes(), 0, 1)
    }

    /// The bytes of each item in a row of the first axis.
    pub(crate) fn row_items(&self, row: usize) -> impl Iterator<Item = &[u8]> + Clone {
        items(self.offsets.as_deref(), self.bytes(), row, self.rows())
    }
}

impl<'a> Value<'a> {
    /// This array divided at `offsets` of its first axis, into items that fill the shape `items`.
    pub(crate) fn divided(self, offsets: &[i64], items: &[usize]) -> Result<Self> {
        let (entries, entry) = self.shape.split_first().unwrap_or((&0, &[]));
        ensure!(
            self.offsets.is_none()
                && !self.shape.is_empty()
                && offsets.is_sorted()
                && (offsets.first(), offsets.last()) == (Some(&0), Some(&(*entries as i64))),
            Schema,
            "the offsets must rise from 0 to the length of the values, which have shape {:?}",
            self.shape
        );
        let entry_bytes = byte_count(self.dtype, entry).unwrap_or(0);
        let sizes = offsets.windows(2).map(|ends| (ends[1] - ends[0]) as usize * entry_bytes);
        let shape: Shape = items.iter().chain(entry).copied().collect();
        let offsets = Some(Offsets::new(self.dtype, &shape, entry.len(), sizes)?);
        Ok(Self { shape, offsets, ..self })
    }

    /// Items of these sizes in bytes, which lie end to end in `bytes`.
    pub(crate) fn of_items(
        dtype: DType,
        shape: &[usize],
        entry_axes: usize,
        sizes: impl Iterator<Item = usize>,
        bytes: Bytes<'a>,
    ) -> Result<Self> {
        let offsets = Offsets::new(dtype, shape, entry_axes, sizes)?;
        let wanted = offsets.bytes(0..offsets.len()).end;
        ensure!(wanted == bytes.len(), Schema, "the items take {wanted} bytes of {}", bytes.len());
        Ok(Self { dtype, shape: Shape::from_slice(shape), bytes, offsets: Some(offsets) })
    }

    /// The bytes of each item in a row of the first axis. A value of one shape has none.
    pub(crate) fn row_items(&self, row: usize) -> impl Iterator<Item = &[u8]> + Clone {
        items(self.offsets.as_deref(), &self.bytes, row, self.shape.first().map_or(1, |rows| *rows))
    }

    /// Fails if its items vary in length. An error names `key`.
    #[inline]
    pub(crate) fn ensure_regular(&self, key: &str) -> Result<()> {
        ensure!(
            self.offsets.is_none(),
            Schema,
            "{key:?} takes a regular array, not text or items that vary in length"
        );
        Ok(())
    }

    /// The type and shape of its entries, if it can be one item of a column.
    fn as_item(&self) -> Option<(DType, &[usize])> {
        match &self.offsets {
            None => Some((self.dtype, self.shape.get(1..)?)),
            Some(it) => it.split(&self.shape).0.is_empty().then_some((self.dtype, &self.shape[..])),
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        let offsets =
            Offsets { entries: vec![0, text.len() as i64], entry_axes: 0, entry_bytes: 1 };
        let bytes = Bytes::Borrowed(text.as_bytes());
        Self { dtype: DType::Str, shape: Shape::new(), bytes, offsets: Some(offsets.into()) }
    }
}

impl<'a> From<&'a String> for Value<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

fn items<'a>(
    offsets: Option<&'a Offsets>,
    bytes: &'a [u8],
    row: usize,
    rows: usize,
) -> impl Iterator<Item = &'a [u8]> + Clone {
    offsets.into_iter().flat_map(move |offsets| {
        offsets.of_row(row, rows).map(move |item| &bytes[offsets.bytes(item..item + 1)])
    })
}

/// Text that a buffer or a file held. Writers take only UTF-8, so anything else is damage.
pub(crate) fn stored_text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        Error::Format(format!(
            "a stored text is damaged ({error}); restore the buffer from a snapshot"
        ))
    })
}
