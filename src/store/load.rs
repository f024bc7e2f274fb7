//! Opening a file of any format, and making or extending a buffer with its steps.

use std::path::{Path, PathBuf};

use super::archive::Archive;
use super::hdf5::Group;
use super::import::{self, Reading};
use super::placement::{Piece, Survey};
use super::source::Source;
use super::transfer::Transfer;
use crate::error::{bail, ensure};
use crate::sample::setters;
use crate::schema::limits;
use crate::{Buffer, CreateOptions, Error, Location, Result, Schema, host};

/// Opens a file or folder. This is the one place where formats are told apart.
fn find(path: &Path, reading: &Reading) -> Result<Option<Box<dyn Source>>> {
    let archive = if path.is_dir() {
        let minari = ["data/main_data.hdf5", "main_data.hdf5"].map(|file| path.join(file));
        if let Some(file) = minari.iter().find(|file| file.is_file()) {
            return import::open_minari(&Group::open(file)?, reading).map(Some);
        }
        Archive::from_folder(path)?
    } else {
        let root = Group::open(path)?;
        match Archive::from_file(&root, path)? {
            None => return import::open(&root, reading).map(Some),
            ours => ours,
        }
    };
    let Some(archive) = archive else { return Ok(None) };
    import::refuse_options(reading, archive.summary().format)?;
    Ok(Some(Box::new(archive)))
}

pub(super) fn open(path: &Path, reading: &Reading) -> Result<Box<dyn Source>> {
    match find(path, reading)? {
        Some(source) => Ok(source),
        None if path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) => {
            bail!(NotFound, "the folder {path:?} is empty; save a snapshot there first")
        }
        None => bail!(
            Format,
            "the folder {path:?} holds no snapshot, no recording and no Minari dataset in HDF5; \
             give the path of a file in it"
        ),
    }
}

impl CreateOptions {
    /// Fills a buffer that has to be made, as [`load`] would, before anyone can attach.
    ///
    /// A path that does not exist, or a folder without a snapshot, leaves it empty.
    #[must_use]
    pub fn restore(mut self, path: impl Into<PathBuf>) -> Self {
        self.restore = Some((path.into(), |path, buffer| {
            if path.try_exists().is_ok_and(|exists| !exists) {
                return Ok(());
            }
            find(path, &Reading::default())?.map_or(Ok(()), |source| {
                fill(Transfer { source: &*source, path, schema: buffer.schema() }, buffer)
            })
        }));
        self
    }
}

/// Makes a buffer that holds every step of a file. [`LoadOptions`] has more choices.
pub fn load(path: impl AsRef<Path>, location: impl Into<Location>) -> Result<Buffer> {
    LoadOptions::new().load(path, location)
}

/// What a file holds, from [`LoadOptions::inspect`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileInfo {
    /// A short name in lower case, such as `tianshou`.
    pub format: &'static str,
    /// The schema of a buffer loaded from it.
    pub schema: Schema,
    /// The steps in each lane.
    pub steps: Vec<usize>,
    /// The episodes that the file marks, open ones included. Loading may find seams besides.
    pub episodes: usize,
    /// What loading would leave out, each with the reason.
    pub left_out: Vec<String>,
}

/// How to read a file.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub(crate) capacity: Option<usize>,
    pub(crate) lanes: Option<usize>,
    pub(crate) reading: Reading,
    pub(crate) exist_ok: bool,
}

impl LoadOptions {
    /// With the file's own lanes, and room for every step.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Rows over all lanes. If they are too few, the newest steps are kept.
        capacity(capacity: usize) = Some(capacity);
        /// Spreads the episodes over so many lanes.
        lanes(lanes: usize) = Some(lanes);
        /// If the name is taken by a buffer of the same schema, attaches and loads nothing.
        exist_ok(exist_ok: bool) = exist_ok;
    }

    /// Says that our key `ours`, such as `obs`, is the dataset or group `theirs` of a flat file.
    #[must_use]
    pub fn key(mut self, ours: impl Into<String>, theirs: impl Into<String>) -> Self {
        self.reading.keys.push((ours.into(), theirs.into()));
        self
    }

    /// Describes a file without reading its observations.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        let source = open(path.as_ref(), &self.reading)?;
        let summary = source.summary();
        let episodes = (0..summary.steps.len()).map(|lane| source.marked_episodes(lane));
        Ok(FileInfo {
            format: summary.format,
            schema: summary.schema.clone(),
            steps: summary.steps.clone(),
            episodes: episodes.sum::<Result<_>>()?,
            left_out: summary.left_out.clone(),
        })
    }

    /// Makes a buffer from a file. Nobody can attach before it is full, and a failure leaves none.
    pub fn load(&self, path: impl AsRef<Path>, location: impl Into<Location>) -> Result<Buffer> {
        let (path, location) = (path.as_ref(), location.into());
        let source = open(path, &self.reading)?;
        let transfer = Transfer { source: &*source, path, schema: &source.summary().schema };
        let own_lanes = source.summary().steps.len();
        // A size that was not asked for is no reason to refuse the buffer that is there.
        let may_exist = self.exist_ok && location != Location::Temporary;
        let existing = may_exist.then(|| Buffer::attach(location.clone()).ok()).flatten();
        let capacity = self.capacity.or(existing.as_ref().map(Buffer::capacity));
        let capacity = capacity.or(source.as_archive().and_then(Archive::capacity));
        let lanes = self.lanes.or(existing.as_ref().map(Buffer::lanes)).unwrap_or(own_lanes);
        ensure!(
            (1..=limits::LANES).contains(&lanes),
            Schema,
            "lanes is {lanes}; use 1 to {}",
            limits::LANES
        );
        let options = |capacity| {
            Buffer::options(transfer.schema, capacity).lanes(lanes).exist_ok(self.exist_ok)
        };
        if let Some(capacity) = capacity {
            return options(capacity).create_filled(location, |buffer| fill(transfer, buffer));
        }
        warn_of_losses(transfer)?;
        let sized =
            |rows: usize| options(rows.max(transfer.schema.stack() + 1).saturating_mul(lanes));
        if lanes == own_lanes
            && let Some(buffer) =
                create_if_enough(transfer, &sized(likely_rows(&*source)?), &location)?
        {
            return Ok(buffer);
        }
        let survey = transfer.survey()?;
        let rows = match lanes == own_lanes {
            true => (0..lanes).map(|lane| survey.rows(lane)).max().unwrap_or(0),
            false => survey.capacity_for(lanes),
        };
        sized(rows).create_filled(location, |buffer| {
            transfer.write(&place(transfer, &survey, lanes, rows), buffer)
        })
    }

    /// Appends a file's steps to the lanes of `buffer` that have no writer. Only the keys count here.
    ///
    /// The whole file is checked first, so one that is damaged or does not fit changes nothing.
    pub fn append(&self, path: impl AsRef<Path>, buffer: &Buffer) -> Result<()> {
        let path = path.as_ref();
        let source = open(path, &self.reading)?;
        let transfer = Transfer { source: &*source, path, schema: buffer.schema() };
        let survey = transfer.survey()?;
        warn_of_losses(transfer)?;
        let mut free = 0;
        for lane in buffer.lanes.iter() {
            free += usize::from(lane.writer_pid()?.is_none());
        }
        transfer.write(
            &place(transfer, &survey, free.max(1), buffer.capacity() / buffer.lanes()),
            buffer,
        )
    }
}

impl Buffer {
    /// Appends a file's steps, as [`LoadOptions::append`] does.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        LoadOptions::new().append(path, self)
    }
}

/// Fills a new buffer that nobody else has yet, with the newest steps that fit.
pub(super) fn fill(transfer: Transfer<'_>, buffer: &Buffer) -> Result<()> {
    let archive = transfer.source.as_archive();
    if archive.map_or(Ok(false), |archive| archive.restore_exactly(buffer))? {
        return Ok(());
    }
    warn_of_losses(transfer)?;
    let lanes = buffer.lanes();
    let placed = match lanes == transfer.source.summary().steps.len() {
        true => transfer.kept_lanes(),
        false => place(transfer, &transfer.survey()?, lanes, buffer.capacity() / lanes),
    };
    transfer.write(&placed, buffer)?;
    archive.inspect(|archive| archive.carry_totals(buffer));
    Ok(())
}

/// Keeps the source's lanes if they are as many, and else shares its episodes evenly.
fn place(
    transfer: Transfer<'_>,
    survey: &Survey,
    lanes: usize,
    capacity: usize,
) -> Vec<Vec<Piece>> {
    if lanes == survey.episodes.len() {
        return transfer.kept_lanes();
    }
    survey.spread(lanes, capacity.min(survey.capacity_for(lanes).max(survey.longest_rows())))
}

/// The rows that the longest lane takes, unless many episodes end without a mark. Only a pass over
/// all observations could tell, which would nearly double the time of a load.
fn likely_rows(source: &dyn Source) -> Result<usize> {
    let mut lanes = source.summary().steps.iter().enumerate();
    lanes.try_fold(0, |most, (lane, steps)| {
        let starts = source.marked_episodes(lane)? + steps / 1024;
        Ok(most.max(steps + starts * source.start_rows()))
    })
}

/// A buffer with the source's lanes, unless it turns out too small for all steps.
fn create_if_enough(
    transfer: Transfer<'_>,
    options: &CreateOptions,
    location: &Location,
) -> Result<Option<Buffer>> {
    let mut is_enough = true;
    let created = options.create_filled(location.clone(), |buffer| {
        transfer.write(&transfer.kept_lanes(), buffer)?;
        is_enough = buffer.len() as u64 == buffer.steps_written();
        if is_enough { Ok(()) } else { Err(Error::Interrupted) }
    });
    is_enough.then_some(created).transpose()
}

/// Warns before anything is written, as a host may make an error of it.
fn warn_of_losses(transfer: Transfer<'_>) -> Result<()> {
    let mut losses = transfer.source.summary().left_out.clone();
    losses.extend(transfer.surplus().map(|key| format!("{key:?} (the buffer has no such field)")));
    if losses.is_empty() {
        return Ok(());
    }
    host::warn(&format!("{:?} is loaded without {}", transfer.path, losses.join(", ")))
}
