//! Which steps of a source go into which lanes, when the lanes cannot simply be kept.

use std::ops::Range;

/// Consecutive steps of one of the source's lanes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub lane: usize,
    pub steps: Range<usize>,
    /// Whether it begins inside an episode.
    pub is_split: bool,
}

/// The episodes of a source.
pub(super) struct Survey {
    /// For each lane, the steps in each episode, oldest first.
    pub episodes: Vec<Vec<usize>>,
    /// Rows that an episode takes besides one for each step.
    pub start_rows: usize,
    /// The same for the later part of a split episode, which needs a whole stack.
    pub split_rows: usize,
}

impl Survey {
    /// The rows that all of `lane` takes.
    pub fn rows(&self, lane: usize) -> usize {
        self.episodes[lane].iter().map(|steps| steps + self.start_rows).sum()
    }

    /// The rows that the longest episode takes.
    pub fn longest_rows(&self) -> usize {
        self.episodes.iter().flatten().max().map_or(0, |steps| steps + self.start_rows)
    }

    /// Rows a lane with which `lanes` lanes hold every step, and split only episodes that are
    /// longer than a lane's share.
    pub fn capacity_for(&self, lanes: usize) -> usize {
        let share = self.all_rows().sum::<usize>().div_ceil(lanes);
        if lanes == 1 { share } else { share + self.longest_rows().min(share) + self.split_rows }
    }

    /// Fills `lanes` lanes of `capacity` rows one after the other, with the newest steps of each of
    /// the source's lanes. An episode is split only where steps would be lost otherwise.
    pub fn spread(&self, lanes: usize, capacity: usize) -> Vec<Vec<Piece>> {
        // Each boundary between lanes may waste the rows of a start.
        let room = (lanes * capacity).saturating_sub((lanes - 1) * self.split_rows);
        let quota = self.quota(room);
        let mut slack = room - self.all_rows().map(|rows| rows.min(quota)).sum::<usize>();
        let mut placed = vec![Vec::<Piece>::new(); lanes];
        let (mut target, mut free) = (0, capacity);
        for mut piece in (0..self.episodes.len()).flat_map(|lane| self.newest(lane, quota)) {
            while !piece.steps.is_empty() && target < lanes {
                let start = if piece.is_split { self.split_rows } else { self.start_rows };
                let fits = piece.steps.len().min(free.saturating_sub(start));
                let may_move = piece.steps.len() + start <= capacity && free <= slack;
                if fits == 0 || (fits < piece.steps.len() && may_move) {
                    slack -= if may_move { free } else { 0 };
                    (target, free) = (target + 1, capacity);
                    continue;
                }
                let end = piece.steps.start + fits;
                join(&mut placed[target], Piece { steps: piece.steps.start..end, ..piece });
                free -= fits + start;
                (piece.steps.start, piece.is_split) = (end, true);
            }
        }
        placed
    }

    fn all_rows(&self) -> impl Iterator<Item = usize> {
        (0..self.episodes.len()).map(|lane| self.rows(lane))
    }

    /// The most rows that each of the source's lanes may keep, if all must fit in `room`.
    fn quota(&self, mut room: usize) -> usize {
        let mut rows: Vec<_> = self.all_rows().collect();
        rows.sort_unstable();
        for (at, &own) in rows.iter().enumerate() {
            let share = room / (rows.len() - at);
            if own > share {
                return share;
            }
            room -= own;
        }
        usize::MAX
    }

    /// The newest episodes of `lane` that fit in `rows`, oldest first.
    fn newest(&self, lane: usize, mut rows: usize) -> impl Iterator<Item = Piece> {
        let mut end: usize = self.episodes[lane].iter().sum();
        let mut pieces = Vec::new();
        for &steps in self.episodes[lane].iter().rev() {
            let is_split = steps + self.start_rows > rows;
            let kept = if is_split { rows.saturating_sub(self.split_rows) } else { steps };
            pieces.push(Piece { lane, steps: end - kept..end, is_split });
            if is_split {
                break;
            }
            (rows, end) = (rows - steps - self.start_rows, end - steps);
        }
        pieces.into_iter().rev()
    }
}

/// Adds `piece` to a lane, as part of the last one if it goes on from there.
fn join(pieces: &mut Vec<Piece>, piece: Piece) {
    match pieces.last_mut() {
        Some(last) if (last.lane, last.steps.end) == (piece.lane, piece.steps.start) => {
            last.steps.end = piece.steps.end;
        }
        _ => pieces.push(piece),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The rows that `piece` takes, counted step by step.
    fn rows_of(survey: &Survey, piece: &Piece) -> usize {
        let steps = survey.episodes[piece.lane].iter().flat_map(|&steps| 0..steps);
        let own = steps.skip(piece.steps.start).take(piece.steps.len());
        let rows = own.enumerate().map(|(at, step)| match (at, step) {
            (_, 0) => 1 + survey.start_rows,
            (0, _) => 1 + survey.split_rows,
            _ => 1,
        });
        rows.sum()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_newest_steps_are_placed_once_and_fit(
            episodes in vec(vec(1..30usize, 0..6), 1..4),
            lanes in 1..6usize,
            stack in 1..4usize,
            capacity in prop::option::of(5..80usize),
        ) {
            let survey = Survey { episodes, start_rows: 1, split_rows: stack };
            let rows = capacity.unwrap_or(survey.capacity_for(lanes));
            let placed = survey.spread(lanes, rows);
            for pieces in &placed {
                prop_assert!(pieces.iter().map(|piece| rows_of(&survey, piece)).sum::<usize>() <= rows);
            }
            for (lane, episodes) in survey.episodes.iter().enumerate() {
                let own = placed.iter().flatten().filter(|piece| piece.lane == lane);
                let kept: Vec<_> = own.flat_map(|piece| piece.steps.clone()).collect();
                let all: usize = episodes.iter().sum();
                let oldest = if capacity.is_none() { 0 } else { all - kept.len() };
                prop_assert_eq!(kept, (oldest..all).collect::<Vec<_>>());
            }
        }
    }
}
