//! Snapshots into a folder, by the clock or by steps, of which the newest few are kept.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::SaveOptions;
use super::folder::{self, SNAPSHOTS};
use crate::error::{bail, ensure};
use crate::formats::atomic;
use crate::formats::background::{Background, Routine};
use crate::lane::{Kinship, Lineage};
use crate::sample::setters;
use crate::segment::{Job, Locks, Token, WORKER_IDS, kill_point};
use crate::{Buffer, Result, host};

/// When to take snapshots and how many to keep, from [`Snapshotter::options`].
#[derive(Clone, Copy, Debug)]
pub struct SnapshotterOptions {
    every: Option<Duration>,
    every_steps: Option<u64>,
    keep: usize,
    save: SaveOptions,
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

    /// Starts taking snapshots in a thread of its own. `folder` is made if need be.
    pub fn start(&self, buffer: &Buffer, folder: impl AsRef<Path>) -> Result<Snapshotter> {
        let rotation = self.rotation(buffer, folder.as_ref())?;
        Background::start("stepring-snapshots", rotation, drop).map(Snapshotter)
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
        Ok(Rotation {
            buffer: buffer.clone(),
            folder,
            lineage,
            _claim: claim,
            options: *self,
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
pub struct Snapshotter(Background<Rotation>);

impl Snapshotter {
    /// Begins to describe one. Without an interval it takes only the last snapshot.
    pub fn options() -> SnapshotterOptions {
        SnapshotterOptions { every: None, every_steps: None, keep: 3, save: SaveOptions::new() }
    }

    /// Stops it, takes a last snapshot, and gives its path.
    pub fn finish(mut self) -> Result<PathBuf> {
        self.0.stop()?.take()
    }
}

impl std::fmt::Debug for Snapshotter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshotter").finish_non_exhaustive()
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
}

impl Rotation {
    /// Takes a snapshot. Older ones are removed only once it is safe on the disk.
    pub fn take(&mut self) -> Result<PathBuf> {
        self.buffer.follow()?;
        (self.began, self.steps) = (Instant::now(), self.buffer.steps_written());
        SNAPSHOTS.prepare(&self.folder)?;
        check_newest(&self.folder, &self.lineage)?;
        let older = SNAPSHOTS.numbers(&self.folder)?;
        let path = SNAPSHOTS.path(&self.folder, older.last().map_or(1, |last| last + 1));
        atomic::create_file(&path, |draft| self.options.save.write(&self.buffer, draft, &path))?;
        let older = older.iter().rev().map(|&number| SNAPSHOTS.path(&self.folder, number));
        for old in older.skip(self.options.keep - 1) {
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

    fn write(&mut self) -> Result<Option<PathBuf>> {
        self.take().map(Some)
    }
}
