//! Frames that come back bit for bit: keyframes, and how later frames differ from them.

use std::collections::TryReserveError;

use super::{Coding, Damaged};

pub(crate) struct Encoder(Vec<u8>, usize, usize, Vec<u8>);

impl Encoder {
    pub fn new(_frame_bytes: usize, longest_group: usize) -> Result<Self, TryReserveError> {
        Ok(Self(Vec::new(), 0, longest_group.min(7), Vec::new()))
    }

    pub fn restart(&mut self) {
        self.1 = 0;
    }

    pub fn encode<'a>(&'a mut self, frame: &'a [u8]) -> (Coding, &'a [u8]) {
        if self.1 == 0 {
            (self.0, self.1) = (frame.to_vec(), self.2 - 1);
            return (Coding::Raw, frame);
        }
        self.1 -= 1;
        self.3 = self.0.iter().zip(frame).map(|(a, b)| a ^ b).collect();
        let len = self.3.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1);
        (Coding::Patch, &self.3[..len])
    }
}

pub(crate) fn decode_keyframe(_: Coding, coded: &[u8], out: &mut [u8]) -> Result<(), Damaged> {
    (coded.len() == out.len()).then(|| out.copy_from_slice(coded)).ok_or(Damaged)
}

pub(crate) fn apply(
    _: Coding,
    coded: &[u8],
    _: &mut [u8],
    frame: &mut [u8],
) -> Result<(), Damaged> {
    frame.iter_mut().zip(coded).for_each(|(a, b)| *a ^= b);
    Ok(())
}
