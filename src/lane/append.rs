//! The writing side of a lane: making room, and committing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::protocol::{OldRows, Pin, Room};
use super::{Finished, Lane, Lanes};
use crate::error::{bail, ensure};
use crate::segment::{Locks, Token, Wait, kill_point, prefetch, thread_mark};
use crate::{Error, Result, host};

/// A pin that lasts longer than this is taken for a lease.
const LONGEST_DRAW: Duration = Duration::from_millis(100);

/// In `wanted_cursor`: the writer waits for a lease to end, and no cursor would let it go on.
const HELD_BY_LEASE: u64 = u64::MAX;

/// The newest episodes that withheld rows have finished.
#[derive(Default)]
struct WithheldEpisodes(VecDeque<Finished>);

/// The private state of a lane's one writer.
pub(crate) struct Appender {
    pub lane: usize,
    /// The slot after the lane's last.
    end_slot: u32,
    committed: u64,
    /// The row that is filled next. Those from `committed` up to it are filled but unseen.
    next: u64,
    next_slot: u32,
    /// Rows below this one can be filled without a look at the pins. It starts at 0, and grows
    /// only after such a look.
    limit: u64,
    /// In a queue, the lane may end at any row up to this one without a look at the position.
    queue_limit: u64,
    /// Kept across calls, so that a writer with a short timeout revokes pins too.
    stalled_since: Option<Instant>,
    /// None while rows are published as they are committed.
    withheld: Option<Box<WithheldEpisodes>>,
    /// A load fills its lanes in turn, so those that are still empty are no reason for a warning.
    pub is_loading: bool,
}

impl Appender {
    /// Goes on where the lane's last writer stopped. The caller owns the lane.
    pub fn resume(lane: Lane<'_>) -> Self {
        kill_point("claim.locked");
        let end = lane.held().end;
        lane.forget_finished_after(end);
        lane.head.writer_pid.store(std::process::id().into(), Relaxed);
        lane.head.wanted_cursor.store(0, Relaxed);
        lane.head.thread.store(thread_mark(), Relaxed);
        let mut appender = Self {
            lane: lane.index,
            end_slot: lane.slot(0) + lane.ring().slots as u32,
            committed: end,
            next: end,
            next_slot: 0,
            limit: 0,
            queue_limit: 0,
            stalled_since: None,
            withheld: None,
            is_loading: false,
        };
        kill_point("claim.uncut");
        appender.cut(lane);
        appender
    }

    pub fn next_row(&self) -> u64 {
        self.next
    }

    #[inline(always)]
    pub fn next_slot(&self) -> u32 {
        self.next_slot
    }

    /// Whether the next row needs no [`Self::reserve`].
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.next < self.limit
    }

    /// How many of the next rows need no [`Self::reserve`], and have slots side by side.
    pub fn room_in_one_piece(&self) -> usize {
        self.limit.saturating_sub(self.next).min(u64::from(self.end_slot - self.next_slot)) as usize
    }

    /// Asks for the counter that will commit the next row.
    #[inline(always)]
    pub fn prefetch_counter(&self, lanes: &Lanes) {
        lanes.heads.get(self.lane).inspect(|head| prefetch(&head.committed));
    }

    /// The row after `rows` more. With `begins`, they take the place of those not yet committed.
    #[inline]
    fn end_after(&self, rows: u64, begins: bool) -> u64 {
        rows + if begins { self.committed } else { self.next }
    }

    /// Makes room for `rows` more. With those not yet committed, they must fit the spare rows.
    /// If that frees slots of old rows, it gives the new rows that will have them.
    #[inline]
    pub fn reserve(
        &mut self,
        lanes: &Lanes,
        locks: &Locks,
        rows: u64,
        wait: &mut Wait,
    ) -> Result<Option<Range<u64>>> {
        let end = self.next + rows;
        if end <= self.limit { Ok(None) } else { self.reclaim(lanes, locks, end, wait).map(Some) }
    }

    /// In a queue, waits until `rows` more can be committed and no untaken item loses a row. With
    /// `begins`, they start an episode, and take the place of the rows not yet committed.
    #[inline]
    pub fn wait_for_consumers(
        &mut self,
        lanes: &Lanes,
        rows: u64,
        begins: bool,
        wait: &mut Wait,
    ) -> Result<()> {
        let end = self.end_after(rows, begins);
        let Some(queue) = lanes.queue().filter(|_| end > self.queue_limit) else { return Ok(()) };
        let (lane, oldest) = (lanes.lane(self.lane), end.saturating_sub(lanes.lane_capacity()));
        let wanted = queue.least_cursor_past(lane, oldest, begins || self.next > self.committed);
        self.wait_for_cursor(lane, wanted, wait)?;
        self.queue_limit =
            end.max(queue.unneeded_below(lane).saturating_add(lanes.lane_capacity()));
        Ok(())
    }

    /// In a queue, waits until [`Self::drop_rows_below`] loses no item.
    pub fn wait_to_drop(&mut self, lanes: &Lanes, row: u64, wait: &mut Wait) -> Result<()> {
        match lanes.queue().filter(|_| !self.is_loading && self.may_drop(lanes, row)) {
            Some(queue) => {
                self.wait_for_cursor(lanes.lane(self.lane), queue.cursor_past(row), wait)
            }
            None => Ok(()),
        }
    }

    fn wait_for_cursor(&mut self, lane: Lane<'_>, wanted: u64, wait: &mut Wait) -> Result<()> {
        let waited = lane.lanes.queue().map_or(Ok(()), |it| it.wait_for_cursor(lane, wanted, wait));
        // The next call then comes back here, and takes down the mark that says that this one waits.
        waited.inspect_err(|_| self.queue_limit = 0)
    }

    /// Like [`Self::reserve`] for up to a whole lane of rows, after [`Self::wait_for_consumers`].
    /// Where they are more than the spare rows, the steps that they will push out are dropped now.
    pub fn reserve_many(
        &mut self,
        lanes: &Lanes,
        locks: &Locks,
        rows: u64,
        begins: bool,
        wait: &mut Wait,
    ) -> Result<Option<Range<u64>>> {
        let (end, ring) = (self.end_after(rows, begins), lanes.geometry.ring);
        let oldest = end.saturating_sub(ring.slots);
        if end <= self.limit || oldest <= self.committed.saturating_sub(ring.capacity) {
            return self.reserve(lanes, locks, end.saturating_sub(self.next), wait);
        }
        lanes.lane(self.lane).counters().raise_floor(oldest + lanes.depth());
        self.limit = self.give_up(lanes, locks, oldest, Some(wait))? + ring.slots;
        Ok(Some(self.next.max(ring.slots)..self.limit))
    }

    /// Takes the next reserved rows, whose slots lie side by side. Gives the first's number and slot.
    #[inline(always)]
    pub fn advance(&mut self, lanes: &Lanes, rows: u32) -> (u64, u32) {
        debug_assert!(rows as usize <= self.room_in_one_piece());
        let taken = (self.next, self.next_slot);
        self.next += u64::from(rows);
        self.next_slot += rows;
        if self.next_slot == self.end_slot {
            self.next_slot -= lanes.geometry.ring.slots as u32;
        }
        taken
    }

    #[inline]
    pub fn commit(&mut self, lanes: &Lanes) {
        self.commit_silently(lanes);
        if self.withheld.is_none() {
            lanes.data_bell().ring();
        }
    }

    /// For a caller that commits many lanes, and then rings the data bell once.
    #[inline(always)]
    pub fn commit_silently(&mut self, lanes: &Lanes) {
        self.committed = self.next;
        if self.withheld.is_none() {
            lanes.lane(self.lane).counters().commit(self.next);
        }
    }

    /// Notes an episode whose last row is about to be committed.
    pub fn finish_episode(&mut self, lanes: &Lanes, episode: Finished) {
        let Some(WithheldEpisodes(withheld)) = self.withheld.as_deref_mut() else {
            return lanes.lane(self.lane).record_finished(episode);
        };
        if withheld.len() == lanes.geometry.ledger_entries {
            withheld.pop_front();
        }
        withheld.push_back(episode);
    }

    /// Keeps later rows unseen until [`Self::publish`], so that a failure leaves the lane as it was.
    /// They must fit in [`Lane::free_rows`].
    pub fn withhold(&mut self, lanes: &Lanes) {
        // They may take the slots of all the cleared rows, which told these counts until now.
        let (lane, census) = (lanes.lane(self.lane), lanes.lane(self.lane).census());
        if census.steps_held == 0 {
            lane.head.earlier_steps.store(census.steps_written, Relaxed);
            lane.head.earlier_episodes.store(census.episodes_begun, Relaxed);
        }
        self.withheld = Some(Box::default());
    }

    pub fn publish(&mut self, lanes: &Lanes) {
        let lane = lanes.lane(self.lane);
        self.withheld
            .take()
            .into_iter()
            .flat_map(|it| it.0)
            .for_each(|it| lane.record_finished(it));
        lane.counters().commit(self.committed);
        lanes.data_bell().ring();
    }

    /// Ends the lane's episode where it stands, and forgets the rows not yet committed.
    pub fn cut(&mut self, lane: Lane<'_>) {
        self.next = self.committed;
        self.next_slot = lane.slot(self.next);
        if self.withheld.is_none() {
            lane.counters().cut(self.committed);
            lane.lanes.data_bell().ring();
        }
    }

    /// The rows below this one have been given up, and no pin holds them.
    pub fn free_below(&self, lanes: &Lanes) -> u64 {
        self.limit.saturating_sub(lanes.geometry.ring.slots)
    }

    /// Stops holding the steps that need a row below `row`, as if the lane were smaller. False, and
    /// nothing changes, if the newest step or a queue's untaken item needs such a row, or if rows
    /// are being withheld.
    pub fn drop_rows_below(&self, lanes: &Lanes, row: u64) -> bool {
        let queue = lanes.queue().filter(|_| !self.is_loading);
        let may = self.may_drop(lanes, row)
            && queue.is_none_or(|queue| row <= queue.unneeded_below(lanes.lane(self.lane)));
        if may {
            lanes.lane(self.lane).counters().raise_floor(row + lanes.depth());
        }
        may
    }

    fn may_drop(&self, lanes: &Lanes, row: u64) -> bool {
        self.withheld.is_none() && row.saturating_add(lanes.depth() + 1) <= self.committed
    }

    /// Gives up the rows below `row`, which no held step needs, ahead of their slots' turn. Gives the
    /// row below which all are free. Without `wait`, a pin may keep that lower than `row`.
    pub fn give_up(
        &mut self,
        lanes: &Lanes,
        locks: &Locks,
        row: u64,
        wait: Option<&mut Wait>,
    ) -> Result<u64> {
        let (lane, needed) = (lanes.lane(self.lane), if wait.is_some() { row } else { 0 });
        let mut no_wait = Wait::new(Duration::ZERO);
        let wait = wait.unwrap_or(&mut no_wait);
        let free_below = lane.counters().reclaim(
            OldRows { lane: self.lane, known_free: self.free_below(lanes), needed, wanted: row },
            || lanes.segment.sync_word(&lane.head.reclaimed),
            || lanes.pinning_slots().map(|slot| (slot, lanes.pin_words(slot))),
            |slot, pin| self.wait_for_reader(lanes, locks, slot, pin, wait),
        )?;
        if row <= free_below {
            self.end_stall(lane);
        }
        Ok(free_below)
    }

    fn end_stall(&mut self, lane: Lane<'_>) {
        if self.stalled_since.take().is_some() {
            _ = lane.head.wanted_cursor.compare_exchange(HELD_BY_LEASE, 0, Relaxed, Relaxed);
        }
    }

    #[cold]
    fn reclaim(
        &mut self,
        lanes: &Lanes,
        locks: &Locks,
        end: u64,
        wait: &mut Wait,
    ) -> Result<Range<u64>> {
        let (lane, ring) = (lanes.lane(self.lane), lanes.geometry.ring);
        ensure!(
            lane.head.reclaimed.load(Relaxed) <= self.committed && end < ring.row_limit,
            Format,
            "the counters of lane {} of {} are damaged; restore it from a snapshot",
            self.lane,
            lanes.location()
        );
        let free_below = lane.counters().make_room(
            ring,
            Room { lane: self.lane, committed: self.committed, had: self.limit, needed: end },
            || lanes.segment.sync_word(&lane.head.reclaimed),
            || lanes.pinning_slots().map(|slot| (slot, lanes.pin_words(slot))),
            |slot, pin| self.wait_for_reader(lanes, locks, slot, pin, wait),
        )?;
        self.end_stall(lane);
        // Stopping at the end of the first lap brings us back here to look at the other lanes.
        self.limit = if end <= ring.capacity { ring.capacity } else { free_below };
        if end > ring.capacity && !self.is_loading && lanes.queue().is_none() {
            warn_of_unused_lanes(lanes, self.lane)?;
        }
        Ok(self.next.max(ring.slots)..self.limit)
    }

    fn wait_for_reader(
        &mut self,
        lanes: &Lanes,
        locks: &Locks,
        slot: usize,
        pin: Pin,
        wait: &mut Wait,
    ) -> Result<()> {
        lanes.segment.ensure_owner()?;
        // Shared, so that a writer which is stopped here holds up no other.
        if locks.try_share(&Token::Reader(slot))? {
            kill_point("sweep.locked");
            lanes.forget_pins(slot);
            locks.unlock(&Token::Reader(slot));
            return Ok(());
        }
        let (reader, patience) = (lanes.reader(slot).0, Duration::from_millis(pin.patience_ms()));
        let stalled = self.stalled_since.get_or_insert_with(Instant::now).elapsed();
        if !patience.is_zero() && stalled >= patience {
            lanes.pin_words(slot).revoke(pin);
            return Ok(());
        }
        let lane = self.lane;
        // The holder of a lease may itself be waiting for a whole batch, which must then be short.
        if patience.is_zero() && stalled >= LONGEST_DRAW && lanes.queue().is_some() {
            lanes.lane(lane).head.wanted_cursor.store(HELD_BY_LEASE, Relaxed);
        }
        if patience.is_zero() && reader.thread.load(Relaxed) == thread_mark() {
            bail!(
                Timeout,
                "lane {lane} is full up to rows that this thread has leased; end the lease first"
            );
        }
        wait.listen(lanes.room_bell(), || Error::Timeout(format!(
            "lane {lane} of {} is full up to rows that process {} holds in a lease, a snapshot or \
             a recording; let it finish, or end it",
            lanes.location(),
            reader.pid.load(Relaxed)
        )))
    }
}

fn warn_of_unused_lanes(lanes: &Lanes, wrapping: usize) -> Result<()> {
    let wrapped = &lanes.control().wrapped;
    if wrapped.load(Relaxed) != 0 || wrapped.swap(1, Relaxed) != 0 {
        return Ok(());
    }
    let is_unused = |lane: &Lane<'_>| lane.index != wrapping && lane.held().end == 0;
    match lanes.iter().filter(is_unused).count() {
        0 => Ok(()),
        unused => host::warn(&format!(
            "lane {wrapping} of {} is overwriting its oldest steps while {unused} of {} lanes were \
             never written; capacity is split evenly, so create as many lanes as you have envs",
            lanes.location(),
            lanes.geometry.lanes
        )),
    }
}
