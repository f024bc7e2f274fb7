//! Gathering into the caller's own arrays.

use pyo3::prelude::*;
use pyo3::types::PySlice;
use smallvec::SmallVec;

use super::array::{OutArray, OutArrays};
use super::batch::{self, BatchKeys, flatten};
use super::callbacks::callbacks;
use super::exit::in_python;
use crate::error::{bail, ensure};
use crate::sample::{Destination, OutputColumn};
use crate::{Column, Result};

/// Where one column of the batch goes.
enum OutColumn {
    /// Into the caller's array at this position.
    Given(usize),
    /// Into a new column, since the caller left its key out.
    Made(Option<Column>),
}

/// The `out` of a draw.
pub(super) struct CallerArrays {
    columns: Vec<OutColumn>,
    arrays: OutArrays,
    /// The items asked for, and those drawn.
    asked: usize,
    drawn: usize,
}

impl CallerArrays {
    pub fn new(out: &Bound<'_, PyAny>, outputs: &[OutputColumn], asked: usize) -> Result<Self> {
        let mut columns: Vec<_> = outputs.iter().map(|_| OutColumn::Made(None)).collect();
        let mut arrays = OutArrays::default();
        // A learner may have added keys of its own to an earlier batch.
        let is_batch = out.is_instance(batch::class(out.py())?)?;
        for (key, array) in flatten(out, "out")? {
            let Some(at) = outputs.iter().position(|output| *output.key == key) else {
                ensure!(is_batch, Schema, "out has {key:?}, which these batches do not");
                continue;
            };
            ensure!(
                !outputs[at].varies,
                Schema,
                "{key:?} varies in length, so no array of out can hold it; leave it out of out, and \
                 take it from the batch that is returned"
            );
            // A tensor on the CPU shares its memory with this array.
            let share = || callbacks().shared_array.bind(array.py()).call1((&array,));
            let shared = || OutArray::new(&in_python(array.py(), share).ok()?);
            let Some(given) = OutArray::new(&array).or_else(shared) else {
                bail!(
                    Schema,
                    "{key:?} of out must be a writable, contiguous array in native byte order"
                )
            };
            let Some(position) = arrays.push(given) else {
                bail!(Schema, "{key:?} of out shares memory with another key; give each its own")
            };
            columns[at] = OutColumn::Given(position);
        }
        Ok(Self { columns, arrays, asked, drawn: 0 })
    }

    /// Whether the caller's arrays now hold the whole batch, and nothing else.
    pub fn is_full(&self) -> bool {
        self.drawn == self.asked && self.columns.iter().all(|it| matches!(it, OutColumn::Given(_)))
    }

    /// A Batch of the arrays or, after a short draw, of their first rows.
    pub fn into_batch<'py>(
        self,
        py: Python<'py>,
        layout: &BatchKeys,
    ) -> PyResult<Bound<'py, PyAny>> {
        let finished = self.columns.into_iter().enumerate().map(|(at, it)| match it {
            OutColumn::Made(column) => {
                layout.array(py, at, column.expect("a draw prepares every column"))
            }
            OutColumn::Given(at) => {
                let array = self.arrays[at].array.bind(py).as_any();
                let rows = PySlice::new(py, 0, self.drawn as isize, 1);
                if self.drawn == self.asked { Ok(array.clone()) } else { array.get_item(rows) }
            }
        });
        layout.nest(py, finished)
    }
}

impl Destination for CallerArrays {
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()> {
        self.drawn = items;
        for (it, output @ OutputColumn { key, dtype, .. }) in self.columns.iter_mut().zip(outputs) {
            match it {
                OutColumn::Made(column) => *column = Some(output.unfilled(items, length)?),
                OutColumn::Given(at) => {
                    let given = &self.arrays[*at];
                    let shape = output.column_shape(self.asked, length);
                    ensure!(
                        (given.dtype, &given.shape) == (*dtype, &shape),
                        Schema,
                        "{key:?} of out is {}{:?}; give {dtype}{shape:?}, and for episodes a max_length",
                        given.dtype,
                        given.shape
                    );
                }
            }
        }
        Ok(())
    }

    fn replace(&mut self, at: usize, column: Column) {
        self.columns[at] = OutColumn::Made(Some(column));
    }

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        let mut given = self.arrays.bytes_mut();
        let columns = self.columns.iter_mut().map(|it| match it {
            OutColumn::Made(column) => column.as_mut().map_or(&mut [][..], Column::bytes_mut),
            OutColumn::Given(at) => {
                let bytes = std::mem::take(&mut given[*at]);
                let len = bytes.len() / self.asked.max(1) * self.drawn;
                &mut bytes[..len]
            }
        });
        columns.collect()
    }
}
