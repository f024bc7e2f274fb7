//! Takes a file's rows in the order in which the lanes give them up, and compresses them later.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::str::FromStr;

use super::layout::FileColumn;
use crate::dataset::{ArraySink, CHUNK_BYTES, RowSink, Storage, ranges};
use crate::error::{bail, ensure};
use crate::formats::atomic::{cannot_write, folder_of};
use crate::{Error, Result, host};

/// What all incomplete chunks together should stay under.
const PARTIAL_BYTES: usize = 16 << 20;

/// How a file's datasets are compressed. Plain h5py reads them. It parses from `gzip` or `gzip:9`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Shuffling and gzip, at a level from 1 (fastest) to 9.
    Gzip(u32),
}

impl Compression {
    fn level(self) -> Result<u32> {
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

pub(super) struct ColumnWriter<'a> {
    path: &'a Path,
    columns: &'a [FileColumn],
    rows: usize,
    /// For each column, its array and the byte at which its rows begin in the spool.
    arrays: Vec<(Box<dyn RowSink>, u64)>,
    /// Compressing is slow, so rows wait in this file until the collectors have their slots back.
    spool: Option<File>,
}

impl<'a> ColumnWriter<'a> {
    pub fn new(
        output: &dyn ArraySink,
        path: &'a Path,
        columns: &'a [FileColumn],
        offsets: &[usize],
        compression: Option<Compression>,
    ) -> Result<Self> {
        let rows = offsets[offsets.len() - 1];
        let gzip = compression.map(Compression::level).transpose()?;
        let chunked = columns.iter().filter(|spec| output.needs_chunks(spec.dtype)).count();
        let bytes =
            (PARTIAL_BYTES / (2 * offsets.len() * chunked.max(1))).clamp(2 << 10, CHUNK_BYTES);
        let (mut arrays, mut spooled) = (Vec::new(), 0);
        for FileColumn { name, dtype, row_shape, width, .. } in columns {
            let storage = match *width {
                1.. if gzip.is_some() => Storage::chunked(Some(rows), gzip),
                1.. if output.needs_chunks(*dtype) => {
                    Storage::Chunked { rows: Some(rows), bytes, gzip }
                }
                _ => Storage::Contiguous(rows),
            };
            arrays.push((output.start(name, (*dtype, row_shape), storage, &[])?, spooled));
            spooled += (rows * width) as u64;
        }
        let spool = gzip.map(|_| tempfile::tempfile_in(folder_of(path))).transpose();
        let spool = spool.map_err(|error| cannot_write(path, error))?;
        Ok(Self { path, columns, rows, arrays, spool })
    }

    /// Takes rows of a column from `row` on. `bytes` are aligned for its type.
    pub fn put(&mut self, spec: usize, row: usize, bytes: &[u8]) -> Result<()> {
        let (array, start) = &mut self.arrays[spec];
        let at = *start + (row * self.columns[spec].width) as u64;
        match &self.spool {
            _ if bytes.is_empty() => Ok(()),
            Some(spool) => spool.write_all_at(bytes, at).map_err(|it| cannot_write(self.path, it)),
            None => array.write(row, bytes),
        }
    }

    pub fn finish(self) -> Result<()> {
        let (task, mut bytes) = (format!("compressing {:?}", self.path), Vec::new());
        let total = self.columns.iter().map(|spec| (self.rows * spec.width) as u64).sum();
        for ((mut array, start), &FileColumn { width, .. }) in
            self.arrays.into_iter().zip(self.columns)
        {
            if let Some(spool) = self.spool.as_ref().filter(|_| width > 0) {
                // A chunk at a time, so that a slow level still stops at once when asked to.
                for rows in ranges(0..self.rows, (CHUNK_BYTES / width).max(1)) {
                    let at = start + (rows.start * width) as u64;
                    bytes.resize(rows.len() * width, 0);
                    spool
                        .read_exact_at(&mut bytes, at)
                        .map_err(|it| cannot_write(self.path, it))?;
                    array.write(rows.start, &bytes)?;
                    host::progress(&task, at + bytes.len() as u64, total)?;
                }
            }
            array.finish()?;
        }
        Ok(())
    }
}
