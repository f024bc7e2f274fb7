//! Coding a lane's values, and finding room for them in its heap.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::space::{HeapBlock, Space};
use super::{ALIGNMENT, Extent, HeapDemand, HeapRecord, growth};
use crate::batch::memory;
use crate::host::Checkpoints;
use crate::lane::{Appender, Lane};
use crate::schema::{Leaf, Picture, Role};
use crate::segment::{Locks, Wait, kill_point};
use crate::values::Values;
use crate::values::codec::{Coding, jpeg, lossless};
use crate::{Codec, Error, Field, Result};

/// The most frames that one keyframe serves.
const LONGEST_GROUP: usize = 256;

/// A queue's heap that is this large reuses the bytes of taken rows rather than grow. A smaller one
/// would be freed in blocks too small to be worth the work.
const QUEUE_HEAP_BYTES: u64 = 4 << 20;

/// What a lane's writer keeps for the fields that lie in the heap.
pub(crate) struct HeapWriter {
    lane: usize,
    space: Space,
    /// The bytes of the rows below this one may be reused.
    free_below: u64,
    /// The most that the compressed fields of one row take.
    coded_row_bytes: u64,
    /// For each leaf; none for one that lies in a column.
    fields: Box<[Option<FieldWriter>]>,
}

struct FieldWriter {
    encoder: FieldEncoder,
    /// The newest of a lossless field.
    keyframe: Option<Extent>,
    /// The offsets of the keyframes that uncommitted rows refer to. An episode's first frame may
    /// need one that its first step has replaced by the time both are committed.
    needed: SmallVec<[u64; 2]>,
    /// An observation's last stack as it was given, newest first. The heap may have it only as JPEG.
    recent: VecDeque<Vec<u8>>,
    /// How many of the oldest of those were read back from the heap instead.
    recalled: usize,
}

pub(super) enum FieldEncoder {
    None,
    Lossless(Box<lossless::Encoder>),
    Jpeg(jpeg::Encoder),
}

impl FieldEncoder {
    pub fn new(field: &Field) -> Result<Self> {
        Ok(match (field.compression, Picture::of(&field.shape)) {
            (Some(Codec::Jpeg { quality }), Some(picture)) => {
                Self::Jpeg(jpeg::Encoder::new(picture, quality))
            }
            (Some(_), _) => Self::Lossless(
                lossless::Encoder::new(field.width(), LONGEST_GROUP)
                    .map(Box::new)
                    .map_err(|_| memory::no_memory::<u8>(field.width()))?,
            ),
            (None, _) => Self::None,
        })
    }

    /// Codes the next value. An empty one stands for a frame of zeros.
    #[inline]
    pub fn encode<'a>(&'a mut self, value: &'a [u8]) -> (Coding, &'a [u8]) {
        match self {
            _ if value.is_empty() => (Coding::Zeros, value),
            Self::None => (Coding::Raw, value),
            Self::Lossless(encoder) => encoder.encode(value),
            Self::Jpeg(encoder) => {
                encoder.encode(value).map_or((Coding::Raw, value), |jpeg| (Coding::Jpeg, jpeg))
            }
        }
    }
}

impl FieldWriter {
    fn new(Leaf { field, role, width, .. }: &Leaf) -> Result<Self> {
        let encoder = FieldEncoder::new(field)?;
        let frames = if *role == Role::Obs { field.stack } else { 0 };
        let recent = (0..frames).map(|_| memory::with_capacity(*width)).collect::<Result<_>>()?;
        Ok(Self { encoder, keyframe: None, needed: SmallVec::new(), recent, recalled: 0 })
    }
}

impl HeapWriter {
    /// Goes on where the lane's last writer stopped. None if no field lies in the heap.
    pub fn resume(values: &Values, lane: Lane<'_>) -> Result<Option<Box<Self>>> {
        if values.heap.is_none() {
            return Ok(None);
        }
        let leaves = values.lanes.schema.leaves();
        let fields =
            leaves.iter().map(|leaf| leaf.field.is_in_heap().then(|| FieldWriter::new(leaf)));
        let coded = leaves.iter().filter(|leaf| leaf.field.compression.is_some());
        Ok(Some(Box::new(Self {
            lane: lane.index,
            space: space_in_use(values, lane)?,
            free_below: 0,
            coded_row_bytes: coded
                .map(|leaf| (leaf.width as u64).next_multiple_of(ALIGNMENT))
                .sum(),
            fields: fields.map(Option::transpose).collect::<Result<_>>()?,
        })))
    }

    /// The most bytes that so many rows take. `given` says how many a leaf has in all of them.
    #[inline]
    pub fn bytes_for(&self, values: &Values, rows: u64, given: impl Fn(usize) -> usize) -> u64 {
        let varying = values.varying.iter().map(|&leaf| given(leaf) as u64 + rows * ALIGNMENT);
        (rows * self.coded_row_bytes + varying.sum::<u64>()).next_multiple_of(ALIGNMENT)
    }

    /// Makes room for so many bytes, in place of any that was reserved before.
    #[inline]
    pub fn reserve(
        &mut self,
        values: &Values,
        appender: &mut Appender,
        locks: &Locks,
        bytes: u64,
        wait: &mut Wait,
    ) -> Result<()> {
        self.reserve_all(values, appender, locks, HeapDemand::in_one_piece(bytes), wait)
    }

    /// Makes room for several pieces, so that [reserving](Self::reserve) each needs no wait.
    #[inline]
    pub fn reserve_all(
        &mut self,
        values: &Values,
        appender: &mut Appender,
        locks: &Locks,
        demand: HeapDemand,
        wait: &mut Wait,
    ) -> Result<()> {
        if demand.total <= self.space.room() {
            return Ok(());
        }
        self.make_room(values, appender, locks, demand, wait).map_err(|error| values.no_room(error))
    }

    /// Fails if there is too little memory for a call that will write the rows up to `end_row`,
    /// before it writes any. `given` has what a leaf stores in those of them that will stay.
    pub fn check_room<'a, Given: Iterator<Item = &'a [u8]>>(
        &self,
        values: &Values,
        end_row: u64,
        given: impl Fn(usize) -> Given,
    ) -> Result<()> {
        let (lanes, lane) = (&*values.lanes, values.lanes.lane(self.lane));
        if lanes.segment().header.max_bytes != 0 {
            return Ok(());
        }
        let oldest = end_row.saturating_sub(lanes.slots() as u64 / lanes.count() as u64);
        let kept = self.space.bytes_kept_from(oldest.max(lane.unneeded_below()));
        let check = |new: u64| match (kept + new).checked_sub(lane.heap_bytes()) {
            // The heap grows in steps, and has gaps.
            Some(lacking @ 1..) => {
                lanes.segment().check_room(lacking + lacking / 16 + growth(lane))
            }
            _ => Ok(()),
        };
        let padded = |bytes: &[u8]| (bytes.len() as u64).next_multiple_of(ALIGNMENT);
        if check(values.heap_leaves().flat_map(&given).map(padded).sum()).is_ok() {
            return Ok(());
        }
        // Only when the plain bytes would not fit is it worth coding them twice.
        let (mut coded, mut checkpoints) = (0, Checkpoints::new());
        for leaf in values.heap_leaves() {
            let mut encoder = FieldEncoder::new(&lanes.schema.leaves()[leaf].field)?;
            for value in given(leaf) {
                coded += padded(encoder.encode(value).1);
                checkpoints.after(value.len())?;
            }
        }
        check(coded).map_err(|error| values.no_room(error))
    }

    /// Reuses the bytes of rows that are gone. Failing that, it takes more memory or, under
    /// `max_bytes`, drops the oldest steps. Only then does it wait for a reader.
    #[cold]
    fn make_room(
        &mut self,
        values: &Values,
        appender: &mut Appender,
        locks: &Locks,
        HeapDemand { total: bytes, largest }: HeapDemand,
        wait: &mut Wait,
    ) -> Result<()> {
        let (lanes, lane) = (&*values.lanes, values.lanes.lane(self.lane));
        let is_bounded = lanes.segment().header.max_bytes != 0;
        let is_queue = lanes.queue().is_some() && !appender.is_loading;
        loop {
            self.free_below = self.free_below.max(appender.free_below(lanes));
            self.space.free_below(self.free_below);
            if self.space.find_room(bytes) || self.space.room_in_pieces(largest) >= bytes {
                break;
            }
            let oldest = self.space.row_that_frees(1).unwrap_or(u64::MAX);
            let is_gone = oldest <= lane.unneeded_below();
            if is_gone {
                self.free_below = appender.give_up(lanes, locks, oldest, None)?;
                if oldest <= self.free_below {
                    continue;
                }
            }
            let reuses = is_queue && !is_gone && lane.heap_bytes() >= QUEUE_HEAP_BYTES;
            if reuses
                && !lanes.seems_pinned(self.lane, oldest)
                && appender.drop_rows_below(lanes, oldest)
            {
                continue;
            }
            let refusal = match is_bounded {
                true => {
                    Error::NoSpace(format!("lane {} has used its share of max_bytes", self.lane))
                }
                false => match values.grow_heap(lane, bytes) {
                    Ok(grown) => {
                        self.space.grow(grown);
                        continue;
                    }
                    Err(error @ Error::NoSpace(_)) => error,
                    Err(error) => return Err(error),
                },
            };
            if is_bounded && !is_gone {
                appender.wait_to_drop(lanes, oldest, wait)?;
            }
            if !(is_gone || (is_bounded || is_queue) && appender.drop_rows_below(lanes, oldest)) {
                return Err(refusal);
            }
            self.free_below = appender.give_up(lanes, locks, oldest, Some(wait))?;
        }
        // Like the spare rows, some bytes stop being held before they are needed. A reader of the
        // oldest steps then has time to finish.
        let lacking = (2 * self.space.block_bytes()).saturating_sub(self.space.free_bytes());
        if let Some(row) = self.space.row_that_frees(lacking).filter(|_| is_bounded && lacking > 0)
        {
            appender.drop_rows_below(lanes, row);
        }
        Ok(())
    }

    /// Like [`Values::put`], for a field of any kind. Its bytes have been reserved. `given_jpeg`
    /// finds the file that a frame was decoded from, which is then stored in its place.
    #[inline]
    pub fn put<'j>(
        &mut self,
        values: &Values,
        leaf: usize,
        slot: u32,
        value: &[u8],
        given_jpeg: impl FnOnce(&[u8]) -> Option<&'j [u8]>,
    ) {
        let Some(field) = &mut self.fields[leaf] else { return values.put(leaf, slot, value) };
        let described = &values.lanes.schema.leaves()[leaf];
        let (value, width) = (described.newest_frame(value), described.width);
        if let Some(mut copy) = field.recent.pop_back() {
            value.clone_into(&mut copy);
            copy.resize(value.len().max(width), 0);
            field.recent.push_front(copy);
            field.recalled = field.recalled.saturating_sub(1);
        }
        let has_keyframes = matches!(field.encoder, FieldEncoder::Lossless(_));
        let is_jpeg = matches!(field.encoder, FieldEncoder::Jpeg(_)) && !value.is_empty();
        let (coding, bytes) = match is_jpeg.then(|| given_jpeg(value)).flatten() {
            Some(file) if (1..value.len()).contains(&file.len()) => (Coding::Jpeg, file),
            // Its pixels lose nothing more, and only their size has been reserved.
            Some(_) => (Coding::Raw, value),
            None => field.encoder.encode(value),
        };
        let extent =
            Extent { offset: self.space.take(bytes.len()), len: bytes.len() as u32, coding };
        values.heap().write(extent.offset, bytes);
        kill_point("heap.bytes");
        if has_keyframes && coding.is_keyframe() {
            field.keyframe = Some(extent);
        }
        let keyframe = field.keyframe.filter(|_| coding.needs_keyframe()).unwrap_or_default();
        if coding.needs_keyframe() && field.needed.last() != Some(&keyframe.offset) {
            field.needed.push(keyframe.offset);
        }
        values.set_record(leaf, self.lane, slot, HeapRecord { value: extent, keyframe });
    }

    /// Notes that the rows below `end_row` are about to be committed.
    #[inline]
    pub fn commit(&mut self, end_row: u64) {
        self.space.commit(end_row);
        for field in self.fields.iter_mut().flatten() {
            // The newest keyframe is kept for the next rows, whether or not these need it.
            let newest = field.keyframe.map(|keyframe| keyframe.offset);
            let replaced = field.needed.drain(..).filter(|&offset| Some(offset) != newest);
            replaced.chain(newest).for_each(|offset| self.space.keep(offset, end_row));
        }
    }

    /// Forgets the rows that were not committed, and so any keyframe among them.
    pub fn rewind(&mut self) {
        if self.space.rewind() {
            for field in self.fields.iter_mut().flatten() {
                if let FieldEncoder::Lossless(encoder) = &mut field.encoder {
                    encoder.restart();
                    field.keyframe = None;
                    field.needed.clear();
                }
            }
        }
    }

    /// Whether `frame` was given for an observation so many rows before the newest. None for one
    /// in a column.
    #[inline]
    pub fn was_given(
        &self,
        values: &Values,
        leaf: usize,
        back: usize,
        frame: &[u8],
    ) -> Option<bool> {
        let FieldWriter { recent, recalled, .. } = self.fields[leaf].as_ref()?;
        let (own, field) = (recent.get(back)?, &values.lanes.schema.leaves()[leaf].field);
        Some(own == frame || back + recalled >= recent.len() && comes_back_as(field, frame, own))
    }

    /// Reads the newest observations back, to go on with an episode that another writer began.
    #[cfg(feature = "python")]
    pub fn recall(&mut self, values: &Values) -> Result<()> {
        use crate::values::{Access, Request};
        let held = values.lanes.lane(self.lane).held();
        for (leaf, field) in self.fields.iter_mut().enumerate() {
            let Some(FieldWriter { recent, recalled, .. }) = field else { continue };
            let described = &values.lanes.schema.leaves()[leaf];
            *recalled = recent.len();
            for (frame, row) in recent.iter_mut().zip((held.start..held.end).rev()) {
                let slots = [held.slot(row)];
                if described.field.varies() {
                    let extent = values.records(leaf, &slots)?[0].value;
                    *frame = memory::zeros(extent.len())?;
                    values.copy_extents(std::iter::once(extent), frame);
                } else {
                    frame.resize(described.width, 0);
                    values.gather(&mut [Request::new(leaf, &slots, frame)], Access::AsStored)?;
                }
            }
        }
        Ok(())
    }
}

/// Whether `field` is JPEG, and would give back `stored` if it were given `frame`.
#[cold]
fn comes_back_as(field: &Field, frame: &[u8], stored: &[u8]) -> bool {
    let (Some(Codec::Jpeg { quality }), Some(picture)) =
        (field.compression, Picture::of(&field.shape))
    else {
        return false;
    };
    let (mut encoder, mut pixels) = (jpeg::Encoder::new(picture, quality), frame.to_vec());
    encoder.encode(frame).is_some_and(|file| jpeg::decode(picture, file, &mut pixels).is_ok())
        && pixels == stored
}

/// Works out from a lane's records which bytes of its heap are in use.
fn space_in_use(values: &Values, lane: Lane<'_>) -> Result<Space> {
    const ROWS_AT_ONCE: u64 = 4096;
    let (rows, start) = (lane.unreclaimed(), values.heap_start(lane.index));
    let (backed, mut used) = (start..start + lane.heap_bytes(), Vec::<HeapBlock>::new());
    let most = lane.heap_bytes() / 256;
    for first in rows.clone().step_by(ROWS_AT_ONCE as usize) {
        let slots = lane.slots(first..rows.end.min(first + ROWS_AT_ONCE));
        let slots: Vec<_> = slots.into_iter().flatten().collect();
        let records = values.heap_leaves().map(|leaf| values.records(leaf, &slots));
        let records = records.collect::<Result<Vec<_>>>()?;
        memory::reserve(&mut used, 2 * records.len() * slots.len())?;
        for (at, end_row) in (0..slots.len()).zip(first + 1..) {
            let extents =
                records.iter().flat_map(|of_leaf| [of_leaf[at].keyframe, of_leaf[at].value]);
            for bytes in extents.map(Extent::bytes).filter(|bytes| !bytes.is_empty()) {
                // Most values follow the one before, and most keyframes lie in a block just seen.
                let joins = |block: &&mut HeapBlock| {
                    (block.bytes.start..block.bytes.end.min(block.bytes.start + most) + 1)
                        .contains(&bytes.start)
                        || (block.bytes.start <= bytes.start && bytes.end <= block.bytes.end)
                };
                match used.iter_mut().rev().take(4).find(joins) {
                    Some(block) => {
                        (block.bytes.end, block.end_row) = (block.bytes.end.max(bytes.end), end_row)
                    }
                    None => used.push(HeapBlock { bytes, end_row }),
                }
            }
        }
    }
    Ok(Space::resume(backed, rows.start, used))
}
