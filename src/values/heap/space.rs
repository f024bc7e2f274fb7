//! Which bytes of a lane's heap are free. Only the lane's writer knows this, and a successor works
//! it out again from the rows' records, so a death leaves nothing to repair.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::ALIGNMENT;

/// A heap is freed in about so many blocks, so that little of it waits for its neighbours.
const BLOCKS: u64 = 64;

/// Neighbouring bytes that are freed together.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct HeapBlock {
    pub bytes: Range<u64>,
    /// No row from this one on needs them.
    pub end_row: u64,
}

/// Hands out bytes as a ring would, but can grow while it is in use.
#[derive(Debug, Default)]
pub(super) struct Space {
    /// The part of the heap that has memory.
    backed: Range<u64>,
    /// Where the next values go.
    gap: Range<u64>,
    /// The start and end of each other range that is free. No two touch.
    free: BTreeMap<u64, u64>,
    /// In the order of their first rows.
    blocks: Vec<HeapBlock>,
    /// Taken for rows that are not committed yet.
    uncommitted: SmallVec<[Range<u64>; 2]>,
}

impl Space {
    /// The space of a heap in which the rows from `first_row` on use `used`, which may overlap. A
    /// pin may hold an older row, so the rest is free only once all of those are.
    pub fn resume(backed: Range<u64>, first_row: u64, mut used: Vec<HeapBlock>) -> Self {
        let newest = used.iter().max_by_key(|block| (block.end_row, block.bytes.end));
        let (cursor, end_row) = newest.map_or((backed.start, 0), |it| (it.bytes.end, it.end_row));
        let mut space = Self { backed: backed.clone(), gap: cursor..cursor, ..Self::default() };
        let (close_rows, mut end) = (end_row.saturating_sub(first_row) / BLOCKS, backed.start);
        used.sort_by_key(|block| block.bytes.start);
        for block in
            used.into_iter().chain([HeapBlock { bytes: backed.end..backed.end, end_row: 0 }])
        {
            if end < block.bytes.start {
                space.blocks.push(HeapBlock { bytes: end..block.bytes.start, end_row: first_row });
            }
            end = end.max(block.bytes.end);
            let most = space.block_bytes();
            match space.blocks.last_mut() {
                _ if block.bytes.is_empty() => {}
                Some(last)
                    if block.bytes.start < last.bytes.end
                        || (len(&last.bytes) < most
                            && last.end_row.abs_diff(block.end_row) <= close_rows) =>
                {
                    (last.bytes.end, last.end_row) = (end, last.end_row.max(block.end_row));
                }
                _ => space.blocks.push(block),
            }
        }
        space.blocks.sort_by_key(|block| block.end_row);
        space
    }

    pub fn block_bytes(&self) -> u64 {
        (len(&self.backed) / BLOCKS).next_multiple_of(ALIGNMENT)
    }

    /// The bytes that can be taken now.
    #[inline]
    pub fn room(&self) -> u64 {
        len(&self.gap)
    }

    /// Takes bytes for which there is [room](Self::room), and gives their offset.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> u64 {
        let taken = self.gap.start..self.gap.start + (bytes as u64).next_multiple_of(ALIGNMENT);
        assert!(taken.end <= self.gap.end, "a value is larger than what was reserved for it");
        self.gap.start = taken.end;
        match self.uncommitted.last_mut() {
            Some(last) if last.end == taken.start => last.end = taken.end,
            _ => self.uncommitted.push(taken.clone()),
        }
        taken.start
    }

    /// Keeps what was taken until the rows below `end_row` are free.
    #[inline]
    pub fn commit(&mut self, end_row: u64) {
        let most = self.block_bytes();
        for bytes in self.uncommitted.drain(..).filter(|bytes| !bytes.is_empty()) {
            match self.blocks.last_mut() {
                Some(last) if last.bytes.end == bytes.start && len(&last.bytes) < most => {
                    (last.bytes.end, last.end_row) = (bytes.end, end_row);
                }
                _ => self.blocks.push(HeapBlock { bytes, end_row }),
            }
        }
    }

    /// Keeps a committed value, such as a keyframe, until the rows below `end_row` are free.
    #[inline]
    pub fn keep(&mut self, offset: u64, end_row: u64) {
        if let Some(block) = self.blocks.iter_mut().rfind(|block| block.bytes.contains(&offset)) {
            block.end_row = end_row;
        }
    }

    /// Frees what was taken and not committed, and says whether there was any.
    pub fn rewind(&mut self) -> bool {
        let had_any = !self.uncommitted.is_empty();
        while let Some(bytes) = self.uncommitted.pop() {
            if bytes.end == self.gap.start {
                self.gap.start = bytes.start;
            } else {
                self.add_free(bytes);
            }
        }
        had_any
    }

    /// Frees the blocks that only rows below `row` use.
    pub fn free_below(&mut self, row: u64) {
        let freed: Vec<_> = self.blocks.extract_if(.., |block| block.end_row <= row).collect();
        freed.into_iter().for_each(|block| self.add_free(block.bytes));
    }

    /// Adds bytes that have just been backed.
    pub fn grow(&mut self, bytes: Range<u64>) {
        self.backed.end = bytes.end;
        self.add_free(bytes);
    }

    /// Moves on to the next free range with [room](Self::room) for `bytes`, if there is one. It
    /// takes no more than a block of it, so that the writer comes back here in good time.
    pub fn find_room(&mut self, bytes: u64) -> bool {
        let cursor = self.gap.start;
        let gap = std::mem::replace(&mut self.gap, cursor..cursor);
        self.add_free(gap);
        let ranges = || self.free.iter().map(|(&start, &end)| start..end);
        // Going on from the cursor, and not from the lowest range, frees bytes in one piece later.
        let onward = ranges().find(|range| range.end >= range.start.max(cursor) + bytes);
        let found = match (onward, ranges().find(|range| len(range) >= bytes)) {
            (Some(range), _) => (range.start.max(cursor), range),
            (_, Some(range)) => (range.start, range),
            _ => return false,
        };
        let (start, range) = found;
        self.gap = start..range.end.min(start + bytes.max(self.block_bytes()));
        self.free.remove(&range.start);
        self.add_free(range.start..start);
        self.add_free(self.gap.end..range.end);
        true
    }

    /// The bytes that can surely be taken in pieces of up to `largest`, after a failed
    /// [`Self::find_room`]. Each free range may be left with a rest, and one is cut in two.
    pub fn room_in_pieces(&self, largest: u64) -> u64 {
        let usable = self.free.iter().map(|(start, end)| (end - start).saturating_sub(largest));
        usable.sum::<u64>().saturating_sub(largest)
    }

    /// The bytes that are free.
    pub fn free_bytes(&self) -> u64 {
        self.room() + self.free.iter().map(|(start, end)| end - start).sum::<u64>()
    }

    /// The bytes that the rows from `row` on keep.
    pub fn bytes_kept_from(&self, row: u64) -> u64 {
        self.blocks.iter().filter(|block| block.end_row > row).map(|block| len(&block.bytes)).sum()
    }

    /// The row below which all must be freed for `bytes` more to be free, or as many as can be.
    /// None if nothing is in use.
    pub fn row_that_frees(&self, bytes: u64) -> Option<u64> {
        let mut blocks: Vec<_> =
            self.blocks.iter().map(|it| (it.end_row, len(&it.bytes))).collect();
        blocks.sort_unstable();
        let mut freed = 0;
        let enough = blocks.iter().find(|(_, len)| {
            freed += len;
            freed >= bytes
        });
        enough.or(blocks.last()).map(|&(end_row, _)| end_row)
    }

    fn add_free(&mut self, bytes: Range<u64>) {
        if bytes.is_empty() {
            return;
        }
        let end = self.free.remove(&bytes.end).unwrap_or(bytes.end);
        match self.free.range_mut(..bytes.start).next_back() {
            Some((_, before)) if *before == bytes.start => *before = end,
            _ => drop(self.free.insert(bytes.start, end)),
        }
    }
}

#[inline]
fn len(bytes: &Range<u64>) -> u64 {
    bytes.end - bytes.start
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 60, ..Default::default() })]

        /// An event of 0 is a cut, and one of 1 a new writer.
        #[test]
        fn no_byte_is_given_twice_or_lost_and_the_heap_stays_small(
            capacity in 1..200_usize,
            rows in prop::collection::vec((0..3000_u64, 0..20_u8), 1..1500),
        ) {
            let (mut space, mut held) = (Space::resume(64..64, 0, vec![]), VecDeque::<HeapBlock>::new());
            let (mut committed, mut most_held) = (0, 0);
            for (bytes, event) in rows {
                let (bytes, first_row) = (bytes.next_multiple_of(8), committed - held.len() as u64);
                if event == 1 {
                    space = Space::resume(space.backed.clone(), first_row, held.iter().cloned().collect());
                }
                space.free_below(first_row);
                while space.room() < bytes && !space.find_room(bytes) {
                    space.grow(space.backed.end..space.backed.end + bytes);
                }
                let start = space.take(bytes as usize);
                let is_apart = |it: &HeapBlock| start.max(it.bytes.start) >= (start + bytes).min(it.bytes.end);
                prop_assert!(held.iter().all(is_apart) && start + bytes <= space.backed.end);
                if event == 0 {
                    space.rewind();
                } else {
                    committed += 1;
                    space.commit(committed);
                    held.push_back(HeapBlock { bytes: start..start + bytes, end_row: committed });
                    most_held = most_held.max(held.iter().map(|it| len(&it.bytes)).sum());
                    held.drain(..held.len().saturating_sub(capacity));
                }
                let in_use: u64 = space.blocks.iter().map(|it| len(&it.bytes)).sum();
                prop_assert_eq!(in_use + space.free_bytes(), len(&space.backed));
            }
            prop_assert!(len(&space.backed) <= most_held * 5 / 4 + 12_000, "{most_held} {space:?}");
        }
    }
}
