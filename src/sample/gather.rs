//! The one gather: from a plan's slots into columns.

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::fields::copy_fields;
use super::output::{OutputColumn, Source};
use super::plan::Plan;
use crate::batch::{Number, memory};
use crate::lane::NO_SLOT;
use crate::lane::{Flags, Lanes};
use crate::values::{Access, Request, Values};
use crate::{Batch, Column, DType, Result};

/// Where a batch goes.
pub(crate) trait Sink {
    /// Has a column ready for each output, of [its shape](OutputColumn::column_shape).
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()>;

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]>;

    fn column(&mut self, at: usize) -> &mut [u8] {
        self.columns().swap_remove(at)
    }
}

/// Columns that fit are filled again, and any others replaced.
impl Sink for Batch {
    fn prepare(
        &mut self,
        outputs: &[OutputColumn],
        items: usize,
        length: Option<usize>,
    ) -> Result<()> {
        let fits = |((key, column), output): (&(std::sync::Arc<str>, Column), &OutputColumn)| {
            (key, column.dtype()) == (&output.key, output.dtype)
                && column.shape() == &output.column_shape(items, length)[..]
        };
        let kept = self.columns.iter().zip(outputs).take_while(|&pair| fits(pair)).count();
        self.columns.truncate(kept);
        self.columns.reserve(outputs.len() - kept);
        for output in &outputs[kept..] {
            let column = Column::unfilled(output.dtype, &output.column_shape(items, length))?;
            self.columns.push((output.key.clone(), column));
        }
        Ok(())
    }

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        self.columns.iter_mut().map(|(_, column)| column.bytes_mut()).collect()
    }
}

/// Fills every output. The rows may be torn until the plan says otherwise.
pub(super) fn gather(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    sink: &mut dyn Sink,
) -> Result<()> {
    let lanes = &*values.lanes;
    sink.prepare(outputs, plan.items, plan.length)?;
    copy_fields(values, plan, outputs, sink)?;
    let all_flags = lanes.all_flags();
    for (output, out) in outputs.iter().zip(sink.columns()) {
        let (slots, ids) = (output.slots.of(plan), &output.slots.track(plan).ids);
        let flags = || slots.iter().map(move |&slot| all_flags.at(slot));
        let places = || slots.iter().map(|&slot| lanes.place_at(slot));
        match output.source {
            Source::Stored(_) => {}
            Source::Return(leaf, _) if lanes.schema.leaves()[leaf].field.mutable => {}
            Source::Return(leaf, _) => {
                let mut rewards = room_for_rewards(lanes, plan, leaf)?;
                values.gather_one(leaf, &plan.summed, &mut rewards)?;
                sum_rewards(lanes, plan, output, &rewards, out);
            }
            Source::Discount(gamma) => {
                let most = plan.reach.iter().copied().max().unwrap_or(0) as usize;
                let powers = std::iter::successors(Some(1.0), |power| Some(power * gamma));
                let powers: SmallVec<[f64; 16]> = powers.take(most + 1).collect();
                let discounts = plan.side.step.iter().zip(&plan.reach).map(|(&last, &reach)| {
                    f32::from(!all_flags.at(last).intersects(Flags::TERMINATED))
                        * powers[reach as usize] as f32
                });
                put(out, discounts);
            }
            Source::Flag(flag) => put(out, flags().map(|flags| flags.intersects(flag))),
            Source::HasNext => put(
                out,
                flags().map(|it| it.intersects(Flags::STEP) && !it.intersects(Flags::NO_NEXT)),
            ),
            Source::Id => out.copy_from_slice(bytemuck::cast_slice(ids)),
            Source::Lane => {
                put(out, ids.iter().map(|&id| lanes.ids().locate(id).map_or(0, |it| it.0 as i64)))
            }
            Source::Episode => put(out, places().map(|place| place.episode)),
            Source::Step => put(out, places().map(|place| place.step)),
            Source::Priority => put(out, slots.iter().map(|&slot| lanes.priority_at(slot))),
            Source::Mask => put(out, plan.main.obs.iter().map(|&slot| slot != NO_SLOT)),
            Source::IsLast => {
                put(out, plan.main.obs.iter().zip(ids).map(|(&obs, &id)| obs != NO_SLOT && id < 0))
            }
            Source::Probability => put(out, plan.probability.iter().copied()),
            Source::Weight => put(out, plan.weight.iter().copied()),
        }
    }
    if lanes.schema.has_mutable() { gather_mutable(values, plan, outputs, sink) } else { Ok(()) }
}

#[inline]
fn put<T: NoUninit>(out: &mut [u8], values: impl Iterator<Item = T>) {
    for (cell, value) in out.chunks_exact_mut(size_of::<T>()).zip(values) {
        cell.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

/// Fills the outputs that come from mutable leaves.
fn gather_mutable(
    values: &Values,
    plan: &Plan,
    outputs: &[OutputColumn],
    sink: &mut dyn Sink,
) -> Result<()> {
    let lanes = &*values.lanes;
    let is_mutable = |leaf: usize| lanes.schema.leaves()[leaf].field.mutable;
    let (mut wanted, mut returns) = (Vec::new(), Vec::new());
    for (output, out) in outputs.iter().zip(sink.columns()) {
        match output.source {
            Source::Stored(leaf) if is_mutable(leaf) => {
                wanted.push(Request::new(leaf, output.slots.of(plan), out));
            }
            Source::Return(leaf, _) if is_mutable(leaf) => {
                returns.push((leaf, room_for_rewards(lanes, plan, leaf)?, output, out));
            }
            _ => {}
        }
    }
    wanted.extend(
        returns.iter_mut().map(|(leaf, rewards, ..)| Request::new(*leaf, &plan.summed, rewards)),
    );
    values.gather(&mut wanted, Access::Scattered)?;
    for (_, rewards, output, out) in returns {
        sum_rewards(lanes, plan, output, &rewards, out);
    }
    Ok(())
}

fn room_for_rewards(lanes: &Lanes, plan: &Plan, leaf: usize) -> Result<Vec<u8>> {
    memory::zeros(plan.summed.len().saturating_mul(lanes.schema.leaves()[leaf].width))
}

/// Fills an output of returns from the rewards of the plan's summed steps.
fn sum_rewards(lanes: &Lanes, plan: &Plan, output: &OutputColumn, rewards: &[u8], out: &mut [u8]) {
    if let Source::Return(leaf, gamma) = output.source {
        let leaf = &lanes.schema.leaves()[leaf];
        discount(rewards, leaf.field.dtype, leaf.width, &plan.reach, gamma, output.dtype, out);
    }
}

/// Sums each item's `reach` of rewards, which are `width` bytes each, into values of `dtype`.
pub(super) fn discount(
    bytes: &[u8],
    stored: DType,
    width: usize,
    reach: &[u32],
    gamma: f64,
    dtype: DType,
    out: &mut [u8],
) {
    let (size, mut rest) = (stored.size(), bytes);
    if (stored, dtype, width) == (DType::F32, DType::F32, size) {
        let mut rest = bytes.as_chunks().0;
        let add =
            |later: f64, &reward: &[u8; 4]| f64::from(f32::from_ne_bytes(reward)) + gamma * later;
        let sums = reach.iter().map(|&steps| {
            rest.split_off(..steps as usize).unwrap_or_default().iter().rfold(0.0, add) as f32
        });
        return put(out, sums);
    }
    for (&steps, out) in reach.iter().zip(out.chunks_exact_mut(width / size * dtype.size())) {
        let rewards = rest.split_off(..steps as usize * width).unwrap_or_default();
        for (element, out) in out.chunks_exact_mut(dtype.size()).enumerate() {
            let own = |reward: &[u8]| Number::read(stored, &reward[element * size..][..size]);
            let sum = rewards
                .chunks_exact(width)
                .rfold(0.0, |later, it| own(it).as_f64() + gamma * later);
            Number::Float(sum).write(dtype, out);
        }
    }
}
