//! The words of a segment, and the plan of a new one. `docs/design.md` describes the same bytes.
//!
//! ```text
//! header | control | schema | features | field table | regions that the header or the table names
//! ```

use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

pub(crate) const MAGIC: [u8; 8] = *b"stepring";
pub(crate) const VERSION: u64 = 2;
/// Processes and threads that can hold pins or log priorities at one time.
pub(crate) const READERS: usize = 128;

pub(super) const CONTROL_OFFSET: usize = 256;
pub(super) const SCHEMA_OFFSET: usize = 1024;
/// Regions begin at multiples of this, so that none shares a pair of cache lines with another.
const REGION_ALIGNMENT: usize = 128;

/// The part of a segment that never changes.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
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
    /// Version 1 has none of the words from here on.
    pub place_stride: u64,
    pub priority_stride: u64,
    pub feature_bytes: u64,
    /// Where the lanes' heaps begin, and the most bytes that each may take. Both are 0 without one.
    pub heap: u64,
    pub lane_heap_bytes: u64,
    /// The bytes before the heaps, without the padding.
    pub fixed_bytes: u64,
    /// The bound that the buffer was created with, or 0.
    pub max_bytes: u64,
    pub checksum: u64,
}

impl Header {
    /// Whether the heaps get their memory only as they need it.
    pub fn has_sparse_heap(&self) -> bool {
        self.lane_heap_bytes != 0 && self.max_bytes == 0
    }

    /// The bytes from the start of the file that have had memory since its creation.
    pub(super) fn reserved_bytes(&self) -> u64 {
        if self.has_sparse_heap() { self.fixed_bytes.min(self.file_bytes) } else { self.file_bytes }
    }

    /// The CRC-32 of this header as the current version has it, and of `description`: the bytes
    /// from the schema up to the heads.
    pub(super) fn sum(&self, description: &[u8]) -> u64 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(bytemuck::bytes_of(&Self { version: VERSION, checksum: 0, ..*self }));
        hasher.update(description);
        hasher.finalize().into()
    }
}

/// The two lines that follow the schema in a `description`: the names of the required features,
/// and a queue's unit if there is one.
pub(super) fn features_and_queue<'a>(
    header: &Header,
    description: &'a [u8],
) -> (&'a [u8], &'a [u8]) {
    let text = &description[header.schema_bytes as usize..][..header.feature_bytes as usize];
    let mut lines = text.splitn(2, |&byte| byte == b'\n');
    (lines.next().unwrap_or_default(), lines.next().unwrap_or_default())
}

/// The layout of a segment that is to be made. Each owner of regions adds its own.
pub(crate) struct Blueprint {
    pub header: Header,
    /// The schema's JSON, and then the names of the required features with spaces between them.
    text: String,
    /// For each field, the offset of slot 0's value and the bytes from one slot's to the next.
    pub field_table: Vec<[u64; 2]>,
}

impl Blueprint {
    pub fn new(
        schema_json: String,
        features: &[&str],
        queue: Option<String>,
        fields: usize,
    ) -> Self {
        let queue = queue.map_or(String::new(), |json| format!("\n{json}"));
        let (schema_bytes, features) = (schema_json.len() as u64, features.join(" ") + &queue);
        let (feature_bytes, text) = (features.len() as u64, schema_json + &features);
        let file_bytes = (SCHEMA_OFFSET + text.len()) as u64;
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            file_bytes,
            schema_bytes,
            feature_bytes,
            ..Header::zeroed()
        };
        let mut blueprint = Self { header, text, field_table: Vec::new() };
        blueprint.header.field_offsets = blueprint.add_region(fields * size_of::<[u64; 2]>());
        blueprint
    }

    /// Adds so many bytes to the file, and gives their offset.
    pub fn add_region(&mut self, bytes: usize) -> u64 {
        let end = self.header.file_bytes;
        let start = end.checked_next_multiple_of(REGION_ALIGNMENT as u64).unwrap_or(end);
        self.header.file_bytes = start.saturating_add(bytes as u64);
        start
    }

    /// The bytes from the schema up to the heads.
    pub(super) fn description(&self) -> Vec<u8> {
        let mut bytes = self.text.clone().into_bytes();
        bytes.resize(self.header.field_offsets as usize - SCHEMA_OFFSET, 0);
        bytes.extend(bytemuck::cast_slice(&self.field_table));
        bytes.resize(self.header.heads as usize - SCHEMA_OFFSET, 0);
        bytes
    }
}

/// State of the whole buffer, a cache line for each rate of change.
#[repr(C)]
pub(crate) struct Control {
    /// The bits of the `f32` that a step gets by default.
    pub max_priority: AtomicU64,
    /// The bits of the rate limit's samples per insert, an `f64`; 0 without a limit.
    pub rate_ratio: AtomicU64,
    /// The bits of the rate limit's tolerance, an `f64`. Negative if writers never wait.
    pub rate_tolerance: AtomicU64,
    /// The thread that last drew under the rate limit.
    pub rate_thread: AtomicU64,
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
    /// Whether the segment has ended, or will with its creator. `ending.rs` names the values.
    pub ended: AtomicU64,
    _pad_settings: [AtomicU64; 2],
    /// Reader slots that may hold pins.
    pub pinning: [AtomicU64; READERS / 64],
    _pad_pinning: [AtomicU64; 14],
    /// Reader slots that have ever logged a priority.
    pub logging: [AtomicU64; READERS / 64],
    /// 0 until a step is first disabled. It then rises with every call that disables or enables.
    pub disablings: AtomicU64,
    /// Rises whenever an episode is ended after its last step was committed.
    pub endings: AtomicU64,
    _pad_logging: [AtomicU64; 12],
    /// The bits of the samples owed under the rate limit, an `f64`.
    pub rate_balance: AtomicU64,
    _pad_balance: [AtomicU64; 15],
    /// Items drawn, ever; for display only.
    pub drawn: AtomicU64,
    _pad_drawn: [AtomicU64; 7],
    /// A count of swaps, above 8 bits that name the vector with a queue's cursors.
    pub queue_position: AtomicU64,
    _pad_position: [AtomicU64; 7],
    /// Futexes: of those who wait for steps, and of writers that wait for room.
    pub data_bell: AtomicU32,
    _pad_data_bell: [AtomicU32; 15],
    pub room_bell: AtomicU32,
}

/// One lane's counters. Three lines, an odd number, so that lanes spread over the cache's sets.
#[repr(C)]
pub(crate) struct Head {
    pub committed: AtomicU64,
    pub floor: AtomicU64,
    pub cut_at: AtomicU64,
    /// The steps that were written before the last `clear`.
    pub cleared_steps: AtomicU64,
    _pad_committed: [AtomicU64; 4],
    pub reclaimed: AtomicU64,
    /// Rows below this one are on the disk. Beside `reclaimed`, so that both land together.
    pub flushed: AtomicU64,
    /// The bytes at the start of the lane's heap that have memory, if that is sparse.
    pub heap_bytes: AtomicU64,
    /// In a queue, the cursor for which the writer's last call waited in vain; or 0.
    pub wanted_cursor: AtomicU64,
    /// In a queue on a disk, the cursor's row at the last flush.
    pub taken: AtomicU64,
    _pad_reclaimed: [AtomicU64; 3],
    /// For display only.
    pub writer_pid: AtomicU64,
    /// The steps written and the episodes begun, for as long as the lane has no row to tell them.
    pub earlier_steps: AtomicU64,
    pub earlier_episodes: AtomicU64,
    /// Only format version 1 set these. Its migration moves them into the trailer.
    pub resumed: [AtomicU64; 2],
    /// The id of the writer that claimed the lane, which owns it for as long as it lives; or 0.
    pub owner: AtomicU64,
    /// In a queue, a mark of the writer's thread, without its lowest bit while that waits for room.
    pub thread: AtomicU64,
    _pad_writer: [AtomicU64; 1],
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
            flags places priorities versions place_stride priority_stride feature_bytes heap
            lane_heap_bytes fixed_bytes max_bytes checksum);
        documented!("Control", Control: max_priority rate_ratio rate_tolerance rate_thread boot
            updates_flushed wrapped trailer created_at kept update_period synced_period ended
            pinning logging disablings endings rate_balance drawn queue_position data_bell
            room_bell);
        documented!("Head", Head: committed floor cut_at cleared_steps reclaimed flushed heap_bytes
            wanted_cursor taken writer_pid earlier_steps earlier_episodes owner thread);
        documented!("Ledger entry", LedgerEntry: end number length total_reward);
        documented!("Reader slot", ReaderHead: state thread pid begun done);
        documented!("Place", PlaceWords: step episode count);
    }
}
