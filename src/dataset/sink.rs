//! What exporters write to: named arrays with attributes, whatever carries them.
//!
//! A place is names joined by `/`, and the root is `""`. Groups are made as places need them.

use super::tree::Attr;
use crate::error::bail;
use crate::{DType, Result, Value};

/// The usual size of a chunk.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;

/// The type and the shape of a row.
pub(crate) type RowType<'a> = (DType, &'a [usize]);
pub(crate) type Attrs = [(&'static str, Attr)];

/// How an array should be stored. A carrier that has no such choice ignores it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Storage {
    /// In one piece of so many rows.
    Contiguous(usize),
    /// In chunks of about `bytes`, compressed at the level `gzip`. Without `rows`, it grows.
    Chunked { rows: Option<usize>, bytes: usize, gzip: Option<u32> },
}

impl Storage {
    pub fn chunked(rows: Option<usize>, gzip: Option<u32>) -> Self {
        Self::Chunked { rows, bytes: CHUNK_BYTES, gzip }
    }
}

/// A tree of arrays that is being written.
pub(crate) trait ArraySink {
    /// Sets an attribute of the group at `place`.
    fn set(&self, place: &str, name: &str, value: Attr) -> Result<()>;

    /// Writes a whole array at once.
    fn write(&self, place: &str, value: Value<'_>, attrs: &Attrs) -> Result<()>;

    /// Starts an array whose rows have this type and shape.
    fn start(
        &self,
        place: &str,
        row: RowType<'_>,
        storage: Storage,
        attrs: &Attrs,
    ) -> Result<Box<dyn RowSink>>;

    /// Appends to a list of strings, which the first call makes.
    fn append_texts(&self, place: &str, _texts: &[&str]) -> Result<()> {
        bail!(Schema, "this kind of file holds no text, such as {place:?}; leave it out")
    }

    /// Whether [`Storage::Contiguous`] is impossible for this type.
    fn needs_chunks(&self, _dtype: DType) -> bool {
        false
    }
}

/// Takes an array's rows, each once and in any order.
pub(crate) trait RowSink {
    /// Writes whole rows from row `start` on. For contiguous storage, `bytes` must be aligned.
    fn write(&mut self, start: usize, bytes: &[u8]) -> Result<()>;

    /// Completes the array, in which rows that were never given are zero. Must be called.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
