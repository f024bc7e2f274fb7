//! The HDF5 carrier, and the only module that touches `rust-hdf5`.
//!
//! `group` and `dataset` show a file as a tree of arrays, and distrust what it says. `output` is
//! the sink for a new file, and `appender` writes one of very many small datasets. None takes the
//! library's file lock, which forks would inherit.

mod appender;
mod dataset;
mod file;
mod group;
mod output;
mod storage;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io};

use rust_hdf5::format::FormatError;
use rust_hdf5::{DatatypeMessage, Hdf5Error};

pub(crate) use appender::{Address, Hdf5Appender};
pub(crate) use group::open;
pub(crate) use output::Hdf5Sink;

use crate::DType;

/// Why a call of the library failed.
enum Failure {
    System(io::Error),
    /// The file uses a part of HDF5 that the library lacks.
    Unsupported(String),
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::System(error) => error.fmt(f),
            // The library quotes names from the file.
            Self::Other(message) | Self::Unsupported(message) => {
                f.write_str(&message.replace(char::is_control, "\u{fffd}"))
            }
        }
    }
}

/// Calls the library, which is young enough to panic on a damaged file.
fn attempt<T>(call: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T, Failure> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(match (os_error(&error), error) {
            (Some(code), _) => Failure::System(io::Error::from_raw_os_error(code)),
            (
                _,
                Hdf5Error::Unsupported(what)
                | Hdf5Error::Format(FormatError::UnsupportedFeature(what)),
            ) => Failure::Unsupported(format!(
                "it uses a part of HDF5 that is not supported ({what})"
            )),
            (_, other) => Failure::Other(other.to_string()),
        }),
        Err(_) => Err(Failure::Other("the HDF5 library gave up".into())),
    }
}

/// The system's error code behind `error`. A failure that the library remembers from an earlier
/// write has it only in its text.
fn os_error(error: &Hdf5Error) -> Option<i32> {
    let message = error.to_string();
    let (_, rest) = message.rsplit_once("(os error ")?;
    rest.split_once(')')?.0.parse().ok()
}

/// A shape as the library takes it.
fn axes(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&axis| axis as u64).collect()
}

/// The HDF5 type that h5py reads as `dtype`.
fn datatype(dtype: DType) -> DatatypeMessage {
    use DatatypeMessage as Type;
    const NULL_PADDED: u8 = 1;
    match dtype {
        DType::Bool => Type::bool_type(),
        DType::U8 | DType::Str => Type::u8_type(),
        DType::U16 => Type::u16_type(),
        DType::U32 => Type::u32_type(),
        DType::U64 => Type::u64_type(),
        DType::I8 => Type::i8_type(),
        DType::I16 => Type::i16_type(),
        DType::I32 => Type::i32_type(),
        DType::I64 => Type::i64_type(),
        DType::F16 => Type::f16_type(),
        DType::BF16 => bfloat16_type(),
        DType::F32 => Type::f32_type(),
        DType::F64 => Type::f64_type(),
        DType::Bytes(size) => Type::FixedString { size, padding: NULL_PADDED, charset: 0 },
    }
}

/// HDF5 describes a float by the places of its bits. h5py reads this one as float32.
fn bfloat16_type() -> DatatypeMessage {
    let mut datatype = DatatypeMessage::f16_type();
    if let DatatypeMessage::FloatingPoint {
        exponent_location,
        exponent_size,
        mantissa_size,
        exponent_bias,
        ..
    } = &mut datatype
    {
        (*exponent_location, *exponent_size, *mantissa_size, *exponent_bias) = (7, 8, 7, 127);
    }
    datatype
}

/// Our type for the elements of `datatype`, in either byte order.
fn dtype(datatype: &DatatypeMessage) -> Option<DType> {
    use DatatypeMessage as Type;
    let bits = u64::from(datatype.element_size()) * 8;
    match datatype {
        Type::FixedPoint { signed: true, .. } => format!("int{bits}").parse().ok(),
        Type::FixedPoint { .. } | Type::BitField { .. } => format!("uint{bits}").parse().ok(),
        Type::FloatingPoint { .. } if *datatype == bfloat16_type() => Some(DType::BF16),
        Type::FloatingPoint { .. } => {
            datatype.ieee_format().and(format!("float{bits}").parse().ok())
        }
        Type::FixedString { size: size @ 1.., .. } => Some(DType::Bytes(*size)),
        Type::Enum { members, .. }
            if bits == 8 && members.iter().map(|member| &member.name).eq(["FALSE", "TRUE"]) =>
        {
            Some(DType::Bool)
        }
        Type::Enum { base, .. } => dtype(base),
        _ => None,
    }
}
