//! Columns of equal length, each with its part in a step: the form that every importer gives a file.

mod read;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use super::assign::Assigned;
use super::reading::{Reading, key_option};
use super::spelling::{self, StepPart};
use super::values::{ColumnData, NOT_FOR_EACH_STEP, common_field};
use crate::dataset::Group;
use crate::dataset::views::View;
use crate::schema::{BATCH_KEYS, IMPLIED_KEYS, limits, top_key};
use crate::{Column, DType, Error, Field, Result};

/// A column that was accepted.
pub(crate) struct TableColumn {
    pub part: StepPart,
    pub key: String,
    pub name: String,
    pub field: Field,
    pub is_chosen: bool,
    values: ColumnData,
    /// Rows before the first step's: 1 for what a reset also produces.
    skip: usize,
    /// A row that was read ahead as a successor, with its number. A video cannot go back for it.
    ahead: Cell<Option<(usize, Column)>>,
}

impl TableColumn {
    pub fn is_spelled(&self, spellings: &str) -> bool {
        spelling::is_one_of(self.key.strip_prefix("info/").unwrap_or(&self.key), spellings)
    }

    /// Whether each row has one element of its own.
    pub fn is_single(&self) -> bool {
        self.field.width() == self.field.dtype.size() && !self.is_constant()
    }

    fn is_constant(&self) -> bool {
        self.values.array().is_some_and(|array| array.is_constant())
    }
}

pub(crate) struct Table {
    pub origin: Group,
    /// How many steps it has room for.
    pub rows: usize,
    pub inputs: Vec<TableColumn>,
    /// Whether observations have one more row, the successor of the last step.
    pub has_closing_row: bool,
    /// The columns that are no part of any step, each with the reason.
    pub rejected: Vec<(Assigned, String)>,
}

impl Table {
    /// Checks the columns found in `origin` against each other. A table that `is_episode` may
    /// have one more row of observations and extras than it has steps.
    pub fn new(
        origin: &Group,
        mut found: Vec<Assigned>,
        is_episode: bool,
        reading: &Reading,
    ) -> Result<Self> {
        refuse_transposed(origin, &found)?;
        found.sort_by_key(|it| (it.part != StepPart::Action, it.values.rows().is_none()));
        let measure = found.first().filter(|it| it.part == StepPart::Action);
        let (rows, measure) = measure
            .map_or_else(Default::default, |it| (it.values.rows().unwrap_or(0), it.name.clone()));
        let has_closing_row = is_episode
            && found.iter().any(|it| it.part == StepPart::Obs && it.values.rows() > Some(rows));
        let (inputs, rejected) = Default::default();
        let mut table = Self { origin: origin.clone(), rows, inputs, has_closing_row, rejected };
        let taken: HashSet<_> = (found.iter().filter(|it| it.part == StepPart::Extra))
            .map(|it| top_key(&it.below).to_owned())
            .collect();
        for column in found {
            table.accept(column, &measure, &taken)?;
        }
        for part in [StepPart::Obs, StepPart::Action] {
            if table.find(part).is_none() {
                let reasons = table.left_out().collect::<Vec<_>>().join(", ");
                return Err(origin.error(format_args!("has no usable {:?}: {reasons}", part.key())));
            }
        }
        // Rows that are empty, or that repeat one value, take no room in a file. So it could claim
        // any number of them.
        if table.inputs.iter().all(|input| input.field.entry_bytes() == 0 || input.is_constant()) {
            return Err(only_empty_rows(origin));
        }
        check_step_count(origin, rows)?;
        table.pair_observations()?;
        if table.find(StepPart::Reward).is_none() && reading.denies(StepPart::Reward) {
            let zeros = View::constant(Column::new(0.0_f32)?, rows)?;
            let (part, values) = (StepPart::Reward, ColumnData::Stored(Box::new(zeros)));
            let (below, name) = (String::new(), part.key().into());
            table.accept(Assigned { part, below, name, values, is_chosen: true }, "", &taken)?;
        }
        Ok(table)
    }

    fn accept(&mut self, found: Assigned, measure: &str, taken: &HashSet<String>) -> Result<()> {
        let Assigned { part, ref below, ref name, ref values, is_chosen } = found;
        let closing = usize::from(self.has_closing_row);
        let expected =
            if part == StepPart::Obs { self.rows.saturating_add(closing) } else { self.rows };
        let surplus = values.rows().map(|rows| rows.checked_sub(expected));
        let field = match surplus {
            None | Some(Some(0)) => values.field()?,
            Some(Some(1)) if part == StepPart::Extra && self.has_closing_row => values.field()?,
            Some(_) if part == StepPart::Extra => Err(NOT_FOR_EACH_STEP.into()),
            Some(_) if measure.is_empty() => Err("there are no actions".into()),
            Some(_) => {
                let (own, rows) = (values.rows().unwrap_or(0), self.rows);
                return Err(self.origin.error(format_args!(
                    "has columns of unequal length: {name:?} has {own} rows and {measure:?} has \
                     {rows}; each needs one row for each step"
                )));
            }
        };
        // A group of observations, say, may have scalars that describe them.
        let is_spare = part == StepPart::Extra || (!below.is_empty() && values.is_scalar());
        let mut field = match field {
            Ok(field) => field,
            Err(reason) if is_spare => {
                self.rejected.push((found, reason));
                return Ok(());
            }
            Err(reason) => return Err(self.misfit(name, part, &reason)),
        };
        let is_number = field.dtype.is_number() && field.width() == field.dtype.size();
        if !(part.is_nested() || (is_number && below.is_empty())) {
            return Err(self.misfit(name, part, "not one number for each step"));
        } else if is_number && (part == StepPart::Reward || !part.is_nested()) {
            field.shape.clear();
        }
        let key = match part {
            StepPart::Extra => free_key(below, taken),
            _ if below.is_empty() => part.key().into(),
            _ => format!("{}/{below}", part.key()),
        };
        let (skip, Assigned { name, values, .. }) = (surplus.flatten().unwrap_or(0), found);
        let ahead = Cell::default();
        self.inputs.push(TableColumn { part, key, name, field, is_chosen, values, skip, ahead });
        Ok(())
    }

    /// Checks that stored successors are like the observations.
    fn pair_observations(&mut self) -> Result<()> {
        if self.find(StepPart::NextObs).is_none() {
            return Ok(());
        }
        let mut unpaired: HashMap<_, _> = (self.inputs.iter().zip(0..))
            .filter(|(input, _)| input.part == StepPart::NextObs)
            .map(|(input, at)| (input.key["next_".len()..].to_owned(), at))
            .collect();
        for at in 0..self.inputs.len() {
            let obs = &self.inputs[at];
            if obs.part != StepPart::Obs {
                continue;
            }
            let Some(next_at): Option<usize> = unpaired.remove(&obs.key) else {
                return Err(self.misfit(&obs.name, StepPart::Obs, "the next observations lack it"));
            };
            let next = &self.inputs[next_at];
            let Some(common) = common_field(&obs.field, &next.field) else {
                let reason = format!("it differs in shape or type from {:?}", obs.name);
                return Err(self.misfit(&next.name, StepPart::NextObs, &reason));
            };
            // Successors in wider floats narrow to the observations that they were copies of.
            let field = if obs.field.dtype.is_float() { obs.field.clone() } else { common };
            (self.inputs[at].field, self.inputs[next_at].field) = (field.clone(), field);
        }
        match unpaired.into_values().min() {
            Some(at) => Err(self.misfit(
                &self.inputs[at].name,
                StepPart::NextObs,
                "the observations lack it",
            )),
            None => Ok(()),
        }
    }

    fn misfit(&self, name: &str, part: StepPart, reason: &str) -> Error {
        let (key, option) = (part.key(), key_option(part.key(), ""));
        let remedy = if !spelling::REQUIRED.contains(&part) {
            format!(". If it is something else, say that the file has none with {option}")
        } else if name.contains('/') {
            format!(". To go without it, make it an extra with {}", key_option("unused", name))
        } else {
            String::new()
        };
        self.origin.error(format_args!("has {name:?}, which cannot be {key:?}: {reason}{remedy}"))
    }

    /// The columns that were rejected, each as a quoted name and a reason.
    pub fn left_out(&self) -> impl Iterator<Item = String> {
        self.rejected.iter().map(|(column, reason)| format!("{:?} ({reason})", column.name))
    }

    /// The fields of a schema that holds it.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Field)> {
        let inputs =
            self.inputs.iter().filter(|it| it.part.is_nested() && it.part != StepPart::NextObs);
        inputs.map(|input| (&*input.key, &input.field))
    }

    pub fn find(&self, part: StepPart) -> Option<&TableColumn> {
        self.inputs.iter().find(|input| input.part == part)
    }

    /// The extras of one element, which may also say something about episodes.
    pub fn markers(&self) -> impl Iterator<Item = &TableColumn> {
        self.inputs.iter().filter(|it| it.part == StepPart::Extra && it.is_single() && it.skip == 0)
    }

    /// The first of [`markers`](Self::markers) that has one of these spellings, in `info` or not.
    pub fn marker(&self, spellings: &str) -> Option<&TableColumn> {
        self.markers().find(|input| input.is_spelled(spellings))
    }

    /// Whether an extra that is spelled as `part` is set in the last row.
    pub fn ends_with(&self, part: StepPart) -> Result<bool> {
        let Some(flag) = self.markers().find(|it| spelling::part_of(&it.name) == part) else {
            return Ok(false);
        };
        let last = self.rows - 1..self.rows;
        Ok(self.test(flag, &[last], |value| value != 0.0)?[0])
    }

    /// A marker that numbers something. Gymnasium's mask `_episode`, say, does not.
    pub fn numbering(&self, spellings: &str) -> Option<&TableColumn> {
        let texts = self.inputs.iter().filter(|it| {
            it.part == StepPart::Extra && it.field.dtype == DType::Str && it.skip == 0
        });
        let mut all = self.markers().chain(texts);
        all.find(|it| it.is_spelled(spellings) && it.field.dtype != DType::Bool)
    }
}

pub(super) fn only_empty_rows(origin: &Group) -> Error {
    origin.error("has only columns whose rows are empty")
}

/// Bounds the steps of a whole file, since each takes memory before any is read.
pub(crate) fn check_step_count(origin: &Group, steps: usize) -> Result<()> {
    let limit = limits::CAPACITY;
    if steps > limit {
        return Err(
            origin.error(format_args!("has more than the limit of {limit} steps; split it"))
        );
    }
    Ok(())
}

/// Refuses columns whose last axis counts the steps.
fn refuse_transposed(origin: &Group, found: &[Assigned]) -> Result<()> {
    let shapes = |wanted: fn(StepPart) -> bool| {
        found
            .iter()
            .filter(move |it| wanted(it.part))
            .filter_map(|it| Some(it.values.array()?.shape()).filter(|it| !it.is_empty()))
    };
    let steps = match shapes(|part| part == StepPart::Reward || part.is_end_flag()).next() {
        Some(&[steps] | &[1, steps]) if steps > 1 => steps,
        _ => return Ok(()),
    };
    if shapes(|part| part != StepPart::Extra).all(|shape| shape.last() == Some(&steps))
        && shapes(|part| part == StepPart::Obs).any(|shape| !(steps..steps + 2).contains(&shape[0]))
    {
        return Err(origin.error(format_args!(
            "has its {steps} steps along the last axis, as MATLAB and Julia store a row for each \
             step; transpose the arrays before saving them"
        )));
    }
    Ok(())
}

/// An extra's key, with `_` after a first part that means something else in a batch.
fn free_key(key: &str, taken: &HashSet<String>) -> String {
    let top = top_key(key);
    let own = ["obs", "action", "reward"];
    if !BATCH_KEYS.iter().chain(&IMPLIED_KEYS).chain(&own).any(|reserved| *reserved == top) {
        return key.into();
    }
    let mut renamed = format!("{top}_");
    while taken.contains(&renamed) {
        renamed.push('_');
    }
    renamed + &key[top.len()..]
}
