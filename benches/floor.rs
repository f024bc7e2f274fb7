//! The floor: a bare gather of 256 from a million MuJoCo-sized steps, in private huge pages, with
//! no lanes, episodes, checks or Python.

use std::hint::black_box;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rand::{RngExt, SeedableRng};

const STEPS: usize = 1_000_000;
const BATCH: usize = 256;
const AHEAD: usize = 32;

fn column(width: usize) -> MmapMut {
    let mut memory =
        MmapMut::map_anon((STEPS + 1) * width + (2 << 20)).expect("memory for a column");
    let _ = memory.advise(Advice::HugePage);
    memory.fill(1);
    memory
}

#[allow(unsafe_code)]
fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing that the program sees.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast());
    }
    let _ = byte;
}

/// Copies `WIDTH` bytes of each row, from `offset` on, and prefetches `reach` bytes ahead.
#[inline(always)]
fn gather<const WIDTH: usize>(
    memory: &[u8],
    (stride, offset, reach): (usize, usize, usize),
    rows: &[usize],
    out: &mut [u8],
) {
    let fetch = |&row: &usize| {
        let bytes = &memory[row * stride + offset..][..reach];
        bytes.iter().step_by(64).chain(bytes.last().filter(|_| reach > 4)).for_each(prefetch);
    };
    rows[..AHEAD].iter().for_each(fetch);
    for (at, (&row, out)) in rows.iter().zip(out.as_chunks_mut::<WIDTH>().0).enumerate() {
        rows.get(at + AHEAD).inspect(|later| fetch(later));
        out.copy_from_slice(&memory[row * stride + offset..][..WIDTH]);
    }
    black_box(out);
}

fn main() {
    let [obs, action, reward, flags, records] = [68, 24, 4, 1, 96].map(column);
    let [mut obs_out, mut next_obs_out, mut action_out, mut reward_out, mut flags_out] =
        [68, 68, 24, 4, 1].map(|width| vec![0; width * BATCH]);
    let mut generator = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
    let mut round = |in_records: bool| {
        const CALLS: u32 = 500;
        let started = Instant::now();
        for _ in 0..CALLS {
            let rows: [usize; BATCH] = std::array::from_fn(|_| generator.random_range(0..STEPS));
            gather::<1>(&flags, (1, 0, 1), &rows, &mut flags_out);
            if in_records {
                gather::<68>(&records, (96, 28, 164), &rows, &mut obs_out);
                gather::<68>(&records, (96, 124, 0), &rows, &mut next_obs_out);
                gather::<24>(&records, (96, 96, 0), &rows, &mut action_out);
                gather::<4>(&records, (96, 120, 0), &rows, &mut reward_out);
            } else {
                gather::<68>(&obs, (68, 0, 136), &rows, &mut obs_out);
                gather::<68>(&obs, (68, 68, 0), &rows, &mut next_obs_out);
                gather::<24>(&action, (24, 0, 24), &rows, &mut action_out);
                gather::<4>(&reward, (4, 0, 4), &rows, &mut reward_out);
            }
        }
        started.elapsed() / CALLS
    };
    let (mut packed, mut apart): (Vec<_>, Vec<_>) =
        (0..100).map(|_| (round(true), round(false))).unzip();
    for (times, layout) in [(&mut packed, "records"), (&mut apart, "a column for each field")] {
        times.sort();
        println!(
            "bare gather from {layout}: {:.1} microseconds",
            times[times.len() / 2].as_secs_f64() * 1e6
        );
    }
}
