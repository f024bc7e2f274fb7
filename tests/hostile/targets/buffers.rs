//! Small buffers to damage, and what is done with whatever opens.

use std::time::Duration;

use stepring::{
    Buffer, Codec, DType, Episodes, Epochs, Field, Fifo, Location, Order, Pad, Prioritized,
    RateLimit, Record, Result, Schema, Sequences, Step, Transitions, Uniform, Unit, Value,
};

pub const NOW: Duration = Duration::ZERO;
/// How many [`samples`] there are. The last is the only one with a heap.
pub const SAMPLES: usize = 5;

fn write(buffer: &Buffer, steps: u8) -> Result<()> {
    let mut writer = buffer.writer(NOW)?;
    for step in 0..steps {
        if !buffer.schema().has_episodes() {
            writer.add(Record::new().with("x", step).with("note", step))?;
            continue;
        } else if step % 5 == 0 {
            writer.reset(step)?;
        }
        writer.step(Step::new(step, step, 1_f32, step % 10 == 4, false))?;
    }
    Ok(())
}

/// A field of each kind that lies in the heap.
pub fn picture_schema() -> Schema {
    let obs = Field::new([16, 16], DType::U8).stacked(2, Pad::Zero).compressed(Codec::Lossless);
    Schema::new([
        ("obs", obs),
        ("action", Field::scalar(DType::U32).varying(10)),
        ("note", Field::text(9)),
        ("photo", Field::new([24, 24], DType::U8).compressed(Codec::JPEG)),
    ])
    .unwrap()
}

/// Writes steps whose pictures mostly change little, and at times much.
pub fn write_pictures(buffer: &Buffer, steps: u8) -> Result<()> {
    let mut writer = buffer.writer(NOW)?;
    for step in 0..steps {
        let pixel =
            |at: u8| if at == step || step % 9 == 0 { at.wrapping_mul(at) ^ step } else { at / 64 };
        let picture: Vec<_> = (0..=255).map(pixel).collect();
        let picture = Value::from_bytes(DType::U8, &[16, 16], &picture)?;
        if step % 7 == 0 {
            writer.reset(picture.clone())?;
        }
        let tokens = vec![u32::from(step); usize::from(step % 11)];
        let step = Step::new(&tokens, picture, 1_f32, false, false).extra("note", "ünï");
        writer.step(step.extra("photo", Value::from_bytes(DType::U8, &[24, 24], &[77; 576])?))?;
    }
    Ok(())
}

/// Gives `keep` steps, stacked steps, a table, a queue and pictures, each in a file of its own. All
/// but the queue have wrapped.
pub fn samples<T>(keep: impl Fn(&Buffer, &std::path::Path) -> T) -> [T; SAMPLES] {
    let byte = Field::scalar(DType::U8);
    let note = ("note", byte.clone().mutable());
    let small = |schema: Result<Schema>| Buffer::options(&schema.unwrap(), 24).lanes(2);
    let steps = |obs| small(Schema::new([("obs", obs), ("action", byte.clone()), note.clone()]));
    let pictures = Buffer::options(&picture_schema(), 8);
    let fixed = pictures.create(Location::Temporary).unwrap().nbytes() as u64;
    let options = [
        steps(byte.clone()),
        steps(byte.clone().stacked(3, Pad::Zero)),
        small(Schema::table([("x", byte.clone()), note.clone()])),
        steps(byte.clone()).queue(Sequences::new(2).burn_in(1)),
        pictures.max_bytes(fixed + 17_000),
    ];
    options.map(|options| {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = folder.path().join("buffer");
        let buffer = options.create(&*path).unwrap();
        if buffer.max_bytes().is_some() {
            write_pictures(&buffer, 20).unwrap();
        } else if buffer.queue().is_some() {
            write(&buffer, 8).unwrap();
        } else {
            [7, 99].into_iter().try_for_each(|steps| write(&buffer, steps)).unwrap();
            buffer.disable(buffer.read().unwrap().ids().unwrap()[3]).unwrap();
        }
        buffer.flush().unwrap();
        keep(&buffer, &path)
    })
}

/// Tries what a user could do next, with the samplers of one unit, which `choice` picks.
pub fn use_up(buffer: &Buffer, choice: u8) {
    // A few coded bytes may rightly stand for a value of 1 GiB, and drawing those looks like a hang.
    if buffer.schema().fields().any(|(_, it)| it.shape.iter().product::<usize>() > 1 << 16) {
        return;
    }
    let units: [Unit; 5] = [
        Transitions::new().into(),
        Transitions::new().n_step(3).gamma(0.9).into(),
        Sequences::new(2).burn_in(1).stride(2).pad(true).into(),
        Sequences::new(3).cross_episodes(true).into(),
        Episodes::new().into(),
    ];
    let orders: [Order; 5] = [
        Uniform::new().into(),
        Uniform::new().replace(false).into(),
        Prioritized::default().into(),
        Fifo::new().into(),
        Epochs::new().into(),
    ];
    let builders = match units.get(usize::from(choice) % (units.len() + 1)) {
        Some(unit) => orders.map(|order| buffer.sampler().unit(unit.clone()).order(order)).into(),
        None => vec![
            buffer.sampler().newest(5).skip_newest(1),
            buffer.sampler().max_uses(1),
            buffer.sampler().rate_limit(RateLimit::new(1.0, 99.0)),
            buffer.sampler().order(Fifo::new()),
        ],
    };
    let mut samplers: Vec<_> = builders.into_iter().flat_map(|it| it.seed(0).build()).collect();
    for _ in 0..2 {
        for sampler in &mut samplers {
            let _ = (sampler.sample(3), sampler.missed());
            let _ = sampler.lease(1, NOW).map(|lease| lease.view::<u8>(0, "obs").map(drop));
        }
        if let Ok(steps) = buffer.read() {
            let (ids, notes) = (steps.ids().unwrap(), vec![1_u8; steps.len()]);
            let _ = (buffer.get(ids), buffer.update_priorities(ids, 2.0));
            let _ = buffer.update(ids, Record::new().with("note", &notes));
        }
        let _ = (buffer.stats(), buffer.episodes());
        let _ = write(buffer, 20).or_else(|_| write_pictures(buffer, 3));
    }
    buffer.clear();
    let _ = buffer.flush();
}
