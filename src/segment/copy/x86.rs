//! The copy on x86-64.

use std::arch::asm;

/// SSE moves, which every x86-64 has, or AVX moves, for use only where AVX was detected.
pub(in crate::segment) struct Vector<const AVX: bool>;

macro_rules! one_move {
    ($source:expr, $target:expr, $class:ident, $load:literal, $store:literal) => {
        asm!($load, $store, s = in(reg) $source, t = in(reg) $target, v = out($class) _,
            options(nostack, preserves_flags))
    };
}

#[target_feature(enable = "avx")]
pub(super) fn run_with_avx(copies: impl super::CopyLoop) {
    copies.run_with::<Vector<true>>();
    // While the upper halves of the registers are in use, all SSE code that follows is slower.
    std::arch::x86_64::_mm256_zeroupper();
}

/// The compiler cannot fold an offset into an instruction that it does not see, so these take one.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn wide_at<const AT: usize>(s: *const u8, t: *mut u8) {
    // SAFETY: the caller vouches for those 32 bytes at both.
    unsafe {
        asm!("vmovups {v}, [{s} + {at}]", "vmovups [{t} + {at}], {v}", s = in(reg) s, t = in(reg) t,
            at = const AT, v = out(ymm_reg) _, options(nostack, preserves_flags));
    }
}

#[inline]
#[target_feature(enable = "avx")]
unsafe fn wide_before<const BACK: usize>(s: *const u8, t: *mut u8, len: usize) {
    // SAFETY: the caller vouches for those 32 bytes at both.
    unsafe {
        asm!("vmovups {v}, [{s} + {len} - {back}]", "vmovups [{t} + {len} - {back}], {v}",
            s = in(reg) s, t = in(reg) t, len = in(reg) len, back = const BACK, v = out(ymm_reg) _,
            options(nostack, preserves_flags));
    }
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
                _ if AVX => wide_at::<0>(s, t),
                _ => Self::pair::<16>(s, t, 32),
            }
        }
    }

    #[inline(always)]
    unsafe fn piece_at<const N: usize, const AT: usize>(s: *const u8, t: *mut u8) {
        // SAFETY: both arms move the bytes that the caller vouches for.
        unsafe {
            if AVX && N == 32 {
                wide_at::<AT>(s, t)
            } else {
                Self::piece::<N>(s.add(AT), t.add(AT))
            }
        }
    }

    #[inline(always)]
    unsafe fn piece_before<const N: usize, const BACK: usize>(
        s: *const u8,
        t: *mut u8,
        len: usize,
    ) {
        // SAFETY: both arms move the bytes that the caller vouches for.
        unsafe {
            if AVX && N == 32 {
                wide_before::<BACK>(s, t, len);
            } else {
                Self::piece::<N>(s.add(len - BACK), t.add(len - BACK));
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
