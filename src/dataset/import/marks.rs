//! Where episodes end, and how: worked out for every row before any step is read.

use std::ops::Range;

use super::spelling::{self, StepPart};
use super::table::Table;
use super::values::row_of;
use crate::batch::memory;
use crate::dataset::ranges;
use crate::{Result, Value, host};

/// What holds for one row, as a set of the bits below.
pub(crate) type Mark = u8;

pub(crate) const TERMINATED: Mark = 1;
pub(crate) const TRUNCATED: Mark = 1 << 1;
/// The next row is of another episode, for no stated reason.
pub(crate) const CUT: Mark = 1 << 2;
/// The episode ends here, and the next row has its last observation.
pub(crate) const CLOSED: Mark = 1 << 3;
/// The file says that the successor is not known.
pub(crate) const NO_SUCCESSOR: Mark = 1 << 4;
/// The row is only an episode's last observation.
pub(crate) const NO_STEP: Mark = 1 << 5;
/// Any of these ends an episode.
pub(crate) const END: Mark = TERMINATED | TRUNCATED | CUT | CLOSED | NO_SUCCESSOR;

const ROWS_PER_CHECK: usize = 1 << 20;

/// Sets `bit` in the marks for which `rows` is true.
pub(crate) fn set(marks: &mut [Mark], bit: Mark, rows: impl IntoIterator<Item = bool>) {
    marks.iter_mut().zip(rows).for_each(|(mark, is_set)| *mark |= bit * Mark::from(is_set));
}

/// The marks of `rows` by the table's flags. Unless `reports_end_episodes`, an environment's
/// report of a time limit only tells why an episode that is `done` ended.
pub(crate) fn from_flags(
    table: &Table,
    rows: &[Range<usize>],
    reports_end_episodes: bool,
) -> Result<Vec<Mark>> {
    let flags = |part| table.find(part).map(|input| table.flags(input, rows)).transpose();
    let (terminated, truncated) = (flags(StepPart::Terminated)?, flags(StepPart::Truncated)?);
    let (done, episode_done) = (flags(StepPart::Done)?, flags(StepPart::EpisodeDone)?);
    // A `not_done` column is often a discount, which is 0 at an end and any other number elsewhere.
    let stopped =
        table.find(StepPart::NotDone).map(|it| table.test(it, rows, |value| value == 0.0));
    let stopped = stopped.transpose()?;
    let report = table.inputs.iter().find(|it| {
        it.part == StepPart::Extra && it.is_single() && spelling::is_time_limit(&it.key)
    });
    let time_limit = report.map(|it| table.test(it, rows, |value| value == 1.0)).transpose()?;
    let at = |flags: &Option<Vec<bool>>, row: usize| flags.as_ref().is_some_and(|it| it[row]);
    let narrowest = [&stopped, &done, &episode_done].into_iter().find(|it| it.is_some());
    let mark = |row| {
        let is_done = at(&done, row) || at(&episode_done, row) || at(&stopped, row);
        let is_reported = at(&time_limit, row) && (reports_end_episodes || is_done);
        let timed_out = is_reported || at(&truncated, row);
        let is_terminated = match &terminated {
            // Gym reports a time limit only where the task did not end, whatever `done` is called.
            Some(flags) => flags[row] && !(is_reported && truncated.is_none()),
            None => narrowest.is_some_and(|flags| at(flags, row)) && !timed_out,
        };
        let is_truncated = at(&truncated, row) || ((is_done || is_reported) && !is_terminated);
        (TERMINATED * Mark::from(is_terminated)) | (TRUNCATED * Mark::from(is_truncated))
    };
    let count = rows.iter().map(Range::len).sum();
    let mut marks = memory::with_capacity(count)?;
    for rows in ranges(0..count, ROWS_PER_CHECK) {
        host::check()?;
        marks.extend(rows.map(&mark));
    }
    set(&mut marks, NO_SUCCESSOR, flags(StepPart::HasNext)?.into_iter().flatten().map(|has| !has));
    Ok(marks)
}

/// Cuts episodes where extras say that they end. The result tells whether any of them
/// accounts for all episodes, so that the lack of an end means that there is none.
pub(crate) fn cut_at_markers(
    table: &Table,
    rows: Range<usize>,
    marks: &mut [Mark],
) -> Result<bool> {
    let mut is_stated = cut_at_changes(table, spelling::EPISODE, rows.clone(), marks)?;
    is_stated |= table.find(StepPart::HasNext).is_some();
    let rows = &[rows];
    if let Some(input) = table.marker(spelling::IS_FIRST) {
        let is_first = table.test(input, rows, |value| value == 1.0)?;
        is_stated |= is_first.contains(&true);
        set(marks, CUT, is_first.into_iter().skip(1));
    }
    for input in
        [spelling::EPISODE_END, spelling::IS_LAST].into_iter().flat_map(|it| table.marker(it))
    {
        set(marks, CUT, table.test(input, rows, |value| value == 1.0)?);
    }
    // `terminated` and `truncated` together mark every end, and a `step` may count anything.
    let steps = table.numbering(spelling::STEP).filter(|it| it.field.dtype.is_number());
    if let Some(input) = steps.filter(|_| !has_both_flags(table)) {
        let (mut before, mut highest, mut counts) = (f64::NAN, 0.0, true);
        let restarts = table.test(input, rows, |step| {
            let restarts = step <= before;
            counts &= before.is_nan() || step == before + 1.0 || (restarts && step <= 1.0);
            (before, highest) = (step, step.max(highest));
            restarts
        })?;
        if counts && highest > 1.0 {
            set(marks, CUT, restarts.into_iter().skip(1));
        }
    }
    Ok(is_stated)
}

pub(crate) fn has_both_flags(table: &Table) -> bool {
    table.find(StepPart::Terminated).is_some() && table.find(StepPart::Truncated).is_some()
}

/// Cuts episodes where the numbering with these `spellings` changes. Tells whether there is one.
pub(crate) fn cut_at_changes(
    table: &Table,
    spellings: &str,
    rows: Range<usize>,
    marks: &mut [Mark],
) -> Result<bool> {
    let Some(input) = table.numbering(spellings) else { return Ok(false) };
    let (mut changes, mut before) = (Vec::new(), None::<Vec<u8>>);
    table.search(input, &[rows], |column| {
        memory::reserve(&mut changes, column.rows())?;
        changes.extend(before.take().map(|before| before != row_of(&column, 0)));
        changes
            .extend((1..column.rows()).map(|row| row_of(&column, row - 1) != row_of(&column, row)));
        before = Some(row_of(&column, column.rows() - 1).into());
        Ok(())
    })?;
    set(marks, CUT, changes);
    Ok(true)
}

/// Cuts episodes by a list of their ends, starts or lengths, which it takes from the table's
/// rejected columns. The result tells whether there was one that fits the rows.
pub(crate) fn cut_at_lists(table: &mut Table, marks: &mut [Mark]) -> Result<bool> {
    let (mut is_stated, steps) = (false, marks.len() as f64);
    for (column, reason) in std::mem::take(&mut table.rejected) {
        let is = |spellings| spelling::is_one_of(spelling::leaf(&column.below), spellings);
        let is_list = is(spelling::EPISODE_END) || is(spelling::IS_FIRST) || is(spelling::LENGTHS);
        let list = if is_list { column.values.numbers(marks.len())? } else { None };
        let ends = list.map(|it| memory::collect(Value::from(&it).floats()));
        let mut ends = ends.transpose()?.unwrap_or_default();
        if is(spelling::LENGTHS) {
            (1..ends.len()).for_each(|at| ends[at] += ends[at - 1]);
        } else if is(spelling::IS_FIRST) && ends.first() == Some(&0.0) {
            memory::reserve(&mut ends, 1)?;
            ends.push(steps);
        } else if is(spelling::EPISODE_END) && ends.last() == Some(&(steps - 1.0)) {
            // These are the last rows themselves.
            ends.iter_mut().for_each(|end| *end += 1.0);
        }
        if ends.last() == Some(&steps)
            && ends.is_sorted()
            && ends.iter().all(|it| it.fract() == 0.0)
        {
            ends.iter().filter(|&&end| end > 0.0).for_each(|&end| marks[end as usize - 1] |= CUT);
            is_stated = true;
        } else {
            table.rejected.push((column, reason));
        }
    }
    Ok(is_stated)
}

/// Cuts episodes at each step whose stored successor is not the next row's observation. A buffer
/// does so by itself, so this is only for counting an episode's steps.
pub(crate) fn cut_at_seams(table: &Table, rows: Range<usize>, marks: &mut [Mark]) -> Result<()> {
    for block in table.blocks(rows.start..rows.end.saturating_sub(1)) {
        host::check()?;
        let steps = table.read(block.start..block.end + 1, None, &[])?;
        for input in table.inputs.iter().filter(|it| it.part == StepPart::NextObs) {
            let (next, obs) =
                (steps.column(&input.key)?, steps.column(&input.key["next_".len()..])?);
            let differs = (0..block.len()).map(|row| row_of(next, row) != row_of(obs, row + 1));
            set(&mut marks[block.start - rows.start..], CUT, differs);
        }
    }
    Ok(())
}

/// Truncates each episode after `length` steps.
pub(crate) fn truncate_after(length: usize, marks: &mut [Mark]) {
    let mut steps = 0;
    for mark in marks.iter_mut().filter(|mark| **mark & NO_STEP == 0) {
        steps += 1;
        if steps == length && *mark & TERMINATED == 0 {
            *mark |= TRUNCATED;
        }
        if *mark & END != 0 {
            steps = 0;
        }
    }
}
