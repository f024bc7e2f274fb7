//! Batches that are drawn but not yet delivered: those of a prefetching loop, and the parts of a mix.
//!
//! The sampler moves past such a batch, so that the next can be drawn, and keeps what it needs to
//! move back. Its state, its rate limit and any other draw count only what was delivered.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::draw::Payment;
use super::order::{Bookmark, Generator};
use super::pool::Pick;
use super::sampler::Sampler;
use crate::batch::memory;
use crate::{Batch, Result};

/// A loop's right to draw ahead. It lapses when it is dropped, or anyone else draws.
#[cfg(feature = "python")]
#[derive(Default)]
pub(crate) struct Ticket(Arc<()>);

/// What a loop over batches draws from: a sampler or a mix. No call waits.
#[cfg(feature = "python")]
pub(crate) trait Prefetchable: Send {
    /// Draws and delivers a batch, and gives its pass too. None if `pass` has ended.
    fn draw_now(&mut self, n: usize, pass: Option<u64>) -> Result<Option<(Batch, u64)>>;

    /// Fails if waiting for a batch of `n` could never end.
    fn check_wait(&self, n: usize) -> Result<()>;

    /// Takes back all that was drawn ahead, and lets the holder of `ticket` draw ahead from there.
    fn admit(&mut self, ticket: &Ticket);

    /// Draws the batch after those drawn so far. None if `pass` has ended or the ticket has lapsed.
    fn draw_ahead(
        &mut self,
        ticket: &Ticket,
        n: usize,
        pass: Option<u64>,
    ) -> Result<Option<(Batch, u64)>>;

    /// Commits the oldest batch that was drawn ahead. False if the ticket has lapsed.
    fn deliver(&mut self, ticket: &Ticket) -> Result<bool>;
}

/// One batch that is not yet delivered, with the sampler as it was before it.
pub(super) struct Tentative {
    pub generator: Generator,
    pub bookmark: Bookmark,
    /// Kept only where uses are counted.
    pub picks: Vec<Pick>,
    items: usize,
}

#[derive(Default)]
pub(super) struct Undelivered {
    ticket: Option<Weak<()>>,
    /// Oldest first.
    pub batches: VecDeque<Tentative>,
}

impl Sampler {
    /// Begins a tentative batch, with no items.
    pub(super) fn begin_tentative(&mut self) {
        self.reseed_after_fork();
        let (generator, bookmark) = (self.generator.clone(), self.chooser.bookmark());
        let batch = Tentative { generator, bookmark, picks: Vec::new(), items: 0 };
        self.undelivered.batches.push_back(batch);
    }

    /// Draws up to `n` more items for the newest tentative batch. None if `pass` has ended.
    pub(super) fn draw_tentative(
        &mut self,
        n: usize,
        pass: Option<u64>,
    ) -> Result<Option<(Batch, u64)>> {
        let (mut batch, counts_uses) = (Batch::new(), self.chooser.uses().is_some());
        let drawn = self.advance(n, |sampler| {
            let pass = sampler.fill(n, &mut batch, pass, Payment::OnDelivery)?;
            if let Some(newest) = sampler.undelivered.batches.back_mut() {
                if counts_uses {
                    memory::reserve(&mut newest.picks, sampler.picks.len())?;
                    newest.picks.extend(&sampler.picks);
                }
                newest.items += sampler.picks.len();
            }
            Ok(pass)
        });
        self.trim();
        Ok(drawn?.map(|pass| (batch, pass)))
    }

    /// Moves back to before the newest tentative batch.
    pub(super) fn undo_newest(&mut self) {
        if let Some(batch) = self.undelivered.batches.pop_back() {
            self.generator = batch.generator;
            self.chooser.move_back(&self.pool, batch.bookmark, &batch.picks);
        }
    }

    /// Moves back to the last batch that was delivered, and ends any loop's right to draw ahead.
    #[inline]
    pub(super) fn rewind(&mut self) {
        self.undelivered.ticket = None;
        while !self.undelivered.batches.is_empty() {
            self.undo_newest();
        }
    }

    /// Rewinds if the loop that drew ahead is gone.
    pub(super) fn rewind_if_abandoned(&mut self) {
        if self.undelivered.ticket.as_ref().is_some_and(|ticket| ticket.strong_count() == 0) {
            self.rewind();
        }
    }

    #[cfg(feature = "python")]
    pub(super) fn honours(&self, ticket: &Ticket) -> bool {
        self.undelivered.ticket.as_ref().is_some_and(|own| own.as_ptr() == Arc::as_ptr(&ticket.0))
    }
}

/// Commits the oldest tentative batch of each sampler, or of none if a rate limit refuses one.
pub(super) fn deliver_oldest(samplers: &mut [&mut Sampler]) -> Result<()> {
    let items = |sampler: &Sampler| sampler.undelivered.batches.front().map_or(0, |it| it.items);
    for at in 0..samplers.len() {
        // A buffer's balance decides once for the whole batch. Otherwise a batch wider than the
        // band could never pass.
        let has_paid = samplers[..at].iter().any(|other| {
            let is_limited = other.limiter.is_some() && items(other) > 0;
            is_limited && Arc::ptr_eq(&other.pool.lanes, &samplers[at].pool.lanes)
        });
        let items = items(samplers[at]);
        if let Err(error) = samplers[at].pay(items, has_paid) {
            samplers.iter_mut().for_each(|sampler| sampler.refund());
            return Err(error);
        }
    }
    for sampler in samplers {
        sampler.settle(items(sampler));
        sampler.undelivered.batches.pop_front();
    }
    Ok(())
}

#[cfg(feature = "python")]
impl Prefetchable for Sampler {
    fn draw_now(&mut self, n: usize, pass: Option<u64>) -> Result<Option<(Batch, u64)>> {
        let mut batch = Batch::new();
        Ok(self.try_draw(n, &mut batch, pass)?.map(|pass| (batch, pass)))
    }

    fn check_wait(&self, n: usize) -> Result<()> {
        self.check_reachable(n)
    }

    fn admit(&mut self, ticket: &Ticket) {
        self.rewind();
        self.undelivered.ticket = Some(Arc::downgrade(&ticket.0));
    }

    fn draw_ahead(
        &mut self,
        ticket: &Ticket,
        n: usize,
        pass: Option<u64>,
    ) -> Result<Option<(Batch, u64)>> {
        if !self.honours(ticket) {
            return Ok(None);
        }
        self.begin_tentative();
        let drawn = self.draw_tentative(n, pass);
        if !matches!(drawn, Ok(Some(_))) {
            self.undo_newest();
        }
        drawn
    }

    fn deliver(&mut self, ticket: &Ticket) -> Result<bool> {
        if self.honours(ticket) { deliver_oldest(&mut [self]).map(|()| true) } else { Ok(false) }
    }
}
