//! The floor: a bare gather of 256 from a million MuJoCo-sized steps, in private huge pages, with
//! no lanes, episodes, checks or Python. Prints its median time in microseconds.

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

/// Copies `ROWS` neighbouring rows from each of `rows`, one into each of `outs`.
fn gather<const WIDTH: usize, const ROWS: usize>(
    column: &[u8],
    rows: &[usize],
    outs: &mut [[[u8; WIDTH]; BATCH]; ROWS],
) {
    let span = |row: usize| &column[row * WIDTH..][..ROWS * WIDTH];
    let fetch = |&row: &usize| {
        span(row).iter().step_by(64).for_each(prefetch);
        if WIDTH > 4 {
            prefetch(&span(row)[ROWS * WIDTH - 1]);
        }
    };
    rows[..AHEAD].iter().for_each(fetch);
    for (at, &row) in rows.iter().enumerate() {
        rows.get(at + AHEAD).inspect(|later| fetch(later));
        for (out, value) in outs.iter_mut().zip(span(row).as_chunks().0) {
            out[at] = *value;
        }
    }
    black_box(outs);
}

fn main() {
    let [obs, action, reward, flags] = [68, 24, 4, 1].map(column);
    let mut outs =
        ([[[0; 68]; BATCH]; 2], [[[0; 24]; BATCH]], [[[0; 4]; BATCH]], [[[0; 1]; BATCH]]);
    let mut generator = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
    let mut round = |_| {
        const CALLS: u32 = 200;
        let started = Instant::now();
        for _ in 0..CALLS {
            let rows: [usize; BATCH] = std::array::from_fn(|_| generator.random_range(0..STEPS));
            gather(&obs, &rows, &mut outs.0);
            gather(&action, &rows, &mut outs.1);
            gather(&reward, &rows, &mut outs.2);
            gather(&flags, &rows, &mut outs.3);
        }
        started.elapsed() / CALLS
    };
    let mut times: Vec<_> = (0..400).map(&mut round).collect();
    times.sort();
    println!("{:.2} microseconds", times[times.len() / 2].as_secs_f64() * 1e6);
}
