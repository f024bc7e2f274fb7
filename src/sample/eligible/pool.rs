//! The items that a sampler can draw from, over all of its lanes.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::filter::{Exclusion, ItemFilter};
use super::index::{ItemChange, ItemIndex};
use super::rule::Rule;
use super::selection::Selection;
use super::view::{LaneView, Pick, Scope};
use crate::error::{bail, ensure};
use crate::lane::{Copied, HeldRows, Lanes, Owners};
use crate::segment::prefetch;
use crate::values::Values;
use crate::{Error, Order, Result, SamplerOptions, Unit};

const LANES_AHEAD: usize = 16;

pub(crate) struct ItemPool {
    pub lanes: Arc<Lanes>,
    pub values: Arc<Values>,
    pub unit: Unit,
    pub rule: Rule,
    /// One for each of the sampler's lanes, in rising order.
    pub views: Vec<LaneView>,
    /// One for each view, but empty until the first [`Self::refresh`].
    pub indexes: Vec<ItemIndex>,
    pub filter: ItemFilter,
    pub selection: Option<Arc<Selection>>,
    /// Whether the last choice found too few items.
    pub is_short: bool,
    /// The most steps of a lane that are ever visible.
    room: u64,
    scope: Scope,
    /// The lanes of `views`, which a shortage shares to count their steps when it is shown.
    chosen_lanes: Arc<[usize]>,
    /// The number of the current draw, never 0.
    draw: u32,
    /// When a draw next looks for dead writers.
    next_probe: Instant,
}

impl ItemPool {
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
        Ok(Self {
            views: chosen.iter().copied().map(LaneView::new).collect(),
            indexes: Vec::new(),
            filter: ItemFilter::new(options, chosen.len())?,
            selection: Selection::new(options)?.map(Arc::new),
            chosen_lanes: chosen.into(),
            next_probe: Instant::now(),
            draw: 0,
            is_short: false,
            room,
            lanes,
            values: options.source.clone(),
            unit: options.unit.clone(),
            rule,
            scope,
        })
    }

    /// There are never more eligible items than this.
    pub fn most_items(&self) -> u64 {
        self.views.len() as u64 * self.rule.most_items(&self.lanes, self.room)
    }

    /// How often the filter lets an item that is in view still be drawn.
    #[inline]
    pub fn draws_left(&self, pick: Pick) -> u32 {
        if self.filter.has_barred_steps() && self.has_barred_step(pick) {
            return 0;
        }
        self.filter.draws_left(&self.views[pick.view as usize], pick.row)
    }

    fn has_barred_step(&self, Pick { view, row }: Pick) -> bool {
        let bars = |rows| self.filter.bars(&self.views, view, rows);
        let rows = self.rule.rows_of(&self.lanes, &self.views[view as usize], row);
        bars(rows.clone())
            && match &self.unit {
                Unit::Windows(unit) => unit.rows_shown(row, rows).any(|row| bars(row..row + 1)),
                _ => true,
            }
    }

    /// The items with these ranks in a view's index that may be drawn. It leaps over runs of barred
    /// steps, which a Fifo would otherwise go through at every draw.
    pub fn allowed(&self, view: u32, mut ranks: Range<u64>) -> impl Iterator<Item = Pick> {
        let index = &self.indexes[view as usize];
        std::iter::from_fn(move || {
            loop {
                let pick = Pick { view, row: index.row(ranks.next()?) };
                if self.draws_left(pick) > 0 {
                    return Some(pick);
                }
                let next = self.filter.past_barred(&self.views, view, pick.row);
                ranks.start = ranks.start.max(index.below(next));
            }
        })
    }

    /// The rows that each of the sampler's lanes holds now, whatever the views show.
    pub fn held_rows(&self) -> Vec<HeldRows> {
        self.views.iter().map(|view| view.lane(&self.lanes).held()).collect()
    }

    /// Sets what staleness counts from, and says whether steps that were left out are fresh again.
    /// The caller then has the pool [forget its items](Self::forget_items).
    pub fn set_policy_version(&mut self, version: i64) -> bool {
        self.next_draw();
        self.views.iter_mut().for_each(|view| view.refresh(&self.lanes, &self.scope, self.draw));
        let staleness = self.filter.staleness.as_mut();
        staleness.is_some_and(|it| it.set_version(&self.values, &self.views, version))
    }

    /// Makes the next refresh find every item anew.
    pub fn forget_items(&mut self) {
        self.views.iter_mut().for_each(|view| *view = LaneView::new(view.lane as usize));
        self.indexes.clear();
        self.filter.forget_views();
    }

    /// Fails while a lane shows the end of an episode that was asked for and did not fit in it.
    #[inline]
    pub fn check_episodes_fit(&self) -> Result<()> {
        let Rule::Episodes { max_length: Some(most), .. } = self.rule else { return Ok(()) };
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

    /// Starts a draw, and now and then ends the episodes of dead writers.
    pub fn begin_draw(&mut self) -> Result<()> {
        self.lanes.segment().ensure_live()?;
        self.next_draw();
        if self.rule.gains_from_cuts() && Instant::now() >= self.next_probe {
            self.cut_abandoned()?;
        }
        Ok(())
    }

    /// Cuts the episodes of dead writers, and says whether that may have completed an item.
    pub fn cut_abandoned(&mut self) -> Result<bool> {
        // It costs a system call for each writer, so draws that succeed do it only now and then.
        self.next_probe = Instant::now() + Duration::from_millis(20 + self.views.len() as u64);
        // A queue's consumers pass over an unfinished episode only once it is cut.
        let passes_over = self.scope.counts
            && self.lanes.queue().is_some_and(|it| it.unit.steps_undecided(1) > 0);
        let views = if self.rule.gains_from_cuts() || passes_over { &self.views[..] } else { &[] };
        let mut owners = Owners::default();
        views.iter().try_fold(false, |any, view| {
            Ok(owners.cut_if_abandoned(view.lane(&self.lanes))? || any)
        })
    }

    /// Whether every view shows all of its lane's held rows, and so can be refreshed on its own.
    pub fn has_whole_views(&self) -> bool {
        self.scope.is_whole() && self.filter.staleness.is_none()
    }

    /// Refreshes only the views of `picks`, which is cheaper when there are many lanes.
    pub fn refresh_picked(&mut self, picks: &[Pick]) {
        let is_all = self.views.len() == self.lanes.count();
        for &Pick { view, .. } in picks {
            let own = &self.views[view as usize];
            self.lanes.lane(if is_all { view } else { own.lane } as usize).prefetch();
            prefetch(own);
        }
        for pick in picks {
            self.views[pick.view as usize].refresh(&self.lanes, &self.scope, self.draw);
        }
    }

    pub fn refresh_views(&mut self) {
        self.views.iter_mut().for_each(|view| view.refresh(&self.lanes, &self.scope, self.draw));
        self.filter.narrow(&self.values, &mut self.views);
        self.filter.follow_disabled(&self.lanes, &self.views, self.draw);
    }

    /// Refreshes views and indexes, reports what changed, and counts the items, holes included.
    pub fn refresh(&mut self, mut report: impl FnMut(ItemChange)) -> u64 {
        self.refresh_views();
        self.indexes.resize_with(self.views.len(), || ItemIndex::new(&self.rule));
        let anchors = (&self.rule, self.selection.as_deref());
        for (view, visible) in (0..).zip(&self.views) {
            // After a vector step every lane has a new row, and each is a cache miss.
            if let Some(later) = self.views.get(view as usize + LANES_AHEAD) {
                self.lanes.prefetch_metadata(later.held.slot(later.end.saturating_sub(1)));
                self.indexes[view as usize + LANES_AHEAD].prefetch();
            }
            let index = &mut self.indexes[view as usize];
            index.refresh(&self.lanes, anchors, visible, |entered, row, count| {
                report(ItemChange { entered, first: Pick { view, row }, count });
            });
        }
        for first in std::mem::take(&mut self.filter.changed) {
            if !self.indexes[first.view as usize].has_dropped(first.row) {
                report(ItemChange { entered: true, first, count: 1 });
            }
        }
        if !self.filter.changed_steps.is_empty() {
            self.report_changed_steps(&mut report);
        }
        self.indexes.iter().map(ItemIndex::len).sum()
    }

    /// Reports each item that may contain a step of which the filter has changed its mind, once.
    fn report_changed_steps(&mut self, report: &mut dyn FnMut(ItemChange)) {
        let mut changed = std::mem::take(&mut self.filter.changed_steps);
        for (view, rows) in &mut changed {
            *rows = self.rule.anchors_near(&self.lanes, &self.views[*view as usize], rows.clone());
        }
        changed.sort_unstable_by_key(|(view, rows)| (*view, rows.start));
        let mut reached = (0, 0);
        for (view, rows) in changed {
            let start = (view, rows.start).max(reached).1;
            let runs = self.indexes[view as usize].runs_from(start);
            for (row, count) in runs.take_while(|&(row, _)| row < rows.end) {
                let count = count.min((rows.end - row).div_ceil(self.rule.stride()));
                report(ItemChange { entered: true, first: Pick { view, row }, count });
            }
            reached = reached.max((view, rows.end));
        }
    }

    /// Every item in the indexes, lane after lane, as if it had just entered.
    pub fn all_items(&self) -> impl Iterator<Item = ItemChange> {
        (0..).zip(&self.indexes).flat_map(|(view, index)| {
            let runs = index.runs_from(0).map(move |(row, count)| (Pick { view, row }, count));
            runs.map(|(first, count)| ItemChange { entered: true, first, count })
        })
    }

    /// Whether no writer has overwritten a row of a view since this draw refreshed it.
    pub fn is_intact(&self) -> bool {
        let copied = Copied::now();
        let current = self.views.iter().filter(|view| view.draw == self.draw && view.rows() > 0);
        current.into_iter().all(|view| view.lane(&self.lanes).was_intact(view.held.start, copied))
    }

    /// The error for `found` items where `wanted` were. `because` is the order's own reason, if any.
    /// A wait makes one at every try, so nothing is counted or worded until it is shown.
    #[cold]
    pub fn shortage(&self, wanted: usize, found: u64, because: Option<Exclusion>) -> Error {
        let (lanes, chosen, rule) = (self.lanes.clone(), self.chosen_lanes.clone(), self.rule);
        let (Scope { newest, skip_newest, .. }, stale) =
            (self.scope, self.filter.reason_for_narrowing());
        let stale = stale.filter(|_| !matches!(because, Some(Exclusion::Stale { .. })));
        let selection = self.selection.clone();
        let disabled =
            !self.filter.disabled.is_empty() && !matches!(because, Some(Exclusion::Disabled));
        Error::shortage(wanted, found, move || {
            let held: u64 = chosen.iter().map(|&lane| lanes.lane(lane).census().steps_held).sum();
            let mut reasons = Vec::from_iter(because.filter(|_| held > 0).map(|it| it.to_string()));
            if held > found {
                reasons.extend(disabled.then(|| Exclusion::Disabled.to_string()));
                reasons.extend(selection.iter().flat_map(|it| it.explain()));
                reasons.extend(rule.explain(&lanes));
                reasons.extend(newest.map(|n| format!("only a lane's newest {n} steps count")));
                let skipped = (skip_newest > 0).then_some(skip_newest);
                reasons.extend(skipped.map(|n| format!("a lane's newest {n} are skipped")));
                reasons.extend(stale.map(|it| it.to_string()));
            }
            let why = if reasons.is_empty() {
                String::new()
            } else {
                format!(" ({})", reasons.join("; "))
            };
            format!(
                "{found} items are eligible for a batch of {wanted}, among {held} steps held in \
                 {}{why}; write more, or give a timeout that is long enough to wait for it",
                lanes.location()
            )
        })
        .awaiting(Some(self.lanes.clone()))
    }
}
