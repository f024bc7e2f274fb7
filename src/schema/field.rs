//! One named array of a row.

use super::{DType, Picture, limits};
use crate::Result;
use crate::error::{bail, ensure};

/// What stands in a frame stack for the frames before an episode's first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pad {
    /// The first frame, again.
    #[default]
    Repeat,
    /// Zeros.
    Zero,
}

/// How a field's values are made smaller. Writers take, and batches hold, plain arrays all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Gives back every bit of any type. It gains most where a value is like those before it.
    Lossless,
    /// For `uint8` images of `[H, W]`, or with 1 or 3 channels on the first or last axis.
    Jpeg {
        /// From 1 to 100.
        quality: u8,
    },
}

impl Codec {
    /// JPEG at the default quality.
    pub const JPEG: Self = Self::Jpeg { quality: 90 };
}

impl std::str::FromStr for Codec {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "lossless" => Ok(Self::Lossless),
            "jpeg" => Ok(Self::JPEG),
            _ => bail!(Schema, "there is no compression {name:.60?}; use \"lossless\" or \"jpeg\""),
        }
    }
}

/// The shape and type of one array in a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Field {
    /// The shape of one value or, with a stack, of one frame. An axis that varies is not listed.
    pub shape: Vec<usize>,
    /// The type of its elements.
    pub dtype: DType,
    /// How many frames a batch shows, oldest first. With 1 there is no such axis.
    pub stack: usize,
    /// How a stack is filled at an episode's start.
    pub pad: Pad,
    /// Whether [`Buffer::update`](crate::Buffer::update) may rewrite it.
    pub mutable: bool,
    /// How it is compressed, if it is.
    pub compression: Option<Codec>,
    /// The axis of a frame along which a stack's frames are joined. Without it they get a new one.
    pub join_axis: Option<usize>,
    /// With this, a value has another axis before `shape`, of any length up to so much. Of text, it
    /// is the most bytes.
    pub max_length: Option<usize>,
}

impl Field {
    /// An immutable field without a stack.
    pub fn new(shape: impl Into<Vec<usize>>, dtype: DType) -> Self {
        Self {
            shape: shape.into(),
            dtype,
            stack: 1,
            pad: Pad::Repeat,
            mutable: false,
            compression: None,
            join_axis: None,
            max_length: (dtype == DType::Str).then_some(limits::DEFAULT_TEXT_BYTES),
        }
    }

    /// Text of up to `max_length` bytes of UTF-8.
    pub fn text(max_length: usize) -> Self {
        Self::scalar(DType::Str).varying(max_length)
    }

    /// Adds a first axis whose length varies from 0 to `max_length`. A value takes only its own size.
    #[must_use]
    pub fn varying(self, max_length: usize) -> Self {
        Self { max_length: Some(max_length), ..self }
    }

    /// Stores the values compressed.
    #[must_use]
    pub fn compressed(self, compression: Codec) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Joins the frames of a stack along their own `axis`, as DrQ joins channels.
    #[must_use]
    pub fn joined(self, axis: usize) -> Self {
        Self { join_axis: Some(axis), ..self }
    }

    /// A field of one element, without axes.
    pub fn scalar(dtype: DType) -> Self {
        Self::new([], dtype)
    }

    /// Shows an observation as stacks of `frames`, while each frame is stored once.
    #[must_use]
    pub fn stacked(self, frames: usize, pad: Pad) -> Self {
        Self { stack: frames, pad, ..self }
    }

    /// Lets a learner rewrite the field, which doubles its memory.
    #[must_use]
    pub fn mutable(self) -> Self {
        Self { mutable: true, ..self }
    }

    /// Whether it is text, or has an axis that varies.
    #[inline]
    pub(crate) fn varies(&self) -> bool {
        self.max_length.is_some()
    }

    pub(crate) fn has_varying_axis(&self) -> bool {
        self.varies() && self.dtype != DType::Str
    }

    pub(crate) fn is_in_heap(&self) -> bool {
        self.varies() || self.compression.is_some()
    }

    /// The most bytes that one value or frame takes of the heap.
    #[inline]
    pub(crate) fn most_heap_bytes(&self) -> usize {
        match self.compression {
            Some(_) => self.entry_bytes(),
            None => self.entry_bytes() * self.max_length.unwrap_or(0),
        }
    }

    /// Bytes of one value or frame; 0 if they vary.
    pub(crate) fn width(&self) -> usize {
        if self.varies() { 0 } else { self.entry_bytes() }
    }

    /// Bytes of an array of `shape`: a value, a frame, or one entry along an axis that varies.
    #[inline]
    pub(crate) fn entry_bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &axis| bytes.saturating_mul(axis))
    }

    /// The shape of one step's value in a batch.
    pub(crate) fn stacked_shape(&self) -> Vec<usize> {
        if let Some(axis) = self.join_axis {
            let mut shape = self.shape.clone();
            shape[axis] *= self.stack;
            return shape;
        }
        let frames = (self.stack > 1).then_some(self.stack);
        frames.into_iter().chain(self.shape.iter().copied()).collect()
    }

    pub(super) fn validate(&self, key: &str) -> Result<()> {
        let Self { shape, stack, .. } = self;
        ensure!(
            shape.len() <= limits::AXES,
            Schema,
            "{key:?} has {} axes, and the limit is {}; merge some",
            shape.len(),
            limits::AXES
        );
        ensure!(self.dtype.size() > 0, Schema, "{key:?} is text of no bytes; give it a width");
        ensure!(
            (1..=limits::STACK).contains(stack),
            Schema,
            "{key:?} has a stack of {stack}; use 1 to {}",
            limits::STACK
        );
        // An axis of 0 does not lift the limit on the others, whose strides must not overflow.
        let room =
            shape.iter().fold(self.dtype.size(), |bytes, &axis| bytes.saturating_mul(axis.max(1)));
        ensure!(
            room.saturating_mul(*stack).saturating_mul(self.max_length.unwrap_or(1))
                <= limits::VALUE_BYTES,
            Schema,
            "one value of {key:?}, of shape {shape:?}, is past the limit of 1 GiB; split it"
        );
        ensure!(
            self.join_axis.is_none_or(|axis| axis < shape.len()),
            Schema,
            "the join_axis of {key:?} is not among the axes of its frames, {shape:?}; name one of them"
        );
        self.validate_length(key)?;
        self.validate_compression(key)
    }

    fn validate_length(&self, key: &str) -> Result<()> {
        ensure!(
            self.dtype != DType::Str || (self.shape.is_empty() && self.varies()),
            Schema,
            "{key:?} is text, so it has one string for each row; give it no axes, and a max_length"
        );
        ensure!(
            !self.varies() || (self.stack == 1 && !self.mutable && self.compression.is_none()),
            Schema,
            "{key:?} varies in length, so it cannot be stacked, mutable or compressed; leave that \
             out, or give it a fixed shape"
        );
        ensure!(
            !self.varies() || self.most_heap_bytes() > 0,
            Schema,
            "{key:?} could never hold anything; give it a max_length and axes above 0"
        );
        Ok(())
    }

    fn validate_compression(&self, key: &str) -> Result<()> {
        let Some(compression) = self.compression else { return Ok(()) };
        ensure!(
            !self.mutable && self.width() > 0,
            Schema,
            "{key:?} is mutable or of size zero, so it cannot be compressed; leave out compression"
        );
        if let Codec::Jpeg { quality } = compression {
            ensure!(
                self.dtype == DType::U8 && Picture::of(&self.shape).is_some(),
                Schema,
                "{key:?} is {}{:?}, and JPEG takes only uint8 images of [H, W], or with 1 or 3 \
                 channels on the first or last axis; use \"lossless\"",
                self.dtype,
                self.shape
            );
            ensure!((1..=100).contains(&quality), Schema, "give {key:?} a quality of 1 to 100");
        }
        Ok(())
    }
}
