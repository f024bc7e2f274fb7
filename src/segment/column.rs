//! Values of one width in shared memory, and the loop that gathers them.

use std::sync::atomic::AtomicU8;

use super::Region;
use super::copy::{Baseline, CopyLoop, Mover, prefetch_line, with_copy};

/// Bytes that a gather keeps in flight, and the most that it asks for ahead of one span.
const PREFETCH_BYTES: usize = 4096;
const PREFETCH_SPANS: usize = 32;

/// Neighbouring slots.
pub(crate) trait Span: Copy {
    fn slot(self) -> usize;
    fn rows(self) -> usize;
}

impl Span for u32 {
    #[inline(always)]
    fn slot(self) -> usize {
        self as usize
    }

    #[inline(always)]
    fn rows(self) -> usize {
        1
    }
}

/// A first slot and a number of rows.
impl Span for (u32, u32) {
    #[inline(always)]
    fn slot(self) -> usize {
        self.0 as usize
    }

    #[inline(always)]
    fn rows(self) -> usize {
        self.1 as usize
    }
}

/// A value of `width` bytes for each slot, `stride` bytes apart, which others may be writing.
pub(crate) struct SharedColumn {
    pub bytes: Region<AtomicU8>,
    shape: ColumnSize,
}

#[derive(Clone, Copy)]
struct ColumnSize {
    width: usize,
    stride: usize,
    slots: usize,
}

impl SharedColumn {
    /// The bytes from the first value to the end of the last.
    pub fn span(width: usize, stride: usize, slots: usize) -> usize {
        slots.checked_sub(1).map_or(0, |before| before.saturating_mul(stride).saturating_add(width))
    }

    /// None unless the values lie in `bytes` without overlapping.
    pub fn new(bytes: Region<AtomicU8>, width: usize, stride: usize, slots: usize) -> Option<Self> {
        (width <= stride && Self::span(width, stride, slots) <= bytes.len())
            .then_some(Self { bytes, shape: ColumnSize { width, stride, slots } })
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.shape.width
    }

    #[inline]
    pub fn stride(&self) -> usize {
        self.shape.stride
    }

    #[inline]
    pub(super) fn slots(&self) -> usize {
        self.shape.slots
    }

    /// The address of the first of `rows` values, which are checked to exist.
    #[inline(always)]
    pub(super) fn address(&self, slot: u32, rows: usize) -> *mut u8 {
        assert!(slot as usize + rows <= self.shape.slots);
        self.bytes.as_ptr().cast_mut().cast::<u8>().wrapping_add(slot as usize * self.stride())
    }

    /// Stores the last `width` bytes of `value`, or zeros if it has fewer.
    #[inline(always)]
    pub fn set(&self, slot: u32, value: &[u8]) {
        let Some(skipped) = value.len().checked_sub(self.width()) else {
            return self.write_zeros(slot);
        };
        let (source, target) = (value[skipped..].as_ptr(), self.address(slot, 1));
        // SAFETY: `address` checked the target, and `value` is private memory apart from it.
        with_copy!(Baseline, self.width(), |copy| unsafe { copy(source, target, self.width()) });
    }

    /// Gives one slot the value of another.
    pub fn copy(&self, from: u32, to: u32) {
        assert_ne!(from, to);
        // SAFETY: `address` checked both values, which do not overlap.
        unsafe { Baseline::long(self.address(from, 1), self.address(to, 1), self.width()) }
    }

    /// Whether a slot has this value. Of one that is being written, the answer means nothing.
    #[inline]
    pub fn equals(&self, slot: u32, value: &[u8]) -> bool {
        // SAFETY: `address` checked the stored value, and `value` is as long.
        value.len() == self.width()
            && unsafe { Baseline::equal(self.address(slot, 1), value.as_ptr(), value.len()) }
    }

    fn write_zeros(&self, slot: u32) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let target = self.address(slot, 1);
        for done in (0..self.width()).step_by(ZEROS.len()) {
            // SAFETY: the piece lies in the value that `address` checked.
            unsafe {
                Baseline::long(
                    ZEROS.as_ptr(),
                    target.add(done),
                    ZEROS.len().min(self.width() - done),
                )
            }
        }
    }

    /// Copies the values of `spans` into `out`, end to end. A span outside the column gives zeros.
    ///
    /// It prefetches `reach` bytes from each value on: more for what is read next, or none.
    pub fn gather<S: Span>(&self, spans: &[S], reach: usize, out: &mut [u8]) {
        Gather { column: self, spans, reach, out }.run();
    }

    /// The bytes from one value to the end of the last of `rows`.
    ///
    /// # Safety
    /// Nobody may write any of those bytes while the result lives.
    pub unsafe fn frozen(&self, slot: u32, rows: usize) -> &[u8] {
        let len = Self::span(self.width(), self.stride(), rows);
        // SAFETY: `address` checked the range, and the caller keeps every writer out of it.
        unsafe { std::slice::from_raw_parts(self.address(slot, rows), len) }
    }
}

/// The arguments of [`SharedColumn::gather`].
struct Gather<'a, S> {
    column: &'a SharedColumn,
    spans: &'a [S],
    reach: usize,
    out: &'a mut [u8],
}

impl<S: Span> CopyLoop for Gather<'_, S> {
    #[inline(always)]
    fn run_with<M: Mover>(self) {
        let Self { column, spans, reach, mut out } = self;
        let (ColumnSize { width, stride, slots }, start) = (column.shape, column.address(0, 0));
        let source = |span: S| start.wrapping_add(span.slot() * stride);
        let extent = |span: S| (span.rows().saturating_sub(1) * stride + reach).min(PREFETCH_BYTES);
        let ahead = match spans.first() {
            Some(&first) if reach > 0 => (PREFETCH_BYTES / extent(first)).min(PREFETCH_SPANS),
            _ => 0,
        };
        let mut later = if ahead == 0 { &[] } else { spans }.iter();
        later.by_ref().take(ahead).for_each(|&span| prefetch_range(source(span), extent(span)));
        with_copy!(M, width, |copy| {
            for &span in spans {
                if let Some(&span) = later.next() {
                    prefetch_range(source(span), extent(span));
                }
                let target;
                (target, out) = out.split_at_mut(span.rows() * width);
                if span.slot() + span.rows() > slots {
                    fill_with_zeros(target);
                } else if span.rows() > 1 && stride == width {
                    // SAFETY: the span lies in the column, and `target` is private memory of its size.
                    unsafe { M::long(source(span), target.as_mut_ptr(), target.len()) }
                } else {
                    for row in 0..span.rows() {
                        // SAFETY: as above, for one of the span's values.
                        unsafe {
                            copy(
                                source(span).add(row * stride),
                                target.as_mut_ptr().add(row * width),
                                width,
                            )
                        }
                    }
                }
            }
        });
    }
}

/// Out of line, so that the call does not cost the gather's loop its registers.
#[cold]
#[inline(never)]
pub(super) fn fill_with_zeros(padding: &mut [u8]) {
    padding.fill(0);
}

/// The count depends on the length alone, so that the branches are predicted.
#[inline(always)]
pub(super) fn prefetch_range(start: *const u8, len: usize) {
    let line = |offset: usize| prefetch_line(start.wrapping_add(offset));
    // A loop over so few lines would take more instructions than the copy does.
    if len <= 256 {
        line(0);
        if len > 64 {
            line(64);
            if len > 128 {
                line(128);
                if len > 192 {
                    line(192);
                }
            }
        }
    } else {
        (0..len.div_ceil(64)).for_each(|at| line(at * 64));
    }
    line(len - 1);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use proptest::prelude::*;

    use super::super::by_item::{ByItem, ColumnRead, gather_by_item};
    use super::super::copy::Portable;
    use super::super::map::Map;
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn tuned_copies_agree_with_the_portable_one(
            width in prop_oneof![9 => 1..270_usize, 1 => 270..5000_usize],
            gap in prop_oneof![Just(0), 1..40_usize],
            spans in prop::collection::vec((0..12_u32, 1..4_u32), 0..50),
        ) {
            let rows: Vec<u8> = (0..width * 10).map(|at| (at % 251 + 1) as u8).collect();
            let (file, bytes) = (tempfile::tempfile().unwrap(), (width + gap) * 10);
            file.set_len(bytes as u64).unwrap();
            let memory = Region::new(&Map::new(&file, bytes).unwrap().into(), 0, bytes).unwrap();
            let column = SharedColumn::new(memory, width, width + gap, 10).unwrap();
            (0..).zip(rows.chunks(width)).for_each(|(slot, value)| column.set(slot, value));
            let (first, second) = (&rows[..width], &rows[width..2 * width]);
            prop_assert!(column.equals(0, first) && column.equals(0, second) == (first == second));
            let expected: Vec<u8> = spans.iter().flat_map(|&(slot, count)| {
                let (start, len) = (slot as usize * width, count as usize * width);
                rows.get(start..start + len).map_or(vec![0; len], <[u8]>::to_vec)
            }).collect();

            let [mut tuned, mut baseline, mut portable] = [(); 3].map(|()| vec![0xff; expected.len()]);
            column.gather(&spans, width, &mut tuned);
            let gather = |out| Gather { column: &column, spans: &spans, reach: width, out };
            gather(&mut baseline).run_with::<Baseline>();
            gather(&mut portable).run_with::<Portable>();
            prop_assert_eq!(&portable, &expected);
            prop_assert_eq!(&tuned, &portable);
            prop_assert_eq!(&baseline, &portable);
            // Item by item, with the slots forwards for one output and backwards for the other.
            let forwards: Vec<u32> = spans.iter().map(|&(slot, _)| slot).collect();
            let backwards: Vec<u32> = forwards.iter().rev().copied().collect();
            let runs: [fn(&[ColumnRead<'_>]); 3] = [
                gather_by_item,
                |reads| ByItem(reads).run_with::<Baseline>(),
                |reads| ByItem(reads).run_with::<Portable>(),
            ];
            for run in runs {
                let [mut one, mut other, mut expected] = [(); 3].map(|()| vec![0xff; spans.len() * width]);
                run(&[
                    ColumnRead::new(&column, &forwards, width, &mut one),
                    ColumnRead::new(&column, &backwards, 0, &mut other),
                ]);
                column.gather(&forwards, width, &mut expected);
                prop_assert!(one == expected && other.rchunks(width).eq(expected.chunks(width)));
            }
            let written = column.bytes.iter().map(|byte| byte.load(Relaxed)).filter(|&byte| byte != 0);
            prop_assert_eq!(written.collect::<Vec<_>>(), rows);
        }
    }
}
