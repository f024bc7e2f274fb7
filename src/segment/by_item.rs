//! Gathering narrow columns item by item, so that all their copies overlap the wait for memory.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::SharedColumn;
use super::column::{fill_with_zeros, prefetch_range};
use super::copy::{CopyLoop, Mover, with_copy};

/// It asks for items ahead of its copies up to so many bytes, or so many items.
const BYTES_AHEAD: usize = 8 << 10;
const ITEMS_AHEAD: usize = 32;
/// The outputs of more columns than this would push each other out of the first cache.
const COLUMNS_AT_ONCE: usize = 8;

/// The values of a column at some slots, and where they go, end to end.
pub(crate) struct ColumnRead<'a> {
    source: *const u8,
    stride: usize,
    column_slots: usize,
    width: usize,
    slots: &'a [u32],
    reach: usize,
    out: *mut u8,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> ColumnRead<'a> {
    /// The arguments are those of [`SharedColumn::gather`].
    #[inline]
    pub fn new(
        column: &'a SharedColumn,
        slots: &'a [u32],
        reach: usize,
        out: &'a mut [u8],
    ) -> Self {
        assert!(slots.len() * column.width() <= out.len());
        Self {
            source: column.address(0, 0),
            stride: column.stride(),
            column_slots: column.slots(),
            width: column.width(),
            slots,
            reach,
            out: out.as_mut_ptr(),
            borrows: PhantomData,
        }
    }

    #[inline(always)]
    fn source_of(&self, slot: u32) -> *const u8 {
        self.source.wrapping_add(slot as usize * self.stride)
    }
}

/// Makes every read. Neighbours that have equally many slots are made together.
pub(crate) fn gather_by_item(reads: &[ColumnRead<'_>]) {
    let alike = reads.chunk_by(|a, b| a.slots.len() == b.slots.len());
    alike.flat_map(|it| it.chunks(COLUMNS_AT_ONCE)).for_each(|reads| ByItem(reads).run());
}

pub(super) struct ByItem<'a>(pub &'a [ColumnRead<'a>]);

impl CopyLoop for ByItem<'_> {
    #[inline(always)]
    fn run_with<M: Mover>(self) {
        let Self(reads) = self;
        let items = reads[0].slots.len();
        let fetching: SmallVec<[_; COLUMNS_AT_ONCE]> =
            reads.iter().filter(|it| it.reach > 0).collect();
        let fetching = &fetching[..];
        let bytes: usize = fetching.iter().map(|read| read.reach).sum();
        let ahead = (BYTES_AHEAD / bytes.max(1)).clamp(1, ITEMS_AHEAD);
        let fetch = |item: usize| {
            for read in fetching.iter().filter(|_| item < items) {
                prefetch_range(read.source_of(read.slots[item]), read.reach);
            }
        };
        (0..ahead.min(items)).for_each(fetch);
        for item in 0..items {
            fetch(item + ahead);
            for read in reads {
                let (slot, target) = (read.slots[item], read.out.wrapping_add(item * read.width));
                if slot as usize >= read.column_slots {
                    // SAFETY: `new` saw that the output, which is borrowed for this alone, has the room.
                    fill_with_zeros(unsafe { std::slice::from_raw_parts_mut(target, read.width) });
                    continue;
                }
                // SAFETY: as above, and the slot lies in the column.
                with_copy!(M, read.width, |copy| unsafe {
                    copy(read.source_of(slot), target, read.width)
                });
            }
        }
    }
}
