//! A lane's recently finished episodes, for statistics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use super::Lane;
use super::rows::capped;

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

impl Lane<'_> {
    /// For the lane's writer, before it commits the episode's last row. The entry counts from then.
    pub fn record_finished(self, episode: Finished) {
        let ledger = self.segment.ledger(self.index);
        let entry = &ledger[episode.number as usize % ledger.len()];
        entry.end.store(0, Relaxed);
        fence(Release);
        entry.number.store(episode.number, Relaxed);
        entry.length.store(episode.length, Relaxed);
        entry.total_reward.store(episode.total_reward.to_bits(), Relaxed);
        entry.end.store(episode.end, Release);
    }

    /// The newest episodes that were finished by row `end`, oldest first.
    pub fn finished(self, end: u64) -> Vec<Finished> {
        let entries = self.segment.ledger(self.index).iter().filter_map(|entry| {
            let episode = Finished {
                end: entry.end.load(Acquire),
                number: capped(entry.number.load(Relaxed)),
                length: capped(entry.length.load(Relaxed)),
                total_reward: f64::from_bits(entry.total_reward.load(Relaxed)),
            };
            fence(Acquire);
            let whole = entry.end.load(Relaxed) == episode.end;
            (whole && (1..=end).contains(&episode.end)).then_some(episode)
        });
        let mut episodes: Vec<_> = entries.collect();
        episodes.sort_unstable_by_key(|episode| episode.number);
        episodes
    }

    /// Drops the entry of an episode whose writer died before committing it.
    pub(super) fn forget_finished_after(self, end: u64) {
        let ledger = self.segment.ledger(self.index).iter();
        ledger.filter(|it| it.end.load(Relaxed) > end).for_each(|it| it.end.store(0, Relaxed));
    }
}
