//! Seeded damage for every parser, and the inputs with which the fuzzer has found faults.
#![cfg(feature = "hdf5")]

mod targets;

use std::fs;
use std::path::{Path, PathBuf};

use rand::prelude::*;
use rand_xoshiro::Xoshiro256PlusPlus;

type Random = Xoshiro256PlusPlus;

fn files_in(folder: &str) -> Vec<PathBuf> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir();
    let mut paths: Vec<_> = entries.into_iter().flatten().map(|it| it.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Runs a target on what was found for it, and then on inputs from `make`, of which
/// `HOSTILE_EFFORT` multiplies the number.
fn try_on(name: &str, target: fn(&[u8]), cases: u64, make: impl Fn(&mut Random) -> Vec<u8>) {
    for path in files_in(&format!("tests/hostile/found/{name}")) {
        println!("{path:?}");
        target(&fs::read(path).unwrap());
    }
    let effort = std::env::var("HOSTILE_EFFORT").map_or(1, |it| it.parse().unwrap());
    for seed in 0..cases * effort {
        println!("seed {seed}");
        target(&make(&mut Random::seed_from_u64(seed)));
    }
}

fn damaged(mut bytes: Vec<u8>, random: &mut Random) -> Vec<u8> {
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(..bytes.len());
        bytes[at] = *[0, 0xff, bytes[at] ^ 1, random.random()].choose(random).unwrap();
    }
    bytes
}

#[test]
fn a_damaged_header_or_counter_gives_at_worst_an_error() {
    try_on("segment", targets::segment, 200, |random| {
        let mut input = vec![random.random()];
        for _ in 0..random.random_range(1..24) {
            let (small, any) = (random.random_range(0..140), random.random());
            let word: u64 =
                *[0, small, small, 1 << (small % 64), !small, any].choose(random).unwrap();
            input.extend([random.random_range(1..=10), random.random(), random.random()]);
            input.extend(word.to_ne_bytes());
        }
        input
    });
}

#[test]
fn a_damaged_record_or_heap_gives_at_worst_an_error() {
    try_on("heap", targets::heap, 300, |random| {
        (0..1 + 4 * random.random_range(1..6)).map(|_| random.random()).collect()
    });
}

#[test]
fn a_damaged_schema_gives_at_worst_an_error() {
    let json = include_bytes!("found/schema/valid");
    try_on("schema", targets::schema, 500, |random| damaged(json.to_vec(), random));
}

#[test]
fn a_damaged_snapshot_gives_at_worst_an_error() {
    try_on("snapshot", targets::snapshot, 60, |random| random.random::<[u8; 4]>().to_vec());
}

#[test]
fn a_damaged_pickle_gives_at_worst_an_error() {
    let pickle = &targets::PICKLED[targets::PICKLE];
    try_on("pickle", targets::pickle, 150, |random| damaged(pickle.to_vec(), random));
}

#[test]
fn a_damaged_file_of_another_library_gives_at_worst_an_error() {
    let mut samples = files_in("tests/files");
    samples.retain(|path| path.extension().is_some_and(|it| it == "hdf5" || it == "hkl"));
    try_on("importers", targets::importers, 100, |random| {
        damaged(fs::read(samples.choose(random).unwrap()).unwrap(), random)
    });
}
