//! A snapshot or a recording as steps, for a buffer that cannot take its rows as they are.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::path::Path;

use super::file::SnapshotFile;
use super::folder::{self, PARTS, Prefer};
use super::layout;
use super::manifest::is_ours;
use crate::dataset::{Group, Restorable, StepChunk, StepSource, Summary, ranges};
use crate::error::ensure;
use crate::lane::{Flags, Moment};
use crate::schema::Role;
use crate::{Batch, Column, Pad, Result};

/// Files of a recording that stay open while it is read.
const OPEN_PARTS: usize = 32;

/// The steps that one file has of one lane.
struct StepsInFile {
    part: usize,
    /// Numbered from the lane's oldest over all files.
    steps: Range<usize>,
    /// Its rows in the ring, of which the saved rows may have some more before.
    rows: Range<u64>,
    /// Whether it goes on with the episode of the run before it.
    continues: bool,
}

/// A snapshot or a recording in which every byte has been checked.
pub(crate) struct SnapshotSource {
    summary: Summary,
    parts: Vec<SnapshotFile>,
    runs: Vec<Vec<StepsInFile>>,
    /// The parts that are open, in the order in which they were opened.
    open: RefCell<VecDeque<usize>>,
    /// For each lane, a step and its row in the saved rows: where the last read ended.
    bookmarks: RefCell<BTreeMap<usize, (usize, usize)>>,
}

impl SnapshotSource {
    /// Opens the file whose root this is. None if it is another library's.
    pub fn from_file(root: &Group, path: &Path) -> Result<Option<Self>> {
        if !is_ours(root)? {
            return Ok(None);
        }
        let part = SnapshotFile::read(root, path)?;
        part.verify()?;
        Self::new(part).map(Some)
    }

    /// Opens a folder's newest whole snapshot, or its recording. None if it has neither.
    pub fn from_folder(folder: &Path, prefer: Prefer) -> Result<Option<Self>> {
        let is_recording = |newest: SnapshotFile| newest.manifest.recording.is_some();
        if (PARTS.numbers(folder)?.is_empty()
            || !folder::newest_file(folder, prefer)?.is_some_and(is_recording))
            && let Some(snapshot) = folder::newest_snapshot(folder)?
        {
            return Self::new(snapshot).map(Some);
        }
        let (numbers, mut archive) = (PARTS.numbers(folder)?, None::<Self>);
        let mut missed = 0;
        for &number in &numbers {
            let part = SnapshotFile::open(&PARTS.path(folder, number))?;
            part.verify()?;
            missed = part.manifest.recording.as_ref().map_or(0, |recording| recording.missed);
            match &mut archive {
                Some(archive) => archive.add(part)?,
                None => archive = Some(Self::new(part)?),
            }
        }
        if let Some(Self { summary, .. }) = &mut archive {
            let gaps = numbers.windows(2).filter(|pair| pair[0] + 1 < pair[1]);
            let missing = gaps.map(|pair| PARTS.path(folder, pair[0] + 1));
            summary.left_out.extend(missing.map(|path| format!("{path:?} (the file is missing)")));
            if missed > 0 {
                summary.left_out.push(format!("{missed} steps (the recorder missed them)"));
            }
        }
        Ok(archive)
    }

    fn new(first: SnapshotFile) -> Result<Self> {
        let format = if first.manifest.recording.is_none() { "snapshot" } else { "recording" };
        let (steps, episodes, left_out) = Default::default();
        let summary = Summary { format, schema: first.schema.clone(), steps, episodes, left_out };
        let (parts, runs, open, bookmarks) = Default::default();
        let mut archive = Self { summary, parts, runs, open, bookmarks };
        archive.add(first).map(|()| archive)
    }

    fn add(&mut self, part: SnapshotFile) -> Result<()> {
        let (path, manifest) = (&part.path, &part.manifest);
        ensure!(
            part.schema == self.summary.schema,
            Format,
            "{path:?} has another schema than the files before it; move it to a folder of its own"
        );
        let lanes = self.runs.len().max(manifest.lanes.len());
        self.runs.resize_with(lanes, Vec::new);
        self.summary.episodes.resize(lanes, 0);
        self.summary.steps.resize(lanes, 0);
        for (lane, saved) in manifest.lanes.iter().enumerate().filter(|(_, it)| it.steps > 0) {
            let continues = manifest.recording.as_ref().is_some_and(|it| it.continues[lane])
                && self.runs[lane].last().is_some_and(|last| last.rows.end == saved.first);
            let (before, rows) = (self.summary.steps[lane], saved.first..saved.end);
            let steps = before..before + saved.steps as usize;
            self.summary.steps[lane] = steps.end;
            self.runs[lane].push(StepsInFile { part: self.parts.len(), steps, rows, continues });
            if part.schema.has_episodes() {
                self.summary.episodes[lane] +=
                    usize::from(!continues) + later_episodes(&part, lane)?;
            }
        }
        self.parts.push(part);
        self.note_open(self.parts.len() - 1);
        Ok(())
    }

    fn part(&self, at: usize) -> Result<&SnapshotFile> {
        if self.parts[at].reopen()? {
            self.note_open(at);
        }
        Ok(&self.parts[at])
    }

    fn note_open(&self, at: usize) {
        let mut open = self.open.borrow_mut();
        open.push_back(at);
        if open.len() > OPEN_PARTS {
            open.pop_front().inspect(|&oldest| self.parts[oldest].close());
        }
    }

    /// The row of the saved rows at which to look for `step` of `run`, and the steps to pass from there.
    fn search_from(
        &self,
        lane: usize,
        run: &StepsInFile,
        first: usize,
        step: usize,
    ) -> (usize, usize) {
        match self.bookmarks.borrow().get(&lane) {
            Some(&(marked, row)) if (run.steps.start + 1..=step).contains(&marked) => {
                (row, step - marked)
            }
            _ => (first, step - run.steps.start),
        }
    }
}

/// The episodes that begin in a lane's saved rows after its first step.
fn later_episodes(part: &SnapshotFile, lane: usize) -> Result<usize> {
    let saved = &part.manifest.lanes[lane];
    let (first, mut heads) = (saved.frame_rows(), 0);
    for rows in ranges(0..saved.rows() - first, layout::rows_at_once(1)) {
        let flags = part.flags(lane, first + rows.start..first + rows.end)?;
        heads +=
            rows.zip(flags).filter(|&(at, flags)| at > 0 && flags.intersects(Flags::HEAD)).count();
    }
    Ok(heads)
}

impl StepSource for SnapshotSource {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self, lane: usize, steps: Range<usize>) -> Result<StepChunk> {
        let runs = &self.runs[lane];
        let at = runs.partition_point(|run| run.steps.end <= steps.start);
        let (run, part) = (&runs[at], self.part(runs[at].part)?);
        let goes_on = runs.get(at + 1).is_some_and(|next| next.continues);
        let saved = &part.manifest.lanes[lane];
        let first = saved.frame_rows();
        let (mut from, mut to_pass) = self.search_from(lane, run, first, steps.start);

        // The rows of the steps, up to an episode's end that no flag marks.
        let (mut rows, mut cut) = (Vec::new(), false);
        while rows.is_empty() {
            let to = saved.rows().min(from + (to_pass + steps.len() + 1).min(1 << 20));
            let flags = part.flags(lane, from..saved.rows().min(to + 1))?;
            for at in (0..to - from).filter(|&at| flags[at].intersects(Flags::STEP)) {
                if to_pass > 0 {
                    to_pass -= 1;
                    continue;
                }
                rows.push(from + at);
                cut = match flags.get(at + 1) {
                    Some(next) => {
                        next.intersects(Flags::HEAD)
                            && !flags[at].intersects(Flags::ENDED | Flags::NO_NEXT)
                    }
                    None => !goes_on,
                };
                if cut || rows.len() == steps.len() {
                    break;
                }
            }
            if from == to {
                return Err(part.changed());
            }
            from = to;
        }
        let bookmark = (steps.start + rows.len(), rows[rows.len() - 1] + 1);
        self.bookmarks.borrow_mut().insert(lane, bookmark);
        Ok(StepChunk { steps: transitions(part, lane, &rows)?, cut })
    }

    fn by_file(&self, lane: usize, steps: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let common = |own: &Range<usize>| own.start.max(steps.start)..own.end.min(steps.end);
        let files = self.runs[lane].iter().map(|run| (run.part, common(&run.steps)));
        files.filter(|(_, steps)| !steps.is_empty()).collect()
    }

    fn moment(&self) -> Option<Moment> {
        self.parts.last().map(SnapshotFile::moment)
    }

    fn snapshot(&self) -> Option<&dyn Restorable> {
        self.parts.first().filter(|part| part.manifest.recording.is_none()).map(|it| it as _)
    }
}

/// The steps in these rising rows of a lane's saved rows, with whole stacks.
fn transitions(part: &SnapshotFile, lane: usize, rows: &[usize]) -> Result<Batch> {
    let schema = &part.schema;
    let depth = if schema.has_episodes() { schema.stack() } else { 0 };
    let span = rows[0].saturating_sub(depth)..rows[rows.len() - 1] + 1;
    let rows: Vec<_> = rows.iter().map(|row| row - span.start).collect();
    let flags = part.flags(lane, span.clone())?;
    let mut batch = Batch::new();
    for (at, spec) in part.columns.iter().enumerate().take(part.priorities() + 1) {
        let stored = part.rows(at, lane, span.clone())?;
        let Some(leaf) = schema.leaves().get(at).filter(|leaf| leaf.role == Role::Obs) else {
            let own: Vec<_> = rows.iter().map(|row| row.saturating_sub(spec.shift)).collect();
            batch.insert(&spec.name, stored.take(&own)?)?;
            continue;
        };
        for (key, back) in [(leaf.key.clone(), 1), (leaf.next_key(), 0)] {
            // Writers take the frames of a joined field on an axis of their own too.
            let unjoined = crate::Field { join_axis: None, ..leaf.field.clone() };
            let shape = [&[rows.len()], &unjoined.stacked_shape()[..]].concat();
            let mut stacks = Column::zeros(spec.dtype, &shape)?;
            for (at, &row) in rows.iter().enumerate() {
                let has_frames = back == 1 || !flags[row].intersects(Flags::NO_NEXT);
                let mut frame = has_frames.then_some(row.saturating_sub(back));
                for out in stacks.row_mut(at).rchunks_exact_mut(leaf.width.max(1)) {
                    let Some(own) = frame else { break };
                    out.copy_from_slice(stored.row(own));
                    frame = match own == 0 || flags[own].intersects(Flags::HEAD) {
                        true => frame.filter(|_| leaf.field.pad == Pad::Repeat),
                        false => Some(own - 1),
                    };
                }
            }
            batch.insert(&key, stacks)?;
        }
    }
    if schema.has_episodes() {
        for (key, flag, when) in [
            ("terminated", Flags::TERMINATED, true),
            ("truncated", Flags::TRUNCATED, true),
            ("has_next", Flags::NO_NEXT, false),
        ] {
            let values: Vec<_> =
                rows.iter().map(|&row| flags[row].intersects(flag) == when).collect();
            batch.insert(key, Column::new(&values)?)?;
        }
    }
    Ok(batch)
}
