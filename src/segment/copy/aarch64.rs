//! The copy on AArch64.

use std::arch::asm;

/// NEON moves, which every AArch64 that runs Linux has. They need no alignment.
pub(in crate::segment) struct Neon;

macro_rules! one_move {
    ($source:expr, $target:expr, $load:literal, $store:literal) => {
        asm!($load, $store, s = in(reg) $source, t = in(reg) $target, v = out(vreg) _,
            options(nostack, preserves_flags))
    };
}

impl super::Mover for Neon {
    #[inline(always)]
    unsafe fn piece<const N: usize>(s: *const u8, t: *mut u8) {
        // SAFETY: each arm moves the `N` bytes that the caller vouches for.
        unsafe {
            match N {
                1 => one_move!(s, t, "ldr {v:b}, [{s}]", "str {v:b}, [{t}]"),
                2 => one_move!(s, t, "ldr {v:h}, [{s}]", "str {v:h}, [{t}]"),
                4 => one_move!(s, t, "ldr {v:s}, [{s}]", "str {v:s}, [{t}]"),
                8 => one_move!(s, t, "ldr {v:d}, [{s}]", "str {v:d}, [{t}]"),
                16 => one_move!(s, t, "ldr {v:q}, [{s}]", "str {v:q}, [{t}]"),
                _ => asm!("ldp {v:q}, {w:q}, [{s}]", "stp {v:q}, {w:q}, [{t}]", s = in(reg) s,
                    t = in(reg) t, v = out(vreg) _, w = out(vreg) _,
                    options(nostack, preserves_flags)),
            }
        }
    }

    #[inline(always)]
    unsafe fn equal(one: *const u8, other: *const u8, len: usize) -> bool {
        let difference: i32;
        // SAFETY: this is a call by the C convention, on ranges that the caller vouches for.
        unsafe {
            asm!("blr {}", in(reg) libc::memcmp as *const (), in("x0") one, in("x1") other,
                in("x2") len, lateout("w0") difference, clobber_abi("C"));
        }
        difference == 0
    }

    /// The C library chooses among NEON, SVE and the copy instructions of newer processors.
    /// Called from assembly, its `memcpy` is to the compiler no more than those instructions.
    #[inline(always)]
    unsafe fn long(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: this is a call by the C convention, on ranges that the caller vouches for.
        unsafe {
            asm!("blr {}", in(reg) libc::memcpy as *const (), in("x0") target, in("x1") source,
                in("x2") len, clobber_abi("C"));
        }
    }
}
