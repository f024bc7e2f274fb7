//! Filling the arrays of an earlier batch again, once nobody else refers to any of them.
//!
//! Making and freeing NumPy's objects would otherwise be a fifth of a small draw.

use std::collections::VecDeque;

use parking_lot::Mutex;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::Object;
use super::array::OutArrays;
use super::batch::BatchKeys;
use crate::sample::{Destination, OutputColumn};
use crate::{Batch, Column, Result};

/// A loop such as `batch = sampler.sample(n)` holds one batch while it draws the next.
const KEPT_BATCHES: usize = 2;
/// The objects cost a larger batch little, so its memory is not held back for them.
const MOST_KEPT_BYTES: usize = 512 << 10;

/// The number of items, and of positions in an item.
type BatchSize = (usize, Option<usize>);

struct KeptBatch {
    size: BatchSize,
    arrays: OutArrays,
}

/// A sampler's newest batches, oldest first. Locked only under the GIL.
#[derive(Default)]
pub(super) struct KeptBatches(Mutex<VecDeque<KeptBatch>>);

impl KeptBatches {
    /// The destination of a draw.
    #[inline]
    pub fn destination(&self, py: Python<'_>) -> ReusedArrays {
        let mut kept = self.0.lock();
        let unused = kept.iter().position(|batch| batch.arrays.are_unused(py));
        ReusedArrays {
            old: unused.and_then(|at| kept.remove(at)),
            new: Batch::new(),
            size: (0, None),
        }
    }

    /// Makes a Batch of what was drawn, and keeps its arrays.
    #[inline]
    pub fn finish<'py>(
        &self,
        py: Python<'py>,
        layout: &BatchKeys,
        ReusedArrays { old, new, size }: ReusedArrays,
    ) -> PyResult<Object<'py>> {
        let batch = match old.filter(|old| old.size == size) {
            Some(old) => old,
            None if is_worth_keeping(&new) => {
                let columns = new.columns.into_iter().enumerate();
                let columns = columns.map(|(at, (_, column))| (layout.descr(py, at), column));
                KeptBatch { size, arrays: OutArrays::of_columns(columns)? }
            }
            None => return layout.batch(py, new),
        };
        let nested = layout.nest(py, batch.arrays.objects(py).map(Ok));
        let mut kept = self.0.lock();
        let oldest = (kept.len() == KEPT_BATCHES).then(|| kept.pop_front());
        kept.push_back(batch);
        // Freeing an array can run the callback of a weak reference, which might draw.
        drop(kept);
        drop(oldest);
        nested
    }
}

fn is_worth_keeping(batch: &Batch) -> bool {
    let bytes: usize = batch.columns().map(|(_, column)| column.bytes().len()).sum();
    bytes <= MOST_KEPT_BYTES && batch.columns().all(|(_, column)| column.offsets().is_none())
}

/// The arrays of an earlier batch if the draw proves to have its size, and new columns otherwise.
pub(super) struct ReusedArrays {
    old: Option<KeptBatch>,
    new: Batch,
    size: BatchSize,
}

impl Destination for ReusedArrays {
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()> {
        self.size = (items, length);
        let fits = self.old.as_ref().is_some_and(|old| old.size == self.size);
        if fits { Ok(()) } else { self.new.prepare(outputs, items, length) }
    }

    fn replace(&mut self, at: usize, column: Column) {
        self.new.replace(at, column);
    }

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        match &mut self.old {
            Some(old) if old.size == self.size => old.arrays.bytes_mut(),
            _ => Destination::columns(&mut self.new),
        }
    }
}
