//! The end of a segment that processes may still have open.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;

use super::{Location, Segment};
use crate::Result;
use crate::error::ensure;

/// The values of the control block's `ended`.
#[cfg(feature = "python")]
const LIVE: u64 = 0;
const MOVED: u64 = 1;
/// Live for as long as its creator is.
pub(super) const OWNED: u64 = 2;
pub(super) const OWNER_GONE: u64 = 3;

impl Segment {
    /// Whether its steps have moved to another segment.
    #[inline]
    pub fn has_ended(&self) -> bool {
        // A move sets the word before it passes the name on, and may be killed between the two.
        self.control().ended.load(Relaxed) == MOVED && self.lasting_location().is_none()
    }

    /// Fails if the segment has ended.
    #[inline]
    pub fn ensure_live(&self) -> Result<()> {
        ensure!(
            !self.has_ended(),
            Closed,
            "the steps of {} have moved to a buffer with more rows or other fields; make this \
             sampler or writer again from the buffer, which follows them",
            self.location
        );
        Ok(())
    }

    /// The segment's location, if it still has one.
    #[cold]
    pub fn lasting_location(&self) -> Option<Location> {
        let (named, own) = (fs::metadata(self.path.as_ref()?).ok()?, self.file.metadata().ok()?);
        self.resolved_location().filter(|_| (named.dev(), named.ino()) == (own.dev(), own.ino()))
    }

    /// Its name, or its path in a form that depends on no link and no working directory.
    pub fn resolved_location(&self) -> Option<Location> {
        match self.location {
            Location::Named(_) => Some(self.location.clone()),
            _ => fs::canonicalize(self.path.as_ref()?).ok().map(Location::File),
        }
    }
}

#[cfg(feature = "python")]
impl Segment {
    /// Ends a segment that has no name.
    pub fn end(&self) {
        self.control().ended.store(MOVED, Relaxed);
    }

    /// Gives this segment's name and permissions to the draft `next` in one step, which ends it.
    pub fn pass_name_to(&self, next: &Self) -> Result<()> {
        let Some(path) = &next.path else { return Ok(()) };
        self.end();
        super::draft::replace(&self.file, &next.file, next.draft.as_ref(), path)
            .inspect_err(|_| self.control().ended.store(LIVE, Relaxed))?;
        next.is_published.store(true, Relaxed);
        let folder = path.parent().filter(|_| self.is_durable);
        let synced = folder.map_or(Ok(()), |folder| fs::File::open(folder)?.sync_all());
        synced.map_err(|error| self.sync_failure(error))
    }
}
