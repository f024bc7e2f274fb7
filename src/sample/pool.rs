//! The items that a sampler can draw from, over all of its lanes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::SamplerOptions;
use super::index::{Change, Index};
use super::rule::Rule;
use super::staleness::Staleness;
use super::view::{Scope, View};
use crate::error::{bail, ensure};
use crate::lane::{Copied, Lanes, Owners};
use crate::segment::prefetch;
use crate::values::Values;
use crate::{Error, Order, Result};

/// A chosen item: its anchor, and the position of its lane's view.
#[derive(Clone, Copy, Default)]
pub(super) struct Pick {
    pub view: u32,
    pub row: u64,
}

pub(super) struct Pool {
    pub lanes: Arc<Lanes>,
    pub values: Arc<Values>,
    pub rule: Rule,
    /// By rising lane.
    pub views: Vec<View>,
    /// Empty until an order asks for them.
    pub indexes: Vec<Index>,
    pub staleness: Option<Staleness>,
    /// Whether the last choice found too few items.
    pub is_short: bool,
    /// The most steps of a lane that are ever visible.
    room: u64,
    scope: Scope,
    draw: u32,
    next_probe: Instant,
}

impl Pool {
    pub fn new(options: &SamplerOptions, rule: Rule) -> Result<Self> {
        let lanes = options.source.lanes.clone();
        let mut chosen = options.lanes.clone().unwrap_or_else(|| (0..lanes.count()).collect());
        chosen.sort_unstable();
        chosen.dedup();
        lanes.checked_lane(chosen.last().copied().unwrap_or(0))?;
        ensure!(!chosen.is_empty(), Schema, "lanes is empty; name a lane, or leave it out for all");
        let scope = Scope {
            newest: options.newest.map(|steps| steps as u64),
            skip_newest: options.skip_newest as u64,
            counts: matches!(options.order, Order::Fifo(_)),
        };
        let most = lanes.lane_capacity() - u64::from(lanes.schema.has_episodes());
        let room =
            scope.newest.map_or(most, |newest| newest.min(most)).saturating_sub(scope.skip_newest);
        ensure!(
            room > 0,
            Schema,
            "newest and skip_newest leave none of the {most} steps of a lane"
        );
        rule.check_fit(&lanes, room)?;
        let staleness = options.max_staleness.as_ref();
        let staleness = staleness.map(|(key, lag)| Staleness::new(&lanes, key, *lag, chosen.len()));
        Ok(Self {
            views: chosen.into_iter().map(View::new).collect(),
            indexes: Vec::new(),
            staleness: staleness.transpose()?,
            next_probe: Instant::now(),
            draw: 0,
            is_short: false,
            room,
            lanes,
            values: options.source.clone(),
            rule,
            scope,
        })
    }

    /// There are never more eligible items than this.
    pub fn most_items(&self) -> u64 {
        self.views.len() as u64 * self.rule.most_items(&self.lanes, self.room)
    }

    /// The slot of an item that is in view.
    #[inline]
    pub fn slot(&self, pick: Pick) -> u32 {
        self.views[pick.view as usize].held.slot(pick.row)
    }

    /// Sets what staleness counts from, and says whether steps that were left out are fresh again.
    /// The caller then has the pool [forget its items](Self::forget_items).
    pub fn set_policy_version(&mut self, version: i64) -> bool {
        self.next_draw();
        self.views.iter_mut().for_each(|view| view.refresh(&self.lanes, &self.scope, self.draw));
        self.staleness.as_mut().is_some_and(|it| it.set_version(&self.values, &self.views, version))
    }

    /// Makes the next refresh find every item anew.
    pub fn forget_items(&mut self) {
        self.views.iter_mut().for_each(|view| *view = View::new(view.lane as usize));
        self.indexes.clear();
    }

    /// Fails while a lane shows the end of an episode that was asked for and did not fit in it.
    #[inline]
    pub fn check_episodes_fit(&self) -> Result<()> {
        let Rule::Episodes { max_length: Some(most) } = self.rule else { return Ok(()) };
        for (index, view) in self.indexes.iter().zip(&self.views) {
            if let Some((_, steps)) = index.outgrown.filter(|&(row, _)| row >= view.first) {
                let room = self.lanes.lane_capacity() - 1;
                bail!(
                    Schema,
                    "max_length={most} asks for an episode of {steps} steps, but a lane of {} \
                     holds only {room}; raise the capacity, or set max_length={room} to leave \
                     such episodes out",
                    self.lanes.location()
                );
            }
        }
        Ok(())
    }

    /// Starts a draw. Each lane's counters are read at most once in it, so that items already
    /// chosen stay valid.
    pub fn next_draw(&mut self) {
        self.draw = self.draw.wrapping_add(1).max(1);
    }

    pub fn begin_draw(&mut self) -> Result<()> {
        self.next_draw();
        if self.rule.minds_cuts() && Instant::now() >= self.next_probe {
            self.cut_abandoned()?;
        }
        Ok(())
    }

    /// Cuts the episodes of dead writers, and says whether that may have completed an item.
    pub fn cut_abandoned(&mut self) -> Result<bool> {
        // It costs a system call for each writer, so draws that succeed do it only now and then.
        self.next_probe = Instant::now() + Duration::from_millis(20 + self.views.len() as u64);
        let views = if self.rule.minds_cuts() { &self.views[..] } else { &[] };
        let mut owners = Owners::default();
        views.iter().try_fold(false, |any, view| {
            Ok(owners.cut_if_abandoned(view.lane(&self.lanes))? || any)
        })
    }

    /// Whether a view can be refreshed on its own, and reaches as far as its lane's capacity.
    pub fn has_whole_views(&self) -> bool {
        self.scope.is_whole() && self.staleness.is_none()
    }

    /// Refreshes only the views of `picks`, among many.
    pub fn refresh_picked(&mut self, picks: &[Pick]) {
        let is_all = self.views.len() == self.lanes.count();
        for &Pick { view, .. } in picks {
            let own = &self.views[view as usize];
            self.lanes.lane(if is_all { view } else { own.lane } as usize).prefetch();
            // It lies across two cache lines.
            [own, self.views.get(view as usize + 1).unwrap_or(own)].into_iter().for_each(prefetch);
        }
        for pick in picks {
            self.views[pick.view as usize].refresh(&self.lanes, &self.scope, self.draw);
        }
    }

    pub fn refresh_views(&mut self) {
        self.views.iter_mut().for_each(|view| view.refresh(&self.lanes, &self.scope, self.draw));
        if let Some(staleness) = &mut self.staleness {
            staleness.apply(&self.values, &mut self.views);
        }
    }

    /// Refreshes views and indexes, and counts the eligible items.
    pub fn refresh(&mut self, mut report: impl FnMut(Change)) -> u64 {
        self.refresh_views();
        self.indexes.resize_with(self.views.len(), || Index::new(&self.rule));
        let indexes = self.indexes.iter_mut().zip(&self.views);
        indexes.fold(0, |items, (index, view)| {
            index.refresh(&self.lanes, &self.rule, view, &mut report);
            items + index.len()
        })
    }

    /// Whether no writer has run into a view since it was refreshed.
    pub fn is_intact(&self) -> bool {
        let copied = Copied::now();
        let current = self.views.iter().filter(|view| view.draw == self.draw && view.rows() > 0);
        current.into_iter().all(|view| view.lane(&self.lanes).was_intact(view.held.start, copied))
    }

    /// The error for `found` items where `wanted` were. `because` is the order's own reason, if any.
    #[cold]
    pub fn shortage(&self, wanted: usize, found: u64, because: &str) -> Error {
        let held: u64 =
            self.views.iter().map(|view| view.lane(&self.lanes).census().steps_held).sum();
        let mut reasons = Vec::new();
        reasons.extend((held > 0 && !because.is_empty()).then(|| because.to_owned()));
        if held > found {
            reasons.extend(self.rule.explain(&self.lanes));
            let Scope { newest, skip_newest, .. } = self.scope;
            reasons.extend(newest.map(|steps| format!("only a lane's newest {steps} steps count")));
            reasons.extend(
                (skip_newest > 0).then(|| format!("a lane's newest {skip_newest} are skipped")),
            );
            reasons.extend(self.staleness.as_ref().and_then(Staleness::explain));
        }
        let why =
            if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
        Error::NotEnoughData(format!(
            "{found} items are eligible for a batch of {wanted}, among {held} steps held in {}{why}; \
             write more, or wait for it by giving a timeout",
            self.lanes.location()
        ))
    }
}

/// Finds the lane of an item by its number over all lanes.
pub(super) struct Shares {
    /// The items up to and including each lane.
    ends: Vec<u64>,
}

impl Shares {
    pub fn new(counts: impl Iterator<Item = u64>) -> Self {
        let running = counts.scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        Self { ends: running.collect() }
    }

    /// The position of the lane, and the item's number in it.
    #[inline]
    pub fn locate(&self, item: u64) -> (usize, u64) {
        let view = self.ends.partition_point(|&end| end <= item);
        (view, item - view.checked_sub(1).map_or(0, |before| self.ends[before]))
    }
}
