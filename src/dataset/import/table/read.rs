//! Reading a table's rows: as steps, or one column at a time to search it.

use std::collections::HashMap;
use std::ops::Range;

use super::{Table, TableColumn};
use crate::batch::memory;
use crate::dataset::import::spelling::StepPart;
use crate::dataset::ranges;
use crate::{Batch, Column, DType, Result, Value, host};

/// Bytes of a column that are read at once when it is searched.
const BLOCK_BYTES: usize = 1 << 20;

impl Table {
    /// The values of the steps in `rows`, without flags. The observation after them, if there is
    /// one, is in row `following`. The parts that are `late` lie a row below their step.
    pub fn read(
        &self,
        rows: Range<usize>,
        following: Option<usize>,
        late: &[StepPart],
    ) -> Result<Batch> {
        let mut steps = Batch::new();
        let is_derived = self.find(StepPart::NextObs).is_none();
        for input in &self.inputs {
            if input.part == StepPart::NextObs
                || !(input.part.is_nested() || input.part == StepPart::Priority)
            {
                continue;
            }
            let delay = usize::from(late.contains(&input.part) && input.skip == 0);
            let column = self.column(input, rows.start + delay..rows.end + delay)?;
            if input.part == StepPart::Obs && is_derived {
                let next = self.shifted(input, &column, following)?;
                steps.insert(&format!("next_{}", input.key), next)?;
            }
            steps.insert(&input.key, column)?;
        }
        let observations = self.inputs.iter().filter(|it| it.part == StepPart::Obs);
        let observations: HashMap<_, _> = observations.map(|it| (&*it.key, it)).collect();
        for input in self.inputs.iter().filter(|it| it.part == StepPart::NextObs) {
            let mut next = self.column(input, rows.clone())?;
            let stored = input.values.dtype().filter(|it| it.is_float() && !input.field.varies());
            if let Some(narrow) = stored.filter(|it| it.size() < input.field.dtype.size()) {
                let obs = observations[&input.key["next_".len()..]];
                let exact = self.shifted(obs, steps.column(&obs.key)?, following)?;
                restore_precision(&mut next, &exact, narrow);
            }
            steps.insert(&input.key, next)?;
        }
        Ok(steps)
    }

    /// `rows` of all columns in blocks that are small enough to search.
    pub fn blocks(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        blocks(rows, self.inputs.iter().map(|it| it.field.width()).fold(0, usize::saturating_add))
    }

    /// Calls `visit` with the values of `input` in `rows`, a block at a time.
    pub fn search(
        &self,
        input: &TableColumn,
        rows: &[Range<usize>],
        mut visit: impl FnMut(Column) -> Result<()>,
    ) -> Result<()> {
        for rows in rows.iter().flat_map(|rows| blocks(rows.clone(), input.field.width())) {
            host::check()?;
            visit(self.column(input, rows)?)?;
        }
        Ok(())
    }

    /// For each of `rows`, whether `test` holds of all its numbers.
    pub fn test(
        &self,
        input: &TableColumn,
        rows: &[Range<usize>],
        mut test: impl FnMut(f64) -> bool,
    ) -> Result<Vec<bool>> {
        let (mut passed, each) = (Vec::new(), input.field.width() / input.field.dtype.size());
        self.search(input, rows, |column| {
            let all = memory::collect(Value::from(&column).floats().map(&mut test))?;
            memory::reserve(&mut passed, column.rows())?;
            passed
                .extend((0..column.rows()).map(|row| !all[row * each..][..each].contains(&false)));
            Ok(())
        })?;
        Ok(passed)
    }

    /// The values in `rows` of a column that holds only 0 and 1.
    pub fn flags(&self, input: &TableColumn, rows: &[Range<usize>]) -> Result<Vec<bool>> {
        let mut flags = Vec::new();
        self.search(input, rows, |column| {
            let column = column.cast(DType::Bool, &input.name).map_err(|_| {
                self.misfit(&input.name, input.part, "a flag has no values other than 0 and 1")
            })?;
            memory::reserve(&mut flags, column.rows())?;
            flags.extend_from_slice(column.as_slice()?);
            Ok(())
        })?;
        Ok(flags)
    }

    fn column(&self, input: &TableColumn, rows: Range<usize>) -> Result<Column> {
        if let Some((_, first)) = input.ahead.take().filter(|it| it.0 == rows.start) {
            if rows.len() == 1 {
                return Ok(first);
            }
            let rest = self.column(input, rows.start + 1..rows.end)?;
            return first.joined(&[(Some(&first), 1), (Some(&rest), rest.rows())]);
        }
        let rows = rows.start + input.skip..rows.end + input.skip;
        let column = input.values.read(rows, &input.field)?.cast(input.field.dtype, &input.name);
        let column =
            column.map_err(|error| self.origin.error(format_args!("cannot be loaded: {error}")))?;
        if input.part == StepPart::Priority && !Value::from(&column).floats().all(f64::is_finite) {
            return Err(self.misfit(&input.name, input.part, "it holds NaN or infinity"));
        }
        Ok(column)
    }

    /// `column` from its second row on, then the row `following`, or zeros.
    fn shifted(
        &self,
        input: &TableColumn,
        column: &Column,
        following: Option<usize>,
    ) -> Result<Column> {
        let last = following.map(|row| self.column(input, row..row + 1)).transpose()?;
        let next = if column.offsets().is_some() {
            let later = column.take(&Vec::from_iter(1..column.rows()))?;
            column.joined(&[(Some(&later), later.rows()), (last.as_ref(), 1)])?
        } else {
            let mut next = Column::unfilled(column.dtype(), column.shape())?;
            let later = &column.bytes()[column.row_bytes()..];
            let (most, end) = next.bytes_mut().split_at_mut(later.len());
            most.copy_from_slice(later);
            match &last {
                Some(last) => end.copy_from_slice(last.bytes()),
                None => end.fill(0),
            }
            next
        };
        input.ahead.set(following.zip(last));
        Ok(next)
    }
}

fn blocks(rows: Range<usize>, width: usize) -> impl Iterator<Item = Range<usize>> {
    ranges(rows, (BLOCK_BYTES / width.max(1)).max(1))
}

/// Successors that were stored as `narrow` floats become the `exact` observations that they
/// were copies of. Otherwise each step would seem to end at a seam.
fn restore_precision(next: &mut Column, exact: &Column, narrow: DType) {
    let dtype = exact.dtype();
    let rounded = exact.clone().cast(narrow, "").and_then(|it| it.cast(dtype, ""));
    // What is too large for the narrow type was never copied into it.
    let Ok(rounded) = rounded else { return };
    for row in 0..exact.rows() {
        if rounded.row(row) == next.row(row) {
            next.row_mut(row).copy_from_slice(exact.row(row));
        }
    }
}
