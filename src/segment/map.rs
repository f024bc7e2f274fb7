//! The mapping, and the typed views of it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags};

use super::layout::{Control, Head, LedgerEntry, PlaceWords, ReaderHead};

const HUGE_PAGE: usize = 2 << 20;
/// In Linux since 6.1. Older kernels refuse it, and keep their small pages.
const MADV_COLLAPSE: libc::c_int = 25;

/// A type that may live in memory which other processes write.
///
/// # Safety
/// It consists of atomic integers alone, so every bit pattern and every race is defined.
pub(crate) unsafe trait Shared {}

macro_rules! shared {
    ($($type:ty),+) => {$(
        // SAFETY: an atomic integer, or a `repr(C)` struct of nothing else.
        unsafe impl Shared for $type {}
    )+};
}

shared!(AtomicU8, AtomicU32, AtomicU64, Control, Head, LedgerEntry, PlaceWords, ReaderHead);

/// A whole file, mapped at a huge-page boundary.
pub(super) struct Map {
    /// Anonymous address space, whose middle the file replaces. Dropping it unmaps both.
    reservation: MmapRaw,
    start: usize,
    len: usize,
}

impl Map {
    pub fn new(file: &File, len: usize) -> io::Result<Self> {
        let reservation = MmapOptions::new().len(len + HUGE_PAGE).no_reserve_swap().map_anon()?;
        let reservation = MmapRaw::from(reservation);
        let start = reservation.as_ptr().align_offset(HUGE_PAGE);
        let map = Self { reservation, start, len };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only a part of our own reservation, to which nothing refers yet.
        unsafe { rustix::mm::mmap(map.at(0).cast(), len, access, flags, file.as_fd(), 0) }?;
        Ok(map)
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.reservation.as_mut_ptr().wrapping_add(self.start + offset)
    }

    /// `count` values from `offset` on. The geometry keeps these in bounds and aligned.
    #[inline]
    pub fn slice<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        assert!(
            offset + count * size_of::<T>() <= self.len && offset.is_multiple_of(align_of::<T>())
        );
        // SAFETY: the range is mapped and aligned, and `T` tolerates other processes.
        unsafe { std::slice::from_raw_parts(self.at(offset).cast(), count) }
    }

    /// Waits until the pages of `value`, which lies in the map, are on the disk.
    pub fn sync<T>(&self, value: &T) -> io::Result<()> {
        let offset = std::ptr::from_ref(value).addr() - self.reservation.as_ptr().addr();
        self.reservation.flush_range(offset, size_of::<T>())
    }

    /// Moves the map onto huge pages in the background, for as long as it stays mapped.
    pub fn collapse_in_background(self: &Arc<Self>) {
        let (map, pages) = (Arc::downgrade(self), self.len / HUGE_PAGE);
        if pages >= 2 {
            // Without the thread, small pages serve as well, if more slowly.
            let thread = std::thread::Builder::new().name("stepring-pages".into());
            let _ = thread.spawn(move || collapse(&map, pages));
        }
    }
}

fn collapse(map: &Weak<Map>, pages: usize) {
    for page in 0..pages {
        let Some(map) = map.upgrade() else { return };
        // A page that a writer is touching is busy for a moment.
        for _ in 0..3 {
            // SAFETY: the range is mapped, and the advice changes none of its contents.
            if unsafe { libc::madvise(map.at(page * HUGE_PAGE).cast(), HUGE_PAGE, MADV_COLLAPSE) }
                == 0
            {
                break;
            }
            match io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOMEM) => return,
                Some(libc::EAGAIN) => std::thread::yield_now(),
                _ => break,
            }
        }
    }
}
