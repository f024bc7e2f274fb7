//! Copying the rows of a caller's array into a shared column.

use std::marker::PhantomData;
use std::ops::Range;

use super::SharedColumn;
use super::column::prefetch_range;
use super::copy::{Baseline, Mover, with_copy};

/// A row of the array with its slot, and a slot that will be written soon after.
#[derive(Clone, Copy, Default)]
pub(crate) struct Move {
    pub row: usize,
    pub slot: u32,
    pub later_slot: u32,
}

/// An array and the column that its rows go to, with all that a copy needs in one place.
pub(crate) struct Feed<'a> {
    /// The value of row 0.
    source: *const u8,
    source_stride: usize,
    rows: usize,
    /// The value of slot 0.
    target: *mut u8,
    target_stride: usize,
    slots: usize,
    width: usize,
    /// The bytes that [`Self::prefetch`] asks for, from a slot's value on.
    reach: usize,
    borrows: PhantomData<&'a [u8]>,
}

impl<'a> Feed<'a> {
    /// Feeds every `step`th value of `column` from the last bytes of rows that are `stride` apart.
    /// With a stride of 0, every row is all of `source`. None if a row is narrower than a value.
    #[inline]
    pub fn new(
        (column, step): (&'a SharedColumn, usize),
        (source, stride): (&'a [u8], usize),
        reach: usize,
    ) -> Option<Self> {
        let row_bytes = if stride == 0 { source.len() } else { stride };
        Some(Self {
            source: source.as_ptr().wrapping_add(row_bytes.checked_sub(column.width())?),
            source_stride: stride,
            rows: source.len().checked_div(stride).unwrap_or(usize::MAX),
            target: column.address(0, 0),
            target_stride: column.stride() * step,
            slots: column.slots() / step,
            width: column.width(),
            reach,
            borrows: PhantomData,
        })
    }

    #[inline(always)]
    pub fn prefetch(&self, slot: u32) {
        if self.reach > 0 {
            prefetch_range(self.target_of(slot as usize), self.reach);
        }
    }

    /// Stores rows in slots that lie far apart.
    #[inline(never)]
    pub fn put_each(&self, moves: &[Move]) {
        with_copy!(Baseline, self.width, |copy| {
            for &Move { row, slot, later_slot } in moves {
                self.prefetch(later_slot);
                assert!(row < self.rows && (slot as usize) < self.slots);
                // SAFETY: both values exist, and the source is private memory apart from the column.
                unsafe { copy(self.source_of(row), self.target_of(slot as usize), self.width) }
            }
        });
    }

    /// Stores these rows in the slots from `first_slot` on.
    pub fn put_run(&self, rows: Range<usize>, first_slot: u32) {
        let (first_slot, width) = (first_slot as usize, self.width);
        assert!(rows.end <= self.rows && first_slot + rows.len() <= self.slots);
        if self.source_stride == width && self.target_stride == width {
            let (source, target) = (self.source_of(rows.start), self.target_of(first_slot));
            // SAFETY: as in `put_each`, for values that lie end to end on both sides.
            return unsafe { Baseline::long(source, target, rows.len() * width) };
        }
        with_copy!(Baseline, width, |copy| {
            for (row, slot) in rows.zip(first_slot..) {
                // SAFETY: as in `put_each`.
                unsafe { copy(self.source_of(row), self.target_of(slot), width) }
            }
        });
    }

    #[inline(always)]
    fn source_of(&self, row: usize) -> *const u8 {
        self.source.wrapping_add(row * self.source_stride)
    }

    #[inline(always)]
    fn target_of(&self, slot: usize) -> *mut u8 {
        self.target.wrapping_add(slot * self.target_stride)
    }
}
