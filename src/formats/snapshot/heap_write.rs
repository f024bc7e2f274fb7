//! Copying the compressed and varying values of pinned rows into a file, as they are stored.

use std::ops::Range;
use std::rc::Rc;

use super::columns::ColumnWriter;
use super::layout::{self, Content, FileColumn, ItemColumns, PIECE_BYTES};
use super::manifest::Manifest;
use crate::lane::Lane;
use crate::values::codec::Coding;
use crate::values::{Extent, Values};
use crate::{Column, DType, Result, host};

/// What the saved rows of every lane have in the heap.
pub(super) struct HeapCopier<'a> {
    values: &'a Values,
    columns: &'a [FileColumn],
    fields: Vec<MeasuredField>,
    /// For each lane, over all fields.
    lane_bytes: Vec<usize>,
    staging: Column,
}

struct MeasuredField {
    leaf: usize,
    rows: ItemColumns,
    keyframes: Option<ItemColumns>,
    /// For each lane, the bytes of its rows, and the keyframe from before them that they need.
    lanes: Vec<(usize, Extent)>,
}

impl<'a> HeapCopier<'a> {
    /// Adds up the rows' records, since a dataset's length must be known before it is filled.
    pub fn measure(
        values: &'a Values,
        columns: &'a [FileColumn],
        manifest: &Manifest,
    ) -> Result<Self> {
        let (mut fields, mut lane_bytes) = (Vec::new(), vec![0; manifest.lanes.len()]);
        for (leaf, spec) in columns.iter().enumerate() {
            let Content::Items { rows, keyframes } = spec.content else { continue };
            let lanes = values.lanes.iter().zip(&manifest.lanes).map(|(lane, saved)| {
                let found =
                    measure(values, leaf, lane, saved.start + spec.shift as u64..saved.end)?;
                lane_bytes[lane.index] += found.0;
                Ok(found)
            });
            let lanes = lanes.collect::<Result<_>>()?;
            fields.push(MeasuredField { leaf, rows, keyframes, lanes });
        }
        let staging = Column::unfilled(DType::U8, &[0])?;
        Ok(Self { values, columns, fields, lane_bytes, staging })
    }

    pub fn lane_bytes(&self) -> &[usize] {
        &self.lane_bytes
    }

    /// For each dataset, the row at which each lane begins, and then its length.
    pub fn starts(&self, offsets: &[usize]) -> Vec<Rc<[usize]>> {
        let mut starts = vec![Rc::<[usize]>::from(offsets); self.columns.len()];
        let mut set = |items: ItemColumns, counts: &[usize], bytes: &mut dyn Iterator<Item = _>| {
            let width = self.columns[items.values].width;
            starts[items.values] = layout::starts(bytes.map(|it: usize| it / width)).into();
            // The first lane has the offset 0 before those of its items' ends.
            let ends = counts[1..].iter().map(|count| count + 1);
            starts[items.offsets] = std::iter::once(0).chain(ends).collect();
            items.codings.inspect(|&codings| starts[codings] = counts.into());
        };
        for MeasuredField { rows, keyframes, lanes, .. } in &self.fields {
            set(*rows, offsets, &mut lanes.iter().map(|it| it.0));
            if let Some(keyframes) = *keyframes {
                let counts = Vec::from_iter(0..=lanes.len());
                set(keyframes, &counts, &mut lanes.iter().map(|it| it.1.len()));
            }
        }
        starts
    }

    /// Writes what comes before the rows: each first offset, and the keyframes.
    pub fn begin(&mut self, sink: &mut ColumnWriter<'_>) -> Result<()> {
        let Self { values, fields, staging, .. } = self;
        for MeasuredField { rows, keyframes, lanes, .. } in fields.iter() {
            for items in [Some(*rows), *keyframes].into_iter().flatten() {
                sink.append(items.offsets, 0, bytemuck::bytes_of(&0_i64))?;
            }
            let Some(keyframes) = *keyframes else { continue };
            for (lane, &(_, keyframe)) in lanes.iter().enumerate() {
                append(values, &[keyframe], staging, sink, keyframes, lane)?;
            }
        }
        Ok(())
    }

    /// Appends a lane's next rows. `slots` has one more than those, for the fields that are shifted.
    pub fn copy(&mut self, lane: usize, slots: &[u32], sink: &mut ColumnWriter<'_>) -> Result<()> {
        for &MeasuredField { leaf, rows, .. } in &self.fields {
            let slots = &slots[self.columns[leaf].shift..][..slots.len() - 1];
            let records = self.values.records(leaf, slots)?;
            let extents: Vec<_> = records.iter().map(|record| record.value).collect();
            append(self.values, &extents, &mut self.staging, sink, rows, lane)?;
        }
        Ok(())
    }
}

/// The bytes of a leaf in these rows, and the keyframe from before them that they need.
fn measure(
    values: &Values,
    leaf: usize,
    lane: Lane<'_>,
    rows: Range<u64>,
) -> Result<(usize, Extent)> {
    const AT_ONCE: u64 = 8192;
    let (mut bytes, mut keyframe) = (0, None);
    for first in rows.clone().step_by(AT_ONCE as usize) {
        host::check()?;
        let piece = first..rows.end.min(first + AT_ONCE);
        values.read_ahead(lane, piece.clone());
        let slots: Vec<_> = lane.slots(piece).into_iter().flatten().collect();
        let records = values.records(leaf, &slots)?;
        bytes += records.iter().map(|record| record.value.len()).sum::<usize>();
        let oldest = || records.iter().find(|record| record.value.coding != Coding::Zeros);
        keyframe = keyframe.or_else(|| oldest().map(|record| record.keyframe));
    }
    Ok((bytes, keyframe.unwrap_or_default()))
}

fn append(
    values: &Values,
    extents: &[Extent],
    staging: &mut Column,
    sink: &mut ColumnWriter<'_>,
    items: ItemColumns,
    lane: usize,
) -> Result<()> {
    let (mut end, width) = sink.position(items.values, lane);
    let ends = extents.iter().map(|extent| {
        end += extent.len() / width;
        end as i64
    });
    sink.append(items.offsets, lane, bytemuck::cast_slice(&ends.collect::<Vec<_>>()))?;
    if let Some(column) = items.codings {
        sink.append(column, lane, &Vec::from_iter(extents.iter().map(|it| it.coding as u8)))?;
    }
    for (piece, bytes) in layout::pieces(extents, |extent| extent.len()) {
        if staging.bytes().len() < bytes {
            *staging = Column::unfilled(DType::U8, &[bytes.max(PIECE_BYTES)])?;
        }
        values.copy_extents(piece.iter().copied(), &mut staging.bytes_mut()[..bytes]);
        sink.append(items.values, lane, &staging.bytes()[..bytes])?;
    }
    Ok(())
}
