//! Conversion loops without a branch, which the compiler turns into vector instructions.
//!
//! They give what `cast` gives, or they give up, and `cast` then decides element by element.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use fearless_simd::{Level, dispatch};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;

/// A type to convert from.
trait Source: Pod {
    /// The value, and whether that is surely exact. It need not be if it has more than `bits` bits.
    fn whole(self, bits: u32) -> (i64, bool);
    fn float(self) -> f64;
    fn is_finite(self) -> bool;
}

/// A type to convert to.
trait Target: Pod {
    /// The converted value, and whether this type surely holds it.
    fn of(source: impl Source) -> (Self, bool);
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Source for $type {
            #[inline(always)]
            fn whole(self, _bits: u32) -> (i64, bool) {
                (self as i64, i64::try_from(self).is_ok())
            }

            #[inline(always)]
            fn float(self) -> f64 {
                self as f64
            }

            #[inline(always)]
            fn is_finite(self) -> bool {
                true
            }
        }

        impl Target for $type {
            #[inline(always)]
            fn of(source: impl Source) -> (Self, bool) {
                let (whole, is_exact) = source.whole(Self::BITS);
                (whole as Self, is_exact & Self::try_from(whole).is_ok())
            }
        }
    )+};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);

impl Source for f64 {
    /// `as` saturates, which has no vector form. After this addition the mantissa is the integer.
    #[inline(always)]
    fn whole(self, _bits: u32) -> (i64, bool) {
        const SHIFT: f64 = (3_u64 << 51) as f64;
        let shifted = self + SHIFT;
        let whole = shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i64;
        (whole, (shifted - SHIFT == self) & (self.abs() < SHIFT / 3.0))
    }

    #[inline(always)]
    fn float(self) -> f64 {
        self
    }

    #[inline(always)]
    fn is_finite(self) -> bool {
        self.abs() < Self::INFINITY
    }
}

impl Source for f32 {
    /// As for `f64`. Small integers need no wider type, so a vector holds twice as many.
    #[inline(always)]
    fn whole(self, bits: u32) -> (i64, bool) {
        const SHIFT: f32 = (3 << 22) as f32;
        if bits > 16 {
            return self.float().whole(bits);
        }
        let shifted = self + SHIFT;
        let whole = shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i32;
        (whole.into(), (shifted - SHIFT == self) & (self.abs() < SHIFT / 3.0))
    }

    #[inline(always)]
    fn float(self) -> f64 {
        self.into()
    }

    #[inline(always)]
    fn is_finite(self) -> bool {
        self.abs() < Self::INFINITY
    }
}

impl Target for f64 {
    #[inline(always)]
    fn of(source: impl Source) -> (Self, bool) {
        (source.float(), true)
    }
}

impl Target for f32 {
    #[inline(always)]
    fn of(source: impl Source) -> (Self, bool) {
        let narrow = source.float() as Self;
        (narrow, Source::is_finite(narrow) == source.is_finite())
    }
}

/// Converts all of `source` into `out`, or gives false and leaves anything there.
pub(super) fn converts(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> bool {
    match (from, to) {
        (DType::F16 | DType::BF16, _) | (_, DType::F16 | DType::BF16) => {
            to.is_number() && from.is_number() && through_f32(from, source, to, out)
        }
        // A bool whose byte is neither 0 nor 1 is true, and not that number.
        (DType::Bool, _) => are_bools(source) && converts(DType::U8, source, to, out),
        (_, DType::Bool) => converts(from, source, DType::U8, out) && are_bools(out),
        (DType::U8, _) => from_type::<u8>(source, to, out),
        (DType::U16, _) => from_type::<u16>(source, to, out),
        (DType::U32, _) => from_type::<u32>(source, to, out),
        (DType::U64, _) => from_type::<u64>(source, to, out),
        (DType::I8, _) => from_type::<i8>(source, to, out),
        (DType::I16, _) => from_type::<i16>(source, to, out),
        (DType::I32, _) => from_type::<i32>(source, to, out),
        (DType::I64, _) => from_type::<i64>(source, to, out),
        (DType::F32, _) => from_type::<f32>(source, to, out),
        (DType::F64, _) => from_type::<f64>(source, to, out),
        (DType::Bytes(_) | DType::Str, _) => false,
    }
}

fn are_bools(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |bits, byte| bits | byte) <= 1
}

fn from_type<S: Source>(source: &[u8], to: DType, out: &mut [u8]) -> bool {
    match to {
        DType::U8 => between::<S, u8>(source, out),
        DType::U16 => between::<S, u16>(source, out),
        DType::U32 => between::<S, u32>(source, out),
        DType::U64 => between::<S, u64>(source, out),
        DType::I8 => between::<S, i8>(source, out),
        DType::I16 => between::<S, i16>(source, out),
        DType::I32 => between::<S, i32>(source, out),
        DType::I64 => between::<S, i64>(source, out),
        DType::F32 => between::<S, f32>(source, out),
        DType::F64 => between::<S, f64>(source, out),
        _ => false,
    }
}

fn between<S: Source, T: Target>(source: &[u8], out: &mut [u8]) -> bool {
    dispatch!(Level::new(), _ => each(source, out, |value: S| T::of(value)))
}

#[inline(always)]
fn each<S: Pod, T: Pod>(source: &[u8], out: &mut [u8], convert: impl Fn(S) -> (T, bool)) -> bool {
    let mut all_fit = true;
    for (value, out) in
        source.chunks_exact(size_of::<S>()).zip(out.chunks_exact_mut(size_of::<T>()))
    {
        let (converted, fits) = convert(pod_read_unaligned(value));
        out.copy_from_slice(bytes_of(&converted));
        all_fit &= fits;
    }
    all_fit
}

/// The 16-bit floats convert to and from `f32`, which holds each of them.
fn through_f32(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> bool {
    const AT_ONCE: usize = 1024;
    let (mut floats, mut halves) = ([0_f32; AT_ONCE], [f16::ZERO; AT_ONCE]);
    source.chunks(AT_ONCE * from.size()).zip(out.chunks_mut(AT_ONCE * to.size())).all(
        |(source, out)| {
            let count = source.len() / from.size();
            let (floats, halves) = (&mut floats[..count], &mut halves[..count]);
            widen(from, source, halves, floats) && narrow(floats, halves, to, out)
        },
    )
}

fn widen(from: DType, source: &[u8], halves: &mut [f16], floats: &mut [f32]) -> bool {
    match from {
        DType::F16 => {
            cast_slice_mut(halves).copy_from_slice(source);
            halves.convert_to_f32_slice(floats);
            true
        }
        DType::BF16 => {
            let out = cast_slice_mut(floats);
            dispatch!(Level::new(), _ => each(source, out, |it: bf16| (it.to_f32(), true)))
        }
        _ => converts(from, source, DType::F32, cast_slice_mut(floats)),
    }
}

fn narrow(floats: &[f32], halves: &mut [f16], to: DType, out: &mut [u8]) -> bool {
    match to {
        DType::F16 => {
            halves.convert_from_f32_slice(floats);
            out.copy_from_slice(cast_slice(halves));
            let pairs = floats.iter().zip(halves);
            pairs.fold(true, |all, (wide, half)| all & (half.is_finite() == wide.is_finite()))
        }
        DType::BF16 => dispatch!(Level::new(), _ => each(cast_slice(floats), out, |wide: f32| {
            let narrow = bf16::from_f32(wide);
            (narrow, narrow.is_finite() == wide.is_finite())
        })),
        _ => converts(DType::F32, cast_slice(floats), to, out),
    }
}

#[cfg(test)]
mod tests {
    use super::super::cast::{Number, numbers};
    use super::*;
    use DType::*;

    const TYPES: [DType; 13] = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];

    /// Each value of this type that lies at the edge of some type's range or precision.
    fn edges(dtype: DType) -> Vec<Vec<u8>> {
        let powers =
            (0..=64).flat_map(|bits| (-2..=2).map(move |beside| (1_i128 << bits) + beside));
        let whole = powers.chain([65504, 65519, 65520]).flat_map(|it| [it, -it]);
        let floats = [0.5, 1e-40, 255.5, 1.0004883, 1.00390625, 3.4e38, 3.5e38, f64::INFINITY];
        let floats = floats.into_iter().chain([0.0, f64::NAN]).flat_map(|it| [it, -it]);
        let numbers = whole.map(Number::Int).filter(|it| it.as_f64().abs() < 2e19);
        let written = numbers.chain(floats.map(Number::Float)).filter_map(|number| {
            let mut bytes = vec![0; dtype.size()];
            number.write(dtype, &mut bytes).map(|()| bytes)
        });
        written.chain([vec![2; dtype.size()]]).collect()
    }

    #[test]
    fn a_loop_gives_what_the_exact_conversion_gives_or_gives_up() {
        for (from, to) in TYPES.into_iter().flat_map(|from| TYPES.map(|to| (from, to))) {
            for value in edges(from) {
                let source = value.repeat(9);
                let [mut fast, mut exact] = [0xaa, 0x55].map(|it| vec![it; 9 * to.size()]);
                let (number, outcome) =
                    (Number::read(from, &value), numbers(from, &source, to, &mut exact));
                let is_nan = |it: &[u8]| Number::read(to, &it[..to.size()]).as_f64().is_nan();
                if converts(from, &source, to, &mut fast) {
                    let agree = fast == exact || (is_nan(&fast) && is_nan(&exact));
                    assert!(outcome.is_ok() && agree, "{number} from {from} to {to}");
                } else {
                    let is_unusual = number.as_f64().abs() >= 2e15 || (from, value[0]) == (Bool, 2);
                    assert!(outcome.is_err() || is_unusual, "{number} from {from} to {to}");
                }
            }
        }
    }
}
