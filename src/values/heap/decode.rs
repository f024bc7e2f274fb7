//! Decoding compressed frames straight into a batch.

use super::{Extent, HeapRecord, PREFETCH_BYTES};
use crate::Result;
use crate::batch::memory;
use crate::schema::Picture;
use crate::segment::SharedBytes;
use crate::values::codec::{Coding, Damaged, jpeg, lossless};
use crate::values::gather::frames;
use crate::values::{Access, Request, Values};

/// How many frames before it is decoded a frame's bytes are asked for.
const FRAMES_AHEAD: usize = 4;

impl Values {
    /// Fills requests for one compressed leaf. A frame that several of them show is decoded once.
    pub(in crate::values) fn gather_coded(
        &self,
        requests: &mut [&mut Request<'_>],
        access: Access,
    ) -> Result<()> {
        let leaf = requests[0].leaf;
        let (field, width) =
            self.lanes.schema.leaves().get(leaf).map(|it| (&it.field, it.width)).unwrap();
        let mut wanted =
            memory::with_capacity(requests.iter().map(|it| it.out.len() / width).sum())?;
        for Request { slots, out, .. } in requests.iter_mut().map(|request| &mut **request) {
            let outs = out.chunks_exact_mut(width);
            if access.gives_stacks(field) {
                wanted.extend(frames(&self.lanes, field, slots)?.into_iter().zip(outs));
            } else {
                wanted.extend(slots.iter().copied().zip(outs));
            }
        }
        // This brings the uses of a frame together, and the frames of a keyframe.
        wanted.sort_unstable_by_key(|&(slot, _)| slot);
        let slots = memory::collect(wanted.chunk_by(|a, b| a.0 == b.0).map(|uses| uses[0].0))?;
        let records = self.records(leaf, &slots)?;
        let mut decoder = Decoder::new(self.heap(), Picture::of(&field.shape), width, &records)?;
        for (at, uses) in wanted.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
            if at == 0 {
                (0..FRAMES_AHEAD).for_each(|first| prefetch(self.heap(), &records, first));
            }
            prefetch(self.heap(), &records, at + FRAMES_AHEAD);
            if let [(_, first), others @ ..] = uses {
                decoder.decode(records[at], first).map_err(|Damaged| self.damaged(leaf))?;
                others.iter_mut().for_each(|(_, other)| other.copy_from_slice(first));
            }
        }
        Ok(())
    }
}

/// Asks for the first bytes of a frame, and of its keyframe unless the frame before has the same.
fn prefetch(heap: &SharedBytes, records: &[HeapRecord], at: usize) {
    let Some(&HeapRecord { value, keyframe }) = records.get(at) else { return };
    let is_shared = records[..at]
        .last()
        .is_some_and(|before| [before.value, before.keyframe].contains(&keyframe));
    if value.coding.needs_keyframe() && !is_shared {
        heap.prefetch(keyframe.offset, keyframe.len().min(2 * PREFETCH_BYTES));
    }
    heap.prefetch(value.offset, value.len().min(PREFETCH_BYTES));
}

/// What the offsets of records refer to: the heap, or a copy of some of it.
pub(super) trait CodedBytes {
    fn read(&self, offset: u64, out: &mut [u8]);
}

impl CodedBytes for SharedBytes {
    #[inline]
    fn read(&self, offset: u64, out: &mut [u8]) {
        SharedBytes::read(self, offset, out);
    }
}

/// Gives the codecs private copies, since the heap may change while they read.
pub(super) struct Decoder<'a, H: ?Sized> {
    heap: &'a H,
    picture: Option<Picture>,
    coded: Vec<u8>,
    scratch: Vec<u8>,
    /// The last keyframe that had to be decoded, and its frame, which is empty if nothing refers to one.
    keyframe: (Option<Extent>, Vec<u8>),
}

impl<'a, H: CodedBytes + ?Sized> Decoder<'a, H> {
    pub fn new(
        heap: &'a H,
        picture: Option<Picture>,
        width: usize,
        records: &[HeapRecord],
    ) -> Result<Self> {
        let extents = records.iter().flat_map(|record| [record.value, record.keyframe]);
        let longest = extents.filter(|it| it.coding != Coding::Raw).map(Extent::len).max();
        let has_keyframes = records.iter().any(|record| record.value.coding.needs_keyframe());
        let frame = || memory::zeros(if has_keyframes { width } else { 0 });
        let (coded, keyframe) = (memory::zeros(longest.unwrap_or(0))?, (None, frame()?));
        Ok(Self { heap, picture, coded, scratch: frame()?, keyframe })
    }

    pub fn decode(
        &mut self,
        HeapRecord { value, keyframe }: HeapRecord,
        out: &mut [u8],
    ) -> Result<(), Damaged> {
        let Self { heap, coded, .. } = self;
        match value.coding {
            Coding::Zeros => out.fill(0),
            Coding::Raw => heap.read(value.offset, out),
            Coding::Jpeg => {
                let picture = self.picture.ok_or(Damaged)?;
                jpeg::decode(picture, copy(*heap, value, coded), out).map_err(|_| Damaged)?;
            }
            coding if coding.is_keyframe() => self.write_keyframe(value, out)?,
            coding => {
                self.write_keyframe(keyframe, out)?;
                lossless::apply(
                    coding,
                    copy(self.heap, value, &mut self.coded),
                    &mut self.scratch,
                    out,
                )?;
            }
        }
        Ok(())
    }

    /// Decodes a keyframe only once for all the frames in a row that need it.
    fn write_keyframe(&mut self, keyframe: Extent, out: &mut [u8]) -> Result<(), Damaged> {
        let Self { heap, coded, keyframe: (decoded, frame), .. } = self;
        if keyframe.coding == Coding::Raw {
            heap.read(keyframe.offset, out);
        } else if frame.is_empty() {
            lossless::decode_keyframe(keyframe.coding, copy(*heap, keyframe, coded), out)?;
        } else {
            if *decoded != Some(keyframe) {
                lossless::decode_keyframe(keyframe.coding, copy(*heap, keyframe, coded), frame)?;
                *decoded = Some(keyframe);
            }
            out.copy_from_slice(frame);
        }
        Ok(())
    }
}

fn copy<'c>(heap: &(impl CodedBytes + ?Sized), extent: Extent, room: &'c mut [u8]) -> &'c [u8] {
    let private = &mut room[..extent.len()];
    heap.read(extent.offset, private);
    private
}
