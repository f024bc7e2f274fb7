//! Ways to hand any bytes to each parser. They may be refused, but must not panic or hang.
//!
//! `fuzz/` compiles this file too.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use stepring::{
    Buffer, Codec, DType, Episodes, Epochs, Error, Field, Fifo, Host, LoadOptions, Location, Order,
    Pad, Prioritized, RateLimit, Record, Result, Schema, Sequences, Step, Transitions, Uniform,
    Unit, Value, with_host,
};

const NOW: Duration = Duration::ZERO;
pub const PICKLED: &[u8] = include_bytes!("../files/ding_deque_numpy_per.hkl");
/// Where that file has the pickle of its steps.
pub const PICKLE: std::ops::Range<usize> = 8225..8225 + 3548;

/// Ends long work, which a file that claims to be huge may rightly cause.
struct Hurried(Instant);

impl Host for Hurried {
    fn warn(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if self.0.elapsed().as_millis() < 500 { Ok(()) } else { Err(Error::Interrupted) }
    }
}

fn with_file(bytes: &[u8], work: impl FnOnce(&Path) -> Result<()>) {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    fs::write(&file, bytes).unwrap();
    if let Err(error) = with_host(Arc::new(Hurried(Instant::now())), || work(file.path())) {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
}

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

/// The bytes of three small buffers whose lanes have wrapped, and of a snapshot of each.
static SAMPLES: LazyLock<[[Vec<u8>; 2]; 3]> = LazyLock::new(|| {
    let byte = Field::scalar(DType::U8);
    let note = ("note", byte.clone().mutable());
    let steps = |obs| Schema::new([("obs", obs), ("action", byte.clone()), note.clone()]);
    let table = Schema::table([("x", byte.clone()), note.clone()]);
    [steps(byte.clone()), steps(byte.clone().stacked(3, Pad::Zero)), table].map(|schema| {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let paths = ["buffer", "snapshot"].map(|name| folder.path().join(name));
        let buffer = Buffer::options(&schema.unwrap(), 24).lanes(2).create(&*paths[0]).unwrap();
        [7, 99].into_iter().try_for_each(|steps| write(&buffer, steps)).unwrap();
        buffer.flush().and_then(|()| buffer.save(&paths[1])).unwrap();
        paths.map(|path| fs::read(path).unwrap())
    })
});

/// Tries everything that a user could do next.
fn use_up(buffer: &Buffer) -> Result<()> {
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
    let mut builders = vec![
        buffer.sampler().newest(5).skip_newest(1),
        buffer.sampler().max_uses(1),
        buffer.sampler().rate_limit(RateLimit::new(1.0, 99.0)),
    ];
    for unit in units {
        builders.extend(orders.map(|order| buffer.sampler().unit(unit.clone()).order(order)));
    }
    let mut samplers: Vec<_> = builders.into_iter().flat_map(|it| it.seed(0).build()).collect();
    for _ in 0..2 {
        for sampler in &mut samplers {
            let _ = (sampler.sample(3), sampler.missed());
            let _ = sampler.lease(1, NOW).map(|lease| lease.view::<u8>(0, "obs").map(drop));
        }
        if let Ok(steps) = buffer.read() {
            let (ids, notes) = (steps.ids()?, vec![1_u8; steps.len()]);
            let _ = (buffer.get(ids), buffer.update_priorities(ids, 2.0));
            let _ = buffer.update(ids, Record::new().with("note", &notes));
        }
        let _ = (buffer.stats(), write(buffer, 20));
    }
    buffer.clear();
    buffer.flush()
}

/// The first byte chooses a buffer. Each eleven after it are a region, a place in it, and a word.
pub fn segment(input: &[u8]) {
    let Some((&sample, edits)) = input.split_first() else { return };
    let mut bytes = SAMPLES[usize::from(sample) % 3][0].clone();
    let word = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let [heads, ledgers, readers, flags, places, priorities, versions] =
        [88, 96, 104, 112, 120, 128, 136].map(word);
    let regions = [
        0..144,
        256..776,
        heads..ledgers,
        heads..ledgers,
        ledgers..readers,
        readers..readers + 256,
        flags..places,
        places..priorities,
        priorities..versions,
        versions..bytes.len(),
    ];
    for edit in edits.chunks_exact(11) {
        let region = &regions[usize::from(edit[0]) % regions.len()];
        let place = usize::from(u16::from_le_bytes([edit[1], edit[2]])) % (region.len() / 8);
        bytes[region.start + 8 * place..][..8].copy_from_slice(&edit[3..]);
    }
    with_file(&bytes, |path| {
        let buffer = Buffer::attach(path)?;
        let _ = buffer.save(tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
        use_up(&buffer)
    });
}

/// Writes steps whose pictures mostly change little, and at times much.
fn write_pictures(buffer: &Buffer, steps: u8) -> Result<()> {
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

/// The bytes of two buffers whose heaps have wrapped, one of them bounded, without their holes.
static HEAPS: LazyLock<[(Vec<u8>, u64); 2]> = LazyLock::new(|| {
    let obs = Field::new([16, 16], DType::U8).stacked(2, Pad::Zero).compressed(Codec::Lossless);
    let schema = Schema::new([
        ("obs", obs),
        ("action", Field::scalar(DType::U32).varying(10)),
        ("note", Field::text(9)),
        ("photo", Field::new([24, 24], DType::U8).compressed(Codec::JPEG)),
    ])
    .unwrap();
    let options = Buffer::options(&schema, 60);
    let fixed = options.create(Location::Temporary).unwrap().nbytes() as u64;
    [options.clone(), options.max_bytes(fixed + 17_000)].map(|options| {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = folder.path().join("buffer");
        write_pictures(&options.create(&*path).unwrap(), 250).unwrap();
        let mut bytes = fs::read(path).unwrap();
        let len = bytes.len() as u64;
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1);
        (bytes, len)
    })
});

/// The first byte chooses a buffer. Each four after it are a region, a place in it, and a byte. The
/// regions are the rows' records, the heap, and the lane's counters.
pub fn heap(input: &[u8]) {
    let Some((&sample, edits)) = input.split_first() else { return };
    let (bytes, len) = &HEAPS[usize::from(sample) % 2];
    let word = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let [heads, versions, heap, fixed] = [88, 136, 168, 184].map(word);
    let regions = [versions..fixed, versions..fixed, heap..bytes.len(), heads..heads + 88];
    with_file(&bytes[..fixed], |path| {
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len(*len).and_then(|()| file.write_all_at(&bytes[heap..], heap as u64)).unwrap();
        for edit in edits.chunks_exact(4) {
            let region = &regions[usize::from(edit[0]) % regions.len()];
            let place = usize::from(u16::from_le_bytes([edit[1], edit[2]])) % region.len();
            file.write_all_at(&edit[3..], (region.start + place) as u64).unwrap();
        }
        let buffer = Buffer::attach(path)?;
        let mut sampler = buffer.sampler().seed(0).build()?;
        for _ in 0..2 {
            let _ = (
                buffer.read(),
                sampler.sample(4),
                sampler.lease(1, NOW).map(|lease| lease.view::<u32>(0, "action").map(drop)),
                buffer.stats(),
            );
            let _ = write_pictures(&buffer, 12);
        }
        Ok(())
    });
}

/// The input is the schema's JSON, under a header that is true to it.
pub fn schema(input: &[u8]) {
    let mut bytes = [&SAMPLES[0][0][..1024], input].concat();
    // Version 1 has no checksum to get past. The others are the file's size, the schema's and its end.
    for (at, size) in [(8, 1), (16, bytes.len() + 8), (56, input.len()), (88, bytes.len() + 8)] {
        bytes[at..at + 8].copy_from_slice(&(size as u64).to_ne_bytes());
    }
    bytes.extend([0; 8]);
    with_file(&bytes, |path| Buffer::attach(path).map(drop));
}

fn load(path: &Path) -> Result<()> {
    LoadOptions::new().inspect(path)?;
    LoadOptions::new().capacity(16).lanes(1).load(path, Location::Temporary)?.read()?;
    let buffer = stepring::load(path, Location::Temporary)?;
    if buffer.capacity() <= 32 { use_up(&buffer) } else { buffer.sample(2).map(drop) }
}

/// The first byte chooses a snapshot. Each three after it are a place and a byte. Places count
/// from the start of the manifest or of the file. Under the fuzzer, checksums are not compared.
pub fn snapshot(input: &[u8]) {
    let Some((&sample, edits)) = input.split_first() else { return };
    let mut bytes = SAMPLES[usize::from(sample) % 3][1].clone();
    let manifest = bytes.windows(2).position(|start| start == b"{\"").unwrap();
    for edit in edits.chunks_exact(3) {
        let place = usize::from(u16::from_le_bytes([edit[0], edit[1] >> 1]));
        let at = (if edit[1] & 1 == 0 { manifest + place % 2048 } else { place }) % bytes.len();
        bytes[at] = edit[2];
    }
    with_file(&bytes, load);
}

/// The input replaces the start of the pickle in a DI-engine file.
pub fn pickle(input: &[u8]) {
    let mut bytes = PICKLED.to_vec();
    assert!(bytes[PICKLE].starts_with(b"\x80\x04"));
    bytes[PICKLE].iter_mut().zip(input).for_each(|(old, new)| *old = *new);
    with_file(&bytes, load);
}

/// The input is a whole file.
pub fn importers(input: &[u8]) {
    with_file(input, load);
}
