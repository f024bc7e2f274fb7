//! Kernels for x86-64 processors with AVX2, and one that is faster with AVX-512. They move bytes with shuffles and have no branches.
//!
//! Memory is reached only through arrays, so the one thing that `unsafe` asserts here is that the
//! processor has the instructions.
#![allow(unsafe_code, reason = "uses instructions that not every x86-64 has")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::kernels::{Block, Group, Kernels, REACH};

/// Proof that this processor has AVX2 and its companions, and with `AVX512` also the parts of
/// AVX-512 that work on bytes.
#[derive(Clone, Copy)]
pub(super) struct X86<const AVX512: bool>(());

impl<const AVX512: bool> X86<AVX512> {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        macro_rules! has {
            ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        let found = has!("avx2", "bmi1", "bmi2", "popcnt")
            && (!AVX512
                || has!(
                    "avx512bw",
                    "avx512vbmi",
                    "avx512vbmi2",
                    "avx512bitalg",
                    "avx512vpopcntdq"
                ));
        found.then_some(Self(()))
    }
}

impl<const AVX512: bool> Kernels for X86<AVX512> {
    #[inline(always)]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        #[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,avx512bitalg,avx512vpopcntdq")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where `detect` found these instructions.
        unsafe { if AVX512 { with_avx512(work) } else { with_avx2(work) } }
    }

    #[inline(always)]
    fn differing_bytes(self, one: &Block, other: &Block) -> u64 {
        if AVX512 {
            // SAFETY: with `AVX512`, `self` exists only where `detect` found AVX512BW.
            return unsafe { _mm512_cmpneq_epi8_mask(cast(*one), cast(*other)) };
        }
        let (one, other): ([__m256i; 2], [__m256i; 2]) = (cast(*one), cast(*other));
        // SAFETY: `self` exists only where `detect` found AVX2.
        !cast::<_, u64>(unsafe {
            [
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(one[0], other[0])),
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(one[1], other[1])),
            ]
        })
    }

    #[inline(always)]
    fn differing_words(self, one: &Group, other: &Group) -> u8 {
        // SAFETY: `self` exists only where `detect` found AVX2.
        !unsafe { _mm256_movemask_ps(cast(_mm256_cmpeq_epi32(cast(*one), cast(*other)))) } as u8
    }

    #[inline(always)]
    fn pack(self, octet: [u8; 8], marks: u8) -> [u8; 8] {
        // SAFETY: `self` exists only where `detect` found AVX2.
        unsafe { shuffle_bytes(octet, SHUFFLES.pack[usize::from(marks)]) }
    }

    #[inline(always)]
    fn pack_words(self, group: &Group, marks: u8) -> Group {
        // SAFETY: `self` exists only where `detect` found AVX2.
        cast(unsafe { shuffle_words(group, SHUFFLES.pack[usize::from(marks)]) })
    }

    #[inline(always)]
    fn apply_bytes<const RUNS: bool>(self, values: &[u8; REACH], marks: u64, block: &mut Block) {
        // SAFETY: `self` exists only where `detect` found AVX2, and with `AVX512` the rest.
        unsafe {
            if AVX512 {
                apply_bytes_avx512::<RUNS>(values, marks, block)
            } else {
                apply_bytes::<RUNS>(values, marks, block)
            }
        }
    }

    #[inline(always)]
    fn apply_words(self, values: &Group, marks: u8, group: &mut Group) {
        let places = SHUFFLES.unpack[usize::from(marks)];
        // SAFETY: `self` exists only where `detect` found AVX2.
        *group = cast(unsafe { _mm256_xor_si256(cast(*group), shuffle_words(values, places)) });
    }
}

/// For each byte of marks, the place among eight that each item of a result is taken from. A
/// negative place gives zero.
struct Shuffles {
    pack: [[i8; 8]; 256],
    /// Spreads the last items to the marked places.
    unpack: [[i8; 8]; 256],
}

static SHUFFLES: Shuffles = {
    let blank = [[-1; 8]; 256];
    let mut shuffles = Shuffles { pack: blank, unpack: blank };
    let mut index = 0_usize;
    while index < 256 * 8 {
        let (marks, place) = (index / 8, index % 8);
        if marks >> place & 1 == 1 {
            let rank = (marks % (1 << place)).count_ones();
            shuffles.pack[marks][rank as usize] = place as i8;
            shuffles.unpack[marks][place] = (8 - marks.count_ones() + rank) as i8;
        }
        index += 1;
    }
    shuffles
};

#[inline]
#[target_feature(enable = "avx2")]
fn shuffle_bytes(octet: [u8; 8], places: [i8; 8]) -> [u8; 8] {
    cast(_mm_cvtsi128_si64(_mm_shuffle_epi8(
        _mm_cvtsi64_si128(cast(octet)),
        _mm_cvtsi64_si128(cast(places)),
    )))
}

#[inline]
#[target_feature(enable = "avx2")]
fn shuffle_words(group: &Group, places: [i8; 8]) -> __m256i {
    let places = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast(places)));
    _mm256_andnot_si256(
        _mm256_srai_epi32::<31>(places),
        _mm256_permutevar8x32_epi32(cast(*group), places),
    )
}

/// A shuffle reaches 16 bytes. So each 16 bytes of the block load their own values, beginning with
/// that of their first byte, and each later byte's place among them is the count of marks since.
#[inline]
#[target_feature(enable = "avx2")]
fn apply_bytes<const RUNS: bool>(values: &[u8; REACH], marks: u64, block: &mut Block) {
    const EVERY_BYTE: i64 = 0x0101_0101_0101_0101;
    const NOTHING: i64 = -1;
    let values_from = |byte: usize| -> __m128i {
        let first = (marks << (63 - byte)).count_ones() as usize;
        cast::<[u8; 16], _>(values[first..].as_chunks().0[0])
    };
    let all_marks = _mm256_set1_epi64x(marks as i64);
    let own_bit = _mm256_set1_epi64x(cast([1_u8, 2, 4, 8, 16, 32, 64, 128]));
    let after_first = _mm256_setr_epi64x(EVERY_BYTE << 8, EVERY_BYTE, EVERY_BYTE << 8, EVERY_BYTE);
    let first_octet_total = _mm256_setr_epi64x(NOTHING, 7 * EVERY_BYTE, NOTHING, 7 * EVERY_BYTE);

    for (half, bytes) in block.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let octet = |index: i64| (4 * half as i64 + index) * EVERY_BYTE;
        let octet_marks = _mm256_shuffle_epi8(
            all_marks,
            _mm256_setr_epi64x(octet(0), octet(1), octet(2), octet(3)),
        );
        let marked = _mm256_cmpeq_epi8(_mm256_and_si256(octet_marks, own_bit), own_bit);

        let mut places = _mm256_and_si256(marked, after_first);
        places = _mm256_add_epi8(places, _mm256_slli_epi64::<8>(places));
        places = _mm256_add_epi8(places, _mm256_slli_epi64::<16>(places));
        places = _mm256_add_epi8(places, _mm256_slli_epi64::<32>(places));
        places = _mm256_add_epi8(places, _mm256_shuffle_epi8(places, first_octet_total));

        let runs = _mm256_shuffle_epi8(
            _mm256_setr_m128i(values_from(32 * half), values_from(32 * half + 16)),
            places,
        );
        let change = if RUNS { runs } else { _mm256_and_si256(runs, marked) };
        *bytes = cast(_mm256_xor_si256(cast(*bytes), change));
    }
}

/// Here a shuffle reaches the whole block. A byte's place among the values is the count of marks
/// in the octets before its own, and in its own up to itself.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,avx512bitalg,avx512vpopcntdq")]
fn apply_bytes_avx512<const RUNS: bool>(values: &[u8; REACH], marks: u64, block: &mut Block) {
    let values_from =
        |first: usize| -> __m512i { cast::<Block, _>(values[first..].as_chunks().0[0]) };
    let change = if RUNS {
        let after_first = _mm512_set1_epi64((marks & !1) as i64);
        let octets_before = cast([0, 8, 16, 24, 32, 40, 48, 56].map(|bits| (1_u64 << bits) - 1));
        let before = _mm512_popcnt_epi64(_mm512_and_si512(after_first, octets_before));
        let before = _mm512_shuffle_epi8(before, cast([[[0_u8; 8], [8; 8]]; 4]));
        let own = _mm512_shuffle_epi8(
            after_first,
            cast([0_u8, 1, 2, 3, 4, 5, 6, 7].map(|octet| [octet; 8])),
        );
        let own = _mm512_popcnt_epi8(_mm512_and_si512(
            own,
            cast([[1_u8, 3, 7, 15, 31, 63, 127, 255]; 8]),
        ));
        _mm512_permutexvar_epi8(_mm512_add_epi8(before, own), values_from((marks & 1) as usize))
    } else {
        _mm512_maskz_expand_epi8(marks, values_from(1))
    };
    *block = cast(_mm512_xor_si512(cast(*block), change));
}
