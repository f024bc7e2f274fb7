//! Chooses a coding for each frame, and when to start a keyframe.

use std::collections::TryReserveError;

use super::bytes::{ByteMarks, Marked};
use super::kernels::{Kernels, REACH};
use super::padded::Padded;
use super::words::WordMarks;
use super::{Coding, xor, zeroed};

/// Codes the frames of one field of one lane, in order. It takes the memory of four and a half frames.
pub(crate) struct Encoder {
    keyframe: Padded,
    newest: Padded,
    /// The frame before `newest` until that has been compared with it, and then room for an XOR.
    spare: Padded,
    words: WordMarks,
    nonzero: ByteMarks,
    run_starts: ByteMarks,
    coded: Vec<u8>,
    longest_group: usize,
    group: Group,
    keyframe_lz4: Lz4Trials,
    changes_lz4: Lz4Trials,
}

/// The newest keyframe and the frames that refer to it.
#[derive(Default)]
struct Group {
    frames: usize,
    keyframe_len: usize,
    /// The bytes that its frames would have saved by referring each to the frame before it.
    stale_bytes: usize,
}

impl Encoder {
    /// A keyframe will serve at most `longest_group` frames, itself among them.
    pub(crate) fn new(frame_bytes: usize, longest_group: usize) -> Result<Self, TryReserveError> {
        Ok(Self {
            keyframe: Padded::new(frame_bytes)?,
            newest: Padded::new(frame_bytes)?,
            spare: Padded::new(frame_bytes)?,
            words: WordMarks::new(frame_bytes)?,
            nonzero: ByteMarks::new(frame_bytes)?,
            run_starts: ByteMarks::new(frame_bytes)?,
            coded: zeroed(lz4_flex::block::get_maximum_output_size(frame_bytes) + REACH)?,
            longest_group,
            group: Group::default(),
            keyframe_lz4: Lz4Trials::default(),
            changes_lz4: Lz4Trials::default(),
        })
    }

    /// Makes the next frame a keyframe.
    pub(crate) fn restart(&mut self) {
        self.group = Group::default();
    }

    pub(super) fn encode_with<'a>(
        &'a mut self,
        kernels: impl Kernels,
        frame: &'a [u8],
    ) -> (Coding, &'a [u8]) {
        std::mem::swap(&mut self.newest, &mut self.spare);
        self.newest.frame_mut().copy_from_slice(frame);
        let continues = (1..self.longest_group).contains(&self.group.frames);
        let changes = if continues { self.encode_changes(kernels) } else { None };
        match changes.unwrap_or_else(|| self.encode_keyframe(kernels)) {
            (Coding::Raw, _) => (Coding::Raw, frame),
            (coding, len) => (coding, &self.coded[..len]),
        }
    }

    /// Codes the newest frame's XOR with the keyframe, unless a new keyframe is cheaper.
    fn encode_changes(&mut self, kernels: impl Kernels) -> Option<(Coding, usize)> {
        let frame_bytes = self.newest.frame().len();
        let step_len = self.words.find(kernels, &self.newest, &self.spare);
        let words_len = self.words.find(kernels, &self.newest, &self.keyframe);
        let (mut coding, mut len) = (Coding::Patch, words_len);

        // Even a short keyframe has a price in time, since a stack that spans two decodes both.
        let keyframe_price = self.group.keyframe_len.max(frame_bytes / 8);
        let longest = keyframe_price.min(worth_decoding(frame_bytes));

        // The other codings are slower to decode, so they must save a share of the frame, or a keyframe.
        let worth_slowness = frame_bytes / 16;
        if words_len > 2 * worth_slowness {
            self.spare.frame_mut().copy_from_slice(self.newest.frame());
            kernels.enabled(
                #[inline(always)]
                || xor(self.spare.frame_mut(), self.keyframe.frame()),
            );
            let bytes_len = self.nonzero.find(kernels, Marked::Nonzero, &self.spare);
            let runs_len = self.run_starts.find(kernels, Marked::RunStarts, &self.spare);
            if bytes_len.min(runs_len) + worth_slowness < words_len || words_len > longest {
                (coding, len) = if bytes_len <= runs_len {
                    (Coding::BytePatch, bytes_len)
                } else {
                    (Coding::RunsXor, runs_len)
                };
            }
            if let Some(lz4_len) =
                self.changes_lz4.compress(self.spare.frame(), len, &mut self.coded)
            {
                (coding, len) = (Coding::Lz4Xor, lz4_len);
            }
        }

        // A keyframe is replaced once its age has cost as much as a new one would.
        let stale_share = words_len.saturating_sub(step_len) as f64 / words_len as f64;
        self.group.stale_bytes += (len as f64 * stale_share) as usize;
        if self.group.stale_bytes > keyframe_price || len > longest {
            return None;
        }
        self.group.frames += 1;
        match coding {
            Coding::Patch => {
                self.words.write(kernels, &self.newest, &self.keyframe, &mut self.coded)
            }
            Coding::BytePatch => self.nonzero.write(kernels, &self.spare, &mut self.coded),
            Coding::RunsXor => self.run_starts.write(kernels, &self.spare, &mut self.coded),
            _ => {}
        }
        Some((coding, len))
    }

    fn encode_keyframe(&mut self, kernels: impl Kernels) -> (Coding, usize) {
        let frame = self.newest.frame();
        self.keyframe.frame_mut().copy_from_slice(frame);
        let runs_len = self.run_starts.find(kernels, Marked::RunStarts, &self.newest);
        let (coding, len) =
            if let Some(len) = self.keyframe_lz4.compress(frame, runs_len, &mut self.coded) {
                (Coding::Lz4, len)
            } else if runs_len <= worth_decoding(frame.len()) {
                self.run_starts.write(kernels, &self.newest, &mut self.coded);
                (Coding::Runs, runs_len)
            } else {
                (Coding::Raw, frame.len())
            };
        self.group = Group { frames: 1, keyframe_len: len, stale_bytes: 0 };
        (coding, len)
    }
}

/// The longest coded form that saves enough to be worth the time of decoding it.
fn worth_decoding(frame_bytes: usize) -> usize {
    frame_bytes - frame_bytes.div_ceil(8)
}

/// Decides when LZ4 is tried. It is several times slower than the other codings in both directions,
/// so it is for frames that they serve badly, and is tried ever more rarely while it does no better.
#[derive(Default)]
struct Lz4Trials {
    /// Frames to pass over before the next trial.
    wait: u8,
    last_wait: u8,
}

impl Lz4Trials {
    const LONGEST_WAIT: u8 = 63;

    /// The length of `bytes` as compressed into `out`, if that is well below `best_len`.
    fn compress(&mut self, bytes: &[u8], best_len: usize, out: &mut [u8]) -> Option<usize> {
        if best_len <= bytes.len() / 2 {
            return None;
        }
        if self.wait > 0 {
            self.wait -= 1;
            return None;
        }
        let len = lz4_flex::block::compress_into(bytes, out)
            .expect("there is room for LZ4's longest output");
        let better = len <= (best_len - best_len / 3).min(worth_decoding(bytes.len()));
        self.last_wait = if better { 0 } else { (2 * self.last_wait + 1).min(Self::LONGEST_WAIT) };
        self.wait = self.last_wait;
        better.then_some(len)
    }
}
