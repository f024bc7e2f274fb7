//! Writing a new file.

mod appender;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rust_hdf5::format::messages::filter::{FILTER_FLETCHER32, FLAG_MANDATORY};
use rust_hdf5::{DatatypeMessage, Filter, FilterPipeline, H5Dataset, H5File, HBool, VarLenUnicode};

pub(crate) use self::appender::{Address, Appender};
use super::{Attr, Failure, attempt, datatype};
use crate::batch::byte_count;
use crate::error::ensure;
use crate::store::atomic::cannot_write;
use crate::{DType, Result, Value};

/// How the rows of a dataset are stored. Plain h5py reads every choice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// The size to aim at; a chunk holds one whole row at least.
    pub chunk_bytes: usize,
    /// The level of gzip, which comes with shuffling.
    pub gzip: Option<u32>,
    /// Whether each chunk has a Fletcher-32 checksum.
    pub checksum: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { chunk_bytes: 256 << 10, gzip: None, checksum: false }
    }
}

impl Layout {
    fn pipeline(self) -> FilterPipeline {
        let mut pipeline =
            self.gzip.map_or(FilterPipeline::none(), FilterPipeline::shuffle_deflate);
        if self.checksum {
            let (id, flags) = (FILTER_FLETCHER32, FLAG_MANDATORY);
            pipeline.filters.push(Filter { id, flags, cd_values: Vec::new(), name: None });
        }
        pipeline
    }
}

/// A file that is being written. Places in it are paths without a leading `/`; the root is `""`.
pub(crate) struct Output {
    /// `None` once closed.
    file: Option<H5File>,
    target: Rc<Target>,
    groups: RefCell<HashSet<String>>,
}

/// The path that errors name.
struct Target(PathBuf);

impl Target {
    fn call<T>(&self, call: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T> {
        attempt(call).map_err(|failure| match failure {
            Failure::System(error) => cannot_write(&self.0, error),
            other => cannot_write(&self.0, std::io::Error::other(other.to_string())),
        })
    }
}

impl Output {
    /// Creates or empties the file at `temporary`, which errors call `target`.
    pub fn create(temporary: &Path, target: &Path) -> Result<Self> {
        let target = Rc::new(Target(target.into()));
        let file = target.call(|| H5File::options().no_locking().create(temporary))?;
        Ok(Self { file: Some(file), target, groups: RefCell::default() })
    }

    /// Makes the group at `place` and those above it, unless they are there.
    pub fn group(&self, place: &str) -> Result<()> {
        if place.is_empty() || self.groups.borrow().contains(place) {
            return Ok(());
        }
        self.parent(place)?;
        self.call(|file| file.create_group(place))?;
        self.groups.borrow_mut().insert(place.into());
        Ok(())
    }

    /// Sets an attribute of the group at `place`, which is made if need be.
    pub fn set(&self, place: &str, name: &str, value: impl Into<Attr>) -> Result<()> {
        self.group(place)?;
        self.call(|file| {
            let root = file.root_group();
            let group = if place.is_empty() { root } else { root.group(place)? };
            match encode(value.into()) {
                Ok((datatype, bytes)) => group.set_attr_typed(name, datatype, bytes),
                Err(text) => group.set_attr_string(name, &text),
            }
        })
    }

    /// Writes a whole dataset at once, without chunks.
    pub fn write<'a>(
        &self,
        place: &str,
        value: impl Into<Value<'a>>,
        attrs: &[(&str, Attr)],
    ) -> Result<()> {
        let value = value.into();
        self.parent(place)?;
        self.call(|file| {
            let shape: Vec<_> = value.shape.iter().map(|&axis| axis as u64).collect();
            let builder = file.new_dataset::<u8>().datatype(datatype(value.dtype));
            let dataset = builder.shape(shape).create(place)?;
            if !value.bytes.is_empty() {
                dataset.write_raw_bytes(&value.bytes)?;
            }
            annotate(&dataset, attrs)
        })
    }

    /// Starts a dataset of `rows` rows. With `None` it grows to hold what is written.
    pub fn rows(
        &self,
        place: &str,
        (dtype, row_shape): (DType, &[usize]),
        rows: Option<usize>,
        layout: Layout,
    ) -> Result<RowWriter> {
        let row_bytes = byte_count(dtype, row_shape).unwrap_or(0);
        ensure!(row_bytes > 0, Schema, "a row of {place:?} holds nothing; leave it out");
        let chunk_rows = (layout.chunk_bytes / row_bytes).min(rows.unwrap_or(usize::MAX)).max(1);
        let with_rows = |rows| -> Vec<u64> {
            [&[rows], row_shape].concat().into_iter().map(|axis| axis as u64).collect()
        };
        let shape = with_rows(rows.unwrap_or(0));
        let mut most: Vec<_> = shape.iter().copied().map(Some).collect();
        // A chunk may not be larger than the dataset can get.
        most[0] = most[0].filter(|&rows| rows > 0);
        self.parent(place)?;
        let dataset = self.call(|file| {
            let builder = file.new_dataset::<u8>().datatype(datatype(dtype)).shape(&shape);
            let builder = builder.chunk(&with_rows(chunk_rows)).max_shape(&most);
            builder.filter_pipeline(layout.pipeline()).create(place)
        })?;
        let (target, partial) = (self.target.clone(), BTreeMap::new());
        Ok(RowWriter { dataset, target, shape, row_bytes, chunk_rows, end: 0, partial })
    }

    /// Starts a dataset of `rows` rows without chunks, of a type that [`SliceWriter::takes`].
    pub fn slices(
        &self,
        place: &str,
        (dtype, row_shape): (DType, &[usize]),
        rows: usize,
    ) -> Result<SliceWriter> {
        let shape: Vec<_> = [&[rows], row_shape].concat().iter().map(|&axis| axis as u64).collect();
        self.parent(place)?;
        let dataset = self.call(|file| {
            file.new_dataset::<u8>().datatype(datatype(dtype)).shape(&shape).create(place)
        })?;
        Ok(SliceWriter { dataset, target: self.target.clone(), dtype, shape })
    }

    /// Completes the file. Syncing it is left to [`atomic`](crate::store::atomic).
    pub fn close(mut self) -> Result<()> {
        self.target.call(|| self.file.take().map_or(Ok(()), H5File::close_no_sync))
    }

    fn parent(&self, place: &str) -> Result<()> {
        self.group(place.rsplit_once('/').map_or("", |(parent, _)| parent))
    }

    fn call<T>(&self, call: impl FnOnce(&H5File) -> rust_hdf5::Result<T>) -> Result<T> {
        self.target.call(|| call(self.file.as_ref().expect("only closing takes the file")))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // The library's own drop would sync the abandoned file, and print if that fails.
        let _ = attempt(|| self.file.take().map_or(Ok(()), H5File::close_no_sync));
    }
}

/// Takes a dataset's rows, each once and in any order, and writes each chunk when it is complete.
///
/// So memory grows with the number of places being written at a time, by one or two chunks each.
pub(crate) struct RowWriter {
    dataset: H5Dataset,
    target: Rc<Target>,
    /// The shape that it was made with: no rows if it grows.
    shape: Vec<u64>,
    row_bytes: usize,
    chunk_rows: usize,
    /// One past the highest row given.
    end: usize,
    /// By chunk number: how many bytes were given, and the contents so far.
    partial: BTreeMap<usize, (usize, Vec<u8>)>,
}

impl RowWriter {
    pub fn set(&self, name: &str, value: impl Into<Attr>) -> Result<()> {
        self.target.call(|| annotate(&self.dataset, &[(name, value.into())]))
    }

    /// Writes whole rows after the highest row given so far.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(self.end, bytes)
    }

    /// Writes whole rows from row `start` on.
    pub fn write(&mut self, start: usize, mut bytes: &[u8]) -> Result<()> {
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

    /// Writes the incomplete chunks, in which rows never given are zero. Must be called.
    pub fn finish(mut self) -> Result<()> {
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

    fn store(&self, chunk: usize, contents: &[u8]) -> Result<()> {
        let mut position = vec![0; self.shape.len()];
        position[0] = chunk as u64;
        self.target.call(|| self.dataset.write_chunk_at(&position, contents))
    }
}

/// Takes a dataset's rows in any order, and keeps none of them.
pub(crate) struct SliceWriter {
    dataset: H5Dataset,
    target: Rc<Target>,
    dtype: DType,
    shape: Vec<u64>,
}

impl SliceWriter {
    /// The library writes slices only of the types that it has Rust types for.
    pub fn takes(dtype: DType) -> bool {
        !matches!(dtype, DType::F16 | DType::Bytes(_))
    }

    /// Writes whole rows from row `start` on. `bytes` are aligned for their type.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Result<()> {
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

fn annotate(dataset: &H5Dataset, attrs: &[(&str, Attr)]) -> rust_hdf5::Result<()> {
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
