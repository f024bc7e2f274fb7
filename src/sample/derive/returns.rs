//! Summing the rewards of n-step returns.

use crate::batch::Number;
use crate::sample::gather::{Destination, GatheredRewards};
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
        return discount_scalars(bytes.as_chunks().0, reach, gamma, out);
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

/// [`discount`] for the usual reward, one `f32`. Each addition of a sum waits for the one before,
/// so neighbouring items of one reach are summed side by side.
fn discount_scalars(mut rewards: &[[u8; 4]], reach: &[u32], gamma: f64, out: &mut [u8]) {
    for (reach, out) in reach.chunks(4).zip(out.as_chunks_mut().0.chunks_mut(4)) {
        match *reach {
            [a, b, c, d] if [a; 3] == [b, c, d] => {
                sum_side_by_side::<4>(&mut rewards, a, gamma, out)
            }
            _ => reach.iter().zip(out.chunks_mut(1)).for_each(|(&steps, out)| {
                sum_side_by_side::<1>(&mut rewards, steps, gamma, out);
            }),
        }
    }
}

/// Takes `steps` rewards for each of `N` items from the start of `rewards`.
#[inline(always)]
fn sum_side_by_side<const N: usize>(
    rewards: &mut &[[u8; 4]],
    steps: u32,
    gamma: f64,
    out: &mut [[u8; 4]],
) {
    let (steps, mut sums) = (steps as usize, [0.0; N]);
    let Some(own) = rewards.split_off(..N * steps) else { return };
    let items: [_; N] = std::array::from_fn(|item| &own[item * steps..][..steps]);
    for step in (0..steps).rev() {
        for (sum, item) in sums.iter_mut().zip(items) {
            *sum = f64::from(f32::from_ne_bytes(item[step])) + gamma * *sum;
        }
    }
    out.copy_from_slice(&sums.map(|sum| (sum as f32).to_ne_bytes()));
}
