//! The header of a `.npy` array: a Python dict that is JSON but for its punctuation.
//!
//! The crates for this format parse it with `pest`, which needs a C compiler to build.

use serde::Deserialize;

use super::bytes::MemberBytes;
use crate::{DType, Error, Result};

pub(super) const SIGNATURE: &[u8] = b"\x93NUMPY";
/// NumPy itself refuses far shorter ones.
const MOST_BYTES: u32 = 1 << 20;

#[derive(Deserialize)]
pub(super) struct Header {
    /// NumPy's code for the type, such as `<f4`. Of records, a list of their fields.
    pub descr: serde_json::Value,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
}

/// The header, and where the elements begin. None for a type whose description is more than JSON.
pub(super) fn read(bytes: &mut MemberBytes) -> Result<(Option<Header>, u64)> {
    let mut start = [0; 12];
    bytes.read(0, &mut start)?;
    let (length, offset) = match (start.starts_with(SIGNATURE), &start[6..]) {
        (true, &[1, _, a, b, ..]) => (u32::from_le_bytes([a, b, 0, 0]), 10),
        (true, &[2 | 3, _, a, b, c, d]) => (u32::from_le_bytes([a, b, c, d]), 12),
        (true, &[version @ 4..=9, 0, ..]) => {
            let needs = format!("version {version} of NumPy's format");
            return Err(Error::Newer { what: bytes.extent.label.clone(), needs });
        }
        _ => return Err(bytes.damaged("it does not begin as a NumPy array does")),
    };
    let mut text = vec![0; length.min(MOST_BYTES) as usize];
    bytes.read(offset, &mut text)?;
    let mut json = String::from_utf8_lossy(&text).into_owned();
    json.retain(|it| !it.is_whitespace());
    // Python 2 wrote an `L` after a long integer.
    let spellings = [
        ("'", "\""),
        ("L,", ","),
        ("L)", ")"),
        ("(", "["),
        (")", "]"),
        (",]", "]"),
        (",}", "}"),
        ("True", "true"),
        ("False", "false"),
    ];
    let json = spellings.iter().fold(json, |json, (from, to)| json.replace(from, to));
    match serde_json::from_str(&json) {
        Err(error) if !json.contains("\"descr\":[") => Err(bytes.damaged(error)),
        header => Ok((header.ok(), offset + u64::from(length))),
    }
}

/// The header of an array in this machine's byte order. Text has `characters` in each element.
pub(super) fn write(dtype: DType, characters: usize, shape: &[usize]) -> Vec<u8> {
    let code = match dtype {
        DType::Str => format!("U{characters}"),
        DType::Bytes(width) => format!("S{width}"),
        other => format!("{}{}", &other.to_string()[..1], other.size()),
    };
    let order = if cfg!(target_endian = "little") { '<' } else { '>' };
    let shape: String = shape.iter().map(|axis| format!("{axis}, ")).collect();
    let dict = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape})}}");
    // The elements begin at a multiple of 64 bytes.
    let length = (10 + dict.len() + 1).next_multiple_of(64) - 10;
    let text = format!("{dict:width$}\n", width = length - 1);
    [SIGNATURE, &[1, 0], &(length as u16).to_le_bytes(), text.as_bytes()].concat()
}
