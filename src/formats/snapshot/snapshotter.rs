//! Snapshots into a folder, by the clock or by steps, of which the newest few are kept.

use std::cell::RefCell;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::SaveOptions;
use super::folder::{self, SNAPSHOTS};
use super::metadata::{Metadata, MetadataSource};
use crate::error::{bail, ensure};
use crate::formats::atomic;
use crate::formats::background::{Background, Routine};
use crate::lane::{Kinship, Lineage};
use crate::sample::setters;
use crate::segment::{Job, Locks, Token, WORKER_IDS, kill_point};
use crate::{Buffer, Error, Result, host};

/// When to take snapshots and how many to keep, from [`Snapshotter::options`].
#[derive(Clone, Debug)]
pub struct SnapshotterOptions {
    pub(crate) every: Option<Duration>,
    pub(crate) every_steps: Option<u64>,
    keep: usize,
    save: SaveOptions,
    metadata: Option<MetadataSource>,
}

impl SnapshotterOptions {
    setters! {
        /// Takes one whenever so much time has passed since the last began.
        every(interval: Duration) = Some(interval);
        /// Takes one whenever so many steps have been written since the last.
        every_steps(steps: u64) = Some(steps);
        /// Removes all but so many of the newest, by default 3.
        keep(count: usize) = count;
        /// How each is written.
        save(options: SaveOptions) = options;
    }

    /// Calls `function` before each snapshot for a map or struct, which [`Buffer::metadata`] gives back.
    ///
    /// If that fails, a periodic or last snapshot is taken with the last good metadata, and the
    /// snapshot that first had this is kept.
    #[must_use]
    pub fn metadata<T: serde::Serialize>(
        self,
        function: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self { metadata: Some(MetadataSource::new(function)), ..self }
    }

    /// Starts taking snapshots in a thread of its own. `folder` is made if need be.
    pub fn start(&self, buffer: &Buffer, folder: impl AsRef<Path>) -> Result<Snapshotter> {
        let rotation = SharedRotation::new(self.rotation(buffer, folder.as_ref())?);
        let background = Background::start("stepring-snapshots", rotation.clone(), drop)?;
        Ok(Snapshotter { background, rotation })
    }

    pub(crate) fn rotation(&self, buffer: &Buffer, folder: &Path) -> Result<Rotation> {
        ensure!(self.keep > 0, Schema, "keep is 0; keep at least the newest snapshot");
        ensure!(
            self.every != Some(Duration::ZERO) && self.every_steps != Some(0),
            Schema,
            "the interval between snapshots is 0; give a positive one"
        );
        let (folder, lineage) = (SNAPSHOTS.prepare(folder)?, buffer.lanes.lineage()?);
        let own = buffer.lanes.segment().header.identity % WORKER_IDS;
        let others =
            [0..own, own + 1..WORKER_IDS].map(|ids| Token::Workers(Job::Snapshotting, ids));
        let (own, rival) = (
            Token::Worker(Job::Snapshotting, own),
            "snapshots of another buffer are being taken into",
        );
        let claim = folder::claim(&folder, &own, &others, rival)?;
        check_newest(&folder, &lineage)?;
        let newest = SNAPSHOTS.numbers(&folder)?.last().map(|&it| SNAPSHOTS.path(&folder, it));
        Ok(Rotation {
            last_good: (newest, buffer.lanes.provenance()?.metadata),
            buffer: buffer.clone(),
            folder,
            lineage,
            _claim: claim,
            options: self.clone(),
            began: Instant::now(),
            steps: buffer.steps_written(),
        })
    }
}

/// Fails if a snapshot of this lineage would hide the steps of the folder's newest from a restore.
fn check_newest(folder: &Path, lineage: &Lineage) -> Result<()> {
    let Some(newest) = folder::newest_of(SNAPSHOTS, folder)? else { return Ok(()) };
    let whose = match lineage.kinship(&newest.moment()) {
        Kinship::Successor => return Ok(()),
        Kinship::Behind => "has steps of this run that this buffer lacks",
        Kinship::Stranger => "is a snapshot of another run",
    };
    bail!(
        AlreadyExists,
        "{:?} {whose}; to go on from it, create the buffer anew and restore it from {folder:?}, and \
         otherwise choose another folder",
        newest.path
    )
}

/// Takes snapshots in the background, as `snapshot-000001.h5` and so on.
///
/// It refuses a folder whose newest snapshot is of another run, or is ahead of the buffer.
/// After a failure it warns, and tries again next time. Dropping it stops it without a last snapshot.
pub struct Snapshotter {
    background: Background<SharedRotation>,
    rotation: SharedRotation,
}

impl Snapshotter {
    /// Begins to describe one. Without an interval it takes only the last snapshot.
    pub fn options() -> SnapshotterOptions {
        let save = SaveOptions::new();
        SnapshotterOptions { every: None, every_steps: None, keep: 3, save, metadata: None }
    }

    /// Takes a snapshot in this thread, and gives its path. If the metadata fails, it takes none.
    pub fn save_now(&self) -> Result<PathBuf> {
        ensure!(
            self.background.is_ours(),
            Closed,
            "this snapshotter belongs to the process that this one was forked from"
        );
        self.rotation.with(Rotation::take)
    }

    /// Stops it, takes a last snapshot, and gives its path. If only the metadata fails, the snapshot
    /// is taken and that error is returned.
    pub fn finish(mut self) -> Result<PathBuf> {
        let (path, failure) = self.background.stop()?.with(Rotation::take_in_any_case)?;
        failure.map_or(Ok(path), Err)
    }
}

impl std::fmt::Debug for Snapshotter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshotter").finish_non_exhaustive()
    }
}

/// A rotation that its thread and [`Snapshotter::save_now`] take turns at.
#[derive(Clone)]
struct SharedRotation(Arc<ReentrantMutex<RefCell<Rotation>>>);

impl SharedRotation {
    fn new(rotation: Rotation) -> Self {
        Self(Arc::new(ReentrantMutex::new(rotation.into())))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Rotation) -> Result<T>) -> Result<T> {
        loop {
            let Some(turn) = self.0.try_lock_for(Duration::from_millis(20)) else {
                host::check()?;
                continue;
            };
            let Ok(mut rotation) = turn.try_borrow_mut() else {
                bail!(Timeout, "a snapshot was asked for from within its own metadata")
            };
            let done = work(&mut rotation);
            drop(rotation);
            // Otherwise a thread that is always due would keep `save_now` waiting.
            ReentrantMutexGuard::unlock_fair(turn);
            return done;
        }
    }
}

impl Routine for SharedRotation {
    type Written = PathBuf;

    fn is_due(&mut self) -> bool {
        self.with(|rotation| Ok(rotation.is_due())).unwrap_or(false)
    }

    fn is_over(&self) -> bool {
        self.with(|rotation| Ok(rotation.is_over())).unwrap_or(false)
    }

    fn write(&mut self) -> Result<Option<PathBuf>> {
        self.with(|rotation| if rotation.is_due() { rotation.write() } else { Ok(None) })
    }
}

/// The work of a snapshotter.
pub(crate) struct Rotation {
    buffer: Buffer,
    folder: PathBuf,
    lineage: Lineage,
    _claim: Locks,
    options: SnapshotterOptions,
    /// When the last try began, and the steps that were written by then.
    began: Instant,
    steps: u64,
    /// The newest snapshot that has metadata of its own, and that metadata.
    last_good: (Option<PathBuf>, Option<Metadata>),
}

impl Rotation {
    /// Takes a snapshot, unless its metadata fails.
    pub fn take(&mut self) -> Result<PathBuf> {
        self.take_with(self.metadata()?, true)
    }

    /// Takes a snapshot, and gives the metadata's failure with it, if there was one.
    fn take_in_any_case(&mut self) -> Result<(PathBuf, Option<Error>)> {
        match self.metadata() {
            Ok(metadata) => Ok((self.take_with(metadata, true)?, None)),
            Err(failure) => Ok((self.take_with(self.last_good.1.clone(), false)?, Some(failure))),
        }
    }

    fn metadata(&self) -> Result<Option<Metadata>> {
        self.options.metadata.as_ref().map(MetadataSource::get).transpose()
    }

    /// Older snapshots are removed only once this one is safe on the disk.
    fn take_with(&mut self, metadata: Option<Metadata>, is_own: bool) -> Result<PathBuf> {
        self.buffer.follow()?;
        (self.began, self.steps) = (Instant::now(), self.buffer.steps_written());
        SNAPSHOTS.prepare(&self.folder)?;
        check_newest(&self.folder, &self.lineage)?;
        let older = SNAPSHOTS.numbers(&self.folder)?;
        let path = SNAPSHOTS.path(&self.folder, older.last().map_or(1, |last| last + 1));
        atomic::create_file(&path, |draft| {
            self.options.save.write(&self.buffer, draft, &path, metadata.clone())
        })?;
        if is_own {
            self.last_good = (Some(path.clone()), metadata);
        }
        let older = older.iter().rev().map(|&number| SNAPSHOTS.path(&self.folder, number));
        for old in
            older.skip(self.options.keep - 1).filter(|it| Some(it) != self.last_good.0.as_ref())
        {
            // Those of other runs and abandoned branches stay, as does one that cannot be read.
            let saved = folder::moment_of(&old).ok().flatten();
            if !saved.is_some_and(|saved| self.lineage.descends_from(&saved.lineage)) {
                continue;
            }
            kill_point("rotate.removing");
            match fs::remove_file(&old) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    host::warn(&format!("cannot remove the old snapshot {old:?}: {error}"))?;
                }
                _ => {}
            }
        }
        Ok(path)
    }
}

impl Routine for Rotation {
    type Written = PathBuf;

    fn is_due(&mut self) -> bool {
        let SnapshotterOptions { every, every_steps, .. } = self.options;
        every.is_some_and(|interval| self.began.elapsed() >= interval)
            || self.buffer.lanes.segment().has_ended()
            || every_steps
                .is_some_and(|it| self.buffer.steps_written().saturating_sub(self.steps) >= it)
    }

    fn is_over(&self) -> bool {
        self.buffer.lanes.segment().ensure_owner().is_err()
    }

    fn write(&mut self) -> Result<Option<PathBuf>> {
        let (path, failure) = self.take_in_any_case()?;
        if let Some(failure) = failure {
            host::warn(&format!("{path:?} was saved with the last good metadata: {failure}"))?;
        }
        Ok(Some(path))
    }
}
