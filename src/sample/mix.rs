//! Batches that several samplers fill, in exact shares.

use std::sync::Arc;
use std::time::Duration;

use super::output::Source;
use super::plan::check_size;
use super::{Feedback, Order, Sampler, Unit, flat_ids};
use crate::batch::Shape;
use crate::error::{bail, ensure};
use crate::segment::Wait;
use crate::{Batch, Column, DType, Error, Result, Value};

/// Draws each batch from several samplers, interleaved. `source` says which gave an item.
///
/// Shares are exact: what rounding takes from a sampler is given back by later batches. A draw
/// that fails takes nothing from any of them.
pub struct Mix {
    samplers: Vec<Sampler>,
    blend: Blend,
}

impl Mix {
    /// Shares follow `weights` or, without them, the lengths of the samplers' buffers.
    ///
    /// Fails unless the samplers give the same keys and shapes. But a missing `weight` is 1,
    /// `probability` is dropped unless all have it, floats take the first sampler's type, and
    /// episodes are padded alike.
    pub fn new(samplers: Vec<Sampler>, weights: Option<&[f64]>) -> Result<Self> {
        let blend = Blend::new(&samplers.iter().collect::<Vec<_>>(), weights)?;
        Ok(Self { samplers, blend })
    }

    /// Draws `n` items now, or fails with [`Error::NotEnoughData`].
    pub fn sample(&mut self, n: usize) -> Result<Batch> {
        self.draw(n, Duration::ZERO)
    }

    fn draw(&mut self, n: usize, timeout: Duration) -> Result<Batch> {
        let mut samplers: Vec<_> = self.samplers.iter_mut().collect();
        Wait::new(timeout).for_data(|| self.blend.draw(&mut samplers, n))
    }

    /// Batches of `n`, without end. Each waits for data for up to `timeout`.
    pub fn batches(&mut self, n: usize, timeout: Duration) -> impl Iterator<Item = Result<Batch>> {
        std::iter::repeat_with(move || self.draw(n, timeout))
    }

    /// Gives each item's priority to the sampler that `source` names, as
    /// [`Sampler::update_priorities`] takes them. If any is invalid, none is set.
    pub fn update_priorities<'a>(
        &self,
        ids: impl Into<Value<'a>>,
        values: impl Into<Value<'a>>,
        source: impl Into<Value<'a>>,
    ) -> Result<usize> {
        route(&self.blend.feedbacks, &ids.into(), &values.into(), &source.into())
    }

    /// The samplers, to set a `beta` or to keep their states.
    pub fn samplers(&mut self) -> &mut [Sampler] {
        &mut self.samplers
    }
}

impl std::fmt::Debug for Mix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Mix").field(&self.samplers).field(&self.blend.weights).finish()
    }
}

/// A mix without its samplers, which Python shares with their other users.
pub(crate) struct Blend {
    pub feedbacks: Vec<Feedback>,
    columns: Vec<(Arc<str>, DType)>,
    weights: Option<Vec<f64>>,
    /// The items that each source is owed, between -1 and 1.
    owed: Vec<f64>,
    /// The source that last had too little. Asked first, it saves the others' work during a wait.
    scarce: usize,
}

impl Blend {
    pub fn new(samplers: &[&Sampler], weights: Option<&[f64]>) -> Result<Self> {
        ensure!(!samplers.is_empty(), Schema, "a mix needs at least one sampler");
        if let Some(weights) = weights {
            let total: f64 = weights.iter().sum();
            ensure!(
                weights.len() == samplers.len()
                    && weights.iter().all(|&weight| weight >= 0.0)
                    && total.is_normal(),
                Schema,
                "the weights {weights:?} do not fit; give {} finite ones that are not negative, \
                 and not all 0",
                samplers.len()
            );
        }
        let first = layout(samplers[0]);
        for (source, other) in samplers.iter().map(|sampler| layout(sampler)).enumerate() {
            for (key, ..) in first.iter().chain(&other) {
                let [one, other] = [&first, &other].map(|all| all.iter().find(|it| it.0 == *key));
                let agree = one.zip(other).is_some_and(|(one, other)| {
                    one.2 == other.2 && (one.1 == other.1 || one.1.is_float() && other.1.is_float())
                });
                let [one, other] = [one, other].map(|found| {
                    found.map_or("missing".into(), |(_, dtype, shape)| format!("{dtype}{shape:?}"))
                });
                ensure!(
                    agree,
                    Schema,
                    "{key:?} is {one} in sampler 0 and {other} in sampler {source}; give them one \
                     unit, and the fields that they share"
                );
            }
        }
        let mut columns: Vec<_> = first.into_iter().map(|(key, dtype, _)| (key, dtype)).collect();
        let weighted = samplers.iter().filter(|sampler| sampler.beta().is_some()).count();
        columns.extend((weighted > 0).then(|| ("weight".into(), DType::F32)));
        columns.extend((weighted == samplers.len()).then(|| ("probability".into(), DType::F32)));
        Ok(Self {
            feedbacks: samplers.iter().map(|sampler| sampler.feedback.clone()).collect(),
            columns,
            weights: weights.map(<[f64]>::to_vec),
            owed: vec![0.0; samplers.len()],
            scarce: 0,
        })
    }

    /// Draws at once, or leaves every sampler as it was.
    pub fn draw(&mut self, samplers: &mut [&mut Sampler], n: usize) -> Result<Batch> {
        check_size(n as u64)?;
        let (shares, owed) = self.shares(n)?;
        let mut parts = vec![Vec::new(); samplers.len()];
        let turns: Vec<_> = (self.scarce..samplers.len()).chain(0..self.scarce).collect();
        for (done, &source) in turns.iter().enumerate() {
            match self.offer(samplers[source], shares[source]) {
                Ok(part) => parts[source].push(part),
                Err(error) => {
                    turns[..done].iter().for_each(|&source| samplers[source].withdraw());
                    self.scarce = source;
                    // The writers that it needs may be waiting for another sampler's rate limit.
                    if samplers[source].options.rate_limit.is_none() {
                        samplers.iter().for_each(|sampler| sampler.forgive());
                    }
                    return Err(match error {
                        Error::NotEnoughData(cause) => {
                            Error::NotEnoughData(format!("sampler {source} of the mix: {cause}"))
                        }
                        other => other,
                    });
                }
            }
        }
        samplers.iter_mut().for_each(|sampler| sampler.accept());
        self.owed = owed;
        for ((sampler, parts), share) in samplers.iter_mut().zip(&mut parts).zip(shares) {
            // A pass has ended, and the next gives the rest. If it cannot, the batch is short:
            // failing now would lose what the others gave.
            while let missing @ 1.. = share - parts.iter().map(Batch::len).sum::<usize>()
                && let Ok(part) = self.offer(sampler, missing)
            {
                sampler.accept();
                parts.push(part);
            }
        }
        self.interleave(&parts)
    }

    /// The largest remainders round up, and what that leaves is owed to the next batch.
    fn shares(&self, n: usize) -> Result<(Vec<usize>, Vec<f64>)> {
        let length = |it: &Feedback| it.lanes.iter().map(|it| it.census().steps_held as f64).sum();
        let lengths = || self.feedbacks.iter().map(length).collect();
        let weights: Vec<f64> = self.weights.clone().unwrap_or_else(lengths);
        let total: f64 = weights.iter().sum();
        ensure!(
            total > 0.0 || n == 0,
            NotEnoughData,
            "every buffer of the mix is empty; write more, or wait for it by giving a timeout"
        );
        let due = weights.iter().zip(&self.owed).map(|(&weight, owed)| match weight > 0.0 {
            true => owed + n as f64 * (weight / total),
            false => 0.0,
        });
        let mut owed: Vec<f64> = due.collect();
        // Starting one lower, the shares never add up to more than n.
        let mut shares: Vec<_> = owed.iter().map(|due| (due - 1.0).max(0.0) as usize).collect();
        owed.iter_mut().zip(&shares).for_each(|(owed, &share)| *owed -= share as f64);
        for _ in shares.iter().sum()..n {
            let sources = (0..owed.len()).rev().filter(|&source| weights[source] > 0.0);
            let most = sources.max_by(|&a, &b| owed[a].total_cmp(&owed[b])).unwrap_or(0);
            (shares[most], owed[most]) = (shares[most] + 1, owed[most] - 1.0);
        }
        // Lengths change, and a source that drops out leaves its debt behind.
        owed.iter_mut().for_each(|owed| *owed = owed.clamp(-1.0, 1.0));
        Ok((shares, owed))
    }

    /// A sampler's share, in the types of the mix. It has yet to be accepted.
    fn offer(&self, sampler: &mut Sampler, share: usize) -> Result<Batch> {
        let mut part = Batch::new();
        sampler.offer(share, &mut part)?;
        let may_be_short = matches!(sampler.options.order, Order::Epochs(_));
        self.conform(part, if may_be_short { 0 } else { share }).inspect_err(|_| sampler.withdraw())
    }

    fn conform(&self, mut part: Batch, least: usize) -> Result<Batch> {
        let items = part.len();
        ensure!(
            items >= least,
            NotEnoughData,
            "{items} items are eligible for a share of {least}; write more, or wait for it by \
             giving a timeout"
        );
        let columns = self.columns.iter().map(|(key, dtype)| {
            let column = part.remove(key).map_or_else(|| Column::new(&vec![1.0_f32; items]), Ok)?;
            Ok((key.clone(), column.cast(*dtype, key)?))
        });
        Ok(Batch { columns: columns.collect::<Result<_>>()? })
    }

    /// Spreads each source's items evenly over the batch, so that any slice of it is a mix too.
    fn interleave(&self, parts: &[Vec<Batch>]) -> Result<Batch> {
        let mut items = Vec::new();
        for (source, parts) in parts.iter().enumerate() {
            let count = parts.iter().map(Batch::len).sum::<usize>() as f64;
            let rows = parts.iter().flat_map(|part| (0..part.len()).map(move |row| (part, row)));
            items.extend(
                rows.zip(0..).map(|(row, at)| ((f64::from(at) + 0.5) / count, source, row)),
            );
        }
        items.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut batch = Batch::new();
        for (at, (key, dtype)) in self.columns.iter().enumerate() {
            // Only episodes differ, and only in their length.
            let shapes = parts.iter().flatten().map(|part| part.columns[at].1.row_shape());
            let shape = [&[items.len()], shapes.max().unwrap_or_default()].concat();
            let mut column = Column::unfilled(*dtype, &shape)?;
            for (to, &(.., (part, row))) in items.iter().enumerate() {
                let row = part.columns[at].1.row(row);
                let (steps, padding) = column.row_mut(to).split_at_mut(row.len());
                steps.copy_from_slice(row);
                padding.fill(if &**key == "id" { u8::MAX } else { 0 });
            }
            batch.insert(key, column)?;
        }
        let sources: Vec<_> = items.iter().map(|item| item.1 as i64).collect();
        batch.insert("source", Column::new(&sources)?)?;
        Ok(batch)
    }
}

/// The keys that must agree, with the type and shape of one item. An episode has length 0.
fn layout(sampler: &Sampler) -> Vec<(Arc<str>, DType, Shape)> {
    let length = match &sampler.options.unit {
        Unit::Transitions(_) => None,
        Unit::Sequences(unit) => Some(unit.length.saturating_add(unit.burn_in)),
        Unit::Episodes(_) => Some(0),
    };
    let outputs = sampler.outputs.iter();
    (outputs.filter(|output| !matches!(output.source, Source::Weight | Source::Probability)))
        .map(|it| (it.key.clone(), it.dtype, it.column_shape(1, length)[1..].into()))
        .collect()
}

/// Sets priorities through the feedback that each item's `source` names.
pub(crate) fn route(
    feedbacks: &[Feedback],
    ids: &Value<'_>,
    values: &Value<'_>,
    source: &Value<'_>,
) -> Result<usize> {
    let (flat, items) = (flat_ids(ids)?, ids.shape.first().copied().unwrap_or(1));
    let sources = source.clone().into_dtype(DType::I64, "source")?;
    let sources: Vec<i64> = bytemuck::pod_collect_to_vec(&sources);
    if sources.len() != items || sources.iter().any(|&it| it as usize >= feedbacks.len()) {
        bail!(
            Schema,
            "source must name one of {} samplers for each of {items} items; pass the batch's own",
            feedbacks.len()
        );
    }
    let ids_of = |wanted: i64| {
        let own = |(at, &id)| if sources[at / (flat.len() / items)] == wanted { id } else { -1 };
        Column::new(&flat.iter().enumerate().map(own).collect::<Vec<_>>())?.reshaped(&ids.shape)
    };
    let own: Vec<_> = (0..feedbacks.len() as i64).map(ids_of).collect::<Result<_>>()?;
    let routes = || feedbacks.iter().zip(&own);
    routes().try_for_each(|(feedback, ids)| feedback.check(&ids.into(), values))?;
    routes().map(|(feedback, ids)| feedback.update_priorities(&ids.into(), values)).sum()
}
