//! Reading and moving a queue's position, and carrying it over a snapshot or a reboot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Queue;
use crate::Result;
use crate::lane::Lane;
use crate::lane::protocol::Position;
use crate::lane::rows::capped;

/// A vector begins with `turn`, `passed_over`, `receipt` and a checksum. Its cursors follow.
const HEAD_WORDS: usize = 4;

pub(in crate::lane) fn vector_words(lanes: usize) -> usize {
    (HEAD_WORDS + 2 * lanes).next_multiple_of(8)
}

/// How far a lane has been drawn in order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cursor {
    /// The lowest anchor not yet drawn.
    pub row: u64,
    /// The lane's steps up to the last one that was drawn, missed or passed over.
    pub steps: u64,
}

/// What a position has besides its cursors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PositionTotals {
    /// The position's word when this was read. A swap succeeds only while it is the same.
    seen: u64,
    /// The lane that is served first.
    pub turn: u64,
    /// Steps that no item had, and that the cursors have moved past.
    pub passed_over: u64,
    /// A number that a consumer may set in the same swap that takes its items.
    pub receipt: u64,
}

/// A cursor counted back from its lane's newest step, so that it holds wherever a load puts the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SavedCursor {
    /// The steps from the cursor's row on.
    pub untaken: u64,
    /// Those of them that no item has shown yet. They are fewer where items overlap.
    pub unseen: u64,
}

fn cursor_in(vector: &[AtomicU64], lane: usize) -> Cursor {
    let word = |at: usize| capped(vector[HEAD_WORDS + 2 * lane + at].load(Relaxed));
    Cursor { row: word(0), steps: word(1) }
}

/// Ties a vector to the position's word. After a crash the disk may have them from different times.
fn checksum(word: u64, cursors: &[Cursor]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    let words = cursors.iter().flat_map(|cursor| [cursor.row, cursor.steps]).chain([word]);
    words.for_each(|word| hasher.update(&word.to_ne_bytes()));
    hasher.finalize().into()
}

impl<'a> Queue<'a> {
    fn position(self) -> Position<'a, impl Fn(usize) -> &'a [AtomicU64]> {
        let lanes = self.lanes;
        Position { word: &lanes.control().queue_position, vector: |at| lanes.queue_vector(at) }
    }

    /// A try fails only because a consumer has taken items, so somebody always gets on.
    fn read_with<T>(self, mut copy: impl FnMut(&[AtomicU64]) -> T) -> (u64, T) {
        loop {
            if let Some(read) = self.position().try_read(&mut copy) {
                return read;
            }
        }
    }

    /// The position at one moment, with a cursor for each lane in `cursors`.
    pub fn read(self, cursors: &mut Vec<Cursor>) -> PositionTotals {
        let (seen, [turn, passed_over, receipt]) = self.read_with(|vector| {
            cursors.clear();
            cursors.extend((0..self.lanes.count()).map(|lane| cursor_in(vector, lane)));
            [0, 1, 2].map(|at| vector[at].load(Relaxed))
        });
        let turn = turn % self.lanes.count() as u64;
        PositionTotals { seen, turn, passed_over: capped(passed_over), receipt }
    }

    /// No item of `lane` that begins below this row is left to take. A `clear` counts as taking.
    pub(super) fn taken_below(self, lane: Lane<'_>) -> u64 {
        let (_, cursor) = self.read_with(|vector| cursor_in(vector, lane.index));
        cursor.row.max(lane.head.floor.load(Relaxed))
    }

    /// Moves the position to these, unless it has moved since `totals` were read. Says whether it did.
    pub fn swap(self, totals: PositionTotals, cursors: &[Cursor]) -> Result<bool> {
        let (lanes, reader) = (self.lanes, self.lanes.claim_reader()?);
        let is_swapped = self.position().swap(totals.seen, reader.slot, |word, vector| {
            let sum = if lanes.segment.is_durable() { checksum(word, cursors) } else { 0 };
            let head = [totals.turn, totals.passed_over, totals.receipt, sum];
            let words = head.into_iter().chain(cursors.iter().flat_map(|it| [it.row, it.steps]));
            vector.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        });
        lanes.keep_reader(reader);
        if is_swapped {
            lanes.room_bell().ring();
        }
        Ok(is_swapped)
    }

    /// The steps of `lane` that are held, and that no item has shown yet.
    pub fn depth(self, lane: Lane<'_>, cursor: Cursor) -> u64 {
        let census = lane.census();
        census.steps_written.saturating_sub(cursor.steps).min(census.steps_held)
    }

    /// The position, for a file that has so many steps written in each lane, and the steps passed over.
    pub fn saved(self, steps_written: impl Iterator<Item = u64>) -> (Vec<SavedCursor>, u64) {
        let mut cursors = Vec::new();
        let passed_over = self.read(&mut cursors).passed_over;
        let lanes = self.lanes.iter().zip(cursors).zip(steps_written);
        let saved = lanes.map(|((lane, cursor), written)| {
            let taken =
                lane.read(|held| lane.steps_before(held, cursor.row.clamp(held.first, held.end)));
            let untaken = written.saturating_sub(taken);
            SavedCursor { untaken, unseen: written.saturating_sub(cursor.steps).min(untaken) }
        });
        (saved.collect(), passed_over)
    }

    /// Sets the position of a buffer that has been filled, and that nobody else has yet.
    pub fn restore(self, saved: &[SavedCursor], passed_over: u64) -> Result<()> {
        let mut cursors = Vec::new();
        let totals = self.read(&mut cursors);
        for ((lane, cursor), saved) in self.lanes.iter().zip(&mut cursors).zip(saved) {
            let census = lane.census();
            cursor.row = lane.row_of_newest(&census.held, saved.untaken);
            cursor.steps = census.steps_written.saturating_sub(saved.unseen);
        }
        self.swap(PositionTotals { passed_over, ..totals }, &cursors).map(drop)
    }

    /// Whether items were taken since the last [`Self::mark_flushed`].
    pub(in crate::lane) fn has_moved_since_flush(self) -> bool {
        let mut cursors = Vec::new();
        self.read(&mut cursors);
        self.lanes.iter().zip(cursors).any(|(lane, it)| lane.head.taken.load(Relaxed) != it.row)
    }

    /// Keeps a copy of the cursors that a crash cannot tear, for a flush to sync.
    pub(in crate::lane) fn mark_flushed(self) {
        let mut cursors = Vec::new();
        self.read(&mut cursors);
        self.lanes
            .iter()
            .zip(cursors)
            .for_each(|(lane, it)| lane.head.taken.store(it.row, Relaxed));
    }

    /// After a reboot, once the lanes are rolled back: keeps the position if the disk has all of
    /// it, or else goes back to the flushed one. No cursor stays past its lane's end, where it
    /// would skip the next rows.
    pub(in crate::lane) fn recover(self) -> Result<()> {
        let mut cursors = Vec::new();
        let totals = self.read(&mut cursors);
        let (_, sum) = self.read_with(|vector| vector[HEAD_WORDS - 1].load(Relaxed));
        if sum != checksum(totals.seen, &cursors) {
            cursors.fill(Cursor::default());
        }
        for (lane, cursor) in self.lanes.iter().zip(&mut cursors) {
            let census = lane.census();
            let row = cursor.row.max(lane.head.taken.load(Relaxed));
            cursor.row = row.clamp(census.held.first, census.held.end);
            let before = lane.steps_before(&census.held, cursor.row);
            cursor.steps = cursor.steps.max(before).min(census.steps_written);
            lane.head.taken.store(cursor.row, Relaxed);
        }
        self.swap(totals, &cursors).map(drop)
    }
}
