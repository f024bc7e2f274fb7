//! Waiting, before a call's first row, until a queue has room for all of its rows.
//!
//! So a call that times out has written nothing and has cut no episode. The rows that begin an
//! episode count only with its first step, which commits them.

use std::ops::Range;

use smallvec::SmallVec;

use super::check::CallValues;
use super::claim::ClaimedLanes;
use super::lane_writer::{EpisodeState, LaneWriter, lead_rows};
use crate::error::ensure;
use crate::host::Checkpoints;
use crate::lane::{Flags, Lanes};
use crate::schema::{Leaf, Role};
use crate::segment::{Locks, Wait};
use crate::values::{HeapDemand, Values};
use crate::{Error, Result};

/// The whole transitions that a call writes into one lane.
struct LaneCall<'c, 'p, 'a> {
    call: &'c CallValues<'p, 'a>,
    first: usize,
    /// For each, the rows that begin an episode before it: 0 if it goes on with one.
    leads: SmallVec<[u16; 8]>,
    /// The lane's rows that all of them take.
    rows: u64,
}

impl ClaimedLanes {
    /// Waits until each of these envs that has an open episode may commit a step.
    #[inline]
    pub fn wait_to_step(&mut self, pairs: &[(usize, usize)], wait: &mut Wait) -> Result<()> {
        for &(env, _) in if self.lanes.queue().is_some() { pairs } else { &[] } {
            let writer = &mut self.writers[env];
            if writer.state == EpisodeState::Open {
                writer.appender.wait_for_consumers(&self.lanes, 1, false, wait)?;
            }
        }
        Ok(())
    }

    /// Waits until each env's lane has room for its rows of `call`, which are whole transitions.
    #[inline]
    pub fn wait_to_add(
        &mut self,
        call: &CallValues<'_, '_>,
        envs: impl Iterator<Item = (usize, Range<usize>)>,
    ) -> Result<()> {
        if self.lanes.queue().is_none() {
            return Ok(());
        }
        let mut wait = Wait::new(self.timeout);
        for (env, rows) in envs {
            let writer = &mut self.writers[env];
            if !writer.appender.is_loading {
                let call = LaneCall::new(&self.values, writer, call, rows)?;
                writer.wait_for_room(&self.values, &self.locks, &call, &mut wait)?;
            }
        }
        Ok(())
    }
}

impl<'c, 'p, 'a> LaneCall<'c, 'p, 'a> {
    /// Fails if the rows are more than a lane holds.
    fn new(
        values: &Values,
        writer: &LaneWriter,
        call: &'c CallValues<'p, 'a>,
        given: Range<usize>,
    ) -> Result<Self> {
        let (lanes, first) = (&*values.lanes, given.start);
        let (mut leads, mut rows, mut checkpoints) = (SmallVec::new(), 0, Checkpoints::new());
        let compared = lanes.schema.observations().iter().map(|leaf| leaf.width).sum();
        for row in given.clone() {
            let obs = |leaf| call.obs(leaf, row);
            let goes_on = match row == first {
                true => {
                    writer.is_at(values, obs)
                        && call.labels(row).is_none_or(|labels| writer.may_continue(&labels))
                }
                false => follows_row_before(lanes, call, row),
            };
            let lead = if goes_on { 0 } else { lead_rows(lanes, obs) };
            rows += lead + 1;
            ensure!(
                rows <= lanes.lane_capacity(),
                Schema,
                "{} rows{} could never fit in the queue {}, whose lanes hold {} each; write fewer \
                 at once, or create the queue larger or with fewer lanes",
                given.len(),
                if lanes.schema.has_episodes() { " and their first observations" } else { "" },
                lanes.location(),
                lanes.lane_capacity()
            );
            leads.push(lead as u16);
            checkpoints.after(compared)?;
        }
        Ok(Self { call, first, leads, rows })
    }

    /// Each row of the call, with the rows that lead into it.
    fn each(&self) -> impl Iterator<Item = (usize, u64)> {
        (self.first..).zip(self.leads.iter().map(|&lead| lead.into()))
    }
}

impl LaneWriter {
    fn wait_for_room(
        &mut self,
        values: &Values,
        locks: &Locks,
        call: &LaneCall<'_, '_, '_>,
        wait: &mut Wait,
    ) -> Result<()> {
        let cuts = call.leads[0] > 0 && self.state == EpisodeState::Open;
        let demand = self.heap_demand(values, call)?;
        match self.reserve_call(values, locks, call, demand, wait) {
            // Consumers cannot pass over an open episode, and this call would cut it anyway.
            Err(Error::Schema(_)) if cuts => {
                self.cut(&values.lanes);
                self.reserve_call(values, locks, call, demand, wait)
            }
            reserved => reserved,
        }
    }

    /// Waits for the consumers, and for the readers that have pinned what the call overwrites.
    fn reserve_call(
        &mut self,
        values: &Values,
        locks: &Locks,
        call: &LaneCall<'_, '_, '_>,
        demand: Option<HeapDemand>,
        wait: &mut Wait,
    ) -> Result<()> {
        let (lanes, appender, begins) = (&*values.lanes, &mut self.appender, call.leads[0] > 0);
        appender.wait_for_consumers(lanes, call.rows, begins, wait)?;
        if let Some(freed) = appender.reserve_many(lanes, locks, call.rows, begins, wait)? {
            values.read_ahead(lanes.lane(appender.lane), freed);
        }
        let heap = self.heap.as_mut().zip(demand);
        heap.map_or(Ok(()), |(heap, all)| heap.reserve_all(values, appender, locks, all, wait))
    }

    /// What the call takes of a heap under `max_bytes`. Any other heap grows, and needs no wait.
    fn heap_demand(
        &self,
        values: &Values,
        lane_call: &LaneCall<'_, '_, '_>,
    ) -> Result<Option<HeapDemand>> {
        let is_bounded = values.lanes.segment().header.max_bytes != 0;
        let Some(heap) = self.heap.as_ref().filter(|_| is_bounded) else { return Ok(None) };
        let call = lane_call.call;
        let pieces = lane_call.each().flat_map(|(row, lead)| {
            let first =
                (lead > 0).then(|| heap.bytes_for(values, lead, |at| call.obs_bytes(at, row)));
            first.into_iter().chain([heap.bytes_for(values, 1, |at| call.stored(at, row).len())])
        });
        let stored = |at: usize| {
            let leaf = &values.lanes.schema.leaves()[at];
            lane_call.each().flat_map(move |(row, lead)| {
                let first = (lead > 0 && leaf.role == Role::Obs).then(|| call.obs(at, row));
                first.into_iter().chain([call.stored(at, row)]).map(|it| leaf.newest_frame(it))
            })
        };
        HeapDemand::new(values, pieces, stored).map(Some)
    }
}

/// Whether `row` goes on with the episode of the call's row before it.
fn follows_row_before(lanes: &Lanes, call: &CallValues<'_, '_>, row: usize) -> bool {
    let follows = |(at, leaf): (usize, &Leaf)| {
        let (obs, last) = (call.obs(at, row), call.stored(at, row - 1));
        match obs.len().saturating_sub(last.len()) {
            _ if leaf.field.varies() => obs == last,
            0 => last.ends_with(obs),
            // Only `obs` is a whole stack, so its older frames are those of the `obs` before it.
            older => obs.ends_with(last) && call.obs(at, row - 1).ends_with(&obs[..older]),
        }
    };
    let labels = || call.labels(row).zip(call.labels(row - 1));
    !lanes.schema.has_episodes()
        || !call.flags(row - 1).intersects(Flags::ENDED | Flags::NO_NEXT)
            && labels().is_none_or(|(own, before)| own.may_follow(&before))
            && lanes.schema.observations().iter().enumerate().all(follows)
}
