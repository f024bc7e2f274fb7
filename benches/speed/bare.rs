//! Bare loops over stepring's layout: the same bytes in the same places, in private huge pages,
//! with sizes known to the compiler and no checks, episodes or Python. `bare.py` builds this.

use std::hint::black_box;
use std::ptr::copy_nonoverlapping;
use std::sync::atomic::{AtomicU64, Ordering::Release};

const fn size(text: &str) -> usize {
    match usize::from_str_radix(text, 10) {
        Ok(bytes) => bytes,
        Err(_) => panic!("a size is a number of bytes"),
    }
}

const OBS: usize = size(env!("OBS_BYTES"));
const ACTION: usize = size(env!("ACTION_BYTES"));
/// The action, the reward and the observation that followed.
const RECORD: usize = ACTION + 4 + OBS;
const AHEAD: usize = 16;

/// Lanes, and one call's arrays: those that a step reads, or a draw fills.
#[repr(C)]
pub struct State {
    lanes: usize,
    slots: usize,
    row: usize,
    records: *mut u8,
    flags: *mut u8,
    /// A row's place and priority.
    cells: *mut [u64; 4],
    heads: *mut [u64; 24],
    obs: *mut u8,
    next_obs: *mut u8,
    action: *mut u8,
    reward: *mut u8,
    ends: *mut u8,
    ids: *mut u64,
}

#[inline(always)]
fn prefetch(start: *const u8, bytes: usize) {
    for _offset in (0..bytes).step_by(64).chain((bytes > 32).then(|| bytes - 1)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(_offset).cast());
        }
    }
}

impl State {
    #[inline(always)]
    unsafe fn write(&self, from: usize, slot: usize, row: usize) {
        // SAFETY: the caller's row and slot exist.
        unsafe {
            let record = self.records.add(slot * RECORD);
            copy_nonoverlapping(self.action.add(from * ACTION), record, ACTION);
            copy_nonoverlapping(self.reward.add(from * 4), record.add(ACTION), 4);
            copy_nonoverlapping(self.next_obs.add(from * OBS), record.add(ACTION + 4), OBS);
            *self.flags.add(slot) = 1 | *self.ends.add(from);
            *self.cells.add(slot) = [row as u64; 4];
            *self.ids.add(from) = row as u64;
        }
    }

    #[inline(always)]
    unsafe fn commit(&self, lane: usize) {
        // SAFETY: the caller's lane exists.
        unsafe { AtomicU64::from_ptr(self.heads.add(lane).cast()) }.store(self.row as u64, Release);
    }
}

/// Writes a row to each lane, `calls` times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn step(state: &mut State, lanes: usize, calls: usize) {
    for _ in 0..calls {
        state.row = if state.row + 1 == state.slots { 0 } else { state.row + 1 };
        let (mut later, mut later_row) = (AHEAD.min(lanes - 1), state.row);
        for lane in 0..lanes {
            let slot = later * state.slots + later_row;
            prefetch(state.records.wrapping_add(slot * RECORD), RECORD.min(512));
            prefetch(state.flags.wrapping_add(slot), 1);
            prefetch(state.cells.wrapping_add(slot).cast(), 1);
            prefetch(state.heads.wrapping_add(later).cast(), 1);
            (later, later_row) =
                if later + 1 == lanes { (0, later_row + 1) } else { (later + 1, later_row) };
            // SAFETY: the arrays have a row for each lane.
            unsafe {
                state.write(lane, lane * state.slots + state.row, state.row);
                state.commit(lane);
            }
        }
    }
}

/// Writes `rows` transitions to the first lane, and looks whether each follows from the one before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn extend(state: &mut State, rows: usize, calls: usize) {
    for row in (0..calls).flat_map(|_| 0..rows) {
        state.row = if state.row + 1 == state.slots { 0 } else { state.row + 1 };
        // SAFETY: the arrays have so many rows.
        unsafe {
            let at = |array: *mut u8, row| &*array.cast::<[u8; OBS]>().add(row);
            black_box(row > 0 && at(state.obs, row) == at(state.next_obs, row - 1));
            state.write(row, state.row, state.row);
            state.commit(0);
        }
    }
}

/// Gathers `items` random transitions, `calls` times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn draw(state: &mut State, items: usize, calls: usize) {
    // SAFETY: the caller vouches for the same.
    unsafe { draw_returns::<1>(state, items, calls) }
}

/// Like `draw`, with returns of three steps that no episode's end cuts short.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn draw_3_steps(state: &mut State, items: usize, calls: usize) {
    // SAFETY: the caller vouches for the same.
    unsafe { draw_returns::<3>(state, items, calls) }
}

#[inline(always)]
unsafe fn draw_returns<const STEPS: usize>(state: &mut State, items: usize, calls: usize) {
    // SAFETY: there is an id for each item.
    let slots = unsafe { std::slice::from_raw_parts_mut(state.ids, items) };
    let (choices, mut random) = ((state.lanes * state.slots - STEPS) as u64, slots[0] | 1 << 40);
    let fetch = |&slot: &u64| {
        let obs = state.records.wrapping_add(slot as usize * RECORD - OBS);
        prefetch(obs, (OBS + STEPS * RECORD).min(1024));
        prefetch(state.flags.wrapping_add(slot as usize), 1);
    };
    for _ in 0..calls {
        random ^= std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        for slot in &mut *slots {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            *slot = 1 + ((random >> 32) * choices >> 32);
        }
        slots.iter().take(AHEAD).for_each(fetch);
        for (item, &slot) in slots.iter().enumerate() {
            slots.get(item + AHEAD).inspect(|later| fetch(later));
            // SAFETY: the steps' slots and the one before exist, and the arrays have a row for each item.
            unsafe {
                let record = state.records.add(slot as usize * RECORD);
                copy_nonoverlapping(record.sub(OBS), state.obs.add(item * OBS), OBS);
                copy_nonoverlapping(record, state.action.add(item * ACTION), ACTION);
                let reward = |step| record.add(step * RECORD + ACTION).cast::<f32>();
                let rewards = (0..STEPS).rev().map(|step| reward(step).read_unaligned());
                let sum = rewards.reduce(|later, reward| reward + 0.99 * later);
                *state.reward.cast::<f32>().add(item) = sum.unwrap_or_default();
                let next_obs = reward(STEPS - 1).add(1).cast();
                copy_nonoverlapping(next_obs, state.next_obs.add(item * OBS), OBS);
                *state.ends.add(item) = *state.flags.add(slot as usize + STEPS - 1);
            }
        }
    }
}
