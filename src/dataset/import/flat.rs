//! D4RL, d3rlpy 1, DI-engine's demonstrations and hand-made files: one column for each key.

use std::collections::HashSet;
use std::slice;

use super::assign::assign;
use super::lanes::{self, MarkedLane};
use super::layout::{self, StepGroups};
use super::marks::{self, CUT};
use super::reading::Reading;
use super::spelling::{self, StepPart};
use super::table::Table;
use super::values::{ColumnData, NamedData, stored};
use super::{conventions, doubts, padded};
use crate::dataset::StepSource;
use crate::dataset::views::View;
use crate::dataset::{Group, Member};
use crate::schema::{is_under, top_key};
use crate::{Column, DType, Error, Result, Value, host};

/// The scalars that d3rlpy saves beside its columns.
const D3RLPY_SETTINGS: [&str; 4] = ["discrete_action", "version", "create_mask", "mask_size"];

/// Opens a file whose `layout` has one holder.
pub(crate) fn open(
    root: &Group,
    layout: &StepGroups,
    reading: &Reading,
) -> Result<Box<dyn StepSource>> {
    let path = &layout.holders[0];
    let (group, reading) = (root.group(path)?, &reading.within(path));
    let mut columns = stored(&group)?;
    if reading.groups().is_none() {
        layout::refuse_nested_steps((path, &group), columns.iter().map(|it| &*it.0), reading)?;
    }
    let mut left_out = Vec::new();
    let own: HashSet<_> = columns.iter().map(|(name, _)| meaning(name)).collect();
    for other in &layout.others {
        match beside(root, other, &own, reading)? {
            Some(mut more) => columns.append(&mut more),
            None => left_out.push(format!("{other:?} (beside the steps that are loaded)")),
        }
    }
    let has = |names: &[&str]| {
        names.iter().all(|name| columns.iter().any(|(own, _)| is_under(own, name)))
    };
    let is_early_d3rlpy =
        has(&["observations", "terminals", "discrete_action"]) && !has(&["version"]);
    let format = if is_early_d3rlpy || has(&["observations", "actions", "episode_terminals"]) {
        "d3rlpy"
    } else if is_ogbench(&group)? && reading.paths().all(|(_, path)| path != "terminals") {
        "ogbench"
    } else if has(&["observations", "actions", "rewards", "terminals"]) {
        "d4rl"
    } else if has(&["obs", "action", "reward", "done", "next_obs"]) {
        "ding"
    } else {
        "flat"
    };
    // D4RL keeps network weights in `metadata`, and some may happen to have a row for each step.
    if has(&["metadata"]) && !reading.paths().any(|(_, path)| is_under(path, "metadata")) {
        columns.retain(|(name, _)| !is_under(name, "metadata"));
        left_out.push("\"metadata\" (not one value for each step)".into());
    }
    if format == "d3rlpy" {
        columns
            .retain(|(name, values)| !(D3RLPY_SETTINGS.contains(&&**name) && values.is_scalar()));
    }
    let counts = counts(&group, &columns)?;
    let reading = &diffusion_policy(&group, &mut columns, reading)?;
    let found = assign(&group, columns, reading, spelling::part_of)?;
    if let Some(padded) = padded::find(&group, &found, reading)? {
        return padded::open(&group, found, padded, reading, left_out);
    }
    let mut table = Table::new(&group, found, false, reading)?;
    let rows = 0..filled_rows(&table, &counts, &mut left_out)?;
    let all = slice::from_ref(&rows);

    let mut marks = marks::from_flags(&table, all, true)?;
    let is_listed = marks::cut_at_lists(&mut table, &mut marks)?;
    let is_stated = marks::cut_at_markers(&table, rows.clone(), &mut marks)? || is_listed;
    let mut late = conventions::time_steps(&table, rows.clone(), &mut marks)?;
    if format == "ogbench" {
        late = Some(conventions::ogbench(&mut marks));
    } else if late.is_none() && format == "d3rlpy" && table.find(StepPart::NextObs).is_none() {
        if is_early_d3rlpy {
            late = Some(conventions::early_d3rlpy(&mut marks));
        } else if let Some((terminals, ends)) =
            table.find(StepPart::Terminated).zip(table.find(StepPart::EpisodeDone))
        {
            conventions::d3rlpy(&table, terminals, ends, &mut marks)?;
        }
    }
    if late.is_none() {
        doubts::refuse_unknown_flags(&table, rows.clone(), &marks, true, reading)?;
        if !is_stated {
            doubts::refuse_unmarked(&table, &marks, reading)?;
        }
        marks::cut_at_changes(&table, spelling::ENVIRONMENT, rows.clone(), &mut marks)?;
    }
    // In a ring that has wrapped, the oldest step lies right after the newest.
    for (name, row) in &counts {
        if spelling::is_one_of(name, spelling::WRITE_POSITION) && (1..rows.end).contains(row) {
            marks[row - 1] |= CUT;
        }
    }
    let mut lane = MarkedLane::default();
    lane.push((0, &table), all, marks, late.unwrap_or_default(), reading)?;
    lanes::of_one_table(format, table, vec![lane], 1, left_out)
}

/// Its few names are anybody's, so it is told by the simulator's state or by the file's name.
pub(crate) fn is_ogbench(root: &Group) -> Result<bool> {
    let Some(file) = root.file().and_then(|it| it.file_name()?.to_str()) else { return Ok(false) };
    let tasks = ["maze", "antsoccer", "cube", "scene", "puzzle", "powderworld"];
    let is_named = file.contains("-v0") && tasks.iter().any(|task| file.contains(task));
    if !file.ends_with(".npz") || !(is_named || root.has("qpos")? && root.has("qvel")?) {
        return Ok(false);
    }
    let mut names = root.names()?;
    names.retain(|name| !matches!(&**name, "qpos" | "qvel" | "button_states"));
    Ok(names == ["actions", "observations", "terminals"])
}

/// Beside Diffusion Policy's list of ends, the observations have names of their own, and UMI stores
/// no actions. Gives the reading that says so.
fn diffusion_policy(
    group: &Group,
    columns: &mut Vec<NamedData>,
    reading: &Reading,
) -> Result<Reading> {
    let Some((_, ends)) = columns.iter().find(|(name, _)| name == layout::EPISODE_ENDS) else {
        return Ok(reading.clone());
    };
    let own = || columns.iter().filter(|(name, it)| !is_under(name, "meta") && !it.is_scalar());
    let rows = own().find_map(|(_, values)| values.rows()).unwrap_or(0);
    let last = ends.numbers(usize::MAX)?.and_then(|it| Value::from(&it).floats().last());
    if let Some(last) = last.filter(|&last| last != rows as f64) {
        let name = own().next().map_or("", |(name, _)| name);
        return Err(group.error(format_args!(
            "has columns of unequal length: {name:?} has {rows} rows, and {:?} counts {last}",
            layout::EPISODE_ENDS
        )));
    }
    let names: Vec<_> = own().map(|(name, _)| top_key(name)).collect();
    let has = |part| {
        let mut chosen = reading.paths().map(|(ours, _)| top_key(ours));
        chosen.any(|it| spelling::part_of(it) == part)
            || names.iter().any(|it| spelling::part_of(it) == part)
    };
    let mut others = names.clone();
    others.retain(|name| spelling::part_of(name) == StepPart::Extra);
    let reading =
        if has(StepPart::Obs) { reading.clone() } else { reading.with_observations(&others) };
    if !has(StepPart::Action) && !others.iter().any(|name| name.contains("action")) {
        let empty = View::constant(Column::zeros(DType::F32, &[0])?, rows)?;
        columns.push(("action".into(), ColumnData::Stored(Box::new(empty))));
    }
    Ok(reading)
}

/// The columns of a member beside the holder, unless the holder has its `own` of that meaning.
fn beside(
    root: &Group,
    path: &str,
    own: &HashSet<String>,
    reading: &Reading,
) -> Result<Option<Vec<NamedData>>> {
    let is_chosen = reading.paths().any(|(_, chosen)| is_under(chosen, path));
    let is_taken = own.contains(&meaning(path)) && !is_chosen;
    Ok(match root.get(path)? {
        _ if is_taken || (reading.groups().is_some() && !is_chosen) => None,
        Some(Member::Array(array)) => Some(vec![(path.into(), ColumnData::Stored(array))]),
        Some(Member::Unreadable(reason)) => Some(vec![(path.into(), ColumnData::Unusable(reason))]),
        Some(Member::Group(group)) => match stored(&group) {
            // A group that is too large to list, or that has steps of its own, is left out.
            Err(Error::Format(_)) if !is_chosen => None,
            Ok(columns) if !is_chosen && columns.iter().any(|it| has_actions(&it.0)) => None,
            columns => Some(
                columns?
                    .into_iter()
                    .map(|(name, values)| (format!("{path}/{name}"), values))
                    .collect(),
            ),
        },
        None => None,
    })
}

/// The part that a column usually plays or, for an extra, the first part of its name.
fn meaning(path: &str) -> String {
    match spelling::part_of(top_key(path)) {
        StepPart::Extra => top_key(path).into(),
        part => part.key().into(),
    }
}

fn has_actions(path: &str) -> bool {
    path.split('/').any(|name| spelling::part_of(name) == StepPart::Action)
}

/// The scalars and attributes that may say how far the columns were filled.
fn counts(group: &Group, columns: &[NamedData]) -> Result<Vec<(String, usize)>> {
    let is_count = |name: &str| {
        [spelling::FILLED, spelling::WRITE_POSITION].iter().any(|it| spelling::is_one_of(name, it))
    };
    let mut counts = group.numbers(is_count)?;
    for (name, values) in
        columns.iter().filter(|(name, values)| values.is_scalar() && is_count(name))
    {
        let count = values.numbers(1)?.and_then(|it| Value::from(&it).floats().next());
        counts.extend(count.map(|count| (name.clone(), count)));
    }
    let whole = counts.into_iter().filter(|(_, count)| count.fract() == 0.0 && *count > 0.0);
    Ok(whole.map(|(name, count)| (name, count as usize)).collect())
}

/// The rows that hold steps: all, unless a count says that the last ones were never filled and
/// they hold only zeros.
fn filled_rows(
    table: &Table,
    counts: &[(String, usize)],
    left_out: &mut Vec<String>,
) -> Result<usize> {
    'counts: for (name, count) in counts.iter().filter(|(_, count)| *count < table.rows) {
        for block in table.blocks(*count..table.rows) {
            host::check()?;
            let steps = table.read(block, None, &[])?;
            if steps.columns().any(|(_, column)| column.bytes().iter().any(|&byte| byte != 0)) {
                continue 'counts;
            }
        }
        left_out.push(format!("its rows from {count} on (only zeros, and beyond its {name:?})"));
        return Ok(*count);
    }
    Ok(table.rows)
}
