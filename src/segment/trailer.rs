//! Bytes of any length after the mapped part of the file, which are replaced in one step.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use super::Segment;
use crate::error::ensure;
use crate::{Error, Result};

/// Far more than is ever written, so that a damaged word cannot ask for gigabytes.
const MOST_BYTES: u64 = 64 << 20;

impl Segment {
    fn trailer_bytes(&self) -> Range<u64> {
        let word = self.control().trailer.load(Relaxed);
        let start = self.header.file_bytes + (word >> 32);
        start..start + u64::from(word as u32)
    }

    pub(super) fn check_trailer(&self) -> Result<Range<u64>> {
        let (bytes, len) = (self.trailer_bytes(), self.file.metadata().map_or(0, |it| it.len()));
        ensure!(
            bytes.end <= len && bytes.end - bytes.start <= MOST_BYTES,
            Format,
            "{} is cut short or damaged; restore it from a snapshot",
            self.location
        );
        Ok(bytes)
    }

    /// Empty if there is none.
    pub fn trailer(&self) -> Result<Vec<u8>> {
        let range = self.check_trailer()?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        (self.file.read_exact_at(&mut bytes, range.start))
            .map_err(|error| Error::io(format!("cannot read {}", self.location), error))?;
        Ok(bytes)
    }

    /// Only for a process that has the segment to itself. The old trailer stays whole on the disk.
    pub fn set_trailer(&self, bytes: &[u8]) -> Result<()> {
        let start = self.trailer_bytes().end;
        (self.file.write_all_at(bytes, start))
            .map_err(|error| Error::io(format!("cannot write {}", self.location), error))?;
        self.sync()?;
        let offset = start - self.header.file_bytes;
        self.control().trailer.store(offset << 32 | bytes.len() as u64, Relaxed);
        Ok(())
    }
}
