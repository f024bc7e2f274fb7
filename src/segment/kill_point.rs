//! Places at which the crash tests stop a process. Without the `kill-points` feature they are nothing.

/// Marks a step of a protocol, as `protocol.step`. `tests/crashes` finds every one in the source.
#[cfg(not(feature = "kill-points"))]
#[inline(always)]
pub(crate) fn kill_point(_name: &'static str) {}

/// Stops the process, once, on the visit that `STEPRING_STOP_AT=name:earlier_visits` chooses.
#[cfg(feature = "kill-points")]
pub(crate) fn kill_point(name: &'static str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

    static CHOSEN: LazyLock<Option<(String, AtomicI64)>> = LazyLock::new(|| {
        let chosen = std::env::var("STEPRING_STOP_AT").ok()?;
        let (name, visits) = chosen.split_once(':')?;
        Some((name.into(), AtomicI64::new(visits.parse().ok()?)))
    });
    if CHOSEN.as_ref().is_some_and(|(at, left)| at == name && left.fetch_sub(1, Relaxed) == 0) {
        // SAFETY: raising a signal touches no memory. Unlike `kill`, it stops this thread at once.
        unsafe { libc::raise(libc::SIGSTOP) };
    }
}
