//! Reserving, filling and committing the rows of one lane, and following its open episode.

use std::ops::Range;

use super::check::CallValues;
use super::labels::RowLabels;
use crate::batch::Number;
use crate::error::ensure;
use crate::lane::{Appender, Finished, Flags, Lanes, Place};
use crate::schema::{Leaf, Role};
use crate::segment::{Locks, Wait};
use crate::values::{HeapWriter, Values};
use crate::{DType, Pad, Result};

/// One observation among a call's values: given a leaf's position, it returns the frame or stack.
pub(super) trait Observation<'a>: Fn(usize) -> &'a [u8] + Copy {}

impl<'a, F: Fn(usize) -> &'a [u8] + Copy> Observation<'a> for F {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EpisodeState {
    /// Nothing has happened since the lane was claimed.
    New,
    /// The last episode was cut, or its last step had no successor.
    Idle,
    Open,
    /// The last step had a flag set, and nothing has happened since.
    Ended,
}

/// A lane's writer, and its episode.
pub(super) struct LaneWriter {
    pub appender: Appender,
    pub state: EpisodeState,
    /// Where the next step will stand in its episode. `count` is the number of steps written so far.
    place: Place,
    total_reward: f64,
    /// How many episodes have ended in this lane.
    finished: u64,
    /// The labels of the last row that was added, if it had any.
    labels: Option<Box<RowLabels>>,
    /// None if no field lies in the heap.
    pub heap: Option<Box<HeapWriter>>,
}

impl LaneWriter {
    pub fn resume(values: &Values, lane: usize) -> Result<Self> {
        let (lanes, lane) = (&*values.lanes, values.lanes.lane(lane));
        let (appender, census) = (Appender::resume(lane), lane.census());
        let count = census.steps_written;
        let (state, place) = if lanes.schema.has_episodes() {
            (EpisodeState::New, Place { step: 0, lead: 0, episode: census.episodes_begun, count })
        } else {
            (EpisodeState::Open, Place { step: count, lead: 0, episode: 0, count })
        };
        let finished = lane.finished(census.held.end).last().map_or(0, |it| it.number);
        let heap = HeapWriter::resume(values, lane)?;
        Ok(Self { appender, state, place, total_reward: 0.0, finished, labels: None, heap })
    }

    /// Makes room for `rows` more rows, waiting for readers that still use the oldest. `given`
    /// says how many bytes a leaf that varies in length has in all of them.
    #[inline]
    pub fn reserve(
        &mut self,
        values: &Values,
        locks: &Locks,
        rows: u64,
        given: impl Fn(usize) -> usize,
        wait: &mut Wait,
    ) -> Result<()> {
        if let Some(freed) = self.appender.reserve(&values.lanes, locks, rows, wait)? {
            values.read_ahead(values.lanes.lane(self.appender.lane), freed);
        }
        let Some(heap) = &mut self.heap else { return Ok(()) };
        heap.reserve(values, &mut self.appender, locks, heap.bytes_for(values, rows, given), wait)
    }

    /// Fails if the heap cannot get the memory for these rows of a call to `extend`.
    pub fn check_room(
        &self,
        values: &Values,
        call: &CallValues<'_, '_>,
        rows: Range<usize>,
    ) -> Result<()> {
        let Some(heap) = &self.heap else { return Ok(()) };
        let (lanes, first) = (&*values.lanes, rows.start);
        let staying = rows.end.saturating_sub(lanes.slots() / lanes.count()).max(first)..rows.end;
        heap.check_room(values, self.appender.next_row() + rows.len() as u64, |at| {
            let leaf = &lanes.schema.leaves()[at];
            staying.clone().flat_map(move |row| {
                let begins =
                    row == first || call.flags(row - 1).intersects(Flags::ENDED | Flags::NO_NEXT);
                let first = (begins && leaf.role == Role::Obs).then(|| call.obs(at, row));
                first
                    .into_iter()
                    .chain([call.stored(at, row)])
                    .map(move |given| leaf.newest_frame(given))
            })
        })
    }

    /// Stores `value`, which is one of `call`'s.
    #[inline(always)]
    fn put(
        &mut self,
        values: &Values,
        leaf: usize,
        slot: u32,
        value: &[u8],
        call: &CallValues<'_, '_>,
    ) {
        match &mut self.heap {
            None => values.put(leaf, slot, value),
            Some(heap) => heap.put(values, leaf, slot, value, |frame| call.jpeg_of(frame)),
        }
    }

    /// Ends the open episode without a flag, and keeps its steps. A table has no episode to end.
    pub fn cut(&mut self, lanes: &Lanes) {
        if lanes.schema.has_episodes() {
            self.appender.cut(lanes.lane(self.appender.lane));
            self.heap.iter_mut().for_each(|heap| heap.rewind());
            self.close_episode(EpisodeState::Idle);
        }
    }

    /// Whether an episode is open, and has a step.
    pub fn has_open_step(&self) -> bool {
        self.state == EpisodeState::Open && self.place.step > 0
    }

    /// Gives the newest step of the open episode a flag that ends it.
    pub fn end(&mut self, lanes: &Lanes, flag: Flags) {
        self.finished += 1;
        let (end, number, length) = (self.appender.next_row(), self.finished, self.place.step);
        let episode = Finished { end, number, length, total_reward: self.total_reward };
        lanes.lane(self.appender.lane).end_episode(episode, flag);
        self.cut(lanes);
    }

    /// Goes on with the episode of the lane's newest step, which has this place.
    #[cfg(feature = "python")]
    pub fn continue_episode(
        &mut self,
        values: &Values,
        newest: Place,
        total_reward: f64,
    ) -> Result<()> {
        (self.state, self.total_reward) = (EpisodeState::Open, total_reward);
        self.place = Place { step: newest.step + 1, ..newest };
        self.heap.iter_mut().try_for_each(|heap| heap.recall(values))
    }

    fn close_episode(&mut self, state: EpisodeState) {
        self.place.episode += u64::from(self.place.step > 0);
        (self.state, self.place.step, self.place.lead, self.total_reward) = (state, 0, 0, 0.0);
    }

    /// Starts an episode in reserved rows, which are committed with its first step.
    pub fn begin<'a>(
        &mut self,
        values: &Values,
        call: &CallValues<'_, '_>,
        obs: impl Observation<'a>,
    ) {
        let lanes = &*values.lanes;
        self.cut(lanes);
        let (leaves, rows) = (lanes.schema.leaves(), lead_rows(lanes, obs) as usize);
        for back in (0..rows).rev() {
            let (row, slot) = self.appender.advance(lanes, 1);
            for (at, leaf) in leaves.iter().enumerate() {
                let frames = if leaf.role == Role::Obs { obs(at) } else { &[] };
                // Only another key's deeper stack can need rows before this key's oldest frame.
                let padding = frames.get(..leaf.width).filter(|_| leaf.field.pad == Pad::Repeat);
                let frame = frames.rchunks_exact(leaf.width.max(1)).nth(back).or(padding);
                let frame = if leaf.field.varies() { (back == 0).then_some(frames) } else { frame };
                self.put(values, at, slot, frame.unwrap_or_default(), call);
            }
            self.place.lead += 1;
            lanes.describe(slot, row, Flags::HEAD.when(self.place.lead == 1), self.place, 0.0);
        }
        self.state = EpisodeState::Open;
    }

    /// Writes a step into a reserved row, commits it, and gives its id. `next_obs` comes with the
    /// values that it is among, since an episode's last observation may be given apart.
    #[inline(always)]
    pub fn step<'a, 'v>(
        &mut self,
        values: &Values,
        call: &CallValues<'_, 'v>,
        at: usize,
        flags: Flags,
        (next_obs, next_obs_call): (impl Observation<'a>, &CallValues<'_, 'v>),
    ) -> i64 {
        let lanes = &*values.lanes;
        let flags = flags | Flags::FIRST.when(self.place.step == 0);
        let (row, slot) = self.appender.advance(lanes, 1);
        let mut reward = 0.0;
        for (position, leaf) in lanes.schema.leaves().iter().enumerate() {
            let value = match leaf.role {
                Role::Obs if flags.intersects(Flags::NO_NEXT) => &[],
                Role::Obs => next_obs(position),
                _ => call.stored(position, at),
            };
            let source = if leaf.role == Role::Obs { next_obs_call } else { call };
            self.put(values, position, slot, value, source);
            if leaf.role == Role::Reward {
                reward += reward_sum(leaf, value);
            }
        }
        self.total_reward += reward;
        let priority = call.priority(at).inspect(|&given| lanes.raise_default_priority(given));
        self.place.count += 1;
        let priority = priority.unwrap_or_else(|| lanes.default_priority());
        lanes.describe(slot, row, flags, self.place, priority);
        self.place.step += 1;
        if flags.intersects(Flags::ENDED) {
            self.finished += 1;
            self.appender.finish_episode(
                lanes,
                Finished {
                    end: row + 1,
                    number: self.finished,
                    length: self.place.step,
                    total_reward: self.total_reward,
                },
            );
        }
        self.heap.iter_mut().for_each(|heap| heap.commit(row + 1));
        self.appender.commit(lanes);
        if flags.intersects(Flags::ENDED | Flags::NO_NEXT) {
            self.close_episode(if flags.intersects(Flags::ENDED) {
                EpisodeState::Ended
            } else {
                EpisodeState::Idle
            });
        }
        lanes.ids().of(self.appender.lane, row)
    }

    /// Makes a step that ends nothing of the next reserved row, whose values are in place, and
    /// gives its id. The caller commits it.
    #[inline(always)]
    pub fn plain_step(&mut self, lanes: &Lanes, reward: f64, priority: f32) -> i64 {
        let flags = Flags::STEP | Flags::FIRST.when(self.place.step == 0);
        let (row, slot) = self.appender.advance(lanes, 1);
        self.total_reward += reward;
        self.place.count += 1;
        lanes.describe(slot, row, flags, self.place, priority);
        self.place.step += 1;
        lanes.ids().of(self.appender.lane, row)
    }

    /// Like [`Self::plain_step`] for a row for each of `ids`, after a step of the same episode.
    /// Their slots lie side by side. `given` has the reward and priority for a position in `ids`.
    #[inline(always)]
    pub fn plain_run(
        &mut self,
        lanes: &Lanes,
        given: impl Fn(usize) -> (f64, f32),
        ids: &mut [i64],
    ) {
        let rows = ids.len() as u32;
        let ((first_row, first_slot), lane) =
            (self.appender.advance(lanes, rows), self.appender.lane);
        let (mut place, mut total_reward) = (self.place, self.total_reward);
        for at in 0..rows {
            lanes.prefetch_place(first_slot + at + rows);
            let (reward, priority) = given(at as usize);
            total_reward += reward;
            place.count += 1;
            lanes.describe(
                first_slot + at,
                first_row + u64::from(at),
                Flags::STEP,
                place,
                priority,
            );
            place.step += 1;
        }
        (self.place, self.total_reward) = (place, total_reward);
        let all = lanes.ids();
        ids.iter_mut().zip(first_row..).for_each(|(id, row)| *id = all.of(lane, row));
    }

    /// Whether a row with these labels may continue the open episode.
    pub fn may_continue(&self, labels: &RowLabels) -> bool {
        labels.may_follow(&self.labels.as_deref().copied().unwrap_or_default())
    }

    /// Remembers the labels of the row that was just added.
    #[inline]
    pub fn set_labels(&mut self, labels: Option<RowLabels>) {
        match labels {
            Some(labels) => **self.labels.get_or_insert_default() = labels,
            None => self.labels = None,
        }
    }

    /// Whether an episode is open and `obs` is its newest observation.
    pub fn is_at<'a>(&self, values: &Values, obs: impl Observation<'a>) -> bool {
        let lanes = &*values.lanes;
        let mut leaves = 0..lanes.schema.observations().len();
        self.state == EpisodeState::Open
            && leaves.all(|leaf| self.ends_with(values, leaf, obs(leaf)))
    }

    /// Checks that the older frames of whole stacks are those that the episode has seen.
    #[inline(always)]
    pub fn check_stacks<'a>(&self, values: &Values, next_obs: impl Observation<'a>) -> Result<()> {
        let lanes = &*values.lanes;
        if lanes.schema.stack() == 1 {
            return Ok(());
        }
        check_older_frames(lanes, next_obs, |leaf, older| self.ends_with(values, leaf, older))
    }

    /// Whether `frames` are the newest of the open episode, padding included.
    fn ends_with(&self, values: &Values, at: usize, frames: &[u8]) -> bool {
        let lanes = &*values.lanes;
        let (leaf, lane) = (&lanes.schema.leaves()[at], lanes.lane(self.appender.lane));
        let rows = self.place.lead + self.place.step;
        let was_given =
            |back: u64, frame| self.heap.as_ref()?.was_given(values, at, back as usize - 1, frame);
        if leaf.field.varies() {
            return was_given(1, frames) == Some(true);
        }
        (1..).zip(frames.rchunks_exact(leaf.width.max(1))).all(|(back, frame)| {
            if back > rows && leaf.field.pad == Pad::Zero {
                return is_zero(frame);
            }
            let back = back.min(rows);
            let stored = || values.equals(at, lane.slot(self.appender.next_row() - back), frame);
            was_given(back, frame).unwrap_or_else(stored)
        })
    }
}

/// Checks each whole stack in `next_obs`: `follows` must accept all its frames but the newest.
pub(super) fn check_older_frames<'a>(
    lanes: &Lanes,
    next_obs: impl Observation<'a>,
    follows: impl Fn(usize, &[u8]) -> bool,
) -> Result<()> {
    for (at, leaf) in lanes.schema.observations().iter().enumerate() {
        let older = &next_obs(at)[..next_obs(at).len() - leaf.width];
        ensure!(
            older.is_empty() || leaf.field.varies() || follows(at, older),
            Schema,
            "the older frames of {:?} are not those of the stack before it; stacks must move on by \
             one frame along their first axis or join_axis, oldest first, or else be stored with stack=1",
            leaf.next_key()
        );
    }
    Ok(())
}

/// The rows that an episode needs before its first step: one, and any frames that padding would not give.
pub(super) fn lead_rows<'a>(lanes: &Lanes, obs: impl Observation<'a>) -> u64 {
    let leaves = lanes.schema.observations().iter().enumerate();
    let rows = leaves.filter(|(_, leaf)| leaf.width > 0).map(|(at, leaf)| {
        let frames = obs(at).chunks_exact(leaf.width);
        let implied = match leaf.field.pad {
            Pad::Repeat => frames.clone().skip(1).take_while(|it| obs(at).starts_with(it)).count(),
            Pad::Zero => frames.clone().take(frames.len() - 1).take_while(|it| is_zero(it)).count(),
        };
        frames.len() - implied
    });
    rows.max().unwrap_or(1) as u64
}

fn is_zero(frame: &[u8]) -> bool {
    frame.iter().fold(0, |bits, byte| bits | byte) == 0
}

#[inline(always)]
pub(crate) fn reward_sum(leaf: &Leaf, mut value: &[u8]) -> f64 {
    if let (DType::F32, Ok(scalar)) = (leaf.field.dtype, value.try_into()) {
        return f32::from_ne_bytes(scalar).into();
    }
    let (dtype, mut total) = (leaf.field.dtype, 0.0);
    while let Some((element, rest)) = value.split_at_checked(dtype.size()) {
        (total, value) = (total + Number::read(dtype, element).as_f64(), rest);
    }
    total
}
