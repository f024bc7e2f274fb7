//! Copying the rows of a caller's array into a shared column.

use std::marker::PhantomData;
use std::ops::Range;

use super::SharedColumn;
use super::column::prefetch_range;
use super::copy::{Baseline, CopyLoop, Mover, prefetch_line, with_copy};

/// Further into a wide value, the processor prefetches by itself.
const PREFETCH_BYTES: usize = 512;
/// A run asks for the slots that lie its own length ahead, but no further than this.
const RUN_PREFETCH_BYTES: usize = 8 << 10;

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
    borrows: PhantomData<&'a [u8]>,
}

impl<'a> Feed<'a> {
    /// Feeds every `step`th value of `column` from the last bytes of rows that are `stride` apart.
    /// With a stride of 0, every row is all of `source`. None if a row is narrower than a value.
    #[inline]
    pub fn new(
        (column, step): (&'a SharedColumn, usize),
        (source, stride): (&'a [u8], usize),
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
            borrows: PhantomData,
        })
    }

    #[inline(always)]
    pub fn prefetch(&self, slot: u32) {
        prefetch_range(self.target_of(slot as usize), self.width.clamp(1, PREFETCH_BYTES));
    }

    pub fn prefetch_run(&self, slots: Range<u32>) {
        let bytes = (slots.len() * self.target_stride).clamp(1, RUN_PREFETCH_BYTES);
        prefetch_range(self.target_of(slots.start as usize), bytes);
    }

    /// Stores rows in slots that lie far apart.
    #[inline]
    pub fn put_each(&self, moves: &[Move]) {
        PutEach { feed: self, moves }.run();
    }

    /// Stores these rows in the slots from `first_slot` on.
    pub fn put_run(&self, rows: Range<usize>, first_slot: u32) {
        let (first_slot, width) = (first_slot as usize, self.width);
        assert!(rows.end <= self.rows && first_slot + rows.len() <= self.slots);
        if self.source_stride == width && self.target_stride == width {
            let (source, target) = (self.source_of(rows.start), self.target_of(first_slot));
            // SAFETY: all the values exist, and lie end to end both in the column and in the source,
            // which is private memory apart from it.
            return unsafe { Baseline::long(source, target, rows.len() * width) };
        }
        PutRun { feed: self, rows, first_slot }.run();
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

struct PutEach<'a> {
    feed: &'a Feed<'a>,
    moves: &'a [Move],
}

impl CopyLoop for PutEach<'_> {
    #[inline(always)]
    fn run_with<M: Mover>(self) {
        let Feed { source, source_stride, rows, target, target_stride, slots, width, .. } =
            *self.feed;
        let target_of = |slot: u32| target.wrapping_add(slot as usize * target_stride);
        with_copy!(M, width, |copy| {
            for &Move { row, slot, later_slot } in self.moves {
                prefetch_range(target_of(later_slot), width.clamp(1, PREFETCH_BYTES));
                assert!(row < rows && (slot as usize) < slots);
                // SAFETY: both values exist, and the source is private memory apart from the column.
                unsafe { copy(source.add(row * source_stride), target_of(slot), width) }
            }
        });
    }
}

/// A run that [`Feed::put_run`] has checked, whose values have gaps between them.
struct PutRun<'a> {
    feed: &'a Feed<'a>,
    rows: Range<usize>,
    first_slot: usize,
}

impl CopyLoop for PutRun<'_> {
    #[inline(always)]
    fn run_with<M: Mover>(self) {
        let Self { feed, rows, first_slot } = self;
        let (mut source, mut target) = (feed.source_of(rows.start), feed.target_of(first_slot));
        let Feed { source_stride, target_stride, width, .. } = *feed;
        let ahead = (rows.len() * target_stride).min(RUN_PREFETCH_BYTES);
        with_copy!(M, width, |copy| {
            for _ in rows {
                prefetch_line(target.wrapping_add(ahead));
                // SAFETY: both values exist, and the source is private memory apart from the column.
                unsafe { copy(source, target, width) }
                source = source.wrapping_add(source_stride);
                target = target.wrapping_add(target_stride);
            }
        });
    }
}
