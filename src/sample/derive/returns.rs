//! Summing the rewards of n-step returns.

use crate::batch::Number;
use crate::sample::gather::{Destination, GatheredRewards, put};
use crate::sample::output::{ColumnSource, OutputColumn};
use crate::sample::plan::Plan;
use crate::{DType, Schema};

/// Fills the outputs that are returns, from the rewards of the plan's summed steps.
#[inline]
pub(crate) fn sum_returns(
    schema: &Schema,
    plan: &Plan,
    outputs: &[OutputColumn],
    rewards: &GatheredRewards,
    destination: &mut dyn Destination,
) {
    for (at, leaf, rewards) in rewards {
        let ColumnSource::Return(_, gamma) = outputs[*at].source else { continue };
        let dtype = outputs[*at].dtype;
        let (leaf, out) = (&schema.leaves()[*leaf], destination.column(*at));
        discount(rewards, leaf.field.dtype, leaf.width, &plan.reach, gamma, dtype, out);
    }
}

/// Sums each item's `reach` of rewards, which are `width` bytes each, into values of `dtype`.
pub(crate) fn discount(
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
