//! Drawing from a queue: which units and options it allows, and a draw that races with other
//! consumers for the same items.

use std::time::{Duration, Instant};

use super::draw::Payment;
use super::eligible::Rule;
use super::gather::Destination;
use super::output::OutputColumn;
use crate::error::{bail, ensure};
use crate::lane::{Lanes, Pins, QueueUnit, StoredEpisodes, StoredSequences};
use crate::{
    ClosingRows, Episodes, Order, Result, Sampler, SamplerOptions, Sequences, Transitions, Unit,
    host,
};

/// How long a draw goes on copying batches that other consumers take first.
const PATIENCE: Duration = Duration::from_millis(5);

const CLOSING_ROWS: [(ClosingRows, &str); 2] =
    [(ClosingRows::Rlds, "rlds"), (ClosingRows::Dreamer, "dreamer")];

impl Unit {
    /// The stored form, if a queue can have such items.
    fn of_queue(&self) -> Option<QueueUnit> {
        let name = |style| CLOSING_ROWS.iter().find(|it| Some(it.0) == style).map(|it| it.1.into());
        Some(match self.clone() {
            Self::Transitions(Transitions { n_step: 1, min_step: 0, .. }) => QueueUnit::Transitions,
            Self::Sequences(unit) => QueueUnit::Sequences(StoredSequences {
                length: unit.length,
                burn_in: unit.burn_in,
                stride: unit.stride,
                pad: unit.pad,
                cross_episodes: unit.cross_episodes,
                closing_rows: name(unit.closing_rows),
                first_only: unit.first_only,
                previous: unit.previous,
                n_step: unit.n_step,
                gamma: unit.gamma,
            }),
            Self::Episodes(Episodes { max_length, closing_rows }) => {
                QueueUnit::Episodes(StoredEpisodes { max_length, closing_rows: name(closing_rows) })
            }
            _ => return None,
        })
    }

    pub(crate) fn to_queue_unit(&self) -> Result<QueueUnit> {
        match self.of_queue() {
            Some(unit) => Ok(unit),
            None => bail!(
                Schema,
                "a queue holds single steps, Sequences or Episodes, and not Windows or transitions \
                 with n_step or min_step; give queue=True, or Sequences with those options"
            ),
        }
    }
}

impl From<&QueueUnit> for Unit {
    fn from(unit: &QueueUnit) -> Self {
        let style = |name: Option<String>| {
            CLOSING_ROWS.iter().find(|it| Some(it.1) == name.as_deref()).map(|it| it.0)
        };
        match unit.clone() {
            QueueUnit::Transitions => Transitions::new().into(),
            QueueUnit::Sequences(unit) => Self::Sequences(Sequences {
                length: unit.length,
                burn_in: unit.burn_in,
                stride: unit.stride,
                pad: unit.pad,
                cross_episodes: unit.cross_episodes,
                closing_rows: style(unit.closing_rows),
                first_only: unit.first_only,
                previous: unit.previous,
                n_step: unit.n_step,
                gamma: unit.gamma,
            }),
            QueueUnit::Episodes(StoredEpisodes { max_length, closing_rows }) => {
                Episodes { max_length, closing_rows: style(closing_rows) }.into()
            }
        }
    }
}

/// Fails unless a new buffer's lanes can complete an item of its queue, if it is one.
pub(crate) fn check_queue(options: SamplerOptions) -> Result<()> {
    let lanes: &Lanes = &options.source.lanes.clone();
    let Some(queue) = lanes.queue() else { return Ok(()) };
    let options = options.unit(queue.unit);
    Rule::new(&options.unit, lanes, false)?;
    super::unit_columns::of_sampler(&options)?;
    super::choose::check_skips_no_step(&options.unit)?;
    let (least, rows) = (queue.unit.least_rows(lanes.depth()), lanes.lane_capacity());
    ensure!(
        least <= rows,
        Schema,
        "an item of {} could never fit in this queue: it needs {least} rows of one lane, and a lane \
         has {rows}; raise the capacity to {} or more, or use fewer lanes",
        queue.unit,
        least.saturating_mul(lanes.count() as u64)
    );
    Ok(())
}

impl SamplerOptions {
    /// Whether its draws take items out of a queue.
    #[inline]
    pub(crate) fn takes(&self) -> bool {
        matches!(self.order, Order::Fifo(_)) && self.source.lanes.queue().is_some()
    }

    /// Refuses what would make a queue's consumers disagree, or lose its items.
    pub(super) fn check_for_queue(&self) -> Result<()> {
        let Some(queue) = self.source.lanes.queue() else { return Ok(()) };
        let location = queue.lanes.location();
        ensure!(
            self.rate_limit.is_none(),
            Schema,
            "{location} is a queue, whose capacity already holds its writers back; leave out rate_limit"
        );
        if !self.takes() {
            return Ok(());
        }
        ensure!(
            self.unit.of_queue().is_some_and(|unit| unit.items() == queue.unit.items()),
            Schema,
            "{location} is a queue of {}, and this sampler has another unit; give Fifo the queue's \
             unit, or look without taking in another order",
            queue.unit
        );
        let narrowing = [
            ("lanes", self.lanes.is_some()),
            ("episodes", self.episodes.is_some()),
            ("where", self.where_key.is_some()),
            ("newest", self.newest.is_some()),
            ("skip_newest", self.skip_newest > 0),
        ];
        if let Some((option, _)) = narrowing.iter().find(|(_, is_given)| *is_given) {
            bail!(
                Schema,
                "the Fifo samplers of the queue {location} share one position, so none can keep to \
                 a part of it; leave out {option}, or look without taking in another order"
            );
        }
        Ok(())
    }
}

impl Sampler {
    /// Draws `outputs` of up to `n` items and, in a queue, takes them. With `is_leased`, it gives
    /// the pins that keep their rows.
    ///
    /// It copies and then takes, so it holds nothing that a stopped process could keep from others.
    /// Once it has lost the swap for [`PATIENCE`], it pins and takes before it copies: a large batch
    /// would otherwise lose to small ones for ever.
    pub(super) fn take(
        &mut self,
        n: usize,
        outputs: &[OutputColumn],
        destination: &mut dyn Destination,
        is_leased: bool,
    ) -> Result<Option<Pins>> {
        let (lanes, mut first_loss) = (self.pool.lanes.clone(), None::<Instant>);
        loop {
            let has_lost = first_loss.is_some_and(|at| at.elapsed() >= PATIENCE);
            let mut pins = (is_leased || has_lost).then(|| Pins::new(&lanes)).transpose()?;
            let is_pinned = pins.is_some();
            self.choose(n, None)?;
            self.plan_rows(pins.as_mut(), Payment::Now)?;
            // Nothing that can fail may follow the swap, and hindsight calls the user's code.
            if has_lost && self.relabeller.is_none() {
                destination.prepare(outputs, self.plan.items, self.plan.length)?;
                if self.chooser.take(&lanes)? {
                    host::uninterrupted(|| self.gather_and_derive(outputs, destination, true))?;
                    return Ok(pins);
                }
            } else {
                let is_whole = match self.gather_and_derive(outputs, destination, is_pinned) {
                    Err(error) if !is_pinned && self.plan.explains(&error, &lanes) => false,
                    is_whole => is_whole?,
                };
                if is_whole && (n == 0 || self.chooser.take(&lanes)?) {
                    return Ok(pins);
                }
            }
            first_loss.get_or_insert_with(Instant::now);
        }
    }

    /// Whether it takes from a queue to which no writer can add before more is taken.
    pub(super) fn stalls_all_writers(&self) -> Result<bool> {
        let Some(queue) = self.pool.lanes.queue().filter(|_| self.options.takes()) else {
            return Ok(false);
        };
        let mut cursors = Vec::new();
        queue.read(&mut cursors);
        queue.all_writers_wait(&cursors)
    }
}
