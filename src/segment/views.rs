//! The parts of a segment that every step touches, found and checked once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::layout::{CONTROL_OFFSET, Control, Geometry, Head, PlaceWords};
use super::map::Map;
use super::{Segment, Strip};
use crate::Schema;

/// The lifetimes are those of `_map`. Only the accessors below see them, and shorten them.
pub(super) struct Views {
    control: &'static Control,
    heads: &'static [Head],
    flags: &'static [AtomicU8],
    places: &'static [PlaceWords],
    priorities: &'static [AtomicU64],
    versions: &'static [AtomicU64],
    strips: Box<[Strip<'static>]>,
    _map: Arc<Map>,
}

impl Views {
    pub fn new(kept: Arc<Map>, schema: &Schema, geometry: &Geometry) -> Self {
        // SAFETY: this value keeps the map, and lends out no reference for longer than it lives.
        let map: &'static Map = unsafe { &*Arc::as_ptr(&kept) };
        let slots = geometry.slots;
        let strips =
            schema.leaves().iter().zip(&geometry.fields).map(|(leaf, &[offset, stride])| {
                let (values, stride) = (slots * leaf.copies(), stride / leaf.copies());
                Strip::new(
                    map.slice(offset, (values - 1) * stride + leaf.width),
                    leaf.width,
                    stride,
                    values,
                )
            });
        Self {
            control: &map.slice(CONTROL_OFFSET, 1)[0],
            heads: map.slice(geometry.heads, geometry.lanes),
            flags: map.slice(geometry.flags, slots),
            places: map.slice(geometry.places, slots),
            priorities: map.slice(geometry.priorities, slots),
            versions: map.slice(geometry.versions, if schema.has_mutable() { slots } else { 0 }),
            strips: strips.collect(),
            _map: kept,
        }
    }
}

impl Segment {
    #[inline(always)]
    pub fn control(&self) -> &Control {
        self.views.control
    }

    #[inline(always)]
    pub fn heads(&self) -> &[Head] {
        self.views.heads
    }

    #[inline(always)]
    pub fn flags(&self) -> &[AtomicU8] {
        self.views.flags
    }

    #[inline(always)]
    pub fn places(&self) -> &[PlaceWords] {
        self.views.places
    }

    #[inline(always)]
    pub fn priorities(&self) -> &[AtomicU64] {
        self.views.priorities
    }

    /// A word for each slot; none without mutable fields.
    #[inline(always)]
    pub fn versions(&self) -> &[AtomicU64] {
        self.views.versions
    }

    /// The values of each leaf of the schema. A mutable field has a slot's two copies side by side.
    #[inline(always)]
    pub fn strips(&self) -> &[Strip<'_>] {
        &self.views.strips
    }

    #[inline(always)]
    pub fn strip(&self, leaf: usize) -> Strip<'_> {
        self.strips()[leaf]
    }
}
