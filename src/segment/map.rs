//! The mapping, and the typed views of it.

use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::{io, ptr};

use rustix::fs::FallocateFlags;
use rustix::mm::{Advice, MapFlags, MsyncFlags, ProtFlags};

use super::layout::{Control, Head, LedgerEntry, PlaceWords, ReaderHead};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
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
    /// The address of a reserved range, whose middle the file replaces. Dropping unmaps both.
    reservation: usize,
    start: usize,
    len: usize,
}

impl Map {
    pub fn new(file: &File, len: usize) -> io::Result<Self> {
        // A range that cannot be written does not count against `ulimit -d`.
        let (none, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses addresses that nothing else uses.
        let reserved =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, none, flags) }?;
        let reservation = reserved.expose_provenance();
        let map = Self { reservation, start: reservation.next_multiple_of(HUGE_PAGE), len };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only a part of our own reservation, to which nothing refers yet.
        unsafe { rustix::mm::mmap(map.at(0).cast(), len, access, flags, file.as_fd(), 0) }?;
        Ok(map)
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    /// The start and length of the whole pages that hold these bytes of the file.
    fn pages(&self, bytes: Range<usize>) -> (*mut std::ffi::c_void, usize) {
        let end = bytes.end.min(self.len);
        let start = bytes.start.min(end) & !(page_bytes() - 1);
        (self.at(start).cast(), end - start)
    }

    #[inline]
    pub fn holds<T>(&self, offset: usize, count: usize) -> bool {
        count.saturating_mul(size_of::<T>()).saturating_add(offset) <= self.len
            && offset.is_multiple_of(align_of::<T>())
    }

    /// `count` values from `offset` on, which the map must [hold](Self::holds).
    #[inline]
    pub fn slice<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        assert!(self.holds::<T>(offset, count));
        // SAFETY: the range is mapped and aligned, and `T` tolerates other processes.
        unsafe { std::slice::from_raw_parts(self.at(offset).cast(), count) }
    }

    /// Where in the file `value`, which lies in the map, is.
    pub fn bytes_of<T: ?Sized>(&self, value: &T) -> Range<usize> {
        let offset = ptr::from_ref(value).addr() - self.start;
        offset..offset + size_of_val(value)
    }

    /// Waits until these bytes are on the disk.
    pub fn sync(&self, bytes: Range<usize>) -> io::Result<()> {
        let (start, len) = self.pages(bytes);
        // SAFETY: the range is mapped, and a sync changes none of its contents.
        Ok(unsafe { rustix::mm::msync(start, len, MsyncFlags::SYNC) }?)
    }

    fn advise(&self, bytes: Range<usize>, advice: Advice) {
        let (start, len) = self.pages(bytes);
        // SAFETY: the range is mapped, and none of the advice that is given here changes its contents. If the
        // kernel declines, reads are merely slower.
        let _ = unsafe { rustix::mm::madvise(start, len, advice) };
    }

    /// A dump would give memory to every hole from `offset` on.
    pub fn leave_out_of_core_dumps(&self, offset: usize) {
        if offset < self.len {
            self.advise(offset..self.len, Advice::LinuxDontDump);
        }
    }

    /// Moves onto huge pages whatever these bytes, which have just been backed, have completed.
    pub fn collapse_completed(&self, bytes: Range<u64>) {
        let end = (bytes.end as usize).min(self.len);
        (bytes.start as usize / HUGE_PAGE..end / HUGE_PAGE).all(|page| self.collapse(page));
    }

    /// False if there is no memory for huge pages.
    fn collapse(&self, page: usize) -> bool {
        // A page that a writer is touching is busy for a moment.
        for _ in 0..3 {
            // SAFETY: the range is mapped, and the advice changes none of its contents.
            if unsafe { libc::madvise(self.at(page * HUGE_PAGE).cast(), HUGE_PAGE, MADV_COLLAPSE) }
                == 0
            {
                break;
            }
            match io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOMEM) => return false,
                Some(libc::EAGAIN) => std::thread::yield_now(),
                _ => break,
            }
        }
        true
    }

    /// Moves the first `bytes` onto huge pages in the background, for as long as they stay mapped.
    pub fn collapse_in_background(self: &Arc<Self>, bytes: usize) {
        let (map, pages) = (Arc::downgrade(self), bytes.min(self.len) / HUGE_PAGE);
        if pages >= 2 {
            // Without the thread, small pages serve as well, if more slowly.
            let thread = std::thread::Builder::new().name("stepring-pages".into());
            let _ = thread.spawn(move || {
                (0..pages).all(|page| map.upgrade().is_some_and(|it| it.collapse(page)))
            });
        }
    }
}

/// Gives a new file in memory what huge pages it can get for its first `bytes`.
///
/// A huge page that takes the place of one small page and a hole is only zeroed. That is several
/// times as fast as getting 512 small pages, faulting on each and copying them later.
pub(super) fn back_with_huge_pages(file: &File, bytes: usize) -> crate::Result<()> {
    // Whatever fails here, the caller goes on to reserve small pages, and reports why it cannot.
    let Some(Ok(map)) = (bytes >= HUGE_PAGE).then(|| Map::new(file, bytes)) else { return Ok(()) };
    for page in 0..bytes / HUGE_PAGE {
        let last_byte = ((page + 1) * HUGE_PAGE - 1) as u64;
        if rustix::fs::fallocate(file, FallocateFlags::empty(), last_byte, 1).is_err()
            || !map.collapse(page)
        {
            break;
        }
        if page % 32 == 31 {
            crate::host::check()?;
        }
    }
    Ok(())
}

/// Values in a map, which were checked once to lie in it. It keeps the map.
pub(crate) struct Region<T: 'static> {
    /// Its true lifetime is that of `map`.
    values: &'static [T],
    map: Arc<Map>,
}

impl<T: Shared> Region<T> {
    pub(super) fn new(map: &Arc<Map>, offset: usize, count: usize) -> Option<Self> {
        let values =
            map.holds::<T>(offset, count).then(|| ptr::from_ref(map.slice(offset, count)))?;
        // SAFETY: this value keeps the map, and lends the slice for no longer than it lives.
        Some(Self { values: unsafe { &*values }, map: map.clone() })
    }

    /// Waits until it is on the disk.
    pub fn sync(&self) -> io::Result<()> {
        self.map.sync(self.map.bytes_of(self.values))
    }

    /// Has a touch read only its own page from the disk.
    pub fn expect_random_reads(&self) {
        self.map.advise(self.map.bytes_of(self.values), Advice::Random);
    }

    /// Starts reading these of its bytes from the disk.
    pub fn read_ahead(&self, bytes: Range<usize>) {
        // The kernel reads no more for one call than the device's window, which may be this small.
        const WINDOW: usize = 128 << 10;
        let own = self.map.bytes_of(self.values);
        let end = own.end.min(own.start + bytes.end);
        for start in (own.start + bytes.start..end).step_by(WINDOW) {
            self.map.advise(start..end.min(start + WINDOW), Advice::WillNeed);
        }
    }
}

impl<T> Deref for Region<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        self.values
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        let reservation = ptr::with_exposed_provenance_mut(self.reservation);
        // SAFETY: this is the range that `new` reserved, and every view of it borrows from `self`.
        let _ = unsafe { rustix::mm::munmap(reservation, self.len + HUGE_PAGE) };
    }
}

fn page_bytes() -> usize {
    // SAFETY: the call only reads a setting of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
