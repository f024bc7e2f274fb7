//! What loading needs from a file, whatever its format.

use std::ops::Range;
use std::path::Path;

use super::SavedQueue;
use crate::lane::{Lanes, Moment};
use crate::values::Values;
use crate::{Batch, Result, Schema};

/// Consecutive steps of one lane.
pub(crate) struct StepChunk {
    /// As [`Writer::extend`](crate::Writer::extend) takes them, with no key that it would ignore.
    /// Stacked observations are single frames, or whole stacks.
    pub steps: Batch,
    /// Whether the last step ends its episode, even if no flag says so and the next step's `obs`
    /// happens to be its `next_obs`.
    pub cut: bool,
}

/// What is known of a source without reading its rows.
#[derive(Clone)]
pub(crate) struct Summary {
    /// A short, lower-case name, such as `tianshou`.
    pub format: &'static str,
    pub schema: Schema,
    /// The steps in each lane. There is at least one lane.
    pub steps: Vec<usize>,
    /// The episodes in each lane that can be told apart without reading observations, an open one
    /// included. They size the first try at a large file; loading notices if there are more.
    pub episodes: Vec<usize>,
    /// What the file has and a buffer will not, each as a quoted name and a reason.
    pub left_out: Vec<String>,
}

/// The bound of the buffer that wrote a source.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub max_bytes: u64,
    /// What the source's compressed and varying values take, which in a recording may be more.
    pub heap_bytes: u64,
}

/// An open file of steps in lanes.
pub(crate) trait StepSource {
    fn summary(&self) -> &Summary;

    /// Steps of `lane`, numbered from its oldest: from the start of `steps` on, at least one, and
    /// as many of the rest as is convenient. Loading asks for a few MB at a time, mostly in order,
    /// and may go through a lane more than once.
    fn read(&self, lane: usize, steps: Range<usize>) -> Result<StepChunk>;

    /// Like [`Self::read`], for a buffer of `target`, whose JPEG fields take a source's JPEGs as they are.
    fn read_for(&self, lane: usize, steps: Range<usize>, _target: &Schema) -> Result<StepChunk> {
        self.read(lane, steps)
    }

    /// Divides steps of a lane among the numbered files that hold them, to be read file by file.
    fn by_file(&self, _lane: usize, steps: Range<usize>) -> Vec<(usize, Range<usize>)> {
        vec![(0, steps)]
    }

    /// Names the format that its arrays were taken from, and what was left out on the way.
    fn relabel(&mut self, _format: Option<&'static str>, _left_out: Vec<String>) {}

    /// Where the buffer stood when it wrote this source, if one of ours did.
    fn moment(&self) -> Option<Moment> {
        None
    }

    /// The one snapshot that it reads, which may have been chosen from a folder.
    fn snapshot_file(&self) -> Option<&Path> {
        None
    }

    /// The user's own data, if it is a snapshot with some.
    fn metadata(&self) -> Option<Box<serde_json::value::RawValue>> {
        None
    }

    /// The steps of each episode of its one lane, if no observation could tell of further ends.
    fn episode_lengths(&self) -> Option<&[usize]> {
        None
    }

    fn bound(&self) -> Option<Bound> {
        None
    }

    /// The queue that wrote this source, if one did.
    fn queue(&self) -> Option<SavedQueue> {
        None
    }

    fn snapshot(&self) -> Option<&dyn Restorable> {
        None
    }
}

/// A source that has a buffer's rows and counters, which a new buffer can take as they are.
pub(crate) trait Restorable {
    /// Whether `schema` differs from its own at most in how values are stored or shown.
    fn suits(&self, schema: &Schema) -> bool;

    /// The capacity of the buffer that wrote it.
    fn capacity(&self) -> usize;

    /// In rows.
    fn longest_lane(&self) -> usize;

    /// Fills a buffer that nobody else has yet. Gives the rows that each lane has then written.
    fn restore(&self, values: &Values) -> Result<Vec<u64>>;

    /// Has `lanes`, which got only the newest steps, count the earlier ones too.
    fn carry_totals(&self, lanes: &Lanes, kept_lanes: bool);
}

impl StepChunk {
    /// The key of a column that says which steps are disabled, if any is. No schema can have it.
    pub const DISABLED_KEY: &str = "source/disabled";
}
