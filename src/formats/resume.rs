//! Whether a buffer that exists may stand in for one that would be filled from a path.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::input::{Input, is_data_set};
use super::snapshot::folder::{self, Prefer};
use crate::buffer::differs;
use crate::dataset::import::Reading;
use crate::dataset::{ArrayKind, Group, Member, READ_BYTES, ranges};
use crate::lane::{Kinship, Provenance, SourceFile};
use crate::schema::limits;
use crate::{Buffer, Column, Error, Result, host};

/// The one file that `path` stands for. None for a folder of snapshots or of a recording.
pub(super) fn sole_file(path: &Path) -> Option<PathBuf> {
    let minari = ["data/main_data.hdf5", "main_data.hdf5"].map(|file| path.join(file));
    if path.is_dir() { minari.into_iter().find(|file| file.is_file()) } else { Some(path.into()) }
}

/// What tells `input`, read in this way, from any other and from itself once it has changed.
pub(super) fn identify(input: Input<'_>, reading: &Reading) -> Result<SourceFile> {
    let file = match input {
        Input::Path(path) => sole_file(path).unwrap_or(path.into()),
        Input::Arrays(root) => {
            let mut digest = DefaultHasher::new();
            digest_arrays(root, &mut digest, 0)?;
            return Ok(SourceFile { bytes: digest.finish(), ..unknown(input, reading) });
        }
    };
    let failure = |error| Error::io(format!("cannot open {file:?}"), error);
    let metadata = file.metadata().map_err(failure)?;
    let mut known = SourceFile {
        path: file.canonicalize().map_err(failure)?.to_string_lossy().into_owned().into(),
        inode: metadata.ino(),
        bytes: metadata.len(),
        modified: (metadata.mtime(), metadata.mtime_nsec()),
        ..unknown(input, reading)
    };
    if metadata.is_dir() {
        (known.bytes, known.modified) = (digest_folder(&file, 0)?, (0, 0));
    }
    Ok(known)
}

/// Stands for arrays whose contents nobody has looked at.
pub(super) fn unknown(input: Input<'_>, reading: &Reading) -> SourceFile {
    let mut keys = reading.keys.clone();
    keys.sort();
    let reading = match reading.image_size {
        None => serde_json::json!([keys, reading.episode_length]).to_string(),
        Some(size) => serde_json::json!([keys, reading.episode_length, size]).to_string(),
    };
    let path = input.path().into();
    SourceFile { path, inode: 0, bytes: 0, modified: (0, 0), reading, capacity: None }
}

/// A number that changes with the name, size or time of any file in `folder` or below it.
fn digest_folder(folder: &Path, depth: usize) -> Result<u64> {
    let mut sum = 0_u64;
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        host::check()?;
        let (name, Ok(metadata)) = (entry.file_name(), entry.path().metadata()) else { continue };
        let is_real = entry.file_type().is_ok_and(|it| it.is_dir());
        let own = match metadata.is_dir() {
            // Git and Hugging Face keep their own changing files in hidden folders.
            true if name.as_encoded_bytes().starts_with(b".") => continue,
            // Links can make an endless tree, so only the first level's are followed.
            true if is_real || depth == 0 => (digest_folder(&entry.path(), depth + 1)?, 0, 0),
            _ => (metadata.len(), metadata.mtime(), metadata.mtime_nsec()),
        };
        sum = sum.wrapping_add(BuildHasherDefault::<DefaultHasher>::new().hash_one((name, own)));
    }
    Ok(sum)
}

/// Arrays have no time of change, so all their values are read.
fn digest_arrays(group: &Group, digest: &mut DefaultHasher, depth: usize) -> Result<()> {
    let add = |digest: &mut DefaultHasher, it: &Column| {
        (it.dtype(), it.shape(), it.offsets(), it.bytes()).hash(digest);
    };
    if depth > 2 * limits::NESTING {
        return Err(group.too_deep());
    }
    for name in group.attr_names()? {
        name.hash(digest);
        group.attr_values(&name)?.inspect(|values| add(digest, values));
    }
    for name in group.names()? {
        name.hash(digest);
        let array = match group.get(&name)? {
            Some(Member::Array(array)) => array,
            Some(Member::Group(inner)) => {
                digest_arrays(&inner, digest, depth + 1)?;
                continue;
            }
            _ => continue,
        };
        for rows in ranges(0..array.rows(), (READ_BYTES / array.row_bytes().unwrap_or(1)).max(1)) {
            host::check()?;
            match array.kind() {
                ArrayKind::Fixed(_) => add(digest, &array.read(rows)?),
                ArrayKind::Text | ArrayKind::Blobs => array.for_each_string(rows, &mut |it| {
                    it.hash(digest);
                    Ok(())
                })?,
                _ => {}
            }
        }
    }
    Ok(())
}

/// Fails unless `existing` was loaded from this very input, or is the buffer that saved it.
pub(super) fn check_file(existing: &Buffer, input: Input<'_>, reading: &Reading) -> Result<()> {
    let Provenance { lineage, source, .. } = existing.lanes.provenance()?;
    let (wanted, file) = (identify(input, reading)?, input.path());
    let difference = match source {
        Some(own) if own.is(&wanted) && own.reading == wanted.reading => return Ok(()),
        Some(own) if own.is(&wanted) => format!("it was loaded from {file:?} with other options"),
        Some(own) if own.path == wanted.path && matches!(input, Input::Arrays(_)) => {
            "it was loaded from another mapping, or without exist_ok".into()
        }
        Some(own) if own.path == wanted.path => format!("{file:?} has changed since it was loaded"),
        Some(own) => format!("it was loaded from {:?}, not from {file:?}", own.path),
        None => format!("it was not loaded from {file:?}"),
    };
    let is_file = matches!(input, Input::Path(_)) && !file.is_dir();
    match if is_file { folder::moment_of(file)? } else { None } {
        Some(saved) if saved.lineage.branch() == lineage.branch() => Ok(()),
        _ => Err(differs(existing, difference)),
    }
}

/// Fails unless `existing` may stand in for a buffer that would be filled from `path`. For a
/// folder, it must be of the same run as the newest file there, and not behind it.
pub(super) fn check_source(
    existing: &Buffer,
    path: &Path,
    reading: &Reading,
    prefer: Prefer,
) -> Result<()> {
    if let Some(file) = sole_file(path) {
        return check_file(existing, Input::Path(&file), reading);
    }
    let Some(newest) = folder::newest_file(path, prefer)? else {
        // To `restore`, a folder without a snapshot is that of a run which has saved none yet.
        let may_be_new = matches!(prefer, Prefer::Snapshot) && !is_data_set(path);
        return if may_be_new { Ok(()) } else { check_file(existing, Input::Path(path), reading) };
    };
    let file = &newest.path;
    let difference = match existing.lanes.lineage()?.kinship(&newest.moment()) {
        Kinship::Successor => return Ok(()),
        Kinship::Behind => format!("it is left from before {file:?}, which has newer steps"),
        Kinship::Stranger => format!("{file:?} is of another run"),
    };
    Err(differs(existing, difference))
}
