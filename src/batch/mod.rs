//! Owned columns, and borrowed values on their way in.

mod block;
mod cast;
mod column;
mod interleave;
pub(crate) mod memory;
mod returns;
mod value;
mod varying;
mod vector_cast;

use std::fmt;
use std::sync::Arc;

use ndarray::ArrayViewD;
use smallvec::SmallVec;

pub(crate) use cast::Number;
pub use column::Column;
pub(crate) use column::typed;
pub(crate) use interleave::Interleaving;
#[cfg(feature = "python")]
pub(crate) use returns::STEP_KEYS;
pub use returns::{discounted_returns, gae};
pub(crate) use value::Bytes;
pub use value::{Record, Value};
pub(crate) use varying::Offsets;

use crate::error::{bail, ensure};
use crate::{DType, Element, Error, Result};

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The size of an array, unless that overflows.
pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(dtype.size(), |bytes, &axis| bytes.checked_mul(axis))
}

/// Whether two shapes are equal but for axes of length 1.
pub(crate) fn same_when_squeezed(a: &[usize], b: &[usize]) -> bool {
    let is_long = |axis: &&usize| **axis != 1;
    a.iter().filter(is_long).eq(b.iter().filter(is_long))
}

/// Named arrays that share a first axis. Nested keys are joined by `/`, as in `obs/pixels`.
#[derive(Clone, Default, PartialEq)]
pub struct Batch {
    pub(crate) columns: Vec<(Arc<str>, Column)>,
}

impl Batch {
    /// A batch without columns.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.columns.first().map_or(0, |(_, column)| column.rows())
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every column with its key.
    pub fn columns(&self) -> impl ExactSizeIterator<Item = (&str, &Column)> {
        self.columns.iter().map(|(key, column)| (&**key, column))
    }

    /// Whether it has a column with this full key.
    pub fn contains(&self, key: &str) -> bool {
        self.position(key).is_some()
    }

    /// The column with this full key.
    pub fn column(&self, key: &str) -> Result<&Column> {
        Ok(&self.columns[self.find(key)?].1)
    }

    /// The column with this full key, writable.
    pub fn column_mut(&mut self, key: &str) -> Result<&mut Column> {
        let at = self.find(key)?;
        Ok(&mut self.columns[at].1)
    }

    /// A typed view of a column. Fails if there is no such key, or `T` is not its type.
    pub fn view<T: Element>(&self, key: &str) -> Result<ArrayViewD<'_, T>> {
        self.column(key)?.view()
    }

    /// The `id` column, flat.
    pub fn ids(&self) -> Result<&[i64]> {
        self.column("id")?.as_slice()
    }

    /// Adds a column, or replaces the one with this key. Fails if its rows differ in number.
    pub fn insert(&mut self, key: &str, column: Column) -> Result<()> {
        ensure!(!column.shape().is_empty(), Schema, "{key:?} has no axis of rows");
        ensure!(
            self.columns.is_empty() || column.rows() == self.len(),
            Schema,
            "{key:?} has {} rows, and the batch has {}",
            column.rows(),
            self.len()
        );
        match self.position(key) {
            Some(at) => self.columns[at].1 = column,
            None => self.columns.push((key.into(), column)),
        }
        Ok(())
    }

    /// Takes a column out.
    pub fn remove(&mut self, key: &str) -> Option<Column> {
        self.position(key).map(|at| self.columns.remove(at).1)
    }

    /// A copy of the given rows, in that order.
    pub fn take(&self, rows: &[usize]) -> Result<Self> {
        let columns =
            self.columns.iter().map(|(key, column)| Ok((key.clone(), column.take(rows)?)));
        Ok(Self { columns: columns.collect::<Result<_>>()? })
    }

    /// Joins batches row after row. Keys that some lack are filled with zeros, or empty items.
    pub fn cat(batches: &[Self]) -> Result<Self> {
        let mut joined = Self::new();
        for (key, first) in batches.iter().flat_map(Self::columns) {
            if joined.contains(key) {
                continue;
            }
            let form = |it: &Column| (it.dtype(), Shape::from(it.row_shape()), it.entry_axes());
            let parts = batches.iter().map(|batch| {
                let part = batch.position(key).map(|at| &batch.columns[at].1);
                match part.filter(|part| form(part) != form(first) || part.rows() != batch.len()) {
                    Some(odd) => bail!(
                        Schema,
                        "{key:?} is {odd:?} in one batch, which does not go with the others"
                    ),
                    None => Ok((part, batch.len())),
                }
            });
            joined.insert(key, first.joined(&parts.collect::<Result<Vec<_>>>()?)?)?;
        }
        Ok(joined)
    }

    /// Joins batches of one length along a new first axis. Keys that some lack are zeros.
    pub fn stack(batches: &[Self]) -> Result<Self> {
        let rows = batches.first().map_or(0, Self::len);
        ensure!(
            batches.iter().all(|batch| batch.len() == rows),
            Schema,
            "batches of different lengths cannot be stacked; use cat"
        );
        let columns = Self::cat(batches)?.columns.into_iter().map(|(key, column)| {
            let shape = [&[batches.len(), rows], column.row_shape()].concat();
            Ok((key, column.reshaped(&shape)?))
        });
        Ok(Self { columns: columns.collect::<Result<_>>()? })
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.columns.iter().position(|(own, _)| &**own == key)
    }

    fn find(&self, key: &str) -> Result<usize> {
        self.position(key).ok_or_else(|| {
            let keys: Vec<_> = self.columns().map(|(key, _)| key).collect();
            Error::Schema(format!("the batch has no key {key:?}; it has {keys:?}"))
        })
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.columns()).finish()
    }
}
