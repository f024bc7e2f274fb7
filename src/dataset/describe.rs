//! The mean, deviation and range of each numeric field, for normalising it or spotting bad values.

use std::collections::BTreeMap;

use serde::Serialize;

use super::scan::{ScannedLane, scan};
use super::transfer::StepProgress;
use crate::batch::{Number, memory};
use crate::error::ensure;
use crate::sample::{self, EpisodeSet};
use crate::schema::{Leaf, Role, is_under};
use crate::values::{Access, Request};
use crate::{Buffer, Column, DType, Result, Schema};

/// A piece is read once for each element of a row, so it should stay in the processor's cache.
const PIECE_BYTES: usize = 256 << 10;
/// Merging a piece into an element's totals costs as much as several values. So a piece of large
/// images has this many rows, as long as they take no more than [`LARGEST_PIECE_BYTES`].
const FEWEST_ROWS: usize = 16;
const LARGEST_PIECE_BYTES: usize = 64 << 20;

/// Statistics of a field, from [`Buffer::describe`]. Each list has a number for every element, in
/// row-major order, which is NaN if that element had no finite value.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FieldSummary {
    /// The field's shape: that of one frame of a stack, or of one entry along an axis that varies.
    pub shape: Vec<usize>,
    /// The mean.
    pub mean: Vec<f64>,
    /// The standard deviation of the values themselves, with no correction for a sample.
    pub std: Vec<f64>,
    /// The least value.
    pub min: Vec<f64>,
    /// The greatest value.
    pub max: Vec<f64>,
    /// How many values were NaN or infinite, over all elements. The rest leaves them out.
    pub nonfinite: u64,
}

/// The totals of one element.
#[derive(Clone, Copy)]
struct Moments {
    count: f64,
    mean: f64,
    /// The sum of squared distances from the mean. A sum of plain squares would lose a small
    /// deviation beside a large mean.
    squares: f64,
    min: f64,
    max: f64,
}

impl Moments {
    const NONE: Self =
        Self { count: 0.0, mean: 0.0, squares: 0.0, min: f64::INFINITY, max: f64::NEG_INFINITY };

    /// Adds finite values, by the formula of Chan, Golub and LeVeque for joining two samples.
    #[inline(always)]
    fn add(&mut self, values: &[f64]) {
        let Some(&first) = values.first() else { return };
        let (mut sum, mut min, mut max) = (0.0, self.min, self.max);
        for &value in values {
            // Measured from one of them, equal values have a deviation of exactly 0.
            sum += value - first;
            min = if value < min { value } else { min };
            max = if value > max { value } else { max };
        }
        let count = values.len() as f64;
        let mean = first + sum / count;
        let squares: f64 = values.iter().map(|value| (value - mean) * (value - mean)).sum();
        let (distance, share) = (mean - self.mean, count / (self.count + count));
        *self = Self {
            count: self.count + count,
            mean: self.mean + distance * share,
            squares: self.squares + squares + self.count * share * distance * distance,
            min,
            max,
        };
    }
}

/// The totals of one field.
struct FieldTotals<'s> {
    leaf: &'s Leaf,
    elements: Vec<Moments>,
    nonfinite: u64,
}

impl<'s> FieldTotals<'s> {
    fn new(leaf: &'s Leaf) -> Result<Self> {
        let elements = std::iter::repeat_n(Moments::NONE, leaf.field.shape.iter().product());
        Ok(Self { leaf, elements: memory::collect(elements)?, nonfinite: 0 })
    }

    /// Adds values of the field's shape, which lie end to end.
    fn add(&mut self, bytes: &[u8]) {
        // The usual types get a tight loop each.
        match self.leaf.field.dtype {
            DType::U8 => self.add_each(bytes, |[byte]| byte.into()),
            DType::F32 => self.add_each(bytes, |bytes| f32::from_ne_bytes(bytes).into()),
            DType::F64 => self.add_each(bytes, f64::from_ne_bytes),
            dtype => {
                let read = |bytes: &[u8]| Number::read(dtype, bytes).as_f64();
                match dtype.size() {
                    1 => self.add_each::<1>(bytes, |bytes| read(&bytes)),
                    2 => self.add_each::<2>(bytes, |bytes| read(&bytes)),
                    4 => self.add_each::<4>(bytes, |bytes| read(&bytes)),
                    _ => self.add_each::<8>(bytes, |bytes| read(&bytes)),
                }
            }
        }
    }

    fn add_each<const SIZE: usize>(&mut self, bytes: &[u8], read: impl Fn([u8; SIZE]) -> f64) {
        let (values, width) = (bytes.as_chunks().0, self.elements.len().max(1));
        let mut finite = vec![0.0; values.len() / width];
        for (at, moments) in self.elements.iter_mut().enumerate() {
            let mut count = 0;
            for &value in values.iter().skip(at).step_by(width) {
                let value = read(value);
                finite[count] = value;
                count += usize::from(value.is_finite());
            }
            self.nonfinite += (finite.len() - count) as u64;
            moments.add(&finite[..count]);
        }
    }

    fn finish(self) -> Result<(String, FieldSummary)> {
        let each = |of: fn(&Moments) -> f64| {
            let or_nan = |it: &Moments| if it.count > 0.0 { of(it) } else { f64::NAN };
            memory::collect(self.elements.iter().map(or_nan))
        };
        let summary = FieldSummary {
            shape: self.leaf.field.shape.clone(),
            mean: each(|it| it.mean)?,
            std: each(|it| (it.squares / it.count).sqrt())?,
            min: each(|it| it.min)?,
            max: each(|it| it.max)?,
            nonfinite: self.nonfinite,
        };
        Ok((self.leaf.key.to_string(), summary))
    }
}

/// The positions of the numeric leaves under `keys`.
fn numeric_leaves(schema: &Schema, keys: Option<&[&str]>) -> Result<Vec<usize>> {
    let numeric = schema.leaves().iter().enumerate().filter(|(_, it)| it.field.dtype.is_number());
    for key in keys.unwrap_or_default() {
        ensure!(
            numeric.clone().any(|(_, leaf)| is_under(&leaf.key, key)),
            Schema,
            "fields names {key:.300?}, which is no stored field of numbers; choose among {:?}",
            numeric.clone().map(|(_, leaf)| &leaf.key).take(32).collect::<Vec<_>>()
        );
    }
    let is_named =
        |it: &Leaf| keys.is_none_or(|keys| keys.iter().any(|key| is_under(&it.key, key)));
    Ok(numeric.filter(|(_, leaf)| is_named(leaf)).map(|(at, _)| at).collect())
}

impl Buffer {
    /// Statistics of each numeric field, by its key, over the finite values of the enabled steps.
    ///
    /// `fields` picks keys or groups of keys, and `episodes` the episodes that hold those steps. An
    /// observation counts as a step's `obs`, and of a stack only the newest frame. Collectors may go on.
    pub fn describe(
        &self,
        fields: Option<&[&str]>,
        episodes: Option<&[i64]>,
    ) -> Result<BTreeMap<String, FieldSummary>> {
        self.lanes.segment().ensure_live()?;
        let (chosen, leaves) = (numeric_leaves(self.schema(), fields)?, self.schema().leaves());
        let episodes = episodes.map(|ids| EpisodeSet::of(&self.lanes, ids)).transpose()?;
        let totals = chosen.iter().map(|&at| FieldTotals::new(&leaves[at]));
        let mut totals = totals.collect::<Result<Vec<_>>>()?;
        let widths = chosen.iter().map(|&at| match leaves[at].field.varies() {
            true => self.values.mean_heap_bytes(at, 0..self.lanes()).unwrap_or(0.0) as usize,
            false => leaves[at].width,
        });
        let width = widths.sum::<usize>().max(8);
        let at_once =
            (PIECE_BYTES / width).max(FEWEST_ROWS.min(LARGEST_PIECE_BYTES / width)).max(1);
        let mut progress = StepProgress::new("describing".into(), self.schema(), self.len());
        for lane in self.lanes.iter() {
            let copy = |scanned: &ScannedLane<'_>, rows: &[u64]| {
                let is_chosen = |&row: &u64| {
                    episodes.as_ref().is_none_or(|episodes| {
                        let episode = self.lanes.place_at(scanned.held.slot(row)).episode;
                        episodes.has_all(lane.index, episode, episode)
                    })
                };
                let own: Vec<_> = rows.iter().copied().filter(is_chosen).collect();
                let columns = chosen.iter().filter(|_| !own.is_empty());
                let columns = columns.map(|&at| self.stored_values(at, lane.index, scanned, &own));
                Ok((columns.collect::<Result<Vec<_>>>()?, rows.len()))
            };
            scan(self, lane, at_once, copy, |(columns, steps)| {
                totals.iter_mut().zip(columns).for_each(|(it, column)| it.add(column.bytes()));
                progress.advance(steps)
            })?;
        }
        totals.into_iter().map(FieldTotals::finish).collect()
    }

    /// A leaf's values in the steps of these pinned rows, with one frame for each stack.
    fn stored_values(
        &self,
        at: usize,
        lane: usize,
        ScannedLane { held, .. }: &ScannedLane<'_>,
        rows: &[u64],
    ) -> Result<Column> {
        let Leaf { key, role, field, width } = &self.schema().leaves()[at];
        let before = u64::from(*role == Role::Obs);
        let span = rows[0].saturating_sub(before)..rows[rows.len() - 1] + 1;
        if field.varies() {
            let outputs = self.outputs_under([&**key])?;
            let mut steps = sample::read_rows(&self.values, lane, *held, rows, &outputs)?;
            return Ok(steps.remove(key).expect("the outputs have this key"));
        }
        self.values.read_all_ahead(self.lanes.lane(lane), span);
        let slots: Vec<_> = rows.iter().map(|row| held.slot(row.saturating_sub(before))).collect();
        let mut column = Column::unfilled(DType::U8, &[slots.len() * width])?;
        self.values
            .gather(&mut [Request::new(at, &slots, column.bytes_mut())], Access::AsStored)?;
        Ok(column)
    }
}
