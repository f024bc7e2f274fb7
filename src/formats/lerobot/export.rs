//! Hands a buffer's steps to the front that can write them, and replaces the folder atomically.

use std::path::Path;
use std::sync::OnceLock;

use crate::dataset::export::{LastObservations, StepReader, refuse_varying, without};
use crate::error::{bail, ensure};
use crate::formats::atomic;
use crate::{Batch, Result, Schema, host};

/// All that lerobot puts in a data set's folder, and so all that an export may delete.
const FOLDERS: [&str; 4] = ["data", "images", "meta", "videos"];

/// lerobot finds a frame by its time, to a tenth of a millisecond.
const MOST_FPS: u32 = 5000;

/// Writes a data set into an empty folder. Dropping it closes its files.
pub(crate) trait DataSetWriter {
    /// `ends` has the row after each step that is the last of its episode.
    fn append(&mut self, steps: Batch, ends: Vec<usize>) -> Result<()>;

    fn finish(&mut self) -> Result<()>;
}

/// Takes the folder, the fields, the steps in a second, and whether every camera is a video.
type StartWriter = fn(&Path, &Schema, Option<u32>, bool) -> Result<Box<dyn DataSetWriter>>;

static START_WRITER: OnceLock<StartWriter> = OnceLock::new();

/// Lets this process export to LeRobot. Only the first call counts.
#[cfg(feature = "python")]
pub(crate) fn offer_writer(start: StartWriter) {
    let _ = START_WRITER.set(start);
}

pub(crate) fn write(
    steps: &mut StepReader<'_>,
    path: &Path,
    fps: Option<u32>,
    video: bool,
) -> Result<()> {
    let Some(start) = START_WRITER.get() else {
        bail!(Schema, "only the Python package and its `stepring` command write LeRobot data sets")
    };
    if let Some(fps) = fps.filter(|fps| !(1..=MOST_FPS).contains(fps)) {
        bail!(Schema, "fps is {fps}; use 1 to {MOST_FPS}");
    }
    refuse_varying(steps, "lerobot", true)?;
    let is_lerobots = |mut entries: std::fs::ReadDir| {
        let is_data_set = path.join("meta/info.json").is_file();
        entries.all(|it| {
            is_data_set && it.is_ok_and(|it| FOLDERS.iter().any(|name| it.file_name() == *name))
        })
    };
    ensure!(
        !path.exists() || path.read_dir().is_ok_and(is_lerobots),
        AlreadyExists,
        "{path:?} exists, and is or holds something other than a LeRobot data set; choose another path"
    );
    let schema = Schema::exactly(steps.leaves().map(|leaf| (&leaf.key, leaf.field.clone())))?;
    atomic::replace_folder(path, |folder| {
        let (mut writer, mut written) = (start(folder, &schema, fps, video)?, 0);
        if !steps.lanes_in_use().is_empty() && steps.last_observations() != LastObservations::None {
            host::warn(&format!(
                "LeRobot has no place for the observation after an episode's last action, so \
                 {path:?} lacks those; leave them out knowingly with {}",
                without("next_obs")
            ))?;
        }
        for lane in steps.lanes_in_use() {
            steps.each(lane, |mut run| {
                run.truncate_cuts(true)?;
                let is_kept = |key: &str| {
                    schema.field(key).is_some() || matches!(key, "terminated" | "truncated")
                };
                run.steps.columns.retain(|(key, _)| is_kept(key));
                written += run.following.len();
                let ends = (1..).zip(run.following).filter(|&(_, more)| more == 0);
                writer.append(run.steps, ends.map(|(end, _)| end).collect())
            })?;
        }
        ensure!(
            written > 0,
            Schema,
            "lerobot cannot open a data set without steps; write some first"
        );
        writer.finish()
    })
}
