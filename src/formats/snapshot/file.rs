//! One open file, and the checks that tell a whole one from a damaged one.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use super::layout::{self, FileColumn, Length};
use super::manifest::{CHECKSUM_ATTR, Manifest, TIME_ATTR, damaged};
use crate::dataset::{Array, ArrayKind, Attr, Group, ranges};
use crate::formats::carrier;
use crate::lane::{Flags, Lineage, Moment};
use crate::{Column, Error, Result, Schema, host};

/// A snapshot or a part of a recording, with its manifest checked.
pub(crate) struct SnapshotFile {
    pub path: PathBuf,
    pub(crate) manifest: Manifest,
    pub schema: Schema,
    pub(crate) columns: Vec<FileColumn>,
    /// The row at which each lane begins, and then the number of rows.
    offsets: Vec<usize>,
    /// The rows of each dataset.
    pub(super) lengths: Vec<usize>,
    pub saved_at: f64,
    /// The manifest's checksum, which tells whether a file that is opened again is still the same.
    checksum: Option<u64>,
    /// Empty while the file is closed.
    datasets: RefCell<Vec<Array>>,
}

impl SnapshotFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(&carrier::open(path)?, path)
    }

    pub fn read(root: &Group, path: &Path) -> Result<Self> {
        let (manifest, schema) = Manifest::read(root, path)?;
        let checksum = root.count(CHECKSUM_ATTR)?;
        let saved_at = match root.attr(TIME_ATTR)? {
            Some(Attr::Float(seconds)) if seconds.is_finite() => seconds,
            _ => 0.0,
        };
        let (columns, offsets) = (layout::columns(&schema), manifest.offsets());
        let (path, lengths, datasets) = (path.into(), Vec::new(), RefCell::default());
        let mut part = Self {
            path,
            manifest,
            schema,
            columns,
            offsets,
            lengths,
            saved_at,
            checksum,
            datasets,
        };
        part.lengths = part.open_datasets(root)?;
        Ok(part)
    }

    /// Gives the length of each.
    fn open_datasets(&self, root: &Group) -> Result<Vec<usize>> {
        let lanes = self.manifest.lanes.len();
        let datasets = self.columns.iter().map(|spec| {
            let dataset = root.array(&spec.name)?;
            let length = match spec.length {
                Length::Rows(more) => self.offsets[lanes].saturating_add(more),
                Length::Lanes(more) => lanes + more,
                Length::Any => dataset.rows(),
            };
            let shape = [&[length], &spec.row_shape[..]].concat();
            if (dataset.kind(), dataset.shape()) != (ArrayKind::Fixed(spec.dtype), &shape) {
                let FileColumn { name, dtype, .. } = spec;
                return Err(damaged(&self.path, format_args!("{name:?} is not {dtype}{shape:?}")));
            }
            dataset.verify().map(|()| dataset)
        });
        self.datasets.replace(datasets.collect::<Result<_>>()?);
        Ok(self.datasets.borrow().iter().map(|dataset| dataset.rows()).collect())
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
        let root = carrier::open(&self.path)?;
        if root.count(CHECKSUM_ATTR)? != self.checksum || self.open_datasets(&root)? != self.lengths
        {
            return Err(self.changed());
        }
        Ok(true)
    }

    pub fn changed(&self) -> Error {
        Error::Format(format!("{:?} changed while it was read", self.path))
    }

    /// Where the buffer stood when it wrote this file.
    pub fn moment(&self) -> Moment {
        let Manifest { lineage, origin, recording, lanes, .. } = &self.manifest;
        let incarnation = recording.as_ref().map(|recording| recording.incarnation);
        let lineage = lineage.clone();
        Moment {
            lineage: lineage
                .unwrap_or_else(|| Lineage::of_version_1(*origin, incarnation, Vec::new())),
            steps: lanes.iter().map(|saved| saved.steps_written).collect(),
            time: self.saved_at,
        }
    }

    /// The column of the priorities, which come after the fields.
    pub fn priorities(&self) -> usize {
        self.schema.leaves().len()
    }

    /// Rows of a column, numbered from the start of a lane's saved rows.
    pub fn rows(&self, spec: usize, lane: usize, rows: Range<usize>) -> Result<Column> {
        self.dataset_rows(spec, self.in_file(lane, rows))
    }

    /// Where these of a lane's saved rows are among those of all lanes.
    pub(super) fn in_file(&self, lane: usize, rows: Range<usize>) -> Range<usize> {
        self.offsets[lane] + rows.start..self.offsets[lane] + rows.end
    }

    pub(super) fn dataset_rows(&self, spec: usize, rows: Range<usize>) -> Result<Column> {
        self.datasets.borrow()[spec].read(rows)
    }

    /// The bytes of all datasets.
    pub fn bytes(&self) -> u64 {
        let sizes = self.columns.iter().zip(&self.lengths);
        sizes
            .fold(0, |sum, (spec, rows)| sum.saturating_add(rows.saturating_mul(spec.width) as u64))
    }

    /// The mean bytes of a row over all datasets.
    pub fn row_bytes(&self) -> usize {
        self.bytes() as usize / self.offsets[self.manifest.lanes.len()].max(1)
    }

    pub fn flags(&self, lane: usize, rows: Range<usize>) -> Result<Vec<Flags>> {
        let bytes = self.rows(self.priorities() + 1, lane, rows)?;
        Ok(bytes
            .bytes()
            .iter()
            .map(|&byte| Flags::from_bits_retain(byte & !layout::DISABLED))
            .collect())
    }

    /// For each of these rows, whether it has a step that is disabled.
    pub fn disabled(&self, lane: usize, rows: Range<usize>) -> Result<Vec<bool>> {
        let bytes = self.rows(self.priorities() + 1, lane, rows)?;
        let both = layout::DISABLED | Flags::STEP.bits();
        Ok(bytes.bytes().iter().map(|&byte| byte & both == both).collect())
    }

    /// Whether a lane's newest row lacks a flag that ends its episode.
    pub fn ends_open(&self, lane: usize) -> Result<bool> {
        let rows = self.manifest.lanes[lane].rows();
        Ok(rows > 0 && !self.flags(lane, rows - 1..rows)?[0].intersects(Flags::ENDED))
    }

    /// Reads every byte, and fails unless all is as it was written.
    pub fn verify(&self) -> Result<()> {
        let datasets = self.datasets.borrow();
        let (task, mut done, total) = (format!("verifying {:?}", self.path), 0, self.bytes());
        for (at, (spec, dataset)) in self.columns.iter().zip(&*datasets).enumerate() {
            let (mut hasher, mut is_valid) = (Hasher::new(), true);
            for piece in ranges(0..dataset.rows(), layout::rows_at_once(spec.width)) {
                let column = dataset.read(piece)?;
                hasher.update(column.bytes());
                if at == self.priorities() {
                    is_valid &=
                        column.as_slice::<f32>()?.iter().all(|it| (0.0..=f32::MAX).contains(it));
                }
                done += column.bytes().len() as u64;
                host::progress(&task, done, total)?;
            }
            if !is_valid || self.manifest.crc32.get(&spec.name) != Some(&hasher.finalize()) {
                return Err(damaged(
                    &self.path,
                    format_args!("{:?} fails its checksum", spec.name),
                ));
            }
        }
        (0..self.manifest.lanes.len())
            .try_for_each(|lane| self.verify_flags(lane).and_then(|()| self.verify_items(lane)))
    }

    /// Checksums show that a file is as it was written, and this check that a writer could have
    /// made its rows.
    fn verify_flags(&self, lane: usize) -> Result<()> {
        let (saved, episodic) = (&self.manifest.lanes[lane], self.schema.has_episodes());
        let first = saved.frame_rows();
        let (mut before, mut steps, mut is_valid) = (None, 0, true);
        for piece in ranges(0..saved.rows(), layout::rows_at_once(1)) {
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
            && steps == saved.steps
            && before.is_none_or(|last| last.intersects(Flags::STEP))
        {
            return Ok(());
        }
        Err(damaged(&self.path, format_args!("the rows of lane {lane} do not form episodes")))
    }
}
