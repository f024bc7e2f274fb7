//! Drawing one batch from the samplers of a mix, as one transaction over all of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::commit::deliver_oldest;
use super::feedback::PriorityUpdater;
use super::join::join_rows;
use super::output::ColumnSource;
use super::plan::check_size;
use crate::batch::memory::check_memory;
use crate::batch::{Shape, memory};
use crate::error::ensure;
use crate::{Batch, Column, DType, Error, Order, Record, Result, Sampler, Unit};

/// How a mix shares out a batch, and the columns that it gives. The samplers are kept apart, since
/// in Python they have other users too.
pub(crate) struct MixShares {
    pub feedbacks: Vec<PriorityUpdater>,
    /// The batch's keys and types, without `source`, which comes last.
    pub columns: Vec<(Arc<str>, DType)>,
    weights: Option<Vec<f64>>,
    /// The items that each source is owed, between -1 and 1.
    pub(super) owed: Vec<f64>,
    /// What `owed` becomes with each batch that is not yet delivered.
    undelivered: VecDeque<Vec<f64>>,
    /// The source that last had too little. Asked first, it saves the others' work during a wait.
    scarce: usize,
    /// Whether the other sources make up what one lacks.
    pub fills_up: bool,
}

impl MixShares {
    pub fn new(samplers: &[&Sampler], weights: Option<&[f64]>) -> Result<Self> {
        ensure!(!samplers.is_empty(), Schema, "a mix needs at least one sampler");
        ensure!(
            samplers.iter().all(|sampler| sampler.options.max_total.is_empty()),
            Schema,
            "a mix cannot keep its shares with a sampler that has max_total; draw from that one alone"
        );
        ensure!(
            samplers.iter().filter(|sampler| sampler.options.takes()).count() < 2,
            Schema,
            "a mix cannot take from two queues, or twice from one: it could lose one's items when \
             another consumer is first at the other; mix one queue with samplers that only look"
        );
        let first = layout(samplers[0]);
        for (source, other) in samplers.iter().map(|sampler| layout(sampler)).enumerate() {
            for (key, ..) in first.iter().chain(&other) {
                let [one, other] = [&first, &other].map(|all| all.iter().find(|it| it.0 == *key));
                let agree = one.zip(other).is_some_and(|(one, other)| {
                    one.2 == other.2 && (one.1 == other.1 || one.1.is_float() && other.1.is_float())
                });
                let [one, other] = [one, other].map(|found| {
                    found.map_or("missing".into(), |(_, dtype, (shape, varies))| {
                        format!(
                            "{dtype}{shape:?}{}",
                            if *varies { " of varying length" } else { "" }
                        )
                    })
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
        for (key, dtype) in &mut columns {
            let outputs = samplers.iter().flat_map(|sampler| sampler.outputs.iter());
            let types = outputs.filter(|output| output.key == *key).map(|output| output.dtype);
            *dtype = types.fold(*dtype, |widest, next| match next.size().cmp(&widest.size()) {
                std::cmp::Ordering::Greater => next,
                // Neither of float16 and bfloat16 holds the other.
                std::cmp::Ordering::Equal if next != widest => DType::F32,
                _ => widest,
            });
        }
        let weighted = samplers.iter().filter(|sampler| sampler.beta().is_some()).count();
        columns.extend((weighted > 0).then(|| ("weight".into(), DType::F32)));
        columns.extend((weighted == samplers.len()).then(|| ("probability".into(), DType::F32)));
        let mut shares = Self {
            feedbacks: samplers.iter().map(|sampler| sampler.feedback.clone()).collect(),
            columns,
            weights: None,
            undelivered: VecDeque::new(),
            owed: vec![0.0; samplers.len()],
            scarce: 0,
            fills_up: false,
        };
        shares.set_weights(weights).map(|()| shares)
    }

    pub fn weights(&self) -> Option<&[f64]> {
        self.weights.as_deref()
    }

    pub fn set_weights(&mut self, weights: Option<&[f64]>) -> Result<()> {
        if let Some(weights) = weights {
            let total: f64 = weights.iter().sum();
            ensure!(
                weights.len() == self.feedbacks.len()
                    && weights.iter().all(|&weight| weight >= 0.0)
                    && total.is_normal(),
                Schema,
                "the weights {weights:?} do not fit; give {} finite ones that are not negative, \
                 and not all 0",
                self.feedbacks.len()
            );
        }
        self.weights = weights.map(<[f64]>::to_vec);
        Ok(())
    }

    /// Splits `n` among the sources, and says what each is owed after. The largest remainders round up.
    pub fn split(&self, n: usize) -> Result<(Vec<usize>, Vec<f64>)> {
        check_size(n as u64)?;
        self.split_by(&self.weights_now(), n)
    }

    fn weights_now(&self) -> Vec<f64> {
        let length =
            |it: &PriorityUpdater| it.lanes.iter().map(|it| it.census().steps_held as f64).sum();
        self.weights.clone().unwrap_or_else(|| self.feedbacks.iter().map(length).collect())
    }

    /// Like [`Self::split`], where each source that has an entry in `all_of` gives just that many.
    /// It is owed nothing for it. None if no other source is left to give the rest.
    fn split_rest(&self, n: usize, all_of: &[Option<usize>]) -> Option<(Vec<usize>, Vec<f64>)> {
        let weights = self.weights_now().into_iter().zip(all_of);
        let weights: Vec<_> = weights.map(|(it, all)| all.map_or(it, |_| 0.0)).collect();
        let rest = n - all_of.iter().flatten().sum::<usize>();
        let (mut shares, owed) = self.split_by(&weights, rest).ok()?;
        shares.iter_mut().zip(all_of).for_each(|(share, all)| *share = all.unwrap_or(*share));
        Some((shares, owed))
    }

    fn split_by(&self, weights: &[f64], n: usize) -> Result<(Vec<usize>, Vec<f64>)> {
        let total: f64 = weights.iter().sum();
        if total == 0.0 && n > 0 {
            self.feedbacks.iter().try_for_each(|it| it.lanes.segment().ensure_owner())?;
            let empty =
                "every buffer of the mix is empty; write more, or wait for it by giving a timeout";
            return Err(Error::shortage(n, 0, || empty.into()));
        }
        let owed = self.undelivered.back().unwrap_or(&self.owed);
        let due = weights.iter().zip(owed).map(|(&weight, owed)| match weight > 0.0 {
            true => owed + n as f64 * (weight / total),
            false => 0.0,
        });
        let mut owed: Vec<f64> = due.collect();
        // Each share starts one below what is due, so that together they are never more than n.
        let mut shares: Vec<_> = owed.iter().map(|due| (due - 1.0).max(0.0) as usize).collect();
        owed.iter_mut().zip(&shares).for_each(|(owed, &share)| *owed -= share as f64);
        for _ in shares.iter().sum()..n {
            let sources = (0..owed.len()).rev().filter(|&source| weights[source] > 0.0);
            let most = sources.max_by(|&a, &b| owed[a].total_cmp(&owed[b])).unwrap_or(0);
            (shares[most], owed[most]) = (shares[most] + 1, owed[most] - 1.0);
        }
        // When the weights change, the debts no longer add up to 0, and could grow without this.
        owed.iter_mut().for_each(|owed| *owed = owed.clamp(-1.0, 1.0));
        Ok((shares, owed))
    }

    /// A sampler's share, in the types of the mix: one part, and more where a pass ends in it.
    fn parts(&self, sampler: &mut Sampler, share: usize) -> Result<Vec<Batch>> {
        let too_few = |items: usize| {
            Error::shortage(share, items as u64, move || {
                format!(
                    "{items} items are eligible for a share of {share}; write more, or wait for it \
                     by giving a timeout"
                )
            })
        };
        let (mut parts, mut items) = (Vec::new(), 0);
        while parts.is_empty() || items < share {
            let part = match sampler.draw_undelivered(share - items, None) {
                // No pass can follow the one that has ended, so the batch is short.
                Err(Error::NotEnoughData(_)) if items > 0 && !self.fills_up => break,
                Err(Error::NotEnoughData(_)) if items > 0 => return Err(too_few(items)),
                drawn => drawn?.map(|(part, _)| part).unwrap_or_default(),
            };
            items += part.len();
            if items < share && !matches!(sampler.options.order, Order::Epochs(_)) {
                // A queue's writers are waiting for these very items to be taken.
                if !self.fills_up && sampler.stalls_all_writers()? {
                    return Ok(vec![self.conform(part)?]);
                }
                return Err(too_few(items));
            }
            memory::reserve(&mut parts, 1)?;
            parts.push(self.conform(part)?);
        }
        Ok(parts)
    }

    fn conform(&self, mut part: Batch) -> Result<Batch> {
        let items = part.len();
        check_memory(items, 8)?;
        let columns = self.columns.iter().map(|(key, dtype)| {
            let column = part.remove(key).map_or_else(|| Column::new(&vec![1.0_f32; items]), Ok)?;
            Ok((key.clone(), column.cast(*dtype, key)?))
        });
        Ok(Batch { columns: columns.collect::<Result<_>>()? })
    }

    /// Spreads each source's items evenly over the batch, so that any slice of it is a mix too.
    fn interleave(&self, parts: &[Vec<Batch>]) -> Result<Batch> {
        let count = parts.iter().flatten().map(Batch::len).sum();
        let (mut items, mut records) = (memory::with_capacity(count)?, Vec::new());
        for (source, parts) in parts.iter().enumerate() {
            let count = parts.iter().map(Batch::len).sum::<usize>() as f64;
            let numbered = parts.iter().zip(records.len()..);
            let rows = numbered.flat_map(|(part, at)| (0..part.len()).map(move |row| (at, row)));
            items.extend(
                rows.zip(0..).map(|(row, at)| ((f64::from(at) + 0.5) / count, source, row)),
            );
            records.extend(parts.iter().map(Record::from));
        }
        items.sort_unstable_by(|a: &(f64, usize, _), b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let mut batch = join_rows(&records, &memory::collect(items.iter().map(|it| it.2))?, None)?;
        let sources = memory::collect(items.iter().map(|item| item.1 as i64))?;
        batch.insert("source", Column::new(&sources)?)?;
        Ok(batch)
    }
}

/// A mix together with its samplers, borrowed for one draw.
pub(crate) struct MixDraw<'a> {
    pub shares: &'a mut MixShares,
    pub samplers: Vec<&'a mut Sampler>,
}

impl MixDraw<'_> {
    /// Tries once to draw, for a caller that would wait up to `timeout`. A failure leaves every
    /// sampler as it was.
    pub fn try_draw(&mut self, n: usize, timeout: Duration) -> Result<Batch> {
        if !timeout.is_zero() {
            self.check_reachable(n)?;
        }
        loop {
            if let Some(batch) = self.draw_and_deliver(n)? {
                return Ok(batch);
            }
        }
    }

    /// None if another consumer of a queue has taken items first.
    fn draw_and_deliver(&mut self, n: usize) -> Result<Option<Batch>> {
        self.rewind();
        let (shares, owed) = self.shares.split(n)?;
        let mut limited = self.samplers.iter().zip(&shares);
        limited.try_for_each(|(sampler, &share)| sampler.check_still_ahead(share))?;
        let batch = self.draw_undelivered(&shares, owed).inspect_err(|error| {
            // The writers that one sampler needs may be waiting for any sampler's rate limit.
            if matches!(error, Error::NotEnoughData(_)) {
                self.samplers.iter().for_each(|sampler| sampler.release_writers());
            }
        })?;
        Ok(self.deliver_oldest().inspect_err(|_| self.rewind())?.then_some(batch))
    }

    /// Fails if a sampler could never give its share of `n`, so that a wait would never end.
    fn check_reachable(&self, n: usize) -> Result<()> {
        // Where shares follow the lengths, one that is too large now may shrink.
        if self.shares.weights.is_none() || self.shares.fills_up {
            let most = |sampler: &&mut Sampler| match sampler.options.order {
                Order::Epochs(_) => u64::MAX,
                _ => sampler.most_items,
            };
            let most = self.samplers.iter().map(most).fold(0, u64::saturating_add);
            ensure!(
                n as u64 <= most,
                Timeout,
                "{n} items can never be drawn at once: the samplers of this mix have at most \
                 {most} to give; draw fewer, or raise the capacities"
            );
            return Ok(());
        }
        let shares = self.samplers.iter().zip(self.shares.split(n)?.0);
        (shares.filter(|(sampler, _)| !matches!(sampler.options.order, Order::Epochs(_))))
            .try_for_each(|(sampler, share)| sampler.check_room(share))
    }

    pub fn rewind(&mut self) {
        self.shares.undelivered.clear();
        self.samplers.iter_mut().for_each(|sampler| sampler.rewind());
    }

    /// Draws a batch that each sampler can still take back.
    pub fn draw_undelivered(&mut self, shares: &[usize], owed: Vec<f64>) -> Result<Batch> {
        let (n, mut shares) = (shares.iter().sum(), shares.to_vec());
        let (mut drawn, mut all_of) = (self.draw_shares(&shares, owed), vec![None; shares.len()]);
        // Each share is drawn anew and in one piece, so that no item repeats where none may.
        while let (Err(Error::NotEnoughData(cause)), true) = (&drawn, self.shares.fills_up) {
            let source = self.shares.scarce;
            let Some(fewer) = shares[source].checked_sub(1) else { break };
            self.samplers[source].release_writers();
            all_of[source] = Some(fewer.min(cause.available as usize));
            let Some((rest, owed)) = self.shares.split_rest(n, &all_of) else {
                let short: Vec<_> = all_of.iter().map(|it| it.unwrap_or(0)).collect();
                for (at, &share) in short.iter().enumerate() {
                    // A queue's writers may be waiting for these very items to be taken.
                    if share > 0 && self.samplers[at].stalls_all_writers()? {
                        return self.draw_shares(&short, self.shares.owed.clone());
                    }
                }
                let found = short.iter().sum::<usize>() as u64;
                return Err(Error::shortage(n, found, move || {
                    format!(
                        "the samplers of the mix have {found} items together for a batch of {n}; \
                         write more, or wait for it by giving a timeout"
                    )
                }));
            };
            (drawn, shares) = (self.draw_shares(&rest, owed), rest);
        }
        drawn
    }

    fn draw_shares(&mut self, shares: &[usize], owed: Vec<f64>) -> Result<Batch> {
        self.samplers.iter_mut().for_each(|sampler| sampler.begin_undelivered());
        let batch = self.gather(shares);
        match batch {
            Ok(_) => self.shares.undelivered.push_back(owed),
            Err(_) => self.samplers.iter_mut().for_each(|sampler| sampler.undo_newest()),
        }
        batch
    }

    fn gather(&mut self, shares: &[usize]) -> Result<Batch> {
        let (mut parts, scarce) = (vec![Vec::new(); shares.len()], self.shares.scarce);
        for source in (scarce..shares.len()).chain(0..scarce) {
            parts[source] = match self.shares.parts(self.samplers[source], shares[source]) {
                Err(Error::NotEnoughData(cause)) => {
                    self.shares.scarce = source;
                    let (wanted, available, awaited) =
                        (cause.wanted, cause.available, cause.awaited.clone());
                    let wording = move || format!("sampler {source} of the mix: {cause}");
                    return Err(Error::shortage(wanted, available, wording).awaiting(awaited));
                }
                parts => parts?,
            };
        }
        self.shares.interleave(&parts)
    }

    pub fn deliver_oldest(&mut self) -> Result<bool> {
        let is_delivered = deliver_oldest(&mut self.samplers)?;
        if is_delivered && let Some(owed) = self.shares.undelivered.pop_front() {
            self.shares.owed = owed;
        }
        Ok(is_delivered)
    }
}

/// The keys that must agree, with the type and shape of one item, and whether its length varies. An
/// episode has length 0.
fn layout(sampler: &Sampler) -> Vec<(Arc<str>, DType, (Shape, bool))> {
    let length = match &sampler.options.unit {
        Unit::Transitions(_) | Unit::Windows(_) => None,
        Unit::Sequences(unit) => Some(unit.length.saturating_add(unit.burn_in)),
        Unit::Episodes(_) => Some(0),
    };
    let outputs = sampler.outputs.iter();
    (outputs.filter(|output| {
        !matches!(output.source, ColumnSource::Weight | ColumnSource::Probability)
    }))
    .map(|it| (it.key.clone(), it.dtype, (it.column_shape(1, length)[1..].into(), it.varies)))
    .collect()
}
