//! A buffer's own file: its header, counters and rows, and the JSON that describes it.

use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use rand::prelude::*;
use stepring::{Buffer, Result};

use super::buffers::{self, SAMPLES};
use super::{Target, damage, unpacked, with_file};

// The offsets of the header's words, as `docs/design.md` has them.
const VERSION: usize = 8;
const FILE_BYTES: usize = 16;
const SCHEMA_BYTES: usize = 56;
const FIELD_TABLE: usize = 80;
pub const HEADS: usize = 88;
pub const VERSIONS: usize = 136;
const FEATURE_BYTES: usize = 160;
pub const HEAP: usize = 168;
pub const FIXED_BYTES: usize = 184;
const CHECKSUM: usize = 200;
const TRAILER: usize = 320;
const TEXT: usize = 1024;

/// What is added to the room for a sample's JSON.
const ROOM: usize = 4096;
const PROVENANCE: &str = r#"{"lineage":{"origin":1,"began_at":2.5,"branches":[{"id":1,"parent_steps":[]},{"id":2,"parent_steps":[5,6],"parent_rows":[7,8],"moved_steps":[3,4]}]},"metadata":{"a":1}}"#;

static FILES: LazyLock<[Vec<u8>; SAMPLES]> =
    LazyLock::new(|| buffers::samples(|_, path| fs::read(path).unwrap()));
static FIRST_RELEASE: LazyLock<Vec<u8>> =
    LazyLock::new(|| unpacked(include_bytes!("../../stored/v1/buffer.gz")));
/// The choices from this one on are of the first release's buffer, which opening migrates.
const FIRST_RELEASE_CHOICE: u8 = 224;

/// The first byte chooses a buffer and its use. Each eleven after it are a region, a place in it,
/// and a word. If the region's byte has its top bit set, the word is added to the one that is there.
pub const SEGMENT: Target = Target {
    name: "segment",
    seeds: || (0..6 * SAMPLES as u8).chain([FIRST_RELEASE_CHOICE]).map(|it| vec![it]).collect(),
    damage: |input, random| {
        input.resize(input.len().saturating_sub(1) / 11 * 11 + 1, 0);
        let region: u8 = random.random();
        let step = random.random_range(-9..=9_i64) << [0, 0, 8, 16, 32].choose(random).unwrap();
        let is_added = region >= 128 && random.random_bool(0.8);
        input.extend([region, random.random(), random.random()]);
        input.extend(if is_added { step as u64 } else { damage::number(random) }.to_ne_bytes());
    },
    run: |input| {
        let (&choice, edits) = input.split_first().unwrap_or((&0, &[]));
        let mut bytes = match choice {
            FIRST_RELEASE_CHOICE.. => FIRST_RELEASE.clone(),
            _ => FILES[usize::from(choice) % SAMPLES].clone(),
        };
        let regions = regions(&bytes);
        for edit in edits.chunks_exact(11) {
            let region = &regions[usize::from(edit[0] % 128) % regions.len()];
            let place = usize::from(u16::from_le_bytes([edit[1], edit[2]])) % (region.len() / 8);
            let at = region.start + 8 * place;
            let old = if edit[0] < 128 { 0 } else { word(&bytes, at) };
            set(&mut bytes, at, old.wrapping_add(word(edit, 3)));
        }
        attach(bytes, choice)
    },
};

/// The first byte chooses a buffer and its use. The lines after it replace its trailer, its schema,
/// its features and its queue's unit, while its rows stay as they are.
pub const SCHEMA: Target = Target {
    name: "schema",
    seeds: || {
        let seed = |choice: u8| {
            let file = &FILES[usize::from(choice) % SAMPLES];
            let (schema, rest) = file[TEXT..].split_at(word(file, SCHEMA_BYTES));
            let features = &rest[..word(file, FEATURE_BYTES)];
            [&[choice], PROVENANCE.as_bytes(), b"\n", schema, b"\n", features].concat()
        };
        (0..6 * SAMPLES as u8).map(seed).collect()
    },
    damage: damage::in_digits,
    run: |input| {
        let (&choice, text) = input.split_first().unwrap_or((&0, &[]));
        let mut lines = text[..text.len().min(ROOM)].splitn(3, |&byte| byte == b'\n');
        let [trailer, schema, features] = [(); 3].map(|()| lines.next().unwrap_or_default());
        let mut bytes = with_room(&FILES[usize::from(choice) % SAMPLES]);
        bytes[TEXT..][..schema.len() + features.len()]
            .copy_from_slice(&[schema, features].concat());
        set(&mut bytes, SCHEMA_BYTES, schema.len());
        set(&mut bytes, FEATURE_BYTES, features.len());
        set(&mut bytes, TRAILER, trailer.len());
        bytes.extend(trailer);
        attach(bytes, choice)
    },
};

pub fn word(bytes: &[u8], at: usize) -> usize {
    usize::from_ne_bytes(bytes[at..at + 8].try_into().unwrap())
}

fn set(bytes: &mut [u8], at: usize, word: usize) {
    bytes[at..at + 8].copy_from_slice(&word.to_ne_bytes());
}

/// The parts of a file that are worth damaging. Those with the most checks come twice.
fn regions(bytes: &[u8]) -> [Range<usize>; 12] {
    let [fields, heads, ledgers, readers, flags, places, versions] =
        [FIELD_TABLE, HEADS, 96, 104, 112, 120, VERSIONS].map(|at| word(bytes, at));
    [
        VERSION..CHECKSUM,
        256..400,
        400..1000,
        fields..heads,
        heads..ledgers,
        heads..ledgers,
        ledgers..readers,
        readers..readers + 256,
        flags..places,
        places..versions,
        places..versions,
        versions..bytes.len().min(versions + 4096),
    ]
}

/// The same buffer, with [`ROOM`] more bytes before the table of its fields.
fn with_room(file: &[u8]) -> Vec<u8> {
    let mut bytes = file.to_vec();
    let fields = (word(file, FIELD_TABLE)..word(file, HEADS)).step_by(16);
    let offsets = (FIELD_TABLE..=VERSIONS).step_by(8).chain([FILE_BYTES, HEAP, FIXED_BYTES]);
    for at in offsets.chain(fields).filter(|&at| word(file, at) != 0) {
        set(&mut bytes, at, word(file, at) + ROOM);
    }
    [&bytes[..TEXT], &[0; ROOM], &bytes[TEXT..]].concat()
}

/// Gives the header a true checksum, and then opens and uses the buffer.
fn attach(mut bytes: Vec<u8>, choice: u8) -> Result<()> {
    set(&mut bytes, CHECKSUM, 0);
    let description = bytes.get(TEXT..word(&bytes, HEADS)).unwrap_or_default();
    let checksum = crc32fast::hash(&[&bytes[..CHECKSUM + 8], description].concat());
    set(&mut bytes, CHECKSUM, checksum as usize);
    with_file(&bytes, |path| {
        let (buffer, choice) = (Buffer::attach(path)?, choice / SAMPLES as u8);
        // Saving takes as long as all the rest.
        if choice % 6 == 0 {
            let _ = buffer.save(path.with_extension("h5"));
        }
        buffers::use_up(&buffer, choice);
        Ok(())
    })
}
