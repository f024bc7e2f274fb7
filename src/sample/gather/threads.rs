//! Sharing a large gather among threads, for as long as that is faster.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::host;
use crate::segment::Generation;

/// Waking a thread pays only with this much to copy, or with work that takes as long.
const THREAD_BYTES: usize = 2 << 20;
/// When collectors keep every core busy, waiting for a helper costs more than it saves. Each time
/// in a row that this happens, twice as many gathers are then done alone, up to this many.
const MOST_ALONE: usize = 128;

static LEFT_ALONE: AtomicUsize = AtomicUsize::new(0);
static LAST_ALONE: AtomicUsize = AtomicUsize::new(0);

/// What limits the speed of a gather.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Memory,
    /// It decodes JPEG.
    Processor,
}

impl Limit {
    fn most_threads(self) -> usize {
        match self {
            // So many use up the memory's speed.
            Self::Memory => 4,
            Self::Processor => 16,
        }
    }
}

/// This process's helper threads, if it has a second core and may start threads. Each limit has its
/// own, so that a process that only copies starts few.
fn helpers(limit: Limit) -> Option<&'static ThreadPool> {
    type Helpers = Mutex<Option<(Generation, Option<&'static ThreadPool>)>>;
    static HELPERS: [Helpers; 2] = [const { Mutex::new(None) }; 2];
    // A fork may have copied the lock while it was held, so nobody waits for it.
    let mut helpers = HELPERS[limit as usize].try_lock()?;
    // A forked child has none of its parent's threads. Their pool is leaked, since dropping it
    // would take locks that those threads may have held.
    helpers.take_if(|(generation, _)| !generation.is_current());
    let start = || {
        let threads =
            std::thread::available_parallelism().ok()?.get().min(limit.most_threads()) - 1;
        let builder = ThreadPoolBuilder::new().thread_name(|_| "stepring-gather".into());
        Some(&*Box::leak(Box::new(
            (threads > 0).then(|| builder.num_threads(threads).build())?.ok()?,
        )))
    };
    helpers.get_or_insert_with(|| (Generation::now(), start())).1
}

/// Runs `work` here and on helpers, under this thread's host. Each call takes tiles until none
/// is left, and counts those that it took. All of them take as long as a copy of `bytes`.
pub(super) fn share_work(bytes: usize, limit: Limit, work: impl Fn() -> usize + Sync) {
    let wanted = (bytes / THREAD_BYTES).min(limit.most_threads());
    let stays_alone = || LEFT_ALONE.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok();
    let Some(helpers) = (wanted > 1 && !stays_alone()).then(|| helpers(limit)).flatten() else {
        work();
        return;
    };
    let (started, host, helped) = (Instant::now(), host::current(), AtomicUsize::new(0));
    let (own, own_time) = helpers.in_place_scope(|scope| {
        for _ in 0..helpers.current_num_threads().min(wanted - 1) {
            scope.spawn(|_| _ = helped.fetch_add(host::with_host(host.clone(), &work), Relaxed));
        }
        let working = Instant::now();
        (work(), working.elapsed())
    });
    let all = own + helped.into_inner();
    // Sharing lost if this thread alone would have been done sooner, or if it got so few tiles that
    // a helper must have taken its core.
    let lost = 4 * wanted * own < all
        || started.elapsed().mul_f64(own as f64) >= own_time.mul_f64(all as f64);
    let alone = if lost { (2 * LAST_ALONE.load(Relaxed)).clamp(1, MOST_ALONE) } else { 0 };
    LAST_ALONE.store(alone, Relaxed);
    LEFT_ALONE.store(alone, Relaxed);
}
