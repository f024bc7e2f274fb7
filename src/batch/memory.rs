//! Vectors whose size a caller chooses. Without the memory they are an error, where `Vec` aborts.

use bytemuck::Zeroable;

use crate::segment::HUGE_PAGE;
use crate::{Error, Result};

#[cold]
pub(crate) fn no_memory<T>(len: usize) -> Error {
    let bytes = len.saturating_mul(size_of::<T>());
    Error::NoSpace(format!("cannot allocate {bytes} bytes; ask for fewer rows or fields at a time"))
}

/// Makes room for `more` elements, so that pushing those allocates nothing.
#[inline]
pub(crate) fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    vector.try_reserve(more).map_err(|_| no_memory::<T>(vector.len().saturating_add(more)))
}

/// Like `Vec::with_capacity`.
#[inline]
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| no_memory::<T>(len))?;
    Ok(vector)
}

/// Like `vec![0; len]`: a page takes memory only once it is written.
pub(crate) fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| no_memory::<T>(len))
}

/// Like [`zeros`], for bytes that will all be written at once. Many get huge pages, as NumPy's
/// arrays do, since a fault for each small page takes longer than filling it.
pub(crate) fn zeros_to_fill(len: usize) -> Result<Vec<u8>> {
    let mut bytes = zeros(len)?;
    advise_huge_pages(&mut bytes);
    Ok(bytes)
}

#[allow(unsafe_code)]
fn advise_huge_pages(memory: &mut [u8]) {
    let (start, bytes) = (memory.as_mut_ptr(), memory.len());
    let skipped = start.align_offset(HUGE_PAGE);
    let len = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the range lies in `memory`, and the advice changes none of its contents.
        let _ = unsafe { rustix::mm::madvise(start.add(skipped).cast(), len, advice) };
    }
}

/// Like `Iterator::collect`.
#[inline]
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let items = items.into_iter();
    let (least, most) = items.size_hint();
    // A short list then need not grow several times.
    let mut vector = with_capacity(least.max(most.unwrap_or(0).min(32)))?;
    if most == Some(least) {
        vector.extend(items);
    } else {
        for item in items {
            reserve(&mut vector, 1)?;
            vector.push(item);
        }
    }
    Ok(vector)
}

/// Fails unless `count` times `bytes` can be allocated. It comes before code whose short-lived
/// lists take up to that much, since a `Vec` that cannot grow aborts the process.
#[inline]
pub(crate) fn check_memory(count: usize, bytes: usize) -> Result<()> {
    const UNCHECKED: usize = 1 << 20;
    match count.saturating_mul(bytes) {
        0..UNCHECKED => Ok(()),
        bytes => with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room))),
    }
}
