//! Small programs that use a queue's position as its consumers and writers do.

use std::cell::Cell;

use crate::models::{named, race};
use crate::protocol::Position;
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;

pub const MODELS: [(&str, fn()); 4] = named![
    two_consumers_never_take_the_same_items,
    a_writer_sees_only_cursors_that_were_the_position,
    a_vector_that_is_filled_again_is_never_believed,
    a_late_consumer_spares_the_vector_of_its_slots_last_owner,
];

/// Two lanes and two reader slots. Every batch takes one item of each lane.
#[derive(Default)]
struct Queue {
    word: AtomicU64,
    vectors: [[AtomicU64; 2]; 4],
    /// A bit for each batch that was taken. Loom runs all threads on one, so a cell will do.
    taken: Cell<u64>,
}

impl Queue {
    fn position<'a>(&'a self) -> Position<'a, impl Fn(usize) -> &'a [AtomicU64]> {
        Position { word: &self.word, vector: |at: usize| &self.vectors[at][..] }
    }

    /// The position's word and its cursor, which must be that of both lanes after so many swaps.
    fn read(&self) -> Option<(u64, u64)> {
        let (word, cursors) =
            self.position().try_read(|it| [0, 1].map(|at| it[at].load(Relaxed)))?;
        assert_eq!(cursors, [word >> 8; 2], "the cursors are not those of this position");
        Some((word, cursors[0]))
    }

    fn swap(&self, (word, cursor): (u64, u64), slot: usize) -> bool {
        let fill =
            |_, vector: &[AtomicU64]| vector.iter().for_each(|it| it.store(cursor + 1, Relaxed));
        let is_taken = self.position().swap(word, slot, fill);
        if is_taken {
            let before = self.taken.replace(self.taken.get() | 1 << cursor);
            assert_eq!(before >> cursor & 1, 0, "a batch was taken twice");
        }
        is_taken
    }

    fn take(&self, slot: usize) {
        self.read().map(|seen| self.swap(seen, slot));
    }
}

fn two_consumers_never_take_the_same_items() {
    let queue = race(Queue::default(), |queue| queue.take(0), |queue| queue.take(1));
    let (_, cursor) = queue.read().unwrap();
    assert!(cursor > 0, "neither got on");
    assert_eq!(queue.taken.get(), (1 << cursor) - 1, "a batch was lost");
}

fn a_writer_sees_only_cursors_that_were_the_position() {
    race(Queue::default(), |queue| queue.take(1), |queue| _ = queue.read());
}

fn a_vector_that_is_filled_again_is_never_believed() {
    race(Queue::default(), |queue| (0..2).for_each(|_| queue.take(0)), |queue| _ = queue.read());
}

fn a_late_consumer_spares_the_vector_of_its_slots_last_owner() {
    let queue = Queue::default();
    let early = queue.read().unwrap();
    (0..3).for_each(|_| queue.take(0));
    assert!(!queue.swap(early, 0));
    assert_eq!(queue.read().unwrap().1, 3);
}
