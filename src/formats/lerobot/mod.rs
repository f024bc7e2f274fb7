//! LeRobot's data sets. Their Parquet files and videos are read and written by the Python package.
//!
//! It shows a data set as columns that have our keys, so nothing here is guessed from a name.

pub(crate) mod export;

use std::ops::Range;
use std::slice;

use crate::Result;
use crate::dataset::import::assign::assign;
use crate::dataset::import::lanes::{self, MarkedLane};
use crate::dataset::import::spelling::{self, StepPart};
use crate::dataset::import::table::Table;
use crate::dataset::import::values::stored;
use crate::dataset::import::{Reading, marks};
use crate::dataset::{Group, StepChunk, StepSource, Summary};
use crate::error::ensure;

pub(super) const FORMAT: &str = "lerobot";

/// The steps in `root`, each of whose episodes ends with a flag and lacks its last observation.
pub(super) fn open(
    root: &Group,
    reading: &Reading,
    left_out: Vec<String>,
) -> Result<Box<dyn StepSource>> {
    ensure!(reading.episode_length != Some(0), Schema, "episode_length is 0; use 1 or more");
    let part_of = |name: &str| match name {
        "obs" | "action" | "reward" | "terminated" | "truncated" => spelling::part_of(name),
        _ => StepPart::Extra,
    };
    let table = Table::new(root, assign(root, stored(root)?, reading, part_of)?, false, reading)?;
    let rows = 0..table.rows;
    let all = slice::from_ref(&rows);
    let mut marks = marks::from_flags(&table, all, false)?;
    // `keys` may have named other flags.
    marks::cut_at_changes(&table, "episodeindex", rows.clone(), &mut marks)?;
    let mut lane = MarkedLane::default();
    lane.push((0, &table), all, marks, &[], reading)?;
    let lengths = table.find(StepPart::NextObs).is_none().then(|| lane.episode_lengths());
    let steps = lanes::of_one_table(FORMAT, table, vec![lane], 1, left_out)?;
    Ok(Box::new(ListedEpisodes { steps, lengths }))
}

/// Steps whose episodes are known, so that no video is decoded just to find them.
struct ListedEpisodes {
    steps: Box<dyn StepSource>,
    lengths: Option<Vec<usize>>,
}

impl StepSource for ListedEpisodes {
    fn summary(&self) -> &Summary {
        self.steps.summary()
    }

    fn read(&self, lane: usize, steps: Range<usize>) -> Result<StepChunk> {
        self.steps.read(lane, steps)
    }

    fn episode_lengths(&self) -> Option<&[usize]> {
        self.lengths.as_deref()
    }
}
