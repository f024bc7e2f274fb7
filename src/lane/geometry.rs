//! How many rows the lanes have, and how a row, its slot and its id follow from one another.

use super::protocol::Ring;
use super::queue::vector_words;
use super::rows::PLACE_BYTES;
use crate::error::ensure;
use crate::schema::limits;
use crate::segment::Blueprint;
use crate::segment::layout::{Head, Header, LedgerEntry, READERS, ReaderHead};
use crate::{Result, Schema};

/// The slot of a row that reads as zeros.
pub(crate) const NO_SLOT: u32 = u32::MAX;

const CACHE_LINE: usize = 64;
const SMALL_ROW: usize = 1024;

/// The sizes of a buffer's lanes, checked and then kept apart from shared memory.
#[derive(Clone, Debug)]
pub(crate) struct Geometry {
    pub(super) lanes: usize,
    pub(super) ring: Ring,
    pub(super) ids: Ids,
    pub(super) ledger_entries: usize,
    pub(super) log_entries: usize,
    /// Of each of a reader slot's two vectors of cursors. 0 unless the buffer is a queue.
    pub(super) vector_words: usize,
}

impl Geometry {
    /// The sizes for `capacity` rows over all lanes.
    pub fn plan(schema: &Schema, capacity: usize, lanes: usize) -> Result<Self> {
        let most = limits::LANES;
        ensure!((1..=most).contains(&lanes), Schema, "lanes is {lanes}; use 1 to {most}");
        ensure!(capacity > 0, Schema, "capacity is 0; a buffer needs room for a row");
        ensure!(
            capacity <= limits::CAPACITY,
            NoSpace,
            "a capacity of {capacity} is past the limit of {} rows; use several buffers",
            limits::CAPACITY
        );
        let (lane_capacity, least) = (capacity.div_ceil(lanes), Self::least_rows(schema));
        ensure!(
            lane_capacity >= least,
            Schema,
            "a lane of {lane_capacity} rows cannot hold a step and the frames before it; raise \
             the capacity to {} or more",
            least * lanes
        );
        let row_bytes: usize =
            schema.leaves().iter().map(|leaf| leaf.width.max(leaf.field.most_heap_bytes())).sum();
        // More spare rows give a reader longer to copy, but it pins them if it must. So they are
        // worth only so many bytes.
        let rows_in = |bytes: usize, most: usize| (bytes / row_bytes.max(1)).min(most);
        let spare = (lane_capacity / 128).max(rows_in(64 * SMALL_ROW, 64)).max(rows_in(8 << 20, 8));
        let mut lane_slots = lane_capacity + spare.max(2 * least);
        if lanes > 1 && row_bytes <= SMALL_ROW && lane_slots >= 1024 {
            // Far from any power of two, so that a vector step does not hit one cache set.
            lane_slots = (lane_slots - 81).next_multiple_of(128) + 81;
        }
        let (ledger_entries, log_entries) = (
            100_usize.div_ceil(lanes).max(4),
            (capacity / 32).clamp(256, 8192).next_power_of_two(),
        );
        Ok(Self::new(lanes, [lane_capacity as u64, lane_slots as u64], ledger_entries, log_entries))
    }

    fn new(
        lanes: usize,
        [capacity, slots]: [u64; 2],
        ledger_entries: usize,
        log_entries: usize,
    ) -> Self {
        let ids = Ids { lanes: lanes as u32, lane_bits: lanes.next_power_of_two().ilog2() };
        let ring = Ring { capacity, slots, row_limit: 1 << (62 - ids.lane_bits) };
        Self { lanes, ring, ids, ledger_entries, log_entries, vector_words: 0 }
    }

    pub fn with_queue(self, is_queue: bool) -> Self {
        Self { vector_words: if is_queue { vector_words(self.lanes) } else { 0 }, ..self }
    }

    /// The most rows that one step can take: a whole first stack, and its own.
    pub fn least_rows(schema: &Schema) -> usize {
        if schema.has_episodes() { schema.stack() + 1 } else { 1 }
    }

    /// The sizes that a header gives, unless they make no sense.
    pub(super) fn read(schema: &Schema, header: &Header) -> Option<Self> {
        let &Header { lanes, lane_capacity, lane_slots, ledger_entries, log_entries, .. } = header;
        let makes_sense = (1..=limits::LANES as u64).contains(&lanes)
            && lane_capacity > 0
            && lane_slots.saturating_sub(lane_capacity) >= 2 * Self::least_rows(schema) as u64
            && lane_slots.saturating_mul(lanes) < 1 << 31
            && (2..=1 << 16).contains(&ledger_entries)
            && log_entries.is_power_of_two()
            && (16..=1 << 20).contains(&log_entries);
        let rows = [lane_capacity, lane_slots];
        makes_sense
            .then(|| Self::new(lanes as usize, rows, ledger_entries as usize, log_entries as usize))
    }

    /// Adds the lanes' sizes and regions to the plan of a segment.
    pub fn lay_out(&self, has_versions: bool, blueprint: &mut Blueprint) {
        // A row's place and priority share half a cache line, which a step then fetches only once.
        let (slots, stride) = (self.slots(), PLACE_BYTES + 8);
        let mut add = |bytes| blueprint.add_region(bytes);
        let heads = add(self.lanes * size_of::<Head>());
        let ledgers = add(self.lanes * self.ledger_entries * size_of::<LedgerEntry>());
        let (readers, flags) = (add(READERS * self.reader_bytes()), add(slots));
        let (places, versions) =
            (add(slots * stride), add(if has_versions { slots * 8 } else { 0 }));
        blueprint.header = Header {
            lanes: self.lanes as u64,
            lane_capacity: self.ring.capacity,
            lane_slots: self.ring.slots,
            ledger_entries: self.ledger_entries as u64,
            log_entries: self.log_entries as u64,
            heads,
            ledgers,
            readers,
            flags,
            places,
            priorities: places + PLACE_BYTES as u64,
            versions,
            place_stride: stride as u64,
            priority_stride: stride as u64,
            ..blueprint.header
        };
    }

    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// Over all lanes.
    pub fn slots(&self) -> usize {
        self.lanes * self.ring.slots as usize
    }

    pub(super) fn pin_bytes(&self) -> usize {
        (self.lanes * 8).next_multiple_of(CACHE_LINE)
    }

    pub(super) fn reader_bytes(&self) -> usize {
        size_of::<ReaderHead>()
            + self.pin_bytes()
            + self.log_entries * 4
            + 2 * self.vector_words * 8
    }
}

/// Makes and reads ids. An id is a row's number, with its lane in the low bits so that ids stay small.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ids {
    lanes: u32,
    lane_bits: u32,
}

impl Ids {
    #[inline(always)]
    pub fn of(self, lane: usize, row: u64) -> i64 {
        ((row << self.lane_bits) | lane as u64) as i64
    }

    /// The lane and row of an id, unless no row could have it.
    #[inline]
    pub fn locate(self, id: i64) -> Option<(usize, u64)> {
        let id = u64::try_from(id).ok()?;
        let lane = id & ((1 << self.lane_bits) - 1);
        (lane < self.lanes.into()).then_some((lane as usize, id >> self.lane_bits))
    }
}
