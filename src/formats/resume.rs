//! Whether a buffer that exists may stand in for one that would be filled from a path.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::snapshot::folder::{self, Prefer};
use crate::buffer::differs;
use crate::dataset::import::Reading;
use crate::lane::{Kinship, Provenance, SourceFile};
use crate::{Buffer, Error, Result};

/// The one file that `path` stands for. None for a folder of snapshots or of a recording.
pub(super) fn sole_file(path: &Path) -> Option<PathBuf> {
    let minari = ["data/main_data.hdf5", "main_data.hdf5"].map(|file| path.join(file));
    if path.is_dir() { minari.into_iter().find(|file| file.is_file()) } else { Some(path.into()) }
}

/// What tells `path`, read in this way, from any other and from itself once it has changed.
pub(super) fn identify(path: &Path, reading: &Reading) -> Result<SourceFile> {
    let file = sole_file(path).unwrap_or(path.into());
    let failure = |error| Error::io(format!("cannot open {file:?}"), error);
    let metadata = file.metadata().map_err(failure)?;
    let mut keys = reading.keys.clone();
    keys.sort();
    Ok(SourceFile {
        path: file.canonicalize().map_err(failure)?.to_string_lossy().into_owned().into(),
        inode: metadata.ino(),
        bytes: metadata.len(),
        modified: (metadata.mtime(), metadata.mtime_nsec()),
        reading: serde_json::json!([keys, reading.episode_length]).to_string(),
        capacity: None,
    })
}

/// Fails unless `existing` was loaded from this very file, or is the buffer that saved it.
fn check_file(existing: &Buffer, file: &Path, reading: &Reading) -> Result<()> {
    let Provenance { lineage, source } = existing.lanes.provenance()?;
    let wanted = identify(file, reading)?;
    let difference = match source {
        Some(own) if own.is(&wanted) && own.reading == wanted.reading => return Ok(()),
        Some(own) if own.is(&wanted) => format!("it was loaded from {file:?} with other options"),
        Some(own) if own.path == wanted.path => format!("{file:?} has changed since it was loaded"),
        Some(own) => format!("it was loaded from {:?}, not from {file:?}", own.path),
        None => format!("it was not loaded from {file:?}"),
    };
    match folder::moment_of(file)? {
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
        return check_file(existing, &file, reading);
    }
    let Some(newest) = folder::newest_file(path, prefer)? else { return Ok(()) };
    let file = &newest.path;
    let difference = match existing.lanes.lineage()?.kinship(&newest.moment()) {
        Kinship::Successor => return Ok(()),
        Kinship::Behind => format!("it is left from before {file:?}, which has newer steps"),
        Kinship::Stranger => format!("{file:?} is of another run"),
    };
    Err(differs(existing, difference))
}
