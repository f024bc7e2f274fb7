//! Copies to and from memory that another process may be writing.
//!
//! A plain `memcpy` of such memory is a data race, and the compiler may assume that none happens.
//! So every byte here moves by a relaxed atomic access, or by inline assembly, which the compiler
//! treats as opaque and which does just what relaxed loads and stores of each byte would do. A
//! racing copy then yields some mix of old and new bytes and nothing worse. The lane protocol
//! tells the caller whether that may have happened, before anyone reads the bytes as a row.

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
            _ => { let $copy = <$mover>::long; $body }
        }
    };
}

pub(super) use with_copy;

#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
pub(super) type Baseline = x86::Vector<false>;
#[cfg(any(not(target_arch = "x86_64"), stepring_portable))]
pub(super) type Baseline = Portable;

/// Relaxed atomic words: for any processor, and the oracle of the tuned forms.
#[allow(dead_code, reason = "on x86-64 only the tests use it")]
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

#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
pub(super) mod x86 {
    use std::arch::asm;

    /// SSE moves, which every x86-64 has, or AVX moves, for use only where AVX was detected.
    pub(in crate::segment) struct Vector<const AVX: bool>;

    macro_rules! one_move {
        ($source:expr, $target:expr, $class:ident, $load:literal, $store:literal) => {
            asm!($load, $store, s = in(reg) $source, t = in(reg) $target, v = out($class) _,
                options(nostack, preserves_flags))
        };
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn wide(s: *const u8, t: *mut u8) {
        // SAFETY: the caller vouches for 32 bytes at both.
        unsafe { one_move!(s, t, ymm_reg, "vmovups {v}, [{s}]", "vmovups [{t}], {v}") }
    }

    impl<const AVX: bool> super::Mover for Vector<AVX> {
        #[inline(always)]
        unsafe fn piece<const N: usize>(s: *const u8, t: *mut u8) {
            // SAFETY: each arm moves the `N` bytes that the caller vouches for.
            unsafe {
                match N {
                    1 => one_move!(s, t, reg, "movzx {v:e}, byte ptr [{s}]", "mov [{t}], {v:l}"),
                    2 => one_move!(s, t, reg, "movzx {v:e}, word ptr [{s}]", "mov [{t}], {v:x}"),
                    4 => one_move!(s, t, reg, "mov {v:e}, [{s}]", "mov [{t}], {v:e}"),
                    8 => one_move!(s, t, reg, "mov {v}, [{s}]", "mov [{t}], {v}"),
                    16 if AVX => {
                        one_move!(s, t, xmm_reg, "vmovups {v}, [{s}]", "vmovups [{t}], {v}")
                    }
                    16 => one_move!(s, t, xmm_reg, "movups {v}, [{s}]", "movups [{t}], {v}"),
                    _ if AVX => wide(s, t),
                    _ => Self::pieces::<16, 2>(s, t, 32),
                }
            }
        }

        #[inline(always)]
        unsafe fn equal(one: *const u8, other: *const u8, len: usize) -> bool {
            let difference: i32;
            // SAFETY: this is a call by the C convention, on ranges that the caller vouches for.
            unsafe {
                asm!("call {}", in(reg) libc::memcmp as *const (), in("rdi") one, in("rsi") other,
                    in("rdx") len, lateout("eax") difference, clobber_abi("C"));
            }
            difference == 0
        }

        /// The C library knows best which vector or string instructions this processor likes.
        /// Called from assembly, its `memcpy` is to the compiler no more than those instructions.
        #[inline(always)]
        unsafe fn long(source: *const u8, target: *mut u8, len: usize) {
            // SAFETY: this is a call by the C convention, on ranges that the caller vouches for.
            unsafe {
                asm!("call {}", in(reg) libc::memcpy as *const (), in("rdi") target, in("rsi") source,
                    in("rdx") len, clobber_abi("C"));
            }
        }
    }
}

/// Asks for the cache line of `value`.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    prefetch_line(std::ptr::from_ref(value).cast());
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
