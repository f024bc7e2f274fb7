//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::bail;
use crate::{Error, Result};

/// A Rust type that a column can hold.
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + sealed::Sealed {
    /// Its name in a schema.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($variant:ident $type:ty, $name:literal;)+) => {
        /// The type of a field's elements. It prints and parses as NumPy's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)+
            /// So many bytes, padded with zeros: `S32`.
            Bytes(u32),
            /// Text of varying length, as bytes of UTF-8: `str`.
            Str,
        }

        impl DType {
            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)+
                    Self::Bytes(width) => width as usize,
                    Self::Str => 1,
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($name),)+
                    Self::Bytes(width) => write!(f, "S{width}"),
                    Self::Str => f.write_str("str"),
                }
            }
        }

        impl FromStr for DType {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                match (name, name.strip_prefix('S').map(str::parse)) {
                    $(($name, _) => Ok(Self::$variant),)+
                    ("str", _) => Ok(Self::Str),
                    (_, Some(Ok(width @ 1..))) => Ok(Self::Bytes(width)),
                    _ => bail!(
                        Schema,
                        "the dtype {name:?} is not supported; use bool, (u)int8 to 64, \
                         float16 to 64, bfloat16, \"str\", or bytes of a fixed width such as \"S32\""
                    ),
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )+
    };
}

dtypes! {
    Bool bool, "bool";
    U8 u8, "uint8";
    U16 u16, "uint16";
    U32 u32, "uint32";
    U64 u64, "uint64";
    I8 i8, "int8";
    I16 i16, "int16";
    I32 i32, "int32";
    I64 i64, "int64";
    F16 f16, "float16";
    BF16 bf16, "bfloat16";
    F32 f32, "float32";
    F64 f64, "float64";
}

impl DType {
    /// Whether this is one of the floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The type for files of other libraries. They read with NumPy, which has no bfloat16, and
    /// float32 holds every one exactly.
    pub(crate) const fn exported(self) -> Self {
        if matches!(self, Self::BF16) { Self::F32 } else { self }
    }

    pub(crate) const fn is_number(self) -> bool {
        !matches!(self, Self::Bytes(_) | Self::Str)
    }
}

impl From<DType> for String {
    fn from(dtype: DType) -> Self {
        dtype.to_string()
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}
