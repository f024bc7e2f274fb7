//! Putting a snapshot back, row for row, into a new buffer with its lanes and its fields.
//!
//! A field may be stored in another way there. Coded bytes are kept wherever its codec can read them.

use std::mem::discriminant;
use std::ops::Range;

use super::file::SnapshotFile;
use super::layout;
use crate::dataset::{Restorable, ranges};
use crate::error::ensure;
use crate::lane::{Lane, Lanes};
use crate::schema::Leaf;
use crate::values::{HeapRestorer, Values};
use crate::{DType, Field, Result, Schema, host};

impl Restorable for SnapshotFile {
    fn suits(&self, schema: &Schema) -> bool {
        let (own, wanted) = (self.schema.leaves(), schema.leaves());
        let is_alike = |(own, wanted): (&Leaf, &Leaf)| {
            let (from, Field { compression, join_axis, max_length, .. }) =
                (&own.field, &wanted.field);
            let takes_text = wanted.field.dtype == DType::Str
                && matches!(from.dtype, DType::Bytes(_))
                && *from == Field::scalar(from.dtype);
            let (compression, join_axis) = (*compression, *join_axis);
            let max_length = from.max_length.map(|most| most.max(max_length.unwrap_or(0)));
            own.key == wanted.key
                && (takes_text
                    || wanted.field == Field { compression, join_axis, max_length, ..from.clone() })
        };
        (self.schema.has_episodes(), own.len()) == (schema.has_episodes(), wanted.len())
            && own.iter().zip(wanted).all(is_alike)
    }

    fn capacity(&self) -> usize {
        self.manifest.lane_capacity as usize * self.manifest.lanes.len()
    }

    fn longest_lane(&self) -> usize {
        self.manifest.lanes.iter().map(|lane| lane.rows()).max().unwrap_or(0)
    }

    fn restore(&self, values: &Values) -> Result<Vec<u64>> {
        let lanes = &values.lanes;
        let (task, row_bytes) = (format!("loading {:?}", self.path), self.row_bytes());
        let total = (self.manifest.offsets()[lanes.count()] * row_bytes) as u64;
        let mut done = 0;
        for (lane, saved) in lanes.iter().zip(&self.manifest.lanes) {
            let saved = &saved.saved();
            let (mut place, mut heap) = (saved.place, HeapRestorer::new(values, lane));
            for rows in ranges(0..saved.rows(), layout::rows_at_once(row_bytes)) {
                // The file has no values for the oldest row but its frames: no step needs them.
                let shifted = |spec: usize| {
                    let shift = self.columns[spec].shift;
                    let from = rows.start.max(shift);
                    (from, from - shift..rows.end - shift)
                };
                for leaf in 0..lanes.schema.leaves().len() {
                    let (from, own) = shifted(leaf);
                    let slots =
                        lane.slots(saved.start + from as u64..saved.start + rows.end as u64);
                    self.restore_leaf(leaf, lane.index, own, slots, values, &mut heap)?;
                }
                let (from, own) = shifted(self.priorities());
                let priorities = self.rows(self.priorities(), lane.index, own)?;
                let priorities = priorities.as_slice::<f32>()?;
                let disabled = self.disabled(lane.index, rows.clone())?;
                if disabled.contains(&true) {
                    lanes.expect_disabled()?;
                }
                let slots =
                    lane.slots(saved.start + rows.start as u64..saved.start + rows.end as u64);
                let flagged = rows.clone().zip(self.flags(lane.index, rows.clone())?);
                for ((at, flags), slot) in flagged.zip(slots.into_iter().flatten()) {
                    place = if at == 0 { place } else { place.next(flags) };
                    let row = saved.start + at as u64;
                    let priority = at.checked_sub(from).map_or(0.0, |at| priorities[at]);
                    let priority = if disabled[at - rows.start] { -priority } else { priority };
                    lanes.describe(slot, row, flags, place, priority);
                }
                done += (rows.len() * row_bytes) as u64;
                host::progress(&task, done, total)?;
            }
            lane.resume_from(saved);
        }
        lanes.raise_default_priority(self.manifest.default_priority);
        Ok(self.manifest.lanes.iter().map(|lane| lane.end).collect())
    }

    fn carry_totals(&self, lanes: &Lanes, kept_lanes: bool) {
        let finished = |lane: Lane<'_>| lane.finished(u64::MAX).last().map_or(0, |it| it.number);
        let own: Vec<_> =
            lanes.iter().map(|it| (it.census().steps_written, finished(it))).collect();
        let saved = (self.manifest.lanes.iter())
            .map(|it| (it.steps_written, it.finished.last().map_or(0, |it| it.number)));
        let lacking = |saved: (u64, u64), own: (u64, u64)| {
            (saved.0.saturating_sub(own.0), saved.1.saturating_sub(own.1))
        };
        if kept_lanes {
            for ((lane, saved), &own) in lanes.iter().zip(saved).zip(&own) {
                let (steps, episodes) = lacking(saved, own);
                lane.credit(steps, episodes);
            }
        } else {
            let add = |a: (u64, u64), b: (u64, u64)| (a.0 + b.0, a.1 + b.1);
            let (steps, episodes) =
                lacking(saved.fold((0, 0), add), own.iter().copied().fold((0, 0), add));
            // A lane counts its episodes by its newest, so it must have finished one.
            let lane = own.iter().position(|&(_, finished)| finished > 0).unwrap_or(0);
            lanes.lane(lane).credit(steps, episodes);
        }
        lanes.raise_default_priority(self.manifest.default_priority);
    }
}

impl SnapshotFile {
    /// Puts the values of a leaf in these of a lane's saved rows into `slots`.
    fn restore_leaf(
        &self,
        leaf: usize,
        lane: usize,
        rows: Range<usize>,
        slots: [Range<u32>; 2],
        values: &Values,
        heap: &mut HeapRestorer<'_>,
    ) -> Result<()> {
        let (Leaf { key, field: from, width, .. }, to) =
            (&self.schema.leaves()[leaf], &values.lanes.schema.leaves()[leaf].field);
        if rows.is_empty() {
            return Ok(());
        } else if !from.is_in_heap() && !to.is_in_heap() {
            let column = self.rows(leaf, lane, rows)?;
            let (older, newer) = column.bytes().split_at(slots[0].len() * width);
            values.put_run(leaf, slots[0].start, older);
            values.put_run(leaf, slots[1].start, newer);
            return Ok(());
        }
        let mut slots = slots.into_iter().flatten();
        let codec = |field: &Field| field.compression.as_ref().map(discriminant);
        if from.is_in_heap() && codec(from) == codec(to) {
            let mut put = |slot, coding, bytes: &[u8]| match heap.put(leaf, slot, coding, bytes)? {
                true => Ok(()),
                false => Err(self.bad_value(leaf)),
            };
            if rows.start == 0 {
                self.with_keyframe_before(leaf, lane, 0, |coding, it| put(None, coding, it))?;
            }
            return self.for_each_stored(leaf, lane, rows, |how, it| put(slots.next(), how, it));
        }
        self.for_each_decoded(leaf, lane, rows, |mut value| {
            if let Some(most) = to.max_length {
                value = &value[..value.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)];
                ensure!(
                    value.len() <= most && str::from_utf8(value).is_ok(),
                    Schema,
                    "{:?} has a value of {key:?} that is not UTF-8 of up to {most} bytes; raise \
                     max_length, or keep the field as {}",
                    self.path,
                    from.dtype
                );
            }
            slots.next().map_or(Ok(()), |slot| heap.put_plain(leaf, slot, value))
        })
    }
}
