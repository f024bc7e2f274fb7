//! Images as JPEG.

use crate::schema::Picture;

pub(crate) struct Encoder;

impl Encoder {
    pub fn new(_picture: Picture, _quality: u8) -> Self {
        Self
    }

    pub fn encode(&mut self, _pixels: &[u8]) -> Option<&[u8]> {
        None
    }
}

pub(crate) fn decode(_picture: Picture, _jpeg: &[u8], _out: &mut [u8]) -> Result<(), String> {
    Err("it is no JPEG".into())
}
