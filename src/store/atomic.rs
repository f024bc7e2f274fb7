//! Replacing a file or a folder in one step.
//!
//! The new contents are written beside their place as `.NAME.0.tmp`, locked while their writer
//! lives. The name is fixed so that the next write finds and removes what a killed one left; only
//! writes that run at the same time use higher numbers.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::error::{bail, ensure};
use crate::segment::kill_point;
use crate::{Error, Result};

/// Writes to one path that may run at the same time.
const WRITERS: usize = 64;
/// How much of a name goes into its temporary's, which must stay below 255 bytes.
const NAME_BYTES: usize = 200;

/// Has `write` fill a temporary file, then syncs it and moves it to `path`.
pub(crate) fn replace_file<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let old = fs::metadata(path).ok();
    ensure!(
        old.as_ref().is_none_or(fs::Metadata::is_file),
        AlreadyExists,
        "{path:?} exists and is not a file; choose another path"
    );
    let failed = |error| cannot_write(path, error);
    let temporary = Temporary::claim(path, File::create_new)?;
    if let Some(old) = old {
        // A private file stays private, but we must be able to write the new one.
        let mode = std::os::unix::fs::PermissionsExt::from_mode(old.mode() & 0o777 | 0o600);
        temporary.handle.set_permissions(mode).map_err(failed)?;
    }
    kill_point("replace.claimed");
    let made = write(&temporary.path)?;
    kill_point("replace.written");
    temporary.handle.sync_all().map_err(failed)?;
    fs::rename(&temporary.path, path).map_err(failed)?;
    kill_point("replace.renamed");
    sync(folder_of(path)).map_err(failed)?;
    Ok(made)
}

/// Has `write` fill a temporary folder, then syncs it and moves it to `path`.
///
/// Whatever was at `path` is deleted: the caller must have checked that it may be.
pub(crate) fn replace_folder<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let failed = |error| cannot_write(path, error);
    let temporary = Temporary::claim(path, |at| fs::create_dir(&at).and_then(|()| open(&at)))?;
    let made = write(&temporary.path)?;
    sync_tree(&temporary.path).map_err(failed)?;
    match fs::rename(&temporary.path, path) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            renameat_with(CWD, &temporary.path, CWD, path, RenameFlags::EXCHANGE)
                .map_err(|error| failed(error.into()))?;
            remove_if_abandoned(&temporary.path);
        }
        moved => moved.map_err(failed)?,
    }
    sync(folder_of(path)).map_err(failed)?;
    Ok(made)
}

/// Removes the temporaries that killed writes left in `folder`, for the names that `ours` accepts.
///
/// A write does this by itself for its own name. This is for series whose names do not recur.
pub(crate) fn sweep(folder: &Path, ours: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let inner = name.to_str().and_then(|name| name.strip_prefix('.')?.strip_suffix(".tmp"));
        if inner.and_then(|inner| inner.rsplit_once('.')).is_some_and(|(name, _)| ours(name)) {
            remove_if_abandoned(&entry.path());
        }
    }
}

/// The folder that holds `path`.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A locked temporary, removed on drop unless it was moved.
struct Temporary {
    path: PathBuf,
    handle: File,
}

impl Temporary {
    fn claim(target: &Path, create: impl Fn(PathBuf) -> io::Result<File>) -> Result<Self> {
        let Some(name) = target.file_name().map(OsStr::as_bytes) else {
            bail!(Schema, "{target:?} does not end in a name; add one");
        };
        let candidates = (0..WRITERS).map(|number| {
            let mut temporary = OsString::from(".");
            temporary.push(OsStr::from_bytes(&name[..name.len().min(NAME_BYTES)]));
            temporary.push(format!(".{number}.tmp"));
            target.with_file_name(temporary)
        });
        candidates.clone().for_each(|path| remove_if_abandoned(&path));
        for path in candidates {
            let handle = match create(path.clone()) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                created => created.map_err(|error| cannot_write(target, error))?,
            };
            // Until it is locked, another writer may take it for abandoned. Where the file system
            // has no locks, nobody can.
            let taken = matches!(handle.try_lock(), Err(fs::TryLockError::WouldBlock));
            if !taken && is_at(&handle, &path) {
                return Ok(Self { path, handle });
            }
        }
        bail!(
            AlreadyExists,
            "{WRITERS} others are writing {target:?}; wait, or choose another path"
        )
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        remove(&self.handle, &self.path);
        // Closing is not enough: a child forked meanwhile shares the lock.
        let _ = self.handle.unlock();
    }
}

fn remove_if_abandoned(path: &Path) {
    if let Ok(handle) = open(path)
        && handle.try_lock().is_ok()
    {
        remove(&handle, path);
    }
}

fn remove(handle: &File, path: &Path) {
    if is_at(handle, path) {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
}

fn is_at(handle: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let at_path = fs::symlink_metadata(path).map(identity).ok();
    at_path.is_some() && at_path == handle.metadata().map(identity).ok()
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    sync(path)
}

pub(crate) fn cannot_write(path: &Path, error: io::Error) -> Error {
    Error::io(format!("cannot write {path:?}"), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<OsString> {
        let mut names: Vec<_> =
            fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    }

    fn put(path: &Path, text: &str) -> Result<()> {
        fs::write(path, text).map_err(|error| cannot_write(path, error))
    }

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.h5");
        replace_file(&path, |at| put(at, "old")).unwrap();
        let failed = replace_file(&path, |at| put(at, "new").and(Err::<(), _>(Error::Interrupted)));
        assert!(matches!(failed, Err(Error::Interrupted)));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(names(folder.path()), ["a.h5"]);
    }

    #[test]
    fn what_a_killed_write_left_is_removed_and_a_live_write_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.h5");
        put(&folder.path().join(".a.h5.0.tmp"), "killed").unwrap();
        put(&folder.path().join(".b.h5.0.tmp"), "killed").unwrap();
        replace_file(&path, |outer| {
            put(outer, "outer")?;
            sweep(folder.path(), |name| name.ends_with(".h5"));
            replace_file(&path, |inner| put(inner, "inner"))
        })
        .unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "outer");
        assert_eq!(names(folder.path()), ["a.h5"]);
    }

    #[test]
    fn a_folder_is_replaced_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data");
        replace_folder(&path, |at| put(&at.join("old"), "")).unwrap();
        replace_folder(&path, |at| put(&at.join("new"), "")).unwrap();
        assert_eq!(names(&path), ["new"]);
        assert_eq!(names(folder.path()), ["data"]);
    }
}
