//! Drawing consecutive rows of groups: rows that share a label, wherever in a buffer they lie.

use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{RngExt, SeedableRng, seq::index};

use super::choose::Generator;
use crate::batch::memory;
use crate::{Error, Result};

/// Draws `n` items, each of `length` consecutive rows of a group, or of all its rows.
///
/// An item starts at a multiple of `stride`, or ends with its group. Groups are equally likely,
/// unless rows have `masses`: then each item is as likely as its first row, and may repeat.
/// It gives the rows of each item, and its chance over that of the least likely item.
pub(crate) fn draw_from_groups(
    labels: &[i64],
    masses: Option<&[f64]>,
    (length, stride): (Option<usize>, usize),
    (n, replace, seed): (usize, bool, u64),
) -> Result<Vec<(Vec<usize>, f64)>> {
    let mut generator = Generator::seed_from_u64(seed);
    let (mut rows, fewest) = (memory::collect(0..labels.len())?, length.unwrap_or(1));
    rows.sort_by_key(|&row| labels[row]);
    let groups = rows.chunk_by(|&a, &b| labels[a] == labels[b]);
    let groups = memory::collect(groups.filter(|group| group.len() >= fewest))?;
    let (found, needed) = (groups.len(), if replace || masses.is_some() { 1 } else { n });
    if found < needed {
        let why =
            move || format!("{n} are wanted, but {found} groups have {fewest} records or more");
        return Err(Error::shortage(needed, found as u64, why));
    }

    let last_start = |group: usize| length.map_or(0, |length| groups[group].len() - length);
    let items_in = |group| last_start(group).div_ceil(stride) + 1;
    let item = |group: usize, number: usize| {
        let rest = &groups[group][last_start(group).min(number * stride)..];
        &rest[..length.unwrap_or(rest.len())]
    };
    let Some(masses) = masses else {
        let chosen = match replace {
            true => memory::collect((0..n).map(|_| generator.random_range(0..found)))?,
            false => index::sample(&mut generator, found, n).into_vec(),
        };
        let any_item = |group| item(group, generator.random_range(0..items_in(group))).to_vec();
        return memory::collect(chosen.into_iter().map(any_item).map(|rows| (rows, 1.0)));
    };
    let items = (0..found).flat_map(|group| (0..items_in(group)).map(move |at| item(group, at)));
    let items = memory::collect(items)?;
    let weights = items.iter().map(|rows| masses[rows[0]]);
    let least = weights.clone().fold(f64::MAX, f64::min);
    let by_mass = WeightedIndex::new(weights)
        .map_err(|error| Error::Schema(format!("{error}: lower the priorities' exponent")))?;
    let chosen = by_mass.sample_iter(generator).take(n).map(|at| items[at]);
    memory::collect(chosen.map(|rows| (rows.to_vec(), masses[rows[0]] / least)))
}
