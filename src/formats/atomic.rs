//! Putting a file or a folder in its place in one step, and durably. Every writer of files uses it.
//!
//! The contents are written in a [`Draft`] beside their place, synced, and renamed. A link is
//! followed, what is replaced passes on its mode and owner, and neither a buffer nor anything that
//! the user may not write is ever replaced.

mod draft;

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use self::draft::Draft;
pub(crate) use self::draft::sweep;
use crate::error::ensure;
use crate::segment::kill_point;
use crate::segment::layout::MAGIC;
use crate::{Error, Result};

/// As many links in a row as Linux follows.
const MOST_LINKS: usize = 40;

/// Has `write` make a file at the path that it is given, then syncs it and moves it to `path`.
pub(crate) fn replace_file<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    ensure!(
        path.is_file() || !path.exists(),
        AlreadyExists,
        "{path:?} exists and is not a file; choose another path"
    );
    publish(path, write, |draft, place| fs::rename(&draft.contents, place))
}

/// Like [`replace_file`], but fails with [`Error::AlreadyExists`] rather than replace anything.
pub(crate) fn create_file<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    if path.exists() {
        return Err(cannot_write(path, ErrorKind::AlreadyExists.into()));
    }
    publish(path, write, |draft, place| move_unless_taken(&draft.contents, place))
}

/// Has `write` fill an empty folder, then syncs it and moves it to `path`.
///
/// A folder that was at `path` is deleted: the caller must have checked that it may be.
pub(crate) fn replace_folder<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let fill = |folder: &Path| {
        fs::create_dir(folder).map_err(|error| cannot_write(path, error))?;
        write(folder)
    };
    publish(path, fill, |draft, place| match fs::rename(&draft.contents, place) {
        // POSIX allows either answer for a folder that is not empty, and XFS gives the second.
        Err(error)
            if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) =>
        {
            match renameat_with(CWD, &draft.contents, CWD, place, RenameFlags::EXCHANGE) {
                Err(error) if lacks_rename_flags(error) => draft.replace_in_two_steps(place),
                exchanged => Ok(exchanged?),
            }
        }
        moved => moved,
    })
}

/// Makes `folder` and those above it, unless they are there, so that they outlast a power cut.
pub(crate) fn make_folder(folder: &Path) -> Result<()> {
    let failed = |error| Error::io(format!("cannot make the folder {folder:?}"), error);
    let place = follow_links(folder).map_err(failed)?;
    let is_new = |above: &&Path| !above.as_os_str().is_empty() && !above.exists();
    let new: Vec<_> = place.ancestors().take_while(is_new).collect();
    fs::create_dir_all(&place).map_err(failed)?;
    new.into_iter().try_for_each(|made| sync_folder(folder_of(made))).map_err(failed)
}

/// Fails as writing a file in `folder` would, and leaves nothing there.
pub(crate) fn check_writable(folder: &Path) -> Result<()> {
    Draft::beside(&folder.join("stepring")).map(drop).map_err(|error| cannot_write(folder, error))
}

/// The folder that holds `path`.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn cannot_write(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::AlreadyExists => {
            Error::AlreadyExists(format!("cannot write {path:?}: {error}; choose another path"))
        }
        _ => Error::io(format!("cannot write {path:?}"), error),
    }
}

fn publish<T>(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<T>,
    move_in: impl FnOnce(&Draft, &Path) -> io::Result<()>,
) -> Result<T> {
    let failed = |error| cannot_write(path, error);
    let place = follow_links(path).map_err(failed)?;
    ensure!(place.file_name().is_some(), Schema, "{path:?} does not end in a name; add one");
    check_replaceable(&place)?;
    let draft = Draft::beside(&place).map_err(failed)?;
    kill_point("replace.claimed");
    let made = write(&draft.contents)?;
    kill_point("replace.written");
    complete(&draft.contents, &place).map_err(failed)?;
    // Writing may have taken minutes.
    check_replaceable(&place)?;
    move_in(&draft, &place).map_err(failed)?;
    kill_point("replace.renamed");
    sync_folder(folder_of(&place)).map_err(failed)?;
    Ok(made)
}

/// Where opening `path` would write, which need not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    // The kernel refuses a circle of links, and a stranger's link in a folder such as /tmp.
    path.try_exists()?;
    // This drops a final slash, with which the name of a link would mean what it points to.
    let tidy = |path: &Path| path.components().collect::<PathBuf>();
    let next = |link: &PathBuf| Some(tidy(&folder_of(link).join(fs::read_link(link).ok()?)));
    let places = std::iter::successors(Some(tidy(path)), next);
    Ok(places.take(MOST_LINKS + 1).last().unwrap_or_default())
}

/// Renaming asks only for the right to write the folder, so what `place` allows is checked here.
fn check_replaceable(place: &Path) -> Result<()> {
    if let Err(error @ (Errno::ACCESS | Errno::PERM)) = rustix::fs::access(place, Access::WRITE_OK)
    {
        let context = format!("{place:?} is protected; make it writable, or choose another path");
        return Err(Error::io(context, error));
    }
    ensure!(
        !is_buffer(place),
        AlreadyExists,
        "{place:?} is the file of a buffer; choose another path, or remove the buffer first"
    );
    let entries = fs::read_dir(place).into_iter().flatten().flatten();
    let mut deleted = entries.filter(|entry| !entry.path().is_symlink());
    deleted.try_for_each(|entry| check_replaceable(&entry.path()))
}

/// A buffer begins with its magic and a small version number, as no text does.
pub(crate) fn is_buffer(path: &Path) -> bool {
    let mut words = [[0; 8]; 2];
    path.is_file()
        && File::open(path).and_then(|it| it.read_exact_at(words.as_flattened_mut(), 0)).is_ok()
        && words[0] == MAGIC
        && u64::from_ne_bytes(words[1]) <= u32::MAX.into()
}

/// Syncs `new` and all in it, each with the permissions of its counterpart under `old`.
fn complete(new: &Path, old: &Path) -> io::Result<()> {
    let file = File::open(new)?;
    let is_folder = file.metadata()?.is_dir();
    if is_folder {
        for entry in fs::read_dir(new)? {
            let name = entry?.file_name();
            complete(&new.join(&name), &old.join(&name))?;
        }
    }
    if let Ok(old) = fs::metadata(old) {
        copy_permissions(&old, &file)?;
    }
    if is_folder { sync_folder(new) } else { file.sync_all() }
}

fn copy_permissions(old: &Metadata, new: &File) -> io::Result<()> {
    let (present, mut mode) = (new.metadata()?, old.mode() & 0o7777);
    if present.gid() != old.gid() && fchown(new, None, Some(old.gid())).is_err() {
        // The group that the file has instead gets no more than everybody had.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    // A file system with fixed modes refuses to set any.
    if present.mode() & 0o7777 != mode {
        new.set_permissions(Permissions::from_mode(mode))?;
    }
    if present.uid() != old.uid() {
        // Only root may give a file away.
        let _ = fchown(new, Some(old.uid()), None);
    }
    Ok(())
}

fn move_unless_taken(file: &Path, place: &Path) -> io::Result<()> {
    match renameat_with(CWD, file, CWD, place, RenameFlags::NOREPLACE) {
        Err(error) if lacks_rename_flags(error) => match fs::hard_link(file, place) {
            // A mounted object store has no links either, and so no atomic way at all.
            Err(error) if error.kind() != ErrorKind::AlreadyExists && !place.exists() => {
                fs::rename(file, place)
            }
            linked => linked,
        },
        moved => Ok(moved?),
    }
}

/// NFS and many FUSE file systems have only the plain `rename`.
fn lacks_rename_flags(error: Errno) -> bool {
    matches!(error, Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // SMB and some FUSE file systems cannot sync a folder, nor can anyone who may not read it.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
            Ok(())
        }
        synced => synced,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::fs::symlink;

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

    #[test]
    fn a_new_file_never_replaces_one_that_appeared_meanwhile() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.h5");
        let late = create_file(&path, |outer| {
            create_file(&path, |inner| put(inner, "first"))?;
            put(outer, "second")
        });
        assert!(matches!(late, Err(Error::AlreadyExists(_))));
        assert_eq!(fs::read_to_string(&path).unwrap(), "first");
        assert_eq!(names(folder.path()), ["a.h5"]);
    }

    #[test]
    fn links_are_followed_even_to_a_file_that_is_yet_to_be() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        make_folder(&at("disk/run")).unwrap();
        check_writable(&at("disk/run")).unwrap();
        symlink("run/a.h5", at("disk/inner")).unwrap();
        symlink("disk/inner", at("outer")).unwrap();
        for text in ["old", "new"] {
            replace_file(&at("outer"), |draft| put(draft, text)).unwrap();
            assert_eq!(fs::read_to_string(at("disk/run/a.h5")).unwrap(), text);
        }
        assert!(at("outer").is_symlink() && at("disk/inner").is_symlink());
        assert_eq!(names(&at("disk/run")), ["a.h5"]);
        symlink("circle", at("circle")).unwrap();
        assert!(replace_file(&at("circle"), |draft| put(draft, "")).is_err());
    }

    #[test]
    fn a_folder_that_a_killed_swap_had_moved_aside_is_put_back() {
        let folder = tempfile::tempdir().unwrap();
        let (path, draft) = (folder.path().join("data"), folder.path().join(".data.0.tmp"));
        make_folder(&draft.join("work/aside/data")).unwrap();
        put(&draft.join("work/aside/data/old"), "").unwrap();
        assert!(replace_folder(&path, |_| Err::<(), _>(Error::Interrupted)).is_err());
        assert_eq!(names(&path), ["old"]);
        assert_eq!(names(folder.path()), ["data"]);
    }
}
