//! Batches whose compressed frames stay coded, to be decoded on another machine.
//!
//! Where such a batch would have a frame, it has the frame's number, with that of its shard above
//! it. Rows can therefore be chosen and joined like any others, and only those that are kept are
//! decoded. The frames themselves are in a last column, which has no rows.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::destination::Destination;
use super::threads::{Limit, share_work};
use crate::batch::{Interleaving, memory};
use crate::error::ensure;
use crate::sample::output::{ColumnSource, OutputColumn};
use crate::sample::plan::Plan;
use crate::sample::unit_columns::PREVIOUS_KEY;
use crate::schema::{Leaf, Role};
use crate::values::codec::jpeg;
use crate::values::{CodedFrames, FrameCollector, Values};
use crate::{Batch, Codec, Column, DType, Record, Result, Schema};

/// The key of the last column, which no field can have.
pub(crate) const FRAMES_KEY: &str = "/frames";
/// A thread takes whole rows of about so many bytes at a time, since the frames of a row repeat.
const TILE_BYTES: usize = 256 << 10;

/// `outputs` with numbers in place of compressed frames. A column of the frames follows, if any are.
pub(crate) fn left_coded(
    schema: &Schema,
    outputs: &[OutputColumn],
    shard: u16,
) -> Vec<OutputColumn> {
    let mut coded = outputs.to_vec();
    let mut frames = None;
    for output in &mut coded {
        if let ColumnSource::Stored(leaf) = output.source
            && let field = &schema.leaves()[leaf].field
            && field.compression.is_some()
        {
            (output.dtype, output.shape) = (DType::U64, vec![field.stack]);
            output.source = ColumnSource::FrameNumbers(leaf);
            frames =
                Some(OutputColumn::scalar(FRAMES_KEY, DType::U8, ColumnSource::CodedFrames(shard)));
        }
    }
    coded.extend(frames);
    coded
}

/// Fills the columns that [`left_coded`] has put in.
pub(super) fn copy_coded_frames(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    destination: &mut dyn Destination,
    shard: u16,
) -> Result<()> {
    let mut frames = FrameCollector::new(values);
    for (output, out) in outputs.iter().zip(destination.columns()) {
        if let ColumnSource::FrameNumbers(leaf) = output.source {
            let numbers = frames.add(leaf, output.slots.of(plan))?.into_iter();
            super::put(out, numbers.map(|number| u64::from(shard) << 32 | u64::from(number)));
        }
    }
    destination.replace(outputs.len() - 1, frames.finish()?);
    Ok(())
}

/// The compressed columns of `rows`, decoded from the frames of each shard.
pub(crate) fn decode_frames(
    schema: &Schema,
    rows: &Record<'_>,
    shards: &HashMap<u32, CodedFrames<'_>>,
) -> Result<Batch> {
    let mut batch = Batch::new();
    for leaf in schema.leaves().iter().filter(|leaf| leaf.field.compression.is_some()) {
        let (first, mut numbers) = (batch.columns.len(), Vec::new());
        let next_key = (leaf.role == Role::Obs).then(|| leaf.next_key());
        let shows_leaf = |key: &str| {
            let is_own = |key: &str| key == &*leaf.key || Some(key) == next_key.as_deref();
            let previous = key
                .split_once('/')
                .filter(|(group, _)| *group == PREVIOUS_KEY && schema.position(key).is_none());
            is_own(previous.map_or(key, |(_, key)| key))
        };
        for (key, value) in rows.0.iter().filter(|(key, _)| shows_leaf(key)) {
            let steps = value.shape.strip_suffix(&[leaf.field.stack]).unwrap_or_default();
            let is_numbers = value.dtype == DType::U64 && !steps.is_empty();
            ensure!(is_numbers, Schema, "{key:?} does not hold the numbers of frames");
            let shape = [steps, &leaf.field.stacked_shape()].concat();
            batch.insert(key, Column::unfilled(leaf.field.dtype, &shape)?)?;
            numbers.push(value.bytes.as_chunks().0);
        }
        let items = batch.len();
        let columns = batch.columns[first..].iter_mut().map(|(_, column)| column.bytes_mut());
        decode_leaf(leaf, items, numbers.into_iter().zip(columns).collect(), shards)?;
    }
    Ok(batch)
}

/// Frames' numbers, and the part of a column that they fill.
type NumberedPlaces<'a> = (&'a [[u8; 8]], &'a mut [u8]);

fn decode_leaf(
    leaf: &Leaf,
    items: usize,
    mut columns: Vec<NumberedPlaces<'_>>,
    shards: &HashMap<u32, CodedFrames<'_>>,
) -> Result<()> {
    let bytes: usize = columns.iter().map(|(_, out)| out.len()).sum();
    let size = (items * TILE_BYTES / bytes.max(1)).max(1);
    let tiles = Mutex::new((0..items).step_by(size).map(|first| {
        let parts = columns.iter_mut().map(|(numbers, out)| {
            let frames = numbers.len() / (items - first) * size.min(items - first);
            let places = out.split_off_mut(..frames * leaf.width).unwrap_or_default();
            (numbers.split_off(..frames).unwrap_or_default(), places)
        });
        parts.collect::<Vec<_>>()
    }));
    let (work, limit) = match leaf.field.compression {
        Some(Codec::Jpeg { .. }) => (bytes * jpeg::COST_OF_A_BYTE, Limit::Processor),
        _ => (bytes, Limit::Memory),
    };
    let failure = Mutex::new(Ok(()));
    share_work(work, limit, || {
        let results =
            std::iter::from_fn(|| tiles.lock().next()).map(|it| decode_tile(leaf, it, shards));
        results.map(|result| result.unwrap_or_else(|error| *failure.lock() = Err(error))).count()
    });
    failure.into_inner()
}

fn decode_tile(
    leaf: &Leaf,
    mut tile: Vec<NumberedPlaces<'_>>,
    shards: &HashMap<u32, CodedFrames<'_>>,
) -> Result<()> {
    let mut places = HashMap::<_, Vec<_>>::new();
    for (numbers, out) in &mut tile {
        for (number, place) in numbers.iter().zip(out.chunks_exact_mut(leaf.width)) {
            match u64::from_ne_bytes(*number) {
                // Padding that a merge has added names no shard.
                0 => place.fill(0),
                it => places.entry((it >> 32) as u32).or_default().push((it as u32, place)),
            }
        }
    }
    for (shard, mut places) in places {
        places.sort_unstable_by_key(|&(number, _)| number);
        shards.get(&shard).ok_or_else(CodedFrames::damaged)?.decode(leaf, &mut places)?;
    }
    if let Some(how) = Interleaving::of(&leaf.field) {
        let mut separate = memory::zeros(leaf.width * how.parts)?;
        for stack in tile.iter_mut().flat_map(|it| it.1.chunks_exact_mut(leaf.width * how.parts)) {
            separate.copy_from_slice(stack);
            how.join(&separate, stack);
        }
    }
    Ok(())
}
