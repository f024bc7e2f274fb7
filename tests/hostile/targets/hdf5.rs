//! HDF5 files of any layout, and the checksums that the newer ones have on their own structures.
//!
//! An input has [`MARK`] and one more byte in place of each checksum, so that a structure is still
//! read after it has been changed.

use std::ops::Range;

use rust_hdf5::format::checksum::checksum_metadata;

use super::{Target, damage, load, sample_files, with_file};

const MARK: &[u8] = b"Sum";
/// How the structures begin that have a checksum.
const SIGNATURES: [&[u8; 4]; 17] = [
    b"\x89HDF", b"OHDR", b"OCHK", b"BTHD", b"BTIN", b"BTLF", b"FAHD", b"FADB", b"EAHD", b"EAIB",
    b"EASB", b"EADB", b"FRHP", b"FHIB", b"FHDB", b"SMTB", b"SMLI",
];

/// The input is a whole file.
pub const IMPORTERS: Target = Target {
    name: "importers",
    seeds: || sample_files(b"\x89HDF").into_iter().map(marked).collect(),
    damage: |input, random| damage::in_place(input, random),
    run: |input| with_file(&sealed(input.to_vec()), |path| load(path, input)),
};

fn is_signature(bytes: &[u8]) -> bool {
    SIGNATURES.iter().any(|it| *it == bytes)
}

/// The checksum for the place `at` of the structure at `start`. It covers the bytes before it or,
/// in a heap's direct block, all 2 to the `power` bytes with zeros in its own place.
fn checksum(file: &[u8], Range { start, end: at }: Range<usize>, power: u8) -> Option<[u8; 4]> {
    if power == 0 {
        return Some(checksum_metadata(&file[start..at]).to_le_bytes());
    }
    let mut block = file[start..].get(..1_usize.checked_shl(power.into())?)?.to_vec();
    block.get_mut(at - start..at - start + 4)?.fill(0);
    Some(checksum_metadata(&block).to_le_bytes())
}

/// The input that stands for `file`.
pub fn marked(mut file: Vec<u8>) -> Vec<u8> {
    let mut starts: Vec<_> =
        (0..file.len() - 4).filter(|&at| is_signature(&file[at..at + 4])).collect();
    starts.push(file.len());
    for pair in starts.windows(2) {
        let (start, is_block) = (pair[0], file[pair[0]..].starts_with(b"FHDB"));
        let (places, powers) = if is_block { (14..22, 9..13) } else { (8..4096, 0..1) };
        let places = start + places.start..(start + places.end).min(pair[1] - 3);
        let mut guesses = places.flat_map(|at| powers.clone().map(move |power| (at, power)));
        let is_right = |&(at, power): &(usize, u8)| {
            let stated = &file[at..at + 4];
            stated[..2] != [0; 2]
                && checksum(&file, start..at, power).is_some_and(|it| it == stated)
        };
        if let Some((at, power)) = guesses.find(is_right) {
            file[at..at + 4].copy_from_slice(&[MARK, &[power]].concat());
        }
    }
    file
}

/// The file that `input` stands for.
pub fn sealed(mut input: Vec<u8>) -> Vec<u8> {
    let mut searched = 0;
    for at in 0..input.len().saturating_sub(3) {
        if input[at] != MARK[0] || at < searched || !input[at..].starts_with(MARK) {
            continue;
        }
        let start = input[searched..at].windows(4).rposition(is_signature);
        if let Some(sum) = start.and_then(|it| checksum(&input, searched + it..at, input[at + 3])) {
            input[at..at + 4].copy_from_slice(&sum);
        }
        searched = at + 4;
    }
    input
}
