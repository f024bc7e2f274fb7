//! Values read where they lie, for a lease.
#![allow(unsafe_code)]

use super::gather::frames;
use super::{Kind, Values};
use crate::batch::Interleaving;
use crate::lane::{NO_SLOT, Pins};
use crate::{DType, Result};

/// Values or frames in neighbouring slots. The stacks that end at neighbouring slots overlap.
pub(crate) struct InPlace<'a> {
    pub bytes: &'a [u8],
    /// From one value or frame to the next.
    pub stride: usize,
}

impl Values {
    /// Whether a lease can ever point at this leaf's values.
    pub fn has_views(&self, leaf: usize) -> bool {
        let (stored, field) = (&self.fields[leaf], &self.lanes.schema.leaves()[leaf].field);
        // Strides can describe a joined stack only if nothing lies between its frames.
        let is_in_one_piece =
            || Interleaving::of(field).is_none() && stored.column.stride() == stored.column.width();
        stored.kind == Kind::Plain && (field.join_axis.is_none() || is_in_one_piece())
    }

    /// A leaf's values or stacks at `slots`, without a copy. None unless they lie one after
    /// another, in rows that `pins` keep every writer from.
    pub fn view<'a>(
        &'a self,
        pins: &'a Pins,
        leaf: usize,
        slots: &[u32],
    ) -> Result<Option<InPlace<'a>>> {
        let (column, field) = (&self.fields[leaf].column, &self.lanes.schema.leaves()[leaf].field);
        let (frames, stack) = (frames(&self.lanes, field, slots)?, field.stack);
        let Some(&first) = frames.first() else { return Ok(None) };
        let is_in_line = |(at, &slot): (usize, &u32)| {
            slot != NO_SLOT && slot as usize == first as usize + at / stack + at % stack
        };
        // Other fields' bytes between bools would make the whole range no valid bools.
        let is_typed =
            field.dtype != DType::Bool || frames.len() == 1 || column.stride() == column.width();
        let rows = slots.len() + stack - 1;
        if !(self.has_views(leaf)
            && is_typed
            && frames.iter().enumerate().all(is_in_line)
            && pins.keep_unchanged(&self.lanes, first, rows))
        {
            return Ok(None);
        }
        // SAFETY: these rows are committed, and pinned for as long as `pins` is borrowed. Only
        // fields that never change have views, or share a record with one that has.
        let bytes = unsafe { column.frozen(first, rows) };
        Ok(Some(InPlace { bytes, stride: column.stride() }))
    }

    /// The bytes of a value that varies in length, without a copy. None unless `pins` keep its row.
    pub fn view_varying<'a>(
        &'a self,
        pins: &'a Pins,
        leaf: usize,
        slot: u32,
    ) -> Result<Option<&'a [u8]>> {
        if self.fields[leaf].kind != Kind::Varying || !pins.keep_unchanged(&self.lanes, slot, 1) {
            return Ok(None);
        }
        let value = self.records(leaf, &[slot])?[0].value;
        // SAFETY: the row is committed, and pinned for as long as `pins` is borrowed. No writer
        // reuses the bytes of a pinned row.
        Ok(Some(unsafe { self.heap().frozen(value.offset, value.len()) }))
    }
}
