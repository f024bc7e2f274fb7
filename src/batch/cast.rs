//! Conversion between element types that refuses to change a value, beyond narrowing a float.

use std::fmt;

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use super::vector_cast;
use crate::DType;

/// Any element, without loss.
#[derive(Clone, Copy)]
pub(crate) enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    /// Reads one element. Bytes read as 0.
    #[inline]
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        fn int<T: Pod + Into<i128>>(bytes: &[u8]) -> Number {
            Number::Int(pod_read_unaligned::<T>(bytes).into())
        }
        fn float<T: Pod + Into<f64>>(bytes: &[u8]) -> Number {
            Number::Float(pod_read_unaligned::<T>(bytes).into())
        }
        match dtype {
            DType::Bool => Self::Int((bytes[0] != 0).into()),
            DType::U8 => int::<u8>(bytes),
            DType::U16 => int::<u16>(bytes),
            DType::U32 => int::<u32>(bytes),
            DType::U64 => int::<u64>(bytes),
            DType::I8 => int::<i8>(bytes),
            DType::I16 => int::<i16>(bytes),
            DType::I32 => int::<i32>(bytes),
            DType::I64 => int::<i64>(bytes),
            DType::F16 => float::<f16>(bytes),
            DType::BF16 => float::<bf16>(bytes),
            DType::F32 => float::<f32>(bytes),
            DType::F64 => float::<f64>(bytes),
            DType::Bytes(_) | DType::Str => Self::Int(0),
        }
    }

    #[inline]
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Int(value) => i64::try_from(value).map_or(value as u64 as f64, |it| it as f64),
            Self::Float(value) => value,
        }
    }

    /// Writes one element, unless the type cannot hold it.
    #[inline]
    pub fn write(self, dtype: DType, out: &mut [u8]) -> Option<()> {
        fn int<T: Pod + TryFrom<i128>>(number: Number, out: &mut [u8]) -> Option<()> {
            let whole = match number {
                Number::Int(value) => value,
                Number::Float(value) if value.fract() == 0.0 => value as i128,
                Number::Float(_) => return None,
            };
            out.copy_from_slice(bytemuck::bytes_of(&T::try_from(whole).ok()?));
            Some(())
        }
        fn float<T: Pod + Into<f64>>(wide: f64, narrow: T, out: &mut [u8]) -> Option<()> {
            out.copy_from_slice(bytemuck::bytes_of(&narrow));
            (narrow.into().is_finite() == wide.is_finite()).then_some(())
        }
        match dtype {
            DType::Bool => int::<u8>(self, out).filter(|()| out[0] <= 1),
            DType::U8 => int::<u8>(self, out),
            DType::U16 => int::<u16>(self, out),
            DType::U32 => int::<u32>(self, out),
            DType::U64 => int::<u64>(self, out),
            DType::I8 => int::<i8>(self, out),
            DType::I16 => int::<i16>(self, out),
            DType::I32 => int::<i32>(self, out),
            DType::I64 => int::<i64>(self, out),
            // How `from_f64` breaks a tie depends on the processor. This rounds as torch does.
            DType::F16 => float(self.as_f64(), f16::from_f32(self.as_f64() as f32), out),
            DType::BF16 => float(self.as_f64(), bf16::from_f32(self.as_f64() as f32), out),
            DType::F32 => float(self.as_f64(), self.as_f64() as f32, out),
            DType::F64 => float(self.as_f64(), self.as_f64(), out),
            DType::Bytes(_) | DType::Str => None,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// Converts every element of `source` into `out`, or says what did not fit.
pub(super) fn convert(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> Result<(), String> {
    match (from, to) {
        // A Python float on its way into a step.
        (DType::F64, DType::F32) if source.len() == 8 => {
            numbers(DType::F64, source, DType::F32, out)
        }
        (DType::Bytes(_), DType::Bytes(_)) => strings(from.size(), source, to.size(), out),
        _ if source.len() > from.size() && vector_cast::converts(from, source, to, out) => Ok(()),
        _ if from.is_number() && to.is_number() => numbers(from, source, to, out),
        _ => Err(format!("values of type {from}")),
    }
}

#[inline(always)]
pub(super) fn numbers(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> Result<(), String> {
    for (value, out) in source.chunks_exact(from.size()).zip(out.chunks_exact_mut(to.size())) {
        let number = Number::read(from, value);
        number.write(to, out).ok_or_else(|| number.to_string())?;
    }
    Ok(())
}

fn strings(from: usize, source: &[u8], to: usize, out: &mut [u8]) -> Result<(), String> {
    for (value, out) in source.chunks_exact(from).zip(out.chunks_exact_mut(to)) {
        let len = value.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let (text, padding) =
            out.split_at_mut_checked(len).ok_or_else(|| format!("{len} bytes"))?;
        text.copy_from_slice(&value[..len]);
        padding.fill(0);
    }
    Ok(())
}
