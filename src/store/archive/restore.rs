//! Putting a snapshot back, row for row, into a new buffer of its own schema and lanes.

use super::layout;
use super::part::{Part, pieces};
use crate::lane::{Lane, Lanes};
use crate::values::Values;
use crate::{Result, host};

impl Part {
    /// Fills `lanes`, which nobody else has yet, from a verified snapshot. Gives each lane's rows.
    pub fn restore(&self, values: &Values) -> Result<Vec<u64>> {
        restore(self, values)?;
        Ok(self.manifest.lanes.iter().map(|stretch| stretch.end).collect())
    }

    /// Makes the totals of `lanes`, which got this snapshot's newest steps, those of the snapshot.
    pub fn carry_totals(&self, lanes: &Lanes, kept_lanes: bool) {
        carry_totals(self, lanes, kept_lanes);
    }
}

fn restore(part: &Part, values: &Values) -> Result<()> {
    let lanes = &values.lanes;
    let (task, row_bytes) = (format!("loading {:?}", part.path), layout::row_bytes(&part.tracks));
    let total = (part.manifest.offsets()[lanes.count()] * row_bytes) as u64;
    let mut done = 0;
    for (lane, stretch) in lanes.iter().zip(&part.manifest.lanes) {
        let mut place = stretch.place;
        for rows in pieces(stretch.rows(), layout::rows_at_once(row_bytes)) {
            // The file has no values for the oldest row but its frames: no step needs them.
            let shifted = |track: usize| -> Result<_> {
                let shift = part.tracks[track].shift;
                let from = rows.start.max(shift);
                Ok((from, part.rows(track, lane.index, from - shift..rows.end - shift)?))
            };
            for leaf in 0..lanes.schema.leaves().len() {
                let (from, column) = shifted(leaf)?;
                let slots =
                    lane.slots(stretch.start + from as u64..stretch.start + rows.end as u64);
                for (at, slot) in slots.into_iter().flatten().enumerate() {
                    values.put(leaf, slot, column.row(at));
                }
            }
            let (from, priorities) = shifted(part.priorities())?;
            let priorities = priorities.as_slice::<f32>()?;
            for (at, flags) in rows.clone().zip(part.flags(lane.index, rows.clone())?) {
                place = if at == 0 { place } else { place.next(flags) };
                let row = stretch.start + at as u64;
                let priority = at.checked_sub(from).map_or(0.0, |at| priorities[at]);
                lanes.describe(lane.slot(row), row, flags, place, priority);
            }
            done += (rows.len() * row_bytes) as u64;
            host::progress(&task, done, total)?;
        }
        lane.resume_from(stretch);
    }
    lanes.raise_default_priority(part.manifest.default_priority);
    Ok(())
}

fn carry_totals(part: &Part, lanes: &Lanes, kept_lanes: bool) {
    let finished = |lane: Lane<'_>| lane.finished(u64::MAX).last().map_or(0, |it| it.number);
    let own: Vec<_> = lanes.iter().map(|it| (it.census().steps_written, finished(it))).collect();
    let saved = (part.manifest.lanes.iter())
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
    lanes.raise_default_priority(part.manifest.default_priority);
}
