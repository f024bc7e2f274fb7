//! The one source behind every importer: lanes of marked rows, in one table or many.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::conventions::Late;
use super::marks::{self, CLOSED, CUT, END, Mark, NO_STEP, NO_SUCCESSOR, TERMINATED, TRUNCATED};
use super::reading::Reading;
use super::spelling::StepPart;
use super::table::Table;
use crate::batch::memory;
use crate::dataset::Group;
use crate::dataset::{StepChunk, StepSource, Summary};
use crate::schema::is_under;
use crate::{Column, DType, Field, Pad, Result, Schema};

/// Opens a table by its number. Only one is open at a time.
pub(crate) type Tables = Box<dyn Fn(usize) -> Result<Rc<Table>>>;

/// Consecutive steps in adjacent rows of one table.
struct RowsOfSteps {
    first_step: usize,
    table: usize,
    rows: Range<usize>,
    /// The row with the observation after the last of them.
    following: Option<usize>,
    late: Late,
}

/// Where the steps of one lane are, and the mark of each.
#[derive(Default)]
pub(crate) struct MarkedLane {
    runs: Vec<RowsOfSteps>,
    marks: Vec<Mark>,
}

impl MarkedLane {
    /// Appends the `rows` of table `number`, which have these `marks`, and ends the last episode.
    pub fn push(
        &mut self,
        (number, table): (usize, &Table),
        rows: &[Range<usize>],
        mut marks: Vec<Mark>,
        late: Late,
        reading: &Reading,
    ) -> Result<()> {
        let Some(last) = marks.last_mut() else { return Ok(()) };
        *last |= if table.has_closing_row { CLOSED } else { CUT };
        if let Some(length) = reading.episode_length {
            let mut before = 0;
            for rows in rows.iter().filter(|_| table.find(StepPart::NextObs).is_some()) {
                marks::cut_at_seams(table, rows.clone(), &mut marks[before..])?;
                before += rows.len();
            }
            marks::truncate_after(length, &mut marks);
        }
        memory::reserve(&mut self.marks, marks.len())?;
        let mut rest = &marks[..];
        for (at, piece) in rows.iter().enumerate() {
            let (own, mut start) = (rest.split_off(..piece.len()).unwrap_or_default(), piece.start);
            for steps in own.split(|mark| mark & NO_STEP != 0) {
                let end = start + steps.len();
                if let Some(last) = steps.last() {
                    let wrapped = rows.get(at + 1).filter(|it| !it.is_empty()).map(|it| it.start);
                    let following = if last & CLOSED != 0 { Some(end) } else { wrapped };
                    let (first_step, rows) = (self.marks.len(), start..end);
                    memory::reserve(&mut self.runs, 1)?;
                    self.runs.push(RowsOfSteps {
                        first_step,
                        table: number,
                        rows,
                        following,
                        late,
                    });
                    self.marks.extend_from_slice(steps);
                }
                start = end + 1;
            }
        }
        Ok(())
    }

    /// The steps from each marked end to the next.
    pub fn episode_lengths(&self) -> Vec<usize> {
        self.marks.split_inclusive(|mark| mark & END != 0).map(<[_]>::len).collect()
    }
}

struct TableSource {
    summary: Summary,
    lanes: Vec<MarkedLane>,
    tables: Tables,
    current: RefCell<Option<(usize, Rc<Table>)>>,
}

/// A source of `lanes` whose fields are in `schema`.
pub(crate) fn source(
    format: &'static str,
    schema: Schema,
    lanes: Vec<MarkedLane>,
    tables: Tables,
    left_out: Vec<String>,
) -> Box<dyn StepSource> {
    let ends = |lane: &MarkedLane| lane.marks.iter().filter(|&mark| mark & END != 0).count();
    let (steps, episodes) = lanes.iter().map(|lane| (lane.marks.len(), ends(lane))).unzip();
    let summary = Summary { format, schema, steps, episodes, left_out };
    Box::new(TableSource { summary, lanes, tables, current: RefCell::default() })
}

/// A source whose lanes are all in `table`. A learner sees `stack` of its observations at once.
pub(crate) fn of_one_table(
    format: &'static str,
    table: Table,
    lanes: Vec<MarkedLane>,
    stack: usize,
    others: Vec<String>,
) -> Result<Box<dyn StepSource>> {
    let fields = table.fields().map(|(key, field)| {
        let stack = if is_under(key, "obs") { stack } else { 1 };
        (key, field.clone().stacked(stack, Pad::Repeat))
    });
    let (schema, left_out) =
        (schema(&table.origin, fields)?, table.left_out().chain(others).collect());
    let table = Rc::new(table);
    Ok(source(format, schema, lanes, Box::new(move |_| Ok(table.clone())), left_out))
}

/// A file that was never written to, and so does not say what its fields are.
pub(crate) fn empty(
    format: &'static str,
    lanes: usize,
    mut left_out: Vec<String>,
) -> Box<dyn StepSource> {
    let fields = ["obs", "action"].map(|key| (key, Field::scalar(DType::F32)));
    let schema = Schema::new(fields).expect("two scalars make a schema");
    left_out.push("the shapes and types of its fields (it has no steps to tell them)".into());
    let lanes = (0..lanes).map(|_| MarkedLane::default()).collect();
    source(format, schema, lanes, Box::new(|_| unreachable!("no step names a table")), left_out)
}

/// The schema for the fields of `origin`. That it cannot be made is the file's fault.
pub(crate) fn schema<K: AsRef<str>>(
    origin: &Group,
    fields: impl IntoIterator<Item = (K, Field)>,
) -> Result<Schema> {
    Schema::exactly(fields).map_err(|error| origin.error(format_args!("cannot be loaded: {error}")))
}

impl StepSource for TableSource {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn relabel(&mut self, format: Option<&'static str>, left_out: Vec<String>) {
        self.summary.format = format.unwrap_or(self.summary.format);
        self.summary.left_out.extend(left_out);
    }

    fn read(&self, lane: usize, steps: Range<usize>) -> Result<StepChunk> {
        let MarkedLane { runs, marks } = &self.lanes[lane];
        let run = &runs[runs.partition_point(|run| run.first_step <= steps.start) - 1];
        let mut current = self.current.borrow_mut();
        current.take_if(|(open, _)| *open != run.table);
        let (_, table) = match &mut *current {
            Some(current) => current,
            none => none.insert((run.table, (self.tables)(run.table)?)),
        };
        let marks = &marks[steps.start..steps.end.min(run.first_step + run.rows.len())];
        let has_successors = table.find(StepPart::NextObs).is_some();
        let start = run.rows.start + steps.start - run.first_step;
        let end = start + marks.len();
        let following = if end < run.rows.end { Some(end) } else { run.following };
        let mut steps = table.read(start..end, following, run.late)?;
        for (key, _) in table.fields().filter(|(key, _)| self.summary.schema.field(key).is_none()) {
            steps.remove(key);
        }
        let has_next = |mark: Mark| {
            mark & NO_SUCCESSOR == 0 && (has_successors || mark & END == 0 || mark & CLOSED != 0)
        };
        let column = |is_set: &dyn Fn(Mark) -> bool| {
            Column::new(&marks.iter().map(|&mark| is_set(mark)).collect::<Vec<_>>())
        };
        steps.insert("terminated", column(&|mark| mark & TERMINATED != 0)?)?;
        steps.insert("truncated", column(&|mark| mark & TRUNCATED != 0)?)?;
        if !marks.iter().all(|&mark| has_next(mark)) {
            steps.insert("has_next", column(&has_next)?)?;
        }
        // An episode may start where the one before it was cut. A `step` of 0 tells the writer so.
        let before = &marks[..marks.len() - 1];
        if has_successors && before.contains(&CUT) {
            let step: Vec<_> =
                [0].iter().chain(before).map(|&mark| u8::from(mark != CUT)).collect();
            steps.insert("step", Column::new(&step)?)?;
        }
        Ok(StepChunk { steps, cut: marks.last().is_some_and(|mark| mark & END != 0) })
    }
}
