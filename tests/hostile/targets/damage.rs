//! Small changes that often keep an input's form, and so reach the checks on its values.

use rand::prelude::*;

use super::Random;

/// A number near 0, near a power of two, or near the largest.
pub fn number(random: &mut Random) -> u64 {
    let (small, power) = (random.random_range(0..140), 1_u64 << random.random_range(0..64));
    let limit = *[1_u64 << 31, 1 << 32, 1 << 46, 1 << 62, 1 << 63].choose(random).unwrap();
    let near = limit.wrapping_sub(small);
    *[0, small % 4, small, small, power, power - 1, near, !small].choose(random).unwrap()
}

/// A place in `bytes`, which may not be empty. Runs of zeros are mostly padding, so it shuns them.
pub fn place(bytes: &[u8], random: &mut Random) -> usize {
    let places = [(); 6].map(|()| random.random_range(..bytes.len()));
    let is_used = |&at: &usize| bytes[at.saturating_sub(3)..=at].iter().any(|&byte| byte != 0);
    places.into_iter().find(is_used).unwrap_or(places[0])
}

/// Overwrites a few bytes, and moves none.
pub fn in_place(bytes: &mut [u8], random: &mut Random) {
    if bytes.is_empty() {
        return;
    }
    let (at, from) = (place(bytes, random), place(bytes, random));
    let new = match random.random_range(0..6) {
        0 => vec![bytes[at] ^ 1 << random.random_range(0..8)],
        1 => vec![bytes[at].wrapping_add_signed(*[-1, 1].choose(random).unwrap())],
        2 => bytes[from..].iter().copied().take(8).collect(),
        _ => number(random).to_le_bytes()[..1 << random.random_range(0..4)].to_vec(),
    };
    bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = new);
}

/// Replaces a decimal number with another, or with one nearby.
pub fn in_digits(text: &mut Vec<u8>, random: &mut Random) {
    let is_digit = |at: usize| text.get(at).is_some_and(u8::is_ascii_digit);
    let starts = (1..text.len()).filter(|&at| is_digit(at) && !is_digit(at - 1));
    let Some(start) = starts.choose(random) else { return };
    let end = (start..).find(|&at| !is_digit(at)).unwrap();
    let new = match str::from_utf8(&text[start..end]).unwrap().parse::<u64>() {
        Ok(old) if random.random() => old.wrapping_add_signed(random.random_range(-3..=3)),
        _ => number(random),
    };
    text.splice(start..end, new.to_string().into_bytes());
}
