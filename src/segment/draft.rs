//! The file of a segment that is being made, which nobody can find until it is given its name.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, MemfdFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::lock::{self, Token};
use super::os;
use crate::{Error, Result};

const HIDDEN_PREFIX: &str = ".stepring-draft.";

/// The name of a draft where a file cannot be without one. Dropping it removes the name.
pub(super) struct HiddenName(PathBuf);

impl Drop for HiddenName {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// An attached file in `folder` or, without a folder, in memory that will never have a name.
pub(super) fn create(folder: Option<&Path>, mode: u32) -> Result<(File, Option<HiddenName>)> {
    let failure = |error| match folder {
        Some(folder) => Error::io(format!("cannot create a buffer in {folder:?}"), error),
        None => Error::io("cannot create a buffer", error),
    };
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let unnamed = match folder {
        Some(folder) => rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR),
        None => rustix::fs::memfd_create("stepring", MemfdFlags::CLOEXEC),
    };
    let (file, name) = match (unnamed, folder) {
        (Err(Errno::OPNOTSUPP | Errno::ISDIR), Some(folder)) => hidden(folder).map_err(failure)?,
        (unnamed, _) => (unnamed.map_err(|error| failure(error.into()))?.into(), None),
    };
    lock::try_lock_file(&file, &Token::Attached, true)?;
    file.set_permissions(Permissions::from_mode(mode)).map_err(failure)?;
    Ok((file, name))
}

/// For NFS, SMB and gVisor, which have no `O_TMPFILE`. It first removes what killed creators left.
fn hidden(folder: &Path) -> io::Result<(File, Option<HiddenName>)> {
    let is_draft = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(HIDDEN_PREFIX.as_bytes())
            // A creator locks its draft before it gives it a size.
            && entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
    };
    for path in fs::read_dir(folder)?.flatten().filter(is_draft).map(|entry| entry.path()) {
        if File::open(&path)
            .is_ok_and(|it| matches!(lock::is_held(&it, &Token::Attached), Ok(false)))
        {
            drop(HiddenName(path));
        }
    }
    let path = folder.join(format!("{HIDDEN_PREFIX}{:016x}", os::random()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    Ok((file, Some(HiddenName(path))))
}

/// Gives a draft the name `path`, in one step. False if that is taken.
pub(super) fn publish(file: &File, hidden: Option<&HiddenName>, path: &Path) -> Result<bool> {
    let named = match hidden {
        None => {
            rustix::fs::linkat(CWD, os::reopening_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)
                .map_err(io::Error::from)
        }
        // NFS has links but no flags for a rename, and SMB may have it the other way round.
        Some(HiddenName(draft)) => {
            match rustix::fs::renameat_with(CWD, draft, CWD, path, RenameFlags::NOREPLACE) {
                Err(Errno::INVAL) => {
                    fs::hard_link(draft, path).and_then(|()| fs::remove_file(draft))
                }
                renamed => renamed.map_err(io::Error::from),
            }
        }
    };
    match named {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(Error::io(format!("cannot create {path:?}"), error)),
    }
}

/// Gives a draft the name `path` and the permissions of the file `old`, in its place, in one step.
#[cfg(feature = "python")]
pub(super) fn replace(
    old: &File,
    file: &File,
    hidden: Option<&HiddenName>,
    path: &Path,
) -> Result<()> {
    // Only a rename replaces a name, and it needs a name to start from.
    let beside = HiddenName(path.with_file_name(format!("{HIDDEN_PREFIX}{:016x}", os::random())));
    publish(file, hidden, &beside.0)?;
    (old.metadata().and_then(|old| file.set_permissions(old.permissions())))
        .and_then(|()| fs::rename(&beside.0, path))
        .map_err(|error| Error::io(format!("cannot replace {path:?}"), error))
}
