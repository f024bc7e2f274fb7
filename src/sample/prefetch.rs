//! Drawing ahead for a loop over batches, from a sampler or a mix. `commit` says how such a batch
//! is taken back until the loop gets it.

use std::sync::Arc;
use std::time::Duration;

use super::commit::deliver_oldest;
use super::draw::Drawn;
use super::mix_draw::MixDraw;
use crate::error::ensure;
use crate::{Batch, Result, Sampler};

/// A loop's right to draw ahead. It lapses when it is dropped, when anyone else draws, and when
/// a step is disabled, enabled or given an end flag.
#[derive(Default)]
pub(crate) struct Ticket(Arc<()>);

/// What a loop over batches draws from: a sampler or a mix. No call waits.
pub(crate) trait Prefetchable: Send {
    /// Draws and delivers a batch for a caller that would wait up to `timeout`. None if `pass` has
    /// ended.
    fn draw_now(&mut self, n: usize, timeout: Duration, pass: Option<u64>) -> Drawn;

    /// Fails if batches that are drawn ahead could not be taken back.
    fn check_may_prefetch(&self) -> Result<()>;

    /// Takes back all that was drawn ahead, and lets the holder of `ticket` draw ahead from there.
    fn admit(&mut self, ticket: &Ticket);

    /// Draws the batch after those drawn so far. None if `pass` has ended or the ticket has lapsed.
    fn draw_ahead(&mut self, ticket: &Ticket, n: usize, pass: Option<u64>) -> Drawn;

    /// Commits the oldest batch that was drawn ahead. False if the ticket has lapsed.
    fn deliver(&mut self, ticket: &Ticket) -> Result<bool>;
}

impl Sampler {
    fn honours(&self, ticket: &Ticket) -> bool {
        self.ticket.as_ref().is_some_and(|own| own.as_ptr() == Arc::as_ptr(&ticket.0))
            && self.late_changes == self.pool.lanes.late_changes()
    }
}

impl Prefetchable for Sampler {
    fn draw_now(&mut self, n: usize, timeout: Duration, pass: Option<u64>) -> Drawn {
        let mut batch = Batch::new();
        Ok(self.try_draw(n, &mut batch, timeout, pass)?.map(|pass| (batch, pass)))
    }

    fn check_may_prefetch(&self) -> Result<()> {
        ensure!(
            !self.options.takes(),
            Schema,
            "batches that are drawn ahead from the queue {} would be lost when the loop ends; leave \
             out prefetch",
            self.pool.lanes.location()
        );
        Ok(())
    }

    fn admit(&mut self, ticket: &Ticket) {
        self.rewind();
        self.ticket = Some(Arc::downgrade(&ticket.0));
        self.late_changes = self.pool.lanes.late_changes();
    }

    fn draw_ahead(&mut self, ticket: &Ticket, n: usize, pass: Option<u64>) -> Drawn {
        if !self.honours(ticket) {
            return Ok(None);
        }
        self.begin_undelivered();
        let drawn = self.draw_undelivered(n, pass);
        if !matches!(drawn, Ok(Some(_))) {
            self.undo_newest();
        }
        drawn
    }

    fn deliver(&mut self, ticket: &Ticket) -> Result<bool> {
        if self.honours(ticket) { deliver_oldest(&mut [self]) } else { Ok(false) }
    }
}

/// A mix has no passes of its own.
impl Prefetchable for MixDraw<'_> {
    fn draw_now(&mut self, n: usize, timeout: Duration, _: Option<u64>) -> Drawn {
        Ok(Some((self.try_draw(n, timeout)?, 0)))
    }

    fn check_may_prefetch(&self) -> Result<()> {
        self.samplers.iter().try_for_each(|sampler| sampler.check_may_prefetch())
    }

    fn admit(&mut self, ticket: &Ticket) {
        self.rewind();
        self.samplers.iter_mut().for_each(|sampler| sampler.admit(ticket));
    }

    fn draw_ahead(&mut self, ticket: &Ticket, n: usize, _: Option<u64>) -> Drawn {
        if !self.samplers.iter().all(|sampler| sampler.honours(ticket)) {
            return Ok(None);
        }
        let (shares, owed) = self.shares.split(n)?;
        Ok(Some((self.draw_undelivered(&shares, owed)?, 0)))
    }

    fn deliver(&mut self, ticket: &Ticket) -> Result<bool> {
        let is_honoured = self.samplers.iter().all(|sampler| sampler.honours(ticket));
        if is_honoured { self.deliver_oldest() } else { Ok(false) }
    }
}
