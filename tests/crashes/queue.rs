//! A queue's collectors and consumers are stopped and killed. No step is given twice, and one is
//! lost only with the consumer that drew it.

use std::thread::sleep;
use std::time::Duration;

use rand::prelude::*;
use rand_xoshiro::Xoshiro256PlusPlus;
use stepring::{Error, Fifo, Result};

use crate::actor::Actor;
use crate::roles::Role::*;
use crate::roles::{Again, audit, leased_stamps};
use crate::stage::{LANES, Score, Stage, Storage, wait_until};
use crate::stamps::{check, words};
use crate::storm::Tally;

/// The most steps that a consumer draws at once, and so can take to its death.
const BATCH: usize = 4;
const STORAGES: [Storage; 3] = [Storage::Columns, Storage::Heap, Storage::BoundedHeap];

/// A turn is a draw, which waits for a moment.
pub fn consume(stage: &Stage, leases: bool, again: Again<'_>) -> Result<()> {
    let mut sampler = stage.buffer.sampler().order(Fifo::new().partial(true)).build()?;
    let (mut batch, moment) = (stepring::Batch::new(), Duration::from_millis(2));
    loop {
        let drawn = match leases {
            true => sampler.lease(BATCH, moment).and_then(|lease| {
                leased_stamps(&lease)?;
                let ordinal = |item| Ok(lease.view::<u64>(item, "ordinal")?.sum());
                let ordinals = (0..lease.len()).map(ordinal).collect::<Result<Vec<_>>>()?;
                Ok(note(stage, lease.ids(), &ordinals))
            }),
            false => sampler.sample_into(BATCH, &mut batch, moment).and_then(|()| {
                check(&batch, 1);
                Ok(note(stage, batch.ids()?, words(&batch, "ordinal")))
            }),
        };
        match drawn {
            Ok(steps) => _ = stage.add(Score::Checked, steps),
            Err(Error::Timeout(_)) => {}
            Err(error) => return Err(error),
        }
        if !again() {
            return Ok(());
        }
    }
}

/// Marks steps as given, and counts them. A mark that was set already carries into the next bit.
fn note(stage: &Stage, ids: &[i64], ordinals: &[u64]) -> u64 {
    for (&id, &ordinal) in ids.iter().zip(ordinals) {
        let (lane, bit) = (id as usize % LANES, 1 << (ordinal % 64));
        let marks = stage.add(Score::Given(lane, ordinal / 64), bit);
        assert!(marks & bit != 0, "step {ordinal} of lane {lane} was given twice");
    }
    ids.len() as u64
}

/// Takes what is left once all others are dead. Gives the steps written, and those never given.
fn settle(stage: &Stage) -> (u64, u64) {
    let depth = || stage.buffer.stats().unwrap().queue.unwrap().depth;
    Consumer.play(stage, &mut || depth() > 0);
    assert_eq!(stage.buffer.stats().unwrap().queue.unwrap().passed_over, 0);
    let (mut written, mut given) = (0, 0);
    for lane in 0..LANES {
        let steps = audit(stage, lane).unwrap();
        let marks = (0..=steps / 64).map(|word| stage.get(Score::Given(lane, word)).count_ones());
        (written, given) = (written + steps, given + u64::from(marks.sum::<u32>()));
    }
    (written, written - given)
}

/// Draws in this process until a lane's collector has gone twice round its ring.
#[cfg(feature = "kill-points")]
fn drain_laps(stage: &Stage, lane: usize) {
    let goal = stage.get(Score::Acknowledged(lane)) + 200;
    wait_until("a queue's collector", || {
        Consumer.take_turns(stage, 20);
        stage.get(Score::Acknowledged(lane)) >= goal
    });
}

#[cfg(feature = "kill-points")]
fn interrupt(
    point: &str,
    role: crate::roles::Role,
    visits: usize,
    storage: Storage,
    fatally: bool,
) {
    println!("{role:?} at {point} in {storage:?} after {visits} visits, fatally: {fatally}");
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let stage = &Stage::create_queue(folder.path(), 4, 24, storage);
    let other = Actor::start(stage, Collector(1));
    let is_collector = role == Collector(0);
    // A collector comes to most of its points only while somebody draws.
    let victim = Actor::stopped_while(stage, role, point, visits, || {
        let is_full = || stage.buffer.stats().unwrap().queue.unwrap().waiting_lanes.contains(&0);
        if is_collector && is_full() {
            Consumer.take_turns(stage, 1);
        }
    });
    // Only a lease holds up anyone, and then only collectors.
    if role == LeasingConsumer {
        Consumer.take_turns(stage, 20)
    } else {
        drain_laps(stage, 1)
    }
    if !fatally {
        victim.resume();
        drain_laps(stage, usize::from(!is_collector));
    }
    victim.kill();
    let successor = Actor::start(stage, Collector(0));
    (0..LANES).for_each(|lane| drain_laps(stage, lane));
    [other, successor].into_iter().for_each(Actor::kill);
    let (_, lost) = settle(stage);
    let may_have_drawn = !is_collector && (!fatally || point != "take.filled");
    assert!(lost <= if may_have_drawn { BATCH as u64 } else { 0 }, "{lost} steps were lost");
}

#[cfg(feature = "kill-points")]
#[test]
fn a_stop_or_a_death_at_any_step_of_a_queue_repeats_and_wedges_nothing() {
    let mut cases = Vec::new();
    for point in ["take.filled", "take.swapped"] {
        for (role, visits) in [(Consumer, 0), (Consumer, 3), (LeasingConsumer, 2)] {
            cases.push((point, role, visits, Storage::Columns));
        }
    }
    for storage in STORAGES {
        for point in ["queue.waiting", "reclaim.announced", "write.filled", "write.committed"] {
            cases.push((
                point,
                Collector(0),
                if point.starts_with("write") { 90 } else { 2 },
                storage,
            ));
        }
    }
    cases.push(("queue.waiting", Collector(0), 0, Storage::Columns));
    cases.push(("floor.raised", Collector(0), 1, Storage::BoundedHeap));
    for (point, role, visits, storage) in cases {
        [true, false]
            .into_iter()
            .for_each(|fatally| interrupt(point, role, visits, storage, fatally));
    }
}

/// A round of the storm, on a queue.
pub fn round(seed: u64, kills: u64, tally: &mut Tally) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (width, lane_rows) = [(2, 12), (200, 64)][seed as usize / 3 % 2];
    let stage = &Stage::create_queue(folder.path(), width, lane_rows, STORAGES[seed as usize % 3]);
    let roles = [Consumer, Consumer, LeasingConsumer, Collector(0), Collector(1), Sampler];
    let mut actors: Vec<_> = roles.into_iter().map(|role| Actor::start(stage, role)).collect();
    actors.iter_mut().for_each(|actor| actor.advance(0));
    let (goal, mut dead_consumers) = (tally.kills + kills, 3);
    while tally.kills < goal {
        sleep(Duration::from_micros(random.random_range(0..3000)));
        let mut actor = actors.swap_remove(random.random_range(..actors.len()));
        if random.random_bool(0.3) {
            actor.stop();
            tally.stops += 1;
            let is_free = |other: &&mut Actor| {
                !matches!(other.role, Collector(_)) || matches!(actor.role, Collector(_))
            };
            actors.iter_mut().filter(is_free).for_each(|other| other.advance(1));
            actor.resume();
            actors.push(actor);
            continue;
        }
        let role = actor.role;
        actor.kill();
        dead_consumers += u64::from(matches!(role, Consumer | LeasingConsumer));
        tally.kills += 1;
        let mut successor = Actor::start(stage, role);
        successor.advance(0);
        actors.push(successor);
        let written = stage.buffer.steps_written();
        wait_until("a queue to move", || stage.buffer.steps_written() > written + 2);
    }
    actors.iter_mut().for_each(|actor| actor.advance(1));
    actors.into_iter().for_each(Actor::kill);
    let (written, lost) = settle(stage);
    assert!(lost <= dead_consumers * BATCH as u64, "{lost} steps were lost");
    tally.written += written;
    tally.checked += stage.get(Score::Checked);
}

#[test]
fn random_kills_and_stops_in_a_queue_repeat_and_wedge_nothing() {
    let mut tally = Tally::default();
    (0..4).for_each(|seed| round(seed, 12, &mut tally));
    assert!(tally.stops > 0 && tally.checked > 0);
}
