//! Copying the rows of a caller's array into a shared column.

use std::marker::PhantomData;
use std::ops::Range;

use smallvec::SmallVec;

use super::SharedColumn;
use super::column::prefetch_range;
use super::copy::{Baseline, CopyLoop, Mover, prefetch_line, with_copy};

/// Further into a wide value, the processor prefetches by itself.
const PREFETCH_BYTES: usize = 512;
/// A run asks for the slots that lie its own length ahead, but no further than this.
const RUN_PREFETCH_BYTES: usize = 8 << 10;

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

/// The feeds of all the fields of a call.
#[derive(Default)]
pub(crate) struct Feeds<'a> {
    feeds: SmallVec<[Feed<'a>; 4]>,
    /// What a row fills, with the fields that share a record as one.
    targets: SmallVec<[Target; 4]>,
}

/// The bytes that are prefetched for slot 0, and the distance to the next slot's.
struct Target {
    bytes: Range<*const u8>,
    stride: usize,
}

#[inline(always)]
fn prefetch_targets(targets: &[Target], first_slot: u32, slots: usize) {
    for Target { bytes: Range { start, end }, stride } in targets {
        let len = ((slots - 1) * stride).min(RUN_PREFETCH_BYTES) + (end.addr() - start.addr());
        prefetch_range(start.wrapping_add(first_slot as usize * stride), len);
    }
}

/// A loop that stores rows in slots that lie far apart.
pub(crate) trait RowLoop {
    /// `prefetch` asks for a slot, and `put` stores every field of a row in one. This must be
    /// `#[inline(always)]`, to get the processor's widest moves.
    fn run(self, prefetch: impl Fn(u32), put: impl Fn(usize, u32));
}

impl<'a> Feeds<'a> {
    #[inline]
    pub fn push(&mut self, feed: Feed<'a>) {
        let (start, stride) = (feed.target.cast_const(), feed.target_stride);
        let own = start..start.wrapping_add(feed.width.clamp(1, PREFETCH_BYTES));
        self.feeds.push(feed);
        for target in self.targets.iter_mut().filter(|it| it.stride == stride) {
            let both = own.start.min(target.bytes.start)..own.end.max(target.bytes.end);
            if both.end.addr() - both.start.addr() <= stride.min(PREFETCH_BYTES) {
                return target.bytes = both;
            }
        }
        self.targets.push(Target { bytes: own, stride });
    }

    /// Asks for the memory of some neighbouring slots.
    #[inline(always)]
    pub fn prefetch(&self, first_slot: u32, slots: usize) {
        prefetch_targets(&self.targets, first_slot, slots);
    }

    /// Stores these rows in the slots from `first_slot` on.
    pub fn put_run(&self, rows: Range<usize>, first_slot: u32) {
        self.feeds.iter().for_each(|feed| feed.put_run(rows.clone(), first_slot));
    }

    #[inline(always)]
    pub fn put_rows(&self, rows: impl RowLoop) {
        PutRows(&self.feeds, &self.targets, rows).run();
    }
}

struct PutRows<'a, Loop>(&'a [Feed<'a>], &'a [Target], Loop);

impl<Loop: RowLoop> CopyLoop for PutRows<'_, Loop> {
    #[inline(always)]
    fn run_with<M: Mover>(self) {
        let Self(feeds, targets, rows) = self;
        let fewest = |count: fn(&Feed<'_>) -> usize| feeds.iter().map(count).min().unwrap_or(0);
        let (given, slots) = (fewest(|feed| feed.rows), fewest(|feed| feed.slots));
        rows.run(
            #[inline(always)]
            |slot| prefetch_targets(targets, slot, 1),
            #[inline(always)]
            |row, slot| {
                for feed in feeds {
                    assert!(row < given && (slot as usize) < slots);
                    let (source, target) = (feed.source_of(row), feed.target_of(slot as usize));
                    // SAFETY: both values exist, and the source is private memory apart from the column.
                    with_copy!(M, feed.width, |copy| unsafe { copy(source, target, feed.width) });
                }
            },
        );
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
