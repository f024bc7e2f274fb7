//! Checking and converting the values of one call, before anything is written.

use std::ops::Range;

use smallvec::SmallVec;

use super::fields::{Argument, InputField, InputFields};
use super::jpegs::JpegFiles;
use super::labels::{LabelColumns, RowLabels};
use super::plain::Rows;
use crate::batch::{Bytes, Interleaving, memory};
use crate::error::{bail, ensure};
use crate::lane::{Flags, stored_priority};
use crate::{DType, Error, Record, Result, Value};

/// What a call gave for one field, converted to the field's type.
pub(super) enum GivenValue<'a> {
    Rows {
        bytes: Bytes<'a>,
        /// Bytes in one row: one value or frame, or a whole stack.
        stride: usize,
    },
    /// Each row of a field that varies in length.
    Items(Vec<Bytes<'a>>),
}

impl GivenValue<'_> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &[u8] {
        match self {
            Self::Rows { bytes, stride } => &bytes[row * stride..][..*stride],
            Self::Items(items) => &items[row],
        }
    }
}

/// How many rows a call has.
#[derive(Clone, Copy)]
pub(crate) enum RowCount {
    /// One row, whose values have no leading axis.
    One,
    Many(usize),
    /// As many rows as the first value that is set has.
    Unknown,
}

/// The values of one call. Each is checked as it is set, and borrowed unless it needs converting.
pub(crate) struct CallValues<'p, 'a> {
    pub fields: &'p InputFields,
    pub(super) rows: RowCount,
    pub(super) given: SmallVec<[Option<GivenValue<'a>>; 8]>,
    /// No priority, one for all rows, or one for each row.
    pub(super) priorities: SmallVec<[f32; 2]>,
    has_priorities: bool,
    /// Whether JPEG fields get their frames as a snapshot stores them.
    pub has_stored_jpegs: bool,
    pub(super) label_columns: Option<Box<LabelColumns<'a>>>,
    /// The files that the values at these positions were decoded from.
    pub(super) jpegs: Vec<(usize, JpegFiles<'a>)>,
}

impl<'p, 'a> CallValues<'p, 'a> {
    #[inline]
    pub fn new(fields: &'p InputFields, rows: RowCount) -> Self {
        let mut call = Self::unprepared(fields, rows);
        call.prepare();
        call
    }

    /// [`Self::new`] without [`Self::prepare`]. A single step does the two itself, since moving
    /// prepared values into place would be a fifteenth of its time.
    #[inline(always)]
    pub(super) fn unprepared(fields: &'p InputFields, rows: RowCount) -> Self {
        Self {
            fields,
            rows,
            given: SmallVec::new(),
            priorities: SmallVec::new(),
            has_priorities: false,
            has_stored_jpegs: false,
            label_columns: None,
            jpegs: Vec::new(),
        }
    }

    /// Gives each field an empty place.
    #[inline(always)]
    pub(super) fn prepare(&mut self) {
        self.given.extend(self.fields.all.iter().map(|_| None));
    }

    #[inline]
    pub fn rows(&self) -> usize {
        match self.rows {
            RowCount::One => 1,
            RowCount::Many(rows) => rows,
            RowCount::Unknown => 0,
        }
    }

    #[inline]
    pub fn set(&mut self, at: usize, value: Value<'a>) -> Result<()> {
        if self.fields.field(at).varies() {
            return self.set_varying(at, value);
        }
        if value.offsets.is_some() {
            return self.set_unpacked(at, value);
        }
        self.set_array(at, value.dtype, &value.shape, value.bytes)
    }

    /// Whether the values have no leading axis of rows.
    pub fn is_one_row(&self) -> bool {
        matches!(self.rows, RowCount::One)
    }

    #[inline(always)]
    pub fn set_array(
        &mut self,
        at: usize,
        dtype: DType,
        shape: &[usize],
        bytes: Bytes<'a>,
    ) -> Result<()> {
        let InputField { key, field, width, .. } = &self.fields.all[at];
        if field.varies() {
            return self.set_varying(at, Value::array(dtype, shape.into(), bytes));
        }
        let is_plain = match (self.rows, shape) {
            (RowCount::One, shape) => same(shape, &field.shape),
            (RowCount::Many(rows), [first, shape @ ..]) => {
                *first == rows && same(shape, &field.shape)
            }
            _ => false,
        };
        if !is_plain && (field.compression.is_some() || field.join_axis.is_some()) {
            return self.set_unpacked(at, Value::array(dtype, shape.into(), bytes));
        }
        let stride = if is_plain { *width } else { self.frames(at, shape)? * width };
        // Built in its place. Moving a value that was just stored word by word stalls the processor.
        if let (&Bytes::Borrowed(bytes), place @ None) = (&bytes, &mut self.given[at])
            && dtype == field.dtype
        {
            *place = Some(GivenValue::Rows { bytes: Bytes::Borrowed(bytes), stride });
            return Ok(());
        }
        let bytes =
            if dtype == field.dtype { bytes } else { bytes.converted(dtype, field.dtype, key)? };
        self.keep(at, GivenValue::Rows { bytes, stride })
    }

    #[inline(always)]
    pub(super) fn keep(&mut self, at: usize, value: GivenValue<'a>) -> Result<()> {
        let place = &mut self.given[at];
        ensure!(place.is_none(), Schema, "{:?} is given twice", self.fields.all[at].key);
        *place = Some(value);
        Ok(())
    }

    /// Sets a value that may be JPEG files or joined stacks, as frames that lie end to end.
    fn set_unpacked(&mut self, at: usize, value: Value<'a>) -> Result<()> {
        let InputField { key, field, width, .. } = &self.fields.all[at];
        let row_axes = usize::from(!self.is_one_row());
        let value = match JpegFiles::find(field, value, row_axes) {
            Ok(files) => return self.set_jpegs(at, files),
            Err(value) => value,
        };
        value.ensure_regular(key)?;
        let stride = self.frames(at, &value.shape)? * width;
        let is_joined = stride > *width && value.shape.len() == row_axes + field.shape.len();
        let mut bytes = value.into_dtype(field.dtype, key)?;
        if let Some(how) = Interleaving::of(field).filter(|_| is_joined) {
            let mut frames = memory::zeros(bytes.len())?;
            let stacks = bytes.chunks_exact(stride).zip(frames.chunks_exact_mut(stride));
            stacks.for_each(|(joined, frames)| how.split(joined, frames));
            bytes = Bytes::Owned(frames.into());
        }
        self.keep(at, GivenValue::Rows { bytes, stride })
    }

    fn set_jpegs(&mut self, at: usize, files: JpegFiles<'a>) -> Result<()> {
        let input = &self.fields.all[at];
        let Ok(frames) = self.frames(at, &[files.shape(), &input.field.shape].concat()) else {
            bail!(
                Schema,
                "{:?} has JPEGs in the shape {:?}; give one for each row, or for each frame of its \
                 stack",
                input.key,
                files.shape()
            )
        };
        let (bytes, stride) =
            (files.decode(input, frames, self.has_stored_jpegs)?, frames * input.width);
        self.keep(at, GivenValue::Rows { bytes, stride }).map(|()| self.jpegs.push((at, files)))
    }

    /// The file of `frame`, which is a part of this call's values, if it was given as one.
    pub(super) fn jpeg_of(&self, frame: &[u8]) -> Option<&[u8]> {
        self.jpegs.iter().find_map(|(at, files)| {
            let Some(GivenValue::Rows { bytes: pixels, .. }) = &self.given[*at] else {
                return None;
            };
            let offset = frame.as_ptr().addr().checked_sub(pixels.as_ptr().addr())?;
            (offset < pixels.len())
                .then(|| files.get(offset / frame.len()))
                .filter(|it| !it.is_empty())
        })
    }

    /// How many frames a row of this shape has, or an error if the field cannot take it.
    fn frames(&mut self, at: usize, given: &[usize]) -> Result<usize> {
        let field = &self.fields.all[at].field;
        if let (RowCount::Unknown, Some(&rows)) = (self.rows, given.first()) {
            self.rows = RowCount::Many(rows);
        }
        let shape = match self.rows {
            RowCount::One => Some(given),
            _ => given.split_first().filter(|it| *it.0 == self.rows()).map(|it| it.1),
        };
        match shape {
            Some(shape) if same(shape, &field.shape) => Ok(1),
            Some([1]) if field.shape.is_empty() => Ok(1),
            Some([stack, frame @ ..])
                if field.stack > 1 && *stack == field.stack && same(frame, &field.shape) =>
            {
                Ok(*stack)
            }
            Some(shape) if field.join_axis.is_some() && *shape == field.stacked_shape() => {
                Ok(field.stack)
            }
            // Empty values are all alike.
            Some(shape) if field.width() == 0 && shape.contains(&0) => Ok(1),
            // An empty list cannot show the shape of its rows.
            Some([]) if self.rows() == 0 => Ok(1),
            _ => Err(self.wrong_shape(at, given)),
        }
    }

    #[cold]
    fn wrong_shape(&self, at: usize, given: &[usize]) -> Error {
        let InputField { key, field, .. } = &self.fields.all[at];
        let with_rows = |shape: &[usize]| match self.rows {
            RowCount::One => format!("{shape:?}"),
            RowCount::Many(rows) => format!("{:?}", [&[rows], shape].concat()),
            RowCount::Unknown => format!("an axis of rows before {shape:?}"),
        };
        let stacked =
            (field.stack > 1).then(|| format!(" or {}", with_rows(&field.stacked_shape())));
        Error::Schema(format!(
            "{key:?} has shape {given:?}; give {}{}",
            with_rows(&field.shape),
            stacked.unwrap_or_default()
        ))
    }

    /// Sets the value of a full key that came through `argument`.
    pub fn set_key(&mut self, argument: Argument, key: &str, value: Value<'a>) -> Result<()> {
        if argument == Argument::Row && key == "priority" {
            return self.set_priority(&value);
        }
        match self.fields.find(argument, key)? {
            Some(at) => self.set(at, value)?,
            None => self.set_labels(key, value),
        }
        Ok(())
    }

    /// Sets a key that is not stored, but may say where episodes begin.
    pub fn set_labels(&mut self, key: &str, value: Value<'a>) {
        if self.fields.schema.has_episodes() {
            self.label_columns.get_or_insert_default().set(key, value);
        }
    }

    #[inline]
    pub(super) fn labels(&self, row: usize) -> Option<RowLabels> {
        self.label_columns.as_ref().map(|label_columns| label_columns.of(row, self.rows()))
    }

    /// Says that a single step's `next_obs` is unknown: it is stored as zeros, without `has_next`.
    #[cold]
    #[cfg(feature = "python")]
    pub fn set_no_successor(&mut self) -> Result<()> {
        ensure!(self.is_one_row(), Schema, "\"next_obs\" is None; give a row for each env");
        for (value, leaf) in self.given.iter_mut().zip(self.fields.schema.observations()) {
            let bytes = Bytes::Owned(memory::zeros(leaf.width)?.into());
            *value = Some(GivenValue::Rows { bytes, stride: leaf.width });
        }
        self.set(self.fields.terminated + 2, false.into())
    }

    /// Whether `has_next` was set. In a step, only [`Self::set_no_successor`] does that.
    #[inline]
    pub(super) fn gives_has_next(&self) -> bool {
        self.given[self.fields.terminated + 2].is_some()
    }

    /// Lets the extras be set again.
    #[cfg(feature = "python")]
    pub fn forget_extras(&mut self) {
        let extras = (0..self.fields.obs).filter(|&at| self.fields.is_extra(at));
        extras.for_each(|at| self.given[at] = None);
        self.jpegs.retain(|&(at, _)| !self.fields.is_extra(at));
    }

    /// Whether nothing was set.
    pub(super) fn is_empty(&self) -> bool {
        self.given.iter().all(Option::is_none)
    }

    /// Sets an argument from a single value, or from values whose keys are relative to its own.
    #[inline]
    pub fn set_argument(&mut self, argument: Argument, record: Record<'a>) -> Result<()> {
        record.0.into_iter().try_for_each(|(key, value)| {
            match (self.fields.unnested(argument), argument.key(), key) {
                (Some(at), _, "") => self.set(at, value),
                (_, "", key) | (_, key, "") => self.set_key(argument, key, value),
                (_, group, key) => self.set_key(argument, &format!("{group}/{key}"), value),
            }
        })
    }

    /// Sets one priority for all rows, or one for each, in place of any set before.
    pub fn set_priority(&mut self, value: &Value<'_>) -> Result<()> {
        ensure!(
            value.dtype.is_number() && matches!(value.shape[..], [] | [_] | [_, 1]),
            Schema,
            "\"priority\" is {}{:?}; give a number, or one for each row",
            value.dtype,
            value.shape
        );
        let (floats, priorities) = (value.floats(), &mut self.priorities);
        priorities.clear();
        priorities.try_reserve(floats.len()).map_err(|_| memory::no_memory::<f32>(floats.len()))?;
        for float in floats {
            priorities.push(stored_priority(float)?);
        }
        self.has_priorities = true;
        Ok(())
    }

    /// Disables the chosen rows, each of which has been given a priority.
    pub fn disable(&mut self, chosen: &[bool]) {
        let priorities = self.priorities.iter_mut().zip(chosen);
        priorities.filter(|it| *it.1).for_each(|(priority, _)| *priority = -*priority);
    }

    /// Checks that all of `obs` was given.
    pub(super) fn require_obs(&self) -> Result<()> {
        self.require(self.fields.obs..self.fields.terminated)
    }

    /// Checks that all of a step was given, apart from `obs`. Extras are needed only if some row
    /// becomes a step: an env that is resetting gives none.
    #[inline(always)]
    pub(super) fn require_step(&self, has_steps: impl FnOnce() -> bool) -> Result<()> {
        let given = self.priorities.len();
        ensure!(
            !self.has_priorities || given == 1 || given == self.rows(),
            Schema,
            "\"priority\" has {given} values for {} rows; give one, or one for each",
            self.rows()
        );
        if let Err(error) = self.require(0..self.fields.obs) {
            if has_steps() {
                return Err(error);
            }
            self.require(
                0..(0..self.fields.obs).take_while(|&it| !self.fields.is_extra(it)).count(),
            )?;
        }
        self.require(self.fields.terminated..self.given.len())
    }

    #[inline]
    fn require(&self, mut fields: Range<usize>) -> Result<()> {
        match fields.find(|&at| self.given[at].is_none() && !self.fields.all[at].optional) {
            Some(at) => bail!(Schema, "{:?} is missing; give every field", self.fields.all[at].key),
            None => Ok(()),
        }
    }

    /// What a row stores of a leaf, which for an observation is `next_obs`. Empty if left out.
    #[inline(always)]
    pub(super) fn stored(&self, leaf: usize, row: usize) -> &[u8] {
        self.given[leaf].as_ref().map_or(&[], |value| value.row(row))
    }

    /// All rows of the field at a position. Empty if it was left out, or varies in length.
    #[inline]
    pub(super) fn column(&self, at: usize) -> Rows<'_> {
        match self.given.get(at) {
            Some(Some(GivenValue::Rows { bytes, stride })) => Rows { bytes, stride: *stride },
            _ => Rows { bytes: &[], stride: 0 },
        }
    }

    /// What the call gave for a leaf of `obs`: one frame, or a whole stack.
    #[inline(always)]
    pub(super) fn obs(&self, leaf: usize, row: usize) -> &[u8] {
        self.stored(self.fields.obs + leaf, row)
    }

    /// The bytes of a leaf in a row that only starts an episode: 0 unless it is an observation.
    pub(super) fn obs_bytes(&self, leaf: usize, row: usize) -> usize {
        if leaf < self.fields.schema.observations().len() { self.obs(leaf, row).len() } else { 0 }
    }

    #[inline(always)]
    pub(super) fn flags(&self, row: usize) -> Flags {
        Flags::STEP
            | Flags::TERMINATED.when(self.flag(0, row) == Some(true))
            | Flags::TRUNCATED.when(self.flag(1, row) == Some(true))
            | Flags::NO_NEXT.when(self.flag(2, row) == Some(false))
    }

    #[inline(always)]
    fn flag(&self, at: usize, row: usize) -> Option<bool> {
        Some(self.given.get(self.fields.terminated + at)?.as_ref()?.row(row)[0] != 0)
    }

    #[inline(always)]
    pub(super) fn priority(&self, row: usize) -> Option<f32> {
        self.priorities.get(row).or(self.priorities.first()).copied()
    }
}

/// Compares two shapes. For so few axes, a loop beats the call to `memcmp` that `==` makes.
#[inline(always)]
fn same(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}
