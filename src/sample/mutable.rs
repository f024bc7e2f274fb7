//! Copying mutable fields, so that all that a batch shows of a step comes from one update.

use super::plan::check_memory;
use crate::Result;
use crate::lane::Lanes;

/// A mutable leaf that is wanted at some slots, and where its values go.
pub(super) struct Wanted<'a> {
    pub leaf: usize,
    pub slots: &'a [u32],
    pub out: &'a mut [u8],
}

impl Wanted<'_> {
    fn copy(&mut self, lanes: &Lanes, position: usize, values: &[u32]) {
        let width = lanes.schema.leaves()[self.leaf].width;
        lanes.strip(self.leaf).gather(values, &mut self.out[position * width..]);
    }
}

pub(super) fn copy_mutable(lanes: &Lanes, wanted: &mut [Wanted<'_>]) -> Result<()> {
    let Some(slots) = wanted.first().map(|first| first.slots) else { return Ok(()) };
    if wanted.iter().all(|other| std::ptr::eq(other.slots, slots)) {
        check_memory(slots.len(), 16)?;
        lanes.read_mutable(slots, |at, values| {
            wanted.iter_mut().for_each(|it| it.copy(lanes, at, values));
        });
        return Ok(());
    }
    // A step can be in several lists, as the first of an n-step return is. It is read once for all.
    check_memory(wanted.iter().map(|it| it.slots.len()).sum(), 96)?;
    let mut places = Vec::new();
    for (which, it) in (0_u32..).zip(wanted.iter()) {
        places.extend(it.slots.iter().zip(0_u32..).map(|(&slot, at)| (slot, which, at)));
    }
    places.sort_unstable_by_key(|place| place.0);
    let steps: Vec<_> = places.chunk_by(|a, b| a.0 == b.0).collect();
    let slots: Vec<_> = steps.iter().map(|places| places[0].0).collect();
    lanes.read_mutable(&slots, |first, values| {
        for (places, &value) in steps[first..].iter().zip(values) {
            for &(_, which, at) in *places {
                wanted[which as usize].copy(lanes, at as usize, &[value]);
            }
        }
    });
    Ok(())
}
