//! Decoding a field's frames in the order in which they were written, as a file holds them.

use super::{Coding, Damaged, jpeg, lossless};
use crate::batch::memory;
use crate::schema::Picture;
use crate::{Field, Result};

/// Remembers the newest keyframe, to which the frames after it refer.
pub(crate) struct FrameDecoder {
    picture: Option<Picture>,
    /// Both are empty until there has been one.
    keyframe: Vec<u8>,
    scratch: Vec<u8>,
}

impl FrameDecoder {
    pub fn new(field: &Field) -> Self {
        Self { picture: Picture::of(&field.shape), keyframe: Vec::new(), scratch: Vec::new() }
    }

    /// Fills `out` with the next frame. The outer error is a lack of memory.
    pub fn decode(
        &mut self,
        coding: Coding,
        coded: &[u8],
        out: &mut [u8],
    ) -> Result<Result<(), Damaged>> {
        if coding.is_keyframe() && self.keyframe.is_empty() {
            (self.keyframe, self.scratch) = (memory::zeros(out.len())?, memory::zeros(out.len())?);
        }
        Ok(self.decode_into(coding, coded, out))
    }

    fn decode_into(&mut self, coding: Coding, coded: &[u8], out: &mut [u8]) -> Result<(), Damaged> {
        match coding {
            Coding::Zeros => out.fill(0),
            Coding::Jpeg => {
                jpeg::decode(self.picture.ok_or(Damaged)?, coded, out).map_err(|_| Damaged)?;
            }
            _ if coding.is_keyframe() => {
                lossless::decode_keyframe(coding, coded, out)?;
                self.keyframe.copy_from_slice(out);
            }
            _ if self.keyframe.is_empty() => return Err(Damaged),
            _ => {
                out.copy_from_slice(&self.keyframe);
                lossless::apply(coding, coded, &mut self.scratch, out)?;
            }
        }
        Ok(())
    }
}
