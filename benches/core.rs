//! The Rust API's hot paths, on a million MuJoCo-sized steps in 16 lanes.
#![allow(missing_docs, reason = "Criterion's macros make public functions")]

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use stepring::{
    Batch, Buffer, DType, FOREVER, Field, Location, Prioritized, Result, Schema, Sequences, Step,
    Transitions, Unit,
};

const LANES: usize = 16;
const STEPS: usize = 1_000_000;
const OBS: [f32; 17] = [0.5; 17];
const ACTION: [f32; 6] = [0.25; 6];

fn filled() -> Result<Buffer> {
    let fields = [("obs", Field::new([17], DType::F32)), ("action", Field::new([6], DType::F32))];
    let buffer =
        Buffer::options(&Schema::new(fields)?, STEPS).lanes(LANES).create(Location::Temporary)?;
    let mut writers = (0..LANES).map(|_| buffer.writer(FOREVER)).collect::<Result<Vec<_>>>()?;
    for step in 0..STEPS / LANES {
        for writer in &mut writers {
            if step % 1000 == 0 {
                writer.reset(&OBS)?;
            }
            writer.step(Step::new(&ACTION, &OBS, 1.0_f32, step % 1000 == 999, false))?;
        }
    }
    Ok(buffer)
}

fn hot_paths(criterion: &mut Criterion) {
    let (buffer, mut batch) = (filled().unwrap(), Batch::new());
    let units: [(_, Unit, _); 3] = [
        ("sample 256", Transitions::new().into(), 256),
        ("3-step returns", Transitions::new().n_step(3).gamma(0.99).into(), 256),
        ("32 sequences of 64", Sequences::new(64).into(), 32),
    ];
    for (name, unit, n) in units {
        let mut sampler = buffer.sampler().unit(unit).build().unwrap();
        criterion.bench_function(name, |it| {
            it.iter(|| sampler.sample_into(n, &mut batch, Duration::ZERO).unwrap())
        });
    }

    let mut sampler = buffer.sampler().build().unwrap();
    criterion
        .bench_function("lease 256", |it| it.iter(|| sampler.lease(256, Duration::ZERO).unwrap()));

    let mut sampler = buffer.sampler().order(Prioritized::default()).build().unwrap();
    let errors: Vec<f32> = (1..=256).map(|error| error as f32 / 256.0).collect();
    criterion.bench_function("prioritized draw and update", |it| {
        it.iter(|| {
            sampler.sample_into(256, &mut batch, Duration::ZERO).unwrap();
            sampler.update_priorities(batch.ids().unwrap(), &errors).unwrap()
        });
    });

    let mut writer = buffer.writer(FOREVER).unwrap();
    writer.reset(&OBS).unwrap();
    criterion.bench_function("one step", |it| {
        it.iter(|| {
            writer.step(Step::new(&ACTION, black_box(&OBS), 1.0_f32, false, false)).unwrap()
        });
    });
}

criterion_group!(benches, hot_paths);
criterion_main!(benches);
