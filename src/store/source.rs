//! What loading needs from a file, whatever its format.

use std::ops::Range;

use super::archive::Archive;
use crate::{Batch, Result, Schema};

/// Consecutive steps of one lane.
pub(crate) struct Chunk {
    /// As [`Writer::extend`](crate::Writer::extend) takes them, with no key that it would ignore.
    /// Stacked observations are single frames, or whole stacks.
    pub steps: Batch,
    /// Whether the last step ends its episode, even if no flag says so and the next step's `obs`
    /// happens to be its `next_obs`.
    pub cut: bool,
}

/// What is known of a source without reading its rows.
pub(crate) struct Summary {
    /// A short, lower-case name, such as `tianshou`.
    pub format: &'static str,
    pub schema: Schema,
    /// The steps in each lane. There is at least one lane.
    pub steps: Vec<usize>,
    /// What the file has and a buffer will not, each as a quoted name and a reason.
    pub left_out: Vec<String>,
}

/// An open file of steps in lanes.
pub(crate) trait Source {
    fn summary(&self) -> &Summary;

    /// Steps of `lane`, numbered from its oldest: from the start of `steps` on, at least one, and
    /// as many of the rest as is convenient. Loading asks for a few MB at a time, mostly in order,
    /// and may go through a lane more than once.
    fn read(&self, lane: usize, steps: Range<usize>) -> Result<Chunk>;

    /// How many episodes of `lane` can be told apart without reading observations, an open one
    /// included. It sizes the first try at a large file; loading notices if there are more.
    fn marked_episodes(&self, lane: usize) -> Result<usize>;

    /// The most rows that the start of an episode takes in a buffer, besides one for each step:
    /// more than 1 only where a first stack may differ from the padding.
    fn start_rows(&self) -> usize {
        self.summary().schema.has_episodes().into()
    }

    /// Our own files have more than steps, which a new buffer can take.
    fn as_archive(&self) -> Option<&Archive> {
        None
    }
}
