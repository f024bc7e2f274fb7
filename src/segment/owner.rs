//! A segment that ends with its creator.
//!
//! The creator holds a lock, which the kernel frees when it dies. The others look at that lock a few
//! times a second while they write or wait, and the first to find it free removes the name.

use std::fs::{self, File};
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::time::{ClockId, clock_gettime};

use super::ending::{OWNED, OWNER_GONE};
use super::layout::{CONTROL_OFFSET, Control};
use super::location::{is_segment, list_buffers};
use super::{Location, Locks, Segment, Token, lock};
use crate::Result;
use crate::error::bail;

const PROBE_EVERY_MS: u64 = 100;

/// What one process knows of a segment's owner.
#[derive(Default)]
pub(super) struct Ownership {
    /// Holds [`Token::Owner`] in the creator.
    locks: OnceLock<Locks>,
    /// When the owner's lock is next looked at, in milliseconds of the monotonic clock.
    next_probe: AtomicU64,
}

impl Segment {
    /// Makes a draft end when this process closes it, drops it or dies.
    pub fn take_ownership(&self) -> Result<()> {
        let locks = self.locks()?;
        locks.try_lock(&Token::Owner)?;
        self.ownership.locks.get_or_init(|| locks);
        self.control().ended.store(OWNED, Relaxed);
        Ok(())
    }

    /// Whether it was created to end with its creator.
    #[inline(always)]
    pub fn is_owned(&self) -> bool {
        self.control().ended.load(Relaxed) >= OWNED
    }

    /// Fails once the creator of an owned segment is gone.
    #[inline(always)]
    pub fn ensure_owner(&self) -> Result<()> {
        if self.is_owned() { self.probe_owner() } else { Ok(()) }
    }

    #[inline(never)]
    fn probe_owner(&self) -> Result<()> {
        let ended = &self.control().ended;
        if ended.load(Relaxed) == OWNED {
            // Unlike the exact clock, this one takes no longer to read than a variable.
            let now = clock_gettime(ClockId::MonotonicCoarse);
            let now = now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000;
            if now < self.ownership.next_probe.load(Relaxed) {
                return Ok(());
            }
            self.ownership.next_probe.store(now + PROBE_EVERY_MS, Relaxed);
            if self.is_held(&Token::Owner)? {
                return Ok(());
            }
            // The name first: a process that sees the word may exit, and take this one with it.
            self.remove_name_if_orphaned();
            remove_orphans();
            ended.store(OWNER_GONE, Relaxed);
        }
        bail!(
            Closed,
            "{} has ended, since the process that created it has closed it or is gone; stop, or \
             attach to the next buffer of that name",
            self.location
        )
    }

    /// Whether it is owned, and its creator is gone.
    pub fn is_orphaned(&self) -> bool {
        is_orphaned(&self.file)
    }

    /// Ends the segment, if this is the process that owns it.
    pub fn end_if_owner(&self) {
        if self.ownership.locks.get().is_some_and(Locks::is_ours) {
            self.control().ended.store(OWNER_GONE, Relaxed);
            self.remove_name_if_orphaned();
        }
    }

    fn remove_name_if_orphaned(&self) {
        // Whoever creates that name next meets the same failure, and reports it.
        let _ = self.path.as_deref().map(|path| remove_if_orphaned(&self.file, path));
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.end_if_owner();
        // A file elsewhere may be a copy that somebody wants to keep.
        if self.is_owned() && matches!(self.location, Location::Named(_)) {
            self.remove_name_if_orphaned();
        }
    }
}

fn is_orphaned(file: &File) -> bool {
    let (mut ended, at) = ([0; 8], CONTROL_OFFSET + offset_of!(Control, ended));
    is_segment(file)
        && file.read_exact_at(&mut ended, at as u64).is_ok()
        && match u64::from_ne_bytes(ended) {
            OWNED => matches!(lock::is_held(file, &Token::Owner), Ok(false)),
            ended => ended == OWNER_GONE,
        }
}

/// Says whether `file` is an orphan. If so its name is gone, or another process is removing it.
fn remove_if_orphaned(file: &File, path: &Path) -> Result<bool> {
    if !is_orphaned(file) {
        return Ok(false);
    }
    // Of two that remove at once, the slower would remove the next buffer of that name.
    let locks = Locks::open(file)?;
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    if locks.try_share(&Token::Attached)?
        && locks.try_lock(&Token::Removing)?
        && fs::metadata(path).map(identity).ok() == file.metadata().map(identity).ok()
    {
        fs::remove_file(path).map_err(|error| {
            crate::Error::io(format!("cannot remove {path:?}, whose creator is gone"), error)
        })?;
    }
    Ok(true)
}

impl Location {
    /// Removes the buffer here if its owner is gone, and says whether it was such a one.
    pub(crate) fn remove_if_orphaned(&self) -> Result<bool> {
        let path = self.existing_path()?;
        self.open(&path, false).map_or(Ok(false), |file| remove_if_orphaned(&file, &path))
    }
}

/// Frees what killed owners have left in the shared folder, which may have no other user to do so.
pub(crate) fn remove_orphans() {
    for name in list_buffers().unwrap_or_default() {
        let _ = Location::Named(name).remove_if_orphaned();
    }
}
