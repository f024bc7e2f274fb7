//! Arrays that show another array's values in another arrangement, without holding them.

use std::ops::Range;

use super::tree::{ArrayKind, ArraySource};
use crate::{Column, Result};

/// One value in every row.
pub(crate) struct Repeated {
    /// It has one row.
    value: Column,
    shape: Vec<usize>,
}

impl Repeated {
    pub fn new(value: Column, rows: usize) -> Result<Self> {
        let mut shape = [&[1], value.shape()].concat();
        let value = value.reshaped(&shape)?;
        shape[0] = rows;
        Ok(Self { value, shape })
    }
}

impl ArraySource for Repeated {
    fn label(&self) -> String {
        "a value for all steps".into()
    }

    fn kind(&self) -> ArrayKind {
        self.value.kind()
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn longest(&self) -> Option<usize> {
        self.value.longest()
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        self.value.take(&vec![0; rows.len()])
    }
}
