//! Archiving every step, in files that each hold what is new since the last.
//!
//! A file says where each lane stood when it was written, so the newest is all that a successor
//! needs, and there is no other state that a kill could leave at odds with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::background::{Background, Routine};
use super::snapshot::SaveOptions;
use super::snapshot::file::SnapshotFile;
use super::snapshot::folder::{self, PARTS};
use super::snapshot::late_disabled::StoredDisabled;
use super::snapshot::layout;
use super::snapshot::manifest::{Manifest, StoredQueue, StoredRecording};
use super::snapshot::write::write;
use crate::error::{bail, ensure};
use crate::formats::{atomic, carrier};
use crate::lane::{Flags, Lane, Lanes, Lineage, Pins, SavedLane};
use crate::sample::setters;
use crate::segment::{FOREVER, Job, Locks, Token, kill_point};
use crate::values::Values;
use crate::{Buffer, Result, host};

/// When a recorder writes a file, from [`Recorder::options`]. It also does when half a lane is
/// new, in rows or of its share of `max_bytes`.
#[derive(Clone, Copy, Debug)]
pub struct RecorderOptions {
    every: Duration,
    file_bytes: u64,
    save: SaveOptions,
}

impl RecorderOptions {
    setters! {
        /// Writes what is new once so much time has passed since the last file, by default a minute.
        every(interval: Duration) = interval;
        /// Writes what is new once it is this large, by default 256 MiB.
        file_bytes(bytes: u64) = bytes;
        /// How each file is written.
        save(options: SaveOptions) = options;
    }

    /// Starts recording in a thread of its own, from where the recording in `folder` ends.
    pub fn start(&self, buffer: &Buffer, folder: impl AsRef<Path>) -> Result<Recorder> {
        let recording = self.recording(buffer, folder.as_ref())?;
        let Recorded { steps, missed } = recording.totals();
        let totals = Arc::new([steps, missed].map(AtomicU64::new));
        let shared = totals.clone();
        let background = Background::start("stepring-recorder", recording, move |(_, now)| {
            shared[0].store(now.steps, Relaxed);
            shared[1].store(now.missed, Relaxed);
        })?;
        Ok(Recorder { background, totals })
    }

    pub(crate) fn recording(&self, buffer: &Buffer, folder: &Path) -> Result<Recording> {
        ensure!(
            !self.every.is_zero() && self.file_bytes > 0,
            Schema,
            "the interval or the size of a recording's files is 0; give a positive one"
        );
        let (lanes, folder) = (buffer.lanes.clone(), &PARTS.prepare(folder)?);
        let own = [Token::Worker(Job::Recording, 0)];
        let mut recording = Recording {
            _claim: folder::claim(folder, &own[0], &own, "another recorder is writing to")?,
            folder: folder.clone(),
            lineage: lanes.lineage()?,
            options: *self,
            row_bytes: layout::row_bytes(&layout::columns(&lanes.schema)) as u64,
            number: 0,
            disablings: 0,
            totals: Recorded { steps: 0, missed: 0 },
            cursors: vec![RecordedLane::default(); lanes.count()],
            queue: None,
            pins: None,
            written: Instant::now(),
            lanes,
            buffer: buffer.clone(),
        };
        recording.resume()?;
        kill_point("record.resumed");
        recording.pins = Some(recording.pin()?);
        Ok(recording)
    }
}

/// The totals of a recording, over all recorders that have written to its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Recorded {
    /// Steps in its files.
    pub steps: u64,
    /// Steps that were overwritten or cleared while no recorder held them.
    pub missed: u64,
}

/// Archives every step of a buffer in the background, as `part-000001.h5` and so on.
///
/// Collectors wait for it rather than overwrite a step that it lacks: while it lives, or for
/// [`max_stall`](SaveOptions::max_stall). It refuses another run's recording. The folder [loads](crate::load) like a snapshot.
/// Dropping it stops it without a last file.
pub struct Recorder {
    background: Background<Recording>,
    totals: Arc<[AtomicU64; 2]>,
}

impl Recorder {
    /// Begins to describe one.
    pub fn options() -> RecorderOptions {
        let (every, file_bytes) = (Duration::from_secs(60), 256 << 20);
        RecorderOptions { every, file_bytes, save: SaveOptions::new() }
    }

    /// The totals as of the newest file.
    pub fn recorded(&self) -> Recorded {
        Recorded { steps: self.totals[0].load(Relaxed), missed: self.totals[1].load(Relaxed) }
    }

    /// Stops it, and writes the steps that it has not written yet.
    pub fn finish(mut self) -> Result<Recorded> {
        let mut recording = self.background.stop()?;
        recording.write().map(|_| recording.totals())
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Recorder").field(&self.recorded()).finish()
    }
}

/// How far a lane is recorded.
#[derive(Clone, Copy, Default)]
struct RecordedLane {
    /// The rows below this one, and so many steps, are recorded or missed.
    row: u64,
    steps: u64,
    /// Whether the row before `row` is the last one in the recording.
    is_joined: bool,
    /// Whether the recording has that row without a flag that ends its episode.
    is_open: bool,
    /// The oldest row that is pinned.
    pinned: u64,
    /// Steps that were lost since the newest file.
    missed: u64,
    /// What the rows from `row` up to `measured` take of the heap.
    heap_bytes: u64,
    measured: u64,
}

/// The work of a recorder.
pub(crate) struct Recording {
    lanes: Arc<Lanes>,
    buffer: Buffer,
    folder: PathBuf,
    lineage: Lineage,
    options: RecorderOptions,
    row_bytes: u64,
    /// The number of the newest file; 0 without one.
    number: u64,
    /// The buffer's `disablings` as of that file.
    disablings: u64,
    totals: Recorded,
    cursors: Vec<RecordedLane>,
    /// A queue's position, as the newest file has it.
    queue: Option<StoredQueue>,
    /// None only if they were revoked, and could not be taken again.
    pins: Option<Pins>,
    written: Instant,
    _claim: Locks,
}

impl Recording {
    pub fn totals(&self) -> Recorded {
        let unwritten: u64 = self.cursors.iter().map(|cursor| cursor.missed).sum();
        Recorded { missed: self.totals.missed + unwritten, ..self.totals }
    }

    /// Moves each cursor to the first step that is neither in the folder nor counted as missed.
    fn resume(&mut self) -> Result<()> {
        let (folder, numbers) = (&self.folder, PARTS.numbers(&self.folder)?);
        self.number = numbers.last().copied().unwrap_or(0);
        for &number in numbers.iter().rev() {
            let part = SnapshotFile::open(&PARTS.path(folder, number))?;
            let (moment, is_newest) = (part.moment(), number == self.number);
            if is_newest {
                self.totals = self.totals_by(&part)?;
                let recording = part.manifest.recording.as_ref();
                let own = recording.filter(|it| it.incarnation == self.lineage.branch());
                self.disablings = own.map_or(0, |it| it.disablings);
                self.queue = part.manifest.queue.clone();
            } else if moment.lineage.origin != self.lineage.origin {
                break;
            }
            let Some(recorded) = self.lineage.steps_by(&moment) else {
                bail!(
                    AlreadyExists,
                    "{folder:?} may have some of this buffer's steps, and a restore into other lanes \
                     has made it impossible to tell which; choose another folder"
                )
            };
            for (lane, (cursor, steps)) in self.cursors.iter_mut().zip(recorded).enumerate() {
                cursor.is_joined |= is_newest && moment.steps.get(lane) == Some(&steps);
                cursor.is_joined &= is_newest || steps <= cursor.steps;
                cursor.steps = cursor.steps.max(steps);
                if is_newest && cursor.is_joined {
                    cursor.is_open = part.ends_open(lane)?;
                }
            }
            // Files before one of an abandoned branch may have more of this buffer's history.
            if self.lineage.descends_from(&moment.lineage) {
                break;
            }
        }
        for (lane, cursor) in self.lanes.iter().zip(&mut self.cursors) {
            (cursor.row, cursor.is_joined) = lane.read(|held| {
                let later = lane.steps_before(held, held.end).saturating_sub(cursor.steps);
                let mut row = lane.row_of_newest(held, later);
                // Back over an episode's first rows, to just after a step that may have ended late.
                let is_step = |row| lane.lanes.flags_at(held.slot(row)).intersects(Flags::STEP);
                while cursor.is_open && row > held.first && !is_step(row - 1) {
                    row -= 1;
                }
                (row, cursor.is_joined && lane.steps_before(held, row) == cursor.steps)
            });
        }
        Ok(())
    }

    /// The totals as of the folder's newest file. Fails unless this buffer may go on from it.
    fn totals_by(&self, newest: &SnapshotFile) -> Result<Recorded> {
        let (manifest, folder) = (&newest.manifest, &self.folder);
        let Some(recording) = &manifest.recording else {
            bail!(Format, "{:?} is not a part of a recording; move it away", newest.path)
        };
        if let Some(difference) = newest.schema.difference(&self.lanes.schema) {
            bail!(
                Schema,
                "{folder:?} holds a recording with another schema: {difference}; use another folder"
            );
        }
        ensure!(
            manifest.origin == self.lineage.origin,
            AlreadyExists,
            "{folder:?} holds the recording of another run; to go on with it, create the buffer \
             anew and restore that run, and otherwise choose another folder"
        );
        Ok(Recorded { steps: recording.steps, missed: recording.missed })
    }

    /// Pins each lane at its cursor, which first moves past the steps that are gone.
    fn pin(&mut self) -> Result<Pins> {
        let mut pins =
            Pins::revocable(&self.lanes, self.options.save.max_stall.unwrap_or(FOREVER))?;
        let (depth, mut lost) = (self.lanes.depth(), 0);
        for (lane, cursor) in self.lanes.iter().zip(&mut self.cursors) {
            let held = lane.held();
            if !(held.first..=held.end).contains(&cursor.row) {
                (cursor.row, cursor.is_joined) = (held.first, false);
            }
            let before = lane.steps_before(&held, cursor.row);
            let missed = before.saturating_sub(std::mem::replace(&mut cursor.steps, before));
            (cursor.missed, lost) = (cursor.missed + missed, lost + missed);
            cursor.pinned = cursor.row.saturating_sub(depth).max(held.start);
            pins.need(lane.index, cursor.pinned);
        }
        pins.narrow();
        if lost > 0 {
            host::warn(&format!(
                "the recording in {:?} missed {lost} steps, which were gone before the recorder \
                 came to them; start it before the collectors, or raise the capacity",
                self.folder
            ))?;
        }
        Ok(pins)
    }

    /// What is new in a lane. Its pins have kept rows that it no longer counts as held.
    fn unrecorded(lane: Lane<'_>, cursor: &RecordedLane) -> SavedLane {
        let now = lane.saved();
        SavedLane {
            start: cursor.pinned.min(now.end),
            first: cursor.row.min(now.end),
            steps: now.steps_written.saturating_sub(cursor.steps),
            place: lane.place_of(cursor.pinned, now.end),
            floor: 0,
            cleared_steps: 0,
            finished: Vec::new(),
            ..now
        }
    }
}

impl RecordedLane {
    /// The flag that the last step in the recording has been given since, if any.
    fn late_end(&self, lane: Lane<'_>) -> Flags {
        match self.is_joined && self.is_open && self.pinned < self.row {
            true => lane.lanes.flags_at(lane.slot(self.row - 1)) & Flags::ENDED,
            false => Flags::empty(),
        }
    }

    /// Adds the heap's bytes of the rows that have come since the last call.
    fn measure(&mut self, values: &Values, lane: Lane<'_>, end: u64) {
        const AT_ONCE: u64 = 8192;
        for first in (self.measured.max(self.row)..end).step_by(AT_ONCE as usize) {
            let slots = lane.slots(first..end.min(first + AT_ONCE));
            let slots: Vec<_> = slots.into_iter().flatten().collect();
            // Writing the file reports a record that cannot be read.
            let records = values.heap_leaves().filter_map(|leaf| values.records(leaf, &slots).ok());
            self.heap_bytes += records.flatten().map(|it| it.value.footprint()).sum::<u64>();
        }
        self.measured = end;
    }
}

impl Routine for Recording {
    type Written = (PathBuf, Recorded);

    fn is_over(&self) -> bool {
        self.lanes.segment().ensure_owner().is_err()
    }

    fn is_due(&mut self) -> bool {
        let header = &self.lanes.segment().header;
        let (mut bytes, mut is_urgent) = (u64::from(self.has_late_disablings()), false);
        for (lane, cursor) in self.lanes.iter().zip(&mut self.cursors) {
            let end = lane.held().end;
            bytes = bytes.saturating_add((!cursor.late_end(lane).is_empty()).into());
            let rows @ 1.. = end.saturating_sub(cursor.row) else { continue };
            is_urgent |= 2 * rows >= self.lanes.lane_capacity();
            if header.lane_heap_bytes > 0 {
                cursor.measure(&self.buffer.values, lane, end);
                // The writer's next bytes may be those of a row that the lane no longer holds.
                is_urgent |= 2 * cursor.heap_bytes >= header.lane_heap_bytes
                    || cursor.pinned < lane.unneeded_below();
            }
            bytes = bytes.saturating_add(rows.saturating_mul(self.row_bytes) + cursor.heap_bytes);
        }
        let is_late = || self.written.elapsed() >= self.options.every;
        self.lanes.segment().has_ended()
            || bytes > 0 && (is_urgent || bytes >= self.options.file_bytes || is_late())
    }

    fn write(&mut self) -> Result<Option<Self::Written>> {
        if !self.lanes.segment().has_ended() {
            return self.write_unrecorded();
        }
        // The steps have moved with their ids, so the cursors hold in the new buffer too.
        let (rest, mut moved) = (self.write_unrecorded()?, self.buffer.clone());
        moved.follow()?;
        ensure!(
            moved.schema() == self.buffer.schema(),
            Closed,
            "the steps have moved to a buffer with other fields, which the recording in {:?} \
             cannot hold; it has every step until then, so record the rest into another folder",
            self.folder
        );
        (self.lanes, self.buffer, self.pins) = (moved.lanes.clone(), moved, None);
        // The new buffer counts anew.
        self.disablings = 0;
        Ok(self.write_unrecorded()?.or(rest))
    }
}

impl Recording {
    /// Whether steps that are in a file may have been disabled or enabled since.
    fn has_late_disablings(&self) -> bool {
        self.number > 0 && self.lanes.disablings() != self.disablings
    }

    fn write_unrecorded(&mut self) -> Result<Option<(PathBuf, Recorded)>> {
        let mut pins = self.pins.take().filter(Pins::were_kept).map_or_else(|| self.pin(), Ok)?;
        let written = self.write_pinned(&mut pins);
        self.pins = Some(pins);
        written
    }

    /// The pins rise only once the file is on the disk, so a failure loses nothing.
    fn write_pinned(&mut self, pins: &mut Pins) -> Result<Option<(PathBuf, Recorded)>> {
        let lanes = || self.lanes.iter().zip(&self.cursors);
        let saved_lanes: Vec<_> =
            lanes().map(|(lane, cursor)| Self::unrecorded(lane, cursor)).collect();
        let steps: u64 = saved_lanes.iter().map(|saved| saved.steps).sum();
        let totals = Recorded { steps: self.totals.steps + steps, ..self.totals() };
        // Read before the file is, so that a flag which comes meanwhile is left for the next file.
        let is_open = |(lane, saved): (Lane<'_>, &SavedLane)| {
            let newest = self.lanes.flags_at(lane.slot(saved.end.saturating_sub(1)));
            !newest.intersects(Flags::ENDED)
        };
        let open: Vec<_> = self.lanes.iter().zip(&saved_lanes).map(is_open).collect();
        let late_ends = lanes().map(|(lane, cursor)| (lane.index, cursor.late_end(lane).bits()));
        let late_ends: BTreeMap<_, _> = late_ends.filter(|&(_, flags)| flags != 0).collect();
        let queue = self.lanes.queue().map(|queue| StoredQueue::new(queue, &saved_lanes));
        let has_same_queue = queue == self.queue || self.number == 0;
        let disablings = self.lanes.disablings();
        let has_changed = self.has_late_disablings();
        let earlier = self.lanes.iter().zip(&saved_lanes).filter(|_| has_changed);
        let late_disabled: Vec<_> =
            earlier.map(|(lane, it)| StoredDisabled::of(lane, it.first)).collect();
        if totals == self.totals
            && has_same_queue
            && late_ends.is_empty()
            && late_disabled.is_empty()
        {
            return Ok(None);
        }
        let continues = lanes().zip(&saved_lanes).map(|((lane, cursor), saved)| {
            let flags = self.lanes.flags_at(lane.slot(saved.first));
            cursor.is_joined
                && saved.steps > 0
                && flags.intersects(Flags::STEP)
                && !flags.intersects(Flags::FIRST)
        });
        let recording = StoredRecording {
            incarnation: self.lineage.branch(),
            steps: totals.steps,
            missed: totals.missed,
            continues: continues.collect(),
            late_ends,
            disablings,
            late_disabled,
        };
        let mut manifest = Manifest::new(&self.lanes, self.lineage.clone(), saved_lanes);
        manifest.recording = Some(recording);
        let path = PARTS.path(&self.folder, self.number + 1);
        let compression = self.options.save.compression;
        atomic::create_file(&path, |draft| {
            carrier::create(draft, &path, |output| {
                write(output, &path, &self.buffer.values, &mut manifest, pins, compression)
            })
        })?;
        for (lane, (cursor, saved)) in self.cursors.iter_mut().zip(&manifest.lanes).enumerate() {
            *cursor = RecordedLane {
                row: saved.end,
                steps: saved.steps_written,
                is_joined: cursor.is_joined || saved.steps > 0,
                is_open: open[lane],
                pinned: saved.end.saturating_sub(self.lanes.depth()).max(saved.start),
                ..RecordedLane::default()
            };
            pins.raise(lane, Some(cursor.pinned));
        }
        self.queue = manifest.queue;
        (self.number, self.totals, self.written) = (self.number + 1, totals, Instant::now());
        self.disablings = disablings;
        Ok(Some((path, totals)))
    }
}
