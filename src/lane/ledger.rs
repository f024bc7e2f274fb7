//! A lane's recently finished episodes, for statistics.

use std::sync::atomic::Ordering::Relaxed;

use super::held::Census;
use super::protocol::Stamped;
use super::rows::capped;
use super::{Flags, Lane};
use crate::segment::kill_point;
use crate::segment::layout::LedgerEntry;

/// An episode that terminated or was truncated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Finished {
    /// The row after its last.
    pub end: u64,
    /// How many episodes the lane had finished with this one.
    pub number: u64,
    pub length: u64,
    pub total_reward: f64,
}

fn stamped(entry: &LedgerEntry) -> Stamped<'_, 3> {
    Stamped { stamp: &entry.end, words: [&entry.number, &entry.length, &entry.total_reward] }
}

impl<'a> Lane<'a> {
    fn ledger(self) -> &'a [LedgerEntry] {
        let entries = self.lanes.geometry.ledger_entries;
        &self.lanes.ledgers[self.index * entries..][..entries]
    }

    /// For the lane's writer, before it commits the episode's last row. The entry counts from then.
    pub fn record_finished(self, episode: Finished) {
        let ledger = self.ledger();
        let Finished { end, number, length, total_reward } = episode;
        stamped(&ledger[number as usize % ledger.len()])
            .write(end, [number, length, total_reward.to_bits()]);
    }

    /// For the lane's writer: ends an episode whose last step is committed. The cut that must follow
    /// tells the samplers that have seen that step.
    pub fn end_episode(self, episode: Finished, flag: Flags) {
        kill_point("end.unflagged");
        self.lanes.flags[self.slot(episode.end - 1) as usize].fetch_or(flag.bits(), Relaxed);
        kill_point("end.flagged");
        self.lanes.control().endings.fetch_add(1, Relaxed);
        self.record_finished(episode);
        if self.lanes.segment.is_durable() {
            // The row may have been flushed already, and closing must flush it again.
            self.lanes.control().updates_flushed.store(0, Relaxed);
        }
    }

    /// The newest episodes that were finished by row `end`, oldest first.
    pub fn finished(self, end: u64) -> Vec<Finished> {
        let entries = self.ledger().iter().filter_map(|it| stamped(it).read());
        let episodes = entries.map(|(end, [number, length, total_reward])| Finished {
            end,
            number: capped(number),
            length: capped(length),
            total_reward: f64::from_bits(total_reward),
        });
        let mut episodes: Vec<_> = episodes.filter(|episode| episode.end <= end).collect();
        episodes.sort_unstable_by_key(|episode| episode.number);
        episodes
    }

    /// The lane's totals, and the newest episodes that it had finished at that moment.
    pub fn census_with_finished(self) -> (Census, Vec<Finished>) {
        loop {
            let census = self.census();
            let recent = self.finished(census.held.end);
            // A fast writer may have replaced every entry that was finished by then.
            if !recent.is_empty() || self.finished(self.held().end).is_empty() {
                return (census, recent);
            }
        }
    }

    /// Drops the entry of an episode whose writer died before committing it.
    pub(super) fn forget_finished_after(self, end: u64) {
        let ledger = self.ledger().iter().map(stamped);
        ledger.filter(|it| it.read().is_some_and(|(own, _)| own > end)).for_each(Stamped::erase);
    }
}
