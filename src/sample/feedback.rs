//! Priorities on their way back from a learner.

use std::borrow::Cow;
use std::sync::Arc;

use super::eligible::Rule;
use crate::batch::{memory, same_when_squeezed};
use crate::error::{bail, ensure};
use crate::lane::{Lanes, stored_priority};
use crate::{DType, Result, Value};

/// Knows which steps of an item its priority belongs to. It needs nothing of the sampler's state,
/// so it can be used while another thread draws.
#[derive(Clone)]
pub(crate) struct PriorityUpdater {
    pub lanes: Arc<Lanes>,
    /// The positions before an item's anchor, if items have positions.
    pub burn_in: Option<BurnIn>,
    /// With a burn-in: the stride, if the steps that have an item's priority are its multiples.
    pub stride: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct BurnIn {
    pub steps: usize,
    /// The positions of a whole item, which has these at its start.
    pub item_length: Option<usize>,
}

/// Ids of any shape and any numeric type, flat.
pub(crate) fn flat_ids<'a>(ids: &'a Value<'_>) -> Result<Cow<'a, [i64]>> {
    ids.ensure_regular("ids")?;
    if let (DType::I64, Ok(ids)) = (ids.dtype, bytemuck::try_cast_slice(&ids.bytes)) {
        return Ok(Cow::Borrowed(ids));
    }
    ensure!(ids.dtype != DType::Bool, Schema, "\"ids\" is a mask; give the ids that it selects");
    let bytes = ids.clone().into_dtype(DType::I64, "ids")?;
    memory::collect(bytes.as_chunks().0.iter().map(|&id| i64::from_ne_bytes(id))).map(Cow::Owned)
}

impl PriorityUpdater {
    pub(super) fn of_items(lanes: &Arc<Lanes>, rule: &Rule) -> Self {
        let (steps, item_length) = (rule.burn_in() as usize, rule.length().map(|it| it as usize));
        Self {
            lanes: lanes.clone(),
            burn_in: rule.has_positions().then_some(BurnIn { steps, item_length }),
            stride: (matches!(rule, Rule::Sequences(it) if !it.cross_episodes) && steps > 0)
                .then_some(rule.stride())
                .filter(|_| !rule.has_closing_items()),
        }
    }

    /// Refuses flat ids that begin no sequence. They are those of the burn-in, as in `id[:, 0]`.
    fn check_anchors(&self, ids: &[i64]) -> Result<()> {
        let (Some(stride), lanes) = (self.stride, &*self.lanes) else { return Ok(()) };
        let steps =
            ids.iter().filter_map(|&id| lanes.ids().locate(id)).filter_map(|(lane, row)| {
                lanes
                    .lane(lane)
                    .read(|held| held.holds(row).then(|| lanes.place_at(held.slot(row))))
            });
        let mut steps = steps.peekable();
        ensure!(
            steps.peek().is_none() || steps.any(|place| place.step.is_multiple_of(stride)),
            Schema,
            "none of these ids has a sequence's priority, which is with its first step after the \
             burn-in; give the batch's whole ids"
        );
        Ok(())
    }

    pub fn update_priorities(&self, ids: &Value<'_>, values: &Value<'_>) -> Result<usize> {
        self.lanes.segment().ensure_live()?;
        self.lanes.segment().ensure_owner()?;
        let is_flat = ids.shape.len() == 1;
        let (ids, floats) = (priority_ids(self.burn_in, ids, values)?, values.floats());
        if is_flat {
            self.check_anchors(&ids)?;
        }
        if floats.len() == ids.len() {
            self.lanes.update_priorities(&ids, floats)
        } else {
            self.lanes.update_priorities(&ids, std::iter::repeat_n(floats.sum(), ids.len()))
        }
    }
}

/// The ids that `values` would set, without padding, and the value for each. It fails as an update
/// would, so a caller that splits an update can check all of it first.
pub(crate) fn checked_priorities(
    burn_in: Option<BurnIn>,
    ids: &Value<'_>,
    values: &Value<'_>,
) -> Result<(Vec<i64>, Vec<f64>)> {
    let (ids, floats) = (priority_ids(burn_in, ids, values)?, memory::collect(values.floats())?);
    let set = ids.iter().zip(floats.iter().copied().cycle()).filter(|&(&id, _)| id != -1);
    set.map(|(&id, value)| stored_priority(value).map(|_| (id, value))).collect()
}

/// An id for each of `values`, or any number of them for a scalar.
fn priority_ids<'a>(
    burn_in: Option<BurnIn>,
    ids: &'a Value<'_>,
    values: &Value<'_>,
) -> Result<Cow<'a, [i64]>> {
    ensure!(values.dtype.is_number(), Schema, "priorities must be numbers, not {}", values.dtype);
    values.ensure_regular("priority")?;
    let flat = flat_ids(ids)?;
    let fits = |shape: &[usize]| same_when_squeezed(shape, &values.shape);
    match (burn_in, &ids.shape[..]) {
        (Some(BurnIn { steps: burn_in, item_length }), &[items, length]) if burn_in < length => {
            let whole = item_length.filter(|_| burn_in > 0).unwrap_or(length);
            ensure!(
                length == whole,
                Schema,
                "ids of shape [{items}, {length}] do not show where the burn-in ends; give \
                     the batch's whole ids, of shape [{items}, {whole}], with [{items}] or \
                     [{items}, {}] priorities",
                whole - burn_in
            );
            let learnt = flat.chunks_exact(length).map(|ids| &ids[burn_in..]);
            let ids: Vec<i64> = if fits(&[items]) {
                memory::collect(learnt.map(|ids| ids[0]))?
            } else if fits(&[items, length - burn_in]) {
                memory::collect(learnt.flatten().copied())?
            } else if fits(&[items, length]) {
                let masked = flat.iter().enumerate();
                memory::collect(
                    masked.map(|(at, &id)| if at % length < burn_in { -1 } else { id }),
                )?
            } else {
                bail!(
                    Schema,
                    "priorities of shape {:?} do not fit; give [{items}] or [{items}, {length}]",
                    values.shape
                )
            };
            Ok(ids.into())
        }
        (_, shape) if fits(shape) || values.shape.is_empty() => Ok(flat),
        (_, shape) => bail!(
            Schema,
            "priorities of shape {:?} do not fit ids of shape {shape:?}; give one for each",
            values.shape
        ),
    }
}
