//! Turning frames into fewer bytes, and back. All of it works on private memory, and decodes any
//! bytes without a panic. `docs/coding.md` describes the codings.

pub(crate) mod jpeg;
pub(crate) mod lossless;
mod stream;

pub(crate) use stream::FrameDecoder;

/// How one value's bytes are coded. Segments and files keep these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Coding {
    /// No bytes: a frame of zeros, or a varying value of length 0.
    #[default]
    Zeros = 0,
    Raw = 1,
    Jpeg = 2,
    Lz4 = 3,
    /// The words of four bytes that are not zero in the frame's XOR with its keyframe.
    Patch = 4,
    /// LZ4 of the frame's XOR with its keyframe.
    Lz4Xor = 5,
    /// Runs of equal bytes.
    Runs = 6,
    /// Runs of equal bytes in the frame's XOR with its keyframe.
    RunsXor = 7,
    /// The bytes that are not zero in the frame's XOR with its keyframe.
    BytePatch = 8,
}

impl Coding {
    pub fn from_byte(byte: u8) -> Option<Self> {
        use Coding::*;
        [Zeros, Raw, Jpeg, Lz4, Patch, Lz4Xor, Runs, RunsXor, BytePatch]
            .get(usize::from(byte))
            .copied()
    }

    /// Whether it refers to the field's newest keyframe in the lane.
    pub fn needs_keyframe(self) -> bool {
        matches!(self, Self::Patch | Self::Lz4Xor | Self::RunsXor | Self::BytePatch)
    }

    /// Whether later frames of a lossless field may refer to it.
    pub fn is_keyframe(self) -> bool {
        !self.needs_keyframe() && !matches!(self, Self::Zeros | Self::Jpeg)
    }
}

/// Bytes that no encoder could have made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Damaged;
