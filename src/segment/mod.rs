//! The shared file: its layout, its map, its locks and the racy copy. The home of `unsafe`.
#![allow(unsafe_code)]

mod copy;
mod draft;
mod kill_point;
pub(crate) mod layout;
pub(crate) mod location;
mod lock;
mod map;
mod open;
pub(crate) mod os;
mod strip;
mod trailer;
mod views;
mod wait;

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

pub(crate) use copy::prefetch;
pub(crate) use kill_point::kill_point;
pub(crate) use layout::Geometry;
use layout::{LedgerEntry, ReaderHead};
pub use location::Location;
pub(crate) use lock::{Generation, Job, Locks, Token, WORKER_IDS, thread_mark};
use map::Map;
pub(crate) use strip::{NO_SLOT, Strip};
pub use wait::FOREVER;
pub(crate) use wait::Wait;

use crate::{Error, Result, Schema};

/// One process's view of a buffer's file.
pub(crate) struct Segment {
    pub schema: Schema,
    pub geometry: Geometry,
    pub location: Location,
    /// Tells this buffer from any other, of the same name too.
    pub identity: u64,
    path: Option<PathBuf>,
    /// Holds only [`Token::Attached`] and [`Token::InUse`], so that it sees everyone's other locks.
    file: File,
    /// Until it is published, the name that a file system without `O_TMPFILE` made it need.
    draft: Option<draft::HiddenName>,
    is_published: AtomicBool,
    is_durable: bool,
    map: Arc<Map>,
    views: views::Views,
    warmed: AtomicBool,
}

impl Segment {
    pub fn ledger(&self, lane: usize) -> &[LedgerEntry] {
        let Geometry { ledgers, ledger_entries, .. } = self.geometry;
        self.map.slice(ledgers + lane * ledger_entries * size_of::<LedgerEntry>(), ledger_entries)
    }

    /// A reader slot's head, its pin for each lane, and its log.
    #[inline]
    pub fn reader(&self, slot: usize) -> (&ReaderHead, &[AtomicU64], &[AtomicU32]) {
        let Geometry { readers, reader_bytes, lanes, log_entries, .. } = self.geometry;
        let head = readers + slot * reader_bytes;
        let pins = head + size_of::<ReaderHead>();
        let log = pins + Geometry::pin_bytes(lanes);
        (&self.map.slice(head, 1)[0], self.map.slice(pins, lanes), self.map.slice(log, log_entries))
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
            self.map.collapse_in_background();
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

    /// Waits until the mutable fields and their versions are on the disk.
    pub fn sync_mutable(&self) -> Result<()> {
        let leaves = self.schema.leaves().iter().zip(&self.geometry.fields);
        (leaves.filter(|(leaf, _)| leaf.field.mutable))
            .map(|(_, &[offset, stride])| offset..offset + self.geometry.slots * stride)
            .chain([self.map.bytes_of(self.versions())])
            .try_for_each(|bytes| self.map.sync(bytes).map_err(|error| self.sync_failure(error)))
    }

    /// Starts reading the values of these slots from the disk, where a touch reads only one page.
    pub fn read_ahead(&self, slots: Range<u32>) {
        let (first, end) = (slots.start as usize, slots.end as usize);
        for &[offset, stride] in self.geometry.fields.iter().filter(|_| self.is_durable) {
            self.map.read_ahead(offset + first * stride..offset + end * stride);
        }
    }

    fn sync_failure(&self, error: std::io::Error) -> Error {
        Error::io(format!("cannot flush {}", self.location), error)
    }
}
