//! Every fuzz target in one program, so that there is one build. `TARGET` chooses among them.
#![no_main]

#[path = "../tests/hostile/targets.rs"]
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    // The fuzzer's own hook would abort on a panic of a decoder that the crate turns into an error.
    drop(std::panic::take_hook());
    match std::env::var("TARGET").as_deref() {
        Ok("segment") => targets::segment,
        Ok("heap") => targets::heap,
        Ok("schema") => targets::schema,
        Ok("snapshot") => targets::snapshot,
        Ok("pickle") => targets::pickle,
        Ok("importers") => targets::importers,
        Ok("lossless") => stepring::fuzz_lossless,
        _ => panic!("set TARGET to segment, heap, schema, snapshot, pickle, importers or lossless"),
    }
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
