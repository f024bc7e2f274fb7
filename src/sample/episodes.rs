//! Episodes as things: listing those that are held, reading one, and naming some by their steps.

use std::collections::HashSet;
use std::ops::Range;

use super::eligible::LaneView;
use super::output::OutputColumn;
use super::read::read_rows;
use crate::batch::{Number, memory};
use crate::error::ensure;
use crate::lane::{Flags, Lanes, Pins};
use crate::schema::Role;
use crate::values::{Access, Request, Values};
use crate::{Batch, Column, DType, Element, Error, Result, host};

/// Rewards are summed in pieces of about this size, which stay in the processor's cache.
const PIECE_BYTES: usize = 32 << 10;

/// Some episodes, by their numbers, which stay the same while their steps come and go.
#[derive(Clone)]
pub(crate) struct EpisodeSet(Vec<(usize, u64)>);

impl EpisodeSet {
    /// The episodes that hold these steps. It skips -1. It also skips steps that have left their
    /// lane, as a full lane's oldest do all the time, unless no other is left.
    pub fn of(lanes: &Lanes, ids: &[i64]) -> Result<Self> {
        ensure_episodes(lanes)?;
        let (mut episodes, mut gone) = (memory::with_capacity(ids.len())?, None);
        for &id in ids.iter().filter(|&&id| id != -1) {
            let (lane, row) = lanes.ids().locate(id).ok_or(Error::Gone(id))?;
            let (first, episode) = lanes.lane(lane).read(|held| {
                let is_step = lanes.flags_at(held.slot(row)).intersects(Flags::STEP);
                let place = (held.holds(row) && is_step).then(|| lanes.place_at(held.slot(row)));
                (held.first, place.map(|place| place.episode))
            });
            match episode {
                Some(episode) if episodes.last() == Some(&(lane, episode)) => {}
                Some(episode) => episodes.push((lane, episode)),
                // A lane's first rows only lead into an episode, and never were steps.
                None if (1..first).contains(&row) => gone = Some(id),
                None => return Err(Error::Gone(id)),
            }
        }
        gone.filter(|_| episodes.is_empty()).map_or(Ok(()), |id| Err(Error::Gone(id)))?;
        episodes.sort_unstable();
        episodes.dedup();
        warn_of_episode_numbers(lanes, ids, episodes.len())?;
        Ok(Self(episodes))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has every episode of `lane` from number `first` to number `last`.
    pub fn has_all(&self, lane: usize, first: u64, last: u64) -> bool {
        self.0.binary_search(&(lane, first)).is_ok_and(|at| {
            let later = usize::try_from(last.wrapping_sub(first)).unwrap_or(usize::MAX);
            self.0[at..].get(later) == Some(&(lane, last))
        })
    }
}

/// The first steps' ids are small numbers too, so episodes' numbers would pass for them unnoticed.
fn warn_of_episode_numbers(lanes: &Lanes, ids: &[i64], episodes: usize) -> Result<()> {
    if ids.len() <= episodes {
        return Ok(());
    }
    let begun: u64 = lanes.iter().map(|lane| lane.census().episodes_begun).sum();
    if ids.iter().any(|&id| id as u64 > begun) || HashSet::<_>::from_iter(ids).len() < ids.len() {
        return Ok(());
    }
    host::warn(&format!(
        "episodes takes the ids of steps, and several of these {} lie in one episode; if they are \
         episodes' numbers, give `episodes().id[numbers]` instead",
        ids.len()
    ))
}

fn ensure_episodes(lanes: &Lanes) -> Result<()> {
    ensure!(
        lanes.schema.has_episodes(),
        Schema,
        "{} is a table, which has no episodes; use its rows' ids",
        lanes.location()
    );
    Ok(())
}

/// The steps held of the episode that holds the step `id`.
pub(crate) fn read_episode(values: &Values, id: i64, outputs: &[OutputColumn]) -> Result<Batch> {
    let lanes = &values.lanes;
    ensure_episodes(lanes)?;
    let (lane, row) = lanes.ids().locate(id).ok_or(Error::Gone(id))?;
    let mut pins = Pins::new(lanes)?;
    let view = LaneView::whole(lane, lanes.lane(lane).held());
    if !view.held.holds(row) || !view.flags(lanes, row).intersects(Flags::STEP) {
        return Err(Error::Gone(id));
    }
    let first = row.saturating_sub(lanes.place_at(view.held.slot(row)).step).max(view.first);
    let oldest = first.saturating_sub(lanes.depth()).max(view.held.start);
    pins.need(lane, oldest);
    pins.narrow();
    let end = view.steps_from(lanes, row, u64::MAX).end;
    values.read_all_ahead(view.lane(lanes), oldest..end);
    read_rows(values, lane, view.held, &memory::collect(first..end)?, outputs)
}

/// The held steps of one episode.
struct HeldEpisode<'v> {
    view: &'v LaneView,
    rows: Range<u64>,
}

/// A row for each episode that has a step held, lane after lane, oldest first.
pub(crate) fn list_episodes(values: &Values) -> Result<Batch> {
    let lanes = &values.lanes;
    ensure_episodes(lanes)?;
    let mut pins = Pins::new(lanes)?;
    let views: Vec<_> = lanes.iter().map(|it| LaneView::whole(it.index, it.held())).collect();
    let filled = || views.iter().filter(|view| view.rows() > 0);
    filled().for_each(|view| pins.need(view.lane as usize, view.held.start));
    pins.narrow();
    let episodes = memory::collect(filled().flat_map(|view| {
        let mut next = view.first;
        std::iter::from_fn(move || {
            let is_step = |&row: &u64| view.flags(lanes, row).intersects(Flags::STEP);
            let rows = view.steps_from(lanes, (next..view.end).find(is_step)?, u64::MAX);
            next = rows.end;
            Some(HeldEpisode { view, rows })
        })
    }))?;

    let has = |it: &HeldEpisode<'_>, row, flag| it.view.flags(lanes, row).intersects(flag);
    let ends = |it: &HeldEpisode<'_>, flag| has(it, it.rows.end - 1, flag);
    let place = |it: &HeldEpisode<'_>| lanes.place_at(it.view.held.slot(it.rows.start));
    let id = |it: &HeldEpisode<'_>| lanes.ids().of(it.view.lane as usize, it.rows.start);
    let mut batch = Batch::new();
    batch.insert("id", column(&episodes, id)?)?;
    batch.insert("lane", column(&episodes, |it| i64::from(it.view.lane))?)?;
    batch.insert("episode", column(&episodes, |it| place(it).episode as i64)?)?;
    batch.insert("length", column(&episodes, |it| (it.rows.end - it.rows.start) as i64)?)?;
    for (at, leaf) in lanes.schema.leaves().iter().enumerate() {
        if leaf.role == Role::Reward {
            batch.insert(&format!("total_{}", leaf.key), totals(values, at, &episodes)?)?;
        }
    }
    batch.insert("terminated", column(&episodes, |it| ends(it, Flags::TERMINATED))?)?;
    batch.insert("truncated", column(&episodes, |it| ends(it, Flags::TRUNCATED))?)?;
    let whole =
        column(&episodes, |it| has(it, it.rows.start, Flags::FIRST) && ends(it, Flags::ENDED));
    batch.insert("whole", whole?).map(|()| batch)
}

fn column<T: Element>(
    episodes: &[HeldEpisode<'_>],
    value: impl Fn(&HeldEpisode<'_>) -> T,
) -> Result<Column> {
    Column::new(&memory::collect(episodes.iter().map(value))?)
}

/// Each episode's sum of a reward, in the reward's shape.
fn totals(values: &Values, leaf: usize, episodes: &[HeldEpisode<'_>]) -> Result<Column> {
    let field = &values.lanes.schema.leaves()[leaf].field;
    let (dtype, width) = (field.dtype, field.width());
    let mut totals = Column::zeros(DType::F64, &[&[episodes.len()], &field.shape[..]].concat())?;
    let (sums, elements) = (totals.as_slice_mut::<f64>()?, width / dtype.size());
    let at_once = PIECE_BYTES.div_ceil(width);
    let (mut slots, mut runs) = (Vec::new(), Vec::<(usize, usize)>::new());
    let mut rewards = memory::zeros(at_once * width)?;
    // One gather serves many short episodes, or a part of a long one.
    let mut add = |slots: &mut Vec<u32>, runs: &mut Vec<(usize, usize)>| {
        let out = &mut rewards[..slots.len() * width];
        values.gather(&mut [Request::new(leaf, slots, out)], Access::AsStored)?;
        let mut rest = &rewards[..];
        for (episode, steps) in runs.drain(..) {
            let own = rest.split_off(..steps * width).unwrap_or_default();
            let sums = &mut sums[episode * elements..][..elements];
            if let (DType::F32, [sum]) = (dtype, &mut *sums) {
                let own = own.as_chunks().0.iter().map(|&it| f64::from(f32::from_ne_bytes(it)));
                *sum += own.sum::<f64>();
                continue;
            }
            for (at, reward) in (0..elements).cycle().zip(own.chunks_exact(dtype.size())) {
                sums[at] += Number::read(dtype, reward).as_f64();
            }
        }
        slots.clear();
        Ok(())
    };
    for (episode, HeldEpisode { view, rows }) in episodes.iter().enumerate() {
        let mut row = rows.start;
        while row < rows.end {
            let steps = (rows.end - row).min((at_once - slots.len()) as u64);
            view.held.slots(row, steps).into_iter().for_each(|own| slots.extend(own));
            runs.push((episode, steps as usize));
            row += steps;
            if slots.len() == at_once {
                add(&mut slots, &mut runs)?;
            }
        }
    }
    add(&mut slots, &mut runs).map(|()| totals)
}
