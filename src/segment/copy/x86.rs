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
