//! What a buffer holds and who writes it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Buffer;
use crate::lane::{Finished, Lane, Owners};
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
    /// The same for each lane.
    pub lanes: Vec<LaneStats>,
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
            lanes,
        })
    }
}
