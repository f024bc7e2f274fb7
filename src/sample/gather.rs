//! The one gather: from a plan's slots into columns.

use bytemuck::NoUninit;
use smallvec::SmallVec;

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

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]>;

    fn column(&mut self, at: usize) -> &mut [u8] {
        self.columns().swap_remove(at)
    }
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

    fn columns(&mut self) -> SmallVec<[&mut [u8]; 12]> {
        self.columns.iter_mut().map(|(_, column)| column.bytes_mut()).collect()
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
    for (output, out) in outputs.iter().zip(sink.columns()) {
        let (slots, ids) = (output.slots.of(plan), &output.slots.track(plan).ids);
        let flags = || slots.iter().map(move |&slot| all_flags.at(slot));
        let places = || slots.iter().map(|&slot| lanes.place_at(slot));
        match output.source {
            Source::Stored(_) => {}
            Source::Return(leaf, gamma) => returns(lanes, plan, leaf, gamma, output.dtype, out),
            Source::Discount(gamma) => {
                let most = plan.reach.iter().copied().max().unwrap_or(0) as usize;
                let powers = std::iter::successors(Some(1.0), |power| Some(power * gamma));
                let powers: SmallVec<[f64; 16]> = powers.take(most + 1).collect();
                let discounts = plan.side.step.iter().zip(&plan.reach).map(|(&last, &reach)| {
                    f32::from(!all_flags.at(last).has(Flags::TERMINATED))
                        * powers[reach as usize] as f32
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
        let mut columns = sink.columns();
        lanes.read_mutable(slots.of(plan), |position, values| {
            for (at, leaf) in mutable.clone() {
                lanes.strip(leaf).gather(values, &mut columns[at][position * leaves[leaf].width..]);
            }
        });
    }
}

fn returns(lanes: &Lanes, plan: &Plan, at: usize, gamma: f64, dtype: DType, out: &mut [u8]) {
    let (leaf, strip) = (&lanes.schema.leaves()[at], lanes.strip(at));
    let mut bytes = vec![0; plan.summed.len() * leaf.width];
    if leaf.field.mutable {
        lanes.read_mutable(&plan.summed, |at, values| {
            strip.gather(values, &mut bytes[at * leaf.width..])
        });
    } else {
        strip.gather(&plan.summed, &mut bytes);
    }
    discount(&bytes, leaf.field.dtype, leaf.width, &plan.reach, gamma, dtype, out);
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
    let rewards: Vec<f64> = match stored {
        DType::F32 => bytes.as_chunks().0.iter().map(|&it| f32::from_ne_bytes(it).into()).collect(),
        stored => {
            bytes.chunks_exact(stored.size()).map(|it| Number::read(stored, it).as_f64()).collect()
        }
    };
    let elements = width / stored.size();
    let mut sums = vec![0.0; reach.len() * elements];
    let mut end = 0;
    for (&steps, sums) in reach.iter().zip(sums.chunks_exact_mut(elements)) {
        let start = end;
        end += steps as usize;
        for (element, sum) in sums.iter_mut().enumerate() {
            *sum = (start..end)
                .rfold(0.0, |later, step| rewards[step * elements + element] + gamma * later);
        }
    }
    // A sum too large for its type becomes infinite.
    if dtype == DType::F32 {
        return put(out, sums.into_iter().map(|sum| sum as f32));
    }
    for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(dtype.size())) {
        Number::Float(sum).write(dtype, out);
    }
}
