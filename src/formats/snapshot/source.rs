//! A snapshot or a recording as steps, for a buffer that cannot take its rows as they are.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use serde_json::value::RawValue;

use super::file::SnapshotFile;
use super::folder::{self, PARTS, Prefer};
use super::late_disabled::LateDisabled;
use super::layout;
use super::manifest::{StoredLane, StoredQueue, is_ours};
use super::transitions::transitions;
use crate::dataset::{
    Bound, Group, Restorable, SavedQueue, StepChunk, StepSource, Summary, ranges,
};
use crate::error::ensure;
use crate::lane::{Flags, Moment};
use crate::{Column, Result, Schema};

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
    /// The flag that a later file has for its last step.
    late_end: Flags,
    late_disabled: LateDisabled,
    /// The lane's steps ever, before its first and up to its last.
    written: Range<u64>,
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
        for (&lane, &flags) in manifest.recording.iter().flat_map(|it| &it.late_ends) {
            let last = self.runs.get_mut(lane).and_then(|runs| runs.last_mut());
            let first = manifest.lanes.get(lane).map(|saved| saved.first);
            if let Some(last) = last.filter(|last| Some(last.rows.end) == first) {
                last.late_end = Flags::from_bits_retain(flags) & Flags::ENDED;
            }
        }
        let written = |saved: &StoredLane| {
            saved.steps_written.saturating_sub(saved.steps)..saved.steps_written
        };
        let late_disabled = manifest.recording.iter().flat_map(|it| &it.late_disabled);
        for ((disabled, saved), runs) in late_disabled.zip(&manifest.lanes).zip(&mut self.runs) {
            let (disabled, mut next) = (Rc::new(disabled.clone()), written(saved).start);
            // Before a gap or a restore, the same rows may have been other steps.
            for run in runs.iter_mut().rev().take_while(|run| run.rows.end > disabled.first) {
                if std::mem::replace(&mut next, run.written.start) != run.written.end {
                    break;
                }
                run.late_disabled.push(&disabled);
            }
        }
        for (lane, saved) in manifest.lanes.iter().enumerate().filter(|(_, it)| it.steps > 0) {
            let continues = manifest.recording.as_ref().is_some_and(|it| it.continues[lane])
                && self.runs[lane].last().is_some_and(|last| last.rows.end == saved.first);
            let (before, rows) = (self.summary.steps[lane], saved.first..saved.end);
            let steps = before..before + saved.steps as usize;
            self.summary.steps[lane] = steps.end;
            self.runs[lane].push(StepsInFile {
                part: self.parts.len(),
                steps,
                rows,
                continues,
                late_end: Flags::empty(),
                late_disabled: LateDisabled::default(),
                written: written(saved),
            });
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
        self.read_for(lane, steps, &self.summary.schema)
    }

    fn read_for(&self, lane: usize, steps: Range<usize>, target: &Schema) -> Result<StepChunk> {
        let runs = &self.runs[lane];
        let at = runs.partition_point(|run| run.steps.end <= steps.start);
        let (run, part) = (&runs[at], self.part(runs[at].part)?);
        // The caller cannot know how large values of varying length are.
        let steps =
            steps.start..steps.end.min(steps.start + layout::rows_at_once(part.row_bytes()));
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
        let late_end = run.late_end.when(bookmark.0 == run.steps.end);
        let mut steps = transitions(part, lane, &rows, late_end, target)?;
        let disabled = part.disabled(lane, rows[0]..bookmark.1)?;
        let late = |row: usize| run.late_disabled.get(saved.start + row as u64);
        let disabled: Vec<_> =
            rows.iter().map(|&row| late(row).unwrap_or(disabled[row - rows[0]])).collect();
        if disabled.contains(&true) {
            steps.insert(StepChunk::DISABLED_KEY, Column::new(&disabled)?)?;
        }
        Ok(StepChunk { steps, cut })
    }

    fn by_file(&self, lane: usize, steps: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let common = |own: &Range<usize>| own.start.max(steps.start)..own.end.min(steps.end);
        let files = self.runs[lane].iter().map(|run| (run.part, common(&run.steps)));
        files.filter(|(_, steps)| !steps.is_empty()).collect()
    }

    fn moment(&self) -> Option<Moment> {
        self.parts.last().map(SnapshotFile::moment)
    }

    fn snapshot_file(&self) -> Option<&Path> {
        if let [only] = &self.parts[..] { Some(&only.path) } else { None }
    }

    fn metadata(&self) -> Option<Box<RawValue>> {
        self.parts.last()?.manifest.metadata.clone()
    }

    fn bound(&self) -> Option<Bound> {
        let leaves = 0..self.summary.schema.leaves().len();
        let sizes = self.parts.iter().flat_map(|it| leaves.clone().map(|at| it.heap_bytes(at)));
        let heap_bytes = sizes.fold(0, usize::saturating_add) as u64;
        Some(Bound { max_bytes: self.parts.last()?.manifest.max_bytes?, heap_bytes })
    }

    fn queue(&self) -> Option<SavedQueue> {
        self.parts.last()?.manifest.queue.as_ref().map(StoredQueue::saved)
    }

    fn snapshot(&self) -> Option<&dyn Restorable> {
        self.parts.first().filter(|part| part.manifest.recording.is_none()).map(|it| it as _)
    }
}
