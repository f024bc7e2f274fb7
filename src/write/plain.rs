//! Writing many plain steps: those that go on with an open episode and do not end it.
//!
//! Nearly every row of a large call is one. What such a row needs is looked up here once for the
//! whole call, which leaves a row little but its copies. Every other row, and every row of a buffer
//! with a heap, takes the way of a single step.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::check::CallValues;
use super::lane_writer::{EpisodeState, LaneWriter, reward_sum};
use crate::DType;
use crate::lane::Lanes;
use crate::schema::{Leaf, Role};
use crate::segment::{Feeds, RowLoop};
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

#[inline(always)]
fn is_plain(writer: &LaneWriter, ends: bool) -> bool {
    writer.state == EpisodeState::Open && !ends
}

/// The checked values of a call, ready to be written as plain steps.
pub(super) struct PlainSteps<'a, 'v> {
    lanes: &'a Lanes,
    call: &'a CallValues<'a, 'v>,
    feeds: Feeds<'a>,
    rewards: SmallVec<[(&'a Leaf, Rows<'a>); 1]>,
    /// Empty unless the reward is one `f32`, as it usually is.
    scalar_rewards: &'a [[u8; 4]],
    priorities: &'a [f32],
    /// For each row, whether it ends its episode or lacks a successor.
    ends: SmallVec<[bool; 64]>,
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
        let (mut feeds, mut rewards) =
            (Feeds::default(), SmallVec::<[(&Leaf, Rows<'_>); 1]>::new());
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
        let mut ends = smallvec![false; call.rows()];
        // `terminated` and `truncated` end an episode if they are set, and `has_next` if it is not.
        for (at, ending) in (flags..).zip([true, true, false]) {
            let rows = ends.iter_mut().zip(call.column(at).bytes);
            rows.for_each(|(ends, &flag): (&mut bool, _)| *ends |= (flag != 0) == ending);
        }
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
            ends,
            has_stacks,
            longest_run,
        })
    }

    /// How many of the first `pairs` are plain steps that need no more checks, and have room.
    #[inline(never)]
    pub fn count_ready(&self, writers: &[LaneWriter], pairs: &[(usize, usize)]) -> usize {
        let ends = &self.ends[..];
        let is_ready = |&&(env, row): &&(usize, usize)| {
            writers[env].appender.has_room() && is_plain(&writers[env], ends[row])
        };
        if self.has_stacks { 0 } else { pairs.iter().take_while(is_ready).count() }
    }

    /// Asks for the newest row of a lane that comes later in `pairs`, which `add` compares with `obs`.
    #[inline]
    pub fn prefetch_newest(&self, writers: &[LaneWriter], pairs: &[(usize, usize)]) {
        if let Some(&(env, _)) = pairs.get(LANES_AHEAD) {
            let slot = writers[env].appender.next_slot().saturating_sub(1);
            self.feeds.prefetch(slot, 1);
        }
    }

    /// Asks for a lane's newest row, and for the slots of as many of `rows` more as make one run.
    pub fn prefetch_run(&self, writer: &LaneWriter, rows: usize) {
        let next = writer.appender.next_slot();
        let slots = next.saturating_sub(1)..next + rows.min(self.longest_run) as u32;
        self.feeds.prefetch(slots.start, slots.len());
        slots.step_by(2).for_each(|slot| self.lanes.prefetch_metadata(slot));
        writer.appender.prefetch_counter(self.lanes);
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
        self.feeds.put_rows(EachLane { plain: self, writers, pairs, ids, write_other });
        self.lanes.data_bell().ring();
    }

    /// Writes the rows from `first` on for as long as each is a plain step that follows from the row
    /// before it, and the lane has room without a look at the pins. Gives how many it wrote.
    /// The caller has just written the row before `first`.
    #[inline(never)]
    pub fn write_run(&self, writer: &mut LaneWriter, first: usize, ids: &mut [i64]) -> usize {
        let room = writer.appender.room_in_one_piece().min(self.longest_run);
        let rows = self.run_within(first..ids.len().min(first + room));
        if rows.is_empty() {
            return 0;
        }
        let (slot, default) = (writer.appender.next_slot(), self.lanes.default_priority());
        self.feeds.put_run(rows.clone(), slot);
        let given = |at| (self.reward(first + at), self.priority(first + at, default));
        writer.plain_run(self.lanes, given, &mut ids[rows.clone()]);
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
        if rows.is_empty() || self.ends[first - 1] || !observations_follow(first..first + 1) {
            return first..first;
        }
        let until = |mut rows: Range<usize>, breaks: &mut dyn FnMut(usize) -> bool| {
            let end = rows.end;
            rows.find(|&row| breaks(row)).unwrap_or(end)
        };
        let mut end = rows.end;
        // Unlike the search, this looks at many rows at once.
        if self.ends[rows.clone()].iter().fold(false, |any, ends| any | ends) {
            end = until(rows, &mut |row| self.ends[row]);
        }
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

    #[inline(always)]
    fn reward(&self, row: usize) -> f64 {
        match self.scalar_rewards.get(row) {
            Some(&reward) => f32::from_ne_bytes(reward).into(),
            None => self.reward_sum(row),
        }
    }

    /// The priority that a row is stored with. One that was given raises the default.
    #[inline(always)]
    fn priority(&self, row: usize, default: f32) -> f32 {
        let given = self.priorities.get(row).or(self.priorities.first()).copied();
        given.inspect(|&it| self.lanes.raise_default_priority(it)).unwrap_or(default)
    }

    #[inline(never)]
    fn reward_sum(&self, row: usize) -> f64 {
        self.rewards.iter().map(|(leaf, rows)| reward_sum(leaf, rows.at(row..row + 1))).sum()
    }
}

/// The arguments of [`PlainSteps::write_each`].
struct EachLane<'c, 'a, 'v> {
    plain: &'c PlainSteps<'a, 'v>,
    writers: &'c mut [LaneWriter],
    pairs: &'c [(usize, usize)],
    ids: &'c mut [i64],
    write_other: &'c mut dyn FnMut(&mut LaneWriter, usize) -> i64,
}

impl RowLoop for EachLane<'_, '_, '_> {
    #[inline(always)]
    fn run(self, prefetch: impl Fn(u32), put: impl Fn(usize, u32)) {
        let Self { plain, writers, pairs, ids, write_other } = self;
        let (lanes, default, ends) = (plain.lanes, plain.lanes.default_priority(), &plain.ends[..]);
        // Past the last lane it asks for the first ones' slots, which the next call writes.
        let (mut ahead, is_next_call) = (LANES_AHEAD % pairs.len(), pairs.len() <= LANES_AHEAD);
        for &(env, row) in pairs {
            let later = &writers[pairs[ahead].0].appender;
            let later_slot = later.next_slot() + u32::from(is_next_call);
            prefetch(later_slot);
            lanes.prefetch_metadata(later_slot);
            later.prefetch_counter(lanes);
            ahead = if ahead + 1 == pairs.len() { 0 } else { ahead + 1 };
            let writer = &mut writers[env];
            if is_plain(writer, ends[row]) {
                put(row, writer.appender.next_slot());
                ids[row] =
                    writer.plain_step(lanes, plain.reward(row), plain.priority(row, default));
                writer.appender.commit_silently(lanes);
            } else {
                ids[row] = write_other(writer, row);
            }
        }
    }
}
