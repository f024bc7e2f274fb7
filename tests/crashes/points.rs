//! A process is stopped at each marked step of each protocol, and then killed or resumed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use stepring::Prioritized;

use crate::actor::Actor;
use crate::archives;
use crate::roles::Role::{self, *};
use crate::roles::{CURRICULUM, audit};
use crate::stage::{LANES, Stage, Storage};

const LANE_ROWS: usize = 24;
/// Steps that take a writer twice round its ring, spare rows and all.
const LAPS: usize = 200;

fn kill_points(folder: &Path, found: &mut BTreeSet<String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            kill_points(&path, found);
        } else {
            let source = fs::read_to_string(path).unwrap();
            let calls = source.split("kill_point(\"").skip(1);
            found.extend(calls.map(|call| call[..call.find('"').unwrap()].to_owned()));
        }
    }
}

/// Who reaches a kill point, and after how many earlier visits to stop them there.
fn casting(point: &str) -> (&'static [Role], &'static [usize]) {
    match point.split_once('.').unwrap() {
        ("create", _) => (&[Creator], &[0]),
        ("sweep", "released") => (&[Collector(0)], &[0, 1]),
        ("claim" | "sweep" | "lift" | "revoke", _) => (&[Collector(0)], &[0]),
        ("write", _) => (&[Collector(0)], &[0, 1, 2, 90]),
        ("end", _) => (&[Collector(0)], &[0, 1]),
        ("reclaim", _) => (&[Collector(0)], &[0, 3]),
        ("pin", "claimed") => (&[Leaser, Updater], &[0]),
        ("pin", _) => (&[Leaser, Updater], &[0, 1, 2]),
        ("update" | "priority", _) => (&[Updater], &[0, 5]),
        ("rate", _) => (&[RateLimiter], &[0]),
        ("clear", _) => (&[Clearer], &[0, 1]),
        ("floor", _) => (&[Clearer, Collector(0)], &[0, 1]),
        ("heap", "backed") => (&[Collector(0)], &[0]),
        ("heap", _) => (&[Collector(0)], &[0, 1, 90]),
        ("flush", _) => (&[Flusher], &[0, 1]),
        ("replace" | "save", _) => (&[Snapshotter, Recorder], &[0]),
        ("rotate", _) => (&[Snapshotter], &[0]),
        ("record", _) => (&[Recorder], &[0]),
        _ => panic!("no role is known to reach {point}"),
    }
}

/// The kinds of buffer in which `role` is stopped at a point.
fn storages(point: &str, role: Role) -> &'static [Storage] {
    use Storage::*;
    match (point.split_once('.').unwrap(), role) {
        (("floor", _), Collector(_)) => &[BoundedHeap],
        (("heap", "backed"), _) => &[Heap],
        (("heap", _), _) => &[Heap, BoundedHeap],
        (("reclaim" | "clear" | "floor", _) | ("write", "filled"), _) => {
            &[Columns, Heap, BoundedHeap]
        }
        _ => &[Columns],
    }
}

/// Sets up what the victim needs to come to `point`. Gives a process that has to stay for that.
fn prepare<'a>(stage: &'a Stage, point: &str) -> Option<Actor<'a>> {
    match point.split_once('.').unwrap().0 {
        // Two, as the victim's own first read takes over one's slot.
        "sweep" => drop([(); 2].map(|()| Actor::stopped_at(stage, Leaser, "pin.every_row", 0))),
        "lift" => Actor::stopped_at(stage, RateLimiter, "rate.spent", 0).kill(),
        "revoke" => return Some(Actor::stopped_at(stage, Snapshotter, "pin.narrowed", 0)),
        "replace" | "save" | "rotate" | "record" => {
            Snapshotter.take_turns(stage, 1);
            Recorder.take_turns(stage, 1);
            (0..LANES).for_each(|lane| Collector(lane).take_turns(stage, 5));
        }
        _ => {}
    }
    None
}

/// The private tree of a sampler that saw it all must agree with the shared priorities.
fn check_priorities(stage: &Stage, witness: &mut stepring::Sampler) {
    let held = stage.buffer.read().unwrap();
    if held.is_empty() {
        return;
    }
    let total = held.view::<f32>("priority").unwrap().sum();
    let drawn = witness.sample(200).unwrap();
    let priorities = stage.buffer.get(drawn.ids().unwrap()).unwrap();
    let expected = &priorities.view::<f32>("priority").unwrap() / total;
    let errors = expected - drawn.view::<f32>("probability").unwrap();
    assert!(errors.iter().all(|error| error.abs() < 1e-5), "the tree is off by {errors}");
}

fn interrupt(point: &str, role: Role, visits: usize, storage: Storage, fatally: bool) {
    println!("{role:?} at {point} in {storage:?} after {visits} visits, fatally: {fatally}");
    // Only a buffer on a disk has anything to flush.
    let parent = if role == Flusher { env!("CARGO_TARGET_TMPDIR") } else { "/dev/shm" };
    let folder = tempfile::tempdir_in(parent).unwrap();
    // The first steps of wider frames do not fit the memory that a heap begins with.
    let width = if point == "heap.backed" { 2000 } else { 4 };
    let stage = &Stage::create(folder.path(), width, LANE_ROWS, storage);
    (0..LANES).for_each(|lane| Collector(lane).take_turns(stage, 10));
    let mut witness = stage.buffer.sampler().order(Prioritized::new(1.0, 1.0)).build().unwrap();
    check_priorities(stage, &mut witness);
    let bystander = prepare(stage, point);

    let mut victim = Actor::stopped_at(stage, role, point, visits);
    // No reader waits for anyone, and no collector for another, or for a file for long.
    (0..LANES).for_each(|lane| _ = audit(stage, lane).unwrap());
    check_priorities(stage, &mut witness);
    Leaser.take_turns(stage, 1);
    if matches!(role, Collector(_) | Clearer | Creator | Snapshotter | Recorder) {
        Collector(1).take_turns(stage, LAPS);
    }
    if !fatally {
        victim.resume();
        victim.advance(2);
    }
    victim.kill();
    if let Some(mut bystander) = bystander {
        bystander.resume();
        bystander.advance(0);
    }
    archives::check_files(stage);

    check_priorities(stage, &mut witness);
    Learner.take_turns(stage, CURRICULUM);
    role.take_turns(stage, 2);
    (0..LANES).for_each(|lane| Collector(lane).take_turns(stage, LAPS));
    Updater.take_turns(stage, 1);
    Learner.take_turns(stage, CURRICULUM);
    (0..LANES).for_each(|lane| _ = audit(stage, lane).unwrap());
    check_priorities(stage, &mut witness);
    check_episodes(stage);
    archives::check_successors(stage);
    let known = ["buffer", "board", "created", "snapshots", "recording"];
    let left = archives::names(folder.path());
    assert!(left.iter().all(|name| known.contains(&&**name)), "{left:?}");
}

/// Every lane is free, and counts no episode as finished that it does not hold as such.
fn check_episodes(stage: &Stage) {
    for (lane, stats) in stage.buffer.stats().unwrap().lanes.iter().enumerate() {
        assert_eq!((stats.writer_pid, stats.blocked_by_pid), (None, None));
        let steps = stage.buffer.read_lane(lane).unwrap();
        let begun = 1 + *steps.view::<i64>("episode").unwrap().last().unwrap() as u64;
        assert!((1..=begun).contains(&stats.episodes), "{stats:?}");
    }
}

fn interrupt_everywhere(fatally: bool) {
    let mut points = BTreeSet::new();
    kill_points(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut points);
    assert!(points.len() > 30, "{points:?}");
    // Only a queue comes to these, and `queue.rs` stops it there.
    points.retain(|point| !["take.filled", "take.swapped", "queue.waiting"].contains(&&**point));
    for point in &points {
        let (roles, visits) = casting(point);
        for (&role, &visits) in
            roles.iter().flat_map(|role| visits.iter().map(move |it| (role, it)))
        {
            for &storage in storages(point, role) {
                interrupt(point, role, visits, storage, fatally);
            }
        }
    }
}

#[test]
fn a_death_at_any_step_leaves_nothing_to_repair() {
    interrupt_everywhere(true);
}

#[test]
fn a_process_that_was_stopped_at_any_step_goes_on_unharmed() {
    interrupt_everywhere(false);
}
