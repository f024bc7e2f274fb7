//! Copying pinned rows into a file, ahead of the collectors that want their rows back.

use std::ops::Range;
use std::path::Path;

use super::columns::{ColumnWriter, Compression};
use super::heap_write::HeapCopier;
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
    // Once a writer has revoked the pins, any other error may come from rows that it overwrote.
    let check_pins = |pins: &Pins| {
        ensure!(
            pins.were_kept(),
            Timeout,
            "writing {path:?} held up a collector for max_stall and was given up; use a faster \
             disk, or raise max_stall"
        );
        Ok(())
    };
    let heap = HeapCopier::measure(values, &columns, manifest);
    let mut heap = check_pins(pins).and(heap)?;
    let staging = columns.iter().map(|spec| {
        let rows = if spec.is_staged() { layout::rows_at_once(row_bytes).min(rows) } else { 0 };
        Column::unfilled(DType::U8, &[spec.width * rows])
    });
    let mut staging = staging.collect::<Result<Vec<_>>>()?;
    let mut sink = ColumnWriter::new(output, path, &columns, heap.starts(&offsets), compression)?;
    heap.begin(&mut sink)?;

    // The mean bytes of a row in each lane.
    let widths = manifest.lanes.iter().zip(heap.lane_bytes());
    let widths: Vec<_> = widths.map(|(it, bytes)| row_bytes + bytes / it.rows().max(1)).collect();
    let total: usize =
        manifest.lanes.iter().zip(&widths).map(|(it, width)| it.rows() * width).sum();
    let task = format!("saving {path:?}");
    let mut next: Vec<_> = manifest.lanes.iter().map(|saved| saved.start).collect();
    let (mut pending, mut done): (Vec<_>, _) = (lanes.iter().map(|lane| (0, lane)).collect(), 0);
    while done < total {
        pending.retain(|(_, lane)| next[lane.index] < manifest.lanes[lane.index].end);
        pending.iter_mut().for_each(|(slack, lane)| *slack = lane.slack(next[lane.index]));
        pending.sort_by_key(|&(slack, _)| slack);
        // With very many lanes, sorting them again for each piece would cost more than the copy.
        for &(slack, lane) in &pending[..pending.len().div_ceil(16)] {
            let (saved, from) = (&manifest.lanes[lane.index], next[lane.index]);
            let width = widths[lane.index];
            let (least, most) = ((LEAST_PIECE_BYTES / width).max(1), layout::rows_at_once(width));
            // A lane whose writer is close gets a small piece, so that the next lane is freed soon.
            let to = saved.end.min(from + slack.clamp(least as u64, most as u64));
            values.read_all_ahead(lane, from..saved.end.min(to + most as u64));
            let piece = PinnedRows::new(lane, saved, from..to);
            piece.copy_all(values, &columns, &mut staging)?;
            for (at, spec) in columns.iter().enumerate().filter(|(_, spec)| spec.is_staged()) {
                let bytes = &staging[at].bytes()[..(to - from) as usize * spec.width];
                sink.append(at, lane.index, bytes)?;
            }
            let copied = heap.copy(lane.index, &piece.slots, &mut sink);
            kill_point("save.copied");
            check_pins(pins).and(copied)?;
            if manifest.recording.is_none() {
                pins.raise(lane.index, (to < saved.end).then_some(to));
            }
            kill_point("save.raised");
            (next[lane.index], done) = (to, done + (to - from) as usize * width);
            host::progress(&task, done as u64, total as u64)?;
        }
    }
    manifest.crc32 = sink.finish()?;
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
        for (spec, column) in columns.iter().zip(staging).filter(|(spec, _)| spec.is_staged()) {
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
            Content::Field(_) | Content::Items { .. } | Content::PartOfItems => {}
            Content::Priority => fill(out, |at| lanes.priority_at(slots[at])),
            Content::Flags if lanes.disablings() > 0 => fill(out, |at| {
                let is_disabled = lanes.signed_priority_at(slots[at]).is_sign_negative();
                flags[at].bits() | if is_disabled { layout::DISABLED } else { 0 }
            }),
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

impl FileColumn {
    /// Whether it is copied here, and not by the [`HeapCopier`].
    fn is_staged(&self) -> bool {
        !matches!(self.content, Content::Items { .. } | Content::PartOfItems)
    }
}

fn fill<T: bytemuck::Pod>(out: &mut [u8], value: impl Fn(usize) -> T) {
    bytemuck::cast_slice_mut(out).iter_mut().enumerate().for_each(|(at, out)| *out = value(at));
}

fn mark(out: &mut [u8], is_set: impl Fn(usize) -> bool) {
    fill(out, |at| u8::from(is_set(at)));
}
