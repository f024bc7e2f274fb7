//! JPEG files that a caller gives in place of pixels.

use super::fields::InputField;
use crate::batch::{Bytes, memory};
use crate::host::Checkpoints;
use crate::schema::Picture;
use crate::values::codec::jpeg;
use crate::{Codec, DType, Error, Field, Result};

/// A file for each frame that a call gave for one field. All are padded with zeros to one length,
/// as NumPy pads a list of `bytes`.
pub(crate) struct JpegFiles<'a> {
    pub bytes: Bytes<'a>,
    pub stride: usize,
}

impl JpegFiles<'_> {
    /// If an array holds files for `field`, its shape in files and the padded length of each.
    /// `row_axes` is 1 if it has an axis of rows, and otherwise 0.
    pub(super) fn layout<'s>(
        field: &Field,
        (dtype, shape, bytes): (DType, &'s [usize], &[u8]),
        row_axes: usize,
    ) -> Option<(&'s [usize], usize)> {
        match (field.compression, dtype, shape) {
            (Some(Codec::Jpeg { .. }), DType::Bytes(len), _) => Some((shape, len as usize)),
            // No image has only one axis.
            (Some(Codec::Jpeg { .. }), DType::U8, [rows @ .., len])
                if rows.len() == row_axes && bytes.starts_with(jpeg::SIGNATURE) =>
            {
                Some((rows, *len))
            }
            _ => None,
        }
    }

    /// A frame's file, which is empty if it has none.
    pub(super) fn get(&self, frame: usize) -> &[u8] {
        let padded = &self.bytes[frame * self.stride..][..self.stride];
        &padded[..padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    /// The pixels of every file. Only decoding shows that a file is whole, and a writer compares
    /// pixels to see whether an observation continues its episode.
    pub(super) fn decode(&self, input: &InputField) -> Result<Bytes<'static>> {
        let InputField { key, field, width, .. } = input;
        let picture = Picture::of(&field.shape).expect("the schema has checked the shape");
        let (files, mut checkpoints) = (self.bytes.len() / self.stride, Checkpoints::new());
        let mut pixels = memory::zeros(files.saturating_mul(*width))?;
        for (at, frame) in pixels.chunks_exact_mut(*width).enumerate() {
            jpeg::decode(picture, self.get(at), frame).map_err(|found| {
                let Picture { height, width, channels, .. } = picture;
                let place = if files > 1 { format!(" at position {at}") } else { String::new() };
                Error::Schema(format!(
                    "{key:?} has {found}{place}; give a whole JPEG of height {height}, width \
                     {width} and {channels} channel(s), or the pixels"
                ))
            })?;
            checkpoints.after(jpeg::COST_OF_A_BYTE * width)?;
        }
        Ok(Bytes::Owned(pixels.into()))
    }
}
