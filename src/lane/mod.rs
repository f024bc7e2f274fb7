//! The protocol by which processes share the lanes, and the only code that turns a row into its
//! slot or its id.
//!
//! It owns counters, pins, priorities, versions and each row's flags and place. It uses `segment`,
//! and knows nothing of the fields' values. A writer's [`Appender`] reserves a row, and commits it
//! once it is filled. A reader loads a lane's [`HeldRows`], copies from their slots, and then asks
//! whether they stayed intact, or holds [`Pins`] so that they do. `protocol` has every memory
//! ordering.

mod append;
mod disabled;
mod flush;
mod geometry;
mod held;
mod ledger;
mod lineage;
mod owners;
mod pins;
mod priority;
mod protocol;
mod queue;
mod rate_limit;
mod recover;
#[cfg(feature = "python")]
mod reopen;
mod rows;
mod saved;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

pub(crate) use append::Appender;
pub(crate) use geometry::{Geometry, Ids, NO_SLOT};
pub(crate) use held::{HeldRows, Lane};
pub(crate) use ledger::Finished;
pub(crate) use lineage::{Inheritance, Kinship, Lineage, Moment, Provenance, SourceFile};
pub(crate) use owners::Owners;
pub(crate) use pins::Pins;
pub(crate) use priority::PRIORITY_EPSILON;
pub(crate) use priority::{Follower, stored_priority};
pub(crate) use protocol::{Copied, Version};
pub(crate) use queue::{
    Cursor, PositionTotals, Queue, QueueUnit, SavedCursor, StoredEpisodes, StoredSequences,
};
pub use rate_limit::RateLimit;
pub(crate) use rate_limit::RateLimiter;
pub(crate) use rows::{AllFlags, Flags, Place};
pub(crate) use saved::SavedLane;

use crate::error::ensure;
use crate::segment::layout::{Control, Head, LedgerEntry, READERS};
use crate::segment::{Bell, Region, Segment};
use crate::{Location, Result, Schema};

/// What `protocol` is built on. The model checker has a module of its own in this place.
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    pub(crate) use crate::segment::kill_point;
}

/// A segment's lanes. Every handle, writer, sampler and lease of a buffer in a process shares one.
pub(crate) struct Lanes {
    pub schema: Schema,
    segment: Segment,
    geometry: Geometry,
    /// None unless the buffer is a queue.
    queue_unit: Option<QueueUnit>,
    heads: Region<Head>,
    ledgers: Region<LedgerEntry>,
    flags: Region<AtomicU8>,
    places: rows::WordColumn<3>,
    priorities: rows::WordColumn<1>,
    /// Empty without mutable fields.
    versions: Region<AtomicU64>,
    /// Reader slots that this process has claimed and is not using. Only ever tried, never waited
    /// for: a fork may have copied it locked.
    idle_readers: Mutex<Vec<pins::Reader>>,
    /// The reader slot that this process claimed last, which is likely to be free again.
    last_reader: AtomicUsize,
    flushes_when_dropped: AtomicBool,
}

impl Lanes {
    /// Checks the header's sizes and offsets. The caller then has to `begin` or `join`.
    pub fn new(segment: Segment, schema: Schema) -> Result<Arc<Self>> {
        let header = &segment.header;
        let queue = Some(segment.queue_json()).filter(|json| !json.is_empty());
        let queue_unit =
            queue.map(serde_json::from_slice).transpose().map_err(|_| segment.damaged())?;
        let geometry = Geometry::read(&schema, header).ok_or_else(|| segment.damaged())?;
        let geometry = geometry.with_queue(queue_unit.is_some());
        let (lanes, slots) = (geometry.lanes, geometry.slots());
        segment.region::<AtomicU64>(header.readers, READERS * geometry.reader_bytes() / 8)?;
        Ok(Arc::new(Self {
            heads: segment.region(header.heads, lanes)?,
            ledgers: segment.region(header.ledgers, lanes * geometry.ledger_entries)?,
            flags: segment.region(header.flags, slots)?,
            places: rows::WordColumn::new(&segment, header.places, header.place_stride, slots)?,
            priorities: rows::WordColumn::new(
                &segment,
                header.priorities,
                header.priority_stride,
                slots,
            )?,
            versions: segment
                .region(header.versions, if schema.has_mutable() { slots } else { 0 })?,
            schema,
            segment,
            geometry,
            queue_unit,
            idle_readers: Mutex::default(),
            last_reader: 0.into(),
            flushes_when_dropped: false.into(),
        }))
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    pub fn location(&self) -> &Location {
        &self.segment.location
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        self.segment.control()
    }

    /// Rung when steps are committed, an episode is cut, or a queue's writer begins to wait.
    #[inline]
    pub fn data_bell(&self) -> Bell<'_> {
        Bell { word: &self.control().data_bell, is_reliable: self.queue_unit.is_some() }
    }

    /// Rung when a queue's items are taken, pins are let go, or a rate limit's balance is spent.
    #[inline]
    pub fn room_bell(&self) -> Bell<'_> {
        Bell { word: &self.control().room_bell, is_reliable: self.queue_unit.is_some() }
    }

    /// How many lanes there are.
    #[inline]
    pub fn count(&self) -> usize {
        self.geometry.lanes
    }

    /// The most rows that a lane holds.
    #[inline]
    pub fn lane_capacity(&self) -> u64 {
        self.geometry.ring.capacity
    }

    /// Over all lanes. Every slot but [`NO_SLOT`] is below this.
    pub fn slots(&self) -> usize {
        self.geometry.slots()
    }

    #[inline(always)]
    pub fn ids(&self) -> Ids {
        self.geometry.ids
    }

    #[inline]
    pub fn lane(&self, index: usize) -> Lane<'_> {
        Lane { lanes: self, index, head: &self.heads[index] }
    }

    /// The lane that a user names.
    pub fn checked_lane(&self, index: usize) -> Result<Lane<'_>> {
        let (lanes, location) = (self.count(), self.location());
        ensure!(index < lanes, Schema, "{location} has no lane {index}; use 0 to {}", lanes - 1);
        Ok(self.lane(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Lane<'_>> {
        (0..self.count()).map(|index| self.lane(index))
    }

    /// The items that samplers have drawn, for display.
    pub fn drawn(&self) -> u64 {
        self.control().drawn.load(Relaxed)
    }

    #[inline]
    pub fn count_drawn(&self, items: usize) {
        self.control().drawn.fetch_add(items as u64, Relaxed);
    }
}
