//! The hidden folder in which a file is written until it is whole.
//!
//! A draft for `NAME` is the folder `.NAME.0.tmp` beside it. The name is fixed so that the next write
//! finds and removes what a killed one left; only writes that run at the same time use higher
//! numbers. The writer locks a file of its own in there, and not the contents: on SMB a lock shuts
//! out every other descriptor, and h5py takes a lock itself.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::folder_of;
use crate::segment::os;

/// Writes to one path that may run at the same time.
const WRITERS: usize = 64;
/// How much of a name goes into its draft's, which must stay below 255 bytes.
const NAME_BYTES: usize = 200;
const LOCK: &str = "lock";
/// Holds everything but the lock.
const WORK: &str = "work";
/// Holds the old folder, under its own name, in the middle of a replacement in two steps.
const ASIDE: &str = "work/aside";

/// A locked draft, which is removed on drop.
pub(super) struct Draft {
    /// Where to write. The name is random, so that no writer moves another's half-written file
    /// into place where locks do not reach from one machine to the next.
    pub contents: PathBuf,
    folder: PathBuf,
    /// Taken out only by the drop.
    lock: Option<File>,
}

impl Draft {
    /// A new draft for `place`, after removing those that killed writes of it have left.
    pub fn beside(place: &Path) -> io::Result<Self> {
        let name = place.file_name().unwrap_or_default().as_bytes();
        let folders = (0..WRITERS).map(|number| {
            let mut hidden = OsString::from(".");
            hidden.push(OsStr::from_bytes(&name[..name.len().min(NAME_BYTES)]));
            hidden.push(format!(".{number}.tmp"));
            place.with_file_name(hidden)
        });
        folders.clone().for_each(remove_if_abandoned);
        for folder in folders {
            // What replaces a private file is private from its first byte.
            match DirBuilder::new().mode(0o700).create(&folder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                made => made?,
            }
            // Until it is locked, another writer may take it for abandoned.
            match Self::lock(folder.clone(), true) {
                Ok(Some(draft)) => return fs::create_dir(folder.join(WORK)).map(|()| draft),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    let _ = fs::remove_dir(&folder);
                    return Err(error);
                }
                _ => {}
            }
        }
        Err(io::Error::new(ErrorKind::AlreadyExists, format!("{WRITERS} others are writing it")))
    }

    /// None if another has the draft. Without locks in the file system, that is all but its maker.
    fn lock(folder: PathBuf, is_maker: bool) -> io::Result<Option<Self>> {
        let path = folder.join(LOCK);
        // NFS locks only a file that is open for writing.
        let flags = libc::O_CREAT | libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let lock = File::options().write(true).custom_flags(flags).open(&path)?;
        let is_locked = match lock.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(_)) => is_maker,
        };
        // Its last holder may have removed it between our opening and our locking.
        let is_ours = is_locked && fs::symlink_metadata(&path)?.ino() == lock.metadata()?.ino();
        let contents = folder.join(WORK).join(format!("{:016x}", os::random()));
        Ok(is_ours.then(|| Self { contents, folder, lock: Some(lock) }))
    }

    /// Replaces the folder `place` where the file system cannot exchange two. If the second step
    /// fails or is never reached, removing the draft puts the old folder back.
    pub fn replace_in_two_steps(&self, place: &Path) -> io::Result<()> {
        let aside = self.folder.join(ASIDE);
        fs::create_dir(&aside)?;
        fs::rename(place, aside.join(place.file_name().unwrap_or_default()))?;
        fs::rename(&self.contents, place)?;
        // Half of a deleted folder must never be put back.
        fs::rename(aside, &self.contents)
    }

    fn put_back(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.folder.join(ASIDE)).into_iter().flatten().flatten() {
            let place = folder_of(&self.folder).join(entry.file_name());
            if !place.exists() {
                fs::rename(entry.path(), place)?;
            }
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.put_back().is_ok() {
            // The lock goes last, so that nobody else begins to remove the draft meanwhile.
            let _ = fs::remove_dir_all(self.folder.join(WORK));
            let _ = fs::remove_dir_all(&self.folder);
        }
        // Closing is not enough: a child forked meanwhile shares the lock.
        let _ = self.lock.take().map(|lock| lock.unlock());
        // NFS keeps a removed file under a hidden name until it is closed, and so its folder.
        let _ = fs::remove_dir(&self.folder);
    }
}

/// Removes the drafts that killed writes left in `folder`, for the names that `ours` accepts.
///
/// A write does this by itself for its own name. This is for series whose names do not recur.
pub(crate) fn sweep(folder: &Path, ours: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let inner = name.to_str().and_then(|name| name.strip_prefix('.')?.strip_suffix(".tmp"));
        if inner.and_then(|inner| inner.rsplit_once('.')).is_some_and(|(name, _)| ours(name)) {
            remove_if_abandoned(entry.path());
        }
    }
}

fn remove_if_abandoned(draft: PathBuf) {
    match fs::symlink_metadata(&draft) {
        Ok(found) if found.is_dir() => drop(Draft::lock(draft, false)),
        // The drafts of release 0.1 were plain files.
        Ok(_) => drop(fs::remove_file(draft)),
        Err(_) => {}
    }
}
