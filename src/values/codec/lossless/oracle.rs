//! What must hold of the codec on any input. The tests and the fuzzer both check it.

use super::kernels::Kernels;
use super::portable::Portable;
use super::{Coding, Encoder, apply_with, decode_keyframe_with};

pub(super) const CODINGS: [Coding; 7] = [
    Coding::Raw,
    Coding::Lz4,
    Coding::Runs,
    Coding::Patch,
    Coding::BytePatch,
    Coding::RunsXor,
    Coding::Lz4Xor,
];

/// Takes two bytes of `input` for a frame's size, and the rest both as coded bytes and as frames.
pub fn any_bytes(input: &[u8]) {
    let Some((&size, rest)) = input.split_first_chunk() else { return };
    let frame_bytes = 1 + usize::from(u16::from_le_bytes(size)) % 5000;
    let keyframe: Vec<u8> = (0..frame_bytes).map(|at| at as u8).collect();
    for coding in CODINGS {
        decode(coding, rest, &keyframe);
    }
    round_trip(frame_bytes, 16, &Vec::from_iter(rest.chunks_exact(frame_bytes).take(32)));
}

/// The value of `$body`, which must be the same with all the kernels that this processor can run.
macro_rules! agreed {
    (|$kernels:ident| $body:expr) => {{
        let $kernels = Portable;
        let portable = $body;
        #[cfg(all(target_arch = "x86_64", not(stepring_portable)))]
        {
            use super::x86::X86;
            assert!(
                X86::<false>::detect().is_none_or(|$kernels| $body == portable),
                "AVX2 disagrees"
            );
            assert!(
                X86::<true>::detect().is_none_or(|$kernels| $body == portable),
                "AVX-512 disagrees"
            );
        }
        portable
    }};
}

/// The frame, unless the bytes are refused.
pub(super) fn decode(coding: Coding, coded: &[u8], keyframe: &[u8]) -> Option<Vec<u8>> {
    agreed!(|kernels| {
        let mut frame = keyframe.to_vec();
        let result = match coding.needs_keyframe() {
            true => apply_with(kernels, coding, coded, &mut keyframe.to_vec(), &mut frame),
            false => decode_keyframe_with(kernels, coding, coded, &mut frame),
        };
        result.ok().map(|()| frame)
    })
}

/// The coded frames, once each has been seen to decode to its frame.
pub(super) fn round_trip(
    frame_bytes: usize,
    longest_group: usize,
    frames: &[&[u8]],
) -> Vec<(Coding, Vec<u8>)> {
    let all = agreed!(|kernels| encode(
        kernels,
        Encoder::new(frame_bytes, longest_group).unwrap(),
        frames
    ));
    let (mut keyframe, mut served) = (&vec![0xAA; frame_bytes][..], longest_group);
    for (&frame, (coding, coded)) in frames.iter().zip(&all) {
        assert!(
            decode(*coding, coded, keyframe).as_deref() == Some(frame),
            "{coding:?} changed a frame"
        );
        (keyframe, served) =
            if coding.needs_keyframe() { (keyframe, served + 1) } else { (frame, 1) };
        assert!(coded.len() <= frame_bytes && served <= longest_group);
    }
    all
}

fn encode(kernels: impl Kernels, mut encoder: Encoder, frames: &[&[u8]]) -> Vec<(Coding, Vec<u8>)> {
    let encode_one = |frame: &&[u8]| {
        let (coding, coded) = encoder.encode_with(kernels, frame);
        (coding, coded.to_vec())
    };
    frames.iter().map(encode_one).collect()
}
