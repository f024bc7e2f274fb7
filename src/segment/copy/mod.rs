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

    /// Copies the `N` bytes that begin at `AT`.
    ///
    /// # Safety
    /// As for [`Self::piece`].
    #[inline(always)]
    unsafe fn piece_at<const N: usize, const AT: usize>(source: *const u8, target: *mut u8) {
        // SAFETY: the caller vouches for the same.
        unsafe { Self::piece::<N>(source.add(AT), target.add(AT)) }
    }

    /// Copies the `N` bytes that begin `BACK` before `len`.
    ///
    /// # Safety
    /// As for [`Self::piece`].
    #[inline(always)]
    unsafe fn piece_before<const N: usize, const BACK: usize>(
        source: *const u8,
        target: *mut u8,
        len: usize,
    ) {
        // SAFETY: the caller vouches for the same.
        unsafe { Self::piece::<N>(source.add(len - BACK), target.add(len - BACK)) }
    }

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

    /// [`Self::piece`], in the form of the other copies.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn exactly<const N: usize>(source: *const u8, target: *mut u8, _len: usize) {
        // SAFETY: the caller vouches for the same.
        unsafe { Self::piece::<N>(source, target) }
    }

    /// Copies from `N` to `2 * N` bytes without a branch, in two pieces that may overlap.
    ///
    /// # Safety
    /// As for [`Self::piece`], and `len` is in that range.
    #[inline(always)]
    unsafe fn pair<const N: usize>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: both pieces lie in the caller's length.
        unsafe {
            Self::piece::<N>(source, target);
            Self::piece_before::<N, N>(source, target, len);
        }
    }

    /// Copies from 65 to 128 bytes.
    ///
    /// # Safety
    /// As for [`Self::piece`], and `len` is in that range.
    #[inline(always)]
    unsafe fn short(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: each piece lies in the caller's length, and together they cover it.
        unsafe {
            Self::piece::<32>(source, target);
            Self::piece_at::<32, 32>(source, target);
            if len > 96 {
                Self::piece_at::<32, 64>(source, target);
            }
            Self::piece_before::<32, 32>(source, target, len);
        }
    }

    /// Copies from 129 to 256 bytes, which takes less time than a call.
    ///
    /// # Safety
    /// As for [`Self::piece`], and `len` is in that range.
    #[inline(always)]
    unsafe fn medium(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: each piece lies in the caller's length, and together they cover it.
        unsafe {
            Self::piece::<32>(source, target);
            Self::piece_at::<32, 32>(source, target);
            Self::piece_at::<32, 64>(source, target);
            Self::piece_at::<32, 96>(source, target);
            if len > 192 {
                Self::piece_at::<32, 128>(source, target);
                Self::piece_at::<32, 160>(source, target);
            }
            Self::piece_before::<32, 64>(source, target, len);
            Self::piece_before::<32, 32>(source, target, len);
        }
    }
}

/// Expands `$body` once for each class of `$len`, with `$copy` as the best copy for that class.
/// A loop in the body then has no branch on the length. The classes are in groups, since a loop
/// over several fields has to find one for every value.
macro_rules! with_copy {
    ($mover:ty, $len:expr, |$copy:ident| $body:expr) => {
        with_copy!(@arms $mover, $len, $copy, $body;
            if > 32 { <= 64 => pair<32>, <= 128 => short, <= 256 => medium }
            if > 8 { > 16 => pair<16>, > 8 => pair<8> }
            if > 0 { == 4 => exactly<4>, == 1 => exactly<1>, == 8 => exactly<8>, > 4 => pair<4>, > 1 => pair<2> })
    };
    (@arms $mover:ty, $len:expr, $copy:ident, $body:expr;
        $(if > $least:literal { $($test:tt $bound:literal => $function:ident $(<$n:literal>)?),+ })+) => {
        match $len {
            $(len if len > $least => match len {
                $(len if len $test $bound => { let $copy = <$mover>::$function$(::<$n>)?; $body })+
                _ => { let $copy = <$mover>::long; $body }
            })+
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
