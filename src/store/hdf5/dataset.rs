//! Reading a dataset by ranges of rows.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use rust_hdf5::format::messages::filter::{FILTER_FLETCHER32, FILTER_SHUFFLE};
use rust_hdf5::{DatatypeMessage, H5Dataset, H5Type, StorageLayout};

use super::Attr;
use super::group::File;
use crate::batch::byte_count;
use crate::{Column, DType, Error, Result, Value, host};

/// No byte of a gzip stream stands for more than 1,032.
const COMPRESSION_RATIO: u64 = 1100;
/// A chunk may be this large even if it holds little.
const SPARSE_CHUNK_BYTES: u64 = 16 << 20;
/// The most that is kept of a dataset's decompressed chunks between reads.
const WINDOW_BYTES: usize = 64 << 20;
/// Variable-length strings asked of the library at once. All may be one huge string.
const STRINGS_AT_ONCE: usize = 256;

/// What a dataset's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Fixed(DType),
    /// Strings of any length.
    Text,
    /// Byte arrays of any length.
    Blobs,
    /// Compounds, references and the like, or no data at all.
    Unsupported,
}

/// A dataset of a file that is being read. It keeps the file open.
pub(crate) struct Dataset {
    file: Rc<File>,
    inner: H5Dataset,
    place: String,
    kind: Kind,
    shape: Vec<usize>,
    /// Rows in a compressed chunk, all of which are decompressed to get one. Else 1.
    band: usize,
    verified: OnceCell<()>,
    /// The first row and the contents of the bands read last.
    window: RefCell<Option<(usize, Box<Column>)>>,
}

impl Dataset {
    pub(super) fn new(file: Rc<File>, inner: H5Dataset, place: String) -> Result<Self> {
        if file.call(&place, || inner.storage_layout())? == StorageLayout::Virtual {
            return Err(file.external(&place, "is a virtual dataset, made of external ones"));
        } else if let [first, ..] = &file.call(&place, || inner.external_files())?[..] {
            return Err(file.external(&place, &format!("has external storage in {:?}", first.name)));
        }
        let (kind, shape, band) = file.call(&place, || {
            let kind = match inner.datatype()? {
                _ if inner.is_null() => Kind::Unsupported,
                DatatypeMessage::VarLenString { .. } => Kind::Text,
                DatatypeMessage::VarLenSequence { base } if base.element_size() == 1 => Kind::Blobs,
                other => super::dtype(&other).map_or(Kind::Unsupported, Kind::Fixed),
            };
            let filtered = !inner.filters()?.is_empty();
            let chunk = inner.chunk_dims().filter(|_| filtered);
            let band = chunk.and_then(|chunk| chunk.first().copied()).unwrap_or(1).max(1);
            Ok((kind, inner.shape()?.iter().map(|&axis| axis as usize).collect(), band as usize))
        })?;
        let (verified, window) = Default::default();
        Ok(Self { file, inner, place, kind, shape, band, verified, window })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The shape that it claims. Call [`verify`](Self::verify) before sizing anything by it.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The length of its first axis; 1 without axes.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// A format error that names this dataset and its file. `problem` continues the sentence.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        self.file.error(&self.place, problem)
    }

    /// The attribute `name`, if it is there and is one number or string.
    pub fn attr(&self, name: &str) -> Result<Option<Attr>> {
        self.file.attr(&self.place, name, || self.inner.attr_names(), || self.inner.attr(name))
    }

    /// Checks that the file can back the claimed size. Every read does this first.
    pub fn verify(&self) -> Result<()> {
        if self.verified.get().is_some() {
            return Ok(());
        }
        let element = self.inner.element_size() as u64;
        let size = |shape: &[u64]| shape.iter().fold(element, |n, &axis| n.saturating_mul(axis));
        let shape: Vec<_> = self.shape.iter().map(|&axis| axis as u64).collect();
        let (claimed, most) = (size(&shape), self.backing()?);
        let chunk = self.inner.chunk_dims().filter(|chunk| !chunk.contains(&0));
        // Compression explains a size beyond the file's only if the chunks are there.
        let is_written = |chunk: &Vec<u64>| {
            let last: Vec<_> = shape.iter().zip(chunk).map(|(n, each)| (n - 1) / each).collect();
            self.call(|inner| inner.read_chunk_raw_at(&last)).is_ok()
        };
        if claimed > most
            || chunk.as_ref().is_some_and(|chunk| size(chunk) > most.max(SPARSE_CHUNK_BYTES))
            || (claimed > self.file.bytes.max(SPARSE_CHUNK_BYTES) && !chunk.iter().all(is_written))
        {
            return Err(self.error(format_args!(
                "claims the shape {shape:?}, which a file of {} bytes cannot hold; \
                 it is damaged or was never filled",
                self.file.bytes
            )));
        }
        self.verified.get_or_init(|| ());
        Ok(())
    }

    /// The most bytes that its storage could stand for.
    fn backing(&self) -> Result<u64> {
        let filters = self.call(H5Dataset::filters)?;
        let is_plain = filters.iter().all(|it| matches!(it.id, FILTER_SHUFFLE | FILTER_FLETCHER32));
        Ok(self.file.bytes.saturating_mul(if is_plain { 1 } else { COMPRESSION_RATIO }))
    }

    /// All of it, in native byte order.
    pub fn read_all(&self) -> Result<Column> {
        self.read_direct(0..self.rows())
    }

    /// The given rows, in native byte order.
    pub fn read(&self, rows: Range<usize>) -> Result<Column> {
        let row_bytes = byte_count(self.dtype()?, self.row_shape()).unwrap_or(usize::MAX).max(1);
        if self.band <= rows.len() || rows.end > self.rows() {
            return self.read_direct(rows);
        }
        // Tall chunks would be decompressed again for every few rows.
        self.verify()?;
        let height = self.band.min(WINDOW_BYTES / row_bytes).max(1);
        let mut column = Column::unfilled(self.dtype()?, &self.shape_of(rows.len()))?;
        let mut window = self.window.borrow_mut();
        let mut row = rows.start;
        while row < rows.end {
            let first = row - row % height;
            window.take_if(|(held, _)| *held != first);
            let (_, held) = match &mut *window {
                Some(window) => window,
                empty => empty.insert((
                    first,
                    self.read_direct(first..self.rows().min(first + height))?.into(),
                )),
            };
            let end = rows.end.min(first + height);
            let width = held.row_bytes();
            column.bytes_mut()[(row - rows.start) * width..(end - rows.start) * width]
                .copy_from_slice(&held.bytes()[(row - first) * width..(end - first) * width]);
            row = end;
        }
        Ok(column)
    }

    fn read_direct(&self, rows: Range<usize>) -> Result<Column> {
        let (starts, counts) = self.block(&rows)?;
        let (dtype, shape) = (self.dtype()?, self.shape_of(rows.len()));
        if counts.contains(&0) {
            return Column::unfilled(dtype, &shape);
        } else if let DType::Bytes(_) = dtype {
            let bytes = match counts[..] {
                [] => self.call(H5Dataset::read_raw_bytes)?,
                _ => self.file.read_raw(&self.place, &starts, &counts)?,
            };
            return Column::new(Value::from_bytes(dtype, &shape, &bytes)?);
        }
        let mut column = Column::unfilled(dtype, &shape)?;
        // The library swaps bytes by the element's size, and minds nothing else of the type.
        match dtype.size() {
            1 => self.fill::<u8>(&mut column, &starts, &counts),
            2 => self.fill::<u16>(&mut column, &starts, &counts),
            4 => self.fill::<u32>(&mut column, &starts, &counts),
            _ => self.fill::<u64>(&mut column, &starts, &counts),
        }?;
        if dtype == DType::Bool {
            column.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(column)
    }

    fn fill<T: H5Type + bytemuck::Pod>(
        &self,
        column: &mut Column,
        starts: &[u64],
        counts: &[u64],
    ) -> Result<()> {
        let out = bytemuck::cast_slice_mut::<u8, T>(column.bytes_mut());
        self.call(|inner| match counts {
            [] => inner.read_raw_into(out),
            _ => inner.read_slice_into(out, starts, counts),
        })
    }

    /// Calls `visit` with each string in the given rows of a [`Kind::Text`] dataset.
    pub fn for_each_string(
        &self,
        rows: Range<usize>,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        for start in rows.clone().step_by(STRINGS_AT_ONCE) {
            host::check()?;
            let (starts, counts) = self.block(&(start..rows.end.min(start + STRINGS_AT_ONCE)))?;
            let strings = self.call(|inner| inner.read_strings_slice(&starts, &counts))?;
            strings.iter().try_for_each(|string| visit(string))?;
        }
        Ok(())
    }

    /// Every element of a [`Kind::Blobs`] dataset.
    pub fn read_blobs(&self) -> Result<Vec<Vec<u8>>> {
        const REFERENCE_BYTES: usize = 16;
        let (starts, counts) = self.block(&(0..self.rows()))?;
        // Many references to one large array would multiply it.
        let references = self.file.read_raw(&self.place, &starts, &counts)?;
        let mut seen = HashSet::new();
        let mut targets =
            references.chunks_exact(REFERENCE_BYTES).map(|it| &it[size_of::<u32>()..]);
        if !targets.all(|target| seen.insert(target)) {
            return Err(self.error("has rows that were never written, or is damaged"));
        }
        self.call(H5Dataset::read_vlen_bytes)
    }

    /// The starts and counts that select `rows`.
    fn block(&self, rows: &Range<usize>) -> Result<(Vec<u64>, Vec<u64>)> {
        self.verify()?;
        if rows.end > self.rows() {
            return Err(self.error(format_args!("has {} rows, not {}", self.rows(), rows.end)));
        }
        let counts: Vec<_> = self.shape_of(rows.len()).iter().map(|&axis| axis as u64).collect();
        let starts = (0..counts.len()).map(|axis| if axis == 0 { rows.start as u64 } else { 0 });
        Ok((starts.collect(), counts))
    }

    fn dtype(&self) -> Result<DType> {
        match self.kind {
            Kind::Fixed(dtype) => Ok(dtype),
            _ => Err(self.error("holds neither plain numbers nor strings of a fixed width")),
        }
    }

    fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    fn shape_of(&self, rows: usize) -> Vec<usize> {
        if self.shape.is_empty() { Vec::new() } else { [&[rows], self.row_shape()].concat() }
    }

    fn call<T>(&self, call: impl FnOnce(&H5Dataset) -> rust_hdf5::Result<T>) -> Result<T> {
        self.file.call(&self.place, || call(&self.inner))
    }
}
