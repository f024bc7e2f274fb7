//! What a buffer holds and who writes it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Buffer;
use crate::lane::{Finished, Lane, Owners, Queue};
use crate::schema::Leaf;
use crate::{Result, Schema};

/// A buffer's totals. Each lane's are of one moment.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Rows over all lanes.
    pub capacity: usize,
    /// The memory, or disk, that it takes now.
    pub nbytes: usize,
    /// The bound on that, if it has one.
    pub max_bytes: Option<u64>,
    /// For each compressed or varying field, the bytes that a value could take over those that one
    /// takes, from a sample of the steps held.
    pub ratios: BTreeMap<String, f64>,
    /// Steps held.
    pub steps: u64,
    /// Steps ever written.
    pub steps_written: u64,
    /// Episodes that have terminated or been truncated, ever.
    pub episodes: u64,
    /// Over the newest episodes of each lane: about 100 in all, and at least 4 a lane.
    pub mean_return: Option<f64>,
    /// In steps, over the same episodes.
    pub mean_length: Option<f64>,
    /// Items that samplers have drawn.
    pub samples: u64,
    /// None unless it is a queue.
    pub queue: Option<QueueStats>,
    /// The same for each lane.
    pub lanes: Vec<LaneStats>,
}

/// How full a queue is, and which side waits.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct QueueStats {
    /// Its items, as in `Sequences(20, stride=20)`.
    pub unit: String,
    /// Steps that are held, and that no consumer has been given yet.
    pub depth: u64,
    /// The same for each lane.
    pub lane_depths: Vec<u64>,
    /// Steps that consumers have passed over, since they could never be in an item.
    pub passed_over: u64,
    /// The lanes whose live writer has found no room, and still has none.
    pub waiting_lanes: Vec<usize>,
    /// Whether a sampler is waiting for items.
    pub sampler_waits: bool,
}

/// One lane's totals.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LaneStats {
    /// Steps held.
    pub steps: u64,
    /// Steps ever written.
    pub steps_written: u64,
    /// Episodes that have terminated or been truncated, ever.
    pub episodes: u64,
    /// Over its newest episodes. All elements of a reward count.
    pub mean_return: Option<f64>,
    /// In steps, over the same episodes.
    pub mean_length: Option<f64>,
    /// The process that writes it, by the id that it has in its own container.
    pub writer_pid: Option<u32>,
    /// The process whose lease or snapshot leaves the writer no room.
    pub blocked_by_pid: Option<u32>,
}

fn of_queue(queue: Queue<'_>, owners: &mut Owners) -> Result<QueueStats> {
    let (mut cursors, mut waiting_lanes) = (Vec::new(), Vec::new());
    let passed_over = queue.read(&mut cursors).passed_over;
    let lanes = || queue.lanes.iter().zip(cursors.iter().copied());
    for (lane, _) in lanes().filter(|&(lane, cursor)| queue.is_full(lane, cursor)) {
        waiting_lanes.extend(owners.has_writer(lane)?.then_some(lane.index));
    }
    let lane_depths: Vec<_> = lanes().map(|(lane, cursor)| queue.depth(lane, cursor)).collect();
    Ok(QueueStats {
        unit: queue.unit.to_string(),
        depth: lane_depths.iter().sum(),
        lane_depths,
        passed_over,
        waiting_lanes,
        sampler_waits: queue.has_waiting_sampler()?,
    })
}

fn mean(episodes: &[Finished], of: impl Fn(&Finished) -> f64) -> Option<f64> {
    (!episodes.is_empty()).then(|| episodes.iter().map(of).sum::<f64>() / episodes.len() as f64)
}

fn mean_return(schema: &Schema, episodes: &[Finished]) -> Option<f64> {
    mean(episodes, |episode| episode.total_reward).filter(|_| schema.has_reward())
}

fn of_lane(
    lane: Lane<'_>,
    blocked_by_pid: Option<u32>,
    owners: &mut Owners,
    all_recent: &mut Vec<Finished>,
) -> Result<LaneStats> {
    let (census, recent) = lane.census_with_finished();
    all_recent.extend(&recent);
    Ok(LaneStats {
        steps: census.steps_held,
        steps_written: census.steps_written,
        episodes: recent.last().map_or(0, |episode| episode.number),
        mean_return: mean_return(&lane.lanes.schema, &recent),
        mean_length: mean(&recent, |episode| episode.length as f64),
        writer_pid: owners.writer_pid(lane)?,
        blocked_by_pid,
    })
}

impl Buffer {
    fn ratio(&self, leaf: usize) -> Option<(String, f64)> {
        let Leaf { key, field, .. } = &self.schema().leaves()[leaf];
        let raw = field.entry_bytes() * field.max_length.unwrap_or(1);
        let mean = self.values.mean_heap_bytes(leaf, 0..self.lanes())?;
        Some((key.to_string(), raw as f64 / mean.max(1.0)))
    }

    /// Counts, recent returns and writers.
    pub fn stats(&self) -> Result<Stats> {
        self.lanes.segment().ensure_live()?;
        let (mut recent, mut owners) = (Vec::new(), Owners::default());
        let lanes = self.lanes.iter().zip(self.lanes.obstructing_pids()?);
        let lanes = lanes.map(|(lane, pid)| of_lane(lane, pid, &mut owners, &mut recent));
        let lanes = lanes.collect::<Result<Vec<_>>>()?;
        Ok(Stats {
            capacity: self.capacity(),
            nbytes: self.nbytes(),
            max_bytes: self.max_bytes(),
            ratios: self.values.heap_leaves().filter_map(|leaf| self.ratio(leaf)).collect(),
            steps: lanes.iter().map(|lane| lane.steps).sum(),
            steps_written: lanes.iter().map(|lane| lane.steps_written).sum(),
            episodes: lanes.iter().map(|lane| lane.episodes).sum(),
            mean_return: mean_return(self.schema(), &recent),
            mean_length: mean(&recent, |episode| episode.length as f64),
            samples: self.lanes.drawn(),
            queue: self.lanes.queue().map(|queue| of_queue(queue, &mut owners)).transpose()?,
            lanes,
        })
    }
}
