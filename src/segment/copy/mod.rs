//! Copies to and from memory that another process may be writing.
//!
//! A plain `memcpy` of such memory is a data race, and the compiler may assume that none happens.
//! So every byte here moves by a relaxed atomic access, or by inline assembly, which the compiler
//! treats as opaque and which does just what relaxed loads and stores of each byte would do. A
//! racing copy then yields some mix of old and new bytes and nothing worse. The lane protocol
//! tells the caller whether that may have happened, before anyone reads the bytes as a row.

#[cfg(all(target_arch = "aarch64", not(stepring_portable)))]
mod aarch64;
#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
pub(super) mod x86;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

pub(super) trait Mover {
    /// Copies `N` bytes, a power of two up to 32.
    ///
    /// # Safety
    /// Both ranges are valid and do not overlap.
    unsafe fn piece<const N: usize>(source: *const u8, target: *mut u8);

    /// Copies a length for which the cost of a call does not matter.
    ///
    /// # Safety
    /// As for [`Self::piece`].
    unsafe fn long(source: *const u8, target: *mut u8, len: usize);

    /// Compares two ranges.
    ///
    /// # Safety
    /// Both are valid.
    unsafe fn equal(one: *const u8, other: *const u8, len: usize) -> bool;

    /// Copies from `N` to `COUNT * N` bytes without a branch. The last pieces may overlap.
    ///
    /// # Safety
    /// As for [`Self::piece`], and `len` is at least `N`.
    #[inline(always)]
    unsafe fn pieces<const N: usize, const COUNT: usize>(
        source: *const u8,
        target: *mut u8,
        len: usize,
    ) {
        for piece in 0..COUNT {
            let at = if piece + 1 < COUNT { piece * N } else { len - N };
            // SAFETY: the caller's length has room for all pieces but the last, which ends with it.
            unsafe { Self::piece::<N>(source.add(at), target.add(at)) }
        }
    }

    /// Copies from 129 to 256 bytes, which takes less time than a call.
    ///
    /// # Safety
    /// As for [`Self::piece`], and `len` is in that range.
    #[inline(always)]
    unsafe fn medium(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: each part lies in the caller's length, and together they cover it.
        unsafe {
            Self::pieces::<32, 4>(source, target, 128);
            if len > 192 {
                Self::pieces::<32, 2>(source.add(128), target.add(128), 64);
            }
            Self::pieces::<32, 2>(source.add(len - 64), target.add(len - 64), 64);
        }
    }
}

/// Expands `$body` once for each class of `$len`, with `$copy` as the best copy for that class.
/// A loop in the body then has no branch on the length.
macro_rules! with_copy {
    ($mover:ty, $len:expr, |$copy:ident| $body:expr) => {
        with_copy!(@arms $mover, $len, $copy, $body;
            1 => (1, 1), 2..=3 => (2, 2), 4 => (4, 1), 5..=7 => (4, 2), 8 => (8, 1),
            9..=16 => (8, 2), 17..=32 => (16, 2), 33..=64 => (32, 2), 65..=96 => (32, 3),
            97..=128 => (32, 4))
    };
    (@arms $mover:ty, $len:expr, $copy:ident, $body:expr; $($class:pat => ($n:literal, $count:literal)),+) => {
        match $len {
            $($class => { let $copy = <$mover>::pieces::<$n, $count>; $body })+
            129..=256 => { let $copy = <$mover>::medium; $body }
            _ => { let $copy = <$mover>::long; $body }
        }
    };
}

pub(super) use with_copy;

/// A loop of copies that any [`Mover`] can run.
pub(super) trait CopyLoop: Sized {
    /// This and all that it calls with `M` must be `#[inline(always)]`, to get `M`'s instructions.
    fn run_with<M: Mover>(self);

    /// Runs it with the widest moves that this processor has.
    #[inline(always)]
    fn run(self) {
        #[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
        if std::is_x86_feature_detected!("avx") {
            // SAFETY: the processor has AVX.
            return unsafe { x86::run_with_avx(self) };
        }
        self.run_with::<Baseline>();
    }
}

#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
pub(super) type Baseline = x86::Vector<false>;
#[cfg(all(target_arch = "aarch64", not(stepring_portable)))]
pub(super) type Baseline = aarch64::Neon;
#[cfg(any(not(any(target_arch = "x86_64", target_arch = "aarch64")), stepring_portable))]
pub(super) type Baseline = Portable;

/// Relaxed atomic words: for any processor, and the oracle of the tuned forms.
#[allow(dead_code, reason = "on x86-64 and AArch64 only the tests use it")]
pub(super) struct Portable;

impl Mover for Portable {
    unsafe fn equal(one: *const u8, other: *const u8, len: usize) -> bool {
        (0..len).step_by(256).all(|done| {
            let (mut pieces, len) = ([[0_u64; 32]; 2], (len - done).min(256));
            for (piece, start) in pieces.iter_mut().zip([one, other]) {
                // SAFETY: the piece lies in the caller's range, and fits the private array.
                unsafe { Self::long(start.add(done), piece.as_mut_ptr().cast(), len) }
            }
            pieces[0] == pieces[1]
        })
    }

    #[inline(always)]
    unsafe fn piece<const N: usize>(source: *const u8, target: *mut u8) {
        // SAFETY: the caller vouches for the same.
        unsafe { Self::long(source, target, N) }
    }

    #[inline(always)]
    unsafe fn long(source: *const u8, target: *mut u8, len: usize) {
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

/// Asks for the cache line in which `value` begins, and for as many more as its size needs.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    (0..size_of::<T>()).step_by(64).for_each(|offset| prefetch_line(start.wrapping_add(offset)));
}

#[inline(always)]
pub(super) fn prefetch_line(address: *const u8) {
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
}
