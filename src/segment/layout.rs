//! Where everything lies in a segment. `docs/design.md` describes the same bytes.
//!
//! ```text
//! header | control | schema | field offsets | heads | ledgers | readers | flags | places
//!        | priorities | versions | records | a column for each other field | trailer
//! ```

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

use crate::error::ensure;
use crate::schema::limits;
use crate::{Result, Schema};

pub(crate) const MAGIC: [u8; 8] = *b"stepring";
pub(crate) const VERSION: u64 = 2;
/// Processes and threads that can hold pins or log priorities at one time.
pub(crate) const READERS: usize = 128;

pub(super) const CONTROL_OFFSET: usize = 256;
pub(super) const SCHEMA_OFFSET: usize = 1024;
const LINE: usize = 64;
const RECORD_BYTES: usize = 512;
const SMALL_ROW: usize = 1024;

/// The part of a segment that never changes.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub magic: [u8; 8],
    pub version: u64,
    pub file_bytes: u64,
    /// Random: tells this buffer from an earlier or later one of the same name.
    pub identity: u64,
    pub lanes: u64,
    pub lane_capacity: u64,
    pub lane_slots: u64,
    pub schema_bytes: u64,
    pub ledger_entries: u64,
    pub log_entries: u64,
    pub field_offsets: u64,
    pub heads: u64,
    pub ledgers: u64,
    pub readers: u64,
    pub flags: u64,
    pub places: u64,
    pub priorities: u64,
    pub versions: u64,
}

/// State of the whole buffer, a cache line for each rate of change.
#[repr(C)]
pub(crate) struct Control {
    /// The bits of the `f32` that a step gets by default.
    pub max_priority: AtomicU64,
    /// The bits of the rate limit's samples per insert, an `f64`; 0 without a limit.
    pub pace_ratio: AtomicU64,
    /// The bits of the rate limit's tolerance, an `f64`.
    pub pace_tolerance: AtomicU64,
    /// The thread that last drew under the rate limit.
    pub pace_thread: AtomicU64,
    /// The boot of the machine in which a segment on a disk was last used; 0 in memory.
    pub boot: AtomicU64,
    /// 1 from a flush until a mutable field is rewritten.
    pub updates_flushed: AtomicU64,
    /// Set once a lane has wrapped, so that only its writer warns of unused ones.
    pub wrapped: AtomicU64,
    /// Only format version 1 set this. Its migration moves it into the trailer.
    pub first_origin: AtomicU64,
    /// Where the trailer begins after the mapped part, above 32 bits for its length; 0 without one.
    pub trailer: AtomicU64,
    /// The bits of the Unix time of its creation, an `f64`.
    pub created_at: AtomicU64,
    /// 1 if `stepring gc` is to leave it alone.
    pub kept: AtomicU64,
    /// Rises whenever the mutable fields are synced. An update stamps its rows with it.
    pub update_period: AtomicU64,
    /// Updates of earlier periods than this are on the disk.
    pub synced_period: AtomicU64,
    _pad_settings: [AtomicU64; 3],
    /// Reader slots that may hold pins.
    pub pinning: [AtomicU64; READERS / 64],
    _pad_pinning: [AtomicU64; 14],
    /// Reader slots that have ever logged a priority.
    pub logging: [AtomicU64; READERS / 64],
    _pad_logging: [AtomicU64; 14],
    /// The bits of the samples owed under the rate limit, an `f64`.
    pub pace_balance: AtomicU64,
    _pad_balance: [AtomicU64; 15],
    /// Items drawn, ever; for display only.
    pub drawn: AtomicU64,
}

/// One lane's counters. Three lines, an odd number, so that lanes spread over the cache's sets.
#[repr(C)]
pub(crate) struct Head {
    pub committed: AtomicU64,
    pub floor: AtomicU64,
    pub cut_at: AtomicU64,
    /// Steps below `floor`.
    pub cleared_steps: AtomicU64,
    _pad_committed: [AtomicU64; 4],
    pub reclaimed: AtomicU64,
    /// Rows below this one are on the disk. Beside `reclaimed`, so that both land together.
    pub flushed: AtomicU64,
    _pad_reclaimed: [AtomicU64; 6],
    /// For display only.
    pub writer_pid: AtomicU64,
    /// The steps written and the episodes begun, for as long as the lane has no row to tell them.
    pub earlier_steps: AtomicU64,
    pub earlier_episodes: AtomicU64,
    /// Only format version 1 set these. Its migration moves them into the trailer.
    pub resumed: [AtomicU64; 2],
    /// The id of the writer that claimed the lane, which owns it for as long as it lives; or 0.
    pub owner: AtomicU64,
    _pad_writer: [AtomicU64; 2],
}

/// A recently finished episode.
#[repr(C)]
pub(crate) struct LedgerEntry {
    /// The row after its last; 0 while the entry is empty or being written.
    pub end: AtomicU64,
    /// How many episodes the lane had finished with this one.
    pub number: AtomicU64,
    pub length: AtomicU64,
    /// The bits of its return, an `f64`.
    pub total_reward: AtomicU64,
}

/// The start of a reader slot. A pin for each lane follows it, and then the log.
#[repr(C)]
pub(crate) struct ReaderHead {
    pub state: AtomicU64,
    /// The thread that took the pins.
    pub thread: AtomicU64,
    /// For display only.
    pub pid: AtomicU64,
    _pad_state: [AtomicU64; 5],
    pub begun: AtomicU64,
    pub done: AtomicU64,
    _pad_log: [AtomicU64; 6],
}

/// Where a row stands in its episode and its lane.
#[repr(C)]
pub(crate) struct PlaceWords {
    /// The step's number in its episode, shifted left by 16, and the episode's lead-in rows.
    pub step: AtomicU64,
    pub episode: AtomicU64,
    /// Steps in the lane up to and including this row.
    pub count: AtomicU64,
}

/// Every size and offset, computed here and never read from shared memory.
#[derive(Clone, Debug)]
pub(crate) struct Geometry {
    pub lanes: usize,
    /// Rows in a lane's window.
    pub lane_capacity: u64,
    /// The window and the spare rows.
    pub lane_slots: u64,
    /// Slots over all lanes.
    pub slots: usize,
    /// The low bits of an id, which hold the lane.
    pub lane_bits: u32,
    pub ledger_entries: usize,
    pub log_entries: usize,
    pub file_bytes: usize,
    pub(super) schema_bytes: usize,
    pub(super) field_offsets: usize,
    pub(super) heads: usize,
    pub(super) ledgers: usize,
    pub(super) readers: usize,
    pub(super) reader_bytes: usize,
    pub(super) flags: usize,
    pub(super) places: usize,
    pub(super) priorities: usize,
    pub(super) versions: usize,
    /// Where the records begin, and the size of one.
    records: (usize, usize),
    /// For each field, the offset of slot 0's value and the bytes from one slot's to the next.
    pub(super) fields: Vec<[usize; 2]>,
}

impl Geometry {
    /// The layout for `capacity` rows over all lanes.
    pub fn plan(schema: &Schema, capacity: usize, lanes: usize) -> Result<Self> {
        ensure!(
            (1..=limits::LANES).contains(&lanes),
            Schema,
            "lanes is {lanes}; use 1 to {}",
            limits::LANES
        );
        ensure!(capacity > 0, Schema, "capacity is 0; a buffer needs room for a row");
        ensure!(
            capacity <= limits::CAPACITY,
            NoSpace,
            "a capacity of {capacity} is past the limit of {} rows; use several buffers",
            limits::CAPACITY
        );
        let lane_capacity = capacity.div_ceil(lanes);
        let least = rows_of_first_step(schema);
        ensure!(
            lane_capacity >= least,
            Schema,
            "a lane of {lane_capacity} rows cannot hold a step and the frames before it; raise \
             the capacity to {} or more",
            least * lanes
        );
        let row_bytes: usize = schema.leaves().iter().map(|leaf| leaf.width).sum();
        let spare = (lane_capacity / 128).max((64 * SMALL_ROW / row_bytes.max(1)).clamp(8, 64));
        let mut lane_slots = lane_capacity + spare.max(2 * least);
        if lanes > 1 && row_bytes <= SMALL_ROW && lane_slots >= 1024 {
            // Far from any power of two, so that a vector step does not hit one cache set.
            lane_slots = (lane_slots - 81).next_multiple_of(128) + 81;
        }
        let sizes = Header {
            lanes: lanes as u64,
            lane_capacity: lane_capacity as u64,
            lane_slots: lane_slots as u64,
            schema_bytes: schema.to_json().len() as u64,
            ledger_entries: 100_u64.div_ceil(lanes as u64).max(4),
            log_entries: (capacity as u64 / 32).clamp(256, 8192).next_power_of_two(),
            ..Header::zeroed()
        };
        Self::from_sizes(schema, &sizes)
    }

    /// The layout that follows from a header's sizes, which are not trusted.
    pub(super) fn from_sizes(schema: &Schema, sizes: &Header) -> Result<Self> {
        let &Header { lanes, lane_capacity, lane_slots, .. } = sizes;
        ensure!(
            (1..=limits::LANES as u64).contains(&lanes)
                && lane_capacity > 0
                && lane_slots.saturating_sub(lane_capacity)
                    >= 2 * rows_of_first_step(schema) as u64
                && lane_slots.saturating_mul(lanes) < 1 << 31
                && (2..=1 << 16).contains(&sizes.ledger_entries)
                && sizes.log_entries.is_power_of_two()
                && (16..=1 << 20).contains(&sizes.log_entries),
            Format,
            "its sizes make no sense"
        );
        let (lanes, slots) = (lanes as usize, (lanes * lane_slots) as usize);
        let (ledger_entries, log_entries) =
            (sizes.ledger_entries as usize, sizes.log_entries as usize);
        let reader_bytes = size_of::<ReaderHead>() + Self::pin_bytes(lanes) + log_entries * 4;
        let mut end = SCHEMA_OFFSET + sizes.schema_bytes as usize;
        let mut next = |bytes: usize| {
            let start = end.checked_next_multiple_of(2 * LINE).unwrap_or(end);
            end = start.saturating_add(bytes);
            start
        };
        let mut geometry = Self {
            lanes,
            lane_capacity,
            lane_slots,
            slots,
            lane_bits: lanes.next_power_of_two().ilog2(),
            ledger_entries,
            log_entries,
            schema_bytes: sizes.schema_bytes as usize,
            reader_bytes,
            field_offsets: next(schema.leaves().len() * 16),
            heads: next(lanes * size_of::<Head>()),
            ledgers: next(lanes * ledger_entries * size_of::<LedgerEntry>()),
            readers: next(READERS * reader_bytes),
            flags: next(slots),
            places: next(slots * size_of::<PlaceWords>()),
            priorities: next(slots * 8),
            versions: next(if schema.has_mutable() { slots * 8 } else { 0 }),
            records: (0, 0),
            fields: Vec::new(),
            file_bytes: 0,
        };
        let (in_record, record_bytes) = pack(schema);
        geometry.records = (next(slots * record_bytes), record_bytes);
        for (leaf, offset) in schema.leaves().iter().zip(in_record) {
            let own = leaf.copies() * leaf.width;
            geometry.fields.push(match offset {
                Some(offset) => [geometry.records.0 + offset, record_bytes],
                None => [next(slots * own), own],
            });
        }
        geometry.file_bytes = next(0);
        ensure!(
            geometry.file_bytes < 1 << 46,
            NoSpace,
            "the buffer would take more than 64 TiB; lower the capacity"
        );
        Ok(geometry)
    }

    pub(super) fn pin_bytes(lanes: usize) -> usize {
        (lanes * 8).next_multiple_of(LINE)
    }

    /// The bytes from a leaf's value to the end of its record, if it is in one.
    #[inline]
    pub fn rest_of_record(&self, leaf: usize) -> Option<usize> {
        let (start, bytes) = self.records;
        (start + bytes).checked_sub(self.fields[leaf][0]).filter(|&rest| rest > 0)
    }

    /// The bytes that hold the values of fields.
    pub(super) fn values(&self) -> std::ops::Range<usize> {
        self.records.0..self.file_bytes
    }

    pub fn spare(&self) -> u64 {
        self.lane_slots - self.lane_capacity
    }

    pub(super) fn header(&self, identity: u64) -> Header {
        Header {
            magic: MAGIC,
            version: VERSION,
            file_bytes: self.file_bytes as u64,
            identity,
            lanes: self.lanes as u64,
            lane_capacity: self.lane_capacity,
            lane_slots: self.lane_slots,
            schema_bytes: self.schema_bytes as u64,
            ledger_entries: self.ledger_entries as u64,
            log_entries: self.log_entries as u64,
            field_offsets: self.field_offsets as u64,
            heads: self.heads as u64,
            ledgers: self.ledgers as u64,
            readers: self.readers as u64,
            flags: self.flags as u64,
            places: self.places as u64,
            priorities: self.priorities as u64,
            versions: self.versions as u64,
        }
    }

    /// A row's id: its number, with the lane in the low bits so that ids stay small.
    #[inline]
    pub fn id(&self, lane: usize, row: u64) -> i64 {
        ((row << self.lane_bits) | lane as u64) as i64
    }

    /// The lane and row of an id, unless no row could have it.
    #[inline]
    pub fn locate(&self, id: i64) -> Option<(usize, u64)> {
        let id = u64::try_from(id).ok()?;
        let lane = (id & ((1 << self.lane_bits) - 1)) as usize;
        (lane < self.lanes).then_some((lane, id >> self.lane_bits))
    }

    /// Counters are read no higher than this, so that ids and sums of rows never overflow.
    #[inline]
    pub fn row_limit(&self) -> u64 {
        1 << (62 - self.lane_bits)
    }
}

/// Where each leaf lies in a row's record, if it does, and the record's size.
///
/// A draw pays for every cache line and page that it touches, so narrow fields share theirs.
/// Observations come last, beside the step that follows from them.
fn pack(schema: &Schema) -> (Vec<Option<usize>>, usize) {
    let (leaves, observations) = (schema.leaves(), schema.observations().len());
    let (mut offsets, mut end, mut alignment) = (vec![None; leaves.len()], 0_usize, 1);
    for at in (observations..leaves.len()).chain(0..observations) {
        let (field, width) = (&leaves[at].field, leaves[at].width);
        let element = if field.dtype.is_number() { field.dtype.size() } else { 1 };
        let offset = end.next_multiple_of(element);
        if !field.mutable && field.stack == 1 && offset + width <= RECORD_BYTES {
            (offsets[at], end, alignment) = (Some(offset), offset + width, alignment.max(element));
        }
    }
    (offsets, end.next_multiple_of(alignment))
}

/// The most rows that one step can take: a whole first stack, and its own.
fn rows_of_first_step(schema: &Schema) -> usize {
    if schema.has_episodes() { schema.stack() + 1 } else { 1 }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The table under a heading of the design must have these words, at these offsets, and no more.
    macro_rules! documented {
        ($heading:literal, $type:ty: $($word:ident)+) => {
            let page = include_str!("../../docs/design.md");
            let section = page.split("\n### ").find(|it| it.starts_with(concat!($heading, "\n")));
            let rows = section.unwrap().lines().filter(|line| line.starts_with('|')).skip(2);
            let found: Vec<_> = rows.map(|row| row.split_once("` ").unwrap().0).collect();
            assert_eq!(found, [$(format!("| {} | `{}", offset_of!($type, $word), stringify!($word))),+]);
        };
    }

    #[test]
    fn the_documented_offsets_are_those_of_the_code() {
        documented!("Header", Header: magic version file_bytes identity lanes lane_capacity
            lane_slots schema_bytes ledger_entries log_entries field_offsets heads ledgers readers
            flags places priorities versions);
        documented!("Control", Control: max_priority pace_ratio pace_tolerance pace_thread boot
            updates_flushed wrapped trailer created_at kept update_period synced_period pinning
            logging pace_balance drawn);
        documented!("Head", Head: committed floor cut_at cleared_steps reclaimed flushed writer_pid
            earlier_steps earlier_episodes owner);
        documented!("Ledger entry", LedgerEntry: end number length total_reward);
        documented!("Reader slot", ReaderHead: state thread pid begun done);
        documented!("Place", PlaceWords: step episode count);
    }
}
