//! Pickles, alone and inside the file of DI-engine.

use std::ops::Range;

use super::{Target, damage, find, load, with_file};

const DING_FILE: &[u8] = include_bytes!("../../files/ding_deque_numpy_per.hkl");
/// Where that file has the pickle of its steps.
const DING_PICKLE: Range<usize> = 8225..8225 + 3548;
/// A dict with a list for each of `obs`, `action`, `reward` and `done`.
const LISTS: &[u8] = b"\x80\x04}(\x8c\x03obs](K\x01K\x02e\x8c\x06action](K\x03K\x04e\
    \x8c\x06reward](K\x05K\x06e\x8c\x04done](\x89\x88eu.";

/// The input is a pickle. That of a deque replaces the one in a DI-engine file, and any other is a
/// file by itself.
pub const PICKLE: Target = Target {
    name: "pickle",
    seeds: || vec![DING_FILE[DING_PICKLE].to_vec(), LISTS.to_vec()],
    damage: |input, random| damage::in_place(input, random),
    run: |input| {
        if find(&input[..input.len().min(40)], b"deque").is_none() {
            return with_file(input, |path| load(path, input));
        }
        let mut file = DING_FILE.to_vec();
        file[DING_PICKLE].iter_mut().zip(input).for_each(|(old, new)| *old = *new);
        with_file(&file, |path| load(path, input))
    },
};
