//! Writing snapshots and recordings, and checking what is left of them.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use stepring::{Batch, Error, Location, Recorded, Recorder, Result, SaveOptions, Snapshotter};

use crate::roles::silently;
use crate::stage::{LANES, Score, Stage};
use crate::stamps::{check_saved, words};

fn folders(stage: &Stage) -> [PathBuf; 2] {
    ["snapshots", "recording"].map(|name| stage.folder.join(name))
}

/// So short that collectors often revoke the pins.
fn impatient() -> SaveOptions {
    SaveOptions::new().max_stall(Duration::from_millis(5))
}

pub fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Every lane of a file or a folder, with its rows checked.
fn load(path: &Path) -> Result<Vec<Batch>> {
    let buffer = stepring::load(path, Location::Temporary)?;
    let lanes = (0..LANES).map(|lane| buffer.read_lane(lane));
    lanes.map(|steps| steps.inspect(|steps| _ = check_saved(steps))).collect()
}

fn check_snapshot(path: &Path) -> Result<()> {
    for steps in load(path)? {
        assert!(words(&steps, "ordinal").is_sorted_by(|a, b| a + 1 == *b), "steps are missing");
    }
    Ok(())
}

pub fn snapshot(stage: &Stage) -> Result<()> {
    let options = Snapshotter::options().keep(1).save(impatient());
    let saved = options.start(&stage.buffer, &folders(stage)[0])?.finish();
    match saved.and_then(|path| check_snapshot(&path)) {
        // It was revoked, or its successor has begun and has removed the file.
        Ok(()) | Err(Error::Timeout(_) | Error::NotFound(_)) => Ok(()),
        failed => failed,
    }
}

fn try_to_record(stage: &Stage) -> Result<Recorded> {
    Recorder::options().save(impatient()).start(&stage.buffer, &folders(stage)[1])?.finish()
}

pub fn record(stage: &Stage) -> Result<()> {
    match try_to_record(stage) {
        // It was revoked, or its predecessor is still alive.
        Ok(_) | Err(Error::Timeout(_) | Error::AlreadyExists(_)) => {
            sleep(Duration::from_millis(30))
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// With no process at work: every file that has its name is whole.
pub fn check_files(stage: &Stage) {
    let [snapshots, recording] = folders(stage);
    let is_finished = |name: &String| !name.starts_with('.');
    for name in names(&snapshots).into_iter().filter(is_finished) {
        silently(|| check_snapshot(&snapshots.join(name)));
    }
    if names(&recording).iter().any(is_finished) {
        silently(|| load(&recording));
    }
}

/// With no process at work: successors clean up, and each step is recorded once or counted as missed.
pub fn check_successors(stage: &Stage) {
    let [snapshots, recording] = folders(stage);
    if snapshots.exists() {
        silently(|| snapshot(stage));
        assert_eq!(names(&snapshots).len(), 1, "{:?}", names(&snapshots));
    }
    if recording.exists() {
        let totals = silently(|| try_to_record(stage));
        assert_eq!(totals.steps + totals.missed, stage.buffer.steps_written());
        assert!(names(&recording).iter().all(|name| name.starts_with("part-")));
        let lanes = silently(|| load(&recording));
        assert!(lanes.iter().all(|steps| words(steps, "ordinal").is_sorted_by(|a, b| a < b)));
        assert_eq!(lanes.iter().map(Batch::len).sum::<usize>() as u64, totals.steps);
        stage.add(Score::Checked, totals.steps);
    }
}
