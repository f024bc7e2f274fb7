//! The manifests and the rows of snapshots and recordings.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use rand::prelude::*;
use serde_json::{Value, json};
use stepring::{Buffer, Result, SaveOptions};

use super::buffers::{self, SAMPLES};
use super::{Target, damage, find, hdf5, in_folder, load};

/// The input has up to three lines and then a zero. Each line is the manifest of a file, without
/// its checksums, and several files make a recording. The byte after the zero chooses the buffer
/// whose rows they have. Each four after that are a column, a place in it, and a byte.
pub const SNAPSHOT: Target = Target {
    name: "snapshot",
    seeds,
    damage: |input, random| match random.random_range(0..8) {
        0 => input.extend(random.random::<[u8; 4]>()),
        1 => input.extend([random.random(), random.random(), 0, damage::number(random) as u8]),
        _ => damage::in_digits(input, random),
    },
    run,
};

/// Every sample's manifest takes so many bytes, which leaves room for a longer one.
const MANIFEST_BYTES: usize = 6000;

struct Sample {
    /// With marks in place of HDF5's checksums.
    file: Vec<u8>,
    manifest: Value,
    manifest_at: usize,
    checksum_at: usize,
    /// The columns whose bytes the file has only once, and so can be found.
    columns: Vec<(String, Range<usize>)>,
}

static FILES: LazyLock<[Sample; SAMPLES]> = LazyLock::new(|| buffers::samples(Sample::new));

impl Sample {
    fn new(buffer: &Buffer, path: &Path) -> Self {
        let path = path.with_extension("h5");
        let read = |name: &str| {
            let file = rust_hdf5::H5File::options().no_locking().open(&path).unwrap();
            file.dataset(name).unwrap().read_raw_bytes().unwrap()
        };
        let save = |room| {
            let metadata = json!({ "room": " ".repeat(room) });
            SaveOptions::new().save_with_metadata(buffer, &path, &metadata).unwrap();
            read("source/manifest")
        };
        let json = save(MANIFEST_BYTES - save(0).len());
        let file = hdf5::marked(fs::read(&path).unwrap());
        let manifest: Value = serde_json::from_slice(&json).unwrap();
        let locate = |name: &String| {
            let bytes = Some(read(name)).filter(|it| !it.is_empty())?;
            let at = find(&file, &bytes).filter(|at| find(&file[at + 1..], &bytes).is_none())?;
            Some((name.clone(), at..at + bytes.len()))
        };
        let columns = manifest["crc32"].as_object().unwrap().keys().filter_map(locate).collect();
        let checksum_at = find(&file, &u64::from(crc32fast::hash(&json)).to_le_bytes()).unwrap();
        Self { manifest_at: find(&file, &json).unwrap(), checksum_at, file, manifest, columns }
    }

    /// The file with this manifest and these edits, and with true checksums.
    fn changed(&self, manifest: &[u8], edits: &[u8]) -> Vec<u8> {
        let (mut file, mut checksums) = (self.file.clone(), self.manifest["crc32"].clone());
        for edit in edits.chunks_exact(4) {
            let (name, column) = &self.columns[usize::from(edit[0]) % self.columns.len()];
            let place = usize::from(u16::from_le_bytes([edit[1], edit[2]])) % column.len();
            file[column.start + place] = edit[3];
            checksums[name] = crc32fast::hash(&file[column.clone()]).into();
        }
        let mut json = format!("{{\"crc32\":{checksums},").into_bytes();
        json.extend(manifest.iter().skip(1));
        json.resize(MANIFEST_BYTES, b' ');
        file[self.manifest_at..][..MANIFEST_BYTES].copy_from_slice(&json);
        file[self.checksum_at..][..4].copy_from_slice(&crc32fast::hash(&json).to_le_bytes());
        hdf5::sealed(file)
    }
}

/// A manifest whose rows have numbers that are higher by `shift(rows)`.
fn moved(manifest: &Value, shift: impl Fn(u64) -> u64) -> Value {
    let mut manifest = manifest.clone();
    for lane in manifest["lanes"].as_array_mut().unwrap() {
        let shift = shift(lane["end"].as_u64().unwrap() - lane["first"].as_u64().unwrap());
        let shift = |word: &mut Value| *word = (word.as_u64().unwrap() + shift).into();
        ["start", "first", "end"].into_iter().for_each(|key| shift(&mut lane[key]));
    }
    manifest
}

/// For each sample, its snapshot, one whose rows have very high numbers, and a recording.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (choice, sample) in FILES.iter().enumerate() {
        let mut own = sample.manifest.clone();
        own.as_object_mut().unwrap().remove("crc32");
        (own["origin"], own["metadata"]) = (1.into(), json!({}));
        let branch = json!({ "id": 1, "parent_steps": [] });
        own["lineage"] = json!({ "origin": 1, "began_at": 2.5, "branches": [branch] });
        let (mut first, mut second) = (own.clone(), moved(&own, |rows| rows));
        let lanes = own["lanes"].as_array().unwrap().len();
        for (at, lane) in second["lanes"].as_array_mut().unwrap().iter_mut().enumerate() {
            let count = |key| own["lanes"][at][key].as_u64().unwrap();
            lane["steps_written"] = (count("steps_written") + count("steps")).into();
        }
        first["recording"] =
            json!({ "incarnation": 1, "steps": 9, "missed": 0, "continues": vec![false; lanes] });
        second["recording"] = json!({
            "incarnation": 1, "steps": 18, "missed": 0, "continues": vec![true; lanes],
            "late_ends": { "0": 2 }, "late_disabled": [{ "first": 0, "runs": [[2, 125]] }],
        });
        let high = moved(&own, |_| (1 << 46) - 200);
        for text in [own.to_string(), high.to_string(), format!("{first}\n{second}")] {
            seeds.push([text.as_bytes(), &[0, choice as u8]].concat());
        }
    }
    seeds
}

fn run(input: &[u8]) -> Result<()> {
    let (text, rest) = input.split_at(find(input, &[0]).unwrap_or(input.len()));
    let sample = &FILES[usize::from(*rest.get(1).unwrap_or(&0)) % SAMPLES];
    in_folder(|folder| {
        let mut paths = Vec::new();
        for (number, manifest) in (1..=3).zip(text.split(|&byte| byte == b'\n')) {
            let path = folder.join(format!("part-{number:06}.h5"));
            fs::write(&path, sample.changed(manifest, rest.get(2..).unwrap_or_default())).unwrap();
            paths.push(path);
        }
        load(if let [only] = &paths[..] { only } else { folder }, input)
    })
}
