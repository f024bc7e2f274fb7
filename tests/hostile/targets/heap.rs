//! The records and the bytes of compressed and varying values.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use rand::prelude::*;
use stepring::{Buffer, Location, Result};

use super::buffers::{NOW, picture_schema, write_pictures};
use super::{Target, segment, with_file};

/// The first byte chooses a buffer. Each four after it are a region, a place in it, and a byte. The
/// regions are the rows' records, the heap, and the lane's counters.
pub const HEAP: Target = Target {
    name: "heap",
    seeds: || vec![vec![0], vec![1]],
    damage: |input, random| input.extend(random.random::<[u8; 4]>()),
    run,
};

/// The bytes of two buffers whose heaps have wrapped, one of them bounded, without their holes.
static HEAPS: LazyLock<[(Vec<u8>, u64); 2]> = LazyLock::new(|| {
    let options = Buffer::options(&picture_schema(), 60);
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

fn run(input: &[u8]) -> Result<()> {
    let (&sample, edits) = input.split_first().unwrap_or((&0, &[]));
    let (bytes, len) = &HEAPS[usize::from(sample) % 2];
    let words = [segment::HEADS, segment::VERSIONS, segment::HEAP, segment::FIXED_BYTES];
    let [heads, versions, heap, fixed] = words.map(|at| segment::word(bytes, at));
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
    })
}
