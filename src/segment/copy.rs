//! Copies to and from memory that another process may be writing.
//!
//! A plain `memcpy` of such memory is a data race, and the compiler may assume that none happens.
//! So every byte here moves by a relaxed atomic access, or by inline assembly, which the compiler
//! treats as opaque and which does just what relaxed loads and stores of each byte would do. A
//! racing copy then yields some mix of old and new bytes and nothing worse. The lane protocol
//! tells the caller whether that may have happened, before anyone reads the bytes as a row.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// The slot of a row that reads as zeros.
pub(crate) const NO_SLOT: u32 = u32::MAX;

/// Bytes that a gather keeps in flight, and the most that it asks for ahead of one span.
const PREFETCH_BYTES: usize = 2048;
const PREFETCH_SPANS: usize = 32;

/// Neighbouring slots.
pub(crate) trait Span: Copy {
    fn slot(self) -> u32;
    fn rows(self) -> usize;
}

impl Span for u32 {
    #[inline(always)]
    fn slot(self) -> u32 {
        self
    }

    #[inline(always)]
    fn rows(self) -> usize {
        1
    }
}

/// A first slot and a number of rows.
impl Span for (u32, u32) {
    #[inline(always)]
    fn slot(self) -> u32 {
        self.0
    }

    #[inline(always)]
    fn rows(self) -> usize {
        self.1 as usize
    }
}

/// One copy of one field's column, over all lanes.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    start: *mut u8,
    width: usize,
    slots: usize,
    memory: PhantomData<&'a [AtomicU8]>,
}

impl<'a> Strip<'a> {
    #[inline]
    pub(super) fn new(memory: &'a [AtomicU8], width: usize, slots: usize) -> Self {
        assert!(width * slots <= memory.len());
        Self { start: memory.as_ptr().cast_mut().cast(), width, slots, memory: PhantomData }
    }

    /// The address of `bytes` bytes from `slot` on, which are checked to lie in the column.
    #[inline]
    fn address(&self, slot: u32, bytes: usize) -> *mut u8 {
        let offset = slot as usize * self.width;
        assert!(offset + bytes <= self.slots * self.width);
        self.start.wrapping_add(offset)
    }

    /// Stores whole rows from `slot` on.
    #[inline]
    pub fn write(&self, slot: u32, rows: &[u8]) {
        // SAFETY: `address` checked the target, and `rows` is private memory apart from it.
        unsafe { Baseline::copy(rows.as_ptr(), self.address(slot, rows.len()), rows.len()) }
    }

    pub fn write_zeros(&self, slot: u32) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let target = self.address(slot, self.width);
        for done in (0..self.width).step_by(ZEROS.len()) {
            let len = ZEROS.len().min(self.width - done);
            // SAFETY: the piece lies in the row that `address` checked.
            unsafe { Baseline::copy(ZEROS.as_ptr(), target.add(done), len) }
        }
    }

    /// Copies the rows of `spans` into `out`, end to end. A span outside the column gives zeros.
    pub fn gather<S: Span>(&self, spans: &[S], out: &mut [u8]) {
        #[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
        if std::is_x86_feature_detected!("avx") {
            #[target_feature(enable = "avx")]
            fn with_avx<S: Span>(strip: &Strip<'_>, spans: &[S], out: &mut [u8]) {
                strip.gather_by_width::<x86::Vector<true>, S>(spans, out);
            }
            // SAFETY: the processor has AVX.
            return unsafe { with_avx(self, spans, out) };
        }
        self.gather_by_width::<Baseline, S>(spans, out);
    }

    /// A constant width turns the copy of a scalar into one move.
    #[inline(always)]
    fn gather_by_width<M: Mover, S: Span>(&self, spans: &[S], out: &mut [u8]) {
        match self.width {
            1 => self.gather_with::<M, S>(1, spans, out),
            4 => self.gather_with::<M, S>(4, spans, out),
            8 => self.gather_with::<M, S>(8, spans, out),
            width => self.gather_with::<M, S>(width, spans, out),
        }
    }

    #[inline(always)]
    fn gather_with<M: Mover, S: Span>(&self, width: usize, spans: &[S], mut out: &mut [u8]) {
        let Some(first) = spans.first() else { return };
        let source = |span: S| self.start.wrapping_add(span.slot() as usize * width);
        let fetch =
            |span: S| prefetch_range(source(span), (span.rows() * width).min(PREFETCH_BYTES));
        let ahead = (PREFETCH_BYTES / (first.rows() * width).max(1)).clamp(1, PREFETCH_SPANS);
        spans.iter().take(ahead).copied().for_each(fetch);
        for (at, &span) in spans.iter().enumerate() {
            if let Some(&later) = spans.get(at + ahead) {
                fetch(later);
            }
            let (target, rest) = out.split_at_mut(span.rows() * width);
            out = rest;
            if span.slot() as usize + span.rows() <= self.slots {
                // SAFETY: the span lies in the column, and `target` is private memory of its size.
                unsafe { M::copy(source(span), target.as_mut_ptr(), target.len()) }
            } else {
                target.fill(0);
            }
        }
    }

    /// Rows that nobody writes while the result lives: the caller has them pinned, or is their
    /// lane's writer. Only [`Pins::view`](crate::lane::Pins::view) and the writer call this.
    pub fn frozen(&self, slot: u32, rows: usize) -> &'a [u8] {
        let len = rows * self.width;
        // SAFETY: `address` checked the range, and the protocol keeps every writer out of it.
        unsafe { std::slice::from_raw_parts(self.address(slot, len), len) }
    }
}

/// Asks for the cache line of `value`.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    prefetch_range(std::ptr::from_ref(value).cast(), 1);
}

#[inline(always)]
fn prefetch_range(start: *const u8, len: usize) {
    let line = |offset: usize| {
        let address = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        let _ = address;
    };
    line(0);
    // The count depends on the length alone, so that the branches are predicted.
    if len > 8 {
        (1..len.div_ceil(64)).for_each(|at| line(at * 64));
        line(len - 1);
    }
}

trait Mover {
    /// # Safety
    /// Both ranges are valid for `len` bytes and do not overlap.
    unsafe fn copy(source: *const u8, target: *mut u8, len: usize);
}

#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
type Baseline = x86::Vector<false>;
#[cfg(any(not(target_arch = "x86_64"), stepring_portable))]
type Baseline = Portable;

/// Relaxed atomic words: for any processor, and the oracle of the tuned forms.
#[allow(dead_code, reason = "on x86-64 only the tests use it")]
struct Portable;

impl Mover for Portable {
    #[inline(always)]
    unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
        let mut done = 0;
        while done < len {
            let (from, to) = (source.wrapping_add(done).cast_mut(), target.wrapping_add(done));
            if len - done >= 8 && (from.addr() | to.addr()).is_multiple_of(8) {
                // SAFETY: both words are aligned and lie in the caller's ranges.
                let (from, to) =
                    unsafe { (AtomicU64::from_ptr(from.cast()), AtomicU64::from_ptr(to.cast())) };
                to.store(from.load(Relaxed), Relaxed);
                done += 8;
            } else {
                // SAFETY: both bytes lie in the caller's ranges.
                let (from, to) = unsafe { (AtomicU8::from_ptr(from), AtomicU8::from_ptr(to)) };
                to.store(from.load(Relaxed), Relaxed);
                done += 1;
            }
        }
    }
}

#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
mod x86 {
    use std::arch::asm;

    /// SSE moves, which every x86-64 has, or AVX moves.
    pub(super) struct Vector<const AVX: bool>;

    /// Moves `len` bytes in pieces of `$size`, the last of which may overlap the one before.
    macro_rules! pieces {
        ($source:ident, $target:ident, $len:ident, $size:literal, $class:ident, $load:literal, $store:literal) => {{
            let last = $len - $size;
            let mut at = 0;
            loop {
                // SAFETY: the piece lies in the ranges that the caller vouches for.
                unsafe {
                    asm!($load, $store, s = in(reg) $source.add(at), t = in(reg) $target.add(at),
                        v = out($class) _, options(nostack, preserves_flags));
                }
                if at == last {
                    break;
                }
                at = (at + $size).min(last);
            }
        }};
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn wide(s: *const u8, t: *mut u8, len: usize) {
        if len >= 32 {
            pieces!(s, t, len, 32, ymm_reg, "vmovups {v}, [{s}]", "vmovups [{t}], {v}");
        } else {
            pieces!(s, t, len, 16, xmm_reg, "vmovups {v}, [{s}]", "vmovups [{t}], {v}");
        }
    }

    impl<const AVX: bool> super::Mover for Vector<AVX> {
        #[inline(always)]
        unsafe fn copy(s: *const u8, t: *mut u8, len: usize) {
            match len {
                // SAFETY: `Vector<true>` is used only where AVX was detected.
                16.. if AVX => unsafe { wide(s, t, len) },
                16.. => pieces!(s, t, len, 16, xmm_reg, "movups {v}, [{s}]", "movups [{t}], {v}"),
                8.. => pieces!(s, t, len, 8, reg, "mov {v}, [{s}]", "mov [{t}], {v}"),
                4.. => pieces!(s, t, len, 4, reg, "mov {v:e}, [{s}]", "mov [{t}], {v:e}"),
                1.. => {
                    pieces!(s, t, len, 1, reg, "movzx {v:e}, byte ptr [{s}]", "mov [{t}], {v:l}")
                }
                0 => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn tuned_copies_agree_with_the_portable_one(
            width in prop_oneof![1..40_usize, 40..5000_usize],
            spans in prop::collection::vec((0..12_u32, 1..4_u32), 0..50),
        ) {
            let rows: Vec<u8> = (0..width * 10).map(|at| (at % 251 + 1) as u8).collect();
            let memory: Vec<AtomicU8> = rows.iter().map(|_| AtomicU8::new(0)).collect();
            let strip = Strip::new(&memory, width, 10);
            rows.chunks(width).zip(0..).for_each(|(row, slot)| strip.write(slot, row));
            let expected: Vec<u8> = spans.iter().flat_map(|&(slot, count)| {
                let (start, len) = (slot as usize * width, count as usize * width);
                rows.get(start..start + len).map_or(vec![0; len], <[u8]>::to_vec)
            }).collect();

            let [mut tuned, mut baseline, mut portable] = [(); 3].map(|()| vec![0xff; expected.len()]);
            strip.gather(&spans, &mut tuned);
            strip.gather_by_width::<Baseline, _>(&spans, &mut baseline);
            strip.gather_by_width::<Portable, _>(&spans, &mut portable);
            prop_assert_eq!(&portable, &expected);
            prop_assert_eq!(&tuned, &portable);
            prop_assert_eq!(&baseline, &portable);
        }
    }
}
