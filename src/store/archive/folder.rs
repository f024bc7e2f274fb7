//! Folders of snapshots and of recordings: the names in them, and which file is the newest.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::layout;
use super::part::{self, Part};
use crate::error::bail;
use crate::store::atomic;
use crate::store::hdf5::{Attr, Group};
use crate::{Error, Result, host};

/// Files named `STEM-000001.h5` and so on.
#[derive(Clone, Copy)]
pub(super) struct Series(&'static str);

pub(super) const SNAPSHOTS: Series = Series("snapshot");
pub(super) const PARTS: Series = Series("part");

impl Series {
    pub fn path(self, folder: &Path, number: u64) -> PathBuf {
        folder.join(format!("{}-{number:06}.h5", self.0))
    }

    fn number(self, name: &str) -> Option<u64> {
        let digits = name.strip_prefix(self.0)?.strip_prefix('-')?.strip_suffix(".h5")?;
        digits.parse().ok().filter(|number| format!("{number:06}") == digits && digits.len() < 18)
    }

    /// The numbers that `folder` has, rising.
    pub fn numbers(self, folder: &Path) -> Result<Vec<u64>> {
        let mut numbers: Vec<_> =
            files(folder)?.iter().filter_map(|it| self.number_of(it)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    fn number_of(self, path: &Path) -> Option<u64> {
        self.number(path.file_name()?.to_str()?)
    }

    /// Makes `folder` if need be, and removes what killed writes have left in it.
    pub fn prepare(self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)
            .map_err(|error| Error::io(format!("cannot make the folder {folder:?}"), error))?;
        atomic::sweep(folder, |name| self.number(name).is_some());
        Ok(())
    }
}

/// The files in `folder` that are not hidden, as temporaries are. None if there is no such folder.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| Error::io(format!("cannot list {folder:?}"), error))?,
    };
    let shown = entries.flatten().filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    Ok(shown.map(|entry| entry.path()).filter(|path| path.is_file()).collect())
}

/// When a snapshot was saved, in seconds. None for what is surely no snapshot.
fn saved_at(path: &Path) -> Option<f64> {
    let stated = Group::open(path)
        .and_then(|root| part::is_ours(&root)?.then(|| root.attr(layout::TIME_ATTR)).transpose());
    let is_hdf5 = path.extension().is_some_and(|it| it == "h5" || it == "hdf5");
    match stated {
        Ok(Some(Some(Attr::Float(seconds)))) => Some(seconds),
        Ok(None) => None,
        Err(_) if !is_hdf5 => None,
        _ => {
            let modified = path.metadata().and_then(|it| it.modified()).ok()?;
            Some(modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64())
        }
    }
}

/// The files that may be snapshots, newest first.
fn snapshots(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    // Numbers order a series, whatever the clocks said. Other files go among it by their times.
    let mut latest = 0.0_f64;
    for path in SNAPSHOTS.numbers(folder)?.into_iter().map(|it| SNAPSHOTS.path(folder, it)) {
        latest = latest.max(saved_at(&path).unwrap_or(0.0));
        found.push((latest, path));
    }
    for path in files(folder)? {
        if SNAPSHOTS.number_of(&path).or(PARTS.number_of(&path)).is_none() {
            found.extend(saved_at(&path).map(|time| (time, path)));
        }
    }
    found.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}

/// The newest snapshot in `folder` that is whole. None if it has no snapshot at all.
pub(super) fn newest_snapshot(folder: &Path) -> Result<Option<Part>> {
    let mut failures = Vec::new();
    for path in snapshots(folder)? {
        match Part::open(&path).and_then(|part| part.verify().map(|()| part)) {
            Ok(part) if failures.is_empty() => return Ok(Some(part)),
            Ok(part) => {
                host::warn(&format!(
                    "{path:?} is used, as newer files are not whole: {}",
                    failures.join(". ")
                ))?;
                return Ok(Some(part));
            }
            Err(Error::Format(failure)) => failures.push(failure),
            // A snapshotter has just replaced it by a newer one.
            Err(Error::NotFound(_)) if !path.exists() => return newest_snapshot(folder),
            Err(other) => return Err(other),
        }
    }
    match failures.first() {
        Some(failure) => bail!(Format, "no snapshot in {folder:?} is whole: {failure}"),
        None => Ok(None),
    }
}

/// The path of `folder` that stays right when the working directory changes.
pub(super) fn fixed(folder: &Path) -> Result<PathBuf> {
    std::path::absolute(folder).map_err(|error| Error::io(format!("cannot use {folder:?}"), error))
}
