//! Taking one snapshot.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use super::layout::Manifest;
use super::write::write;
use crate::error::{bail, ensure};
use crate::lane::Pins;
use crate::sample::setters;
use crate::store::atomic;
use crate::{Buffer, Error, Result};

/// How a file's datasets are compressed. Plain h5py reads them. It parses from `gzip` or `gzip:9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Shuffling and gzip, at a level from 1 (fastest) to 9.
    Gzip(u32),
}

impl Compression {
    pub(super) fn level(self) -> Result<u32> {
        let Self::Gzip(level) = self;
        ensure!((1..=9).contains(&level), Schema, "gzip has no level {level}; use 1 to 9");
        Ok(level)
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.strip_prefix("gzip:").map(str::parse) {
            Some(Ok(level)) => Self::Gzip(level).level().map(Self::Gzip),
            None if name == "gzip" => Ok(Self::Gzip(2)),
            _ => bail!(
                Schema,
                "there is no compression {name:.60?}; use \"gzip\", or \"gzip:1\" to \"gzip:9\""
            ),
        }
    }
}

/// How to write a snapshot, or the files of a recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct SaveOptions {
    pub(super) compression: Option<Compression>,
    pub(super) max_stall: Option<Duration>,
}

const SNAPSHOT_STALL: Duration = Duration::from_secs(10);

impl SaveOptions {
    /// Without compression.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Compresses the rows. The folder needs room for them uncompressed meanwhile.
        compression(compression: Option<Compression>) = compression;
        /// Gives up with [`Error::Timeout`] rather than stop a collector for longer than this. By
        /// default a snapshot does so after ten seconds, and a recorder never.
        max_stall(max_stall: Duration) = Some(max_stall);
    }

    /// Writes a snapshot of `buffer`. See [`Buffer::save`].
    pub fn save(&self, buffer: &Buffer, path: impl AsRef<Path>) -> Result<()> {
        atomic::replace_file(path.as_ref(), |draft| self.write(buffer, draft, path.as_ref()))
    }

    /// Writes a snapshot to `draft`, which errors call `path`.
    pub(super) fn write(&self, buffer: &Buffer, draft: &Path, path: &Path) -> Result<()> {
        let (lanes, lineage) = (&buffer.lanes, buffer.lanes.lineage()?);
        let max_stall = self.max_stall.unwrap_or(SNAPSHOT_STALL);
        let mut pins = Pins::revocable(lanes, max_stall)?;
        let stretches = lanes.iter().map(|lane| lane.saved()).collect();
        let mut manifest = Manifest::new(lanes, lineage, stretches, None);
        for (lane, stretch) in manifest.lanes.iter().enumerate().filter(|(_, it)| it.rows() > 0) {
            pins.need(lane, stretch.start);
        }
        pins.narrow();
        write((draft, path), &buffer.values, &mut manifest, &mut pins, self.compression)
    }
}

impl Buffer {
    /// Writes a snapshot: an HDF5 file that [`load`](crate::load) turns back into an equal buffer.
    ///
    /// It holds each lane as it was at one moment, and collectors go on meanwhile. `path` is
    /// replaced atomically, so a failure leaves it as it was. [`SaveOptions`] has more choices.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        SaveOptions::new().save(self, path)
    }
}
