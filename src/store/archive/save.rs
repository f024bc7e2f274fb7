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
#[derive(Clone, Copy, Debug)]
pub struct SaveOptions {
    pub(super) compression: Option<Compression>,
    pub(super) max_stall: Duration,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self { compression: None, max_stall: Duration::from_secs(10) }
    }
}

impl SaveOptions {
    /// Without compression, and stopping no collector for more than ten seconds.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Compresses the rows. The folder needs room for them uncompressed meanwhile.
        compression(compression: Option<Compression>) = compression;
        /// Gives up with [`Error::Timeout`] rather than stop a collector for longer than this.
        max_stall(max_stall: Duration) = max_stall;
    }

    /// Writes a snapshot of `buffer`. See [`Buffer::save`].
    pub fn save(&self, buffer: &Buffer, path: impl AsRef<Path>) -> Result<()> {
        let (lanes, path) = (&buffer.lanes, path.as_ref());
        ensure!(
            !lanes.is_at(path),
            AlreadyExists,
            "{path:?} is the buffer itself; choose another path"
        );
        atomic::replace_file(path, |temporary| {
            let mut pins = Pins::revocable(lanes, self.max_stall)?;
            let mut manifest =
                Manifest::new(lanes, lanes.iter().map(|it| it.stretch()).collect(), None);
            for (lane, stretch) in manifest.lanes.iter().enumerate().filter(|(_, it)| it.rows() > 0)
            {
                pins.need(lane, stretch.start);
            }
            pins.narrow();
            write((temporary, path), &mut manifest, &mut pins, self)
        })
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
