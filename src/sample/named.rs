//! Naming items, and drawing those that are named, for Fifo and Epochs over a cluster.
//!
//! An item's name is the id of its anchor. A learner chooses among the names that all shards give,
//! so a shard sends no row that is not used. Only [`Sampler::claim`] changes the buffer.

use super::draw::Payment;
use super::eligible::{ItemPool, Pick};
use super::left_coded;
use super::stored::StoredOrder;
use super::validate::until_whole;
use crate::lane::Owners;
use crate::{Batch, Error, Result, Sampler};

impl ItemPool {
    fn name(&self, pick: Pick) -> i64 {
        self.lanes.ids().of(self.views[pick.view as usize].lane as usize, pick.row)
    }

    fn named(&self, id: i64) -> Option<Pick> {
        let (lane, row) = self.lanes.ids().locate(id)?;
        let view = self.views.binary_search_by_key(&lane, |view| view.lane as usize).ok()?;
        Some(Pick { view: view as u32, row })
    }

    /// The item of that name, if it may be drawn. The caller has refreshed the pool.
    fn eligible(&self, id: i64) -> Option<Pick> {
        let is_item = |pick: &Pick| self.indexes[pick.view as usize].holds(pick.row);
        self.named(id).filter(|pick| is_item(pick) && self.draws_left(*pick) > 0)
    }
}

impl Sampler {
    fn refresh(&mut self) -> Result<()> {
        self.pool.begin_draw()?;
        self.pool.refresh(|_| {});
        self.pool.check_episodes_fit()
    }

    /// Up to `n` items that a partial Fifo would give next, how many of them come before each in
    /// its lane, and whether they reach `max_total`.
    pub(crate) fn next_items(&mut self, n: usize) -> Result<(Vec<i64>, Vec<i64>, bool)> {
        if let Some(taker) = self.chooser.taker() {
            // The learner may find too few items, and writers must not wait for rows that are none.
            taker.pass_over_now(&mut self.pool)?;
        }
        match self.choose(n, None) {
            Err(Error::NotEnoughData(_)) => self.plan.picks.clear(),
            chosen => drop(chosen?),
        }
        let picks = &self.plan.picks;
        let depths = picks.chunk_by(|a, b| a.view == b.view).flat_map(|lane| 0..lane.len() as i64);
        let ids = picks.iter().map(|&pick| self.pool.name(pick));
        Ok((ids.collect(), depths.collect(), self.chooser.totals.is_full()))
    }

    /// What a pass would have now: the first name and the count of each run of items, and the step
    /// from one name in a run to the next.
    pub(crate) fn all_items(&mut self) -> Result<(Vec<i64>, Vec<i64>, i64)> {
        self.refresh()?;
        let (pool, runs) = (&self.pool, self.chooser.runs_of_a_pass(&self.pool)?);
        let run = |(view, row, count)| Some((pool.name(Pick { view: view?, row }), count as i64));
        let (firsts, counts) = runs.into_iter().filter_map(run).unzip();
        Ok((firsts, counts, pool.lanes.ids().of(0, pool.rule.stride())))
    }

    /// Whether each item may be drawn, and its length by each key of `max_total`.
    pub(crate) fn measure(&mut self, ids: &[i64]) -> Result<(Vec<bool>, Vec<i64>)> {
        self.refresh()?;
        let (mut eligible, mut lengths, totals) =
            (Vec::new(), Vec::new(), &mut self.chooser.totals);
        for pick in ids.iter().map(|&id| self.pool.eligible(id)) {
            totals.reset();
            eligible.push(pick.is_some_and(|pick| totals.admits(&self.pool, pick)));
            lengths.extend(totals.sums().map(|sum| sum as i64));
        }
        Ok((eligible, lengths))
    }

    /// These items as a shard sends them, unless one may no longer be drawn. A Fifo with a position
    /// of its own moves past them, for which they must come lane after lane.
    pub(crate) fn fetch(&mut self, ids: &[i64], shard: u16) -> Result<Option<Batch>> {
        let (lanes, mut batch) = (self.pool.lanes.clone(), Batch::new());
        let outputs = left_coded(&lanes.schema, &self.outputs, shard);
        let has_all = until_whole(&lanes, |pins| {
            self.refresh()?;
            let Some(picks) = ids.iter().map(|&id| self.pool.eligible(id)).collect() else {
                return Ok(Some(false));
            };
            let is_pinned = pins.is_some();
            self.plan.picks = picks;
            self.chooser.follow(&mut self.pool, &self.plan.picks);
            self.plan_rows(pins, Payment::OnDelivery)?;
            match self.gather_and_derive(&outputs, &mut batch, is_pinned) {
                Err(error) if !is_pinned && self.plan.explains(&error, &lanes) => Ok(None),
                is_whole => Ok(is_whole?.then_some(true)),
            }
        })?;
        if has_all {
            self.chooser.commit(&mut self.pool, &self.plan.picks);
            lanes.count_drawn(ids.len());
        }
        self.trim();
        Ok(has_all.then_some(batch))
    }

    /// Takes all of these items from a queue, or none if another consumer has any. The same swap
    /// stores `receipt` in the position.
    pub(crate) fn claim(&mut self, ids: &[i64], receipt: Option<u64>) -> Result<bool> {
        self.pool.begin_draw()?;
        let picks = ids.iter().map(|&id| self.pool.named(id)).collect();
        let (Some(taker), Some(picks)) = (self.chooser.taker(), picks) else { return Ok(false) };
        self.plan.picks = picks;
        taker.claim(&mut self.pool, &mut self.plan, receipt)
    }

    /// What the last claim with a receipt has stored in the queue's position.
    pub(crate) fn receipt(&self) -> u64 {
        self.pool.lanes.queue().map_or(0, |queue| queue.read(&mut Vec::new()).receipt)
    }

    /// Whether all live writers of a queue wait for room. None if it has no live writer.
    pub(crate) fn writers_wait(&self) -> Result<Option<bool>> {
        let mut owners = Owners::default();
        for lane in self.pool.lanes.iter().filter(|_| self.options.takes()) {
            if owners.has_writer(lane)? {
                return self.stalls_all_writers().map(Some);
            }
        }
        Ok(None)
    }

    /// The position of a Fifo that has one of its own. Unlike a state, it does not say whose rows it
    /// means, which is costly.
    pub(crate) fn position(&self) -> Option<StoredOrder> {
        let order = self.chooser.stored(&self.chooser.now.position);
        matches!(order, StoredOrder::Fifo(_)).then_some(order)
    }

    pub(crate) fn set_position(&mut self, position: &StoredOrder) -> Result<()> {
        let ends: Vec<_> = self.pool.held_rows().iter().map(|held| held.end).collect();
        self.chooser.load(&mut self.pool, position, &ends)
    }
}
