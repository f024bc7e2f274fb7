//! What looking at buffers again and again tells: rates, returns over time, and who stands still.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::cli::buffers::observe;
use crate::cli::text;
use crate::{Buffer, Error, LaneStats, Location, QueueStats, Result, Stats, list_buffers};

/// A writer that has written nothing for so long has stalled.
const STALL: Duration = Duration::from_secs(3);
/// Mean returns that are remembered for the sparkline.
const HISTORY: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LaneState {
    /// A reader holds the rows that its writer needs.
    HeldUp,
    /// It is a queue's, and its writer waits for room.
    Full,
    Stalled,
    /// Its writer ended without closing it.
    Gone,
    Writing,
    /// Its writer has written nothing since the last look.
    Idle,
    Free,
}

#[derive(Serialize)]
pub(super) struct LaneSummary {
    #[serde(flatten)]
    pub stats: LaneStats,
    pub state: LaneState,
    pub steps_per_second: f64,
    #[serde(skip)]
    pub moved: Instant,
}

/// A buffer as it was last seen.
#[derive(Default, Serialize)]
pub(super) struct BufferSummary {
    pub name: String,
    /// Why it has no figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub capacity: usize,
    pub nbytes: usize,
    pub max_bytes: Option<u64>,
    pub ratios: BTreeMap<String, f64>,
    pub steps: u64,
    pub steps_written: u64,
    pub episodes: u64,
    pub samples: u64,
    /// The share of its rows that are in use, from 0 to 1. In a queue, of those not yet taken.
    pub fill: f64,
    pub steps_per_second: f64,
    pub samples_per_second: f64,
    pub mean_return: Option<f64>,
    pub is_rate_limited: bool,
    pub queue: Option<QueueStats>,
    pub lanes: Vec<LaneSummary>,
    #[serde(skip)]
    pub returns: VecDeque<f64>,
    #[serde(skip)]
    identity: u64,
}

impl BufferSummary {
    fn unseen(name: String, error: Option<String>) -> Self {
        Self { name, error, ..Self::default() }
    }

    fn of(buffer: &Buffer, before: Option<Self>, seconds: f64) -> Result<Self> {
        let Stats {
            capacity,
            nbytes,
            max_bytes,
            ratios,
            steps,
            steps_written,
            episodes,
            samples,
            mean_return,
            lanes,
            queue,
            ..
        } = buffer.stats()?;
        let identity = buffer.lanes.segment().header.identity;
        let before = before.filter(|it| it.error.is_none() && it.identity == identity);
        let rate =
            |now: u64, then: Option<u64>| now.saturating_sub(then.unwrap_or(now)) as f64 / seconds;
        let is_full = |at| queue.iter().any(|it| it.waiting_lanes.binary_search(&at).is_ok());
        let lanes = lanes.into_iter().enumerate().map(|(at, stats)| {
            let then = before.as_ref().and_then(|it| it.lanes.get(at));
            let steps_per_second = rate(stats.steps_written, then.map(|it| it.stats.steps_written));
            let still = then
                .filter(|it| steps_per_second == 0.0 && it.stats.writer_pid == stats.writer_pid);
            let moved = still.map_or_else(Instant::now, |it| it.moved);
            let state = match stats.writer_pid {
                None if !buffer.lanes.lane(at).was_left_claimed() => LaneState::Free,
                None => LaneState::Gone,
                Some(_) if stats.blocked_by_pid.is_some() => LaneState::HeldUp,
                Some(_) if is_full(at) => LaneState::Full,
                Some(_) if steps_per_second > 0.0 => LaneState::Writing,
                Some(_) if moved.elapsed() >= STALL => LaneState::Stalled,
                Some(_) => LaneState::Idle,
            };
            LaneSummary { stats, state, steps_per_second, moved }
        });
        let mut view = Self {
            fill: queue.as_ref().map_or_else(|| rows_in_use(buffer), |it| it.depth) as f64
                / capacity as f64,
            steps_per_second: rate(steps_written, before.as_ref().map(|it| it.steps_written)),
            samples_per_second: rate(samples, before.as_ref().map(|it| it.samples)),
            is_rate_limited: buffer.lanes.limits_writers(),
            lanes: lanes.collect(),
            capacity,
            nbytes,
            max_bytes,
            ratios,
            steps,
            steps_written,
            episodes,
            samples,
            mean_return,
            identity,
            queue,
            ..Self::unseen(text::name(buffer.location()), None)
        };
        let is_new = before.as_ref().is_none_or(|it| it.episodes != episodes);
        view.returns = before.map(|it| it.returns).unwrap_or_default();
        view.returns.extend(mean_return.filter(|it| is_new && it.is_finite()));
        view.returns.drain(..view.returns.len().saturating_sub(HISTORY));
        Ok(view)
    }
}

/// The rows of the steps held, with those of their first frames.
fn rows_in_use(buffer: &Buffer) -> u64 {
    let held = buffer.lanes.iter().map(|lane| lane.held()).filter(|it| it.first < it.end);
    held.map(|it| it.end - it.first.saturating_sub(buffer.lanes.depth()).max(it.start)).sum()
}

pub(super) struct Watcher {
    /// Empty for all named buffers, whichever those are at the time.
    chosen: Vec<Location>,
    looked: Instant,
    pub buffers: Vec<BufferSummary>,
}

impl Watcher {
    pub fn new(chosen: Vec<Location>) -> Self {
        Self { chosen, looked: Instant::now(), buffers: Vec::new() }
    }

    /// Attaches for a moment only, so that watching keeps no buffer in use or in memory.
    pub fn look(&mut self) -> Result<()> {
        let locations = match &self.chosen[..] {
            [] => list_buffers()?.into_iter().map(Location::Named).collect(),
            chosen => chosen.to_vec(),
        };
        let seconds = std::mem::replace(&mut self.looked, Instant::now()).elapsed().as_secs_f64();
        let mut before: HashMap<_, _> =
            self.buffers.drain(..).map(|it| (it.name.clone(), it)).collect();
        for location in locations {
            let name = text::name(&location);
            match observe(location)
                .and_then(|it| BufferSummary::of(&it, before.remove(&name), seconds))
            {
                Ok(view) => self.buffers.push(view),
                Err(Error::NotFound(_)) if self.chosen.is_empty() => {}
                Err(error) => {
                    self.buffers.push(BufferSummary::unseen(name, Some(error.to_string())))
                }
            }
        }
        Ok(())
    }
}
