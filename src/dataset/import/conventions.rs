//! Layouts in which a row is not simply a step: those of d3rlpy, OGBench, RLDS and dm_env.

use std::ops::Range;

use super::marks::{CLOSED, CUT, END, Mark, NO_STEP, TERMINATED, TRUNCATED};
use super::reading::key_option;
use super::spelling::{self, StepPart};
use super::table::{Table, TableColumn};
use crate::Result;

/// The parts that a layout stores with the observation that came after their step.
pub(crate) type Late = &'static [StepPart];

/// Rewrites `marks` if the table has the rows of RLDS or dm_env. Their last row of an episode is
/// only an observation, so they are told from plain steps by the values that they leave blank.
pub(crate) fn time_steps(
    table: &Table,
    rows: Range<usize>,
    marks: &mut [Mark],
) -> Result<Option<Late>> {
    if table.find(StepPart::NextObs).is_some() || table.has_closing_row {
        return Ok(None);
    }
    let rows = &[rows];
    if let Some(input) = table.marker(spelling::STEP_TYPE).filter(|it| it.field.dtype.is_number()) {
        let [is_first, is_last] = [0.0, 2.0].map(|kind| table.test(input, rows, |it| it == kind));
        let (is_first, is_last) = (is_first?, is_last?);
        if !input.is_chosen && !are_blank(table, rows, &is_first)? {
            return Err(table.origin.error(format_args!(
                "has dm_env's {:?}, but an action or reward in an episode's first row; if each row \
                 has those that led to it, say so with {}, and else save one row for each step",
                input.name,
                key_option("step_type", &input.name)
            )));
        }
        let discount = table.marker("discount").map(|it| table.test(it, rows, |it| it == 0.0));
        let stops = discount.transpose()?.unwrap_or_default();
        for (row, mark) in marks.iter_mut().enumerate() {
            if is_last[row] && *mark & (TERMINATED | TRUNCATED) == 0 {
                *mark |= if stops.get(row) == Some(&true) { TERMINATED } else { TRUNCATED };
            } else if is_first.get(row + 1) == Some(&true) {
                *mark |= CUT;
            }
        }
        close_at_ends(marks);
        return Ok(Some(&[StepPart::Action, StepPart::Reward, StepPart::Extra]));
    }
    let Some(input) = table.marker(spelling::IS_LAST) else { return Ok(None) };
    let is_last = table.test(input, rows, |value| value == 1.0)?;
    if !input.is_chosen && !are_blank(table, rows, &is_last)? {
        return Err(table.origin.error(format_args!(
            "has an action or reward where {:?} is set. If those rows are steps, say so with {}; if \
             they are only last observations, as in RLDS, with {}",
            input.name,
            key_option("episode_done", &input.name),
            key_option("is_last", &input.name)
        )));
    }
    for row in (0..marks.len()).filter(|&row| is_last[row]) {
        let ending = marks[row] | marks[row.saturating_sub(1)] & TERMINATED;
        marks[row] |= if ending & TERMINATED == 0 { TRUNCATED } else { 0 };
        close(marks, row);
    }
    Ok(Some(&[]))
}

/// Before 1.1, d3rlpy stored a reward and a flag with the observation that came with them.
pub(crate) fn early_d3rlpy(marks: &mut [Mark]) -> Late {
    close_at_ends(marks);
    &[StepPart::Reward]
}

/// OGBench sets `terminals` on an episode's last observation, and has no task that could end.
pub(crate) fn ogbench(marks: &mut [Mark]) -> Late {
    marks.iter_mut().filter(|mark| **mark == TERMINATED).for_each(|mark| *mark = TRUNCATED);
    close_at_ends(marks);
    &[]
}

/// d3rlpy ends episodes at `episode_terminals` alone. Its replay buffer of 1.1 sets `terminals`
/// on the row before an end too.
pub(crate) fn d3rlpy(
    table: &Table,
    terminals: &TableColumn,
    ends: &TableColumn,
    marks: &mut [Mark],
) -> Result<()> {
    let is_end = table.flags(ends, std::slice::from_ref(&(0..marks.len())))?;
    for row in (0..marks.len()).filter(|&row| !is_end[row]) {
        if marks[row] & TERMINATED != 0
            && is_end.get(row + 1) == Some(&false)
            && !terminals.is_chosen
        {
            return Err(table.origin.error(format_args!(
                "has {:?} set in row {row}, where {:?} goes on. d3rlpy 1 ends no episode there, as \
                 with {}, and d3rlpy 2 does, as with {}",
                terminals.name,
                ends.name,
                key_option("terminated", &terminals.name),
                key_option("done", &ends.name)
            )));
        } else if row + 1 < marks.len() {
            marks[row] &= !TERMINATED;
        }
    }
    Ok(())
}

/// Whether the rows that are `chosen` have only 0 or NaN as actions and rewards.
pub(crate) fn are_blank(table: &Table, rows: &[Range<usize>], chosen: &[bool]) -> Result<bool> {
    for input in
        table.inputs.iter().filter(|it| matches!(it.part, StepPart::Action | StepPart::Reward))
    {
        let is_blank = table.test(input, rows, |value| value == 0.0 || value.is_nan())?;
        if chosen.iter().zip(is_blank).any(|(&is_chosen, is_blank)| is_chosen && !is_blank) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes the last row of each episode its last observation.
pub(crate) fn close_at_ends(marks: &mut [Mark]) {
    for row in 0..marks.len() {
        if marks[row] & END != 0 || row + 1 == marks.len() {
            close(marks, row);
        }
    }
}

/// Makes `row` the last observation of the step before it, which takes over its flags.
fn close(marks: &mut [Mark], row: usize) {
    let flags = marks[row] & (TERMINATED | TRUNCATED);
    marks[row] = NO_STEP;
    if let Some(step) = marks[..row].last_mut().filter(|step| **step & (CUT | NO_STEP) == 0) {
        *step |= flags | CLOSED;
    }
}
