//! The shared file: its layout, its map, its locks and the racy copy. The home of `unsafe`.
#![allow(unsafe_code)]

mod copy;
mod kill_point;
pub(crate) mod layout;
pub(crate) mod location;
mod lock;
mod map;
mod open;
pub(crate) mod os;
mod strip;
mod views;
mod wait;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

pub(crate) use copy::prefetch;
pub(crate) use kill_point::kill_point;
pub(crate) use layout::Geometry;
use layout::{LedgerEntry, ReaderHead};
pub use location::Location;
pub(crate) use lock::{Generation, Locks, Token, thread_mark};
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
    /// Holds [`Token::Attached`] and no other lock, so that it sees everyone else's.
    file: File,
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
        !os::is_in_memory(&self.file)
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
        self.map.sync(word).map_err(|error| self.sync_failure(error))
    }

    fn sync_failure(&self, error: std::io::Error) -> Error {
        Error::io(format!("cannot flush {}", self.location), error)
    }
}
