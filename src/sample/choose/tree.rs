//! A 16-way sum tree, walked level by level for a whole batch so that cache misses overlap.

use std::ops::Range;

use memmap2::{Advice, MmapMut, MmapOptions};
use rand::Rng;
use wide::{f32x4, u32x4};

use super::Generator;
use crate::segment::prefetch;
use crate::{Error, Result};

/// One cache line of children.
type TreeNode = [f32; 16];

/// Every sum is recomputed from its children, so that rounding errors cannot add up over time.
pub(crate) struct SumTree {
    /// The sums, leaves first, and then the minima if there are any. Untouched pages cost nothing.
    memory: MmapMut,
    /// The nodes of each level of sums. The last level has one.
    levels: Vec<Range<usize>>,
    /// If the tree keeps minima, the distance from a node of sums to the node with the least
    /// positive leaves under the same children. The level of the leaves has no such nodes.
    minima: Option<usize>,
    /// Nodes of leaves that changed since the last repair.
    dirty: Vec<u32>,
}

impl SumTree {
    pub fn new(leaves: usize, with_minima: bool) -> Result<Self> {
        let mut levels = Vec::new();
        let (mut values, mut end) = (leaves, 0);
        while levels.is_empty() || values > 1 {
            values = values.div_ceil(16);
            levels.push(end..end + values);
            end += values;
        }
        let upper = end - levels[0].end;
        let bytes = (end + if with_minima { upper } else { 0 }) * size_of::<TreeNode>();
        let memory = MmapOptions::new().len(bytes).map_anon();
        let memory =
            memory.map_err(|error| Error::io("cannot allocate the priority tree", error))?;
        // Small pages serve as well, if more slowly.
        let _ = memory.advise(Advice::HugePage);
        Ok(Self { memory, levels, minima: with_minima.then_some(upper), dirty: Vec::new() })
    }

    #[inline]
    fn nodes(&self) -> &[TreeNode] {
        bytemuck::cast_slice(&self.memory)
    }

    /// 0 for a leaf that does not exist.
    #[inline]
    pub fn get(&self, leaf: u32) -> f32 {
        let leaves = self.nodes()[self.levels[0].clone()].as_flattened();
        leaves.get(leaf as usize).copied().unwrap_or(0.0)
    }

    #[inline]
    pub fn prefetch(&self, leaf: u32) {
        self.nodes().get(leaf as usize / 16).inspect(|node| prefetch(*node));
    }

    /// Takes effect with the next [`Self::repair`].
    #[inline]
    pub fn set(&mut self, leaf: u32, value: f32) {
        self.set_for_now(leaf, value);
        if self.dirty.last() != Some(&(leaf / 16)) {
            self.dirty.push(leaf / 16);
        }
    }

    /// Sets a leaf that gets [`Self::set`] before the next repair.
    #[inline]
    pub fn set_for_now(&mut self, leaf: u32, value: f32) {
        bytemuck::cast_slice_mut(&mut self.memory)[leaf as usize] = value;
    }

    /// Sets every leaf to 0.
    pub fn clear(&mut self) {
        self.memory.fill(0);
        self.dirty.clear();
    }

    pub fn repair(&mut self) {
        let nodes: &mut [TreeNode] = bytemuck::cast_slice_mut(&mut self.memory);
        for (height, pair) in self.levels.windows(2).enumerate() {
            let (below, above) = (&pair[0], &pair[1]);
            if self.dirty.len() > below.len() {
                self.dirty.clear();
                self.dirty.extend(0..below.len() as u32);
            }
            for node in &mut self.dirty {
                let (child, parent) =
                    (below.start + *node as usize, above.start + *node as usize / 16);
                nodes[parent][*node as usize % 16] = sum(&nodes[child]);
                if let Some(offset) = self.minima {
                    let child = if height == 0 { child } else { child + offset };
                    nodes[parent + offset][*node as usize % 16] = least(&nodes[child]);
                }
                *node /= 16;
            }
            self.dirty.dedup();
        }
        self.dirty.clear();
        self.dirty.shrink_to(1 << 16);
    }

    fn root(&self) -> usize {
        self.levels[self.levels.len() - 1].start
    }

    pub fn total(&self) -> f32 {
        sum(&self.nodes()[self.root()])
    }

    /// The least positive leaf, if the tree keeps minima.
    pub fn least(&self) -> Option<f32> {
        let offset = self.minima.map(|offset| if self.root() == 0 { 0 } else { offset })?;
        Some(least(&self.nodes()[self.root() + offset]))
    }

    /// Fills `leaves` with `count` independent draws. The total must be positive.
    pub fn draw(&self, generator: &mut Generator, count: usize, leaves: &mut Vec<u32>) {
        let (nodes, mut local) = (self.nodes(), generator.clone());
        leaves.clear();
        leaves.resize(count.next_multiple_of(4), 0);
        for (height, level) in self.levels.iter().enumerate().rev() {
            let level = &nodes[level.clone()];
            let below = height.checked_sub(1).map_or(&[][..], |it| &nodes[self.levels[it].clone()]);
            for four in leaves.as_chunks_mut::<4>().0 {
                // Fresh bits at each level: a remainder carried down would run out of precision.
                let bits = std::array::from_fn(|_| local.next_u64());
                let children = descend(std::array::from_fn(|at| &level[four[at] as usize]), bits);
                for (at, child) in four.iter_mut().zip(children) {
                    *at = *at * 16 + child;
                    below.get(*at as usize).inspect(|node| prefetch(*node));
                }
            }
        }
        leaves.truncate(count);
        *generator = local;
    }
}

/// The sums of the children whose positions are equal modulo 4: three vector additions.
#[inline(always)]
fn columns(node: &TreeNode) -> f32x4 {
    let [a, b, c, d]: [f32x4; 4] = bytemuck::cast(*node);
    (a + b) + (c + d)
}

#[inline(always)]
fn sum(node: &TreeNode) -> f32 {
    let [a, b, c, d] = columns(node).to_array();
    (a + b) + (c + d)
}

/// The least positive child, or 0 if there is none.
#[inline(always)]
fn least(node: &TreeNode) -> f32 {
    // Positive floats are ordered as their bits are, and taking 1 from those of 0 puts it last.
    let bits = node.iter().map(|child| child.to_bits().wrapping_sub(1));
    f32::from_bits(bits.fold(u32::MAX, u32::min).wrapping_add(1))
}

/// Draws a child of each of four nodes: first one of its columns, then one of that column's rows.
#[inline(always)]
fn descend([a, b, c, d]: [&TreeNode; 4], bits: [u64; 4]) -> [u32; 4] {
    let [for_column, for_row]: [u32x4; 2] = bytemuck::cast(bits);
    let column =
        one_of_four(f32x4::transpose([columns(a), columns(b), columns(c), columns(d)]), for_column);
    let [i, j, k, l] = column.to_array().map(|column| column as usize % 4);
    let row = |at: usize| f32x4::from([a[at + i], b[at + j], c[at + k], d[at + l]]);
    ((one_of_four([row(0), row(4), row(8), row(12)], for_row) << 2_u32) + column).to_array()
}

/// Draws one of four by weight. It never gives one of weight 0, since the random point stays below
/// the total even when it is rounded.
#[inline(always)]
fn one_of_four([a, b, c, d]: [f32x4; 4], bits: u32x4) -> u32x4 {
    let (two, three) = (a + b, a + b + c);
    let fraction = f32x4::from_i32x4(bytemuck::cast(bits >> 8_u32)) * (1.0 / (1 << 24) as f32);
    let point = fraction * (three + d);
    let passed = |sum: f32x4| bytemuck::cast::<_, u32x4>(point.simd_ge(sum)) >> 31_u32;
    passed(a) + passed(two) + passed(three)
}
