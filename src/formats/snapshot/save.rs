//! Taking one snapshot.

use std::path::Path;
use std::time::Duration;

use super::columns::Compression;
use super::manifest::Manifest;
use super::metadata::{self, Metadata};
use super::write::write;
use crate::formats::{atomic, carrier};
use crate::lane::Pins;
use crate::sample::setters;
use crate::{Buffer, Result};

/// How to write a snapshot, or the files of a recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct SaveOptions {
    pub(crate) compression: Option<Compression>,
    pub(crate) max_stall: Option<Duration>,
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
        /// Gives up with [`Timeout`](crate::Error::Timeout) rather than stop a collector for longer than this. By
        /// default a snapshot does so after ten seconds, and a recorder never.
        max_stall(max_stall: Duration) = Some(max_stall);
    }

    /// Writes a snapshot of `buffer`. See [`Buffer::save`].
    pub fn save(&self, buffer: &Buffer, path: impl AsRef<Path>) -> Result<()> {
        atomic::replace_file(path.as_ref(), |draft| self.write(buffer, draft, path.as_ref(), None))
    }

    /// Writes a snapshot with a map or struct of your own, which [`Buffer::metadata`] gives back.
    pub fn save_with_metadata(
        &self,
        buffer: &Buffer,
        path: impl AsRef<Path>,
        metadata: &impl serde::Serialize,
    ) -> Result<()> {
        let (path, metadata) = (path.as_ref(), Some(metadata::encode(metadata)?));
        atomic::replace_file(path, |draft| self.write(buffer, draft, path, metadata))
    }

    /// Writes a snapshot to `draft`, which errors call `path`.
    pub(crate) fn write(
        &self,
        buffer: &Buffer,
        draft: &Path,
        path: &Path,
        metadata: Option<Metadata>,
    ) -> Result<()> {
        buffer.lanes.segment().ensure_live()?;
        let (lanes, lineage) = (&buffer.lanes, buffer.lanes.lineage()?);
        let max_stall = self.max_stall.unwrap_or(SNAPSHOT_STALL);
        let mut pins = Pins::revocable(lanes, max_stall)?;
        let saved_lanes = lanes.iter().map(|lane| lane.saved()).collect();
        let mut manifest = Manifest::new(lanes, lineage, saved_lanes);
        manifest.metadata = metadata;
        for (lane, saved) in manifest.lanes.iter().enumerate().filter(|(_, it)| it.rows() > 0) {
            pins.need(lane, saved.start);
        }
        pins.narrow();
        carrier::create(draft, path, |output| {
            write(output, path, &buffer.values, &mut manifest, &mut pins, self.compression)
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
