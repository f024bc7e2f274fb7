//! Weaving equal arrays into one, and taking them apart again.
//!
//! Frames are joined along an inner axis this way, and the planes of an image become its pixels.

use std::array;

use fearless_simd::{Level, dispatch};

use crate::Field;

/// How `parts` arrays of equal length are woven: the woven array takes `piece` bytes of each in turn.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interleaving {
    pub parts: usize,
    pub piece: usize,
}

/// Calls `$fixed` with the sizes as constants if they are usual ones, which lets the compiler
/// vectorise it, and `$any` otherwise.
macro_rules! with_constants {
    ($how:expr, $fixed:ident, $any:ident, $from:expr, $to:expr) => {
        match ($how.parts, $how.piece) {
            (2, 1) => $fixed::<2, 1>($from, $to),
            (3, 1) => $fixed::<3, 1>($from, $to),
            (4, 1) => $fixed::<4, 1>($from, $to),
            (2, 3) => $fixed::<2, 3>($from, $to),
            (3, 3) => $fixed::<3, 3>($from, $to),
            (4, 3) => $fixed::<4, 3>($from, $to),
            (2, 4) => $fixed::<2, 4>($from, $to),
            (3, 4) => $fixed::<3, 4>($from, $to),
            (4, 4) => $fixed::<4, 4>($from, $to),
            // A constant piece at least saves a call of `memcpy` for each.
            (parts, 1) => $any(parts, 1, $from, $to),
            (parts, 2) => $any(parts, 2, $from, $to),
            (parts, 3) => $any(parts, 3, $from, $to),
            (parts, 4) => $any(parts, 4, $from, $to),
            (parts, piece) => $any(parts, piece, $from, $to),
        }
    };
}

impl Interleaving {
    /// How a field's stacks are woven. None if their frames lie end to end.
    pub fn of(field: &Field) -> Option<Self> {
        let piece = field.shape[field.join_axis?..].iter().product::<usize>() * field.dtype.size();
        (piece < field.width()).then_some(Self { parts: field.stack, piece })
    }

    /// Fills `woven` from the parts, which lie end to end in `separate`. Both have one length,
    /// which is not 0.
    pub fn join(self, separate: &[u8], woven: &mut [u8]) {
        // Code for the first x86-64 processors cannot shuffle bytes, and is ten times slower here.
        dispatch!(Level::new(), _ => with_constants!(self, join_fixed, join_any, separate, woven));
    }

    /// The inverse of [`Self::join`].
    pub fn split(self, woven: &[u8], separate: &mut [u8]) {
        dispatch!(Level::new(), _ => with_constants!(self, split_fixed, split_any, woven, separate));
    }
}

#[inline(always)]
fn join_fixed<const PARTS: usize, const PIECE: usize>(separate: &[u8], woven: &mut [u8]) {
    let groups = woven.as_chunks_mut::<PIECE>().0.as_chunks_mut::<PARTS>().0;
    let (pieces, len) = (separate.as_chunks::<PIECE>().0, groups.len());
    let parts: [_; PARTS] = array::from_fn(|part| &pieces[part * len..][..len]);
    for at in 0..len {
        for part in 0..PARTS {
            groups[at][part] = parts[part][at];
        }
    }
}

#[inline(always)]
fn split_fixed<const PARTS: usize, const PIECE: usize>(woven: &[u8], separate: &mut [u8]) {
    let groups = woven.as_chunks::<PIECE>().0.as_chunks::<PARTS>().0;
    let (mut rest, len) = (separate.as_chunks_mut::<PIECE>().0, groups.len());
    let parts: [_; PARTS] = array::from_fn(|_| {
        let part;
        (part, rest) = std::mem::take(&mut rest).split_at_mut(len);
        part
    });
    for at in 0..len {
        for part in 0..PARTS {
            parts[part][at] = groups[at][part];
        }
    }
}

#[inline(always)]
fn join_any(parts: usize, piece: usize, separate: &[u8], woven: &mut [u8]) {
    for (at, part) in separate.chunks_exact(separate.len() / parts).enumerate() {
        for (group, own) in woven.chunks_exact_mut(parts * piece).zip(part.chunks_exact(piece)) {
            group[at * piece..][..piece].copy_from_slice(own);
        }
    }
}

#[inline(always)]
fn split_any(parts: usize, piece: usize, woven: &[u8], separate: &mut [u8]) {
    for (at, part) in separate.chunks_exact_mut(woven.len() / parts).enumerate() {
        for (group, own) in woven.chunks_exact(parts * piece).zip(part.chunks_exact_mut(piece)) {
            own.copy_from_slice(&group[at * piece..][..piece]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_goes_to_its_place_and_back() {
        for (parts, piece) in (1..=5).flat_map(|parts| (1..=6).map(move |piece| (parts, piece))) {
            let (how, groups) = (Interleaving { parts, piece }, 77);
            let separate: Vec<_> = (0..groups * parts * piece).map(|at| (at % 251) as u8).collect();
            let (mut woven, mut back) = (vec![0; separate.len()], vec![0; separate.len()]);
            how.join(&separate, &mut woven);
            for (at, &byte) in woven.iter().enumerate() {
                let (group, part) = (at / piece / parts, at / piece % parts);
                assert_eq!(byte, separate[(part * groups + group) * piece + at % piece]);
            }
            how.split(&woven, &mut back);
            assert_eq!(back, separate);
        }
    }
}
