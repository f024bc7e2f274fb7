//! JPEG files that a caller gives in place of pixels.

use super::fields::InputField;
use crate::batch::{Bytes, memory};
use crate::host::Checkpoints;
use crate::schema::Picture;
use crate::values::codec::jpeg;
use crate::{Codec, DType, Error, Field, Pad, Result, Value};

/// A file for each frame that a call gave for one field. They are items that vary in length, or
/// are padded with zeros to one length, as NumPy pads a list of `bytes`.
pub(super) struct JpegFiles<'a> {
    files: Value<'a>,
    /// How many files come before that of frame 0.
    skipped: usize,
}

impl<'a> JpegFiles<'a> {
    /// The files in `value`, or else `value` itself. `row_axes` is 1 if it has an axis of rows.
    pub fn find(field: &Field, mut value: Value<'a>, row_axes: usize) -> Result<Self, Value<'a>> {
        if !matches!(field.compression, Some(Codec::Jpeg { .. })) {
            return Err(value);
        }
        match (value.dtype, &value.offsets, &value.shape[..]) {
            (DType::Bytes(_), None, _) => {}
            (DType::U8, Some(offsets), _) if offsets.entry_axes == 0 => {}
            // No image has only one axis.
            (DType::U8, None, &[ref rows @ .., len])
                if rows.len() == row_axes && value.bytes.starts_with(jpeg::SIGNATURE) =>
            {
                let Ok(len) = len.try_into() else { return Err(value) };
                value.dtype = DType::Bytes(len);
                value.shape.pop();
            }
            _ => return Err(value),
        }
        Ok(Self { files: value, skipped: 0 })
    }

    /// The same files, for the frames from the second row on.
    pub fn without_first_row(&self) -> Self {
        Self { files: self.files.clone(), skipped: self.shape().iter().skip(1).product() }
    }

    /// The axes that count files.
    pub fn shape(&self) -> &[usize] {
        &self.files.shape
    }

    /// A frame's file, which is empty past the last.
    pub fn get(&self, frame: usize) -> &[u8] {
        let (Value { dtype, bytes, offsets, .. }, frame) = (&self.files, frame + self.skipped);
        if frame >= self.shape().iter().product() {
            return &[];
        }
        if let Some(offsets) = offsets {
            return &bytes[offsets.bytes(frame..frame + 1)];
        }
        let padded = &bytes[frame * dtype.size()..][..dtype.size()];
        &padded[..padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    /// The pixels of every file, of which each row has `frames`. Only decoding shows that a file is
    /// whole, and a writer compares pixels to see whether an observation continues its episode.
    ///
    /// Frames that come `as_stored` from a snapshot may also be empty, for zeros, or plain pixels.
    pub fn decode(
        &self,
        input: &InputField,
        frames: usize,
        as_stored: bool,
    ) -> Result<Bytes<'static>> {
        let InputField { key, field, width, .. } = input;
        let picture = Picture::of(&field.shape).expect("the schema has checked the shape");
        let (files, mut checkpoints) = (self.shape().iter().product::<usize>(), Checkpoints::new());
        let mut pixels = memory::zeros(files.saturating_mul(*width))?;
        for (at, frame) in pixels.chunks_exact_mut(*width).enumerate() {
            // The zeros before an episode's first frame have no file.
            let is_padding = field.pad == Pad::Zero && at % frames < frames - 1;
            if (is_padding || as_stored) && self.get(at).is_empty() {
                continue;
            } else if as_stored && self.get(at).len() == *width {
                frame.copy_from_slice(self.get(at));
                continue;
            }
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
