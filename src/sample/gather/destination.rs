//! The memory that a gather fills.

use smallvec::SmallVec;

use crate::sample::output::OutputColumn;
use crate::{Batch, Column, Result};

/// Where a batch goes: a [`Batch`], or arrays that the caller brought.
pub(crate) trait Destination {
    /// Has a column ready for each output, like [its own](OutputColumn::unfilled).
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()>;

    /// Takes the whole column of an output that varies in length.
    fn replace(&mut self, at: usize, column: Column);

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]>;

    fn column(&mut self, at: usize) -> &mut [u8] {
        self.columns().swap_remove(at)
    }
}

/// Columns that fit are filled again, and any others replaced.
impl Destination for Batch {
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()> {
        let fits = |((key, column), output): (&(std::sync::Arc<str>, Column), &OutputColumn)| {
            (key, column.dtype()) == (&output.key, output.dtype)
                && column.offsets().is_some() == output.varies
                && column.shape() == &output.column_shape(items, length)[..]
        };
        let kept = self.columns.iter().zip(outputs).take_while(|&pair| fits(pair)).count();
        self.columns.truncate(kept);
        self.columns.reserve(outputs.len() - kept);
        for output in &outputs[kept..] {
            self.columns.push((output.key.clone(), output.unfilled(items, length)?));
        }
        Ok(())
    }

    fn replace(&mut self, at: usize, column: Column) {
        self.columns[at].1 = column;
    }

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        self.columns.iter_mut().map(|(_, column)| column.bytes_mut()).collect()
    }
}
