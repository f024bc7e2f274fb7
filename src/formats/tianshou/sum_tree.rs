//! Tianshou's pickled sum tree, written as its leaves arrive.

use super::TAG;
use super::pickler::Pickler;
use crate::dataset::{ArraySink, RowSink, Storage};
use crate::{DType, Result};

const NODE_BYTES: usize = size_of::<f64>();

/// A heap with its root at 1, so each level is a range of the file that fills from its start.
pub(super) struct TianshouTree {
    writer: Box<dyn RowSink>,
    /// Where the heap begins in the pickle.
    start: usize,
    /// The number of leaves: a power of two.
    bound: usize,
    /// From the leaves up: the next node's index, and a node that still waits for its sibling.
    levels: Vec<(usize, Option<f64>)>,
}

impl TianshouTree {
    pub fn new(output: &dyn ArraySink, place: &str, slots: usize) -> Result<Self> {
        let bound = slots.next_power_of_two();
        let heap_bytes = 2 * bound * NODE_BYTES;
        let mut pickler = Pickler::new();
        pickler.begin_object("SegmentTree").text("_size").count(slots).text("_bound").count(bound);
        let mut head = pickler.text("_value").begin_array(heap_bytes).drain();
        let tail = pickler.end_array("<f8").end_object().stop().drain();
        let (start, bytes) = (head.len(), head.len() + heap_bytes + tail.len());
        let (storage, attrs) = (Storage::chunked(Some(bytes), None), [(TAG, "SegmentTree".into())]);
        let mut writer = output.start(place, (DType::U8, &[]), storage, &attrs)?;
        head.extend([0; NODE_BYTES]);
        writer.write(0, &head)?;
        writer.write(start + heap_bytes, &tail)?;
        let levels = (0..=bound.ilog2()).map(|level| (bound >> level, None)).collect();
        Ok(Self { writer, start, bound, levels })
    }

    pub fn append(&mut self, leaves: impl Iterator<Item = f64>) -> Result<()> {
        let mut nodes: Vec<_> = leaves.collect();
        for (next, waiting) in &mut self.levels {
            let bytes: Vec<_> = nodes.iter().flat_map(|node| node.to_le_bytes()).collect();
            self.writer.write(self.start + *next * NODE_BYTES, &bytes)?;
            *next += nodes.len();
            nodes.splice(..0, waiting.take());
            *waiting = nodes.last().copied().filter(|_| nodes.len() % 2 == 1);
            nodes = nodes.chunks_exact(2).map(|pair| pair[0] + pair[1]).collect();
        }
        Ok(())
    }

    /// Leaves empty every slot before `slot` that has no leaf yet.
    pub fn skip_to(&mut self, slot: usize) -> Result<()> {
        const AT_ONCE: usize = 1 << 16;
        while let left @ 1.. = self.bound + slot - self.levels[0].0 {
            crate::host::check()?;
            self.append(std::iter::repeat_n(0.0, left.min(AT_ONCE)))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.skip_to(self.bound)?;
        self.writer.finish()
    }
}
