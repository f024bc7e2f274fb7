//! Which steps of a source go into which lanes. It is all worked out before anything is written.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// Steps are dealt out to lanes in about so many rounds, oldest first. Each lane then overwrites
/// its steps by their age, and the source is still read in long runs.
const ROUNDS: usize = 32;

/// Where in its episode a [`Piece`] begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Beginning,
    /// Its earlier steps are left out, or go to another lane.
    Split,
    /// Where the piece before it in the same lane ended.
    Continued,
}

/// Consecutive steps of one of the source's lanes, and the lane that they go to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub lane: usize,
    pub steps: Range<usize>,
    pub target: usize,
    pub start: Start,
}

pub(super) struct Placement {
    /// In the order in which they are written.
    pub pieces: Vec<Piece>,
    /// The rows that each lane needs.
    pub rows: Vec<usize>,
    pub keeps_lanes: bool,
}

impl Placement {
    pub fn steps(&self) -> usize {
        self.pieces.iter().map(|piece| piece.steps.len()).sum()
    }

    pub fn longest_lane(&self) -> usize {
        self.rows.iter().copied().max().unwrap_or(0)
    }
}

/// Consecutive steps of one episode. In a table, which has no episodes, they are any rows.
#[derive(Clone, Debug)]
pub(super) struct EpisodeSpan {
    pub steps: Range<usize>,
    /// The rows that it takes before its first step.
    pub lead_rows: usize,
    pub start: Start,
}

impl EpisodeSpan {
    fn rows(&self) -> usize {
        self.steps.len() + self.lead_rows
    }
}

/// The episodes of a source.
pub(super) struct Survey {
    /// For each lane, oldest first.
    pub episodes: Vec<Vec<EpisodeSpan>>,
    /// The lead rows of the later part of a split episode, which needs a whole stack. 0 in a table.
    pub split_rows: usize,
}

impl Survey {
    /// One lane of episodes of these lengths, with single frames.
    pub fn of_lengths(lengths: &[usize]) -> Self {
        let episodes = lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(EpisodeSpan { steps: *end - length..*end, lead_rows: 1, start: Start::Beginning })
        });
        Self { episodes: vec![episodes.collect()], split_rows: 1 }
    }

    pub fn steps(&self) -> usize {
        self.episodes.iter().map(|lane| steps_of(lane).len()).sum()
    }

    fn rows(&self) -> usize {
        self.episodes.iter().flatten().map(EpisodeSpan::rows).sum()
    }

    fn longest_episode(&self) -> usize {
        let episodes = self.episodes.iter().flatten().filter(|_| self.split_rows > 0);
        episodes.map(EpisodeSpan::rows).max().unwrap_or(1)
    }

    /// The most lanes, up to its own number, that can be evenly filled with whole episodes.
    pub fn even_lanes(&self) -> usize {
        (self.rows() / self.longest_episode()).clamp(1, self.episodes.len())
    }

    /// The newest `steps` steps: as many of each lane, unless it has fewer.
    pub fn newest(&self, mut steps: usize) -> Self {
        let mut lanes: Vec<_> = self.episodes.iter().enumerate().collect();
        lanes.sort_by_key(|(_, own)| steps_of(own).len());
        let mut episodes = vec![Vec::new(); lanes.len()];
        for (done, &(lane, own)) in lanes.iter().enumerate() {
            let kept = steps_of(own).len().min(steps / (lanes.len() - done));
            let first = steps_of(own).end - kept;
            steps -= kept;
            episodes[lane] = own[own.partition_point(|it| it.steps.end <= first)..].to_vec();
            if let Some(oldest) = episodes[lane].first_mut().filter(|it| it.steps.start < first) {
                *oldest = self.rest_of(oldest, first);
            }
        }
        Self { episodes, split_rows: self.split_rows }
    }

    fn rest_of(&self, episode: &EpisodeSpan, first: usize) -> EpisodeSpan {
        EpisodeSpan {
            steps: first..episode.steps.end,
            lead_rows: self.split_rows,
            start: Start::Split,
        }
    }

    /// Places each lane's steps in the lane of the same number.
    pub fn keep_lanes(&self) -> Placement {
        let pieces = self.episodes.iter().enumerate().filter_map(|(lane, own)| {
            Some(Piece { lane, steps: steps_of(own), target: lane, start: own.first()?.start })
        });
        let rows = self.episodes.iter().map(|own| own.iter().map(EpisodeSpan::rows).sum());
        Placement { pieces: pieces.collect(), rows: rows.collect(), keeps_lanes: true }
    }

    /// Every step in lanes with so many free rows, if they fit. The lanes are kept if they can be.
    pub fn fit(&self, rooms: &[usize]) -> Option<Placement> {
        self.fit_by_lane(rooms).or_else(|| self.spread(rooms))
    }

    fn fit_by_lane(&self, rooms: &[usize]) -> Option<Placement> {
        let kept = (rooms.len() == self.episodes.len()).then(|| self.keep_lanes());
        kept.filter(|kept| kept.rows.iter().zip(rooms).all(|(rows, room)| rows <= room))
    }

    /// As many of the newest steps as fit.
    pub fn fit_newest(&self, rooms: &[usize]) -> Placement {
        let fit = |steps| match rooms.len() == self.episodes.len() {
            true => self.newest(steps).fit_by_lane(rooms),
            false => self.newest(steps).spread(rooms),
        };
        let (mut fitting, mut too_many) = (0, rooms.iter().sum::<usize>() + 1);
        while fitting + 1 < too_many {
            let middle = usize::midpoint(fitting, too_many);
            *(if fit(middle).is_some() { &mut fitting } else { &mut too_many }) = middle;
        }
        fit(fitting).expect("it was seen to fit, or has no step")
    }

    /// Every step in `lanes` lanes, which have at least `room` rows and get more if they need it.
    /// Only an episode that is longer than a lane's share may be split.
    pub fn spread_evenly(&self, lanes: usize, room: usize) -> Placement {
        let share = self.rows().div_ceil(lanes);
        let enough = share + self.longest_episode().min(share) + 2 * self.split_rows + 1;
        self.spread(&vec![enough.max(room); lanes]).expect("each lane has room for a split besides")
    }

    /// Gives each turn of episodes to the lane with the most room, and splits one that fits in none.
    fn spread(&self, rooms: &[usize]) -> Option<Placement> {
        let turn_rows = (self.rows() / rooms.len() / ROUNDS).max(1);
        let mut lanes: BinaryHeap<_> = rooms.iter().copied().zip((0..).map(Reverse)).collect();
        let (mut pieces, mut rows) = (Vec::<Piece>::new(), vec![0; rooms.len()]);
        let (mut free, Reverse(mut target)) = lanes.pop()?;
        let mut given = 0;
        for (lane, mut episode) in self.by_age(turn_rows) {
            while !episode.steps.is_empty() {
                if given >= turn_rows || episode.rows() > free {
                    lanes.push((free, Reverse(target)));
                    ((free, Reverse(target)), given) = (lanes.pop()?, 0);
                }
                let room = free.checked_sub(episode.lead_rows).filter(|&room| room > 0)?;
                let steps = episode.steps.start..episode.steps.end.min(episode.steps.start + room);
                let taken = steps.len() + episode.lead_rows;
                (free, given, rows[target]) = (free - taken, given + taken, rows[target] + taken);
                let (start, rest) = (episode.start, self.rest_of(&episode, steps.end));
                match pieces.last_mut() {
                    Some(last)
                        if (last.lane, last.target, last.steps.end)
                            == (lane, target, steps.start) =>
                    {
                        last.steps.end = steps.end;
                    }
                    _ => pieces.push(Piece { lane, steps, target, start }),
                }
                episode = rest;
            }
        }
        Some(Placement { pieces, rows, keeps_lanes: false })
    }

    /// Every episode with its lane, oldest first, where all lanes are taken to span the same time.
    /// A table's rows come `turn_rows` at a time.
    fn by_age(&self, turn_rows: usize) -> impl Iterator<Item = (usize, EpisodeSpan)> {
        let mut aged = Vec::new();
        for (lane, own) in self.episodes.iter().enumerate() {
            let all = steps_of(own);
            for episode in own {
                let length = if self.split_rows == 0 { turn_rows } else { episode.steps.len() };
                aged.extend(episode.steps.clone().step_by(length).map(|first| {
                    let steps = first..episode.steps.end.min(first + length);
                    (
                        (first - all.start) * ROUNDS / all.len(),
                        lane,
                        EpisodeSpan { steps, ..*episode },
                    )
                }));
            }
        }
        aged.sort_by_key(|&(round, ..)| round);
        aged.into_iter().map(|(_, lane, episode)| (lane, episode))
    }
}

fn steps_of(lane: &[EpisodeSpan]) -> Range<usize> {
    lane.first().zip(lane.last()).map_or(0..0, |(first, last)| first.steps.start..last.steps.end)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn survey(lengths: &[Vec<usize>], stack: usize) -> Survey {
        let lane = |lengths: &Vec<usize>| {
            let episodes = lengths.iter().scan(0, |end, &length| {
                *end += length;
                let lead_rows = stack.min(1 + length % 3);
                Some(EpisodeSpan { steps: *end - length..*end, lead_rows, start: Start::Beginning })
            });
            episodes.collect()
        };
        Survey { episodes: lengths.iter().map(lane).collect(), split_rows: stack }
    }

    /// Counts the rows step by step, and gives how many steps were placed.
    fn check(survey: &Survey, placed: &Placement) -> usize {
        let mut rows = vec![0; placed.rows.len()];
        let mut kept = vec![Vec::new(); survey.episodes.len()];
        for Piece { lane, steps, target, .. } in &placed.pieces {
            for step in steps.clone() {
                let begun = survey.episodes[*lane].iter().find(|it| it.steps.start == step);
                let split_rows = if step == steps.start { survey.split_rows } else { 0 };
                rows[*target] += 1 + begun.map_or(split_rows, |it| it.lead_rows);
                kept[*lane].push(step);
            }
        }
        assert!(rows.iter().zip(&placed.rows).all(|(used, planned)| used <= planned));
        for (kept, own) in kept.iter().zip(&survey.episodes) {
            let end = steps_of(own).end;
            assert_eq!(*kept, (end - kept.len()..end).collect::<Vec<_>>());
        }
        kept.concat().len()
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
            lengths in vec(vec(1..30usize, 0..6), 1..4),
            rooms in vec(0..80usize, 1..6),
            stack in 0..4usize,
            steps in 0..200usize,
        ) {
            let survey = survey(&lengths, stack);
            let newest = survey.newest(steps);
            for placed in [newest.keep_lanes(), newest.spread_evenly(rooms.len(), 0)] {
                prop_assert_eq!(check(&survey, &placed), steps.min(survey.steps()));
            }
            let whole = survey.fit(&rooms);
            prop_assert!(whole.iter().all(|placed| check(&survey, placed) == survey.steps()));
            for placed in whole.into_iter().chain([survey.fit_newest(&rooms)]) {
                check(&survey, &placed);
                prop_assert!(placed.rows.iter().zip(&rooms).all(|(rows, room)| rows <= room));
            }
        }
    }
}
