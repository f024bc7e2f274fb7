//! Copying pinned stretches into a file, ahead of the collectors that want their rows back.

use std::ops::Range;
use std::path::Path;

use crc32fast::Hasher;

use super::Compression;
use super::layout::{self, Content, Manifest, Track};
use super::sink::Sink;
use crate::error::ensure;
use crate::lane::{Flags, Lane, NO_SLOT, Pins, Place, SavedLane};
use crate::segment::{kill_point, os};
use crate::store::hdf5::Output;
use crate::values::{Access, Request, Values};
use crate::{Column, DType, Result, host};

/// A piece costs a system call for each dataset, so none is smaller than this.
const LEAST_PIECE_BYTES: usize = 64 << 10;

/// Writes the stretches of `manifest` to `temporary`, which errors call `path`. A snapshot's pins
/// rise as its rows are copied. A recording's stay, as its steps must be kept if the file fails.
pub(super) fn write(
    (temporary, path): (&Path, &Path),
    values: &Values,
    manifest: &mut Manifest,
    pins: &mut Pins,
    compression: Option<Compression>,
) -> Result<()> {
    let lanes = &values.lanes;
    let (tracks, offsets) = (layout::tracks(&lanes.schema), manifest.offsets());
    let (rows, row_bytes) = (offsets[manifest.lanes.len()], layout::row_bytes(&tracks));
    let (least, most) = ((LEAST_PIECE_BYTES / row_bytes).max(1), layout::rows_at_once(row_bytes));
    let staging =
        tracks.iter().map(|track| Column::unfilled(DType::U8, &[track.width * most.min(rows)]));
    let mut staging = staging.collect::<Result<Vec<_>>>()?;
    let output = Output::create(temporary, path)?;
    let mut sink = Sink::new(&output, path, &tracks, &offsets, compression)?;

    let task = format!("saving {path:?}");
    let mut checksums = vec![0; manifest.lanes.len() * tracks.len()];
    let mut next: Vec<_> = manifest.lanes.iter().map(|stretch| stretch.start).collect();
    let (mut pending, mut done): (Vec<_>, _) = (lanes.iter().map(|lane| (0, lane)).collect(), 0);
    while done < rows {
        pending.retain(|(_, lane)| next[lane.index] < manifest.lanes[lane.index].end);
        pending.iter_mut().for_each(|(slack, lane)| *slack = lane.slack(next[lane.index]));
        pending.sort_by_key(|&(slack, _)| slack);
        // Among very many lanes, looking at all of them for each piece would cost more than it.
        for &(slack, lane) in &pending[..pending.len().div_ceil(16)] {
            let (stretch, from) = (&manifest.lanes[lane.index], next[lane.index]);
            // Small pieces first, so that every lane soon has some slack.
            let to = stretch.end.min(from + slack.clamp(least as u64, most as u64));
            values.read_ahead(lane, from..stretch.end.min(to + most as u64));
            Piece::new(lane, stretch, from..to).copy_all(values, &tracks, &mut staging)?;
            let own = &mut checksums[lane.index * tracks.len()..];
            for (at, (track, checksum)) in tracks.iter().zip(own).enumerate() {
                let bytes = &staging[at].bytes()[..(to - from) as usize * track.width];
                let mut hasher = Hasher::new_with_initial(*checksum);
                hasher.update(bytes);
                *checksum = hasher.finalize();
                sink.put(at, offsets[lane.index] + (from - stretch.start) as usize, bytes)?;
            }
            kill_point("save.copied");
            ensure!(
                pins.were_kept(),
                Timeout,
                "writing {path:?} held up a collector for max_stall and was given up; use a faster \
                 disk, or raise max_stall"
            );
            if manifest.recording.is_none() {
                pins.raise(lane.index, (to < stretch.end).then_some(to));
            }
            kill_point("save.raised");
            (next[lane.index], done) = (to, done + (to - from) as usize);
            host::progress(&task, (done * row_bytes) as u64, (rows * row_bytes) as u64)?;
        }
    }
    sink.finish()?;

    for (at, track) in tracks.iter().enumerate() {
        let mut whole = Hasher::new();
        for (stretch, own) in manifest.lanes.iter().zip(checksums.chunks(tracks.len())) {
            let len = (stretch.rows() * track.width) as u64;
            whole.combine(&Hasher::new_with_initial_len(own[at], len));
        }
        manifest.crc32.insert(track.name.clone(), whole.finalize());
    }
    describe(&output, manifest)?;
    kill_point("save.described");
    output.close()
}

fn describe(output: &Output, manifest: &Manifest) -> Result<()> {
    let json = serde_json::to_vec(manifest).expect("strings and numbers always serialise");
    output.write(layout::MANIFEST, &json, &[])?;
    output.set("", layout::VERSION_ATTR, layout::VERSION)?;
    output.set("", layout::CHECKSUM_ATTR, u64::from(crc32fast::hash(&json)))?;
    output.set("", layout::TIME_ATTR, os::now())
}

/// Consecutive rows of a stretch, and the one after them.
struct Piece<'a> {
    lane: Lane<'a>,
    /// The position of the first row whose step belongs to the stretch.
    first: usize,
    /// `NO_SLOT` past the end of the stretch, which reads as zeros.
    slots: Vec<u32>,
    flags: Vec<Flags>,
}

impl<'a> Piece<'a> {
    fn new(lane: Lane<'a>, stretch: &SavedLane, rows: Range<u64>) -> Self {
        let mut slots: Vec<_> =
            lane.slots(rows.start..stretch.end.min(rows.end + 1)).into_iter().flatten().collect();
        slots.resize((rows.end + 1 - rows.start) as usize, NO_SLOT);
        let flags = slots.iter().map(|&slot| lane.lanes.flags_at(slot)).collect();
        Self { lane, first: stretch.first.saturating_sub(rows.start) as usize, slots, flags }
    }

    fn slots(&self, track: &Track) -> &[u32] {
        &self.slots[track.shift..][..self.slots.len() - 1]
    }

    /// Fills the start of a column for each track. A step's mutable fields come from one update.
    fn copy_all(&self, values: &Values, tracks: &[Track], columns: &mut [Column]) -> Result<()> {
        let mut requests = Vec::new();
        for (track, column) in tracks.iter().zip(columns) {
            let out = &mut column.bytes_mut()[..self.slots(track).len() * track.width];
            match track.content {
                Content::Field(leaf) => requests.push(Request::new(leaf, self.slots(track), out)),
                _ => self.copy(track, out),
            }
        }
        values.gather(&mut requests, Access::AsStored)
    }

    fn copy(&self, track: &Track, out: &mut [u8]) {
        let (lanes, slots) = (self.lane.lanes, self.slots(track));
        let flags = &self.flags[track.shift..];
        let is_step = |at: usize| flags[at].intersects(Flags::STEP);
        let place = |at: usize| -> Place { lanes.place_at(slots[at]) };
        match track.content {
            Content::Field(_) => {}
            Content::Priority => fill(out, |at| lanes.priority_at(slots[at])),
            Content::Flags => fill(out, |at| flags[at].bits()),
            Content::Lane => fill(out, |_| self.lane.index as u16),
            Content::Episode => fill(out, |at| place(at).episode),
            Content::Step => fill(out, |at| place(at).step + u64::from(is_step(at))),
            Content::Mask => mark(out, |at| is_step(at) && at + 1 >= self.first),
            Content::IsLast => mark(out, |at| is_step(at) && !is_step(at + 1)),
            Content::HasNext => {
                mark(out, |at| is_step(at) && !flags[at].intersects(Flags::NO_NEXT))
            }
            Content::Flag(flag) => mark(out, |at| flags[at].intersects(flag)),
        }
    }
}

fn fill<T: bytemuck::Pod>(out: &mut [u8], value: impl Fn(usize) -> T) {
    bytemuck::cast_slice_mut(out).iter_mut().enumerate().for_each(|(at, out)| *out = value(at));
}

fn mark(out: &mut [u8], is_set: impl Fn(usize) -> bool) {
    fill(out, |at| u8::from(is_set(at)));
}
