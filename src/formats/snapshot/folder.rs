//! Folders of snapshots and of recordings: the names in them, and which file is the newest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rustix::fs::{FileType, RawDir};

use super::file::SnapshotFile;
use super::manifest::is_ours;
use crate::error::{bail, ensure};
use crate::formats::{atomic, carrier};
use crate::lane::Moment;
use crate::segment::{Locks, Token};
use crate::{Error, Result, host};

/// Files named `STEM-000001.h5` and so on.
#[derive(Clone, Copy)]
pub(crate) struct Series(&'static str);

pub(crate) const SNAPSHOTS: Series = Series("snapshot");
pub(crate) const PARTS: Series = Series("part");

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

    /// Makes `folder` if need be, removes what killed writes have left in it, and sees that it can
    /// be written. Gives the path of it that stays right when the working directory changes.
    pub fn prepare(self, folder: &Path) -> Result<PathBuf> {
        atomic::make_folder(folder)?;
        atomic::sweep(folder, |name| self.number(name).is_some());
        atomic::check_writable(folder)?;
        std::path::absolute(folder)
            .map_err(|error| Error::io(format!("cannot use {folder:?}"), error))
    }
}

/// Holds `folder` for the worker `own`, without leaving a file there. Fails if one of `rivals` has
/// it, in a message that begins with `rival`.
pub(crate) fn claim(folder: &Path, own: &Token, rivals: &[Token], rival: &str) -> Result<Locks> {
    let locks = Locks::of_folder(folder).map_err(|error| atomic::cannot_write(folder, error))?;
    let is_free = !locks.meets_rival(own, rivals);
    ensure!(is_free, AlreadyExists, "{rival} {folder:?}; stop that, or choose another folder");
    Ok(locks)
}

/// The files in `folder` that are not hidden, as drafts are. None if there is no such folder.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    match list_at_once(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(|error| Error::io(format!("cannot list {folder:?}"), error)),
    }
}

/// Lists with one system call, during which no name changes. `read_dir` takes several, and so can
/// miss both the snapshot that is being removed and the one that has replaced it.
fn list_at_once(folder: &Path) -> io::Result<Vec<PathBuf>> {
    /// More than an entry takes besides its name.
    const ENTRY_BYTES: usize = 32;
    let mut room = 64 << 10;
    loop {
        let (mut buffer, mut files, mut used) = (Vec::with_capacity(room), Vec::new(), 0);
        let mut entries = RawDir::new(fs::File::open(folder)?, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            used += ENTRY_BYTES + name.len();
            let path = folder.join(OsStr::from_bytes(name));
            let is_file = match entry.file_type() {
                FileType::Symlink | FileType::Unknown => path.is_file(),
                kind => kind == FileType::RegularFile,
            };
            files.extend((is_file && !name.starts_with(b".")).then_some(path));
        }
        if used <= room {
            return Ok(files);
        }
        room = 2 * used;
    }
}

/// A file that may be a snapshot, with what its manifest says or why that cannot be read.
struct Candidate {
    path: PathBuf,
    time: f64,
    part: Result<SnapshotFile>,
}

impl Candidate {
    /// None for what is surely no snapshot. An error if a later release wrote it, since going back
    /// past such a file would lose its steps.
    fn open(path: PathBuf) -> Result<Option<Self>> {
        let is_hdf5 = path.extension().is_some_and(|it| it == "h5" || it == "hdf5");
        let part = match carrier::open(&path).and_then(|root| Ok((is_ours(&root)?, root))) {
            Ok((false, _)) => return Ok(None),
            Ok((true, root)) => match SnapshotFile::read(&root, &path) {
                Err(newer @ Error::Newer { .. }) => return Err(newer),
                read => read,
            },
            Err(_) if !is_hdf5 => return Ok(None),
            Err(error) => Err(error),
        };
        let modified =
            || path.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok();
        let time = match &part {
            Ok(part) => part.saved_at,
            Err(_) => modified().unwrap_or_default().as_secs_f64(),
        };
        Ok(Some(Self { path, time, part }))
    }

    fn origin(&self) -> Option<u64> {
        self.part.as_ref().ok().map(|part| part.manifest.origin)
    }

    /// Whether a snapshotter has replaced it by a newer one since the folder was listed.
    fn has_vanished(&self) -> bool {
        self.part.is_err() && !self.path.exists()
    }
}

/// Offers `take` the snapshots of the folder's run, newest first, until it has one.
///
/// The run is that of the newest in the series. Other files count only if they are of that run.
fn find_snapshot<T>(
    folder: &Path,
    mut take: impl FnMut(Candidate) -> Result<Option<T>>,
) -> Result<Option<T>> {
    'listing: loop {
        let (mut series, mut others) = (Vec::new(), Vec::new());
        for path in files(folder)? {
            host::check()?;
            match (SNAPSHOTS.number_of(&path), PARTS.number_of(&path)) {
                (Some(number), _) => series.push((number, path)),
                (None, None) => others.extend(Candidate::open(path)?),
                (None, Some(_)) => {}
            }
        }
        series.sort_unstable();
        others.sort_by(|a, b| a.time.total_cmp(&b.time));
        let mut origin = None;
        // Numbers order a series, whatever the clocks said. Other files go among it by their times.
        while !series.is_empty() || !others.is_empty() {
            let numbered = match series.pop() {
                Some((_, path)) => match Candidate::open(path)? {
                    Some(numbered) if numbered.has_vanished() => continue 'listing,
                    None => continue,
                    numbered => numbered,
                },
                None => None,
            };
            origin = match &numbered {
                Some(numbered) => origin.or(numbered.origin()),
                None => origin.map_or_else(|| sole_origin(folder, &others), |it| Ok(Some(it)))?,
            };
            let later = match &numbered {
                Some(_) if origin.is_none() => others.len(),
                Some(numbered) => others.partition_point(|it| it.time <= numbered.time),
                None => 0,
            };
            for candidate in others.split_off(later).into_iter().rev().chain(numbered) {
                if candidate.origin().is_none_or(|own| Some(own) == origin)
                    && let Some(taken) = take(candidate)?
                {
                    return Ok(Some(taken));
                }
            }
        }
        return Ok(None);
    }
}

/// The run of snapshots that are in no series, if they are all of one.
fn sole_origin(folder: &Path, snapshots: &[Candidate]) -> Result<Option<u64>> {
    let mut known = snapshots.iter().filter(|it| it.origin().is_some());
    let Some(first) = known.next() else { return Ok(None) };
    match known.find(|it| it.origin() != first.origin()) {
        Some(other) => bail!(
            Format,
            "{folder:?} holds snapshots of different runs, such as {:?} and {:?}; give the path of \
             the one that you mean",
            first.path,
            other.path
        ),
        None => Ok(first.origin()),
    }
}

/// The newest snapshot in `folder` that is whole. None if it has no snapshot at all.
pub(crate) fn newest_snapshot(folder: &Path) -> Result<Option<SnapshotFile>> {
    let mut failures = Vec::new();
    let found = find_snapshot(folder, |candidate| {
        match candidate.part.and_then(|part| part.verify().map(|()| part)) {
            Err(Error::Format(failure)) => failures.push(failure),
            verified => return verified.map(Some),
        }
        Ok(None)
    })?;
    match (&found, failures.first()) {
        (None, Some(failure)) => bail!(
            Format,
            "{folder:?} has a file that is not whole, and no snapshot that is: {failure}"
        ),
        (Some(SnapshotFile { path, .. }), Some(_)) => {
            let failures = failures.join(". ");
            host::warn(&format!("{path:?} is used, as newer files are not whole: {failures}"))?;
        }
        (_, None) => {}
    }
    Ok(found)
}

/// The newest of a series whose manifest can be read.
pub(crate) fn newest_of(series: Series, folder: &Path) -> Result<Option<SnapshotFile>> {
    for number in series.numbers(folder)?.into_iter().rev() {
        if let Some(Candidate { part: Ok(part), .. }) =
            Candidate::open(series.path(folder, number))?
        {
            return Ok(Some(part));
        }
    }
    Ok(None)
}

/// What a folder that has both snapshots and a recording stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefer {
    /// The buffer as it last was.
    Snapshot,
    /// Every step. It is an error if a snapshot has some that the recording lacks.
    Recording,
}

/// The newest file of what `folder` stands for. Only manifests are read.
pub(crate) fn newest_file(folder: &Path, prefer: Prefer) -> Result<Option<SnapshotFile>> {
    let snapshot = find_snapshot(folder, |candidate| Ok(candidate.part.ok()))?;
    if snapshot.is_some() && prefer == Prefer::Snapshot {
        return Ok(snapshot);
    }
    let Some(part) = newest_of(PARTS, folder)? else { return Ok(snapshot) };
    if let Some(snapshot) = snapshot {
        let saved = snapshot.moment();
        let recorded = saved.lineage.steps_by(&part.moment());
        ensure!(
            recorded.is_some_and(|it| it.iter().zip(&saved.steps).all(|(it, saved)| it >= saved)),
            Format,
            "{folder:?} holds a recording, and {:?} has steps that it lacks; give that file's path, \
             or move the recording to a folder of its own",
            snapshot.path
        );
    }
    Ok(Some(part))
}

/// The moment that a file was saved at, if it is one of ours and its manifest can be read.
pub(crate) fn moment_of(file: &Path) -> Result<Option<Moment>> {
    Ok(Candidate::open(file.into())?.and_then(|it| it.part.ok()).map(|part| part.moment()))
}
