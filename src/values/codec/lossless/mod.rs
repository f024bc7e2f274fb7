//! The lossless codec: each frame is a keyframe, or its XOR with the newest keyframe.
//!
//! `encoder.rs` chooses among the codings: marked words (`words.rs`), which decode fastest; marked
//! bytes (`bytes.rs`), which suit flat pictures; LZ4, which suits repeated patterns; and, for a
//! keyframe, none. `docs/coding.md` gives their bytes. The loops are written once, over the
//! `Kernels` of `portable.rs` or `x86.rs`.
//!
//! Everything here works on private memory, and the decoders are safe on any input.

mod bytes;
mod encoder;
mod kernels;
#[cfg(any(test, fuzzing))]
pub(crate) mod oracle;
mod padded;
mod portable;
#[cfg(test)]
mod tests;
mod words;
#[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
mod x86;

use std::collections::TryReserveError;

use bytes::Marked;
pub(crate) use encoder::Encoder;
use kernels::Kernels;

use super::{Coding, Damaged};

/// Returns `$body`, with `$kernels` bound to the fastest kernels that this processor can run.
macro_rules! with_kernels {
    (|$kernels:ident| $body:expr) => {{
        #[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
        if let Some($kernels) = x86::X86::<true>::detect() {
            return $body;
        } else if let Some($kernels) = x86::X86::<false>::detect() {
            return $body;
        }
        let $kernels = portable::Portable;
        $body
    }};
}

impl Encoder {
    /// Codes the next frame in no more bytes than it has. Allocates nothing.
    pub(crate) fn encode<'a>(&'a mut self, frame: &'a [u8]) -> (Coding, &'a [u8]) {
        with_kernels!(|kernels| self.encode_with(kernels, frame))
    }
}

/// Decodes a frame that stands alone into `out`, which has the frame's length.
pub(crate) fn decode_keyframe(coding: Coding, coded: &[u8], out: &mut [u8]) -> Result<(), Damaged> {
    with_kernels!(|kernels| decode_keyframe_with(kernels, coding, coded, out))
}

/// Turns `frame` from the decoded keyframe into the frame that `coded` stands for. `scratch` is as long.
pub(crate) fn apply(
    coding: Coding,
    coded: &[u8],
    scratch: &mut [u8],
    frame: &mut [u8],
) -> Result<(), Damaged> {
    with_kernels!(|kernels| apply_with(kernels, coding, coded, scratch, frame))
}

fn decode_keyframe_with(
    kernels: impl Kernels,
    coding: Coding,
    coded: &[u8],
    out: &mut [u8],
) -> Result<(), Damaged> {
    match coding {
        Coding::Raw if coded.len() == out.len() => {
            out.copy_from_slice(coded);
            Ok(())
        }
        Coding::Lz4 => decompress(coded, out),
        Coding::Runs => bytes::decode_runs(kernels, coded, out),
        _ => Err(Damaged),
    }
}

fn apply_with(
    kernels: impl Kernels,
    coding: Coding,
    coded: &[u8],
    scratch: &mut [u8],
    frame: &mut [u8],
) -> Result<(), Damaged> {
    match coding {
        Coding::Patch => words::apply(kernels, coded, frame),
        Coding::BytePatch => bytes::apply(kernels, Marked::Nonzero, coded, frame),
        Coding::RunsXor => bytes::apply(kernels, Marked::RunStarts, coded, frame),
        Coding::Lz4Xor => {
            decompress(coded, &mut scratch[..frame.len()]).map(|()| xor(frame, scratch))
        }
        _ => Err(Damaged),
    }
}

fn decompress(coded: &[u8], out: &mut [u8]) -> Result<(), Damaged> {
    match lz4_flex::block::decompress_into(coded, out) {
        Ok(len) if len == out.len() => Ok(()),
        _ => Err(Damaged),
    }
}

#[inline(always)]
fn xor(bytes: &mut [u8], changes: &[u8]) {
    bytes.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
}

fn zeroed<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>, TryReserveError> {
    let mut items = Vec::new();
    items.try_reserve_exact(len)?;
    items.resize(len, T::zeroed());
    Ok(items)
}
