//! The one gather: from a plan's slots into columns.

use bytemuck::NoUninit;

use super::fields::copy_fields;
use super::output::{Output, Slots, Source};
use super::plan::Plan;
use crate::batch::Number;
use crate::lane::{Flags, Lanes};
use crate::segment::NO_SLOT;
use crate::{Batch, Column, DType, Result};

/// Where a batch goes.
pub(crate) trait Sink {
    /// Has a column ready for each output, of [its shape](Output::column_shape).
    fn prepare(&mut self, outputs: &[Output], items: usize, length: Option<usize>) -> Result<()>;

    fn column(&mut self, at: usize) -> &mut [u8];
}

/// Columns that fit are filled again, and any others replaced.
impl Sink for Batch {
    fn prepare(&mut self, outputs: &[Output], items: usize, length: Option<usize>) -> Result<()> {
        let fits = |((key, column), output): (&(std::sync::Arc<str>, Column), &Output)| {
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

    fn column(&mut self, at: usize) -> &mut [u8] {
        self.columns[at].1.bytes_mut()
    }
}

/// Fills every output. The rows may be torn until the plan says otherwise.
pub(super) fn gather(
    lanes: &Lanes,
    plan: &Plan,
    outputs: &[Output],
    sink: &mut dyn Sink,
) -> Result<()> {
    sink.prepare(outputs, plan.items, plan.length)?;
    copy_fields(lanes, plan, outputs, sink);
    let all_flags = lanes.all_flags();
    for (at, output) in outputs.iter().enumerate() {
        let (slots, ids) = (output.slots.of(plan), &output.slots.track(plan).ids);
        let out = sink.column(at);
        let flags = || slots.iter().map(move |&slot| all_flags.at(slot));
        let places = || slots.iter().map(|&slot| lanes.place_at(slot));
        match output.source {
            Source::Stored(_) => {}
            Source::Return(leaf, gamma) => returns(lanes, plan, leaf, gamma, output.dtype, out),
            Source::Discount(gamma) => {
                let most = plan.reach.iter().copied().max().unwrap_or(0);
                let power = |steps: u32| gamma.powi(steps as i32) as f32;
                let full = power(most);
                let discounts = plan.side.step.iter().zip(&plan.reach).map(|(&last, &reach)| {
                    let goes_on = !all_flags.at(last).has(Flags::TERMINATED);
                    f32::from(goes_on) * if reach == most { full } else { power(reach) }
                });
                put(out, discounts);
            }
            Source::Flag(flag) => put(out, flags().map(|flags| flags.has(flag))),
            Source::HasNext => {
                put(out, flags().map(|it| it.has(Flags::STEP) && !it.has(Flags::NO_NEXT)))
            }
            Source::Id => out.copy_from_slice(bytemuck::cast_slice(ids)),
            Source::Lane => put(
                out,
                ids.iter().map(|&id| lanes.geometry.locate(id).map_or(0, |it| it.0 as i64)),
            ),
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
    if !lanes.versions().is_empty() {
        for (side, obs) in [(false, false), (false, true), (true, false), (true, true)] {
            copy_mutable(lanes, plan, Slots { side, obs }, outputs, sink);
        }
    }
    Ok(())
}

#[inline]
fn put<T: NoUninit>(out: &mut [u8], values: impl Iterator<Item = T>) {
    for (cell, value) in out.chunks_exact_mut(size_of::<T>()).zip(values) {
        cell.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

/// Copies the mutable leaves that are read at `slots`, all of a row from one version.
fn copy_mutable(lanes: &Lanes, plan: &Plan, slots: Slots, outputs: &[Output], sink: &mut dyn Sink) {
    let leaves = lanes.schema.leaves();
    let mutable = outputs.iter().enumerate().filter_map(|(at, output)| match output.source {
        Source::Stored(leaf) if leaves[leaf].field.mutable && output.slots == slots => {
            Some((at, leaf))
        }
        _ => None,
    });
    if mutable.clone().next().is_some() {
        lanes.read_mutable(slots.of(plan), |position, values| {
            for (at, leaf) in mutable.clone() {
                lanes
                    .strip(leaf)
                    .gather(values, &mut sink.column(at)[position * leaves[leaf].width..]);
            }
        });
    }
}

fn returns(lanes: &Lanes, plan: &Plan, at: usize, gamma: f64, dtype: DType, out: &mut [u8]) {
    let (leaf, strip) = (&lanes.schema.leaves()[at], lanes.strip(at));
    let mut rewards = vec![0; plan.summed.len() * leaf.width];
    if leaf.field.mutable {
        lanes.read_mutable(&plan.summed, |at, values| {
            strip.gather(values, &mut rewards[at * leaf.width..])
        });
    } else {
        strip.gather(&plan.summed, &mut rewards);
    }
    match (leaf.field.dtype, leaf.width) {
        // Constants let the compiler make a tight loop of the usual case.
        (DType::F32, 4) => discount(&rewards, DType::F32, 4, &plan.reach, gamma, DType::F32, out),
        (stored, width) => discount(&rewards, stored, width, &plan.reach, gamma, dtype, out),
    }
}

#[inline(always)]
pub(super) fn discount(
    mut rewards: &[u8],
    stored: DType,
    width: usize,
    reach: &[u32],
    gamma: f64,
    dtype: DType,
    out: &mut [u8],
) {
    let elements = width / stored.size();
    for (&steps, out) in reach.iter().zip(out.chunks_exact_mut(elements * dtype.size())) {
        let own;
        (own, rewards) = rewards.split_at(steps as usize * width);
        for (element, out) in out.chunks_exact_mut(dtype.size()).enumerate() {
            let values =
                own.chunks_exact(width).map(|row| &row[element * stored.size()..][..stored.size()]);
            let sum = values
                .rfold(0.0, |later, value| Number::read(stored, value).as_f64() + gamma * later);
            // A sum too large for its type is stored as infinity.
            Number::Float(sum).write(dtype, out);
        }
    }
}
