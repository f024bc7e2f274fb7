//! Refuses a table whose episodes could be read in two ways, and names the option that chooses.

use std::ops::Range;

use super::marks::{self, END, Mark, TERMINATED, TRUNCATED};
use super::padded;
use super::reading::{EPISODE_LENGTH, Reading, key_option};
use super::spelling::{self, Hint, StepPart};
use super::table::{Table, TableColumn};
use crate::Result;

/// Refuses a flat file in which nothing marks an end, as it may be many episodes joined.
pub(crate) fn refuse_unmarked(table: &Table, marks: &[Mark], reading: &Reading) -> Result<()> {
    if marks.len() < 2 || marks.iter().any(|mark| mark & END != 0) {
        return Ok(());
    }
    let second_axis = |part| table.find(part).and_then(|input| input.field.shape.first().copied());
    if let Some(width @ 2..) = second_axis(StepPart::Reward)
        && second_axis(StepPart::Action) == Some(width)
        && second_axis(StepPart::Obs).is_some_and(|own| (width..width + 2).contains(&own))
        && !table.inputs.iter().any(|input| input.part.is_end_flag())
    {
        return Err(padded::two_readings(&table.origin, width));
    } else if table.find(StepPart::NextObs).is_none() && reading.episode_length.is_none() {
        return Err(table.origin.error(format_args!(
            "has no next observations and no end flag that is ever set, so its {} steps may be many \
             episodes joined; give the steps of an episode with {EPISODE_LENGTH}, or name the flag \
             with {}",
            marks.len(),
            key_option("done", "NAME")
        )));
    }
    Ok(())
}

/// Refuses an extra that may be an end flag, and that marks other steps than the known flags do.
/// Its name must suggest it, unless the table `is_flat` and has nothing to mark terminations.
pub(crate) fn refuse_unknown_flags(
    table: &Table,
    rows: Range<usize>,
    marks: &[Mark],
    is_flat: bool,
    reading: &Reading,
) -> Result<()> {
    if marks::has_both_flags(table) || reading.denies(StepPart::Terminated) {
        return Ok(());
    }
    let has_terminations =
        table.inputs.iter().any(|it| it.part.is_end_flag() && it.part != StepPart::Truncated);
    let known = [
        spelling::EPISODE,
        spelling::ENVIRONMENT,
        spelling::STEP,
        spelling::IS_FIRST,
        spelling::EPISODE_END,
        spelling::IS_LAST,
    ];
    let is_settled = |input: &TableColumn| {
        input.is_chosen
            || spelling::part_of(&input.name) != StepPart::Extra
            || spelling::is_time_limit(&input.key)
            || known.iter().any(|it| input.is_spelled(it))
    };
    for input in table.markers().filter(|it| it.field.dtype.is_number() && !is_settled(it)) {
        let hint = spelling::hint(&input.name);
        if hint.is_none() && (has_terminations || !is_flat) {
            continue;
        }
        let Some(is_set) = two_valued(table, input, rows.clone())? else { continue };
        let agrees = |value: bool| {
            let marks_those = |bits: Mark, is_set: &[bool], marks: &[Mark]| {
                is_set.iter().zip(marks).all(|(&own, mark)| (own == value) == (mark & bits != 0))
            };
            // The last row ends its episode whether or not anything says so.
            let inner = &marks[..marks.len() - 1];
            match hint {
                Some(Hint::Start) => marks_those(END, &is_set[1..], inner),
                Some(Hint::TimeLimit) => marks_those(TRUNCATED, &is_set, marks),
                _ => {
                    marks_those(TERMINATED, &is_set, marks)
                        || marks_those(TRUNCATED, &is_set, marks)
                        || (has_terminations && marks_those(END, &is_set, inner))
                }
            }
        };
        // An end flag is seldom set on two steps in a row, unlike the state of a gripper.
        let is_sparse = |value: bool| {
            let repeats = is_set.windows(2).filter(|pair| pair == &[value; 2]).count();
            2 * repeats < is_set.iter().filter(|&&own| own == value).count()
        };
        if (is_sparse(true) || is_sparse(false)) && !agrees(true) && !agrees(false) {
            let part = match hint {
                Some(Hint::Start) => "is_first",
                Some(Hint::TimeLimit) => StepPart::Truncated.key(),
                _ if is_sparse(true) => StepPart::Terminated.key(),
                _ => StepPart::NotDone.key(),
            };
            return Err(table.origin.error(format_args!(
                "has {:?}, which may tell where episodes end; if it does, say how, as with {}, and \
                 if not, keep it as an extra with {}",
                input.name,
                key_option(part, &input.name),
                key_option(&input.key, &input.name)
            )));
        }
    }
    Ok(())
}

/// Where a column is not 0, if it holds 0 and exactly one other value, which is at most 1.
fn two_valued(table: &Table, input: &TableColumn, rows: Range<usize>) -> Result<Option<Vec<bool>>> {
    let (mut other, mut fits) = (None, true);
    let is_set = table.test(input, &[rows], |value| {
        fits &=
            value == 0.0 || (*other.get_or_insert(value) == value && value > 0.0 && value <= 1.0);
        value != 0.0
    })?;
    Ok((fits && other.is_some() && is_set.contains(&false)).then_some(is_set))
}
