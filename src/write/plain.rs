//! Writing many plain steps: those that go on with an open episode and do not end it.
//!
//! Nearly every row of a large call is one. What such a row needs is looked up here once for the
//! whole call, which leaves a row little but its copies. Every other row, and every row of a buffer
//! with a heap, takes the way of a single step.

use std::ops::Range;

use smallvec::SmallVec;

use super::check::CallValues;
use super::lane_writer::{EpisodeState, LaneWriter, reward_sum};
use crate::DType;
use crate::lane::Lanes;
use crate::schema::{Leaf, Role};
use crate::segment::{Feed, Move};
use crate::values::Values;

/// With fewer rows, looking things up once costs more than it saves.
const FEWEST_ROWS: usize = 4;
/// A vector step waits for memory, unless it asks for so many lanes' rows ahead of its copies.
const LANES_AHEAD: usize = 16;
/// A run is copied field by field, so its rows must stay in the first cache between the fields.
const RUN_BYTES: usize = 8 << 10;

/// Rows of one size, end to end.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn at(self, rows: Range<usize>) -> &'a [u8] {
        &self.bytes[rows.start * self.stride..rows.end * self.stride]
    }
}

/// The checked values of a call, ready to be written as plain steps.
pub(super) struct PlainSteps<'a, 'v> {
    lanes: &'a Lanes,
    call: &'a CallValues<'a, 'v>,
    feeds: SmallVec<[Feed<'a>; 4]>,
    rewards: SmallVec<[(&'a Leaf, Rows<'a>); 1]>,
    /// Empty unless the reward is one `f32`, as it usually is.
    scalar_rewards: &'a [[u8; 4]],
    priorities: &'a [f32],
    /// `terminated`, `truncated` and `has_next`. Each is empty if the call has none.
    flags: [&'a [u8]; 3],
    /// Whether some observation comes as whole stacks, whose older frames must be checked.
    has_stacks: bool,
    longest_run: usize,
}

impl<'a, 'v> PlainSteps<'a, 'v> {
    /// None if the call's rows are better written one by one.
    #[inline(always)]
    pub fn of(values: &'a Values, call: &'a CallValues<'a, 'v>, rows: usize) -> Option<Self> {
        if rows < FEWEST_ROWS { None } else { Self::look_up(values, call) }
    }

    fn look_up(values: &'a Values, call: &'a CallValues<'a, 'v>) -> Option<Self> {
        let (lanes, flags) = (&*values.lanes, call.fields.terminated);
        let (mut feeds, mut rewards) = (SmallVec::new(), SmallVec::<[(&Leaf, Rows<'_>); 1]>::new());
        let (mut has_stacks, mut row_bytes) = (false, 1);
        for (at, leaf) in lanes.schema.leaves().iter().enumerate() {
            let rows = call.column(at);
            feeds.push(values.feed(at, rows.bytes, rows.stride)?);
            if leaf.role == Role::Reward {
                rewards.push((leaf, rows));
            }
            has_stacks |= rows.stride > leaf.width;
            row_bytes += leaf.width;
        }
        let flags = [0, 1, 2].map(|at| call.column(flags + at).bytes);
        let longest_run = RUN_BYTES.div_ceil(row_bytes);
        let scalar_rewards = match rewards[..] {
            [(leaf, Rows { bytes, stride: 4 })] if leaf.field.dtype == DType::F32 => bytes,
            _ => &[],
        };
        let (scalar_rewards, priorities) = (scalar_rewards.as_chunks().0, &call.priorities[..]);
        Some(Self {
            lanes,
            call,
            feeds,
            rewards,
            scalar_rewards,
            priorities,
            flags,
            has_stacks,
            longest_run,
        })
    }

    #[inline(always)]
    fn ends_nothing(&self, row: usize) -> bool {
        let [terminated, truncated, has_next] = self.flags;
        let flag = |flags: &[u8], absent| flags.get(row).copied().unwrap_or(absent);
        (flag(terminated, 0) | flag(truncated, 0)) == 0 && flag(has_next, 1) != 0
    }

    /// Whether `row` is a plain step that needs no more checks, and for which the lane has room.
    #[inline(always)]
    pub fn is_ready(&self, writer: &LaneWriter, row: usize) -> bool {
        !self.has_stacks && writer.appender.has_room() && self.is_plain(writer, row)
    }

    #[inline(always)]
    fn is_plain(&self, writer: &LaneWriter, row: usize) -> bool {
        writer.state == EpisodeState::Open && self.ends_nothing(row)
    }

    /// Asks for the newest row of a lane that comes later in `pairs`, which `add` compares with `obs`.
    #[inline]
    pub fn prefetch_newest(&self, writers: &[LaneWriter], pairs: &[(usize, usize)]) {
        if let Some(&(env, _)) = pairs.get(LANES_AHEAD) {
            let slot = writers[env].appender.next_slot().saturating_sub(1);
            self.feeds.iter().for_each(|feed| feed.prefetch(slot));
        }
    }

    /// Fills and commits a reserved row for each pair of an env and a row. `write_other` does so for
    /// the rows that are no plain steps, in their order, and gives their ids.
    #[inline(always)]
    pub fn write_each(
        plain: Option<&Self>,
        writers: &mut [LaneWriter],
        pairs: &[(usize, usize)],
        ids: &mut [i64],
        mut write_other: impl FnMut(&mut LaneWriter, usize) -> i64,
    ) {
        if let Some(plain) = plain {
            return plain.write_lanes(writers, pairs, ids, &mut write_other);
        }
        for &(env, row) in pairs {
            ids[row] = write_other(&mut writers[env], row);
        }
    }

    #[inline(never)]
    fn write_lanes(
        &self,
        writers: &mut [LaneWriter],
        pairs: &[(usize, usize)],
        ids: &mut [i64],
        write_other: &mut dyn FnMut(&mut LaneWriter, usize) -> i64,
    ) {
        let (lanes, default) = (self.lanes, self.lanes.default_priority());
        let (mut moves, mut envs) = ([Move::default(); LANES_AHEAD], [0; LANES_AHEAD]);
        // Past the last lane it asks for the first ones' slots, beside which the next call writes.
        let mut ahead = LANES_AHEAD % pairs.len();
        for block in pairs.chunks(LANES_AHEAD) {
            let mut count = 0;
            for &(env, row) in block {
                let later = &writers[pairs[ahead].0].appender;
                let later_slot = later.next_slot() + u32::from(pairs.len() <= LANES_AHEAD);
                later.prefetch(lanes);
                ahead = if ahead + 1 == pairs.len() { 0 } else { ahead + 1 };
                let writer = &mut writers[env];
                if self.is_plain(writer, row) {
                    moves[count] = Move { row, slot: writer.appender.next_slot(), later_slot };
                    envs[count] = env;
                    count += 1;
                } else {
                    ids[row] = write_other(writer, row);
                }
            }
            self.feeds.iter().for_each(|feed| feed.put_each(&moves[..count]));
            for (&Move { row, .. }, &env) in moves[..count].iter().zip(&envs) {
                let writer = &mut writers[env];
                ids[row] = self.describe(writer, row, default);
                writer.appender.commit(lanes);
            }
        }
    }

    /// Writes the rows from `first` on for as long as each is a plain step that follows from the row
    /// before it, and the lane has room without a look at the pins. Gives how many it wrote.
    /// The caller has just written the row before `first`.
    #[inline(never)]
    pub fn write_run(&self, writer: &mut LaneWriter, first: usize, ids: &mut [i64]) -> usize {
        let room = writer.appender.room_in_one_piece(self.lanes).min(self.longest_run);
        let rows = self.run_within(first..ids.len().min(first + room));
        if rows.is_empty() {
            return 0;
        }
        let (slot, default) = (writer.appender.next_slot(), self.lanes.default_priority());
        self.feeds.iter().for_each(|feed| feed.put_run(rows.clone(), slot));
        for (row, id) in rows.clone().zip(&mut ids[rows.clone()]) {
            *id = self.describe(writer, row, default);
        }
        writer.appender.commit(self.lanes);
        writer.set_labels(self.call.labels(rows.end - 1));
        rows.len()
    }

    /// The first of `rows` that are plain steps, each following from the row before it.
    fn run_within(&self, rows: Range<usize>) -> Range<usize> {
        let (call, first) = (self.call, rows.start);
        let observations_follow = |rows: Range<usize>| {
            (0..self.lanes.schema.observations().len()).all(|leaf| {
                let obs = call.column(call.fields.obs + leaf).at(rows.clone());
                let before = call.column(leaf).at(rows.start - 1..rows.end - 1);
                // Both are often views of one array.
                std::ptr::eq(obs, before) || obs == before
            })
        };
        // Rows in no order all fail here, and so pay for no look further ahead.
        if rows.is_empty()
            || !self.ends_nothing(first - 1)
            || !observations_follow(first..first + 1)
        {
            return first..first;
        }
        let until = |mut rows: Range<usize>, breaks: &mut dyn FnMut(usize) -> bool| {
            let end = rows.end;
            rows.find(|&row| breaks(row)).unwrap_or(end)
        };
        let mut end = rows.clone().find(|&row| !self.ends_nothing(row)).unwrap_or(rows.end);
        if let Some(mut before) = call.labels(first - 1) {
            end = until(first..end, &mut |row| {
                let labels = call.labels(row).unwrap_or_default();
                !labels.may_follow(&std::mem::replace(&mut before, labels))
            });
        }
        if !observations_follow(first..end) {
            end = until(first..end, &mut |row| !observations_follow(row..row + 1));
        }
        first..end
    }

    /// Makes a step of the lane's next row, whose values are in place, and gives its id.
    #[inline(always)]
    fn describe(&self, writer: &mut LaneWriter, row: usize, default_priority: f32) -> i64 {
        let reward = match self.scalar_rewards.get(row) {
            Some(&reward) => f32::from_ne_bytes(reward).into(),
            None => self.reward_sum(row),
        };
        let given = self.priorities.get(row).or(self.priorities.first());
        let given = given.copied().inspect(|&it| self.lanes.raise_default_priority(it));
        writer.plain_step(self.lanes, reward, given.unwrap_or(default_priority))
    }

    #[inline(never)]
    fn reward_sum(&self, row: usize) -> f64 {
        self.rewards.iter().map(|(leaf, rows)| reward_sum(leaf, rows.at(row..row + 1))).sum()
    }
}
