//! NumPy's files: an archive, or a folder of archives and arrays.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};

use rand::prelude::*;
use stepring::Result;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{Target, damage, find, in_folder, load, sample_files};

const SEPARATOR: &[u8] = b"\n--\n";

/// An input that begins as a zip file does is one. Any other is a list of arrays, from which
/// archives with true checksums are made. Each has its path on a line, such as `steps.npz/obs.npy`
/// or `obs.npy`, its header on the next, and then its elements and [`SEPARATOR`].
pub const NPZ: Target = Target {
    name: "npz",
    seeds: || {
        let array = |key| {
            let header = "{'descr': '|u1', 'fortran_order': False, 'shape': (4,), }";
            format!("steps.npz/{key}.npy\n{header}\n\0\x01\0\x01").into_bytes()
        };
        let listed = ["obs", "action", "reward", "done"].map(array).join(SEPARATOR);
        [vec![listed], sample_files(b"PK").into_iter().take(3).collect()].concat()
    },
    damage: |input, random| match input.starts_with(b"PK") || random.random() {
        true => damage::in_place(input, random),
        false => damage::in_digits(input, random),
    },
    run,
};

fn run(input: &[u8]) -> Result<()> {
    let files = match input.starts_with(b"PK") {
        true => vec![("steps.npz".into(), input.to_vec())],
        false => files(input),
    };
    in_folder(|folder| {
        files.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
        load(&if let [(only, _)] = &files[..] { folder.join(only) } else { folder.into() }, input)
    })
}

fn files(mut list: &[u8]) -> Vec<(String, Vec<u8>)> {
    let (mut files, mut archives) = (Vec::new(), BTreeMap::new());
    while !list.is_empty() {
        let array = list.split_off(..find(list, SEPARATOR).unwrap_or(list.len())).unwrap();
        list = list.get(SEPARATOR.len()..).unwrap_or_default();
        let mut lines = array.splitn(3, |&byte| byte == b'\n');
        let [path, header, elements] = [(); 3].map(|()| lines.next().unwrap_or_default());
        let npy = [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header, elements];
        let path = String::from_utf8_lossy(path);
        let Some((file, member)) = path.split_once('/') else {
            files.push((file_name(&path), npy.concat()));
            continue;
        };
        let new = || ZipWriter::new(Cursor::new(Vec::new()));
        let archive = archives.entry(file_name(file)).or_insert_with(new);
        if archive.start_file(member, SimpleFileOptions::default()).is_ok() {
            archive.write_all(&npy.concat()).unwrap();
        }
    }
    files.extend(archives.into_iter().map(|(name, it)| (name, it.finish().unwrap().into_inner())));
    files
}

/// A name that can only be that of a file in the folder.
fn file_name(wanted: &str) -> String {
    let is_plain = |it: &char| it.is_ascii_alphanumeric() || "._-".contains(*it);
    let name: String = wanted.chars().filter(is_plain).take(99).collect();
    if name.trim_matches('.').is_empty() { "_".into() } else { name }
}
