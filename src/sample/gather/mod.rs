//! The third stage of a draw, and the one gather: from a plan's slots into a batch's columns.
//!
//! It reads values only through `Values`, and writes to a `destination`. `fields` copies the
//! immutable fields, on several `threads` if they are large, and `varying` those that vary in
//! length. `coded` leaves compressed frames as they are, for a cluster. This file fills the rest.
//! Nothing that it copies may be trusted until `validate` has passed the plan.

#[cfg(feature = "python")]
pub(super) mod coded;
mod destination;
mod fields;
mod threads;
mod varying;

use std::borrow::Cow;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::output::{ColumnSource, OutputColumn};
use super::plan::Plan;
use crate::Result;
use crate::batch::memory;
use crate::lane::{Flags, Lanes, NO_SLOT};
use crate::values::{Access, Request, Values};
use fields::copy_fields;
use varying::copy_varying_fields;

pub(crate) use destination::Destination;
pub(super) use varying::varying_column;

/// For each output that is an n-step return: its position, its leaf, and the rewards to sum.
pub(super) type GatheredRewards = SmallVec<[(usize, usize, Vec<u8>); 1]>;

/// Fills every output but the n-step returns, whose rewards it gives for `derive` to sum.
pub(super) fn gather(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    destination: &mut dyn Destination,
) -> Result<GatheredRewards> {
    let lanes = &*values.lanes;
    destination.prepare(outputs, plan.items, plan.length)?;
    // The choice has just read the rows' flags, which the fields would push out of the cache.
    put_metadata(lanes, plan, outputs, destination)?;
    copy_fields(values, plan, outputs, destination)?;
    copy_varying_fields(values, plan, outputs, destination)?;
    #[cfg(feature = "python")]
    if let Some(ColumnSource::CodedFrames(shard)) = outputs.last().map(|output| output.source) {
        coded::copy_coded_frames(values, plan, outputs, destination, shard)?;
    }
    // Mutable fields and rewards are read in one call, so that a step's come from one update.
    let (mut rewards, mut together) = (GatheredRewards::new(), SmallVec::<[_; 2]>::new());
    for (at, (output, out)) in outputs.iter().zip(destination.columns()).enumerate() {
        match output.source {
            ColumnSource::Stored(leaf) if output.immutable_leaf(lanes).is_none() => {
                together.push(Request::new(leaf, output.slots.of(plan), out));
            }
            ColumnSource::Return(leaf, _) => {
                let bytes = plan.summed.len().saturating_mul(lanes.schema.leaves()[leaf].width);
                rewards.push((at, leaf, memory::zeros(bytes)?));
            }
            _ => {}
        }
    }
    together
        .extend(rewards.iter_mut().map(|(_, leaf, out)| Request::new(*leaf, &plan.summed, out)));
    values.gather(&mut together, Access::Scattered)?;
    drop(together);
    Ok(rewards)
}

/// Fills the outputs that come from the plan and the rows' metadata, and not from their fields.
fn put_metadata(
    lanes: &Lanes,
    plan: &Plan,
    outputs: &[OutputColumn],
    destination: &mut dyn Destination,
) -> Result<()> {
    let all_flags = lanes.all_flags();
    // `end` may flag a step at any moment, so a discount follows the flag that the batch shows.
    let mut shown_terminated: Option<&[u8]> = None;
    for (output, out) in outputs.iter().zip(destination.columns()) {
        let (slots, ids) = (output.slots.of(plan), &output.slots.list(plan).ids);
        let flags = || slots.iter().map(move |&slot| all_flags.at(slot));
        let places = || slots.iter().map(|&slot| lanes.place_at(slot));
        match output.source {
            ColumnSource::Stored(_) | ColumnSource::Return(..) => {}
            ColumnSource::Discount(gamma) => {
                let is_terminated = |&slot: &u32| all_flags.at(slot).intersects(Flags::TERMINATED);
                let terminated = match shown_terminated {
                    Some(shown) => Cow::Borrowed(shown),
                    None => {
                        memory::collect(plan.last_summed().iter().map(is_terminated).map(u8::from))?
                            .into()
                    }
                };
                put_discounts(out, gamma, &plan.reach, &terminated);
            }
            ColumnSource::Flag(flag) => {
                put(out, flags().map(|flags| flags.intersects(flag)));
                if &*output.key == "terminated" {
                    shown_terminated = Some(out);
                }
            }
            ColumnSource::HasNext => {
                put(out, flags().map(|it| it & (Flags::STEP | Flags::NO_NEXT) == Flags::STEP))
            }
            ColumnSource::Id => out.copy_from_slice(bytemuck::cast_slice(ids)),
            ColumnSource::Lane => put(
                out,
                slots.iter().map(|&it| if it == NO_SLOT { 0 } else { lanes.lane_of(it) as i64 }),
            ),
            ColumnSource::Episode => put(out, places().map(|place| place.episode)),
            ColumnSource::Step => put(out, places().map(|place| place.step)),
            ColumnSource::Priority => put(out, slots.iter().map(|&slot| lanes.priority_at(slot))),
            ColumnSource::Mask => put(out, plan.main.obs.iter().map(|&slot| slot != NO_SLOT)),
            ColumnSource::IsInside => put(out, ids.iter().map(|&id| id >= 0)),
            ColumnSource::NextRow => {
                let rows = (0..plan.length.unwrap_or(1) as i64).cycle().zip(&plan.reach);
                put(
                    out,
                    rows.map(|(row, &reach)| if reach == 0 { 0 } else { row + i64::from(reach) }),
                )
            }
            ColumnSource::IsLast => {
                put(out, plan.main.obs.iter().zip(ids).map(|(&obs, &id)| obs != NO_SLOT && id < 0))
            }
            ColumnSource::Probability => put(out, plan.probability.iter().copied()),
            ColumnSource::Weight => put(out, plan.weight.iter().copied()),
            #[cfg(feature = "python")]
            ColumnSource::FrameNumbers(_) | ColumnSource::CodedFrames(_) => {}
        }
    }
    Ok(())
}

/// Writes gamma to the power of each reach: 0 for a return that is terminated, or sums nothing.
fn put_discounts(out: &mut [u8], gamma: f64, reach: &[u32], terminated: &[u8]) {
    let most = reach.iter().copied().fold(0, u32::max) as usize;
    let powers = std::iter::successors(Some(gamma), |power| Some(power * gamma));
    let powers = std::iter::once(0.0).chain(powers.take(most)).map(|power| power as f32);
    let powers = &powers.collect::<SmallVec<[f32; 16]>>()[..];
    let steps = reach.iter().zip(terminated).map(|(&reach, &end)| if end == 0 { reach } else { 0 });
    put(out, steps.map(|steps| powers[steps as usize]));
}

/// Writes `values` into `out`, one after another.
#[inline]
pub(super) fn put<T: NoUninit>(out: &mut [u8], values: impl Iterator<Item = T>) {
    for (cell, value) in out.chunks_exact_mut(size_of::<T>()).zip(values) {
        cell.copy_from_slice(bytemuck::bytes_of(&value));
    }
}
