//! Saved rows as the steps that a writer takes.

use std::ops::Range;

use super::file::SnapshotFile;
use crate::batch::memory;
use crate::lane::Flags;
use crate::schema::{Leaf, Role};
use crate::{Batch, Codec, Column, DType, Field, Pad, Result, Schema};

/// The steps in these rising rows of a lane's saved rows, with whole stacks along an axis of their
/// own. A JPEG stays as it is if its field in `target` takes JPEGs. The last step also gets `late_end`.
pub(super) fn transitions(
    part: &SnapshotFile,
    lane: usize,
    rows: &[usize],
    late_end: Flags,
    target: &Schema,
) -> Result<Batch> {
    let schema = &part.schema;
    let depth = if schema.has_episodes() { schema.stack() } else { 0 };
    let span = rows[0].saturating_sub(depth)..rows[rows.len() - 1] + 1;
    let rows: Vec<_> = rows.iter().map(|row| row - span.start).collect();
    let mut flags = part.flags(lane, span.clone())?;
    flags[span.len() - 1] |= late_end;
    let shifted = |spec: usize| -> Vec<_> {
        rows.iter().map(|row| row.saturating_sub(part.columns[spec].shift)).collect()
    };
    let mut batch = Batch::new();
    for (at, leaf) in schema.leaves().iter().enumerate() {
        let stored = column(part, at, lane, span.clone(), target.field(&leaf.key))?;
        if leaf.role != Role::Obs {
            batch.insert(&leaf.key, stored.take(&shifted(at))?)?;
            continue;
        }
        for (key, back) in [(leaf.key.clone(), 1), (leaf.next_key(), 0)] {
            batch
                .insert(&key, stacks(leaf, &stored, &frames(&leaf.field, &rows, &flags, back))?)?;
        }
    }
    let priorities = part.rows(part.priorities(), lane, span)?;
    batch.insert("priority", priorities.take(&shifted(part.priorities()))?)?;
    if schema.has_episodes() {
        for (key, flag, when) in [
            ("terminated", Flags::TERMINATED, true),
            ("truncated", Flags::TRUNCATED, true),
            ("has_next", Flags::NO_NEXT, false),
        ] {
            let values: Vec<_> =
                rows.iter().map(|&row| flags[row].intersects(flag) == when).collect();
            batch.insert(key, Column::new(&values)?)?;
        }
    }
    Ok(batch)
}

/// A leaf's values in these rows: as items if they vary or are kept as JPEGs, and otherwise decoded.
fn column(
    part: &SnapshotFile,
    leaf: usize,
    lane: usize,
    rows: Range<usize>,
    target: Option<&Field>,
) -> Result<Column> {
    let field = &part.schema.leaves()[leaf].field;
    if !field.is_in_heap() {
        return part.rows(leaf, lane, rows);
    }
    let shape = [&[rows.len()], &field.shape[..]].concat();
    let is_jpeg = |field: &Field| matches!(field.compression, Some(Codec::Jpeg { .. }));
    let takes_jpeg =
        |it: &Field| is_jpeg(it) && (&it.shape, it.stack) == (&field.shape, field.stack);
    if field.varies() || is_jpeg(field) && target.is_some_and(takes_jpeg) {
        let (mut bytes, mut items) = (Vec::new(), Vec::new());
        part.for_each_stored(leaf, lane, rows.clone(), |_, value| {
            memory::reserve(&mut bytes, value.len())?;
            items.push(bytes.len()..bytes.len() + value.len());
            bytes.extend_from_slice(value);
            Ok(())
        })?;
        let items = items.iter().map(|item| &bytes[item.clone()]);
        return match field.varies() {
            true => Column::of_items(field.dtype, &shape, field.shape.len(), items),
            false => Column::of_items(DType::U8, &[rows.len()], 0, items),
        };
    }
    let (mut frames, mut row) = (Column::unfilled(field.dtype, &shape)?, 0);
    part.for_each_decoded(leaf, lane, rows, |frame| {
        frames.row_mut(row).copy_from_slice(frame);
        row += 1;
        Ok(())
    })?;
    Ok(frames)
}

/// For each of `rows`, those of the stack that ends `back` rows before it. None stands for zeros.
fn frames(field: &Field, rows: &[usize], flags: &[Flags], back: usize) -> Vec<Option<usize>> {
    let mut frames = vec![None; rows.len() * field.stack];
    for (stack, &row) in frames.chunks_exact_mut(field.stack).zip(rows) {
        let has_frames = back == 1 || !flags[row].intersects(Flags::NO_NEXT);
        let mut frame = has_frames.then_some(row.saturating_sub(back));
        for out in stack.iter_mut().rev() {
            let Some(own) = frame else { break };
            *out = frame;
            frame = match own == 0 || flags[own].intersects(Flags::HEAD) {
                true => frame.filter(|_| field.pad == Pad::Repeat),
                false => Some(own - 1),
            };
        }
    }
    frames
}

fn stacks(Leaf { field, .. }: &Leaf, stored: &Column, frames: &[Option<usize>]) -> Result<Column> {
    let axes = [frames.len() / field.stack, field.stack];
    let shape = [&axes[..1 + usize::from(field.stack > 1)], stored.row_shape()].concat();
    if let Some(entry_axes) = stored.entry_axes() {
        let item = |frame: &Option<usize>| stored.row_items((*frame)?).next();
        let items = frames.iter().map(|frame| item(frame).unwrap_or_default());
        return Column::of_items(stored.dtype(), &shape, entry_axes, items);
    }
    let mut stacks = Column::unfilled(stored.dtype(), &shape)?;
    for (out, frame) in stacks.bytes_mut().chunks_exact_mut(field.width().max(1)).zip(frames) {
        match *frame {
            Some(row) => out.copy_from_slice(stored.row(row)),
            None => out.fill(0),
        }
    }
    Ok(stacks)
}
