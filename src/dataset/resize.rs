//! A source of steps whose images are resized as they are read.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::queue::SavedQueue;
use super::source::{StepChunk, StepSource, Summary};
use super::transfer::steps_at_once;
use crate::batch::Interleaving;
use crate::error::ensure;
use crate::lane::Moment;
use crate::schema::{Leaf, Role};
use crate::{Column, Error, Field, Result, Schema};

/// Height and width.
pub(crate) type ImageSize = [usize; 2];

/// As in JPEG.
const LONGEST_SIDE: usize = 65_500;

/// How the bytes of an image lie: as planes of pixels, each of which has its channels together.
#[derive(Clone, Copy)]
struct Planes {
    size: ImageSize,
    channels: usize,
    /// The axes after the width: 1 if the channels have an axis there, and else 0.
    axes_after: usize,
}

impl Planes {
    /// The last axis has the channels if it is short, or shorter than both before it.
    fn of(shape: &[usize]) -> Self {
        match *shape {
            [.., height, width, channels] if channels <= 4 || channels < height.min(width) => {
                Self { size: [height, width], channels, axes_after: 1 }
            }
            [.., height, width] => Self { size: [height, width], channels: 1, axes_after: 0 },
            _ => unreachable!("an image has two axes or more"),
        }
    }

    /// The shape of an image, or of many, with another size.
    fn resized(self, shape: &[usize], size: ImageSize) -> Vec<usize> {
        let (mut shape, height_axis) = (shape.to_vec(), shape.len() - self.axes_after - 2);
        shape[height_axis..][..2].copy_from_slice(&size);
        shape
    }
}

/// The images among the observations that do not have `size` yet.
pub(crate) fn other_sizes(schema: &Schema, size: ImageSize) -> impl Iterator<Item = &Leaf> {
    let images = schema.leaves().iter().filter(|leaf| leaf.is_image() && !leaf.field.varies());
    images.filter(move |leaf| Planes::of(&leaf.field.shape).size != size)
}

/// `source`, with every image among its observations in this size.
pub(crate) fn resized(source: Box<dyn StepSource>, size: ImageSize) -> Result<Box<dyn StepSource>> {
    let (mut summary, [height, width]) = (source.summary().clone(), size);
    ensure!(
        size.iter().all(|side| (1..=LONGEST_SIDE).contains(side)),
        Schema,
        "image_size is ({height}, {width}); give a height and a width from 1 to {LONGEST_SIDE}"
    );
    ensure!(
        summary.schema.leaves().iter().any(|leaf| leaf.is_image() && !leaf.field.varies()),
        Schema,
        "no observation is an image of uint8 with two axes or more, so nothing would be resized; \
         leave image_size out"
    );
    let images: HashMap<_, _> = other_sizes(&summary.schema, size)
        .map(|leaf| (leaf.key.clone(), Planes::of(&leaf.field.shape)))
        .collect();
    if images.is_empty() {
        return Ok(source);
    }
    summary.schema = summary.schema.with_fields(|Leaf { key, field, .. }| {
        let resized = images.get(key).map(|planes| planes.resized(&field.shape, size));
        Some(Field { shape: resized.unwrap_or_else(|| field.shape.clone()), ..field.clone() })
    })?;
    Ok(Box::new(Resized { source, summary, size, images, state: RefCell::default() }))
}

struct Resized {
    source: Box<dyn StepSource>,
    summary: Summary,
    size: ImageSize,
    images: HashMap<Arc<str>, Planes>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    resizer: Resizer,
    /// For each image, the successors of the steps read last: as they came, and resized.
    successors: HashMap<Arc<str>, [Column; 2]>,
}

impl Resized {
    /// `column`, resized. `known` gives a row as it was resized before, with what it was made from.
    fn column<'k>(
        &self,
        resizer: &mut Resizer,
        (column, planes): (&Column, Planes),
        known: impl Fn(usize) -> Option<[&'k [u8]; 2]>,
    ) -> Result<Column> {
        let mut out = Column::unfilled(column.dtype(), &planes.resized(column.shape(), self.size))?;
        for row in 0..column.rows() {
            match known(row).filter(|[from, _]| *from == column.row(row)) {
                Some([_, made]) => out.row_mut(row).copy_from_slice(made),
                None => resize(resizer, planes, column.row(row), self.size, out.row_mut(row))?,
            }
        }
        Ok(out)
    }
}

impl StepSource for Resized {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self, lane: usize, steps: Range<usize>) -> Result<StepChunk> {
        self.read_for(lane, steps, &self.summary.schema)
    }

    fn read_for(&self, lane: usize, steps: Range<usize>, target: &Schema) -> Result<StepChunk> {
        // The caller has counted small images, and a JPEG must be decoded to be resized.
        let own = &self.source.summary().schema;
        let steps = steps.start..steps.end.min(steps.start + steps_at_once(own, 0));
        let is_kept = |leaf: &Leaf| !self.images.contains_key(&leaf.key);
        let target = target.with_each(|leaf| leaf.field.compression.filter(|_| is_kept(leaf)))?;
        let mut chunk = self.source.read_for(lane, steps, &target)?;
        let State { resizer, successors } = &mut *self.state.borrow_mut();
        for leaf in own.leaves() {
            let Some(&planes) = self.images.get(&leaf.key) else { continue };
            let before = successors.remove(&leaf.key);
            let mut next = None;
            if leaf.role == Role::Obs
                && let Some(large) = chunk.steps.remove(&leaf.next_key())
            {
                let small = self.column(resizer, (&large, planes), |_| None)?;
                chunk.steps.insert(&leaf.next_key(), small.clone())?;
                next = Some([large, small]);
            }
            // Within an episode, an observation is the successor of the step before it.
            let known = |row: usize| match row.checked_sub(1) {
                Some(row) => Some(next.as_ref()?.each_ref().map(|it| it.row(row))),
                None => Some(before.as_ref()?.each_ref().map(|it| it.row(it.rows() - 1))),
            };
            let small = self.column(resizer, (chunk.steps.column(&leaf.key)?, planes), known)?;
            chunk.steps.insert(&leaf.key, small)?;
            successors.extend(next.map(|next| (leaf.key.clone(), next)));
        }
        Ok(chunk)
    }

    fn by_file(&self, lane: usize, steps: Range<usize>) -> Vec<(usize, Range<usize>)> {
        self.source.by_file(lane, steps)
    }

    fn moment(&self) -> Option<Moment> {
        self.source.moment()
    }

    fn metadata(&self) -> Option<Box<serde_json::value::RawValue>> {
        self.source.metadata()
    }

    fn queue(&self) -> Option<SavedQueue> {
        self.source.queue()
    }

    fn episode_lengths(&self) -> Option<&[usize]> {
        self.source.episode_lengths()
    }
}

/// Resizes each of the planes in `from` into its place in `to`.
fn resize(
    resizer: &mut Resizer,
    Planes { size: own, channels, .. }: Planes,
    from: &[u8],
    size: ImageSize,
    to: &mut [u8],
) -> Result<()> {
    let [from_bytes, to_bytes] = [own, size].map(|[height, width]| height * width * channels);
    for (from, to) in from.chunks_exact(from_bytes).zip(to.chunks_exact_mut(to_bytes)) {
        match channels {
            1 => resize_plane::<U8>(resizer, own, from, size, to)?,
            3 => resize_plane::<U8x3>(resizer, own, from, size, to)?,
            _ => {
                let (mut large, mut small) = (vec![0; from_bytes], vec![0; to_bytes]);
                let weave = Interleaving { parts: channels, piece: 1 };
                weave.split(from, &mut large);
                let planes = Planes { size: own, channels: 1, axes_after: 0 };
                resize(resizer, planes, &large, size, &mut small)?;
                weave.join(&small, to);
            }
        }
    }
    Ok(())
}

/// Bilinear with antialiasing, as torchvision's `Resize` and Pillow's `BILINEAR` are.
fn resize_plane<P: PixelTrait>(
    resizer: &mut Resizer,
    own: ImageSize,
    from: &[u8],
    size: ImageSize,
    to: &mut [u8],
) -> Result<()> {
    let failed = |cause: &dyn std::error::Error| Error::Schema(format!("cannot resize: {cause}"));
    let from = TypedImageRef::<P>::from_buffer(own[1] as u32, own[0] as u32, from);
    let to = TypedImage::<P>::from_buffer(size[1] as u32, size[0] as u32, to);
    let (from, mut to) = (from.map_err(|it| failed(&it))?, to.map_err(|it| failed(&it))?);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
    resizer.resize_typed(&from, &mut to, &options).map_err(|it| failed(&it))
}
