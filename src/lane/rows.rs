//! What is known of each row besides its values: its flags, its place and its priority.
//!
//! Another process may have written anything there, so no value read here is trusted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::Lanes;
use super::protocol::{PriorityCell, Version};
use crate::Result;
use crate::segment::{Region, Segment, kill_point, prefetch};

pub(super) const PLACE_BYTES: usize = size_of::<crate::segment::layout::PlaceWords>();

bitflags::bitflags! {
    /// The byte of a row's metadata that sampling reads.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        /// A step. Any other row leads into an episode, and holds only a frame.
        const STEP = 1;
        const TERMINATED = 2;
        const TRUNCATED = 4;
        /// A step whose successor is unknown. It is the last of its episode.
        const NO_NEXT = 8;
        /// An episode's step 0.
        const FIRST = 16;
        /// An episode's first row.
        const HEAD = 32;
        const ENDED = Self::TERMINATED.bits() | Self::TRUNCATED.bits();
    }
}

impl Flags {
    #[inline]
    pub fn when(self, condition: bool) -> Self {
        Self::from_bits_retain(self.bits() * u8::from(condition))
    }

    /// Whether a learner would bootstrap from this step's successor, and there is none.
    #[inline]
    pub fn lacks_successor(self) -> bool {
        self & (Self::NO_NEXT | Self::TERMINATED) == Self::NO_NEXT
    }
}

/// `N` neighbouring words for each slot.
pub(super) struct WordColumn<const N: usize> {
    words: Region<AtomicU64>,
    /// In words.
    stride: usize,
}

impl<const N: usize> WordColumn<N> {
    pub fn new(segment: &Segment, offset: u64, stride_bytes: u64, slots: usize) -> Result<Self> {
        if !stride_bytes.is_multiple_of(8) || !(N as u64..64).contains(&(stride_bytes / 8)) {
            return Err(segment.damaged());
        }
        let stride = stride_bytes as usize / 8;
        Ok(Self { words: segment.region(offset, (slots - 1) * stride + N)?, stride })
    }

    #[inline(always)]
    pub fn get(&self, slot: u32) -> Option<&[AtomicU64; N]> {
        let start = slot as usize * self.stride;
        self.words.get(start..)?.first_chunk()
    }

    /// For a slot that exists.
    #[inline(always)]
    pub fn at(&self, slot: u32) -> &[AtomicU64; N] {
        self.get(slot).expect("a row's slot lies in its lane")
    }
}

/// Where a row stands. A table is one episode that never ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// A step's number in its episode; 0 in other rows.
    pub step: u64,
    /// The rows that lead into the episode, up to and including this one.
    pub lead: u64,
    pub episode: u64,
    /// Steps in the lane up to and including this row.
    pub count: u64,
}

/// The flags of every slot. A loop that keeps this need not find the column again.
#[derive(Clone, Copy)]
pub(crate) struct AllFlags<'a>(&'a [AtomicU8]);

impl AllFlags<'_> {
    /// None are set for a slot that does not exist.
    #[inline(always)]
    pub fn at(self, slot: u32) -> Flags {
        Flags::from_bits_retain(self.0.get(slot as usize).map_or(0, |flags| flags.load(Relaxed)))
    }

    #[inline(always)]
    pub fn prefetch(self, slot: u32) {
        self.0.get(slot as usize).inspect(|flags| prefetch(*flags));
    }
}

impl Lanes {
    #[inline(always)]
    pub fn all_flags(&self) -> AllFlags<'_> {
        AllFlags(&self.flags)
    }

    #[inline(always)]
    pub fn flags_at(&self, slot: u32) -> Flags {
        self.all_flags().at(slot)
    }

    /// Asks for a slot's flags, and for its place with its priority.
    #[inline(always)]
    pub fn prefetch_metadata(&self, slot: u32) {
        self.all_flags().prefetch(slot);
        self.prefetch_place(slot);
    }

    #[inline(always)]
    pub fn prefetch_place(&self, slot: u32) {
        self.places.words.get(slot as usize * self.places.stride).inspect(|word| prefetch(*word));
    }

    /// Zeros for a slot that does not exist. Numbers are capped so that their sums never overflow.
    #[inline]
    pub fn place_at(&self, slot: u32) -> Place {
        self.places.get(slot).map_or_else(Place::default, |[step, episode, count]| {
            let (step, [episode, count]) =
                (step.load(Relaxed), [episode, count].map(|it| capped(it.load(Relaxed))));
            Place { step: step >> 16, lead: step & 0xffff, episode, count }
        })
    }

    #[inline]
    pub fn priority_at(&self, slot: u32) -> f32 {
        self.priorities.get(slot).map_or(0.0, |[cell]| PriorityCell(cell).get())
    }

    /// Sets all of a row's metadata. For its lane's writer, which has put mutable fields in copy 0.
    /// A negative priority disables the step, after [`Self::expect_disabled`].
    #[inline(always)]
    pub fn describe(&self, slot: u32, row: u64, flags: Flags, place: Place, priority: f32) {
        kill_point("write.values");
        self.flags[slot as usize].store(flags.bits(), Relaxed);
        kill_point("write.flags");
        let [step, episode, count] = self.places.at(slot);
        step.store(place.step << 16 | place.lead, Relaxed);
        episode.store(place.episode, Relaxed);
        count.store(place.count, Relaxed);
        PriorityCell(&self.priorities.at(slot)[0]).init(row, priority);
        self.version(slot).inspect(|version| version.init());
    }

    /// None for a slot that does not exist, and without mutable fields.
    #[inline(always)]
    pub fn version(&self, slot: u32) -> Option<Version<'_>> {
        self.versions.get(slot as usize).map(Version)
    }

    #[inline]
    pub fn lane_of(&self, slot: u32) -> usize {
        (slot / self.geometry.ring.slots as u32) as usize
    }

    /// The slot before this one in its lane.
    #[inline]
    pub fn slot_before(&self, slot: u32) -> u32 {
        let slots = self.geometry.ring.slots as u32;
        if slot.is_multiple_of(slots) { slot + slots - 1 } else { slot - 1 }
    }

    /// How many rows before a step its `obs` can reach.
    #[inline]
    pub fn depth(&self) -> u64 {
        if self.schema.has_episodes() { self.schema.stack() as u64 } else { 0 }
    }
}

/// Low enough that a sum over all lanes fits an `i64`.
pub(super) fn capped(count: u64) -> u64 {
    count.min(1 << 46)
}
