//! The handle of a buffer: creating and attaching, its totals, updates, and moving its steps.
//!
//! It may use `segment`, `lane`, `values`, `write` and `sample`, and knows no file format. A
//! [`Buffer`] holds the process's view of the lanes and their values, and hands that to each writer
//! and sampler that it makes. Steps pass through those, and never through the handle.

mod episodes;
#[cfg(feature = "python")]
mod moving;
mod open;
mod stats;
mod update;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use open::{AttachOptions, CreateOptions};
pub(crate) use open::{differs, find_or_make};
pub use stats::{LaneStats, QueueStats, Stats};

use crate::lane::Lanes;
use crate::sample::{self, OutputColumn};
use crate::segment::{FOREVER, Segment, Wait};
use crate::values::Values;
use crate::write::{BaseWriter, WantedLanes};
use crate::{
    Autoreset, Batch, Error, Location, Result, SamplerOptions, Schema, Unit, VectorWriter, Writer,
};

/// A handle of a replay buffer. Clones, writers, samplers and leases all keep it open.
///
/// Nothing is removed when the last is dropped, unless it is [temporary](Location::Temporary) or
/// [owned](CreateOptions::owned): see [`remove`](crate::remove).
#[derive(Clone)]
pub struct Buffer {
    pub(crate) lanes: Arc<Lanes>,
    pub(crate) values: Arc<Values>,
    read_outputs: Arc<[OutputColumn]>,
    /// Where the steps have moved, if this handle or a clone of it moved them.
    successor: Arc<OnceLock<Self>>,
}

impl Buffer {
    /// Reads a segment's description. Its lanes then have to `begin` or be joined.
    fn new(segment: Segment) -> Result<Self> {
        let schema = Schema::from_json(segment.schema_json()).map_err(|_| segment.damaged())?;
        let lanes = Lanes::new(segment, schema)?;
        let (values, read_outputs) =
            (Values::new(lanes.clone())?, sample::of_read(&lanes.schema).into());
        Ok(Self { lanes, values, read_outputs, successor: Arc::default() })
    }

    pub(crate) fn from_segment(segment: Segment, is_observer: bool) -> Result<Self> {
        let buffer = Self::new(segment)?;
        buffer.lanes.join(is_observer).map(|()| buffer)
    }

    /// Begins to describe a buffer of `capacity` rows over all lanes.
    ///
    /// An episode's first observation takes a row, and so does each step.
    pub fn options(schema: &Schema, capacity: usize) -> CreateOptions {
        CreateOptions::new(schema, capacity)
    }

    /// Opens a buffer that exists. [`AttachOptions`] can wait for one.
    pub fn attach(location: impl Into<Location>) -> Result<Self> {
        AttachOptions::new().attach(location)
    }

    /// Goes on with the buffer that has the steps now, if an adapter has moved them to a new one.
    ///
    /// Until then a handle of the old buffer keeps its last counts, and fails with
    /// [`Error::Closed`] to read, write or draw. Steps keep their ids in a move.
    pub fn follow(&mut self) -> Result<()> {
        while self.lanes.segment().has_ended() {
            *self = self.successor.get().cloned().map_or_else(|| self.successor_by_name(), Ok)?;
        }
        Ok(())
    }

    fn successor_by_name(&self) -> Result<Self> {
        let (lineage, location) = (self.lanes.lineage()?, self.lanes.segment().resolved_location());
        match location.map(|it| AttachOptions::new().any_owner(true).attach(it)) {
            Some(Ok(found)) if found.lanes.lineage()?.branch() == lineage.branch() => Ok(found),
            None | Some(Ok(_) | Err(Error::NotFound(_))) => Err(Error::Closed(format!(
                "the steps of {} have moved to a buffer with more rows or other fields, and no \
                 name leads to it; give the buffer a name and keep that, or take a new handle",
                self.location()
            ))),
            Some(Err(error)) => Err(error),
        }
    }

    /// Its name or path.
    pub fn location(&self) -> &Location {
        self.lanes.location()
    }

    /// What its rows hold.
    pub fn schema(&self) -> &Schema {
        &self.lanes.schema
    }

    /// Rows over all lanes.
    pub fn capacity(&self) -> usize {
        self.lanes() * self.lanes.lane_capacity() as usize
    }

    /// How many lanes it has.
    pub fn lanes(&self) -> usize {
        self.lanes.count()
    }

    /// The memory, or disk, that it takes now. Only compressed and varying values make it grow.
    pub fn nbytes(&self) -> usize {
        self.values.nbytes() as usize
    }

    /// The bound on [`nbytes`](Self::nbytes) that it was created with.
    pub fn max_bytes(&self) -> Option<u64> {
        Some(self.lanes.segment().header.max_bytes).filter(|&bytes| bytes != 0)
    }

    /// The unit of its items, if it is a [queue](CreateOptions::queue).
    pub fn queue(&self) -> Option<Unit> {
        self.lanes.queue().map(|queue| queue.unit.into())
    }

    /// The steps held: those whose row, and every frame of whose `obs`, is still there.
    pub fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.census().steps_held as usize).sum()
    }

    /// Whether it holds no step.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All steps ever, those before a snapshot that it came from too.
    pub fn steps_written(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.census().steps_written).sum()
    }

    /// Waits until [`steps_written`](Self::steps_written) is at least `steps`.
    pub fn wait_for(&self, steps: u64, timeout: Duration) -> Result<()> {
        let (mut buffer, mut wait) = (self.clone(), Wait::new(timeout));
        loop {
            buffer.follow()?;
            let (written, location) = (buffer.steps_written(), self.location());
            if written >= steps {
                return Ok(());
            }
            buffer.lanes.segment().ensure_owner()?;
            wait.listen(buffer.lanes.data_bell(), || Error::Timeout(format!(
                "{written} of {steps} steps have been written to {location}; see that its collectors run"
            )))?;
        }
    }

    /// Drops every step held. Open episodes go on, and the default priority is 1 again.
    pub fn clear(&self) {
        self.lanes.iter().for_each(|lane| lane.clear());
        self.lanes.reset_default_priority();
    }

    /// Drops every step that these lanes hold. If none is left, the default priority is 1 again.
    pub fn clear_lanes(&self, lanes: impl IntoIterator<Item = usize>) -> Result<()> {
        let lanes = lanes.into_iter().map(|lane| Ok(self.lanes.checked_lane(lane)?.index));
        let lanes = lanes.collect::<Result<BTreeSet<_>>>()?;
        lanes.iter().for_each(|&lane| self.lanes.lane(lane).clear());
        if self.is_empty() {
            self.lanes.reset_default_priority();
        }
        Ok(())
    }

    /// Waits until every step written so far would survive a reboot, if the buffer is on a disk.
    pub fn flush(&self) -> Result<()> {
        self.lanes.flush(FOREVER)
    }

    /// Lets go of the buffer, as dropping does, and reports a failure to flush one that is on a disk.
    ///
    /// In the creator of an [owned](CreateOptions::owned) buffer, it ends the buffer for everyone.
    pub fn close(self) -> Result<()> {
        self.lanes.segment().end_if_owner();
        self.lanes.flush_if_kept(FOREVER)
    }

    /// Has `stepring gc` leave the buffer alone while no process has it open.
    pub fn keep(&self) {
        self.lanes.segment().control().kept.store(1, Relaxed);
    }

    /// Copies every step held, lane after lane, oldest first.
    ///
    /// Besides the fields it has `id`, `lane` and `priority` and, with episodes, `episode`, `step`
    /// and `has_next`.
    pub fn read(&self) -> Result<Batch> {
        sample::read(self.live_values()?, 0..self.lanes(), &self.read_outputs)
    }

    /// Like [`read`](Self::read), for one lane.
    pub fn read_lane(&self, lane: usize) -> Result<Batch> {
        let lane = self.lanes.checked_lane(lane)?.index;
        sample::read(self.live_values()?, lane..lane + 1, &self.read_outputs)
    }

    /// Like [`read`](Self::read), for one lane or all, with only `id` and these keys or groups of keys.
    pub fn read_fields(
        &self,
        lane: Option<usize>,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Batch> {
        let chosen = match lane {
            Some(lane) => self.lanes.checked_lane(lane)?.index..lane + 1,
            None => 0..self.lanes(),
        };
        sample::read(self.live_values()?, chosen, &self.outputs_under(keys)?)
    }

    /// The columns of `read` that lie under `keys`, and `id`.
    pub(crate) fn outputs_under(
        &self,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<OutputColumn>> {
        sample::narrowed(&self.read_outputs, &keys.into_iter().map(Into::into).collect::<Vec<_>>())
    }

    /// The steps with these ids, as [`read`](Self::read) shows them, and zeros for -1.
    ///
    /// Fails with [`Error::Gone`] if one is not held.
    pub fn get(&self, ids: &[i64]) -> Result<Batch> {
        sample::get(self.live_values()?, ids, &self.read_outputs)
    }

    /// Like [`get`](Self::get), with only `id` and these keys or groups of keys.
    pub fn get_fields(
        &self,
        ids: &[i64],
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Batch> {
        sample::get(self.live_values()?, ids, &self.outputs_under(keys)?)
    }

    /// [`get`](Self::get), or without ids [`read`](Self::read), as a cluster's shard answers them.
    #[cfg(feature = "python")]
    pub(crate) fn read_coded(&self, ids: Option<&[i64]>, shard: u16) -> Result<Batch> {
        let outputs = sample::left_coded(self.schema(), &self.read_outputs, shard);
        match ids {
            Some(ids) => sample::get(self.live_values()?, ids, &outputs),
            None => sample::read(self.live_values()?, 0..self.lanes(), &outputs),
        }
    }

    fn live_values(&self) -> Result<&Values> {
        self.lanes.segment().ensure_live().map(|()| &*self.values)
    }

    /// Claims the free lane that was written least.
    ///
    /// `timeout` bounds the wait for one, and each later wait for a reader or a rate limit.
    pub fn writer(&self, timeout: Duration) -> Result<Writer> {
        Ok(Writer { base: BaseWriter::new(&self.values, WantedLanes::Any(1), timeout)? })
    }

    /// Like [`writer`](Self::writer), for the given lane.
    pub fn lane_writer(&self, lane: usize, timeout: Duration) -> Result<Writer> {
        Ok(Writer { base: BaseWriter::new(&self.values, WantedLanes::Lane(lane), timeout)? })
    }

    /// Claims a lane for each of `envs` environments, or none.
    pub fn vector_writer(
        &self,
        envs: usize,
        autoreset: Autoreset,
        timeout: Duration,
    ) -> Result<VectorWriter> {
        let base = BaseWriter::new(&self.values, WantedLanes::Any(envs), timeout)?;
        Ok(VectorWriter::new(base, autoreset))
    }

    /// Begins to describe a sampler, by default of uniform transitions.
    pub fn sampler(&self) -> SamplerOptions {
        SamplerOptions::new(&self.values)
    }

    /// Draws `n` transitions uniformly. A [`sampler`](Self::sampler) that is kept is faster.
    pub fn sample(&self, n: usize) -> Result<Batch> {
        self.sampler().build()?.sample(n)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("location", self.location())
            .field("steps", &self.len())
            .field("capacity", &self.capacity())
            .field("lanes", &self.lanes())
            .finish_non_exhaustive()
    }
}
