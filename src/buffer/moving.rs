//! Moving an adapter's steps to a buffer with more rows or other fields.
//!
//! Every row keeps its number, so ids, totals and the lineage hold in the new buffer as they did
//! in the old one. The old one ends, and its handles [follow](Buffer::follow).

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Buffer;
use crate::batch::{Bytes, memory};
use crate::error::ensure;
use crate::lane::{Lane, SavedLane};
use crate::schema::{Leaf, Role};
use crate::values::{Access, HeapRestorer, Request};
use crate::write::reward_sum;
use crate::{Autoreset, FOREVER, Field, Location, Result, Schema, Value, VectorWriter, host};

/// About so many bytes of a field are copied at a time.
const COPY_BYTES: usize = 1 << 20;

impl Buffer {
    /// Copies every row to a new buffer that takes this one's place, and gives its lanes' writer.
    ///
    /// The caller holds every lane. A key of `schema` may be new, and is then zero; have a wider
    /// type; be compressed in another way; or hold whole what was a stack. Open episodes go on. A failed copy changes nothing.
    pub(crate) fn move_to(&self, schema: &Schema, capacity: usize) -> Result<VectorWriter> {
        let (segment, _no_updates) = (self.lanes.segment(), self.lanes.lock_updates(FOREVER)?);
        ensure!(
            !segment.is_owned(),
            Schema,
            "{} is owned, so it cannot be replaced by one with more rows or other fields; create it \
             with all that it needs, or without `owned`",
            self.location()
        );
        let location = segment.lasting_location().unwrap_or(Location::Temporary);
        let mut options = Self::options(schema, capacity).lanes(self.lanes());
        options.max_bytes = self.max_bytes();
        let new = options.draft(&location)?;
        self.lanes.iter().try_for_each(|lane| self.copy_lane(lane, &new))?;
        if self.lanes.disablings() > 0 {
            new.lanes.expect_disabled()?;
        }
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
            writer.continue_episode(lane.index, newest, totals.sum::<Result<f64>>()?)?;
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
        let mut heap = HeapRestorer::new(&new.values, target);
        let leaves = new.schema().leaves();
        let at_once = 1 + COPY_BYTES / leaves.iter().map(|leaf| leaf.width + 8).sum::<usize>();
        for first in (start..saved.end).step_by(at_once) {
            let rows = first..saved.end.min(first + at_once as u64);
            let [from, to] = [lane, target]
                .map(|lane| lane.slots(rows.clone()).into_iter().flatten().collect::<Vec<_>>());
            for (at, leaf) in leaves.iter().enumerate() {
                let Some(own) = self.schema().position(&leaf.key) else { continue };
                let field = &self.schema().leaves()[own].field;
                let is_alike = *field == Field { join_axis: field.join_axis, ..leaf.field.clone() };
                if field.varies() || field.is_in_heap() && is_alike {
                    self.copy_as_stored(own, &from, (at, leaf), &to, &mut heap)?;
                    continue;
                }
                let values = self.values_as(own, leaf, &from)?;
                for (&slot, value) in to.iter().zip(values.chunks_exact(leaf.width.max(1))) {
                    heap.put_plain(at, slot, value)?;
                }
            }
            host::current().check()?;
        }
        for row in start..saved.end {
            let (old, slot) = (&self.lanes, lane.slot(row));
            let (flags, place) = (old.flags_at(slot), old.place_at(slot));
            new.lanes.describe(target.slot(row), row, flags, place, old.signed_priority_at(slot));
        }
        target.resume_from(&SavedLane { start, ..saved });
        Ok(())
    }

    /// Copies values that lie in the heap, and for a lane's first rows the keyframe that they need.
    fn copy_as_stored(
        &self,
        own: usize,
        from: &[u32],
        (at, wanted): (usize, &Leaf),
        to: &[u32],
        heap: &mut HeapRestorer<'_>,
    ) -> Result<()> {
        let (field, mut bytes) = (&self.schema().leaves()[own].field, Vec::new());
        for (record, &slot) in self.values.records(own, from)?.into_iter().zip(to) {
            let lacks_keyframe = record.value.coding.needs_keyframe() && !heap.has_keyframe(at);
            let keyframe = lacks_keyframe.then_some((None, record.keyframe));
            for (slot, extent) in keyframe.into_iter().chain([(Some(slot), record.value)]) {
                memory::reserve(&mut bytes, extent.len())?;
                bytes.resize(extent.len(), 0);
                self.values.copy_extents(std::iter::once(extent), &mut bytes);
                let value = match field.has_varying_axis() {
                    true => {
                        Value::from_bytes(field.dtype, &[bytes.len() / field.dtype.size()], &bytes)?
                            .into_dtype(wanted.field.dtype, &wanted.key)?
                    }
                    false => Bytes::Borrowed(&bytes),
                };
                ensure!(
                    field.varies() == wanted.field.varies()
                        && heap.put(at, slot, extent.coding, &value)?,
                    Schema,
                    "the values of {:?} do not fit its new field",
                    wanted.key
                );
            }
        }
        Ok(())
    }

    /// The values of the leaf `at` in `slots`, in the form that `wanted` stores.
    fn values_as(&self, at: usize, wanted: &Leaf, slots: &[u32]) -> Result<Vec<u8>> {
        let field = &self.schema().leaves()[at].field;
        ensure!(!wanted.field.varies(), Schema, "{:?} cannot come to vary in length", wanted.key);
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
