//! Moving a source's steps into lanes, a few MB at a time.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::placement::{Piece, Survey};
use super::source::Source;
use crate::batch::same_when_squeezed;
use crate::lane::PRIORITY_EPSILON;
use crate::schema::{Role, top_key};
use crate::write::{Crew, Part, Rows, Selection, Wanted};
use crate::{Batch, Buffer, Column, Error, FOREVER, Location, Result, Schema, Value, host};

/// Small enough to stay in the processor's cache between reading and writing.
const CHUNK_BYTES: usize = 4 << 20;

/// The size of a step as a file may have it: with `next_obs`, whole stacks and some flags.
fn step_bytes(schema: &Schema) -> usize {
    let copies = |role| if role == Role::Obs { 2 } else { 1 };
    8 + schema.leaves().iter().map(|it| it.width * it.field.stack * copies(it.role)).sum::<usize>()
}

/// How many steps to read or write at once.
pub(super) fn steps_at_once(schema: &Schema) -> usize {
    (CHUNK_BYTES / step_bytes(schema)).clamp(1, 1 << 16)
}

/// Tells the host how many steps of a task are done, and lets it interrupt.
pub(super) struct Progress {
    task: String,
    step_bytes: u64,
    done: usize,
    total: usize,
}

impl Progress {
    pub fn new(task: String, schema: &Schema, total: usize) -> Self {
        Self { task, step_bytes: step_bytes(schema) as u64, done: 0, total }
    }

    pub fn advance(&mut self, steps: usize) -> Result<()> {
        self.done = self.total.min(self.done + steps);
        let [done, total] =
            [self.done, self.total].map(|it| self.step_bytes.saturating_mul(it as u64));
        host::progress(&self.task, done, total)
    }
}

/// A source, as the buffers of `schema` take it.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'a> {
    pub source: &'a dyn Source,
    pub path: &'a Path,
    pub schema: &'a Schema,
}

impl Transfer<'_> {
    /// Each of the source's lanes, whole.
    pub fn kept_lanes(self) -> Vec<Vec<Piece>> {
        let steps = self.source.summary().steps.iter().enumerate();
        steps.map(|(lane, &steps)| vec![Piece { lane, steps: 0..steps, is_split: false }]).collect()
    }

    /// The source's extras that the schema has no place for.
    pub fn surplus(self) -> impl Iterator<Item = String> {
        let extras =
            self.source.summary().schema.leaves().iter().filter(|it| it.role == Role::Extra);
        extras.filter(|it| self.schema.field(&it.key).is_none()).map(|it| it.key.to_string())
    }

    /// Finds the episodes by writing every step into a small ring. So whatever a buffer would
    /// refuse is refused here, and an episode begins here where it will there.
    pub fn survey(self) -> Result<Survey> {
        let (scratch, mut crew) = self.scratch()?;
        let steps = &self.source.summary().steps;
        let mut progress = self.progress("checking", steps.iter().sum());
        let (mut next_row, mut start_rows) = (0, 0);
        let mut episodes = vec![Vec::new(); steps.len()];
        for (lane, lengths) in episodes.iter_mut().enumerate() {
            self.copy(lane, 0..steps[lane], &mut crew, 0, |ids| {
                for (_, row) in ids.iter().filter_map(|&id| scratch.lanes.geometry.locate(id)) {
                    match lengths.last_mut() {
                        Some(length) if row == next_row => *length += 1,
                        _ => lengths.push(1),
                    }
                    (start_rows, next_row) = (start_rows.max((row - next_row) as usize), row + 1);
                }
                progress.advance(ids.len())
            })?;
            cut(&mut crew, 0);
        }
        Ok(Survey { episodes, start_rows, split_rows: scratch.lanes.depth() as usize })
    }

    /// Writes each list of pieces into a free lane of `buffer`.
    pub fn write(self, placed: &[Vec<Piece>], buffer: &Buffer) -> Result<()> {
        let mut crew = claim(buffer, placed.len())?;
        // Lanes that only wait for their turn are no reason to warn of unused ones.
        let wrapped = &buffer.lanes.control().wrapped;
        let had_wrapped = wrapped.swap(1, Relaxed);
        let written = self.write_pieces(placed, &mut crew);
        wrapped.store(had_wrapped, Relaxed);
        written.and(crew.close())
    }

    fn write_pieces(self, placed: &[Vec<Piece>], crew: &mut Crew) -> Result<()> {
        let steps = placed.iter().flatten().map(|piece| piece.steps.len()).sum();
        let mut progress = self.progress("loading", steps);
        for (env, pieces) in placed.iter().enumerate() {
            for Piece { lane, steps, is_split } in pieces {
                let mut steps = steps.clone();
                if *is_split && self.schema.stack() > 1 {
                    self.extend(crew, env, &self.with_whole_stacks(*lane, steps.start)?)?;
                    progress.advance(1)?;
                    steps.start += 1;
                }
                self.copy(*lane, steps, crew, env, |ids| progress.advance(ids.len()))?;
                cut(crew, env);
            }
        }
        Ok(())
    }

    fn copy(
        self,
        lane: usize,
        mut steps: Range<usize>,
        crew: &mut Crew,
        env: usize,
        mut written: impl FnMut(&[i64]) -> Result<()>,
    ) -> Result<()> {
        let at_once = steps_at_once(&self.source.summary().schema);
        while !steps.is_empty() {
            let chunk =
                self.source.read(lane, steps.start..steps.end.min(steps.start + at_once))?;
            let ids = self.extend(crew, env, &self.fitted(chunk.steps)?)?;
            if chunk.cut {
                cut(crew, env);
            }
            steps.start += ids.len();
            written(&ids)?;
        }
        Ok(())
    }

    fn extend(self, crew: &mut Crew, env: usize, steps: &Batch) -> Result<Vec<i64>> {
        crew.extend_env(env, |input| input.set_part(Part::Row, steps.into())).map_err(|error| {
            let path = self.path;
            match error {
                Error::Schema(cause) if *self.schema == self.source.summary().schema => {
                    Error::Format(format!("{path:?} cannot be loaded: {cause}"))
                }
                Error::Schema(cause) => {
                    Error::Schema(format!("{path:?} does not fit the buffer's schema: {cause}"))
                }
                other => other,
            }
        })
    }

    /// Drops surplus extras, and adds or removes axes of length 1 as the schema has them.
    fn fitted(self, mut steps: Batch) -> Result<Batch> {
        for key in self.surplus() {
            steps.remove(&key);
        }
        let mut fitted = Batch::new();
        for (key, mut column) in steps.columns {
            let own = key.strip_prefix("next_").filter(|_| top_key(&key) == "next_obs");
            let field = self.schema.field(&key).or_else(|| self.schema.field(own?));
            if let Some(field) =
                field.filter(|it| same_when_squeezed(&it.shape, column.row_shape()))
            {
                let shape = [&[column.rows()], &field.shape[..]].concat();
                column = column.reshaped(&shape)?;
            } else if &*key == "priority" {
                // These were stored already, and writing adds the epsilon again.
                let given = Value::from(&column);
                let given = given.floats().map(|it| it.abs() - PRIORITY_EPSILON.min(it.abs()));
                let given: Vec<_> = given.collect();
                column = Column::new(&given)?;
            }
            fitted.columns.push((key, column));
        }
        Ok(fitted)
    }

    /// One step, with the older frames that the steps before it would have left in a lane.
    fn with_whole_stacks(self, lane: usize, step: usize) -> Result<Batch> {
        let (scratch, mut crew) = self.scratch()?;
        let mut newest = Vec::new();
        let steps = (step + 1).saturating_sub(self.schema.stack())..step + 1;
        self.copy(lane, steps, &mut crew, 0, |ids| {
            newest = Vec::from_iter(ids.last().copied());
            Ok(())
        })?;
        let stacks = scratch.get(&newest)?;
        let mut step = self.fitted(self.source.read(lane, step..step + 1)?.steps)?;
        for key in self.schema.observations().iter().flat_map(|it| [it.key.clone(), it.next_key()])
        {
            step.insert(&key, stacks.column(&key)?.clone())?;
        }
        Ok(step)
    }

    fn scratch(self) -> Result<(Buffer, Crew)> {
        let capacity = 2 * self.schema.stack() + 2;
        let buffer = Buffer::options(self.schema, capacity).create(Location::Temporary)?;
        claim(&buffer, 1).map(|crew| (buffer, crew))
    }

    fn progress(self, verb: &str, steps: usize) -> Progress {
        Progress::new(format!("{verb} {:?}", self.path), &self.source.summary().schema, steps)
    }
}

/// Takes `lanes` free lanes at once, for writes that wait for readers as long as they need.
fn claim(buffer: &Buffer, lanes: usize) -> Result<Crew> {
    let mut crew = Crew::new(&buffer.lanes, Wanted::Any(lanes), Duration::ZERO)?;
    crew.set_timeout(FOREVER);
    Ok(crew)
}

fn cut(crew: &mut Crew, env: usize) {
    crew.cut(&Selection { rows: Rows::One, pairs: &[(env, 0)] });
}
