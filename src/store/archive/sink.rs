//! Taking a file's rows in the order in which the lanes can give them up.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::Compression;
use super::layout::{self, Track};
use crate::store::atomic::{cannot_write, folder_of};
use crate::store::hdf5::{Layout, Output, RowWriter, SliceWriter};
use crate::{Result, host};

/// What all incomplete chunks together should stay under.
const PARTIAL_BYTES: usize = 16 << 20;

enum Target {
    /// A field of size zero, whose dataset is complete once it is made.
    Empty,
    Whole(SliceWriter),
    /// For the types that the library cannot write by slices.
    Chunked(RowWriter),
    /// To be compressed. Until then its rows lie in the spool, from this byte on.
    Spooled(RowWriter, u64),
}

pub(super) struct Sink<'a> {
    path: &'a Path,
    tracks: &'a [Track],
    rows: usize,
    targets: Vec<Target>,
    /// Compressing is slow, so it waits until the collectors have their rows back.
    spool: Option<File>,
}

impl<'a> Sink<'a> {
    pub fn new(
        output: &Output,
        path: &'a Path,
        tracks: &'a [Track],
        offsets: &[usize],
        compression: Option<Compression>,
    ) -> Result<Self> {
        let rows = offsets[offsets.len() - 1];
        let gzip = compression.map(Compression::level).transpose()?;
        let chunked = tracks.iter().filter(|track| !SliceWriter::takes(track.dtype)).count();
        let share = PARTIAL_BYTES / (2 * offsets.len() * chunked.max(1));
        let mut spooled = 0;
        let targets = tracks.iter().map(|track| {
            let (name, row) = (&track.name, (track.dtype, &track.row_shape[..]));
            let chunks = |layout| output.rows(name, row, Some(rows), layout);
            Ok(if track.width == 0 {
                output.slices(name, row, rows).map(|_| Target::Empty)?
            } else if gzip.is_some() {
                let start = spooled;
                spooled += (rows * track.width) as u64;
                Target::Spooled(chunks(Layout { gzip, ..Layout::default() })?, start)
            } else if SliceWriter::takes(track.dtype) {
                Target::Whole(output.slices(name, row, rows)?)
            } else {
                let chunk_bytes = share.clamp(2 << 10, 256 << 10);
                Target::Chunked(chunks(Layout { chunk_bytes, ..Layout::default() })?)
            })
        });
        let targets = targets.collect::<Result<_>>()?;
        let spool = gzip.map(|_| tempfile::tempfile_in(folder_of(path))).transpose();
        let spool = spool.map_err(|error| cannot_write(path, error))?;
        Ok(Self { path, tracks, rows, targets, spool })
    }

    /// Takes rows of a track from `row` on. `bytes` are aligned for its type.
    pub fn put(&mut self, track: usize, row: usize, bytes: &[u8]) -> Result<()> {
        match &mut self.targets[track] {
            Target::Empty => Ok(()),
            Target::Whole(writer) => writer.write(row, bytes),
            Target::Chunked(writer) => writer.write(row, bytes),
            &mut Target::Spooled(_, start) => {
                let at = start + (row * self.tracks[track].width) as u64;
                self.in_spool(|spool| spool.write_all_at(bytes, at))
            }
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let task = format!("compressing {:?}", self.path);
        let total = (self.rows * layout::row_bytes(self.tracks)) as u64;
        let mut bytes = Vec::new();
        for (target, track) in std::mem::take(&mut self.targets).into_iter().zip(self.tracks) {
            match target {
                Target::Empty | Target::Whole(_) => {}
                Target::Chunked(writer) => writer.finish()?,
                Target::Spooled(mut writer, start) => {
                    // A chunk at a time, so that a slow level still stops at once when asked to.
                    let at_once = (Layout::default().chunk_bytes / track.width).max(1);
                    for row in (0..self.rows).step_by(at_once) {
                        let at = start + (row * track.width) as u64;
                        bytes.resize(at_once.min(self.rows - row) * track.width, 0);
                        self.in_spool(|spool| spool.read_exact_at(&mut bytes, at))?;
                        writer.append(&bytes)?;
                        host::progress(&task, at + bytes.len() as u64, total)?;
                    }
                    writer.finish()?;
                }
            }
        }
        Ok(())
    }

    fn in_spool(&self, call: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        let spool = self.spool.as_ref().expect("compression comes with a spool");
        call(spool).map_err(|error| cannot_write(self.path, error))
    }
}
