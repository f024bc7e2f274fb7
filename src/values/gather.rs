//! Copying values out of many slots, which is where a draw spends its time.

use smallvec::SmallVec;

use super::{Kind, Values};
use crate::batch::memory;
use crate::error::bail;
use crate::lane::{Flags, Lanes, NO_SLOT};
use crate::segment::{ColumnRead, gather_by_item};
use crate::{Field, Pad, Result};

/// A leaf that is wanted at some slots, and where its values go, end to end. [`NO_SLOT`] gives zeros.
pub(crate) struct Request<'a> {
    pub leaf: usize,
    pub slots: &'a [u32],
    pub out: &'a mut [u8],
    /// How many rows after each of `slots` the other requests read. None if they read other rows.
    pub rows_after: Option<usize>,
}

impl<'a> Request<'a> {
    pub fn new(leaf: usize, slots: &'a [u32], out: &'a mut [u8]) -> Self {
        Self { leaf, slots, out, rows_after: None }
    }
}

/// How the slots of a gather lie, and what it gives for a field that has a stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Anywhere. Each gives the stack that ends there.
    Scattered,
    /// Mostly one after another. Each gives the stack that ends there.
    Runs,
    /// Mostly one after another. Each gives only its own frame.
    AsStored,
}

impl Access {
    pub(super) fn gives_stacks(self, field: &Field) -> bool {
        field.stack > 1 && matches!(self, Self::Scattered | Self::Runs)
    }
}

impl Values {
    /// Fills every request. All that they show of one row's mutable fields comes from one update.
    ///
    /// A leaf that varies in length is read by [`Self::records`] instead. An error about a compressed
    /// leaf counts only if the rows then prove to have been whole.
    #[inline]
    pub fn gather(&self, requests: &mut [Request<'_>], access: Access) -> Result<()> {
        if self.interleaves && access != Access::AsStored {
            return self.gather_interleaved(requests, access);
        }
        self.gather_end_to_end(requests, access)
    }

    /// [`Self::gather`], with the frames of each stack one after another.
    #[inline]
    pub(super) fn gather_end_to_end(
        &self,
        requests: &mut [Request<'_>],
        access: Access,
    ) -> Result<()> {
        let (mut has_records, mut others) = (false, SmallVec::<[_; 4]>::new());
        let (is_alone, mut by_item) = (requests.len() == 1, SmallVec::<[_; 8]>::new());
        for request in requests {
            let (stored, field) =
                (&self.fields[request.leaf], &self.lanes.schema.leaves()[request.leaf].field);
            if stored.kind != Kind::Plain {
                others.push(request);
                continue;
            }
            let (column, Request { slots, out, rows_after, .. }) = (&stored.column, request);
            let reach = match stored.rest_of_record.filter(|_| !is_alone) {
                None => column.width(),
                // The first field of the record fetches it for all the others.
                Some(_) if has_records && rows_after.is_some() => 0,
                Some(rest) => {
                    has_records |= rows_after.is_some();
                    rest + rows_after.unwrap_or(0) * column.stride()
                }
            };
            if access.gives_stacks(field) {
                column.gather(&runs(&frames(&self.lanes, field, slots)?)?, reach, out);
            } else if access != Access::Scattered && column.stride() == column.width() {
                column.gather(&runs(slots)?, reach, out);
            } else if is_alone || access != Access::Scattered || stored.rest_of_record.is_none() {
                column.gather(slots, reach, out);
            } else {
                by_item.push(ColumnRead::new(column, slots, reach, out));
            }
        }
        gather_by_item(&by_item);
        if others.is_empty() { Ok(()) } else { self.gather_others(&mut others, access) }
    }

    /// Fills the requests for mutable leaves together, and those for each compressed leaf together.
    fn gather_others(&self, requests: &mut [&mut Request<'_>], access: Access) -> Result<()> {
        let group = |request: &&mut Request<'_>| {
            self.fields[request.leaf].kind.is_in_heap().then_some(request.leaf)
        };
        requests.sort_unstable_by_key(group);
        for requests in requests.chunk_by_mut(|a, b| group(a) == group(b)) {
            match self.fields[requests[0].leaf].kind {
                Kind::Mutable => self.gather_mutable(requests)?,
                Kind::Coded => self.gather_coded(requests, access)?,
                _ => bail!(
                    Schema,
                    "{:?} varies in length, and this needs values of one shape",
                    self.lanes.schema.leaves()[requests[0].leaf].key
                ),
            }
        }
        Ok(())
    }

    /// The bytes of the record that narrow fields share.
    pub fn record_bytes(&self) -> usize {
        let shared = self.fields.iter().find(|field| field.rest_of_record.is_some());
        shared.map_or(0, |field| field.column.stride())
    }

    /// [`Self::gather`] for one leaf, at scattered slots.
    pub fn gather_one(&self, leaf: usize, slots: &[u32], out: &mut [u8]) -> Result<()> {
        self.gather(&mut [Request::new(leaf, slots, out)], Access::Scattered)
    }
}

/// The slots of every frame of the stacks that end at `newest`, oldest first.
pub(super) fn frames(lanes: &Lanes, field: &Field, newest: &[u32]) -> Result<Vec<u32>> {
    let mut frames = memory::with_capacity(newest.len() * field.stack)?;
    frames.resize(newest.len() * field.stack, NO_SLOT);
    for (stack, &(mut slot)) in frames.chunks_exact_mut(field.stack).zip(newest) {
        if slot == NO_SLOT || (field.stack > 1 && lanes.flags_at(slot).intersects(Flags::NO_NEXT)) {
            continue;
        }
        for frame in stack.iter_mut().rev() {
            *frame = slot;
            if !lanes.flags_at(slot).intersects(Flags::HEAD) {
                slot = lanes.slot_before(slot);
            } else if field.pad == Pad::Zero {
                break;
            }
        }
    }
    Ok(frames)
}

/// Joins neighbouring slots, and neighbouring padding, so that each run is one copy.
fn runs(slots: &[u32]) -> Result<Vec<(u32, u32)>> {
    let runs = slots.chunk_by(|&slot, &next| slot.saturating_add(1) == next);
    memory::collect(runs.map(|run| (run[0], run.len() as u32)))
}
