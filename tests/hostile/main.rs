//! Seeded damage for every parser, and the inputs with which the fuzzer has found faults.
#![cfg(feature = "hdf5")]

mod claims;
mod shared_parts;
mod targets;

use std::fs;

use rand::prelude::*;
use stepring::{Error, Location, Result};
use targets::{Random, files_in};

/// The message with which a file is refused.
fn refusal(file: &[u8]) -> String {
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, file).unwrap();
    match stepring::load(&path, Location::Temporary) {
        Err(Error::Format(message)) => message,
        other => panic!("{:?}", other.map(drop)),
    }
}

fn opens(outcome: &Result<()>) -> bool {
    matches!(outcome, Ok(()) | Err(Error::Interrupted))
}

/// Runs a target on what was found for it, and then on its seeds with some damage.
/// `HOSTILE_EFFORT` multiplies the number of those.
fn try_on(name: &str, cases: u64) {
    let target = targets::ALL.iter().find(|it| it.name == name).unwrap();
    for path in files_in(format!("hostile/found/{name}")) {
        println!("{path:?}");
        let _ = (target.run)(&fs::read(path).unwrap());
    }
    let effort = std::env::var("HOSTILE_EFFORT").map_or(1, |it| it.parse().unwrap());
    let (seeds, mut opened) = ((target.seeds)(), 0);
    for seed in 0..cases * effort {
        println!("seed {seed}");
        let mut random = Random::seed_from_u64(seed);
        let mut input = seeds.choose(&mut random).unwrap().clone();
        (0..random.random_range(1..4)).for_each(|_| (target.damage)(&mut input, &mut random));
        let outcome = (target.run)(&input);
        opened += u64::from(opens(&outcome));
    }
    assert!(opened > cases / 20, "only {opened} inputs opened, so a check stops the target early");
}

#[test]
fn a_damaged_header_or_counter_gives_at_worst_an_error() {
    try_on("segment", 400);
}

#[test]
fn a_damaged_record_or_heap_gives_at_worst_an_error() {
    try_on("heap", 300);
}

#[test]
fn a_damaged_schema_gives_at_worst_an_error() {
    try_on("schema", 200);
}

#[test]
fn a_damaged_snapshot_gives_at_worst_an_error() {
    try_on("snapshot", 100);
}

#[test]
fn a_damaged_pickle_gives_at_worst_an_error() {
    try_on("pickle", 150);
}

#[test]
fn a_damaged_npz_file_gives_at_worst_an_error() {
    try_on("npz", 200);
}

#[test]
fn a_damaged_file_of_another_library_gives_at_worst_an_error() {
    try_on("importers", 100);
}
