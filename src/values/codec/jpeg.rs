//! Images as JPEG.
//!
//! Two libraries share the work, each the faster at its part. `libjpeg-turbo-rs` encodes, and sees
//! only pixels of a checked size. `zune-jpeg` reads every JPEG, which may come from a user, a file
//! or a torn row: its parsing is safe Rust, and its strict mode refuses a file that was cut short.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libjpeg_turbo_rs::{PixelFormat, Subsampling};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::batch::Interleaving;
use crate::schema::Picture;

/// The first bytes of every JPEG.
pub(crate) const SIGNATURE: &[u8] = b"\xff\xd8\xff";
/// Decoding takes about as long as copying so many times the pixels.
pub(crate) const COST_OF_A_BYTE: usize = 16;
/// JPEG libraries keep a pixel's channels together.
const CHANNELS: Interleaving = Interleaving { parts: 3, piece: 1 };

pub(crate) struct Encoder {
    picture: Picture,
    quality: u8,
    /// An image that came with its channels first, with them last.
    interleaved: Vec<u8>,
    jpeg: Vec<u8>,
}

impl Encoder {
    pub fn new(picture: Picture, quality: u8) -> Self {
        Self { picture, quality, interleaved: Vec::new(), jpeg: Vec::new() }
    }

    /// None if the pixels cannot be encoded, or are no longer than their JPEG.
    pub fn encode(&mut self, pixels: &[u8]) -> Option<&[u8]> {
        let Picture { height, width, channels, .. } = self.picture;
        let pixels = if has_planes(self.picture) {
            self.interleaved.resize(pixels.len(), 0);
            CHANNELS.join(pixels, &mut self.interleaved);
            &self.interleaved
        } else {
            pixels
        };
        // Colour has half the resolution, as in the files of OpenCV and Pillow.
        let (format, subsampling) = match channels {
            1 => (PixelFormat::Grayscale, Subsampling::S444),
            _ => (PixelFormat::Rgb, Subsampling::S420),
        };
        let quality = self.quality;
        let encode =
            || libjpeg_turbo_rs::compress(pixels, width, height, format, quality, subsampling);
        self.jpeg = catch_unwind(encode).ok()?.ok()?;
        (self.jpeg.len() < pixels.len()).then_some(&self.jpeg)
    }
}

/// Fills `out` with the pixels of `picture`. An error says what `jpeg` is instead, such as "a broken
/// JPEG". Only its header is read unless it has the right size.
pub(crate) fn decode(picture: Picture, jpeg: &[u8], out: &mut [u8]) -> Result<(), String> {
    let colours = if picture.channels == 1 { ColorSpace::Luma } else { ColorSpace::RGB };
    let (mut decoder, found) = open(jpeg, colours)?;
    if found != (Picture { channels_first: false, ..picture }) {
        let Picture { height, width, channels, .. } = found;
        return Err(format!("a JPEG of height {height}, width {width} and {channels} channel(s)"));
    }
    if decoder.output_buffer_size() != Some(out.len()) {
        return Err("a JPEG of an unusual kind".into());
    }
    if !has_planes(picture) {
        return guarded(|| decoder.decode_into(out));
    }
    let mut pixels = vec![0; out.len()];
    guarded(|| decoder.decode_into(&mut pixels)).map(|()| CHANNELS.split(&pixels, out))
}

/// The size that a JPEG's header gives, with the channels last.
pub(crate) fn picture_in(jpeg: &[u8]) -> Option<Picture> {
    open(jpeg, ColorSpace::RGB).ok().map(|(_, picture)| picture)
}

fn has_planes(picture: Picture) -> bool {
    picture.channels_first && picture.channels > 1
}

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

/// Reads the header.
fn open(jpeg: &[u8], colours: ColorSpace) -> Result<(Decoder<'_>, Picture), String> {
    if !jpeg.starts_with(SIGNATURE) {
        return Err("bytes that are no JPEG".into());
    }
    let options = DecoderOptions::new_fast()
        .set_strict_mode(true)
        .set_max_height(u16::MAX.into())
        .set_max_width(u16::MAX.into())
        .jpeg_set_out_colorspace(colours);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(jpeg), options);
    guarded(|| decoder.decode_headers())?;
    let info = decoder.info().ok_or("a JPEG without an image")?;
    let (height, width, channels) = (info.height.into(), info.width.into(), info.components.into());
    Ok((decoder, Picture { height, width, channels, channels_first: false }))
}

/// A fault of the library on damaged bytes is an error like any other.
fn guarded<T>(call: impl FnOnce() -> Result<T, DecodeErrors>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(format!("a broken JPEG ({})", error.to_string().trim())),
        Err(_) => Err("a broken JPEG".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Picture, Vec<u8>, Vec<u8>) {
        let picture = Picture::of(&[3, 19, 30]).unwrap();
        let pixels: Vec<_> = (0..3 * 570).map(|at| (at / 570 * 80 + at % 30) as u8).collect();
        let jpeg = Encoder::new(picture, 90).encode(&pixels).unwrap().to_vec();
        (picture, pixels, jpeg)
    }

    #[test]
    fn a_jpeg_that_is_cut_anywhere_is_refused() {
        let (picture, pixels, jpeg) = sample();
        let mut out = vec![0; pixels.len()];
        decode(picture, &jpeg, &mut out).unwrap();
        assert!(out.iter().zip(&pixels).all(|(one, other)| one.abs_diff(*other) < 5));
        assert!((0..jpeg.len() - 2).all(|len| decode(picture, &jpeg[..len], &mut out).is_err()));
    }

    #[test]
    fn a_damaged_size_is_refused_before_anything_is_decoded() {
        let (picture, pixels, mut jpeg) = sample();
        let frame = jpeg.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
        jpeg[frame + 5..frame + 9].fill(0xfd);
        let error = decode(picture, &jpeg, &mut vec![0; pixels.len()]).unwrap_err();
        assert!(error.contains("height 65021"), "{error}");
    }
}
