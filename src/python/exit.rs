//! Keeping the interpreter's exit from unwinding a daemon thread through Rust frames.
//!
//! Up to 3.13, Python calls `pthread_exit` in any other thread that asks for the GIL during the exit.
//! If that thread is in Python code that we called, the unwinding aborts the process. So a thread
//! that uses us gets a cleanup handler that parks it instead, which is what Python 3.14 does itself.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use pyo3::prelude::*;

/// Room for the C library's `_pthread_cleanup_buffer`: four words in glibc, and three in musl.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

/// Keeps [`park_if_exiting`] among a thread's cleanup handlers.
///
/// The buffer is on the heap, because glibc runs a handler once the unwinding has left its buffer's
/// address behind. For an address outside the stack, that is before the first frame is unwound.
struct Handler(*mut CleanupBuffer);

impl Handler {
    fn new() -> Self {
        let buffer = Box::into_raw(Box::default());
        // SAFETY: the buffer stays where it is until `drop` has taken it off this thread's list.
        unsafe { _pthread_cleanup_push(buffer, park_if_exiting, ptr::null_mut()) };
        Self(buffer)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the buffer, which came from a `Box`, and is now ending.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

extern "C" fn park_if_exiting(_: *mut c_void) {
    while is_exiting() {
        std::thread::sleep(std::time::Duration::MAX);
    }
}

/// Whether the interpreter has reached the point after which no other thread gets the GIL.
pub(super) fn is_exiting() -> bool {
    // SAFETY: it only reads a flag, and may be called without the GIL.
    unsafe { pyo3::ffi::Py_IsInitialized() == 0 }
}

/// Makes it safe, from now on, for this thread to run Python code under Rust frames.
#[inline]
pub(super) fn protect_thread() {
    thread_local!(static HANDLER: Handler = Handler::new());
    let _ = HANDLER.try_with(|_| ());
}

/// Runs `call`, which runs Python code, after [`protect_thread`].
#[inline]
pub(super) fn in_python<T>(_attached: Python<'_>, call: impl FnOnce() -> T) -> T {
    protect_thread();
    call()
}

/// For `from_py_with`: converts an argument whose `__float__` or `__fspath__` may be Python code.
#[inline]
pub(super) fn argument<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>) -> PyResult<T> {
    protect_thread();
    value.extract().map_err(Into::into)
}
