//! Reading a dataset by ranges of rows.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

use rust_hdf5::{DatatypeMessage, H5Dataset, H5Type};

use super::file::Hdf5File;
use super::{axes, storage};
use crate::batch::memory::check_memory;
use crate::dataset::{ArrayKind, ArraySource, Attr, READ_BYTES, Readable, VisitBytes, ranges};
use crate::{Column, DType, Result, Value, host};

/// The most that is kept of a dataset's decompressed chunks between reads.
const CACHE_BYTES: usize = 2 << 30;
/// Variable-length strings asked of the library at once. All may be one huge string.
const STRINGS_AT_ONCE: usize = 256;

/// A dataset of a file that is being read. It keeps the file open.
pub(super) struct Hdf5Dataset {
    file: Rc<Hdf5File>,
    inner: H5Dataset,
    place: String,
    kind: ArrayKind,
    shape: Vec<usize>,
    /// The shape of a compressed chunk, all of which is decompressed to get any of it.
    chunk: Option<Vec<usize>>,
    verdict: OnceCell<Readable<()>>,
    /// The first of the rows that were decompressed last, and those rows in pieces side by side.
    cache: RefCell<Option<(usize, Vec<Column>)>>,
    blobs: OnceCell<Vec<Vec<u8>>>,
}

impl ArraySource for Hdf5Dataset {
    fn label(&self) -> String {
        self.file.label(&self.place)
    }

    fn kind(&self) -> ArrayKind {
        self.kind
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn attr(&self, name: &str) -> Result<Option<Attr>> {
        self.file.attr(&self.place, name, || self.inner.attr_names(), || self.inner.attr(name))
    }

    fn readable(&self) -> Result<Readable<()>> {
        if let Some(verdict) = self.verdict.get() {
            return Ok(verdict.clone());
        }
        let verdict = self.call(|inner| storage::judge(inner, self.file.bytes))?;
        Ok(self.verdict.get_or_init(|| verdict).clone())
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        let band = self.chunk.as_ref().and_then(|chunk| chunk.first().copied()).unwrap_or(1);
        if band <= rows.len() || rows.end > self.array().rows() || self.shape.contains(&0) {
            return self.read_direct(rows, None);
        }
        // Tall chunks would be decompressed again for every few rows.
        self.array().verify()?;
        let parts = band.saturating_mul(self.array().row_bytes()?).div_ceil(CACHE_BYTES);
        let height = band.div_ceil(parts);
        let mut column = Column::unfilled(self.array().dtype()?, &self.shape_of(rows.len()))?;
        let mut cache = self.cache.borrow_mut();
        let (mut row, mut unfilled) = (rows.start, column.bytes_mut());
        let mut append = |bytes: &[u8]| {
            let (out, rest) = std::mem::take(&mut unfilled).split_at_mut(bytes.len());
            out.copy_from_slice(bytes);
            unfilled = rest;
        };
        while row < rows.end {
            let first = row - row % height;
            cache.take_if(|(held, _)| *held != first);
            let (_, pieces) = match &mut *cache {
                Some(cache) => cache,
                empty => empty
                    .insert((first, self.pieces(first..self.array().rows().min(first + height))?)),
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

    fn for_each_string(&self, rows: Range<usize>, visit: &mut VisitBytes<'_>) -> Result<()> {
        for rows in ranges(rows, STRINGS_AT_ONCE) {
            host::check()?;
            let (starts, counts) = self.block(&rows)?;
            if (self.kind == ArrayKind::Text && self.blobs.get().is_none())
                && let Ok(strings) = self.call(|inner| inner.read_strings_slice(&starts, &counts))
            {
                strings.iter().try_for_each(|string| visit(string.as_bytes()))?;
                continue;
            }
            // h5py labels any bytes as ASCII. The library gives them undecoded only all at once.
            let each: usize = self.row_shape().iter().product();
            let strings = self.blobs()?.iter().skip(rows.start * each).take(rows.len() * each);
            strings.map(Vec::as_slice).try_for_each(&mut *visit)?;
        }
        Ok(())
    }
}

impl Hdf5Dataset {
    pub(super) fn new(file: Rc<Hdf5File>, inner: H5Dataset, place: String) -> Result<Self> {
        let sizes = |axes: Vec<u64>| axes.into_iter().map(|axis| axis as usize).collect();
        let (kind, shape, chunk) = file.call(&place, || {
            let kind = match inner.datatype()? {
                _ if inner.is_null() => ArrayKind::Unsupported,
                DatatypeMessage::VarLenString { .. } => ArrayKind::Text,
                DatatypeMessage::VarLenSequence { base } if base.element_size() == 1 => {
                    ArrayKind::Blobs
                }
                DatatypeMessage::Compound { .. } => ArrayKind::Records,
                other => super::dtype(&other).map_or(ArrayKind::Unsupported, ArrayKind::Fixed),
            };
            let is_filtered = !inner.filters()?.is_empty();
            let chunk = inner.chunk_dims().filter(|chunk| is_filtered && !chunk.contains(&0));
            Ok((kind, sizes(inner.shape()?), chunk.map(sizes)))
        })?;
        let (verdict, cache, blobs) = Default::default();
        Ok(Self { file, inner, place, kind, shape, chunk, verdict, cache, blobs })
    }

    /// The given rows, split along the second axis between chunks.
    fn pieces(&self, rows: Range<usize>) -> Result<Vec<Column>> {
        let (Some(&length), Some(&[_, chunk, ..])) = (self.shape.get(1), self.chunk.as_deref())
        else {
            return Ok(vec![self.read_direct(rows, None)?]);
        };
        let count = rows.len().saturating_mul(self.array().row_bytes()?).div_ceil(READ_BYTES);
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
        let (dtype, mut shape) = (self.array().dtype()?, self.shape_of(rows.len()));
        if let Some(across) = across {
            (starts[1], counts[1], shape[1]) =
                (across.start as u64, across.len() as u64, across.len());
        }
        if counts.contains(&0) {
            return Column::unfilled(dtype, &shape);
        } else if let DType::Bytes(_) | DType::BF16 = dtype {
            // The library's typed reads refuse these.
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

    /// Every element of a dataset of [`ArrayKind::Blobs`] or [`ArrayKind::Text`].
    fn blobs(&self) -> Result<&[Vec<u8>]> {
        const REFERENCE_BYTES: usize = 16;
        if let Some(blobs) = self.blobs.get() {
            return Ok(blobs);
        }
        let (starts, counts) = self.block(&(0..self.array().rows()))?;
        // Many references to one large array would multiply it.
        let references = match counts[..] {
            [] => Vec::new(),
            _ => self.file.read_raw(&self.place, &starts, &counts)?,
        };
        let mut seen = HashSet::new();
        let mut targets =
            references.chunks_exact(REFERENCE_BYTES).map(|it| &it[size_of::<u32>()..]);
        if !targets.all(|target| target.iter().all(|&byte| byte == 0) || seen.insert(target)) {
            return Err(self.array().error("has rows that share their storage; it is damaged"));
        }
        let blobs = self.call(H5Dataset::read_vlen_bytes)?;
        Ok(self.blobs.get_or_init(|| blobs))
    }

    /// The starts and counts that select `rows`.
    fn block(&self, rows: &Range<usize>) -> Result<(Vec<u64>, Vec<u64>)> {
        self.array().verify()?;
        if rows.end > self.array().rows() {
            return Err(self.array().error(format_args!(
                "has {} rows, not {}",
                self.array().rows(),
                rows.end
            )));
        }
        if let Some(chunk) = &self.chunk {
            // The library aborts the process if it has no memory to decompress a chunk into.
            let elements = chunk.iter().fold(1_usize, |count, &axis| count.saturating_mul(axis));
            check_memory(elements, self.call(|inner| Ok(inner.element_size()))?)?;
        }
        let counts = axes(&self.shape_of(rows.len()));
        let starts = (0..counts.len()).map(|axis| if axis == 0 { rows.start as u64 } else { 0 });
        Ok((starts.collect(), counts))
    }

    /// This dataset as an array, for the methods that all arrays share.
    fn array(&self) -> &(dyn ArraySource + 'static) {
        self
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
