//! Turning frames into fewer bytes, and back. All of it works on private memory, and decodes any
//! bytes without a panic. `docs/coding.md` describes the codings.

pub(crate) mod jpeg;
pub(crate) mod lossless;

/// How one value's bytes are coded. Segments and files keep these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Coding {
    /// No bytes: a frame of zeros, or a varying value of length 0.
    #[default]
    Zeros = 0,
    Raw = 1,
    Jpeg = 2,
    Lz4 = 3,
    /// The bytes in which the frame differs from its keyframe.
    Patch = 4,
    /// LZ4 of the frame's XOR with its keyframe.
    Lz4Xor = 5,
}

impl Coding {
    pub fn from_byte(byte: u8) -> Option<Self> {
        let all = [Self::Zeros, Self::Raw, Self::Jpeg, Self::Lz4, Self::Patch, Self::Lz4Xor];
        all.into_iter().find(|&coding| coding as u8 == byte)
    }

    /// Whether it refers to the field's newest keyframe in the lane.
    pub fn needs_keyframe(self) -> bool {
        matches!(self, Self::Patch | Self::Lz4Xor)
    }

    /// Whether later frames of a lossless field may refer to it.
    pub fn is_keyframe(self) -> bool {
        !self.needs_keyframe() && !matches!(self, Self::Zeros | Self::Jpeg)
    }
}

/// Bytes that no encoder could have made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Damaged;
