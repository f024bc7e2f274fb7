//! Putting a snapshot back, row for row, into a new buffer of its own schema and lanes.

use super::file::SnapshotFile;
use super::layout;
use crate::dataset::{Restorable, ranges};
use crate::lane::{Lane, Lanes};
use crate::values::Values;
use crate::{Result, host};

impl Restorable for SnapshotFile {
    fn capacity(&self) -> usize {
        self.manifest.lane_capacity as usize * self.manifest.lanes.len()
    }

    fn longest_lane(&self) -> usize {
        self.manifest.lanes.iter().map(|lane| lane.rows()).max().unwrap_or(0)
    }

    fn restore(&self, values: &Values) -> Result<Vec<u64>> {
        let lanes = &values.lanes;
        let (task, row_bytes) =
            (format!("loading {:?}", self.path), layout::row_bytes(&self.columns));
        let total = (self.manifest.offsets()[lanes.count()] * row_bytes) as u64;
        let mut done = 0;
        for (lane, saved) in lanes.iter().zip(&self.manifest.lanes) {
            let saved = &saved.saved();
            let mut place = saved.place;
            for rows in ranges(0..saved.rows(), layout::rows_at_once(row_bytes)) {
                // The file has no values for the oldest row but its frames: no step needs them.
                let shifted = |spec: usize| -> Result<_> {
                    let shift = self.columns[spec].shift;
                    let from = rows.start.max(shift);
                    Ok((from, self.rows(spec, lane.index, from - shift..rows.end - shift)?))
                };
                for leaf in 0..lanes.schema.leaves().len() {
                    let (from, column) = shifted(leaf)?;
                    let slots =
                        lane.slots(saved.start + from as u64..saved.start + rows.end as u64);
                    for (at, slot) in slots.into_iter().flatten().enumerate() {
                        values.put(leaf, slot, column.row(at));
                    }
                }
                let (from, priorities) = shifted(self.priorities())?;
                let priorities = priorities.as_slice::<f32>()?;
                for (at, flags) in rows.clone().zip(self.flags(lane.index, rows.clone())?) {
                    place = if at == 0 { place } else { place.next(flags) };
                    let row = saved.start + at as u64;
                    let priority = at.checked_sub(from).map_or(0.0, |at| priorities[at]);
                    lanes.describe(lane.slot(row), row, flags, place, priority);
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
