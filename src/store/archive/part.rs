//! One open file, and the checks that tell a whole one from a damaged one.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use super::layout::{self, Manifest, Track};
use crate::lane::{Flags, Stretch};
use crate::schema::limits;
use crate::store::hdf5::{Dataset, Group, Kind};
use crate::{Column, Error, Result, Schema, host};

/// A snapshot or a part of a recording, with its manifest checked.
pub(super) struct Part {
    pub path: PathBuf,
    pub manifest: Manifest,
    pub schema: Schema,
    pub tracks: Vec<Track>,
    /// The row at which each lane begins, and then the number of rows.
    offsets: Vec<usize>,
    datasets: Vec<Dataset>,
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
        match root.count(layout::VERSION_ATTR)? {
            Some(layout::VERSION) => {}
            Some(version) => {
                return Err(root.error(format_args!(
                    "has format version {version}, and this release reads version {}; upgrade stepring",
                    layout::VERSION
                )));
            }
            None => return Err(damaged(path, "it has no format version")),
        }
        let json = root.dataset(layout::MANIFEST)?.read_all()?;
        if !agree(root.count(layout::CHECKSUM_ATTR)?, crc32fast::hash(json.bytes()).into()) {
            return Err(damaged(path, format_args!("{:?} fails its checksum", layout::MANIFEST)));
        }
        let invalid = || damaged(path, format_args!("{:?} makes no sense", layout::MANIFEST));
        let manifest: Manifest = serde_json::from_slice(json.bytes()).map_err(|_| invalid())?;
        let schema = Schema::from_json(manifest.schema.get().as_bytes()).map_err(|_| invalid())?;
        if !is_plausible(&manifest) {
            return Err(invalid());
        }
        let (tracks, offsets) = (layout::tracks(&schema), manifest.offsets());
        let datasets = tracks.iter().map(|track| {
            let dataset = root.dataset(&track.name)?;
            let shape = [&offsets[manifest.lanes.len()..], &track.row_shape].concat();
            if (dataset.kind(), dataset.shape()) != (Kind::Fixed(track.dtype), &shape) {
                let Track { name, dtype, .. } = track;
                return Err(damaged(path, format_args!("{name:?} is not {dtype}{shape:?}")));
            }
            dataset.verify().map(|()| dataset)
        });
        let datasets = datasets.collect::<Result<_>>()?;
        Ok(Self { path: path.into(), manifest, schema, tracks, offsets, datasets })
    }

    /// The track of the priorities, which come after the fields.
    pub fn priorities(&self) -> usize {
        self.schema.leaves().len()
    }

    /// Rows of a track, numbered from the start of a lane's stretch.
    pub fn rows(&self, track: usize, lane: usize, rows: Range<usize>) -> Result<Column> {
        self.datasets[track].read(self.offsets[lane] + rows.start..self.offsets[lane] + rows.end)
    }

    pub fn flags(&self, lane: usize, rows: Range<usize>) -> Result<Vec<Flags>> {
        let bytes = self.rows(self.priorities() + 1, lane, rows)?;
        Ok(bytes.bytes().iter().map(|&byte| Flags(byte)).collect())
    }

    /// Reads every byte, and fails unless all is as it was written.
    pub fn verify(&self) -> Result<()> {
        let (task, rows) = (format!("verifying {:?}", self.path), self.datasets[0].rows());
        let (mut done, total) = (0, (rows * layout::row_bytes(&self.tracks)) as u64);
        for (at, (track, dataset)) in self.tracks.iter().zip(&self.datasets).enumerate() {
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
                let is_held = flags.has(Flags::STEP) && row >= first;
                steps += u64::from(is_held);
                is_valid &= match before {
                    _ if !episodic => flags.has(Flags::STEP),
                    Some(before) => flags.may_follow(before),
                    None => !is_held,
                };
                before = Some(flags);
            }
        }
        if is_valid && steps == stretch.steps && before.is_none_or(|last| last.has(Flags::STEP)) {
            return Ok(());
        }
        Err(damaged(&self.path, format_args!("the rows of lane {lane} do not form episodes")))
    }
}

fn is_plausible(manifest: &Manifest) -> bool {
    let Manifest { lanes, lane_capacity, recording, .. } = manifest;
    (1..=limits::LANES).contains(&lanes.len())
        && (1..=limits::CAPACITY as u64).contains(lane_capacity)
        && lanes.iter().all(Stretch::is_plausible)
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
