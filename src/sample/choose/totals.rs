//! Ending a batch by the summed length of its varying values, which `max_total` asks for.

use crate::error::{bail, ensure};
use crate::sample::eligible::{ItemPool, Pick};
use crate::sample::output::{ColumnSource, SlotChoice};
use crate::sample::plan::Plan;
use crate::sample::unit_columns::of_sampler;
use crate::{Order, Result, SamplerOptions};

/// The limit on one key of the batch.
struct Total {
    leaf: usize,
    slots: SlotChoice,
    most: u64,
    /// The summed length of the items that the batch has so far.
    sum: u64,
}

/// Says how far a batch may go. An order offers it the items one by one, in the order of serving.
#[derive(Default)]
pub(crate) struct Totals {
    totals: Vec<Total>,
    has_items: bool,
    has_refused: bool,
    /// The rows of the one item that is being measured.
    item: Plan,
}

impl Totals {
    pub fn new(options: &SamplerOptions) -> Result<Self> {
        if options.max_total.is_empty() {
            return Ok(Self::default());
        }
        ensure!(
            matches!(options.order, Order::Fifo(_) | Order::Epochs(_)),
            Schema,
            "max_total needs the order Fifo or Epochs, in which the item that does not fit begins \
             the next batch"
        );
        // A key may be counted although `fields` leaves it out of the batches.
        let mut varying = of_sampler(&SamplerOptions { fields: None, ..options.clone() })?;
        varying.retain(|output| output.varies);
        let total = |(key, most): &(String, u64)| {
            ensure!(*most > 0, Schema, "max_total of {key:.300?} is 0; use 1 or more");
            let output = varying.iter().find(|output| *output.key == **key);
            let Some((ColumnSource::Stored(leaf), slots)) = output.map(|it| (it.source, it.slots))
            else {
                bail!(
                    Schema,
                    "max_total names {key:.300?}, which is no field of varying length; these \
                     batches have {:?}, and the number of items alone bounds a field of fixed length",
                    varying.iter().map(|output| &output.key).take(32).collect::<Vec<_>>()
                )
            };
            Ok(Total { leaf, slots, most: *most, sum: 0 })
        };
        let totals = options.max_total.iter().map(total).collect::<Result<_>>()?;
        Ok(Self { totals, ..Self::default() })
    }

    /// Whether there is any limit.
    #[inline]
    pub fn is_limited(&self) -> bool {
        !self.totals.is_empty()
    }

    /// Begins a batch.
    #[inline]
    pub fn reset(&mut self) {
        self.totals.iter_mut().for_each(|total| total.sum = 0);
        (self.has_items, self.has_refused) = (false, false);
    }

    /// Adds an item to the batch, unless it would take a sum past its limit or an earlier one would
    /// have. The first item always fits.
    #[inline]
    pub fn admits(&mut self, pool: &ItemPool, pick: Pick) -> bool {
        if self.is_limited() && !self.has_refused {
            self.add(pool, pick);
            let is_past = self.totals.iter().any(|total| total.sum > total.most);
            self.has_refused = std::mem::replace(&mut self.has_items, true) && is_past;
        }
        !self.has_refused
    }

    /// The summed length by each key.
    #[cfg(feature = "python")]
    pub fn sums(&self) -> impl Iterator<Item = u64> {
        self.totals.iter().map(|total| total.sum)
    }

    /// Whether the batch has ended before an item.
    #[inline]
    pub fn has_refused(&self) -> bool {
        self.has_refused
    }

    /// Whether a limit has been reached, so that the batch is not short of data.
    pub fn is_full(&self) -> bool {
        self.totals.iter().any(|total| total.sum >= total.most)
    }

    /// An item that cannot be planned or read adds nothing: the batch's own plan or gather then
    /// meets the same error, and knows whether a writer caused it.
    fn add(&mut self, pool: &ItemPool, pick: Pick) {
        self.item.picks.clear();
        self.item.picks.push(pick);
        if self.item.lay_out(pool).is_err() {
            return;
        }
        for total in &mut self.totals {
            let records = pool.values.records(total.leaf, total.slots.of(&self.item));
            let bytes: usize = records.iter().flatten().map(|record| record.value.len()).sum();
            let entry_bytes = pool.lanes.schema.leaves()[total.leaf].field.entry_bytes();
            total.sum += (bytes / entry_bytes.max(1)) as u64;
        }
    }
}
