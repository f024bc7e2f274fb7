//! Loom's atomics, with a way to weaken the ordering that one line of the protocol asks for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;

pub use loom::sync::atomic::Ordering;
use loom::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};

/// A file of the protocol, with a line and a column.
pub type Site = (&'static str, u32, u32);

// Loom runs all the threads of a model on the thread that checks it.
thread_local! {
    pub static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
    /// The sites that have asked for more than `Relaxed`.
    pub static VISITED: RefCell<BTreeSet<Site>> = const { RefCell::new(BTreeSet::new()) };
}

#[track_caller]
fn granted(asked: Ordering) -> Ordering {
    let caller = Location::caller();
    let site = (caller.file().rsplit('/').next().unwrap(), caller.line(), caller.column());
    if asked != Relaxed {
        VISITED.with_borrow_mut(|visited| visited.insert(site));
    }
    match asked {
        _ if WEAKENED.get() != Some(site) => asked,
        SeqCst => AcqRel,
        _ => Relaxed,
    }
}

#[track_caller]
pub fn fence(asked: Ordering) {
    match granted(asked) {
        Relaxed => {}
        ordering => loom::sync::atomic::fence(ordering),
    }
}

pub fn kill_point(_name: &str) {}

macro_rules! atomic {
    ($name:ident, $word:ty) => {
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            #[track_caller]
            pub fn load(&self, asked: Ordering) -> $word {
                self.0.load(granted(asked))
            }

            #[track_caller]
            pub fn store(&self, value: $word, asked: Ordering) {
                self.0.store(value, granted(asked));
            }
        }
    };
}

atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);

impl AtomicU64 {
    #[track_caller]
    pub fn fetch_or(&self, bits: u64, asked: Ordering) -> u64 {
        self.0.fetch_or(bits, granted(asked))
    }

    #[track_caller]
    pub fn fetch_max(&self, value: u64, asked: Ordering) -> u64 {
        self.0.fetch_max(value, granted(asked))
    }

    #[track_caller]
    pub fn fetch_and(&self, bits: u64, asked: Ordering) -> u64 {
        self.0.fetch_and(bits, granted(asked))
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(old, new, granted(success), granted(failure))
    }

    #[track_caller]
    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        self.0.fetch_update(granted(set), granted(fetch), change)
    }
}
