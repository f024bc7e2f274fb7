//! The protocol of the lanes: counters, pins, row metadata, priority cells and versions.

mod append;
mod flush;
mod ledger;
mod lineage;
mod mutable;
mod owners;
mod pace;
mod pins;
mod priority;
mod protocol;
mod recover;
mod rows;
#[cfg(feature = "hdf5")]
mod stretch;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;

pub(crate) use append::Appender;
pub(crate) use ledger::Finished;
pub(crate) use lineage::{Inheritance, Kinship, Lineage, Moment, Provenance, SourceFile};
pub(crate) use owners::Owners;
pub(crate) use pace::Pacer;
pub use pace::RateLimit;
pub(crate) use pins::Pins;
#[cfg(feature = "hdf5")]
pub(crate) use priority::PRIORITY_EPSILON;
pub(crate) use priority::{Follower, stored_priority};
pub(crate) use protocol::Copied;
pub(crate) use rows::{AllFlags, Flags, Lane, Place, Window};
#[cfg(feature = "hdf5")]
pub(crate) use stretch::Stretch;

use crate::Result;
use crate::error::ensure;
use crate::segment::Segment;

/// What `protocol` is built on. The model checker has a module of its own in this place.
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    pub(crate) use crate::segment::kill_point;
}

/// A segment, seen as lanes. Every handle, writer, sampler and lease of a buffer shares one.
pub(crate) struct Lanes {
    segment: Segment,
    /// Reader slots that this process has claimed and is not using. Only ever tried, never waited
    /// for: a fork may have copied it locked.
    idle_readers: Mutex<Vec<pins::Reader>>,
    /// The reader slot that this process claimed last, which is likely to be free again.
    last_reader: AtomicUsize,
    flushes_when_dropped: AtomicBool,
}

impl Lanes {
    pub fn new(segment: Segment) -> Arc<Self> {
        let (last_reader, flushes_when_dropped) = (0.into(), false.into());
        Arc::new(Self {
            segment,
            idle_readers: Mutex::default(),
            last_reader,
            flushes_when_dropped,
        })
    }

    #[inline]
    pub fn lane(&self, index: usize) -> Lane<'_> {
        Lane::new(&self.segment, index)
    }

    /// The lane that a user names.
    pub fn checked_lane(&self, index: usize) -> Result<Lane<'_>> {
        let (lanes, location) = (self.geometry.lanes, &self.location);
        ensure!(index < lanes, Schema, "{location} has no lane {index}; use 0 to {}", lanes - 1);
        Ok(self.lane(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Lane<'_>> {
        (0..self.geometry.lanes).map(|index| self.lane(index))
    }
}

impl Deref for Lanes {
    type Target = Segment;

    #[inline]
    fn deref(&self) -> &Segment {
        &self.segment
    }
}
