//! Opening a file of any format, and making or extending a buffer with its steps.

use std::path::{Path, PathBuf};

use super::input::{Input, find};
use super::resume::{self, check_file, check_source};
use super::snapshot::Prefer;
use crate::buffer::{differs, find_or_make};
use crate::dataset::fill::{self, NewBuffer, Size};
use crate::dataset::import::Reading;
use crate::dataset::{Summary, Transfer, resize};
use crate::error::{bail, ensure};
use crate::lane::SourceFile;
use crate::sample::setters;
use crate::schema::limits;
use crate::{Buffer, Codec, CreateOptions, Location, Result, Schema};

impl CreateOptions {
    /// Fills a buffer that has to be made from a file or a folder, before anyone can attach.
    ///
    /// A path that does not exist, or a folder without a snapshot, leaves it empty. If there are
    /// more steps than the capacity, the newest are kept; otherwise all are, or it fails. With
    /// [`exist_ok`](Self::exist_ok), a buffer of another run or from before the snapshot is refused.
    #[must_use]
    pub fn restore(mut self, path: impl Into<PathBuf>) -> Self {
        self.restore = Some((path.into(), restore));
        self
    }
}

fn restore(options: &CreateOptions, path: &Path, location: Location) -> Result<Buffer> {
    let (reading, prefer) = (&Reading::default(), Prefer::Snapshot);
    let is_missing = || path.try_exists().is_ok_and(|exists| !exists);
    let accept = |existing: &Buffer| {
        options.check_same(existing)?;
        if is_missing() { Ok(()) } else { check_source(existing, path, reading, prefer) }
    };
    find_or_make(&location, options.exist_ok, accept, || {
        let source = if is_missing() { None } else { find(path, reading, prefer)? };
        let Some(source) = source else { return options.draft(&location) };
        let transfer = Transfer { source: &*source, path, schema: &options.schema };
        // A snapshot must be taken whole: later ones replace it, so a column left out is lost.
        transfer.check_fields(source.moment().is_some())?;
        let (file, size) = (resume::identify(Input::Path(path), reading)?, Size::Fixed(options));
        NewBuffer { transfer, file, location: &location, size }.make()
    })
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
    pub(crate) max_bytes: Option<u64>,
    /// Applied in turn: to the fields under a key or, without one, to the images.
    pub(crate) codecs: Vec<(Option<String>, Option<Codec>)>,
    pub(crate) reading: Reading,
    pub(crate) exist_ok: bool,
    /// Whether a source is refused if a part of it would be left out, as `convert` wants.
    pub(crate) needs_all: bool,
}

impl LoadOptions {
    /// With the file's own lanes, and room for every step.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Makes room for so many steps. If the file has more, the newest are kept.
        capacity(capacity: usize) = Some(capacity);
        /// Spreads the episodes over so many lanes.
        lanes(lanes: usize) = Some(lanes);
        /// Bounds the buffer's memory. If the steps need more, the newest are kept. By default it is
        /// the bound of the buffer that wrote the file, raised if the steps need more.
        max_bytes(bytes: u64) = Some(bytes);
        /// If the name is taken by a buffer that was loaded from this file, attaches to that.
        exist_ok(exist_ok: bool) = exist_ok;
    }

    /// Compresses the images among the observations, as [`Schema::with_images_compressed`] does.
    #[must_use]
    pub fn compression(mut self, compression: Codec) -> Self {
        self.codecs.push((None, Some(compression)));
        self
    }

    /// Gives the fields under `key` this compression, or none, as [`Schema::with_compression`] does.
    #[must_use]
    pub fn compression_of(mut self, key: impl Into<String>, compression: Option<Codec>) -> Self {
        self.codecs.push((Some(key.into()), compression));
        self
    }

    /// A file's schema with the compression that was chosen.
    fn compressed(&self, schema: &Schema) -> Result<Schema> {
        self.codecs.iter().try_fold(schema.clone(), |schema, choice| match choice {
            (Some(key), compression) => schema.with_compression(key, *compression),
            (None, Some(compression)) => schema.with_images_compressed(*compression),
            (None, None) => Ok(schema),
        })
    }

    /// Says that our key `ours`, such as `obs`, is the dataset or group `theirs` of a flat file.
    #[must_use]
    pub fn key(mut self, ours: impl Into<String>, theirs: impl Into<String>) -> Self {
        self.reading.keys.push((ours.into(), theirs.into()));
        self
    }

    /// Truncates each episode after so many steps, for a file that does not mark every end.
    #[must_use]
    pub fn episode_length(mut self, steps: usize) -> Self {
        self.reading.episode_length = Some(steps);
        self
    }

    /// Resizes the images among the observations: those of `uint8` with two axes or more.
    #[must_use]
    pub fn image_size(mut self, height: usize, width: usize) -> Self {
        self.reading.image_size = Some([height, width]);
        self
    }

    /// Describes a file without reading its observations.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        let Summary { format, schema, steps, episodes, left_out } =
            Input::Path(path.as_ref()).open(&self.reading)?.summary().clone();
        let schema = self.compressed(&schema)?;
        Ok(FileInfo { format, schema, steps, episodes: episodes.iter().sum(), left_out })
    }

    /// Makes a buffer from a file. Nobody can attach before it is full, and a failure leaves none.
    pub fn load(&self, path: impl AsRef<Path>, location: impl Into<Location>) -> Result<Buffer> {
        self.load_input(Input::Path(path.as_ref()), location.into())
    }

    pub(crate) fn load_input(&self, input: Input<'_>, location: Location) -> Result<Buffer> {
        let Self { capacity, lanes, max_bytes, ref reading, .. } = *self;
        let most = limits::LANES;
        ensure!(capacity != Some(0), Schema, "capacity is 0; a buffer needs room for a step");
        if let Some(lanes) = lanes.filter(|lanes| !(1..=most).contains(lanes)) {
            bail!(Schema, "lanes is {lanes}; use 1 to {most}");
        }
        let accept = |existing: &Buffer| {
            match input {
                Input::Path(path) => check_source(existing, path, reading, Prefer::Recording)?,
                Input::Arrays(_) => check_file(existing, input, reading)?,
            }
            let other_size = |size| resize::other_sizes(existing.schema(), size).next();
            if let Some(leaf) = reading.image_size.and_then(other_size) {
                return Err(differs(existing, format_args!("{:?} has another size", leaf.key)));
            }
            match existing.schema().difference(&self.compressed(existing.schema())?) {
                Some(difference) => Err(differs(existing, difference)),
                None => self.check_size(existing),
            }
        };
        find_or_make(&location, self.exist_ok, accept, || {
            // A file is known as it was before it was read. The others take long to go through.
            let identify = |input| resume::identify(input, reading);
            let file = input.path().is_file().then(|| identify(input)).transpose()?;
            let (source, path) = (input.open(reading)?, input.path());
            let file = match (file, input) {
                (Some(file), _) => file,
                (None, Input::Arrays(_)) if !self.exist_ok => resume::unknown(input, reading),
                // Rotation may have removed a folder's snapshot since it was opened.
                (None, _) => match source
                    .snapshot_file()
                    .map(|it| resume::identify(Input::Path(it), reading))
                {
                    Some(Ok(file)) => file,
                    _ => identify(input)?,
                },
            };
            let losses = &source.summary().left_out;
            ensure!(
                !self.needs_all || losses.is_empty(),
                Format,
                "{path:?} would be loaded without {}; allow that with --partial",
                losses.join(", ")
            );
            let schema = &self.compressed(&source.summary().schema)?;
            let transfer = Transfer { source: &*source, path, schema };
            transfer.check_fields(false)?;
            let file = SourceFile { capacity, ..file };
            let size = Size::ToFit { steps: capacity, lanes, max_bytes };
            NewBuffer { transfer, file, location: &location, size }.make()
        })
    }

    /// A temporary buffer with only the episode of this number.
    #[cfg(feature = "cli")]
    pub(crate) fn load_episode(&self, path: &Path, number: usize) -> Result<Buffer> {
        let source = Input::Path(path).open(&self.reading)?;
        let transfer = Transfer { source: &*source, path, schema: &source.summary().schema };
        transfer.check_fields(false)?;
        fill::one_episode(transfer, number)
    }

    /// Compares an existing buffer with the lanes, the capacity and the bound, if the caller gave them.
    fn check_size(&self, existing: &Buffer) -> Result<()> {
        let asked = existing.lanes.provenance()?.source.and_then(|file| file.capacity);
        let (lanes, rows) = (existing.lanes(), existing.capacity());
        let is_its_own =
            |steps: usize| asked == Some(steps) || steps.div_ceil(lanes) * lanes == rows;
        if let Some(wanted) = self.max_bytes.filter(|&it| existing.max_bytes() != Some(it)) {
            return Err(differs(
                existing,
                format_args!("it was not given a max_bytes of {wanted}"),
            ));
        }
        match (self.lanes, self.capacity) {
            (Some(wanted), _) if wanted != lanes => {
                Err(differs(existing, format_args!("it has {lanes} lanes, not {wanted}")))
            }
            (_, Some(wanted)) if !is_its_own(wanted) => {
                Err(differs(existing, format_args!("it was not given a capacity of {wanted}")))
            }
            _ => Ok(()),
        }
    }

    /// Appends a file's steps to the lanes of `buffer` that have no writer. Sizes and
    /// compression are the buffer's own.
    ///
    /// It overwrites no step, and changes nothing if it fails or is interrupted. Only an empty
    /// buffer takes a file of more steps than its capacity, and keeps the newest.
    pub fn append(&self, path: impl AsRef<Path>, buffer: &Buffer) -> Result<()> {
        self.append_input(Input::Path(path.as_ref()), buffer)
    }

    pub(crate) fn append_input(&self, input: Input<'_>, buffer: &Buffer) -> Result<()> {
        buffer.lanes.segment().ensure_live()?;
        let (source, path) = (input.open(&self.reading)?, input.path());
        let transfer = Transfer { source: &*source, path, schema: buffer.schema() };
        transfer.check_fields(false)?;
        fill::append(transfer, buffer)
    }
}

impl Buffer {
    /// Appends a file's steps, as [`LoadOptions::append`] does.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        LoadOptions::new().append(path, self)
    }
}
