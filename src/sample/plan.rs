//! The second stage of a draw: planning which slots the chosen items are made of.
//!
//! Rows may be overwritten while they are planned. The plan is then wrong but within bounds, and
//! `validate` rejects it.

use std::ops::Range;

use super::eligible::{ItemPool, LaneView, Pick, Rule, SequenceRule, TransitionRule};
use crate::batch::memory;
use crate::error::ensure;
use crate::lane::{Flags, Lanes, NO_SLOT};
use crate::schema::limits;
use crate::values::Access;
use crate::{Result, Unit, host};

/// An id and two slots for each position of a batch, which is a step, a closing row or padding.
#[derive(Clone, Default)]
pub(super) struct StepList {
    /// -1 for closing rows and padding.
    pub ids: Vec<i64>,
    /// The step's own slot, which has its `next_obs` too.
    pub step: Vec<u32>,
    /// The slot of the newest frame of `obs`. A closing row has only this.
    pub obs: Vec<u32>,
}

impl StepList {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.step.clear();
        self.obs.clear();
    }

    /// Makes room for `more` positions.
    #[inline]
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        memory::reserve(&mut self.ids, more)?;
        memory::reserve(&mut self.step, more)?;
        memory::reserve(&mut self.obs, more)
    }

    /// Adds the step at `row`.
    #[inline]
    pub fn push_step(&mut self, lanes: &Lanes, view: &LaneView, row: u64) {
        self.ids.push(lanes.ids().of(view.lane as usize, row));
        self.step.push(view.held.slot(row));
        self.obs.push(view.held.slot(row_of_obs(lanes, row)));
    }

    /// Adds consecutive steps of one episode.
    #[inline]
    pub fn push_steps(&mut self, lanes: &Lanes, view: &LaneView, rows: Range<u64>) {
        let (ids, lane, count) = (lanes.ids(), view.lane as usize, rows.end - rows.start);
        self.ids.extend(rows.clone().map(|row| ids.of(lane, row)));
        let before = row_of_obs(lanes, rows.start);
        for (list, first) in [(&mut self.step, rows.start), (&mut self.obs, before)] {
            view.held.slots(first, count).into_iter().for_each(|slots| list.extend(slots));
        }
    }

    #[inline]
    fn positions_mut(&mut self) -> impl Iterator<Item = (&mut i64, &mut u32, &mut u32)> {
        let lists = self.ids.iter_mut().zip(&mut self.step).zip(&mut self.obs);
        lists.map(|((id, step), obs)| (id, step, obs))
    }

    /// Fills the list with one step for each pick.
    #[inline]
    fn set(&mut self, pool: &ItemPool, picks: impl ExactSizeIterator<Item = Pick>) -> Result<()> {
        self.reserve(picks.len().saturating_sub(self.ids.len()))?;
        self.pad_to(picks.len());
        let (ids, views) = (pool.lanes.ids(), &pool.views[..]);
        for ((id, step, obs), Pick { view, row }) in self.positions_mut().zip(picks) {
            let view = &views[view as usize];
            let slot = view.held.slot(row);
            (*id, *step, *obs) = (ids.of(view.lane as usize, row), slot, view.held.before(slot));
        }
        Ok(())
    }

    /// Adds the closing row that follows the step at `row`.
    fn push_closing_row(&mut self, view: &LaneView, row: u64) {
        self.obs.push(view.held.slot(row));
        self.pad_to(self.obs.len());
    }

    pub fn pad_to(&mut self, len: usize) {
        self.ids.resize(len, -1);
        self.step.resize(len, NO_SLOT);
        self.obs.resize(len, NO_SLOT);
    }
}

#[derive(Clone, Default)]
pub(super) struct Plan {
    /// The items that `choose` gave. A read by lane or by id has none.
    pub picks: Vec<Pick>,
    pub items: usize,
    /// Positions in an item, if items have such an axis.
    pub length: Option<usize>,
    /// Whether the items are steps in the order of the ring.
    pub is_scan: bool,
    /// Every position of every item.
    pub main: StepList,
    /// One step for each item: the last of an n-step return, or the first real one of a sequence.
    pub side: StepList,
    /// Lists that have, for each position of the main one, steps before or after it.
    pub shifted: Vec<StepList>,
    /// With a gamma: how many steps each position covers, and their slots.
    pub reach: Vec<u32>,
    pub summed: Vec<u32>,
    pub probability: Vec<f32>,
    pub weight: Vec<f32>,
    /// Lanes, each with the oldest row that some item needs of it.
    pub oldest: Vec<(u32, u64)>,
}

impl Plan {
    /// Lays out the items that `picks` anchor.
    pub fn lay_out(&mut self, pool: &ItemPool) -> Result<()> {
        self.list_oldest(pool)?;
        let picks = &self.picks;
        let (lanes, rule, views) = (&*pool.lanes, &pool.rule, &pool.views[..]);
        self.items = picks.len();
        // Transitions write over the last draw's lists, which saves filling those twice.
        if !matches!(rule, Rule::Transitions(_)) {
            self.main.clear();
            self.side.clear();
        }
        match rule {
            Rule::Transitions(rule) => self.transitions(pool, *rule),
            Rule::Sequences(rule) => {
                self.side.reserve(self.items)?;
                for &Pick { view, row } in picks {
                    lanes.all_flags().prefetch(views[view as usize].held.slot(row));
                }
                self.set_length(rule.burn_in + rule.length)?;
                (0..self.items).for_each(|item| self.sequence(pool, rule, item));
                let is_shifted = rule.previous || rule.returns.is_some();
                if is_shifted { self.shift_sequences(pool, rule) } else { Ok(()) }
            }
            Rule::Windows { .. } => {
                self.main.set(pool, picks.iter().copied())?;
                let Unit::Windows(unit) = &pool.unit else {
                    unreachable!("the rule is the unit's")
                };
                self.lay_out_windows(pool, unit)
            }
            &Rule::Episodes { max_length, closing_rows } => {
                let most = max_length.unwrap_or(u64::MAX);
                let episodes = memory::collect(picks.iter().map(|pick| {
                    let view = &views[pick.view as usize];
                    (view, view.steps_from(lanes, pick.row, most))
                }))?;
                let longest = episodes.iter().map(|(_, rows)| rows.end - rows.start).max();
                let longest = longest.map(|steps| steps + u64::from(closing_rows));
                let length = self.set_length(rule.length().or(longest).unwrap_or(0))?;
                for (item, (view, rows)) in episodes.into_iter().enumerate() {
                    let last = rows.end - 1;
                    self.main.push_steps(lanes, view, rows);
                    if closing_rows && !view.flags(lanes, last).lacks_successor() {
                        self.main.push_closing_row(view, last);
                    }
                    self.main.pad_to((item + 1) * length);
                }
                Ok(())
            }
        }
    }

    /// Lists the oldest row that each item needs or, where the lanes are fewer, each lane's oldest.
    fn list_oldest(&mut self, pool: &ItemPool) -> Result<()> {
        let (Self { picks, oldest, .. }, views) = (self, &pool.views[..]);
        oldest.clear();
        memory::reserve(oldest, picks.len().min(views.len()))?;
        if picks.len() <= views.len() {
            oldest.extend(picks.iter().map(|pick| (pick.view, pick.row)));
        } else {
            oldest.extend((0..views.len() as u32).map(|view| (view, u64::MAX)));
            for pick in picks {
                let (_, row) = &mut oldest[pick.view as usize];
                *row = pick.row.min(*row);
            }
            oldest.retain(|&(_, row)| row != u64::MAX);
        }
        let behind = pool.rule.steps_behind() + pool.lanes.depth();
        for (at, row) in oldest {
            let view = &views[*at as usize];
            (*at, *row) = (view.lane, row.saturating_sub(behind).max(view.held.start));
        }
        Ok(())
    }

    fn set_length(&mut self, length: u64) -> Result<usize> {
        check_size((self.items as u64).saturating_mul(length))?;
        self.main.reserve(self.items * length as usize)?;
        Ok(*self.length.insert(length as usize))
    }

    fn transitions(&mut self, pool: &ItemPool, rule: TransitionRule) -> Result<()> {
        self.main.set(pool, self.picks.iter().copied())?;
        if rule.gamma.is_none() {
            return Ok(());
        }
        let (flags, views) = (pool.lanes.all_flags(), &pool.views[..]);
        self.reach.clear();
        memory::reserve(&mut self.reach, self.items)?;
        self.reach.resize(self.items, 0);
        // Measuring long returns takes time, so a batch that is too large is refused as it grows.
        let (mut steps, mut checked) = (0, 0);
        for ((pick, &slot), reach) in self.picks.iter().zip(&self.main.step).zip(&mut self.reach) {
            *reach = rule.steps_covered(flags, &views[pick.view as usize], pick.row, slot);
            steps += *reach as usize;
            if steps - checked >= 1 << 20 {
                make_room_to_sum(&mut self.summed, steps)?;
                host::check()?;
                checked = steps;
            }
        }
        self.lay_out_returns(pool)
    }

    /// Lists the steps that each transition sums, and its last, from `reach`.
    pub fn lay_out_returns(&mut self, pool: &ItemPool) -> Result<()> {
        let steps: usize = self.reach.iter().map(|&steps| steps as usize).sum();
        make_room_to_sum(&mut self.summed, steps)?;
        self.summed.resize(steps, 0);
        self.side.reserve(self.items.saturating_sub(self.side.ids.len()))?;
        self.side.pad_to(self.items);
        let (mut rest, ids, views) = (&mut self.summed[..], pool.lanes.ids(), &pool.views[..]);
        let firsts = self.picks.iter().zip(&self.reach).zip(&self.main.obs);
        for (((pick, &reach), &before), (id, step, obs)) in firsts.zip(self.side.positions_mut()) {
            let (LaneView { held, lane, .. }, mut slots) =
                (views[pick.view as usize], (before, before));
            for summed in rest.split_off_mut(..reach as usize).unwrap_or_default() {
                slots = (slots.1, held.after(slots.1));
                *summed = slots.1;
            }
            (*obs, *step) = slots;
            *id = ids.of(lane as usize, pick.row + u64::from(reach) - 1);
        }
        Ok(())
    }

    fn sequence(&mut self, pool: &ItemPool, rule: &SequenceRule, item: usize) {
        let Pick { view, row: anchor } = self.picks[item];
        let (lanes, view) = (&*pool.lanes, &pool.views[view as usize]);
        let (Range { start, end }, main) = (self.positions(item), &mut self.main);

        // Reading the place is a cache miss, which plain sequences can do without.
        let needs_step = rule.burn_in > 0 || rule.has_closing_items();
        let step = if needs_step { lanes.place_at(view.held.slot(anchor)).step } else { 0 };
        // A sequence that begins at the closing row has its anchor in the burn-in.
        let is_closing = rule.has_closing_items() && (step + 1).is_multiple_of(rule.stride);
        let mut row = anchor + u64::from(is_closing);
        let earlier = rule.burn_in.min(step + u64::from(is_closing)).min(row);
        if is_closing && earlier == 0 {
            self.side.push_closing_row(view, anchor);
        } else {
            self.side.push_step(lanes, view, row - earlier);
        }
        main.pad_to(start + (rule.burn_in - earlier) as usize);
        main.push_steps(lanes, view, row - earlier..row);
        if is_closing {
            main.push_closing_row(view, anchor);
        }
        while !is_closing && main.ids.len() < end {
            let rows = view.steps_from(lanes, row, (end - main.ids.len()) as u64);
            let last = rows.end - 1;
            main.push_steps(lanes, view, rows);
            if main.ids.len() < end && rule.closes(view.flags(lanes, last)) {
                main.push_closing_row(view, last);
            }
            let mut rest = last + 1..if rule.cross_episodes { view.end } else { 0 };
            let Some(next) = rest.find(|&row| view.flags(lanes, row).intersects(Flags::STEP))
            else {
                break;
            };
            row = next;
        }
        main.pad_to(end);
    }

    /// How many steps it lists.
    #[inline]
    pub fn steps(&self) -> usize {
        let shifted = self.shifted.iter().map(|list| list.ids.len()).sum();
        self.main.ids.len().max(self.summed.len()).max(shifted)
    }

    /// How many steps it has the memory for.
    #[inline]
    pub fn capacity(&self) -> usize {
        let shifted = self.shifted.iter().map(|list| list.ids.capacity()).sum();
        self.main.ids.capacity().max(self.summed.capacity()).max(self.picks.capacity()).max(shifted)
    }

    /// Notes that the steps of `view` from `row` on are needed, with their frames.
    pub fn need(&mut self, lanes: &Lanes, view: &LaneView, row: u64) {
        self.oldest.push((view.lane, row.saturating_sub(lanes.depth()).max(view.held.start)));
    }

    pub fn access(&self) -> Access {
        if self.length.is_some() || self.is_scan { Access::Runs } else { Access::Scattered }
    }

    /// The positions of one item in the main list.
    pub fn positions(&self, item: usize) -> Range<usize> {
        let length = self.length.unwrap_or(1);
        item * length..(item + 1) * length
    }
}

/// A table has no row before its oldest, and needs none.
#[inline]
fn row_of_obs(lanes: &Lanes, step: u64) -> u64 {
    step.saturating_sub(lanes.depth().min(1))
}

pub(super) fn make_room_to_sum(summed: &mut Vec<u32>, steps: usize) -> Result<()> {
    check_size(steps as u64)?;
    memory::reserve(summed, steps.saturating_sub(summed.len()))
}

pub(super) fn check_size(steps: u64) -> Result<()> {
    ensure!(
        steps <= limits::BATCH_STEPS as u64,
        NoSpace,
        "a batch of {steps} steps is past the limit of {}; draw several smaller ones",
        limits::BATCH_STEPS
    );
    Ok(())
}
