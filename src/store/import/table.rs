//! Columns of equal length, each with its part in a step: what every importer boils a file down to.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::input::{Values, common_field};
use super::spelling;
use crate::schema::{BATCH_KEYS, IMPLIED_KEYS, top_key};
use crate::store::hdf5::Group;
use crate::{Batch, Column, DType, Error, Field, Result};

/// What a column means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Obs,
    NextObs,
    Action,
    Reward,
    Terminated,
    Truncated,
    /// The episode ended, for either reason.
    Done,
    HasNext,
    Priority,
    Extra,
}

impl Part {
    /// Its key in a batch, or in `keys`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Obs => "obs",
            Self::NextObs => "next_obs",
            Self::Action => "action",
            Self::Reward => "reward",
            Self::Terminated => "terminated",
            Self::Truncated => "truncated",
            Self::Done => "done",
            Self::HasNext => "has_next",
            Self::Priority => "priority",
            Self::Extra => "",
        }
    }

    /// Whether it may be a group of columns, each of any shape.
    fn is_nested(self) -> bool {
        matches!(self, Self::Obs | Self::NextObs | Self::Action | Self::Reward | Self::Extra)
    }
}

/// A column as an importer found it.
pub(super) struct Found {
    pub part: Part,
    /// Its key below the part's, often empty; all of an extra's.
    pub below: String,
    /// What the file calls it.
    pub name: String,
    pub values: Values,
}

/// A column that was accepted.
struct Input {
    part: Part,
    key: String,
    name: String,
    field: Field,
    values: Values,
    /// Rows before the first step's: 1 for what a reset also produces.
    skip: usize,
}

pub(super) struct Table {
    origin: Group,
    rows: usize,
    inputs: Vec<Input>,
    /// Whether observations have one more row, the successor of the last step.
    has_closing_row: bool,
    pub left_out: Vec<String>,
}

impl Table {
    /// Checks the columns found in `origin` against each other. A table that `is_episode` may
    /// have one more row of observations and extras than it has steps.
    pub fn new(origin: &Group, mut found: Vec<Found>, is_episode: bool) -> Result<Self> {
        found.sort_by_key(|it| (it.part != Part::Action, it.values.rows().is_none()));
        let measure = found.first().filter(|it| it.part == Part::Action);
        let (rows, measure) = measure
            .map_or_else(Default::default, |it| (it.values.rows().unwrap_or(0), it.name.clone()));
        let has_closing_row = is_episode
            && found.iter().any(|it| it.part == Part::Obs && it.values.rows() > Some(rows));
        let (inputs, left_out) = Default::default();
        let mut table = Self { origin: origin.clone(), rows, inputs, has_closing_row, left_out };
        let taken: HashSet<_> = (found.iter().filter(|it| it.part == Part::Extra))
            .map(|it| top_key(&it.below).to_owned())
            .collect();
        for column in found {
            table.accept(column, &measure, &taken)?;
        }
        for part in [Part::Obs, Part::Action] {
            if table.find(part).is_none() {
                let reasons = table.left_out.join(", ");
                return Err(origin.error(format_args!("has no usable {:?}: {reasons}", part.key())));
            }
        }
        table.pair_observations()?;
        if table.find(Part::Reward).is_none() {
            table.left_out.push("rewards (none were found, so they are 0)".into());
        }
        Ok(table)
    }

    fn accept(&mut self, found: Found, measure: &str, taken: &HashSet<String>) -> Result<()> {
        let Found { part, below, name, values } = found;
        let closing = usize::from(self.has_closing_row);
        let expected =
            if part == Part::Obs { self.rows.saturating_add(closing) } else { self.rows };
        let surplus = values.rows().map(|rows| rows.checked_sub(expected));
        let field = match surplus {
            None | Some(Some(0)) => values.field()?,
            Some(Some(1)) if part == Part::Extra && self.has_closing_row => values.field()?,
            Some(_) if part == Part::Extra => Err("not one value for each step"),
            Some(_) if measure.is_empty() => Err("there are no actions"),
            Some(_) => {
                let (own, rows) = (values.rows().unwrap_or(0), self.rows);
                return Err(self.origin.error(format_args!(
                    "has columns of unequal length: {name:?} has {own} rows and {measure:?} has \
                     {rows}; each needs one row for each step"
                )));
            }
        };
        let mut field = match field {
            Ok(field) => field,
            Err(reason) if part == Part::Extra || part == Part::Priority || !below.is_empty() => {
                self.left_out.push(format!("{name:?} ({reason})"));
                return Ok(());
            }
            Err(reason) => return Err(self.misfit(&name, part, reason)),
        };
        let is_number = field.dtype.is_number() && field.width() == field.dtype.size();
        if !(part.is_nested() || (is_number && below.is_empty())) {
            return Err(self.misfit(&name, part, "not one number for each step"));
        } else if is_number && (part == Part::Reward || !part.is_nested()) {
            field.shape.clear();
        }
        let key = match part {
            Part::Extra => free_key(&below, taken),
            _ if below.is_empty() => part.key().into(),
            _ => format!("{}/{below}", part.key()),
        };
        let skip = surplus.flatten().unwrap_or(0);
        self.inputs.push(Input { part, key, name, field, values, skip });
        Ok(())
    }

    /// Checks that stored successors are like the observations.
    fn pair_observations(&mut self) -> Result<()> {
        if self.find(Part::NextObs).is_none() {
            return Ok(());
        }
        let mut unpaired: HashMap<_, _> = (self.inputs.iter().zip(0..))
            .filter(|(input, _)| input.part == Part::NextObs)
            .map(|(input, at)| (input.key["next_".len()..].to_owned(), at))
            .collect();
        for at in 0..self.inputs.len() {
            let obs = &self.inputs[at];
            if obs.part != Part::Obs {
                continue;
            }
            let Some(next_at): Option<usize> = unpaired.remove(&obs.key) else {
                return Err(self.misfit(&obs.name, Part::Obs, "the next observations lack it"));
            };
            let next = &self.inputs[next_at];
            let Some(common) = common_field(&obs.field, &next.field) else {
                let reason = format!("it differs in shape or type from {:?}", obs.name);
                return Err(self.misfit(&next.name, Part::NextObs, &reason));
            };
            // Successors in wider floats narrow to the observations that they were copies of.
            let field = if obs.field.dtype.is_float() { obs.field.clone() } else { common };
            (self.inputs[at].field, self.inputs[next_at].field) = (field.clone(), field);
        }
        match unpaired.into_values().min() {
            Some(at) => {
                Err(self.misfit(&self.inputs[at].name, Part::NextObs, "the observations lack it"))
            }
            None => Ok(()),
        }
    }

    fn misfit(&self, name: &str, part: Part, reason: &str) -> Error {
        self.origin.error(format_args!("has {name:?}, which cannot be {:?}: {reason}", part.key()))
    }

    /// How many steps it has room for.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The fields of a schema that holds it.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Field)> {
        let inputs =
            self.inputs.iter().filter(|it| it.part.is_nested() && it.part != Part::NextObs);
        inputs.map(|input| (&*input.key, &input.field))
    }

    /// Whether anything in it tells where an episode ends.
    pub fn marks_episodes(&self) -> bool {
        let parts = [Part::NextObs, Part::Terminated, Part::Truncated, Part::Done];
        parts.into_iter().any(|part| self.find(part).is_some())
            || [spelling::EPISODE, spelling::IS_FIRST].iter().any(|it| self.marker(it).is_some())
    }

    /// The steps in `rows`. The one after them, if there is one, is in row `following`.
    pub fn read(&self, rows: Range<usize>, following: Option<usize>) -> Result<Batch> {
        let mut steps = Batch::new();
        let (terminated, truncated) = self.flags(rows.clone())?;
        let mut has_next = self.flag(self.find(Part::HasNext), rows.clone())?;
        let is_derived = self.find(Part::NextObs).is_none();
        let following = if self.has_closing_row { Some(rows.end) } else { following };
        if is_derived && !self.has_closing_row {
            let ends = self.ends(rows.clone(), following)?;
            let stated = |at: usize| has_next.as_ref().is_none_or(|stated| stated[at]);
            has_next = Some(ends.iter().enumerate().map(|(at, end)| !end && stated(at)).collect());
        }
        for input in
            self.inputs.iter().filter(|it| it.part.is_nested() || it.part == Part::Priority)
        {
            let column = self.column(input, rows.clone())?;
            if input.part == Part::Obs && is_derived {
                let next = self.shifted(input, &column, following)?;
                steps.insert(&format!("next_{}", input.key), next)?;
            }
            steps.insert(&input.key, column)?;
        }
        if self.find(Part::Reward).is_none() {
            steps.insert("reward", Column::zeros(DType::F32, &[rows.len()])?)?;
        }
        if let Some(has_next) = has_next {
            steps.insert("has_next", Column::new(&has_next)?)?;
        }
        steps.insert("terminated", Column::new(&terminated)?)?;
        steps.insert("truncated", Column::new(&truncated)?)?;
        Ok(steps)
    }

    /// For each step, whether it is the last of its episode as far as the file marks that.
    pub fn ends(&self, rows: Range<usize>, following: Option<usize>) -> Result<Vec<bool>> {
        let (mut ends, truncated) = self.flags(rows.clone())?;
        ends.iter_mut().zip(truncated).for_each(|(end, truncated)| *end |= truncated);
        if let Some(input) = self.marker(spelling::EPISODE) {
            let own = self.column(input, rows.clone())?;
            let next = self.shifted(input, &own, following)?;
            ends.iter_mut().enumerate().for_each(|(at, end)| *end |= own.row(at) != next.row(at));
        }
        if let Some(input) = self.marker(spelling::IS_FIRST) {
            let next = self.shifted(input, &self.column(input, rows)?, following)?;
            let starts = crate::Value::from(&next);
            ends.iter_mut().zip(starts.floats()).for_each(|(end, start)| *end |= start == 1.0);
        }
        if let (None, Some(last)) = (following, ends.last_mut()) {
            *last = true;
        }
        Ok(ends)
    }

    /// `terminated` and `truncated`, from whichever flags there are.
    fn flags(&self, rows: Range<usize>) -> Result<(Vec<bool>, Vec<bool>)> {
        let flag = |input| self.flag(input, rows.clone());
        let terminated = flag(self.find(Part::Terminated))?;
        let truncated = flag(self.find(Part::Truncated))?;
        let done = flag(self.find(Part::Done))?;
        let is_needed = terminated.is_none() && truncated.is_none();
        let time_limit = flag(self.marker(spelling::TIME_LIMIT).filter(|_| is_needed))?;
        let pairs = (0..rows.len()).map(|row| {
            let at = |flags: &Option<Vec<bool>>| flags.as_ref().map(|flags| flags[row]);
            let (done, truncated) = (at(&done) == Some(true), at(&truncated) == Some(true));
            let timed_out = truncated || at(&time_limit) == Some(true);
            let terminated = at(&terminated).unwrap_or(done && !timed_out);
            (terminated, truncated || (done && !terminated))
        });
        Ok(pairs.unzip())
    }

    fn flag(&self, input: Option<&Input>, rows: Range<usize>) -> Result<Option<Vec<bool>>> {
        let Some(input) = input else { return Ok(None) };
        let flags = self.column(input, rows)?.cast(DType::Bool, &input.name).map_err(|_| {
            self.origin
                .error(format_args!("has values other than 0 and 1 in the flag {:?}", input.name))
        })?;
        Ok(Some(flags.bytes().iter().map(|&byte| byte != 0).collect()))
    }

    fn column(&self, input: &Input, rows: Range<usize>) -> Result<Column> {
        let rows = rows.start + input.skip..rows.end + input.skip;
        let column = input.values.read(rows, &input.field)?.cast(input.field.dtype, &input.name);
        let column =
            column.map_err(|error| self.origin.error(format_args!("cannot be loaded: {error}")))?;
        if input.part == Part::Priority && !crate::Value::from(&column).floats().all(f64::is_finite)
        {
            return Err(self.misfit(&input.name, input.part, "it holds NaN or infinity"));
        }
        Ok(column)
    }

    /// `column` from its second row on, then the row `following`, or zeros.
    fn shifted(&self, input: &Input, column: &Column, following: Option<usize>) -> Result<Column> {
        let mut next = Column::unfilled(column.dtype(), column.shape())?;
        let later = &column.bytes()[column.row_bytes()..];
        let (most, last) = next.bytes_mut().split_at_mut(later.len());
        most.copy_from_slice(later);
        match following {
            Some(row) => last.copy_from_slice(self.column(input, row..row + 1)?.bytes()),
            None => last.fill(0),
        }
        Ok(next)
    }

    fn find(&self, part: Part) -> Option<&Input> {
        self.inputs.iter().find(|input| input.part == part)
    }

    /// An extra of one element that also says something about episodes.
    fn marker(&self, spellings: &str) -> Option<&Input> {
        self.inputs.iter().find(|Input { part, key, field, skip, .. }| {
            (*part, field.width(), *skip) == (Part::Extra, field.dtype.size(), 0)
                && spelling::is_one_of(key, spellings)
        })
    }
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
