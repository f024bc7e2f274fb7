//! Kernels for any processor, which are also the oracle of the tuned ones.

use bytemuck::{cast, cast_mut};
use wide::{u8x16, u32x8};

use super::kernels::{Block, Group, Kernels, REACH};

#[derive(Clone, Copy)]
pub(super) struct Portable;

/// The places of the bits that are set, from the lowest.
#[inline]
fn places(bits: impl Into<u64>) -> impl Iterator<Item = usize> {
    let mut bits = bits.into();
    std::iter::from_fn(move || {
        let place = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(place)
    })
}

impl Kernels for Portable {
    #[inline]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn differing_bytes(self, one: &Block, other: &Block) -> u64 {
        let (one, other): ([u8x16; 4], [u8x16; 4]) = (cast(*one), cast(*other));
        !(0..4)
            .map(|part| u64::from(one[part].simd_eq(other[part]).to_bitmask()) << (16 * part))
            .sum::<u64>()
    }

    #[inline]
    fn differing_words(self, one: &Group, other: &Group) -> u8 {
        !cast::<_, u32x8>(*one).simd_eq(cast::<_, u32x8>(*other)).to_bitmask() as u8
    }

    #[inline]
    fn pack(self, octet: [u8; 8], marks: u8) -> [u8; 8] {
        places(marks)
            .enumerate()
            .map(|(to, from)| u64::from(octet[from]) << (8 * to))
            .sum::<u64>()
            .to_le_bytes()
    }

    #[inline]
    fn pack_words(self, group: &Group, marks: u8) -> Group {
        let (words, mut packed) = (cast::<_, [u32; 8]>(*group), [0; 8]);
        packed.iter_mut().zip(places(marks)).for_each(|(to, from)| *to = words[from]);
        cast(packed)
    }

    #[inline]
    fn apply_bytes<const RUNS: bool>(self, values: &[u8; REACH], marks: u64, block: &mut Block) {
        if RUNS && marks == 0 {
            *block = block.map(|byte| byte ^ values[0]);
        } else if RUNS {
            let mut used = 0;
            for (place, byte) in block.iter_mut().enumerate() {
                used += (marks >> place & 1) as usize;
                *byte ^= values[used];
            }
        } else {
            places(marks).zip(&values[1..]).for_each(|(place, value)| block[place] ^= value);
        }
    }

    #[inline]
    fn apply_words(self, values: &Group, marks: u8, group: &mut Group) {
        let (values, words) = (cast::<_, [u32; 8]>(*values), cast_mut::<_, [[u8; 4]; 8]>(group));
        for (place, value) in places(marks).zip(&values[marks.count_zeros() as usize..]) {
            words[place] = (u32::from_ne_bytes(words[place]) ^ value).to_ne_bytes();
        }
    }
}
