//! Writing a new file.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rust_hdf5::dataset::DatasetBuilder;
use rust_hdf5::{DatatypeMessage, FilterPipeline, H5Dataset, H5File, HBool, VarLenUnicode};

use super::{Failure, attempt, axes, datatype};
use crate::batch::byte_count;
use crate::dataset::{ArraySink, Attr, Attrs, RowSink, RowType, Storage};
use crate::error::ensure;
use crate::formats::atomic::cannot_write;
use crate::{DType, Result, Value};

/// A file that is being written. Plain h5py reads every choice of [`Storage`].
pub(crate) struct Hdf5Sink {
    /// `None` once closed.
    file: Option<H5File>,
    target: Rc<ErrorPath>,
    groups: RefCell<HashSet<String>>,
    /// The lists of strings that have been made.
    texts: RefCell<HashSet<String>>,
}

/// The path that errors name.
struct ErrorPath(PathBuf);

impl ErrorPath {
    fn call<T>(&self, call: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T> {
        attempt(call).map_err(|failure| match failure {
            Failure::System(error) => cannot_write(&self.0, error),
            other => cannot_write(&self.0, std::io::Error::other(other.to_string())),
        })
    }
}

impl Hdf5Sink {
    /// Creates or empties the file at `temporary`, which errors call `target`.
    pub fn create(temporary: &Path, target: &Path) -> Result<Self> {
        let target = Rc::new(ErrorPath(target.into()));
        let file = target.call(|| H5File::options().no_locking().create(temporary))?;
        Ok(Self { file: Some(file), target, groups: RefCell::default(), texts: RefCell::default() })
    }

    /// Makes the group at `place` and those above it, unless they are there.
    fn group(&self, place: &str) -> Result<()> {
        if place.is_empty() || self.groups.borrow().contains(place) {
            return Ok(());
        }
        self.parent(place)?;
        self.call(|file| file.create_group(place))?;
        self.groups.borrow_mut().insert(place.into());
        Ok(())
    }

    /// Completes the file. Syncing it is left to [`atomic`](crate::formats::atomic).
    pub fn close(mut self) -> Result<()> {
        self.target.call(|| self.file.take().map_or(Ok(()), H5File::close_no_sync))
    }

    fn dataset(
        &self,
        place: &str,
        dtype: DType,
        shape: &[u64],
        attrs: &Attrs,
        configure: impl FnOnce(DatasetBuilder<u8>) -> DatasetBuilder<u8>,
    ) -> Result<H5Dataset> {
        self.parent(place)?;
        self.call(|file| {
            let builder = file.new_dataset::<u8>().datatype(datatype(dtype)).shape(shape);
            let dataset = configure(builder).create(place)?;
            annotate(&dataset, attrs).map(|()| dataset)
        })
    }

    fn parent(&self, place: &str) -> Result<()> {
        self.group(place.rsplit_once('/').map_or("", |(parent, _)| parent))
    }

    fn call<T>(&self, call: impl FnOnce(&H5File) -> rust_hdf5::Result<T>) -> Result<T> {
        self.target.call(|| call(self.file.as_ref().expect("only closing takes the file")))
    }
}

impl ArraySink for Hdf5Sink {
    fn set(&self, place: &str, name: &str, value: Attr) -> Result<()> {
        self.group(place)?;
        self.call(|file| {
            let root = file.root_group();
            let group = if place.is_empty() { root } else { root.group(place)? };
            match encode(value) {
                Ok((datatype, bytes)) => group.set_attr_typed(name, datatype, bytes),
                Err(text) => group.set_attr_string(name, &text),
            }
        })
    }

    fn write(&self, place: &str, value: Value<'_>, attrs: &Attrs) -> Result<()> {
        let dataset = self.dataset(place, value.dtype, &axes(&value.shape), attrs, |it| it)?;
        if value.bytes.is_empty() {
            return Ok(());
        }
        self.target.call(|| dataset.write_raw_bytes(&value.bytes))
    }

    fn start(
        &self,
        place: &str,
        (dtype, row_shape): RowType<'_>,
        storage: Storage,
        attrs: &Attrs,
    ) -> Result<Box<dyn RowSink>> {
        let with_rows = |rows| axes(&[&[rows], row_shape].concat());
        let (target, row_bytes) = (self.target.clone(), byte_count(dtype, row_shape).unwrap_or(0));
        let (rows, bytes, gzip) = match storage {
            Storage::Chunked { rows, bytes, gzip } => (rows, bytes, gzip),
            Storage::Contiguous(rows) => {
                let shape = with_rows(rows);
                let dataset = self.dataset(place, dtype, &shape, attrs, |it| it)?;
                return Ok(Box::new(SliceWriter { dataset, target, dtype, shape }));
            }
        };
        ensure!(row_bytes > 0, Schema, "a row of {place:?} holds nothing; leave it out");
        let chunk_rows = (bytes / row_bytes).min(rows.unwrap_or(usize::MAX)).max(1);
        let shape = with_rows(rows.unwrap_or(0));
        let mut most: Vec<_> = shape.iter().copied().map(Some).collect();
        // A chunk may not be larger than the dataset can get.
        most[0] = most[0].filter(|&rows| rows > 0);
        let filters = gzip.map_or(FilterPipeline::none(), FilterPipeline::shuffle_deflate);
        let dataset = self.dataset(place, dtype, &shape, attrs, |builder| {
            builder.chunk(&with_rows(chunk_rows)).max_shape(&most).filter_pipeline(filters)
        })?;
        let partial = BTreeMap::new();
        Ok(Box::new(ChunkWriter { dataset, target, shape, row_bytes, chunk_rows, end: 0, partial }))
    }

    fn append_texts(&self, place: &str, texts: &[&str]) -> Result<()> {
        const CHUNK_ROWS: u64 = 1024;
        if self.texts.borrow_mut().insert(place.into()) {
            self.parent(place)?;
            self.call(|file| file.create_appendable_vlen_dataset(place, CHUNK_ROWS, None))?;
        }
        if texts.is_empty() { Ok(()) } else { self.call(|it| it.append_vlen_strings(place, texts)) }
    }

    /// The library writes slices only of the types that it has Rust types for.
    fn needs_chunks(&self, dtype: DType) -> bool {
        matches!(dtype, DType::F16 | DType::BF16 | DType::Bytes(_))
    }
}

impl Drop for Hdf5Sink {
    fn drop(&mut self) {
        // The library's own drop would sync the abandoned file, and print if that fails.
        let _ = attempt(|| self.file.take().map_or(Ok(()), H5File::close_no_sync));
    }
}

/// Takes a dataset's rows, each once and in any order, and writes each chunk when it is complete.
///
/// So memory grows with the number of places being written at a time, by one or two chunks each.
struct ChunkWriter {
    dataset: H5Dataset,
    target: Rc<ErrorPath>,
    /// The shape that it was made with: no rows if it grows.
    shape: Vec<u64>,
    row_bytes: usize,
    chunk_rows: usize,
    /// One past the highest row given.
    end: usize,
    /// By chunk number: how many bytes were given, and the contents so far.
    partial: BTreeMap<usize, (usize, Vec<u8>)>,
}

impl RowSink for ChunkWriter {
    fn write(&mut self, start: usize, mut bytes: &[u8]) -> Result<()> {
        debug_assert!(bytes.len().is_multiple_of(self.row_bytes));
        self.end = self.end.max(start + bytes.len() / self.row_bytes);
        let chunk_bytes = self.chunk_rows * self.row_bytes;
        let mut at = start * self.row_bytes;
        while !bytes.is_empty() {
            let (chunk, offset) = (at / chunk_bytes, at % chunk_bytes);
            let (part, rest) = bytes.split_at(bytes.len().min(chunk_bytes - offset));
            (at, bytes) = (at + part.len(), rest);
            if part.len() == chunk_bytes {
                self.store(chunk, part)?;
                continue;
            }
            let (given, contents) =
                self.partial.entry(chunk).or_insert_with(|| (0, vec![0; chunk_bytes]));
            contents[offset..][..part.len()].copy_from_slice(part);
            *given += part.len();
            if *given == chunk_bytes
                && let Some((_, contents)) = self.partial.remove(&chunk)
            {
                self.store(chunk, &contents)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        while let Some((chunk, (_, contents))) = self.partial.pop_first() {
            self.store(chunk, &contents)?;
        }
        if self.shape[0] == 0 {
            // It has grown by whole chunks.
            self.shape[0] = self.end as u64;
            self.target.call(|| self.dataset.set_extent(&self.shape))?;
        }
        Ok(())
    }
}

impl ChunkWriter {
    fn store(&self, chunk: usize, contents: &[u8]) -> Result<()> {
        let mut position = vec![0; self.shape.len()];
        position[0] = chunk as u64;
        self.target.call(|| self.dataset.write_chunk_at(&position, contents))
    }
}

/// Takes a dataset's rows in any order, and keeps none of them.
struct SliceWriter {
    dataset: H5Dataset,
    target: Rc<ErrorPath>,
    dtype: DType,
    shape: Vec<u64>,
}

impl RowSink for SliceWriter {
    fn write(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        let (mut starts, mut counts) = (vec![0; self.shape.len()], self.shape.clone());
        let row_bytes = counts[1..].iter().product::<u64>() * self.dtype.size() as u64;
        (starts[0], counts[0]) = (start as u64, bytes.len() as u64 / row_bytes);
        macro_rules! write_as {
            ($($variant:ident $type:ty),+) => {
                match self.dtype {
                    $(DType::$variant => {
                        self.dataset.write_slice::<$type>(&starts, &counts, bytemuck::cast_slice(bytes))
                    })+
                    _ => {
                        let flags: Vec<_> = bytes.iter().copied().map(HBool).collect();
                        self.dataset.write_slice(&starts, &counts, &flags)
                    }
                }
            };
        }
        self.target.call(|| {
            write_as!(U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64)
        })
    }
}

fn annotate(dataset: &H5Dataset, attrs: &Attrs) -> rust_hdf5::Result<()> {
    attrs.iter().try_for_each(|(name, value)| match encode(value.clone()) {
        Ok((datatype, bytes)) => dataset.set_attr_typed(name, datatype, bytes),
        Err(text) => {
            dataset.new_attr::<VarLenUnicode>().shape(()).create(name)?.write_string(&text)
        }
    })
}

/// The type and bytes of a number, or else the text.
fn encode(value: Attr) -> Result<(DatatypeMessage, Vec<u8>), String> {
    let value: Value<'_> = match value {
        Attr::Bool(flag) => flag.into(),
        Attr::Int(number) => number.into(),
        Attr::Float(number) => number.into(),
        Attr::Text(text) => return Err(text),
    };
    Ok((datatype(value.dtype), value.bytes.to_vec()))
}
