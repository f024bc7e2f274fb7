//! The shared file: its name, its header, its map, its locks, and copies of memory that may change.
//!
//! It knows bytes and not rows, and uses only `error`, `host` and `schema`. A new segment is made
//! from a [`Blueprint`], in which `lane` and `values` have asked for their regions. In a new segment
//! and an opened one alike, they then take those [`Region`]s by the offsets that the file gives.
//! Every `unsafe` block that touches shared memory, but for a lease's view, is in this folder.
#![allow(unsafe_code)]

mod bell;
mod by_item;
mod column;
mod copy;
mod draft;
mod ending;
mod feed;
#[cfg(feature = "python")]
mod handle;
mod heap;
mod kill_point;
pub(crate) mod layout;
pub(crate) mod location;
mod lock;
mod map;
mod open;
pub(crate) mod os;
mod owner;
mod trailer;
mod wait;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use bell::Bell;
pub(crate) use by_item::{ColumnRead, gather_by_item};
pub(crate) use column::SharedColumn;
pub(crate) use copy::prefetch;
pub(crate) use feed::{Feed, Feeds, RowLoop};
pub(crate) use heap::SharedBytes;
pub(crate) use kill_point::kill_point;
pub(crate) use layout::Blueprint;
use layout::{Control, Header};
pub use location::Location;
pub(crate) use lock::{Generation, Job, Locks, Token, WORKER_IDS, thread_mark};
pub(crate) use map::{HUGE_PAGE, Region};
use map::{Map, Shared};
pub(crate) use owner::remove_orphans;
pub use wait::FOREVER;
pub(crate) use wait::Wait;

use crate::{Error, Result};

/// One process's view of a buffer's file.
pub(crate) struct Segment {
    /// A private copy, which no other process can change.
    pub header: Header,
    pub location: Location,
    /// The bytes from the schema up to the heads, likewise private.
    description: Vec<u8>,
    path: Option<PathBuf>,
    /// Holds only [`Token::Attached`] and [`Token::InUse`], so that it sees everyone's other locks.
    file: File,
    /// Until it is published, the name that a file system without `O_TMPFILE` made it need.
    draft: Option<draft::HiddenName>,
    is_published: AtomicBool,
    is_durable: bool,
    map: Arc<Map>,
    control: Region<Control>,
    warmed: AtomicBool,
    /// The bytes that the heap may take before the memory that is left is looked at again.
    checked_room: AtomicU64,
    ownership: owner::Ownership,
}

impl Segment {
    #[inline(always)]
    pub fn control(&self) -> &Control {
        &self.control[0]
    }

    pub fn schema_json(&self) -> &[u8] {
        &self.description[..self.header.schema_bytes as usize]
    }

    /// A queue's unit. Empty in any other buffer.
    pub fn queue_json(&self) -> &[u8] {
        layout::features_and_queue(&self.header, &self.description).1
    }

    /// For each of so many fields, the offset of slot 0's value and the bytes to the next slot's.
    pub fn field_table(&self, fields: usize) -> Result<Vec<[usize; 2]>> {
        let start = (self.header.field_offsets as usize).wrapping_sub(layout::SCHEMA_OFFSET);
        let table = self.description.get(start..).and_then(|rest| rest.get(..16 * fields));
        table.map(bytemuck::pod_collect_to_vec).ok_or_else(|| self.damaged())
    }

    /// `count` values from an offset that the file gives, and so may be wrong.
    pub fn region<T: Shared>(&self, offset: u64, count: usize) -> Result<Region<T>> {
        (Region::new(&self.map, offset as usize, count).filter(|_| offset >= self.header.heads))
            .ok_or_else(|| self.damaged())
    }

    /// Values within a [region](Self::region) that has been taken.
    #[inline]
    pub fn slice<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        self.map.slice(offset, count)
    }

    pub fn damaged(&self) -> Error {
        open::damaged(&self.location)
    }

    /// Whether the file is on a disk, and so outlives a reboot.
    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    /// Whether other machines may have the file open, whose maps of it would not agree with ours.
    pub fn is_on_network(&self) -> bool {
        os::is_on_network(&self.file)
    }

    /// Takes `token` for as long as the segment is open, unless another process holds it.
    pub fn try_hold(&self, token: &Token, shared: bool) -> Result<bool> {
        lock::try_lock_file(&self.file, token, shared)
    }

    /// A new holder of locks, which conflict with those of every other.
    pub fn locks(&self) -> Result<Locks> {
        Locks::open(&self.file)
    }

    /// Whether a live process holds `token`, or a part of it.
    pub fn is_held(&self, token: &Token) -> Result<bool> {
        lock::is_held(&self.file, token)
    }

    /// Whether a live process holds `token` without sharing it.
    pub fn is_held_alone(&self, token: &Token) -> Result<bool> {
        lock::conflicts(&self.file, token, libc::F_RDLCK)
    }

    /// Starts, once, the move onto huge pages. That also maps them before the hot path needs them.
    pub fn warm(&self) {
        if !self.warmed.swap(true, Relaxed) && !self.is_durable() {
            self.map.collapse_in_background(self.header.reserved_bytes() as usize);
        }
    }

    /// Waits until everything written so far is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.sync_failure(error))
    }

    /// Waits until one word of the segment is on the disk.
    pub fn sync_word(&self, word: &AtomicU64) -> Result<()> {
        self.map.sync(self.map.bytes_of(word)).map_err(|error| self.sync_failure(error))
    }

    pub fn sync_failure(&self, error: std::io::Error) -> Error {
        Error::io(format!("cannot flush {}", self.location), error)
    }
}
