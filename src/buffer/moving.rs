//! Moving an adapter's steps to a buffer with more rows or other fields.
//!
//! Every row keeps its number, so ids, totals and the lineage hold in the new buffer as they did
//! in the old one. The old one ends, and its handles [follow](Buffer::follow).

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Buffer;
use crate::batch::memory;
use crate::lane::{Lane, SavedLane};
use crate::schema::{Leaf, Role};
use crate::values::{Access, Request};
use crate::write::reward_sum;
use crate::{Autoreset, FOREVER, Location, Result, Schema, Value, VectorWriter, host};

/// About so many bytes of a field are copied at a time.
const COPY_BYTES: usize = 1 << 20;

impl Buffer {
    /// Copies every row to a new buffer that takes this one's place, and gives its lanes' writer.
    ///
    /// The caller holds every lane. A key of `schema` may be new, and is then zero; have a wider
    /// type; or hold whole what was a stack. Open episodes go on. A failed copy changes nothing.
    pub(crate) fn move_to(&self, schema: &Schema, capacity: usize) -> Result<VectorWriter> {
        let (segment, _no_updates) = (self.lanes.segment(), self.lanes.lock_updates(FOREVER)?);
        let location = segment.lasting_location().unwrap_or(Location::Temporary);
        let new = Self::options(schema, capacity).lanes(self.lanes()).draft(&location)?;
        self.lanes.iter().try_for_each(|lane| self.copy_lane(lane, &new))?;
        new.lanes.set_provenance(&self.lanes.provenance()?)?;
        new.lanes.raise_default_priority(self.lanes.default_priority());
        new.lanes.count_drawn(self.lanes.drawn() as usize);
        new.lanes.segment().control().kept.store(segment.control().kept.load(Relaxed), Relaxed);
        let writer = new.continuing_writer(|lane| !self.lanes.lane(lane).held().cut)?;
        new.flush()?;
        segment.pass_name_to(new.lanes.segment())?;
        self.successor.get_or_init(|| new);
        segment.end();
        Ok(writer)
    }

    /// Claims every lane, and goes on with the unfinished episodes of those that are `chosen`.
    /// The buffer must have no sampler.
    pub(crate) fn continuing_writer(&self, chosen: impl Fn(usize) -> bool) -> Result<VectorWriter> {
        let mut writer = self.vector_writer(self.lanes(), Autoreset::Disabled, Duration::ZERO)?;
        let leaves = self.schema().leaves();
        for lane in self.lanes.iter().filter(|lane| chosen(lane.index)) {
            let Some((newest, slots)) = lane.reopen_episode() else { continue };
            let rewards = (0..leaves.len()).filter(|&at| leaves[at].role == Role::Reward);
            let totals = rewards.map(|at| {
                Ok(reward_sum(&leaves[at], &self.values_at(at, &slots, Access::AsStored, 1)?))
            });
            writer.continue_episode(lane.index, newest, totals.sum::<Result<f64>>()?);
        }
        Ok(writer)
    }

    /// How many more steps each lane can take without losing one of its newest `steps`, and the
    /// capacity to move to if that is none. A lane never needs more than `most_rows` of new rows.
    pub(crate) fn room_for(&self, steps: u64, most_rows: u64) -> (u64, u64) {
        let (rows, depth) = (self.lanes.lane_capacity(), self.lanes.depth());
        let (mut used, mut needed) = (0, 0);
        for lane in self.lanes.iter() {
            let census = lane.census();
            let span = census.held.end - lane.row_of_newest(&census.held, steps);
            used = used.max(span);
            needed = needed.max(span * steps / census.steps_held.clamp(1, steps));
        }
        // A step that begins an episode takes a row, and up to a whole stack before it.
        let room = rows.saturating_sub(used + depth) / (depth + 1);
        // Twice the spare rows, or half as many again as the episodes so far need, keeps moves rare.
        let spare = 2 * (rows.saturating_sub(steps) + depth);
        let wanted = steps + spare.max(3 * needed.saturating_sub(steps) / 2);
        // Rows that were written as stacks may need more than any new ones would.
        let limit = if rows < most_rows { most_rows } else { rows + rows / 8 + depth + 1 };
        (room, wanted.min(limit) * self.lanes() as u64)
    }

    fn copy_lane(&self, lane: Lane<'_>, new: &Self) -> Result<()> {
        let (saved, target) = (lane.saved(), new.lanes.lane(lane.index));
        // Rows that served only as frames must not become steps where stacks are shallower.
        let start = saved.start.max(saved.first.saturating_sub(new.lanes.depth()));
        for (at, leaf) in new.schema().leaves().iter().enumerate() {
            let at_once = 1 + COPY_BYTES / (leaf.width + 8);
            for first in (start..saved.end).step_by(at_once) {
                let rows = first..saved.end.min(first + at_once as u64);
                let slots: Vec<_> = lane.slots(rows.clone()).into_iter().flatten().collect();
                let values = self.values_as(leaf, &slots)?;
                for (row, value) in rows.zip(values.chunks_exact(leaf.width.max(1))) {
                    new.values.put(at, target.slot(row), value);
                }
                host::current().check()?;
            }
        }
        for row in start..saved.end {
            let (old, slot) = (&self.lanes, lane.slot(row));
            let (flags, place) = (old.flags_at(slot), old.place_at(slot));
            new.lanes.describe(target.slot(row), row, flags, place, old.priority_at(slot));
        }
        target.resume_from(&SavedLane { start, ..saved });
        Ok(())
    }

    /// The values at `slots` in the form that `wanted` stores. None if this buffer lacks the key.
    fn values_as(&self, wanted: &Leaf, slots: &[u32]) -> Result<Vec<u8>> {
        let Some(at) = self.schema().position(&wanted.key) else { return Ok(Vec::new()) };
        let field = &self.schema().leaves()[at].field;
        let bytes = match field.stack == wanted.field.stack {
            true => self.values_at(at, slots, Access::AsStored, 1)?,
            false => self.values_at(at, slots, Access::Runs, field.stack)?,
        };
        let values = Value::from_bytes(field.dtype, &[bytes.len() / field.dtype.size()], &bytes)?;
        Ok(values.into_dtype(wanted.field.dtype, &wanted.key)?.to_vec())
    }

    fn values_at(
        &self,
        leaf: usize,
        slots: &[u32],
        access: Access,
        frames: usize,
    ) -> Result<Vec<u8>> {
        let mut bytes = memory::zeros(slots.len() * frames * self.schema().leaves()[leaf].width)?;
        self.values.gather(&mut [Request::new(leaf, slots, &mut bytes)], access)?;
        Ok(bytes)
    }
}
