//! Rewriting mutable fields, and reading all of a row's from one update.

use std::collections::HashMap;

use super::{FieldColumn, Kind, Request, Values};
use crate::Result;
use crate::batch::memory;
use crate::lane::{Copied, Flags, NO_SLOT, Pins, Version};
use crate::segment::{FOREVER, kill_point};

impl Values {
    fn mutable_fields(&self) -> impl Iterator<Item = (usize, &FieldColumn)> {
        self.fields.iter().enumerate().filter(|(_, field)| field.kind == Kind::Mutable)
    }

    /// Rewrites the steps that are still held, and says which those were. `value` gives a leaf's
    /// new value for the id at a position, or none to keep the old one.
    pub fn update<'v>(
        &self,
        ids: &[i64],
        value: impl Fn(usize, usize) -> Option<&'v [u8]>,
    ) -> Result<Vec<bool>> {
        let (lanes, _updating) = (&self.lanes, self.lanes.lock_updates(FOREVER)?);
        kill_point("update.locked");
        let (mut slots, mut were_held) =
            (memory::with_capacity(ids.len())?, memory::zeros(ids.len())?);
        let mut pins = Pins::new(lanes)?;
        // On a disk, a second rewrite of a flushed row would fill the copy that a crash falls back
        // on. So only its last position among the ids counts.
        let mut last_of_flushed = HashMap::new();
        lanes.find_held(ids, |at, lane, row, held| {
            let slot = held.slot(row);
            if lanes.flags_at(slot).intersects(Flags::STEP) {
                pins.need(lane, row);
                slots.push((at, slot));
                were_held[at] = true;
                if lanes.lane(lane).is_flushed(row) {
                    last_of_flushed.insert(slot, at);
                }
            }
        });
        pins.narrow();
        let was_updated_in = |period| {
            last_of_flushed
                .keys()
                .any(|&slot| lanes.version(slot).is_some_and(|it| it.period() == period))
        };
        let sync = || self.mutable_fields().try_for_each(|(_, field)| field.column.bytes.sync());
        let period = lanes.before_updating(was_updated_in, sync)?;
        slots.retain(|(at, slot)| last_of_flushed.get(slot).is_none_or(|last| last == at));
        let mutable: Vec<_> = self.mutable_fields().collect();
        for (at, slot, version) in
            slots.into_iter().filter_map(|(at, slot)| Some((at, slot, lanes.version(slot)?)))
        {
            version.rewrite(period, |idle| {
                for &(leaf, field) in &mutable {
                    match value(leaf, at) {
                        Some(value) => field.column.set(field.position(slot, idle), value),
                        None => field
                            .column
                            .copy(field.position(slot, 1 - idle), field.position(slot, idle)),
                    }
                    kill_point("update.filling");
                }
            });
        }
        Ok(were_held)
    }

    pub(super) fn gather_mutable(&self, requests: &mut [&mut Request<'_>]) -> Result<()> {
        let copy = |request: &mut Request<'_>, at: usize, positions: &[u32]| {
            let column = &self.fields[request.leaf].column;
            column.gather(positions, column.width(), &mut request.out[at * column.width()..]);
        };
        let slots = requests[0].slots;
        if requests.iter().all(|other| std::ptr::eq(other.slots, slots)) {
            return self.read_versions(slots, |at, positions| {
                requests.iter_mut().for_each(|request| copy(request, at, positions));
            });
        }
        // A step can be in several lists, as the first of an n-step return is. It is read once for all.
        let mut uses = memory::with_capacity(requests.iter().map(|it| it.slots.len()).sum())?;
        for (request, slots) in (0_u32..).zip(requests.iter().map(|it| it.slots)) {
            uses.extend(slots.iter().zip(0_u32..).map(|(&slot, at)| (slot, request, at)));
        }
        uses.sort_unstable_by_key(|&(slot, ..)| slot);
        let steps = memory::collect(uses.chunk_by(|a, b| a.0 == b.0))?;
        self.read_versions(
            &memory::collect(steps.iter().map(|uses| uses[0].0))?,
            |first, positions| {
                for (uses, &position) in steps[first..].iter().zip(positions) {
                    for &(_, request, at) in *uses {
                        copy(requests[request as usize], at as usize, &[position]);
                    }
                }
            },
        )
    }

    /// Gives `copy` an index into `slots`, and from there on where each slot's current copy is. It
    /// is called again for each row that was rewritten meanwhile.
    fn read_versions(&self, slots: &[u32], mut copy: impl FnMut(usize, &[u32])) -> Result<()> {
        let load = |&slot: &u32| self.lanes.version(slot).map_or(0, Version::load);
        let current = |(&slot, &seen): (&u32, &u64)| {
            if slot == NO_SLOT { slot } else { 2 * slot + (seen as u32 & 1) }
        };
        let seen = memory::collect(slots.iter().map(load))?;
        copy(0, &memory::collect(slots.iter().zip(&seen).map(current))?);
        for (at, (slot, mut seen)) in slots.iter().zip(seen).enumerate() {
            while self.lanes.version(*slot).is_some_and(|it| !it.is_still(seen, Copied::now())) {
                seen = load(slot);
                copy(at, &[current((slot, &seen))]);
            }
        }
        Ok(())
    }
}
