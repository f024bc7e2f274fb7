//! Reader slots, and the pins that keep writers off the rows that a reader needs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::Lanes;
use super::protocol::{Copied, Pin, PinWords};
use crate::Result;
use crate::error::bail;
use crate::segment::layout::{READERS, ReaderHead};
use crate::segment::{Locks, Token, kill_point, thread_mark};

/// Reader slots that a process keeps for its next use, of those that it has finished with.
const IDLE_READERS: usize = 4;
/// Only slots below this one are kept so. The others are free whenever no call is using them.
const KEEPABLE_SLOTS: usize = READERS / 2;

/// A claimed reader slot. The claim ends with this value, or with its process.
pub(super) struct Reader {
    pub slot: usize,
    locks: Locks,
}

impl Lanes {
    pub(super) fn claim_reader(&self) -> Result<Reader> {
        if let Some(mut idle) = self.idle_readers.try_lock() {
            idle.retain(|reader| reader.locks.is_ours());
            if let Some(reader) = idle.pop() {
                return Ok(reader);
            }
        }
        let locks = self.segment.locks()?;
        for slot in std::iter::once(self.last_reader.load(Relaxed)).chain(0..READERS) {
            if locks.try_lock(&Token::Reader(slot))? {
                self.last_reader.store(slot, Relaxed);
                kill_point("pin.claimed");
                self.forget_pins(slot);
                self.log(slot).finish();
                self.reader(slot).0.pid.store(std::process::id().into(), Relaxed);
                return Ok(Reader { slot, locks });
            }
        }
        bail!(
            NoSpace,
            "all {READERS} reader slots of {} are taken by leases, snapshots and processes that \
             update it; end some leases, or close the buffer where it is no longer needed",
            self.location()
        )
    }

    /// Keeps a reader slot for the next claim, which then needs no system call.
    pub(super) fn keep_reader(&self, reader: Reader) {
        if let Some(mut idle) = self.idle_readers.try_lock()
            && idle.len() < IDLE_READERS
            && reader.slot < KEEPABLE_SLOTS
        {
            idle.push(reader);
        }
    }
}

impl Lanes {
    /// A reader slot's head, its pin for each lane, and its log.
    #[inline]
    pub(super) fn reader(&self, slot: usize) -> (&ReaderHead, &[AtomicU64], &[AtomicU32]) {
        let (segment, geometry) = (&self.segment, &self.geometry);
        let head = segment.header.readers as usize + slot * geometry.reader_bytes();
        let pins = head + size_of::<ReaderHead>();
        let log = segment.slice(pins + geometry.pin_bytes(), geometry.log_entries);
        (&segment.slice(head, 1)[0], segment.slice(pins, geometry.lanes), log)
    }

    /// One of a queue's vectors of cursors. Each reader slot ends with two.
    pub(super) fn queue_vector(&self, number: usize) -> &[AtomicU64] {
        let (geometry, words) = (&self.geometry, self.geometry.vector_words);
        let end = self.segment.header.readers as usize + (number / 2 + 1) * geometry.reader_bytes();
        self.segment.slice(end - (2 - number % 2) * words * 8, words)
    }

    #[inline]
    pub(super) fn pin_words(&self, slot: usize) -> PinWords<'_> {
        let (head, lanes, _) = self.reader(slot);
        let bitmap = &self.control().pinning[slot / 64];
        PinWords { state: &head.state, lanes, bitmap, bit: 1 << (slot % 64) }
    }

    /// Drops what a slot's last owner left pinned. The caller holds the slot's lock.
    pub(super) fn forget_pins(&self, slot: usize) {
        let words = self.pin_words(slot);
        words.release();
        kill_point("sweep.released");
        (0..words.lanes.len()).for_each(|lane| words.set(lane, None));
    }

    /// The reader slots that may hold pins.
    pub(super) fn pinning_slots(&self) -> impl Iterator<Item = usize> {
        set_bits(self.control().pinning.iter().map(PinWords::pinning))
    }

    /// Whether some reader seems to pin a row of `lane` below `row`. It may be dead, or done by now.
    pub fn seems_pinned(&self, lane: usize, row: u64) -> bool {
        self.pinning_slots()
            .any(|slot| self.pin_words(slot).find(lane).is_some_and(|it| it.row < row))
    }

    /// For each lane, a live process whose pins leave its writer no room for a step.
    pub fn obstructing_pids(&self) -> Result<Vec<Option<u32>>> {
        let mut pids = vec![None; self.geometry.lanes];
        for slot in self.pinning_slots() {
            if !self.segment.is_held_alone(&Token::Reader(slot))? {
                continue;
            }
            for (lane, (pid, head)) in pids.iter_mut().zip(&*self.heads).enumerate() {
                let needed = head.committed.load(Relaxed).saturating_add(self.depth() + 1);
                let obstructs =
                    |pin: Pin| needed > pin.row.saturating_add(self.geometry.ring.slots);
                if self.pin_words(slot).find(lane).is_some_and(obstructs) {
                    pid.get_or_insert(self.reader(slot).0.pid.load(Relaxed) as u32);
                }
            }
        }
        Ok(pids)
    }
}

/// The positions of the bits that are set in a bitmap.
pub(super) fn set_bits(words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    words.enumerate().flat_map(|(at, word)| {
        let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
        rests
            .take_while(|&rest| rest != 0)
            .map(move |rest| at * 64 + rest.trailing_zeros() as usize)
    })
}

/// Rows that no writer will overwrite while this lives.
///
/// It begins with every row. Load the rows that are held, say what you [`need`](Self::need) of them, and
/// [`narrow`](Self::narrow) soon: until then, every writer that runs out of spare rows waits.
pub(crate) struct Pins {
    lanes: Arc<Lanes>,
    /// Taken out only by the drop.
    reader: Option<Reader>,
    slot: usize,
    /// The lanes that have a pin of their own.
    needed: Vec<u32>,
    is_narrowed: bool,
}

impl Pins {
    pub fn new(lanes: &Arc<Lanes>) -> Result<Self> {
        Self::take(lanes, 0)
    }

    /// Pins that a writer breaks once they have stalled it for `max_stall`. See [`Self::were_kept`].
    pub fn revocable(lanes: &Arc<Lanes>, max_stall: Duration) -> Result<Self> {
        Self::take(lanes, max_stall.as_millis().clamp(1, u32::MAX.into()) as u32)
    }

    fn take(lanes: &Arc<Lanes>, patience_ms: u32) -> Result<Self> {
        let reader = lanes.claim_reader()?;
        let slot = reader.slot;
        lanes.reader(slot).0.thread.store(thread_mark(), Relaxed);
        lanes.pin_words(slot).pin_all(patience_ms);
        Ok(Self {
            lanes: lanes.clone(),
            reader: Some(reader),
            slot,
            needed: Vec::new(),
            is_narrowed: false,
        })
    }

    #[cfg(feature = "python")]
    pub fn lanes(&self) -> &Arc<Lanes> {
        &self.lanes
    }

    /// False in a forked child, where the pins are the parent's and may end at any time.
    pub fn are_ours(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.locks.is_ours())
    }

    /// Asks to keep `lane` from `row` on. Only before [`Self::narrow`].
    #[inline]
    pub fn need(&mut self, lane: usize, row: u64) {
        assert!(!self.is_narrowed, "a pin that falls now may come too late for the writer");
        let words = self.lanes.pin_words(self.slot);
        let pinned = words.lanes[lane].load(Relaxed).checked_sub(1);
        if pinned.is_none() {
            self.needed.push(lane as u32);
        }
        words.set(lane, Some(pinned.map_or(row, |pinned| pinned.min(row))));
    }

    /// Lets go of all that was not asked for.
    pub fn narrow(&mut self) {
        self.is_narrowed = true;
        self.lanes.pin_words(self.slot).narrow();
        self.lanes.room_bell().ring();
    }

    /// Lets go of the rows of `lane` below `row`, or of all of them.
    pub fn raise(&mut self, lane: usize, row: Option<u64>) {
        self.lanes.pin_words(self.slot).set(lane, row);
        self.lanes.room_bell().ring();
    }

    /// Whether everything copied so far was whole: false once revocable pins were broken.
    pub fn were_kept(&self) -> bool {
        self.lanes.pin_words(self.slot).held(Copied::now())
    }

    /// Whether so many neighbouring slots of `lanes` have rows that are committed, and that no
    /// writer can overwrite for as long as these pins are borrowed.
    pub fn keep_unchanged(&self, lanes: &Lanes, slot: u32, count: usize) -> bool {
        let (lane, ring) = (lanes.lane_of(slot), lanes.geometry.ring);
        let is_ours = std::ptr::eq(lanes, &*self.lanes) && self.are_ours() && lane < lanes.count();
        let pin = is_ours.then(|| lanes.pin_words(self.slot).find(lane)).flatten();
        pin.filter(|pin| pin.patience_ms() == 0 && self.is_narrowed).is_some_and(|pin| {
            let position = u64::from(slot) % ring.slots;
            let row = pin.row + (position + ring.slots - pin.row % ring.slots) % ring.slots;
            position + count as u64 <= ring.slots
                && row + count as u64 <= lanes.lane(lane).counters().held(ring).0.end
        })
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if let Some(reader) = self.reader.take().filter(|reader| reader.locks.is_ours()) {
            let words = self.lanes.pin_words(self.slot);
            words.release();
            self.needed.iter().for_each(|&lane| words.set(lane as usize, None));
            self.lanes.keep_reader(reader);
            self.lanes.room_bell().ring();
        }
    }
}
