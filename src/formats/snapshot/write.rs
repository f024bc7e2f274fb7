//! Copying pinned saved_lanes into a file, ahead of the collectors that want their rows back.

use std::ops::Range;
use std::path::Path;

use crc32fast::Hasher;

use super::columns::{ColumnWriter, Compression};
use super::layout::{self, Content, FileColumn};
use super::manifest::{Manifest, StoredLane};
use crate::dataset::ArraySink;
use crate::error::ensure;
use crate::lane::{Flags, Lane, NO_SLOT, Pins, Place};
use crate::segment::kill_point;
use crate::values::{Access, Request, Values};
use crate::{Column, DType, Result, host};

/// A piece costs a system call for each dataset, so none is smaller than this.
const LEAST_PIECE_BYTES: usize = 64 << 10;

/// Writes the rows of `manifest` to `output`, which errors call `path`. A snapshot's pins
/// rise as its rows are copied. A recording's stay, as its steps must be kept if the file fails.
pub(crate) fn write(
    output: &dyn ArraySink,
    path: &Path,
    values: &Values,
    manifest: &mut Manifest,
    pins: &mut Pins,
    compression: Option<Compression>,
) -> Result<()> {
    let lanes = &values.lanes;
    let (columns, offsets) = (layout::columns(&lanes.schema), manifest.offsets());
    let (rows, row_bytes) = (offsets[manifest.lanes.len()], layout::row_bytes(&columns));
    let (least, most) = ((LEAST_PIECE_BYTES / row_bytes).max(1), layout::rows_at_once(row_bytes));
    let staging =
        columns.iter().map(|spec| Column::unfilled(DType::U8, &[spec.width * most.min(rows)]));
    let mut staging = staging.collect::<Result<Vec<_>>>()?;
    let mut sink = ColumnWriter::new(output, path, &columns, &offsets, compression)?;

    let task = format!("saving {path:?}");
    let mut checksums = vec![0; manifest.lanes.len() * columns.len()];
    let mut next: Vec<_> = manifest.lanes.iter().map(|saved| saved.start).collect();
    let (mut pending, mut done): (Vec<_>, _) = (lanes.iter().map(|lane| (0, lane)).collect(), 0);
    while done < rows {
        pending.retain(|(_, lane)| next[lane.index] < manifest.lanes[lane.index].end);
        pending.iter_mut().for_each(|(slack, lane)| *slack = lane.slack(next[lane.index]));
        pending.sort_by_key(|&(slack, _)| slack);
        // With very many lanes, sorting them again for each piece would cost more than the copy.
        for &(slack, lane) in &pending[..pending.len().div_ceil(16)] {
            let (saved, from) = (&manifest.lanes[lane.index], next[lane.index]);
            // A lane whose writer is close gets a small piece, so that the next lane is freed soon.
            let to = saved.end.min(from + slack.clamp(least as u64, most as u64));
            values.read_all_ahead(lane, from..saved.end.min(to + most as u64));
            PinnedRows::new(lane, saved, from..to).copy_all(values, &columns, &mut staging)?;
            let own = &mut checksums[lane.index * columns.len()..];
            for (at, (spec, checksum)) in columns.iter().zip(own).enumerate() {
                let bytes = &staging[at].bytes()[..(to - from) as usize * spec.width];
                let mut hasher = Hasher::new_with_initial(*checksum);
                hasher.update(bytes);
                *checksum = hasher.finalize();
                sink.put(at, offsets[lane.index] + (from - saved.start) as usize, bytes)?;
            }
            kill_point("save.copied");
            ensure!(
                pins.were_kept(),
                Timeout,
                "writing {path:?} held up a collector for max_stall and was given up; use a faster \
                 disk, or raise max_stall"
            );
            if manifest.recording.is_none() {
                pins.raise(lane.index, (to < saved.end).then_some(to));
            }
            kill_point("save.raised");
            (next[lane.index], done) = (to, done + (to - from) as usize);
            host::progress(&task, (done * row_bytes) as u64, (rows * row_bytes) as u64)?;
        }
    }
    sink.finish()?;

    for (at, spec) in columns.iter().enumerate() {
        let mut whole = Hasher::new();
        for (saved, own) in manifest.lanes.iter().zip(checksums.chunks(columns.len())) {
            let len = (saved.rows() * spec.width) as u64;
            whole.combine(&Hasher::new_with_initial_len(own[at], len));
        }
        manifest.crc32.insert(spec.name.clone(), whole.finalize());
    }
    manifest.write(output)?;
    kill_point("save.described");
    Ok(())
}

/// Consecutive rows of a lane, and the one after them.
struct PinnedRows<'a> {
    lane: Lane<'a>,
    /// The position of the first row whose step belongs to the saved rows.
    first: usize,
    /// `NO_SLOT` past the end of the saved rows, which reads as zeros.
    slots: Vec<u32>,
    flags: Vec<Flags>,
}

impl<'a> PinnedRows<'a> {
    fn new(lane: Lane<'a>, saved: &StoredLane, rows: Range<u64>) -> Self {
        let mut slots: Vec<_> =
            lane.slots(rows.start..saved.end.min(rows.end + 1)).into_iter().flatten().collect();
        slots.resize((rows.end + 1 - rows.start) as usize, NO_SLOT);
        let flags = slots.iter().map(|&slot| lane.lanes.flags_at(slot)).collect();
        Self { lane, first: saved.first.saturating_sub(rows.start) as usize, slots, flags }
    }

    fn slots(&self, spec: &FileColumn) -> &[u32] {
        &self.slots[spec.shift..][..self.slots.len() - 1]
    }

    /// Fills the start of each `staging` column. A step's mutable fields come from one update.
    fn copy_all(
        &self,
        values: &Values,
        columns: &[FileColumn],
        staging: &mut [Column],
    ) -> Result<()> {
        let mut requests = Vec::new();
        for (spec, column) in columns.iter().zip(staging) {
            let out = &mut column.bytes_mut()[..self.slots(spec).len() * spec.width];
            match spec.content {
                Content::Field(leaf) => requests.push(Request::new(leaf, self.slots(spec), out)),
                _ => self.copy(spec, out),
            }
        }
        values.gather(&mut requests, Access::AsStored)
    }

    fn copy(&self, spec: &FileColumn, out: &mut [u8]) {
        let (lanes, slots) = (self.lane.lanes, self.slots(spec));
        let flags = &self.flags[spec.shift..];
        let is_step = |at: usize| flags[at].intersects(Flags::STEP);
        let place = |at: usize| -> Place { lanes.place_at(slots[at]) };
        match spec.content {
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
