//! Whether a buffer that exists may stand in for one that would be filled from a path.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::snapshot::{self, Prefer};
use crate::buffer::differs;
use crate::dataset::import::Reading;
use crate::lane::{Kinship, Provenance, SourceFile};
use crate::{Buffer, Error, Result};

/// What tells `file`, read in this way, from any other and from itself once it has changed.
pub(super) fn identify(file: &Path, reading: &Reading) -> Result<SourceFile> {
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
pub(super) fn check_file(existing: &Buffer, file: &Path, reading: &Reading) -> Result<()> {
    let Provenance { lineage, source } = existing.lanes.provenance()?;
    let wanted = identify(file, reading)?;
    let difference = match source {
        Some(own) if own.is(&wanted) && own.reading == wanted.reading => return Ok(()),
        Some(own) if own.is(&wanted) => format!("it was loaded from {file:?} with other options"),
        Some(own) if own.path == wanted.path => format!("{file:?} has changed since it was loaded"),
        Some(own) => format!("it was loaded from {:?}, not from {file:?}", own.path),
        None => format!("it was not loaded from {file:?}"),
    };
    match snapshot::moment_of(file)? {
        Some(saved) if saved.lineage.branch() == lineage.branch() => Ok(()),
        _ => Err(differs(existing, difference)),
    }
}

/// Fails if `existing` is of another run than the newest file in `folder`, or is behind it.
pub(super) fn check_folder(existing: &Buffer, folder: &Path, prefer: Prefer) -> Result<()> {
    let Some((file, saved)) = snapshot::newest_moment(folder, prefer)? else { return Ok(()) };
    match existing.lanes.lineage()?.kinship(&saved) {
        Kinship::Successor => Ok(()),
        Kinship::Behind => Err(differs(
            existing,
            format_args!("it is left from before {file:?}, which has newer steps"),
        )),
        Kinship::Stranger => Err(differs(existing, format_args!("{file:?} is of another run"))),
    }
}
