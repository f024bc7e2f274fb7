//! The bytes of one member of an archive, at any offset.
//!
//! `zip` lends a member's reader only while the archive is borrowed, and a load goes through all
//! members side by side. So each has a stream of its own here.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use flate2::read::DeflateDecoder;

use crate::{Error, Result, host};

const BLOCK_BYTES: u64 = 64 << 10;
/// Blocks that are kept, since a column's rows are often read again at once.
const KEPT_BLOCKS: usize = 2;
/// Deflate cannot make more bytes of one.
const DEFLATE_RATIO: u64 = 1032;

/// Where a member lies in its file.
#[derive(Clone)]
pub(super) struct Extent {
    pub file: Rc<File>,
    pub label: String,
    pub stored: Range<u64>,
    /// Its size once it is decompressed.
    pub bytes: u64,
    pub is_deflated: bool,
    pub checksum: Option<u32>,
}

impl Read for Extent {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let most = self.stored.end.saturating_sub(self.stored.start).min(out.len() as u64);
        let count = self.file.read_at(&mut out[..most as usize], self.stored.start)?;
        self.stored.start += count as u64;
        Ok(count)
    }
}

pub(super) struct MemberBytes {
    pub extent: Extent,
    /// The decompressor, and the block that it gives next.
    stream: Option<(DeflateDecoder<Extent>, u64)>,
    kept: VecDeque<(u64, Vec<u8>)>,
    /// The checksum of the first so many blocks.
    summed: (crc32fast::Hasher, u64),
}

impl MemberBytes {
    pub fn new(extent: Extent) -> Result<Self> {
        let ratio = if extent.is_deflated { DEFLATE_RATIO } else { 1 };
        let most = extent.stored.end.saturating_sub(extent.stored.start).saturating_mul(ratio);
        let bytes =
            Self { extent, stream: None, kept: VecDeque::new(), summed: Default::default() };
        if bytes.extent.bytes > most { Err(bytes.damaged("it is cut short")) } else { Ok(bytes) }
    }

    pub fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        let label = &self.extent.label;
        Error::Format(format!("{label} is truncated or damaged ({cause}); copy the file again"))
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read(&mut self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        if offset.saturating_add(out.len() as u64) > self.extent.bytes {
            return Err(self.damaged("it is cut short"));
        }
        while !out.is_empty() {
            let block = &self.block(offset / BLOCK_BYTES)?[(offset % BLOCK_BYTES) as usize..];
            let count = block.len().min(out.len());
            out.split_off_mut(..count).unwrap_or_default().copy_from_slice(&block[..count]);
            offset += count as u64;
        }
        Ok(())
    }

    fn block(&mut self, wanted: u64) -> Result<&[u8]> {
        loop {
            if let Some(at) = self.kept.iter().position(|(number, _)| *number == wanted) {
                return Ok(&self.kept[at].1);
            }
            self.stream.take_if(|(_, next)| *next > wanted);
            let next = self.stream.as_ref().map_or(0, |(_, next)| *next);
            self.fetch(if self.extent.is_deflated { next } else { wanted })?;
        }
    }

    /// Reads a block, which if it is compressed must be the stream's next.
    fn fetch(&mut self, number: u64) -> Result<()> {
        if number % 256 == 255 {
            host::check()?;
        }
        let (start, extent) = (number * BLOCK_BYTES, &self.extent);
        let oldest = (self.kept.len() == KEPT_BLOCKS).then(|| self.kept.pop_front()).flatten();
        let mut block = oldest.unwrap_or_default().1;
        block.resize((extent.bytes - start).min(BLOCK_BYTES) as usize, 0);
        let read = if extent.is_deflated {
            let (stream, next) =
                self.stream.get_or_insert_with(|| (DeflateDecoder::new(extent.clone()), 0));
            *next += 1;
            stream.read_exact(&mut block)
        } else {
            extent.file.read_exact_at(&mut block, extent.stored.start + start)
        };
        read.map_err(|error| match error.raw_os_error() {
            Some(_) => Error::io(format!("cannot read {}", self.extent.label), error),
            None => self.damaged(error),
        })?;
        if number == self.summed.1 {
            self.summed.0.update(&block);
            self.summed.1 += 1;
            let (is_last, sum) = (start + BLOCK_BYTES >= self.extent.bytes, self.summed.0.clone());
            if is_last && self.extent.checksum.is_some_and(|own| own != sum.finalize()) {
                return Err(self.damaged("its checksum is wrong"));
            }
        }
        self.kept.push_back((number, block));
        Ok(())
    }
}
