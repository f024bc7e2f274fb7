//! Takes a file's rows in the order in which the lanes give them up, and compresses them later.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::str::FromStr;

use crc32fast::Hasher;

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
    outputs: Vec<ColumnOutput>,
    /// Compressing is slow, so rows wait in this file until the collectors have their slots back.
    spool: Option<File>,
}

struct ColumnOutput {
    array: Box<dyn RowSink>,
    /// The byte at which its rows begin in the spool.
    spooled_at: u64,
    /// The row at which each lane begins, and then the number of rows.
    starts: Rc<[usize]>,
    /// For each lane, the rows that it has been given, and their checksum.
    given: Vec<(usize, u32)>,
}

impl<'a> ColumnWriter<'a> {
    pub fn new(
        output: &dyn ArraySink,
        path: &'a Path,
        columns: &'a [FileColumn],
        starts: Vec<Rc<[usize]>>,
        compression: Option<Compression>,
    ) -> Result<Self> {
        let (lanes, gzip) = (starts[0].len() - 1, compression.map(Compression::level).transpose()?);
        let chunked = columns.iter().filter(|spec| output.needs_chunks(spec.dtype)).count();
        let bytes =
            (PARTIAL_BYTES / (2 * (lanes + 1) * chunked.max(1))).clamp(2 << 10, CHUNK_BYTES);
        let (mut outputs, mut spooled_at) = (Vec::new(), 0);
        for (FileColumn { name, dtype, row_shape, width, .. }, starts) in columns.iter().zip(starts)
        {
            let rows = starts[lanes];
            let storage = match *width {
                1.. if gzip.is_some() => Storage::chunked(Some(rows), gzip),
                1.. if output.needs_chunks(*dtype) => {
                    Storage::Chunked { rows: Some(rows), bytes, gzip }
                }
                _ => Storage::Contiguous(rows),
            };
            let array = output.start(name, (*dtype, row_shape), storage, &[])?;
            outputs.push(ColumnOutput { array, spooled_at, starts, given: vec![(0, 0); lanes] });
            spooled_at += (rows * width) as u64;
        }
        let spool = gzip.map(|_| tempfile::tempfile_in(folder_of(path))).transpose();
        let spool = spool.map_err(|error| cannot_write(path, error))?;
        Ok(Self { path, columns, outputs, spool })
    }

    /// The row of a column that a lane fills next, and the bytes of a row.
    pub fn position(&self, column: usize, lane: usize) -> (usize, usize) {
        let ColumnOutput { starts, given, .. } = &self.outputs[column];
        (starts[lane] + given[lane].0, self.columns[column].width)
    }

    /// Takes a lane's next rows of a column. `bytes` are aligned for its type.
    pub fn append(&mut self, column: usize, lane: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (row, width) = self.position(column, lane);
        let ColumnOutput { array, spooled_at, starts, given } = &mut self.outputs[column];
        if row + bytes.len() / width > starts[lane + 1] {
            return Err(changed(self.path));
        }
        let mut hasher = Hasher::new_with_initial(given[lane].1);
        hasher.update(bytes);
        given[lane] = (given[lane].0 + bytes.len() / width, hasher.finalize());
        match &self.spool {
            Some(spool) => (spool.write_all_at(bytes, *spooled_at + (row * width) as u64))
                .map_err(|error| cannot_write(self.path, error)),
            None => array.write(row, bytes),
        }
    }

    /// Completes every dataset, and gives the checksum of each by its name.
    pub fn finish(self) -> Result<BTreeMap<String, u32>> {
        let (task, mut bytes) = (format!("compressing {:?}", self.path), Vec::new());
        let length = |output: &ColumnOutput| output.starts[output.given.len()];
        let outputs = self.outputs.iter().zip(self.columns);
        let total = outputs.map(|(output, spec)| (length(output) * spec.width) as u64).sum();
        let mut checksums = BTreeMap::new();
        for (mut output, FileColumn { name, width, .. }) in
            self.outputs.into_iter().zip(self.columns)
        {
            if *width > 0 && output.given.iter().map(|it| it.0).sum::<usize>() != length(&output) {
                return Err(changed(self.path));
            }
            if let Some(spool) = self.spool.as_ref().filter(|_| *width > 0) {
                // A chunk at a time, so that a slow level still stops at once when asked to.
                for rows in ranges(0..length(&output), (CHUNK_BYTES / width).max(1)) {
                    let at = output.spooled_at + (rows.start * width) as u64;
                    bytes.resize(rows.len() * width, 0);
                    spool
                        .read_exact_at(&mut bytes, at)
                        .map_err(|it| cannot_write(self.path, it))?;
                    output.array.write(rows.start, &bytes)?;
                    host::progress(&task, at + bytes.len() as u64, total)?;
                }
            }
            output.array.finish()?;
            let mut whole = Hasher::new();
            for (rows, checksum) in output.given {
                whole.combine(&Hasher::new_with_initial_len(checksum, (rows * width) as u64));
            }
            checksums.insert(name.clone(), whole.finalize());
        }
        Ok(checksums)
    }
}

/// Pinned rows never change, unless something other than a writer alters the buffer's memory.
fn changed(path: &Path) -> Error {
    Error::Format(format!("the buffer was damaged while {path:?} was written; restore it"))
}
