//! Every role at once on a small ring, while processes are stopped and killed at random.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::prelude::*;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::actor::Actor;
use crate::archives;
use crate::roles::Role::{self, *};
use crate::roles::audit;
use crate::stage::{LANES, Score, Stage, Storage, microseconds};

const KILLS_PER_ROUND: u64 = 25;
/// Words in a frame, and rows in a lane.
const SHAPES: [(usize, usize); 5] = [(2, 12), (200, 12), (3, 64), (2, 500), (1, 2000)];
/// There are four, so that each meets every shape and every cast.
const STORAGES: [Storage; 4] =
    [Storage::Columns, Storage::BoundedHeap, Storage::Heap, Storage::Columns];

#[derive(Default)]
pub struct Tally {
    pub kills: u64,
    pub stops: u64,
    pub checked: u64,
    pub written: u64,
    /// From each SIGKILL of a collector to the first step of the one that was waiting for its lane.
    delays_us: Vec<u64>,
}

/// Each of the other roles takes part in every third round.
fn cast(seed: u64) -> Vec<Role> {
    let mut roles = vec![Collector(0), Collector(1), Learner, Sampler, Sampler, Leaser, Updater];
    let others: [&[Role]; 3] = [&[RateLimiter, Snapshotter], &[Clearer, Updater], &[Recorder]];
    roles.extend(others[seed as usize % others.len()]);
    roles
}

/// Replaces an actor. A collector's successor is waiting for the lane by the time it is killed.
fn replace<'a>(stage: &'a Stage, actor: Actor<'a>, tally: &mut Tally) -> Actor<'a> {
    let (mut successor, died) = (Actor::start(stage, actor.role), microseconds());
    actor.kill();
    tally.kills += 1;
    successor.advance(0);
    if let Collector(lane) = successor.role {
        tally.delays_us.push(stage.get(Score::Resumed(lane)).saturating_sub(died));
    }
    successor
}

fn round(seed: u64, kills: u64, tally: &mut Tally) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let (width, lane_rows) = SHAPES[seed as usize % SHAPES.len()];
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let stage =
        &Stage::create(folder.path(), width, lane_rows, STORAGES[seed as usize % STORAGES.len()]);
    (0..LANES).for_each(|lane| Collector(lane).take_turns(stage, 10));
    let mut actors: Vec<_> = cast(seed).into_iter().map(|role| Actor::start(stage, role)).collect();
    actors.iter_mut().for_each(|actor| actor.advance(0));
    let goal = tally.kills + kills;
    while tally.kills < goal {
        sleep(Duration::from_micros(random.random_range(0..3000)));
        let mut actor = actors.swap_remove(random.random_range(..actors.len()));
        if random.random_bool(0.3) {
            actor.stop();
            tally.stops += 1;
            // Nothing holds up a learner, and no collector holds up anyone.
            let is_free = |other: &&mut Actor| {
                matches!(other.role, Learner | Sampler) || matches!(actor.role, Collector(_))
            };
            actors.iter_mut().filter(is_free).for_each(|other| other.advance(1));
            if random.random_bool(0.7) {
                actor.resume();
                actors.push(actor);
                continue;
            }
        }
        actors.push(replace(stage, actor, tally));
    }
    actors.iter_mut().for_each(|actor| actor.advance(1));
    actors.into_iter().for_each(Actor::kill);
    archives::check_files(stage);
    archives::check_successors(stage);
    tally.written += (0..LANES).map(|lane| audit(stage, lane).unwrap()).sum::<u64>();
    tally.checked += stage.get(Score::Checked);
}

#[test]
fn random_kills_and_stops_tear_lose_and_wedge_nothing() {
    let mut tally = Tally::default();
    (0..5).for_each(|seed| round(seed, 12, &mut tally));
    assert!(tally.stops > 0 && tally.checked > 0 && !tally.delays_us.is_empty());
}

/// Prints one line for `scripts/soak`: the next seed, four counts, and every delay.
#[test]
#[ignore = "run by scripts/soak"]
fn soak() {
    let setting = |name| std::env::var(name).ok().and_then(|it| it.parse::<u64>().ok());
    let (mut seed, seconds) =
        (setting("SOAK_SEED").unwrap_or(0), setting("SOAK_SECONDS").unwrap_or(10));
    let (mut tally, start) = (Tally::default(), Instant::now());
    while start.elapsed().as_secs() < seconds {
        // Seven has no factor in common with the numbers of shapes, storages and casts.
        let round = if seed % 7 == 6 { crate::queue::round } else { round };
        round(seed, KILLS_PER_ROUND, &mut tally);
        seed += 1;
    }
    let Tally { kills, stops, checked, written, delays_us } = tally;
    let delays: Vec<_> = delays_us.iter().map(u64::to_string).collect();
    println!("\ntally {seed} {kills} {stops} {checked} {written} {}", delays.join(" "));
}
