//! Moving a source's steps into lanes, a few MB at a time.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use super::import::key_option;
use super::placement::{EpisodeSpan, Piece, Placement, Start, Survey};
use super::source::{StepChunk, StepSource, Summary};
use crate::batch::{memory, same_when_squeezed};
use crate::error::bail;
use crate::lane::PRIORITY_EPSILON;
use crate::schema::{Leaf, Role, top_key};
use crate::write::{Argument, BaseWriter, ChosenEnvs, RowCount, WantedLanes};
use crate::{
    Batch, Buffer, Codec, Column, Error, FOREVER, Field, Location, Record, Result, Schema, Value,
    host,
};

/// Small enough to stay in the processor's cache between reading and writing.
const CHUNK_BYTES: usize = 4 << 20;

/// The most bytes that a step takes in a file: with `next_obs`, whole stacks and some flags.
fn step_bytes(schema: &Schema) -> usize {
    let copies = |role| if role == Role::Obs { 2 } else { 1 };
    8 + schema.leaves().iter().map(|it| it.width * it.field.stack * copies(it.role)).sum::<usize>()
}

/// How many steps to read or write at once, if each also has `varying_bytes` that vary in length.
pub(super) fn steps_at_once(schema: &Schema, varying_bytes: usize) -> usize {
    (CHUNK_BYTES / (step_bytes(schema) + 2 * varying_bytes)).clamp(1, 1 << 16)
}

/// Tells the host how many steps of a task are done, and lets it interrupt.
pub(super) struct StepProgress {
    task: String,
    step_bytes: u64,
    done: usize,
    total: usize,
}

impl StepProgress {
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

/// Writes the steps of `source`, which errors call `path`, into buffers of `schema`.
#[derive(Clone, Copy)]
pub(crate) struct Transfer<'a> {
    pub source: &'a dyn StepSource,
    pub path: &'a Path,
    pub schema: &'a Schema,
}

impl Transfer<'_> {
    pub fn steps(self) -> usize {
        self.source.summary().steps.iter().sum()
    }

    /// Places each of the source's lanes in the lane of the same number, without reading its rows.
    pub(super) fn whole_lanes(self) -> Placement {
        let rows = self.source.summary().steps.clone();
        let pieces = (rows.iter().enumerate()).map(|(lane, &steps)| Piece {
            lane,
            steps: 0..steps,
            target: lane,
            start: Start::Beginning,
        });
        Placement { pieces: pieces.collect(), rows, keeps_lanes: true }
    }

    /// The rows that the longest lane takes, unless many episodes end without a mark.
    pub fn likely_rows(self) -> usize {
        let Summary { schema, steps, episodes, .. } = self.source.summary();
        // Only our own files can have a first stack that differs from the padding.
        let stack = if self.source.moment().is_some() { schema.stack() } else { 1 };
        let lead_rows = if schema.has_episodes() { stack } else { 0 };
        let rows =
            |(steps, episodes): (&usize, &usize)| steps + (episodes + steps / 1024) * lead_rows;
        steps.iter().zip(episodes).map(rows).max().unwrap_or(0)
    }

    /// The source's extras, and its reward, if the schema has no place for them.
    fn surplus(self) -> impl Iterator<Item = String> {
        let first = if self.schema.has_reward() { Role::Extra } else { Role::Reward };
        let extras =
            self.source.summary().schema.leaves().iter().filter(move |it| it.role >= first);
        extras.filter(|it| self.schema.field(&it.key).is_none()).map(|it| it.key.to_string())
    }

    /// Fails if a value would have to be made up or, with `needs_all`, left out. It warns of other
    /// losses now, before anything is written, as a host may make an error of that.
    pub fn check_fields(self, needs_all: bool) -> Result<()> {
        let (path, summary) = (self.path, self.source.summary());
        if let Some(key) = self.surplus().next().filter(|_| needs_all) {
            bail!(
                Schema,
                "{path:?} has {key:?}, which the schema lacks; add that field, or leave it out \
                 knowingly with `buffer.load`"
            );
        }
        if self.schema.has_reward() && !summary.schema.has_reward() && self.steps() > 0 {
            bail!(
                Schema,
                "{path:?} has no rewards, and the buffer needs them; name their column with {}, or \
                 make them all 0 with {}",
                key_option("reward", "NAME"),
                key_option("reward", "")
            );
        }
        let mut mutable = self.schema.leaves().iter().filter(|leaf| leaf.field.mutable);
        let is_missing = |key: &str| self.steps() > 0 && summary.schema.field(key).is_none();
        if let Some(leaf) = mutable.find(|leaf| is_missing(&leaf.key)) {
            bail!(
                Schema,
                "{path:?} has no {:?}; leave that field out of the schema, or load the file by \
                 itself and `extend` with its steps, which makes the field zero",
                leaf.key
            );
        }
        let mut losses = summary.left_out.clone();
        losses.extend(self.surplus().map(|key| format!("{key:?} (the buffer has no such field)")));
        if losses.is_empty() {
            return Ok(());
        }
        host::warn(&format!("{path:?} is loaded without {}", losses.join(", ")))
    }

    /// Finds the episodes by writing every step into a small ring. So whatever a buffer would
    /// refuse is refused here, and an episode begins here where it will there.
    /// A source that lists its episodes is not read, unless stacks could take more rows.
    pub(super) fn survey(self) -> Result<Survey> {
        let has_single_frames = self.schema.has_episodes() && self.schema.stack() == 1;
        if let Some(lengths) = self.source.episode_lengths().filter(|_| has_single_frames) {
            return Ok(Survey::of_lengths(lengths));
        }
        let whole = self.whole_lanes();
        let pieces = self.in_reading_order(&whole);
        let is_interleaved = pieces.iter().any(|piece| piece.start == Start::Continued);
        let envs = if is_interleaved { whole.rows.len() } else { 1 };
        let (scratch, mut writer) = self.scratch(envs)?;
        let mut progress = self.progress("checking", self.steps());
        let mut episodes = vec![Vec::<EpisodeSpan>::new(); whole.rows.len()];
        let mut next_rows = vec![0; envs];
        for Piece { lane, steps, start, .. } in pieces {
            let (env, episodes) = (lane % envs, &mut episodes[lane]);
            if start != Start::Continued {
                cut(&mut writer, env);
            }
            self.copy(lane, steps, &mut writer, env, |ids| {
                for (_, row) in ids.iter().filter_map(|&id| scratch.lanes.ids().locate(id)) {
                    let lead_rows =
                        (row - std::mem::replace(&mut next_rows[env], row + 1)) as usize;
                    let step = episodes.last().map_or(0, |last| last.steps.end);
                    match episodes.last_mut() {
                        Some(open) if lead_rows == 0 => open.steps.end += 1,
                        _ => {
                            memory::reserve(episodes, 1)?;
                            let (steps, start) = (step..step + 1, Start::Beginning);
                            episodes.push(EpisodeSpan { steps, lead_rows, start });
                        }
                    }
                }
                progress.advance(ids.len())
            })?;
        }
        Ok(Survey { episodes, split_rows: scratch.lanes.depth() as usize })
    }

    /// Writes into a new buffer that nobody else has yet.
    pub(super) fn write(self, placement: &Placement, buffer: &Buffer) -> Result<()> {
        let mut writer = claim(buffer, buffer.lanes())?;
        self.write_pieces(placement, &mut writer)?;
        writer.close()
    }

    /// Claims so many lanes, and writes what `place` puts in their free rows. Others see none of
    /// the steps until all are written.
    pub(super) fn write_all_or_nothing(
        self,
        buffer: &Buffer,
        lanes: usize,
        place: impl FnOnce(&[usize]) -> Result<Placement>,
    ) -> Result<()> {
        let mut writer = claim(buffer, lanes)?;
        let rooms = writer.lanes().map(|lane| buffer.lanes.lane(lane).free_rows() as usize);
        let placement = place(&rooms.collect::<Vec<_>>())?;
        writer.appenders().for_each(|appender| appender.withhold(&buffer.lanes));
        self.write_pieces(&placement, &mut writer)?;
        writer.appenders().for_each(|appender| appender.publish(&buffer.lanes));
        writer.close()
    }

    fn write_pieces(self, placement: &Placement, writer: &mut BaseWriter) -> Result<()> {
        let mut progress = self.progress("loading", placement.steps());
        self.in_reading_order(placement).into_iter().try_for_each(|piece| {
            let Piece { lane, mut steps, target, start } = piece;
            if start != Start::Continued {
                cut(writer, target);
            }
            if start == Start::Split && self.schema.stack() > 1 {
                let first = self.with_whole_stacks(lane, steps.start)?;
                self.extend(writer, target, &first.steps)?;
                if first.cut {
                    cut(writer, target);
                }
                progress.advance(1)?;
                steps.start += 1;
            }
            self.copy(lane, steps, writer, target, |ids| progress.advance(ids.len()))
        })
    }

    /// A recording is read file by file, since each of its files has a part of every lane.
    fn in_reading_order(self, placement: &Placement) -> Vec<Piece> {
        if !placement.keeps_lanes {
            return placement.pieces.clone();
        }
        let pieces = placement.pieces.iter().flat_map(|piece| {
            self.source.by_file(piece.lane, piece.steps.clone()).into_iter().map(|(file, steps)| {
                let start =
                    if steps.start == piece.steps.start { piece.start } else { Start::Continued };
                (file, Piece { steps, start, ..*piece })
            })
        });
        let mut pieces: Vec<_> = pieces.collect();
        pieces.sort_by_key(|&(file, _)| file);
        pieces.into_iter().map(|(_, piece)| piece).collect()
    }

    fn copy(
        self,
        lane: usize,
        mut steps: Range<usize>,
        writer: &mut BaseWriter,
        env: usize,
        mut written: impl FnMut(&[i64]) -> Result<()>,
    ) -> Result<()> {
        let at_once = steps_at_once(&self.source.summary().schema, 0);
        while !steps.is_empty() {
            let piece = steps.start..steps.end.min(steps.start + at_once);
            let chunk = self.source.read_for(lane, piece, self.schema)?;
            let ids = self.extend(writer, env, &self.fitted(chunk.steps)?)?;
            if chunk.cut {
                cut(writer, env);
            }
            steps.start += ids.len();
            written(&ids)?;
        }
        Ok(())
    }

    fn extend(self, writer: &mut BaseWriter, env: usize, steps: &Batch) -> Result<Vec<i64>> {
        let disabled = steps.column(StepChunk::DISABLED_KEY).ok();
        if disabled.is_some() {
            writer.expect_disabled()?;
        }
        let ids = writer.extend_envs(env..env + 1, |input| {
            input.has_stored_jpegs = self.source.moment().is_some();
            let mut own = Record::from(steps);
            own.0.retain(|(key, _)| *key != StepChunk::DISABLED_KEY);
            input.set_argument(Argument::Row, own)?;
            disabled.map_or(Ok(()), |it| it.as_slice().map(|disabled| input.disable(disabled)))
        });
        let path = self.path;
        match ids {
            Err(Error::Schema(cause)) if *self.schema == self.source.summary().schema => {
                bail!(Format, "{path:?} cannot be loaded: {cause}")
            }
            Err(Error::Schema(cause)) => {
                bail!(Schema, "{path:?} does not fit the buffer's schema: {cause}")
            }
            other => other,
        }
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
            let field = field.filter(|it| !it.has_varying_axis() && column.offsets().is_none());
            if let Some(field) =
                field.filter(|it| same_when_squeezed(&it.shape, column.row_shape()))
            {
                let shape = [&[column.rows()], &field.shape[..]].concat();
                column = column.reshaped(&shape)?;
            } else if &*key == "priority" {
                // A file's priorities include the epsilon, which writing would add a second time.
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
    fn with_whole_stacks(self, lane: usize, step: usize) -> Result<StepChunk> {
        let StepChunk { steps, cut } = self.source.read_for(lane, step..step + 1, self.schema)?;
        let mut last = self.fitted(steps)?;
        let own = &self.source.summary().schema;
        let has_stack =
            |it: &Leaf| own.field(&it.key).is_some_and(|own| own.stack == it.field.stack);
        // Our own files give whole stacks.
        if self.source.moment().is_some() && self.schema.observations().iter().all(has_stack) {
            return Ok(StepChunk { steps: last, cut });
        }
        let (scratch, mut writer) = self.scratch(1)?;
        let mut newest = Vec::new();
        let steps = (step + 1).saturating_sub(self.schema.stack())..step + 1;
        self.copy(lane, steps, &mut writer, 0, |ids| {
            newest = Vec::from_iter(ids.last().copied());
            Ok(())
        })?;
        let stacks = scratch.get(&newest)?;
        for key in self.schema.observations().iter().flat_map(|it| [it.key.clone(), it.next_key()])
        {
            last.insert(&key, stacks.column(&key)?.clone())?;
        }
        Ok(StepChunk { steps: last, cut })
    }

    /// A small ring. It codes nothing, which would cost time, and under JPEG lose detail twice.
    fn scratch(self, lanes: usize) -> Result<(Buffer, BaseWriter)> {
        let own = &self.source.summary().schema;
        let is_jpeg = |field: &Field| matches!(field.compression, Some(Codec::Jpeg { .. }));
        let schema = self.schema.with_each(|Leaf { key, field, .. }| {
            field.compression.filter(|_| is_jpeg(field) && own.field(key).is_some_and(is_jpeg))
        })?;
        let options = Buffer::options(&schema, lanes * (2 * self.schema.stack() + 2));
        let buffer = options.lanes(lanes).create(Location::Temporary)?;
        claim(&buffer, lanes).map(|writer| (buffer, writer))
    }

    fn progress(self, verb: &str, steps: usize) -> StepProgress {
        StepProgress::new(format!("{verb} {:?}", self.path), &self.source.summary().schema, steps)
    }
}

/// Takes `lanes` free lanes at once, for writes that wait for readers as long as they need.
fn claim(buffer: &Buffer, lanes: usize) -> Result<BaseWriter> {
    let mut writer = BaseWriter::new(&buffer.values, WantedLanes::Any(lanes), Duration::ZERO)?;
    writer.set_timeout(FOREVER);
    writer.appenders().for_each(|appender| appender.is_loading = true);
    Ok(writer)
}

fn cut(writer: &mut BaseWriter, env: usize) {
    writer.cut(&ChosenEnvs { rows: RowCount::One, pairs: &[(env, 0)] });
}
