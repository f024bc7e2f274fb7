//! Sharing a large gather among threads, for as long as that is faster.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

/// A thread pays for its start only with this much to copy, and a few use up the memory's speed.
const THREAD_BYTES: usize = 2 << 20;
const MOST_THREADS: usize = 4;
/// When collectors keep every core busy, waiting for a thread costs more than it saves. So each
/// loss in a row doubles the gathers that are then done alone, up to this many.
const LONGEST_REST: usize = 128;

/// 0 until it is known. It has no lock, which a fork could copy locked.
static CORES: AtomicUsize = AtomicUsize::new(0);
static GATHERS_ALONE: AtomicUsize = AtomicUsize::new(0);
static LAST_REST: AtomicUsize = AtomicUsize::new(0);

fn cores() -> usize {
    if CORES.load(Relaxed) == 0 {
        CORES.store(thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

/// Runs `work`, which takes tiles of `bytes` in all until none is left, and counts those it took.
pub(super) fn share_work(bytes: usize, work: impl Fn() -> usize + Sync) {
    let wanted = (bytes / THREAD_BYTES).min(MOST_THREADS);
    let is_resting =
        || GATHERS_ALONE.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
    if wanted < 2 || cores() < 2 || is_resting() {
        work();
        return;
    }
    let started = Instant::now();
    thread::scope(|scope| {
        // If a thread cannot be had, the others take its tiles.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, &work).ok();
        let threads: Vec<_> = (1..wanted.min(cores())).filter_map(spawn).collect();
        let working = Instant::now();
        let (own, own_time) = (work(), working.elapsed());
        let join = |thread: thread::ScopedJoinHandle<'_, usize>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let all = own + threads.into_iter().map(join).sum::<usize>();
        // With few tiles of our own, we were the one kept waiting.
        let lost = 4 * wanted * own < all
            || started.elapsed().mul_f64(own as f64) >= own_time.mul_f64(all as f64);
        let rest = if lost { (2 * LAST_REST.load(Relaxed)).clamp(1, LONGEST_REST) } else { 0 };
        LAST_REST.store(rest, Relaxed);
        GATHERS_ALONE.store(rest, Relaxed);
    });
}
