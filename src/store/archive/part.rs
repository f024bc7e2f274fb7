//! One open file, and the checks that tell a whole one from a damaged one.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use super::layout::{self, Manifest, Track};
use crate::lane::{Flags, Lineage, Moment, SavedLane};
use crate::schema::limits;
use crate::store::hdf5::{Attr, Dataset, Group, Kind};
use crate::{Column, Error, Result, Schema, host};

/// A snapshot or a part of a recording, with its manifest checked.
pub(crate) struct Part {
    pub path: PathBuf,
    pub(super) manifest: Manifest,
    pub schema: Schema,
    pub(super) tracks: Vec<Track>,
    /// The row at which each lane begins, and then the number of rows.
    offsets: Vec<usize>,
    pub saved_at: f64,
    /// Of the manifest, which tells whether a file that is opened again is still the same.
    checksum: Option<u64>,
    /// Empty while the file is closed.
    datasets: RefCell<Vec<Dataset>>,
}

/// Fails for a whole file of a later release, which must not be mistaken for a damaged one.
pub(super) fn refuse_newer(root: &Group) -> Result<()> {
    match root.count(layout::VERSION_ATTR) {
        Ok(Some(version)) if version > layout::VERSION => Err(root.error(format_args!(
            "has format version {version}, and this release reads version {}; upgrade stepring",
            layout::VERSION
        ))),
        _ => Ok(()),
    }
}

/// Whether the file whose root this is was written by us, damaged or not.
pub(super) fn is_ours(root: &Group) -> Result<bool> {
    Ok(root.attr(layout::VERSION_ATTR)?.is_some() || root.has(layout::MANIFEST)?)
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Format(format!("{path:?} is damaged: {problem}; use an earlier file, or copy it again"))
}

impl Part {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(&Group::open(path)?, path)
    }

    pub fn read(root: &Group, path: &Path) -> Result<Self> {
        refuse_newer(root)?;
        if root.count(layout::VERSION_ATTR)? != Some(layout::VERSION) {
            return Err(damaged(path, "it has no format version"));
        }
        let checksum = root.count(layout::CHECKSUM_ATTR)?;
        let json = root.dataset(layout::MANIFEST)?.read_all()?;
        if !agree(checksum, crc32fast::hash(json.bytes()).into()) {
            return Err(damaged(path, format_args!("{:?} fails its checksum", layout::MANIFEST)));
        }
        let invalid = || damaged(path, format_args!("{:?} makes no sense", layout::MANIFEST));
        let manifest: Manifest = serde_json::from_slice(json.bytes()).map_err(|_| invalid())?;
        let schema = Schema::from_json(manifest.schema.get().as_bytes()).map_err(|_| invalid())?;
        if !is_plausible(&manifest) {
            return Err(invalid());
        }
        let saved_at = match root.attr(layout::TIME_ATTR)? {
            Some(Attr::Float(seconds)) if seconds.is_finite() => seconds,
            _ => 0.0,
        };
        let (tracks, offsets) = (layout::tracks(&schema), manifest.offsets());
        let (path, datasets) = (path.into(), RefCell::default());
        let part = Self { path, manifest, schema, tracks, offsets, saved_at, checksum, datasets };
        part.open_datasets(root).map(|()| part)
    }

    fn open_datasets(&self, root: &Group) -> Result<()> {
        let datasets = self.tracks.iter().map(|track| {
            let dataset = root.dataset(&track.name)?;
            let shape = [&self.offsets[self.manifest.lanes.len()..], &track.row_shape].concat();
            if (dataset.kind(), dataset.shape()) != (Kind::Fixed(track.dtype), &shape) {
                let Track { name, dtype, .. } = track;
                return Err(damaged(&self.path, format_args!("{name:?} is not {dtype}{shape:?}")));
            }
            dataset.verify().map(|()| dataset)
        });
        self.datasets.replace(datasets.collect::<Result<_>>()?);
        Ok(())
    }

    /// Gives up its descriptor until [`Self::reopen`].
    pub fn close(&self) {
        self.datasets.take();
    }

    /// Opens a closed file without parsing its manifest again. Says whether it was closed.
    pub fn reopen(&self) -> Result<bool> {
        if !self.datasets.borrow().is_empty() {
            return Ok(false);
        }
        let root = Group::open(&self.path)?;
        if root.count(layout::CHECKSUM_ATTR)? != self.checksum {
            return Err(self.changed());
        }
        self.open_datasets(&root).map(|()| true)
    }

    pub fn changed(&self) -> Error {
        Error::Format(format!("{:?} changed while it was read", self.path))
    }

    /// Where its buffer stood.
    pub fn moment(&self) -> Moment {
        let Manifest { lineage, origin, recording, lanes, .. } = &self.manifest;
        let incarnation = recording.as_ref().map(|chapter| chapter.incarnation);
        let lineage = lineage.clone();
        Moment {
            lineage: lineage
                .unwrap_or_else(|| Lineage::of_version_1(*origin, incarnation, Vec::new())),
            steps: lanes.iter().map(|stretch| stretch.steps_written).collect(),
            time: self.saved_at,
        }
    }

    /// That of its buffer.
    pub fn capacity(&self) -> usize {
        self.manifest.lane_capacity as usize * self.manifest.lanes.len()
    }

    /// In rows.
    pub fn longest_lane(&self) -> usize {
        self.manifest.lanes.iter().map(SavedLane::rows).max().unwrap_or(0)
    }

    /// The track of the priorities, which come after the fields.
    pub fn priorities(&self) -> usize {
        self.schema.leaves().len()
    }

    /// Rows of a track, numbered from the start of a lane's stretch.
    pub fn rows(&self, track: usize, lane: usize, rows: Range<usize>) -> Result<Column> {
        self.datasets.borrow()[track]
            .read(self.offsets[lane] + rows.start..self.offsets[lane] + rows.end)
    }

    pub fn flags(&self, lane: usize, rows: Range<usize>) -> Result<Vec<Flags>> {
        let bytes = self.rows(self.priorities() + 1, lane, rows)?;
        Ok(bytes.bytes().iter().map(|&byte| Flags::from_bits_retain(byte)).collect())
    }

    /// Reads every byte, and fails unless all is as it was written.
    pub fn verify(&self) -> Result<()> {
        let datasets = self.datasets.borrow();
        let (task, rows) = (format!("verifying {:?}", self.path), datasets[0].rows());
        let (mut done, total) = (0, (rows * layout::row_bytes(&self.tracks)) as u64);
        for (at, (track, dataset)) in self.tracks.iter().zip(&*datasets).enumerate() {
            let (mut hasher, mut is_valid) = (Hasher::new(), true);
            for piece in pieces(rows, layout::rows_at_once(track.width)) {
                let column = dataset.read(piece)?;
                hasher.update(column.bytes());
                if at == self.priorities() {
                    is_valid &=
                        column.as_slice::<f32>()?.iter().all(|it| (0.0..=f32::MAX).contains(it));
                }
                done += column.bytes().len() as u64;
                host::progress(&task, done, total)?;
            }
            if !is_valid || !agree(self.manifest.crc32.get(&track.name), &hasher.finalize()) {
                return Err(damaged(
                    &self.path,
                    format_args!("{:?} fails its checksum", track.name),
                ));
            }
        }
        (0..self.manifest.lanes.len()).try_for_each(|lane| self.verify_flags(lane))
    }

    /// Checksums show that a file is as it was written, and this that a writer could have made it.
    fn verify_flags(&self, lane: usize) -> Result<()> {
        let (stretch, episodic) = (&self.manifest.lanes[lane], self.schema.has_episodes());
        let first = (stretch.first - stretch.start) as usize;
        let (mut before, mut steps, mut is_valid) = (None, 0, true);
        for piece in pieces(stretch.rows(), layout::rows_at_once(1)) {
            for (row, flags) in piece.clone().zip(self.flags(lane, piece)?) {
                let is_held = flags.intersects(Flags::STEP) && row >= first;
                steps += u64::from(is_held);
                is_valid &= match before {
                    _ if !episodic => flags.intersects(Flags::STEP),
                    Some(before) => flags.may_follow(before),
                    None => !is_held,
                };
                before = Some(flags);
            }
        }
        if is_valid
            && steps == stretch.steps
            && before.is_none_or(|last| last.intersects(Flags::STEP))
        {
            return Ok(());
        }
        Err(damaged(&self.path, format_args!("the rows of lane {lane} do not form episodes")))
    }
}

fn is_plausible(manifest: &Manifest) -> bool {
    let Manifest { lanes, lane_capacity, recording, .. } = manifest;
    (1..=limits::LANES).contains(&lanes.len())
        && (1..=limits::CAPACITY as u64).contains(lane_capacity)
        && lanes.iter().all(SavedLane::is_plausible)
        && match recording {
            Some(chapter) => {
                chapter.continues.len() == lanes.len()
                    && chapter.steps.max(chapter.missed) < 1 << 62
            }
            None => lanes.iter().all(|stretch| stretch.rows() as u64 <= *lane_capacity),
        }
}

/// `0..rows`, in ranges of at most `at_once`.
pub(super) fn pieces(rows: usize, at_once: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(at_once).map(move |start| start..rows.min(start + at_once))
}

/// Compares checksums, but not for the fuzzer, which could never get past them.
fn agree<T: PartialEq>(stated: Option<T>, found: T) -> bool {
    cfg!(fuzzing) || stated == Some(found)
}
