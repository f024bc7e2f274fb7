//! Decoding compressed frames straight into a batch.

use super::{Extent, HeapRecord, PREFETCH_BYTES};
use crate::Result;
use crate::batch::memory;
use crate::schema::Picture;
use crate::segment::SharedBytes;
use crate::values::codec::{Coding, Damaged, jpeg, lossless};
use crate::values::gather::frames;
use crate::values::{Access, Request, Values};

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
            if let Some(later) = records.get(at + 2) {
                self.heap().prefetch(later.value.offset, later.value.len().min(PREFETCH_BYTES));
            }
            if let [(_, first), others @ ..] = uses {
                decoder.decode(records[at], first).map_err(|Damaged| self.damaged(leaf))?;
                others.iter_mut().for_each(|(_, other)| other.copy_from_slice(first));
            }
        }
        Ok(())
    }
}

/// Gives the codecs private copies, since the heap may change while they read.
struct Decoder<'a> {
    heap: &'a SharedBytes,
    picture: Option<Picture>,
    coded: Vec<u8>,
    scratch: Vec<u8>,
    /// The last keyframe that had to be decoded, and its frame.
    keyframe: (Extent, Vec<u8>),
}

impl<'a> Decoder<'a> {
    fn new(
        heap: &'a SharedBytes,
        picture: Option<Picture>,
        width: usize,
        records: &[HeapRecord],
    ) -> Result<Self> {
        let extents = records.iter().flat_map(|record| [record.value, record.keyframe]);
        let longest = extents.filter(|it| it.coding != Coding::Raw).map(Extent::len).max();
        let has_keyframes = records.iter().any(|record| record.value.coding.needs_keyframe());
        let frame = || memory::zeros(if has_keyframes { width } else { 0 });
        let (coded, keyframe) =
            (memory::zeros(longest.unwrap_or(0))?, (Extent::default(), frame()?));
        Ok(Self { heap, picture, coded, scratch: frame()?, keyframe })
    }

    fn decode(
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
                jpeg::decode(picture, copy(heap, value, coded), out).map_err(|_| Damaged)?;
            }
            coding if coding.is_keyframe() => {
                lossless::decode_keyframe(coding, copy(heap, value, coded), out)?;
            }
            coding => {
                if keyframe.coding == Coding::Raw {
                    heap.read(keyframe.offset, out);
                } else {
                    let (decoded, frame) = &mut self.keyframe;
                    if *decoded != keyframe {
                        lossless::decode_keyframe(
                            keyframe.coding,
                            copy(heap, keyframe, coded),
                            frame,
                        )?;
                        *decoded = keyframe;
                    }
                    out.copy_from_slice(frame);
                }
                lossless::apply(coding, copy(heap, value, coded), &mut self.scratch, out)?;
            }
        }
        Ok(())
    }
}

fn copy<'c>(heap: &SharedBytes, extent: Extent, room: &'c mut [u8]) -> &'c [u8] {
    let private = &mut room[..extent.len()];
    heap.read(extent.offset, private);
    private
}
