//! Every fuzz target in one program, so that there is one build. `TARGET` chooses among them.
//!
//! It fuzzes, unless `SEED` names a corpus to give its first inputs, or `REPLAY` one to report on.
#![no_main]

#[path = "../tests/hostile/targets/mod.rs"]
mod targets;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;
use std::{env, fs, panic, process, thread};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::prelude::*;
use rustix::time::{ClockId, clock_gettime};
use stepring::Error;
use targets::{Random, Target, cpu_time, files_in};

/// The CPU time after which an input counts as a hang. libFuzzer's own limit goes by the clock.
const HANG_SECONDS: i64 = 10;

const LOSSLESS: Target = Target {
    name: "lossless",
    seeds: Vec::new,
    damage: |input, random| targets::damage::in_place(input, random),
    run: |input| {
        stepring::fuzz_lossless(input);
        Ok(())
    },
};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("TARGET").unwrap_or_default();
    let found = targets::ALL.into_iter().chain([LOSSLESS]).find(|it| it.name == name);
    found.expect("TARGET is one of the targets that scripts/fuzz lists")
});
static INPUTS: AtomicU64 = AtomicU64::new(0);
/// The place and the message of the newest panic.
static PANIC: Mutex<(String, String)> = Mutex::new((String::new(), String::new()));

fuzz_target!(init: start(), |input: &[u8]| {
    INPUTS.fetch_add(1, Relaxed);
    if panic::catch_unwind(|| drop((TARGET.run)(input))).is_err() {
        keep_panic(input);
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = Random::seed_from_u64(seed.into());
    if random.random() {
        let mut input = data[..size].to_vec();
        (TARGET.damage)(&mut input, &mut random);
        input.truncate(max_size);
        data[..input.len()].copy_from_slice(&input);
        input.len()
    } else if data.starts_with(b"\x89HDF") && size > 0 {
        // Addresses count from the start of the file, so nothing in it may move.
        let start = targets::damage::place(&data[..size], &mut random);
        let length = (size - start).min(16);
        fuzzer_mutate(&mut data[start..start + length], length, length);
        size
    } else {
        fuzzer_mutate(data, size, max_size)
    }
});

fn start() {
    let target = &*TARGET;
    if let Ok(corpus) = env::var("SEED") {
        seed(target, &Path::new(&corpus).canonicalize().unwrap());
        process::exit(0);
    } else if let Ok(corpus) = env::var("REPLAY") {
        drop(panic::take_hook());
        replay(target, &Path::new(&corpus).canonicalize().unwrap());
        process::exit(0);
    }
    // The fuzzer's own hook would abort on a panic of a decoder that the crate turns into an error.
    panic::set_hook(Box::new(|info| {
        let place = info.location().map(|it| {
            format!("{}-{}", Path::new(it.file()).file_name().unwrap().display(), it.line())
        });
        *PANIC.lock().unwrap() = (place.unwrap_or_default(), info.to_string());
    }));
    thread::spawn(abort_on_hang);
}

/// Keeps the first input that panics at each place. The run goes on, to find the others too.
fn keep_panic(input: &[u8]) {
    let (place, message) = &*PANIC.lock().unwrap();
    let path = format!("{}/artifacts/{}-panic-{place}", env!("CARGO_MANIFEST_DIR"), TARGET.name);
    if !Path::new(&path).exists() {
        eprintln!("{message}\nThe input is in {path}");
        fs::write(path, input).unwrap();
    }
}

/// libFuzzer keeps the input on which the process aborts.
fn abort_on_hang() {
    let (mut input, mut since) = (0, 0);
    loop {
        thread::sleep(Duration::from_secs(1));
        let now = clock_gettime(ClockId::ProcessCPUTime).tv_sec;
        if input == 0 || input != INPUTS.load(Relaxed) {
            (input, since) = (INPUTS.load(Relaxed), now);
        } else if now - since > HANG_SECONDS {
            eprintln!("an input has taken more than {HANG_SECONDS} s of CPU time");
            process::abort();
        }
    }
}

/// Adds the target's own seeds, and makes inputs of the HDF5 files that `seeds.py` has written.
fn seed(target: &Target, corpus: &Path) {
    for (number, seed) in (target.seeds)().into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
    for path in files_in(corpus).iter().filter(|it| it.extension().is_some_and(|it| it == "h5")) {
        fs::write(path.with_extension(""), targets::hdf5::marked(fs::read(path).unwrap())).unwrap();
        fs::remove_file(path).unwrap();
    }
}

/// Prints a line for each input: what became of it, its CPU time, its name, and any error.
fn replay(target: &Target, corpus: &Path) {
    for path in files_in(corpus) {
        let (input, start) = (fs::read(&path).unwrap(), cpu_time());
        let (outcome, error) = match panic::catch_unwind(|| (target.run)(&input)) {
            Ok(Ok(())) => ("opened", String::new()),
            Ok(Err(Error::Interrupted)) => ("interrupted", String::new()),
            Ok(Err(error)) => ("refused", error.to_string()),
            Err(_) => ("panicked", String::new()),
        };
        let (time, name) = ((cpu_time() - start).as_millis(), path.file_name().unwrap().display());
        println!("{outcome} {time} ms {name} {error}");
    }
}
