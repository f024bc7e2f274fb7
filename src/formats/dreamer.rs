//! The npz files of Dreamer and DrQ, in which an episode's first row is only an observation.

use std::slice;

use crate::Result;
use crate::dataset::import::conventions::{self, Late};
use crate::dataset::import::episodes::{EpisodeRules, HAND_MADE};
use crate::dataset::import::marks::{self, Mark, TERMINATED, TRUNCATED};
use crate::dataset::import::spelling::{self, StepPart};
use crate::dataset::import::table::Table;
use crate::dataset::import::{Reading, key_option};
use crate::dataset::{Group, Member};
use crate::schema::top_key;
use crate::{Column, Value};

/// How many episodes are looked at to tell the layout.
const SAMPLE: usize = 16;
/// Columns that are neither observations nor the usual parts of a step.
const NOT_OBSERVED: &str = "isfirst islast discount reset stepid consec id logprob dyn enc dec";

/// A row has the action and the reward that led to it: DrQ, and Dreamer up to its second version.
const LED_TO: EpisodeRules = EpisodeRules {
    format: "dreamer",
    assign: |group, columns, reading| {
        let is_observed = |name: &&str| {
            matches!(spelling::part_of(name), StepPart::Obs | StepPart::Extra)
                && !spelling::is_one_of(name, NOT_OBSERVED)
                && !(*name == "log" || name.starts_with("log_"))
        };
        // An environment's dict of observations is spread among the other keys.
        let names: Vec<_> = columns.iter().map(|it| top_key(&it.0)).filter(is_observed).collect();
        let reading = match names.iter().any(|it| spelling::is_one_of(it, "ob observation")) {
            true => reading.clone(),
            false => reading.with_observations(&names),
        };
        (HAND_MADE.assign)(group, columns, &reading)
    },
    rows: |table, marks, _| {
        close(table, marks, TRUNCATED, &[StepPart::Action, StepPart::Reward, StepPart::Extra])
    },
    ..HAND_MADE
};

/// A row has the reward that led to it, and the action that was taken there: DreamerV3's chunks.
const CHUNKS: EpisodeRules =
    EpisodeRules { rows: |table, marks, _| close(table, marks, 0, &[StepPart::Reward]), ..LED_TO };

/// The rules for the files at `holders`, if they are of these libraries, and what they lose.
pub(super) fn rules(
    root: &Group,
    holders: &[String],
    reading: &Reading,
) -> Result<Option<(&'static EpisodeRules, Vec<String>)>> {
    let first = root.group(&holders[0])?;
    let Some(name) = first.file().filter(|it| it.extension().is_some_and(|it| it == "npz")) else {
        return Ok(None);
    };
    let (name, names) = (name.file_stem().unwrap_or_default().to_string_lossy(), first.names()?);
    let has = |name: &str| names.iter().any(|it| it == name);
    let is_foreign = |name: &String| {
        let part = spelling::part_of(name);
        part == StepPart::NextObs
            || name == "step_type"
            || part.is_end_flag() && name != "is_terminal"
    };
    let is_chosen = |(_, path): (&str, &str)| matches!(path, "is_first" | "is_last" | "discount");
    if !(has("action") && has("reward") && (has("discount") || has("is_first") && has("is_last")))
        || names.iter().any(is_foreign)
        || reading.paths().any(is_chosen)
    {
        return Ok(None);
    }
    if has("is_last") && (has("stepid") || successor(&name).is_some()) {
        let goes_on = |it: &&String| successor(it).is_some_and(|it| it.contains(|it| it != '0'));
        let cut = holders.iter().filter(goes_on).count();
        let loss =
            format!("the step from each of {cut} chunks to its next (episodes are cut there)");
        return Ok(Some((&CHUNKS, Vec::from_iter((cut > 0).then_some(loss)))));
    }
    // Whether the action and the reward are 0 in the first row of every episode, and in the last.
    let (mut blank, mut rows) = ([[true; 2]; 2], 0);
    for holder in holders.iter().take(SAMPLE) {
        for (column, name) in ["action", "reward"].into_iter().enumerate() {
            let Some(Member::Array(array)) = root.group(holder)?.get(name)? else {
                return Ok(None);
            };
            rows = array.rows();
            if array.dtype().is_err() || array.readable()?.is_err() {
                return Ok(None);
            }
            for (end, row) in [0, rows.saturating_sub(1)].into_iter().enumerate() {
                blank[end][column] &= is_zero(&array.read(row..rows.min(row + 1))?);
            }
        }
    }
    let length = name.rsplit(['_', '-']).next().and_then(|it| it.parse::<usize>().ok());
    let is_named =
        length.is_some_and(|length| rows == length || rows.checked_sub(1) == Some(length));
    let rules = match blank {
        [[_, true], [true, false]] if has("is_last") && blank[0] != [true; 2] => Some(&CHUNKS),
        // These are the rows of RLDS.
        [_, [true, true]] if has("is_last") && !is_named => None,
        [[true, true], _] if has("is_first") || is_named || holders.len() > 1 => Some(&LED_TO),
        _ => None,
    };
    Ok(rules.map(|rules| (rules, Vec::new())))
}

/// The third part of a name like `TIME-ID-NEXT-LENGTH`, which is all zeros if no chunk follows.
fn successor(path: &str) -> Option<&str> {
    let parts: Vec<_> = spelling::leaf(path).split('-').collect();
    let [time, own, next, _] = parts[..] else { return None };
    (time.contains('T') && own.len() == next.len()).then_some(next)
}

fn is_zero(column: &Column) -> bool {
    Value::from(column).floats().all(|it| it == 0.0)
}

/// Makes the last row of each episode an observation. The file's last has `ending` if nothing else.
fn close(table: &Table, marks: &mut [Mark], ending: Mark, late: Late) -> Result<Late> {
    let rows = 0..table.rows;
    let all = slice::from_ref(&rows);
    marks::cut_at_markers(table, rows.clone(), marks)?;
    let test = |name, value: f64| {
        let is_set = table.marker(name).map(|it| table.test(it, all, |own| own == value));
        is_set.transpose().map(Option::unwrap_or_default)
    };
    let (mut is_first, is_last) = (test(spelling::IS_FIRST, 1.0)?, test(spelling::IS_LAST, 1.0)?);
    let stops = test("discount", 0.0)?;
    if is_first.is_empty() {
        is_first.push(true);
    }
    if late.contains(&StepPart::Action) && !conventions::are_blank(table, all, &is_first)? {
        let name = if table.marker("discount").is_some() { "discount" } else { "is_first" };
        return Err(table.origin.error(format_args!(
            "has an action or reward in an episode's first row, unlike the others. If each row is a \
             step, say so with {}",
            key_option(name, name)
        )));
    }
    for (row, mark) in marks.iter_mut().enumerate().filter(|(_, it)| **it & TERMINATED == 0) {
        let is_end = is_last.get(row) == Some(&true);
        if is_end || row + 1 == table.rows {
            let otherwise = if is_end { TRUNCATED } else { ending };
            *mark |= if stops.get(row) == Some(&true) { TERMINATED } else { otherwise };
        }
    }
    conventions::close_at_ends(marks);
    Ok(late)
}
