//! Reading a dataset by ranges of rows.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use rust_hdf5::{DatatypeMessage, H5Dataset, H5Type};

use super::file::File;
use super::{Attr, Readable, storage};
use crate::batch::byte_count;
use crate::{Column, DType, Error, Result, Value, host};

/// The most that is kept of a dataset's decompressed chunks between reads.
const WINDOW_BYTES: usize = 2 << 30;
/// What the library is asked for at once, if chunks allow. It cannot be interrupted meanwhile.
const PIECE_BYTES: usize = 32 << 20;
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
    /// Compounds, as in a NumPy record array.
    Records,
    /// References and the like, or no data at all.
    Unsupported,
}

/// A dataset of a file that is being read. It keeps the file open.
pub(crate) struct Dataset {
    file: Rc<File>,
    inner: Box<H5Dataset>,
    place: String,
    kind: Kind,
    shape: Vec<usize>,
    /// The shape of a compressed chunk, all of which is decompressed to get any of it.
    chunk: Option<Vec<usize>>,
    verdict: OnceCell<Readable<()>>,
    /// The first of the rows that were decompressed last, and those rows in pieces side by side.
    window: RefCell<Option<(usize, Vec<Column>)>>,
    blobs: OnceCell<Vec<Vec<u8>>>,
}

impl Dataset {
    pub(super) fn new(file: Rc<File>, inner: H5Dataset, place: String) -> Result<Self> {
        let sizes = |axes: Vec<u64>| axes.into_iter().map(|axis| axis as usize).collect();
        let (kind, shape, chunk) = file.call(&place, || {
            let kind = match inner.datatype()? {
                _ if inner.is_null() => Kind::Unsupported,
                DatatypeMessage::VarLenString { .. } => Kind::Text,
                DatatypeMessage::VarLenSequence { base } if base.element_size() == 1 => Kind::Blobs,
                DatatypeMessage::Compound { .. } => Kind::Records,
                other => super::dtype(&other).map_or(Kind::Unsupported, Kind::Fixed),
            };
            let is_filtered = !inner.filters()?.is_empty();
            let chunk = inner.chunk_dims().filter(|chunk| is_filtered && !chunk.contains(&0));
            Ok((kind, sizes(inner.shape()?), chunk.map(sizes)))
        })?;
        let (verdict, window, blobs) = Default::default();
        Ok(Self { file, inner: inner.into(), place, kind, shape, chunk, verdict, window, blobs })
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

    /// Whether its filters are known and the file can back the size that it claims.
    pub fn readable(&self) -> Result<&Readable<()>> {
        if let Some(verdict) = self.verdict.get() {
            return Ok(verdict);
        }
        let verdict = self.call(|inner| storage::judge(inner, self.file.bytes))?;
        Ok(self.verdict.get_or_init(|| verdict))
    }

    /// Fails unless it is [`readable`](Self::readable). Every read does this first.
    pub fn verify(&self) -> Result<()> {
        self.readable()?.clone().map_err(|reason| self.file.unreadable(&self.place, &reason))
    }

    /// All of it, in native byte order.
    pub fn read_all(&self) -> Result<Column> {
        self.verify()?;
        let (rows, width) = (self.rows(), self.row_bytes()?);
        let at_once = (PIECE_BYTES / width).max(1);
        if rows <= at_once {
            return self.read_direct(0..rows, None);
        }
        let mut column = Column::unfilled(self.dtype()?, &self.shape)?;
        for (at, piece) in column.bytes_mut().chunks_mut(at_once * width).enumerate() {
            host::check()?;
            piece.copy_from_slice(self.read(at * at_once..rows.min((at + 1) * at_once))?.bytes());
        }
        Ok(column)
    }

    /// The given rows, in native byte order.
    pub fn read(&self, rows: Range<usize>) -> Result<Column> {
        let band = self.chunk.as_ref().and_then(|chunk| chunk.first().copied()).unwrap_or(1);
        if band <= rows.len() || rows.end > self.rows() || self.shape.contains(&0) {
            return self.read_direct(rows, None);
        }
        // Tall chunks would be decompressed again for every few rows.
        self.verify()?;
        let windows = band.saturating_mul(self.row_bytes()?).div_ceil(WINDOW_BYTES);
        let height = band.div_ceil(windows);
        let mut column = Column::unfilled(self.dtype()?, &self.shape_of(rows.len()))?;
        let mut window = self.window.borrow_mut();
        let (mut row, mut unfilled) = (rows.start, column.bytes_mut());
        let mut append = |bytes: &[u8]| {
            let (out, rest) = std::mem::take(&mut unfilled).split_at_mut(bytes.len());
            out.copy_from_slice(bytes);
            unfilled = rest;
        };
        while row < rows.end {
            let first = row - row % height;
            window.take_if(|(held, _)| *held != first);
            let (_, pieces) = match &mut *window {
                Some(window) => window,
                empty => {
                    empty.insert((first, self.pieces(first..self.rows().min(first + height))?))
                }
            };
            let end = rows.end.min(first + height);
            let within = row - first..end - first;
            if let [whole] = &pieces[..] {
                let width = whole.row_bytes();
                append(&whole.bytes()[within.start * width..within.end * width]);
            } else {
                within.for_each(|row| pieces.iter().for_each(|piece| append(piece.row(row))));
            }
            row = end;
        }
        Ok(column)
    }

    /// The given rows, split along the second axis between chunks.
    fn pieces(&self, rows: Range<usize>) -> Result<Vec<Column>> {
        let (Some(&length), Some(&[_, chunk, ..])) = (self.shape.get(1), self.chunk.as_deref())
        else {
            return Ok(vec![self.read_direct(rows, None)?]);
        };
        let count = rows.len().saturating_mul(self.row_bytes()?).div_ceil(PIECE_BYTES);
        let each = length.div_ceil(count).next_multiple_of(chunk);
        let piece = |start: usize| {
            host::check()?;
            self.read_direct(rows.clone(), Some(start..length.min(start + each)))
        };
        (0..length).step_by(each).map(piece).collect()
    }

    /// Reads `rows`, or only the part of them that is `across` the second axis.
    fn read_direct(&self, rows: Range<usize>, across: Option<Range<usize>>) -> Result<Column> {
        let (mut starts, mut counts) = self.block(&rows)?;
        let (dtype, mut shape) = (self.dtype()?, self.shape_of(rows.len()));
        if let Some(across) = across {
            (starts[1], counts[1], shape[1]) =
                (across.start as u64, across.len() as u64, across.len());
        }
        if counts.contains(&0) {
            return Column::unfilled(dtype, &shape);
        } else if let DType::Bytes(_) = dtype {
            let mut bytes = match counts[..] {
                [] => self.call(H5Dataset::read_raw_bytes)?,
                _ => self.file.read_raw(&self.place, &starts, &counts)?,
            };
            storage::pad_with_zeros(&mut bytes, &self.call(H5Dataset::datatype)?);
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
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for start in rows.clone().step_by(STRINGS_AT_ONCE) {
            host::check()?;
            let rows = start..rows.end.min(start + STRINGS_AT_ONCE);
            let (starts, counts) = self.block(&rows)?;
            let decode = |inner: &H5Dataset| inner.read_strings_slice(&starts, &counts);
            if self.blobs.get().is_none()
                && let Ok(strings) = self.call(decode)
            {
                strings.iter().try_for_each(|string| visit(string.as_bytes()))?;
                continue;
            }
            // h5py labels any bytes as ASCII. The library gives them undecoded only all at once.
            let each: usize = self.row_shape().iter().product();
            let strings = self.blobs()?.iter().skip(rows.start * each).take(rows.len() * each);
            strings.map(Vec::as_slice).try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Every element of a dataset of [`Kind::Blobs`] or [`Kind::Text`].
    pub fn blobs(&self) -> Result<&[Vec<u8>]> {
        const REFERENCE_BYTES: usize = 16;
        if let Some(blobs) = self.blobs.get() {
            return Ok(blobs);
        }
        let (starts, counts) = self.block(&(0..self.rows()))?;
        // Many references to one large array would multiply it.
        let references = self.file.read_raw(&self.place, &starts, &counts)?;
        let mut seen = HashSet::new();
        let mut targets =
            references.chunks_exact(REFERENCE_BYTES).map(|it| &it[size_of::<u32>()..]);
        if !targets.all(|target| target.iter().all(|&byte| byte == 0) || seen.insert(target)) {
            return Err(self.error("has rows that share their storage; it is damaged"));
        }
        let blobs = self.call(H5Dataset::read_vlen_bytes)?;
        Ok(self.blobs.get_or_init(|| blobs))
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

    /// At least 1.
    fn row_bytes(&self) -> Result<usize> {
        Ok(byte_count(self.dtype()?, self.row_shape()).unwrap_or(usize::MAX).max(1))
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
