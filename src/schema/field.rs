//! One named array of a row.

use serde::{Deserialize, Serialize};

use super::{DType, limits};
use crate::Result;
use crate::error::ensure;

/// What stands in a frame stack for the frames before an episode's first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Pad {
    /// The first frame, again.
    #[default]
    Repeat,
    /// Zeros.
    Zero,
}

/// The shape and type of one array in a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Field {
    /// The shape of one value or, with a stack, of one frame.
    pub shape: Vec<usize>,
    /// The type of its elements.
    pub dtype: DType,
    /// How many frames a batch shows, oldest first. With 1 there is no such axis.
    pub stack: usize,
    /// How a stack is filled at an episode's start.
    pub pad: Pad,
    /// Whether [`Buffer::update`](crate::Buffer::update) may rewrite it.
    pub mutable: bool,
}

impl Field {
    /// An immutable field without a stack.
    pub fn new(shape: impl Into<Vec<usize>>, dtype: DType) -> Self {
        Self { shape: shape.into(), dtype, stack: 1, pad: Pad::Repeat, mutable: false }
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

    /// Bytes of one value or frame.
    pub(crate) fn width(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &axis| bytes.saturating_mul(axis))
    }

    /// The shape of one step's value in a batch.
    pub(crate) fn stacked_shape(&self) -> Vec<usize> {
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
            room.saturating_mul(*stack) <= limits::VALUE_BYTES,
            Schema,
            "one value of {key:?}, of shape {shape:?}, is past the limit of 1 GiB; split it"
        );
        Ok(())
    }
}
