//! The sparse end of the file, which gets its memory only as it is needed.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::copy::{Baseline, Mover, prefetch_line};
use super::{Region, Segment, kill_point, os};
use crate::error::ensure;
use crate::{Error, Result};

/// One look at the machine's and the cgroup's memory serves for so many bytes.
const BYTES_PER_LOOK: u64 = 4 << 20;
/// Left to the processes themselves, so that the one which is refused can report it.
const HEADROOM: u64 = 32 << 20;

/// Bytes that others may be writing. A touch of one that is not [backed](Segment::back) would
/// allocate its page, or raise SIGBUS, so the caller keeps below its lane's mark.
pub(crate) struct SharedBytes(pub Region<AtomicU8>);

impl SharedBytes {
    /// The address of so many bytes, which are checked to exist.
    #[inline]
    fn address(&self, offset: u64, len: usize) -> *mut u8 {
        self.0[offset as usize..][..len].as_ptr().cast_mut().cast()
    }

    #[inline]
    pub fn read(&self, offset: u64, out: &mut [u8]) {
        if !out.is_empty() {
            // SAFETY: `address` checked the source, and `out` is private memory apart from it.
            unsafe { Baseline::long(self.address(offset, out.len()), out.as_mut_ptr(), out.len()) }
        }
    }

    #[inline]
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            // SAFETY: `address` checked the target, and `bytes` is apart from it: it is private
            // memory, or a pinned value, whose place no writer is given.
            unsafe {
                Baseline::long(bytes.as_ptr(), self.address(offset, bytes.len()), bytes.len())
            }
        }
    }

    /// Asks for the cache lines of these bytes.
    #[inline]
    pub fn prefetch(&self, offset: u64, len: usize) {
        let start = self.0.as_ptr().cast::<u8>().wrapping_add(offset as usize);
        (0..len + 63).step_by(64).for_each(|at| prefetch_line(start.wrapping_add(at)));
    }

    /// These bytes, where they lie.
    ///
    /// # Safety
    /// Nobody may write any of them while the result lives.
    pub unsafe fn frozen(&self, offset: u64, len: usize) -> &[u8] {
        // SAFETY: `address` checked the range, and the caller keeps every writer out of it.
        unsafe { std::slice::from_raw_parts(self.address(offset, len), len) }
    }
}

impl Segment {
    /// The heaps of all lanes, one after another. None if no field needs one.
    pub fn heap(&self) -> Result<Option<SharedBytes>> {
        let header = &self.header;
        if header.lane_heap_bytes == 0 {
            return Ok(None);
        }
        let bytes = header.lanes.saturating_mul(header.lane_heap_bytes);
        self.region(header.heap, bytes as usize).map(|region| Some(SharedBytes(region)))
    }

    /// Fails unless the heap could get so many more bytes now.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let is_due = !self.is_durable && bytes > self.checked_room.load(Relaxed);
        let memory = is_due.then(os::memory_room).flatten();
        let memory = memory.map(|(room, what)| (room.saturating_sub(HEADROOM), what));
        let disk = os::file_system_room(&self.file).map(|room| (room, "its file system"));
        for (room, what) in memory.into_iter().chain(disk) {
            ensure!(bytes <= room, NoSpace, "{what} has only {} MB to spare", room / 1_000_000);
        }
        if is_due {
            self.checked_room.store(bytes.saturating_add(BYTES_PER_LOOK), Relaxed);
        }
        Ok(())
    }

    /// Gives memory, or blocks of the disk, to these bytes of the heap, which nobody has written.
    pub fn back(&self, bytes: Range<u64>) -> Result<()> {
        let len = bytes.end - bytes.start;
        self.check_room(len)?;
        self.checked_room.store(
            self.checked_room.load(Relaxed).saturating_sub(len).min(BYTES_PER_LOOK),
            Relaxed,
        );
        let in_file = self.header.heap + bytes.start..self.header.heap + bytes.end;
        os::allocate(&self.file, in_file.clone(), |error| match error.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT | libc::ENOMEM) => {
                Error::NoSpace(format!("its file system answers: {error}"))
            }
            _ => Error::io(format!("cannot enlarge {}", self.location), error),
        })?;
        kill_point("heap.backed");
        if !self.is_durable {
            self.map.collapse_completed(in_file);
        }
        Ok(())
    }
}
