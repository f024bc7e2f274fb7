//! The memory that a gather fills.

use smallvec::SmallVec;

use crate::sample::output::OutputColumn;
use crate::{Batch, Column, Result};

/// Where a batch goes: a [`Batch`], or arrays that the caller brought.
pub(crate) trait Destination {
    /// Has a column ready for each output, of [its shape](OutputColumn::column_shape).
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()>;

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
                && column.shape() == &output.column_shape(items, length)[..]
        };
        let kept = self.columns.iter().zip(outputs).take_while(|&pair| fits(pair)).count();
        self.columns.truncate(kept);
        self.columns.reserve(outputs.len() - kept);
        for output in &outputs[kept..] {
            let column = Column::unfilled(output.dtype, &output.column_shape(items, length))?;
            self.columns.push((output.key.clone(), column));
        }
        Ok(())
    }

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        self.columns.iter_mut().map(|(_, column)| column.bytes_mut()).collect()
    }
}
