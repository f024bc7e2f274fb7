//! Reading a file's compressed and varying values, as they are stored or decoded.
//!
//! Offsets and codings are checked whenever they are read, before anything is sized by them.

use std::ops::Range;

use super::file::SnapshotFile;
use super::layout::{self, Content, ItemColumns};
use super::manifest::damaged;
use crate::batch::memory;
use crate::dataset::ranges;
use crate::values::codec::{Coding, FrameDecoder};
use crate::values::{Extent, HeapRecord};
use crate::{DType, Error, Result, host};

/// The rows whose offsets are read at once.
const ROWS_AT_ONCE: usize = 1 << 16;
/// Those that are searched at once for a keyframe, which is seldom further back.
const SEARCHED_ROWS: usize = 512;

impl SnapshotFile {
    /// The datasets of a leaf's rows and of its keyframes, if it lies in the heap.
    fn item_columns(&self, leaf: usize) -> Option<(ItemColumns, Option<ItemColumns>)> {
        match self.columns[leaf].content {
            Content::Items { rows, keyframes } => Some((rows, keyframes)),
            _ => None,
        }
    }

    /// The bytes of a leaf's values in all rows. 0 unless it lies in the heap.
    pub fn heap_bytes(&self, leaf: usize) -> usize {
        self.item_columns(leaf).map_or(0, |(rows, _)| {
            self.lengths[rows.values].saturating_mul(self.columns[rows.values].width)
        })
    }

    pub(super) fn bad_value(&self, leaf: usize) -> Error {
        let key = &self.schema.leaves()[leaf].key;
        damaged(&self.path, format_args!("{key:?} has a value that no writer could have stored"))
    }

    /// Where these items lie. An offset here counts entries of the dataset of values.
    fn extents(&self, leaf: usize, of: ItemColumns, items: Range<usize>) -> Result<Vec<Extent>> {
        let field = &self.schema.leaves()[leaf].field;
        let offsets = self.dataset_rows(of.offsets, items.start..items.end + 1)?;
        let codings = of.codings.map(|column| self.dataset_rows(column, items)).transpose()?;
        let (entries, width) = (self.lengths[of.values] as u64, self.columns[of.values].width);
        let keyframe = Extent { offset: 0, len: field.width() as u32, coding: Coding::Raw };
        let extent = |(at, ends): (usize, &[i64])| {
            let (offset, end) = (u64::try_from(ends[0]).ok()?, u64::try_from(ends[1]).ok()?);
            let len = end.checked_sub(offset)?.checked_mul(width as u64)?.try_into().ok()?;
            let coding = match &codings {
                Some(codings) => Coding::from_byte(codings.bytes()[at])?,
                None if len == 0 => Coding::Zeros,
                None => Coding::Raw,
            };
            let value = Extent { offset, len, coding };
            (end <= entries && HeapRecord { value, keyframe }.suits(field)).then_some(value)
        };
        let extents = offsets.as_slice::<i64>()?.windows(2).enumerate().map(extent);
        extents.collect::<Option<_>>().ok_or_else(|| self.bad_value(leaf))
    }

    fn visit_items(
        &self,
        leaf: usize,
        of: ItemColumns,
        items: Range<usize>,
        mut visit: impl FnMut(Coding, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let is_text = self.schema.leaves()[leaf].field.dtype == DType::Str;
        for items in ranges(items, ROWS_AT_ONCE) {
            for (piece, bytes) in layout::pieces(&self.extents(leaf, of, items)?, |it| it.len()) {
                host::check()?;
                let (first, width) = (piece[0].offset as usize, self.columns[of.values].width);
                let values = self.dataset_rows(of.values, first..first + bytes / width)?;
                let mut rest = values.bytes();
                for extent in piece {
                    let value = rest.split_off(..extent.len()).unwrap_or_default();
                    if is_text && str::from_utf8(value).is_err() {
                        return Err(self.bad_value(leaf));
                    }
                    visit(extent.coding, value)?;
                }
            }
        }
        Ok(())
    }

    /// Visits the values of a leaf in these of a lane's saved rows, as they are stored.
    pub fn for_each_stored(
        &self,
        leaf: usize,
        lane: usize,
        rows: Range<usize>,
        mut visit: impl FnMut(Coding, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if let Some((items, _)) = self.item_columns(leaf) {
            return self.visit_items(leaf, items, self.in_file(lane, rows), visit);
        }
        let column = self.rows(leaf, lane, rows)?;
        (0..column.rows()).try_for_each(|row| visit(Coding::Raw, column.row(row)))
    }

    /// Visits the newest keyframe of a leaf before `row` of a lane's saved rows, if there is one.
    pub fn with_keyframe_before(
        &self,
        leaf: usize,
        lane: usize,
        mut row: usize,
        mut visit: impl FnMut(Coding, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some((items, Some(keyframes))) = self.item_columns(leaf) else { return Ok(()) };
        while row > 0 {
            let from = row.saturating_sub(SEARCHED_ROWS);
            let extents = self.extents(leaf, items, self.in_file(lane, from..row))?;
            if let Some(at) = extents.iter().rposition(|extent| extent.coding.is_keyframe()) {
                return self.for_each_stored(leaf, lane, from + at..from + at + 1, visit);
            }
            row = from;
        }
        self.visit_items(leaf, keyframes, lane..lane + 1, |coding, bytes| match coding {
            Coding::Zeros => Ok(()),
            _ if coding.is_keyframe() => visit(coding, bytes),
            _ => Err(self.bad_value(leaf)),
        })
    }

    /// Like [`Self::for_each_stored`], with compressed values decoded.
    pub fn for_each_decoded(
        &self,
        leaf: usize,
        lane: usize,
        rows: Range<usize>,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let field = &self.schema.leaves()[leaf].field;
        if field.compression.is_none() {
            return self.for_each_stored(leaf, lane, rows, |_, bytes| visit(bytes));
        }
        let (mut decoder, mut frame) = (FrameDecoder::new(field), memory::zeros(field.width())?);
        let mut decode = |coding, bytes: &[u8], frame: &mut [u8]| {
            decoder.decode(coding, bytes, frame)?.map_err(|_| self.bad_value(leaf))
        };
        self.with_keyframe_before(leaf, lane, rows.start, |how, it| decode(how, it, &mut frame))?;
        self.for_each_stored(leaf, lane, rows, |coding, bytes| {
            decode(coding, bytes, &mut frame).and_then(|()| visit(&frame))
        })
    }

    /// Fails unless a writer could have stored every value of a lane, by their codings and lengths.
    pub(super) fn verify_items(&self, lane: usize) -> Result<()> {
        for leaf in 0..self.schema.leaves().len() {
            let Some((items, _)) = self.item_columns(leaf) else { continue };
            let mut has_keyframe = false;
            self.with_keyframe_before(leaf, lane, 0, |_, _| {
                has_keyframe = true;
                Ok(())
            })?;
            for rows in
                ranges(self.in_file(lane, 0..self.manifest.lanes[lane].rows()), ROWS_AT_ONCE)
            {
                for Extent { coding, .. } in self.extents(leaf, items, rows)? {
                    has_keyframe |= coding.is_keyframe();
                    if coding.needs_keyframe() && !has_keyframe {
                        return Err(self.bad_value(leaf));
                    }
                }
            }
        }
        Ok(())
    }
}
