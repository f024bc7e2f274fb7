//! Merging what the shards of a cluster drew into the draw that one large buffer would give.
//!
//! Each item comes from a shard with the chance of that shard's share of the mass, and is the next
//! of the rows that the shard drew. That is fair, since a shard's rows are in the order of its draw.

use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};

use super::choose::{Generator, Supply};
use super::join::join_rows;
use super::left_coded;
use crate::batch::memory;
use crate::{Batch, Error, Record, Result, Sampler, Value};

/// For each shard, what it has to draw from and the rows that it drew.
pub(crate) struct ShardDraws<'a> {
    pub supplies: Vec<Supply>,
    pub rows: Vec<Record<'a>>,
}

impl Sampler {
    /// [`sample`](Self::sample) as a shard answers it, with compressed frames left coded.
    pub(crate) fn sample_coded(&mut self, n: usize, shard: u16) -> Result<Batch> {
        let coded = left_coded(&self.pool.lanes.schema, &self.outputs, shard);
        let plain = std::mem::replace(&mut self.outputs, coded.into());
        let batch = self.sample(n);
        self.outputs = plain;
        batch
    }
}

impl ShardDraws<'_> {
    fn column(&self, shard: usize, key: &str) -> Option<&Value<'_>> {
        self.rows[shard].0.iter().find(|it| it.0 == key).map(|it| &it.1)
    }

    fn drawn(&self, shard: usize) -> usize {
        self.column(shard, "id").map_or(0, |ids| ids.shape[0])
    }

    /// The mass that a shard has left as its rows are taken, as a stack with the whole on top.
    fn masses_left(&self, shard: usize, replace: bool) -> Vec<f64> {
        let Supply { items, mass, .. } = self.supplies[shard];
        let rows: Vec<f64> = match self.column(shard, "probability") {
            _ if replace => return vec![mass],
            Some(column) => column.floats().map(|it| (it * mass).max(f64::MIN_POSITIVE)).collect(),
            None => vec![1.0; self.drawn(shard)],
        };
        // Summing from the end keeps light rows from being rounded away beside heavy ones.
        let undrawn =
            if rows.len() as u64 >= items { 0.0 } else { mass - rows.iter().sum::<f64>() };
        let mut left = vec![undrawn.max(0.0)];
        rows.iter().rev().for_each(|row| left.push(left[left.len() - 1] + row));
        left
    }

    /// Gives each of `n` items a shard and a row of it, and counts the rows needed from each shard.
    pub fn choose(&self, n: usize, replace: bool, seed: u64) -> Result<(Picks, Vec<usize>)> {
        let mut generator = Generator::seed_from_u64(seed);
        let mut left: Vec<_> =
            (0..self.rows.len()).map(|it| self.masses_left(it, replace)).collect();
        let by_mass =
            |left: &[Vec<f64>]| WeightedIndex::new(left.iter().map(|it| it[it.len() - 1]));
        let (mut picks, mut needed) = (memory::with_capacity(n)?, vec![0; left.len()]);
        let mut shards = by_mass(&left);
        left.first().ok_or_else(|| self.shortage(n))?;
        for _ in 0..n {
            let shard = shards.as_ref().map_err(|_| self.shortage(n))?.sample(&mut generator);
            picks.push((shard, needed[shard]));
            needed[shard] += 1;
            if left[shard].len() > 1 {
                left[shard].pop();
                shards = by_mass(&left);
            }
        }
        Ok((picks, needed))
    }

    fn shortage(&self, n: usize) -> Error {
        let (shards, items) =
            (self.rows.len(), self.supplies.iter().map(|it| it.items).sum::<u64>());
        Error::shortage(n, items, move || {
            format!(
                "{n} items were asked for, and the {shards} shards that answer have {items} eligible; \
             wait for the collectors, or give a timeout"
            )
        })
    }

    /// The batch of `picks`, or None if a shard drew too few rows for them.
    ///
    /// With `trim`, episodes are padded only to the longest that was picked.
    pub fn merge(&self, picks: &Picks, trim: bool) -> Result<Option<Batch>> {
        if picks.iter().any(|&(shard, row)| row >= self.drawn(shard)) {
            return Ok(None);
        }
        let steps = |&(shard, row): &(usize, usize)| {
            Some(self.column(shard, "mask")?.row_bytes(row).iter().filter(|&&it| it != 0).count())
        };
        let longest = trim.then(|| picks.iter().filter_map(steps).max()).flatten();
        join_rows(&self.rows, picks, longest).map(Some)
    }

    /// Turns each shard's own `probability` into the cluster's, and weighs each `n` rows as a batch.
    pub fn weigh(&self, batch: &mut Batch, picks: &Picks, n: usize, beta: f64) -> Result<()> {
        let total: f64 = self.supplies.iter().map(|it| it.mass).sum();
        let own = batch.column_mut("probability")?.as_slice_mut::<f32>()?;
        let masses =
            own.iter().zip(picks).map(|(&it, pick)| it as f64 * self.supplies[pick.0].mass);
        let masses = memory::collect(masses)?;
        own.iter_mut().zip(&masses).for_each(|(it, mass)| *it = (mass / total) as f32);
        let least_held = self.supplies.iter().filter(|it| it.items > 0).filter_map(|it| it.least);
        let weights = batch.column_mut("weight")?.as_slice_mut::<f32>()?;
        for (weights, masses) in weights.chunks_mut(n.max(1)).zip(masses.chunks(n.max(1))) {
            let least = masses.iter().copied().chain(least_held.clone()).fold(f64::MAX, f64::min);
            weights
                .iter_mut()
                .zip(masses)
                .for_each(|(it, mass)| *it = (least / mass).powf(beta) as f32);
        }
        Ok(())
    }
}

/// One batch of the shards' rows, each in the place that is given for it.
pub(crate) fn join_in_places(rows: &[Record<'_>], places: &[Vec<usize>]) -> Result<Batch> {
    let of_shard =
        |shard: usize| places[shard].iter().zip(0..).map(move |(&at, row)| (at, (shard, row)));
    let mut picks: Vec<_> = (0..places.len()).flat_map(of_shard).collect();
    picks.sort_unstable();
    join_rows(rows, &memory::collect(picks.into_iter().map(|(_, pick)| pick))?, None)
}

/// For each item, the position of its shard and a row of that shard's draw.
type Picks = Vec<(usize, usize)>;
