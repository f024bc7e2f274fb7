//! Small programs that use the protocol as the lanes do.
//!
//! A row that is read without a pin is a relaxed atomic, as the racy copy is. A pinned row is
//! loom's `UnsafeCell`, which fails on any two accesses that are not ordered.

use std::cell::Cell;
use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::protocol::{
    Copied, Counters, Log, OldRows, Owner, Pin, PinWords, PriorityCell, Ring, Room, Stamped,
    Version,
};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU32, AtomicU64};

macro_rules! named {
    ($($model:ident),+ $(,)?) => { [$((stringify!($model), $model as fn())),+] };
}

pub(crate) use named;

pub const MODELS: [(&str, fn()); 24] = named![
    a_cut_shows_the_flag_that_ended_its_episode,
    heap_bytes_that_pass_their_check_are_whole,
    the_heap_bytes_of_a_pinned_row_are_left_alone,
    a_row_that_was_dropped_for_its_bytes_changes_the_revision,
    a_raised_floor_leaves_the_newest_row_held,
    a_writer_that_runs_ahead_stops_at_a_pin,
    rows_of_an_unchanged_revision_can_be_pinned,
    the_disk_learns_of_every_flushed_row_that_is_overwritten,
    a_restored_lane_is_whole_once_it_is_seen,
    the_next_owner_sees_the_last_ones_rows,
    a_copy_that_passes_its_check_is_whole,
    a_pinned_row_is_left_alone,
    a_raised_pin_lets_go_only_of_what_was_read,
    a_writer_may_ignore_a_later_use_of_a_slot,
    a_reader_that_pins_again_and_again_starves_no_writer,
    a_successor_heeds_the_pins_that_stopped_its_predecessor,
    a_reader_learns_that_its_pins_were_revoked,
    a_revocation_spares_the_next_use,
    a_priority_never_lands_on_a_newer_row,
    a_new_priority_and_a_disabling_both_last,
    a_follower_misses_no_priority,
    a_follower_knows_when_it_was_lapped,
    a_mutable_value_is_of_one_version,
    stamped_words_belong_together,
];

thread_local! {
    /// Loom's search can miss that a store conflicts with a load of the thread that ran first, if
    /// a load comes between them. So every model is checked with either side first.
    pub static WRITER_FIRST: Cell<bool> = const { Cell::new(false) };
}

/// Runs two sides of a model at once, and gives the state that they leave.
pub fn race<T: 'static>(shared: T, writer: fn(&T), reader: fn(&T)) -> Rc<T> {
    let (first, second) = if WRITER_FIRST.get() { (writer, reader) } else { (reader, writer) };
    let shared = Rc::new(shared);
    let theirs = shared.clone();
    let thread = thread::spawn(move || second(&theirs));
    first(&shared);
    thread.join().unwrap();
    shared
}

trait Slot: Default {
    fn put(&self, value: u64);
    fn get(&self) -> u64;
}

impl Slot for AtomicU64 {
    fn put(&self, value: u64) {
        self.store(value, Relaxed);
    }

    fn get(&self) -> u64 {
        self.load(Relaxed)
    }
}

impl Slot for UnsafeCell<()> {
    fn put(&self, _: u64) {
        self.with_mut(|_| {});
    }

    fn get(&self) -> u64 {
        self.with(|_| 0)
    }
}

type Pinned = UnsafeCell<()>;

/// One row is held. With two spare ones, `reclaimed` runs a row ahead of the writer's need.
const RING: Ring = Ring { capacity: 1, slots: 3, row_limit: 99 };

/// A lane with one reader slot. A row holds its own number.
#[derive(Default)]
struct Lane<S> {
    counters: [AtomicU64; 5],
    state: AtomicU64,
    pins: [AtomicU64; 1],
    bitmap: AtomicU64,
    slots: [S; RING.slots as usize],
    /// The writer's own: the rows below this one are known to be free.
    free_below: Cell<u64>,
    /// Whether the writer has put `reclaimed` on the disk.
    has_synced: Cell<bool>,
}

impl<S: Slot> Lane<S> {
    fn with_first_row() -> Self {
        let lane = Self::default();
        lane.write(0..1, 0, drop);
        lane
    }

    fn counters(&self) -> Counters<'_> {
        let [committed, reclaimed, floor, cut_at, flushed] = &self.counters;
        Counters { committed, reclaimed, floor, cut_at, flushed }
    }

    fn pins(&self) -> PinWords<'_> {
        PinWords { state: &self.state, lanes: &self.pins, bitmap: &self.bitmap, bit: 1 }
    }

    fn slot(&self, row: u64) -> &S {
        &self.slots[(row % RING.slots) as usize]
    }

    /// Writes rows as an `Appender` does. It stops if a pin is still in the way after `waits` calls
    /// of `wait`.
    fn write(&self, rows: std::ops::Range<u64>, mut waits: usize, wait: impl Fn(Pin)) {
        for row in rows {
            if row >= self.free_below.get() {
                let room =
                    Room { lane: 0, committed: row, had: self.free_below.get(), needed: row + 1 };
                let sync = || {
                    self.has_synced.set(true);
                    Ok(())
                };
                let pinning =
                    || (PinWords::pinning(&self.bitmap) != 0).then(|| (0, self.pins())).into_iter();
                let wait = |_, pin| {
                    waits.checked_sub(1).map(|left| waits = left).map(|()| wait(pin)).ok_or(())
                };
                let Ok(free_below) = self.counters().make_room(RING, room, sync, pinning, wait)
                else {
                    return;
                };
                self.free_below.set(free_below);
            }
            self.slot(row).put(row);
            self.counters().commit(row + 1);
        }
    }

    /// Writes until row 0 is overwritten.
    fn write_round(&self, waits: usize) {
        self.write(1..4, waits, drop);
    }

    /// The one row that is held.
    fn newest(&self) -> u64 {
        let (held, _) = self.counters().held(RING);
        assert!(!held.is_empty(), "the lane looks empty");
        held.start
    }

    /// Pins the row that is held, and reads it.
    fn lease(&self, patience_ms: u32) -> (u64, u64) {
        self.pins().pin_all(patience_ms);
        let row = self.newest();
        self.pins().set(0, Some(row));
        self.pins().narrow();
        (row, self.slot(row).get())
    }

    fn end_lease(&self) {
        self.pins().release();
        self.pins().set(0, None);
    }
}

/// So many rows that a heap runs out of bytes before the ring runs out of slots.
const LONG_RING: Ring = Ring { capacity: 9, slots: 11, row_limit: 99 };

/// Here the slots stand for the bytes of a heap, of which row 0 has the first.
impl<S: Slot> Lane<S> {
    fn with_two_rows() -> Self {
        let lane = Self::default();
        lane.counters().commit(2);
        lane
    }

    /// Gives row 0's bytes to row 2, as a writer under `max_bytes` does, unless a pin is in the way.
    fn reuse_oldest_bytes(&self) {
        self.counters().raise_floor(1);
        let rows = OldRows { lane: 0, known_free: 0, needed: 0, wanted: 1 };
        let pinning =
            || (PinWords::pinning(&self.bitmap) != 0).then(|| (0, self.pins())).into_iter();
        if self.counters().reclaim(rows, || Ok(()), pinning, |_, _| Err(())) == Ok(1) {
            self.slot(0).put(2);
        }
    }

    fn oldest(&self) -> u64 {
        let (held, floor) = self.counters().held(LONG_RING);
        held.start.max(floor)
    }

    fn read_pinned(&self, row: u64) {
        self.pins().set(0, Some(row));
        self.pins().narrow();
        self.slot(row).get();
    }
}

fn heap_bytes_that_pass_their_check_are_whole() {
    race(Lane::<AtomicU64>::with_two_rows(), Lane::reuse_oldest_bytes, |lane| {
        let row = lane.oldest();
        let is_whole = lane.slot(row).get() == 0;
        assert!(is_whole || !lane.counters().were_intact(LONG_RING, row, Copied::now()));
    });
}

fn the_heap_bytes_of_a_pinned_row_are_left_alone() {
    race(Lane::<Pinned>::with_two_rows(), Lane::reuse_oldest_bytes, |lane| {
        lane.pins().pin_all(0);
        lane.read_pinned(lane.oldest());
        lane.end_lease();
    });
}

fn a_row_that_was_dropped_for_its_bytes_changes_the_revision() {
    race(Lane::<Pinned>::with_two_rows(), Lane::reuse_oldest_bytes, |lane| {
        let (revision, row) = (lane.counters().revision(), lane.oldest());
        lane.pins().pin_all(0);
        if lane.counters().revision() == revision {
            lane.read_pinned(row);
        }
    });
}

fn a_raised_floor_leaves_the_newest_row_held() {
    race(
        Lane::<AtomicU64>::with_two_rows(),
        |lane| {
            lane.counters().commit(3);
            lane.counters().raise_floor(2);
        },
        |lane| {
            let (held, floor) = lane.counters().held(LONG_RING);
            assert!(floor < held.end);
        },
    );
}

fn a_copy_that_passes_its_check_is_whole() {
    race(
        Lane::<AtomicU64>::with_first_row(),
        |lane| lane.write_round(0),
        |lane| {
            let row = lane.newest();
            let value = lane.slot(row).get();
            assert!(value == row || !lane.counters().were_intact(RING, row, Copied::now()));
        },
    );
}

fn a_writer_that_runs_ahead_stops_at_a_pin() {
    let lane = Lane::<Pinned>::with_first_row();
    lane.write(1..2, 0, drop);
    // Making room for row 3 gives up row 1 as well, which row 4 would overwrite.
    race(lane, |lane| lane.write(2..5, 0, drop), |lane| _ = lane.lease(0));
}

fn rows_of_an_unchanged_revision_can_be_pinned() {
    race(
        Lane::<Pinned>::with_first_row(),
        |lane| lane.write_round(0),
        |lane| {
            let (revision, row) = (lane.counters().revision(), lane.newest());
            lane.pins().pin_all(0);
            if lane.counters().revision() == revision {
                lane.pins().set(0, Some(row));
                lane.pins().narrow();
                lane.slot(row).get();
            }
        },
    );
}

fn the_disk_learns_of_every_flushed_row_that_is_overwritten() {
    let lane = Lane::<AtomicU64>::with_first_row();
    lane.write(1..3, 0, drop);
    let shared = race(
        (lane, Cell::new(0)),
        |(lane, _)| lane.write(3..4, 0, drop),
        |(lane, reclaimed_on_disk)| {
            Counters::mark_flushed([(lane.counters(), 3)].into_iter());
            reclaimed_on_disk.set(lane.counters().reclaimed.load(Relaxed));
        },
    );
    assert!(shared.0.has_synced.get() || shared.1.get() > 0);
}

fn a_restored_lane_is_whole_once_it_is_seen() {
    race(
        Lane::<AtomicU64>::default(),
        |lane| {
            lane.slot(7).put(7);
            lane.counters().resume(7..8, 5);
        },
        |lane| {
            if lane.counters().held(RING).0 == (7..8) {
                let Counters { floor, cut_at, .. } = lane.counters();
                assert_eq!([lane.slot(7), floor, cut_at].map(Slot::get), [7, 5, 8]);
            }
        },
    );
}

fn the_next_owner_sees_the_last_ones_rows() {
    let shared = <[AtomicU64; 2]>::default();
    Owner(&shared[0]).replace(0, 1);
    race(
        shared,
        |[owner, row]| {
            row.put(7);
            Owner(owner).give_up();
        },
        |[owner, row]| {
            let has_lane = Owner(owner).id() == 0 && Owner(owner).replace(0, 2);
            assert!(!has_lane || row.get() == 7);
        },
    );
}

fn a_pinned_row_is_left_alone() {
    race(
        Lane::<Pinned>::with_first_row(),
        |lane| lane.write_round(0),
        |lane| {
            lane.lease(0);
            lane.end_lease();
        },
    );
}

fn a_raised_pin_lets_go_only_of_what_was_read() {
    race(
        Lane::<Pinned>::with_first_row(),
        |lane| lane.write_round(0),
        |lane| {
            let (row, _) = lane.lease(0);
            lane.pins().set(0, Some(row + 1));
        },
    );
}

fn a_writer_may_ignore_a_later_use_of_a_slot() {
    let lane = Lane::<Pinned>::with_first_row();
    lane.lease(0);
    race(
        lane,
        |lane| lane.write_round(1),
        |lane| {
            lane.slot(0).get();
            lane.end_lease();
            lane.lease(0);
        },
    );
}

fn a_reader_that_pins_again_and_again_starves_no_writer() {
    let lane = Lane::<Pinned>::with_first_row();
    lane.write(1..3, 0, drop);
    lane.pins().pin_all(0);
    lane.write(3..4, 1, |_| {
        lane.end_lease();
        lane.pins().pin_all(0);
    });
    assert_eq!(lane.newest(), 3);
}

fn a_successor_heeds_the_pins_that_stopped_its_predecessor() {
    race(
        Lane::<Pinned>::with_first_row(),
        |lane| {
            lane.write_round(0);
            // A successor knows of no free row, although `reclaimed` has risen.
            lane.free_below.set(0);
            lane.write(lane.newest() + 1..4, 0, drop);
        },
        |lane| _ = lane.lease(0),
    );
}

fn a_reader_learns_that_its_pins_were_revoked() {
    let lane = Lane::<AtomicU64>::with_first_row();
    lane.lease(1);
    race(
        lane,
        |lane| {
            lane.write(1..4, 1, |pin| {
                assert_eq!(pin.patience_ms(), 1);
                lane.pins().revoke(pin);
            });
        },
        |lane| assert!(lane.slot(0).get() == 0 || !lane.pins().held(Copied::now())),
    );
}

fn a_revocation_spares_the_next_use() {
    let lane = Lane::<Pinned>::with_first_row();
    lane.lease(1);
    let stalling = lane.pins().find(0).unwrap();
    lane.end_lease();
    let shared = race((lane, stalling), |it| it.0.pins().revoke(it.1), |it| _ = it.0.lease(1));
    assert!(shared.0.pins().held(Copied::now()));
}

fn a_priority_never_lands_on_a_newer_row() {
    let cell = AtomicU64::default();
    PriorityCell(&cell).init(0, 1.0);
    let cell = race(
        cell,
        |cell| _ = PriorityCell(cell).update(0, 5.0),
        |cell| {
            // Loom lets a store come between the two halves of a swap, as no processor does. So
            // what the writer would store is swapped in.
            let newer = AtomicU64::default();
            PriorityCell(&newer).init(RING.slots, 2.0);
            cell.fetch_update(Relaxed, Relaxed, |_| Some(newer.get())).unwrap();
        },
    );
    assert_eq!(PriorityCell(&cell).get(), 2.0);
}

fn a_new_priority_and_a_disabling_both_last() {
    let cell = AtomicU64::default();
    PriorityCell(&cell).init(0, 1.0);
    let cell = race(
        cell,
        |cell| _ = PriorityCell(cell).update(0, 5.0),
        |cell| _ = PriorityCell(cell).set_disabled(0, true),
    );
    let cell = PriorityCell(&cell);
    assert_eq!((cell.get(), cell.is_disabled(0), cell.is_enabled(0)), (5.0, true, false));
}

/// A log of four entries, of which a follower may be three behind, and the cells that it is about.
#[derive(Default)]
struct Priorities {
    begun: AtomicU64,
    done: AtomicU64,
    entries: [AtomicU32; 4],
    cells: [AtomicU64; 2],
    cursor: Cell<u64>,
    followed: Cell<f32>,
}

impl Priorities {
    fn log(&self) -> Log<'_> {
        Log { begun: &self.begun, done: &self.done, entries: &self.entries }
    }

    fn cell(&self, slot: u32) -> PriorityCell<'_> {
        PriorityCell(&self.cells[slot as usize])
    }
}

/// Whatever it saw meanwhile, a follower agrees with the cells once the updater is done.
fn a_follower_misses_no_priority() {
    fn follow(it: &Priorities) {
        let mut cursor = it.cursor.get();
        assert!(it.log().follow(&mut cursor, |slot| {
            assert_eq!(slot, 1);
            it.followed.set(it.cell(slot).get());
        }));
        it.cursor.set(cursor);
    }
    let shared = Priorities::default();
    shared.cell(1).init(1, 1.0);
    let shared = race(
        shared,
        |it| it.log().record([1].into_iter(), || _ = it.cell(1).update(1, 5.0)),
        follow,
    );
    follow(&shared);
    assert_eq!(shared.followed.get(), 5.0);
}

fn a_follower_knows_when_it_was_lapped() {
    let shared = Priorities::default();
    (0..3).for_each(|slot| shared.log().record([slot].into_iter(), || {}));
    race(
        shared,
        |it| (3..5).for_each(|slot| it.log().record([slot].into_iter(), || {})),
        |it| {
            let mut seen = Vec::new();
            let complete = it.log().follow(&mut 0, |slot| seen.push(slot));
            assert!(!complete || seen == [0, 1, 2]);
        },
    );
}

fn a_mutable_value_is_of_one_version() {
    let shared: (AtomicU64, [AtomicU64; 2]) = Default::default();
    Version(&shared.0).init();
    race(
        shared,
        |(version, copies)| {
            (1..3).for_each(|value| {
                Version(version).rewrite(0, |idle| copies[idle as usize].put(value))
            });
        },
        |(version, copies)| {
            let seen = Version(version).load();
            let value = copies[seen as usize & 1].get();
            assert!(value == seen || !Version(version).is_still(seen, Copied::now()));
        },
    );
}

fn stamped_words_belong_together() {
    fn entry([stamp, word]: &[AtomicU64; 2]) -> Stamped<'_, 1> {
        Stamped { stamp, words: [word] }
    }
    let shared = <[AtomicU64; 2]>::default();
    entry(&shared).write(1, [1]);
    race(
        shared,
        |words| entry(words).write(2, [2]),
        |words| assert!(entry(words).read().is_none_or(|(stamp, [word])| stamp == word)),
    );
}

#[test]
fn a_crash_undoes_only_rewrites_that_were_not_synced() {
    loom::model(|| {
        let word = AtomicU64::default();
        Version(&word).rewrite(3, |idle| assert_eq!(idle, 1));
        Version(&word).undo_from(4);
        assert_eq!((Version(&word).period(), Version(&word).load() & 1), (3, 1));
        Version(&word).undo_from(3);
        assert_eq!((Version(&word).period(), Version(&word).load() & 1), (0, 0));
    });
}

/// A sampler that sees the cut settles the episode for good, so it must see the flag too.
fn a_cut_shows_the_flag_that_ended_its_episode() {
    race(
        Lane::<AtomicU64>::with_first_row(),
        |lane| {
            lane.slot(0).put(1);
            lane.counters().cut(1);
        },
        |lane| assert!(!lane.counters().is_cut_at(1) || lane.slot(0).get() == 1),
    );
}
