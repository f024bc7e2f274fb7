//! What can be typed. The comments here are the help.

use std::ffi::OsString;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};

use super::quantity::{bytes, count, duration, interval};
use crate::{
    AttachOptions, Buffer, Codec, Compression, ExportFormat, LoadOptions, Location, Result,
    SaveOptions,
};

/// Watch, save and load replay buffers
#[derive(Parser)]
#[command(name = "stepring", bin_name = "stepring", version)]
#[command(after_help = "A NAME with a / in it is the path of a file-backed buffer. Other names \
    live in /dev/shm,\nor in the folder that STEPRING_DIR names.")]
pub(super) struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
    /// Report as JSON, one value a line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// List the named buffers
    Ls,
    /// Show a buffer's fields, totals and lanes
    Stat(BufferArgs),
    /// Watch buffers and their writers live
    Top(TopArgs),
    /// Save a buffer into a folder, once or until stopped
    Snapshot(SnapshotArgs),
    /// Archive every step of a buffer into a folder, until stopped
    Record(RecordArgs),
    /// Make a buffer from a snapshot, a recording or another library's file
    Load(LoadArgs),
    /// Write a buffer in another library's format
    Export(ExportArgs),
    /// Write a data set as a snapshot, or in another library's format
    Convert(super::convert::ConvertArgs),
    /// Say what a file or folder holds, and check a snapshot or a recording
    Inspect {
        #[command(flatten)]
        input: FileArgs,
        /// Load it, and add the mean, deviation and range of each numeric field
        #[arg(long)]
        values: bool,
    },
    /// Show an episode's frames and curves in Rerun
    View(super::view::ViewArgs),
    /// Remove buffers; processes that have them open go on
    Rm {
        /// The buffers
        #[arg(required = true, value_name = "NAME", value_parser = location())]
        names: Vec<Location>,
        /// Take a missing buffer for removed
        #[arg(short, long)]
        force: bool,
    },
    /// Remove your named buffers that no process has open, but not those that `load` made
    Gc {
        /// Only say which those are
        #[arg(short = 'n', long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub(super) struct BufferArgs {
    /// The buffer
    #[arg(value_parser = location())]
    pub name: Location,
    /// Wait so long for the buffer to be created
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// Trust a buffer that belongs to another user
    #[arg(long)]
    any_owner: bool,
}

impl BufferArgs {
    pub fn attach(&self) -> Result<Buffer> {
        self.options().attach(self.name.clone())
    }

    pub fn observe(&self) -> Result<Buffer> {
        self.options().observing(true).attach(self.name.clone())
    }

    fn options(&self) -> AttachOptions {
        AttachOptions::new().timeout(self.timeout.unwrap_or_default()).any_owner(self.any_owner)
    }
}

#[derive(Args)]
pub(super) struct TopArgs {
    /// The buffers [default: all named ones]
    #[arg(value_name = "NAME", value_parser = location())]
    pub names: Vec<Location>,
    /// The time between looks
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "1s")]
    pub interval: Duration,
    /// Print one interval's figures and end, as with --json or without a terminal
    #[arg(long)]
    pub once: bool,
}

#[derive(Args)]
pub(super) struct SaveArgs {
    /// gzip, or gzip:1 to gzip:9
    #[arg(long, value_name = "KIND")]
    compression: Option<Compression>,
    /// Give a file up rather than stop a collector for longer [default: 10s; for record, never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_stall: Option<Duration>,
}

impl SaveArgs {
    pub fn options(&self) -> SaveOptions {
        let options = SaveOptions::new().compression(self.compression);
        self.max_stall.map_or(options, |max_stall| options.max_stall(max_stall))
    }
}

#[derive(Args)]
pub(super) struct SnapshotArgs {
    #[command(flatten)]
    pub target: BufferArgs,
    /// Where the snapshots go; it is made if need be
    pub folder: PathBuf,
    /// Go on, with one after each such time: 30s, 5m, 1h
    #[arg(long, value_name = "TIME", value_parser = interval, conflicts_with = "every_steps")]
    pub every: Option<Duration>,
    /// Go on, with one after each N steps written
    #[arg(long, value_name = "N", value_parser = count::<NonZeroU64>)]
    pub every_steps: Option<NonZeroU64>,
    /// Remove all but the newest K
    #[arg(long, value_name = "K", value_parser = count::<NonZeroUsize>, default_value = "3")]
    pub keep: NonZeroUsize,
    #[command(flatten)]
    pub saving: SaveArgs,
}

#[derive(Args)]
pub(super) struct RecordArgs {
    #[command(flatten)]
    pub target: BufferArgs,
    /// Where the recording is, or is to be
    pub folder: PathBuf,
    /// Write what is new after this time at the latest
    #[arg(long, value_name = "TIME", value_parser = interval, default_value = "1m")]
    pub every: Duration,
    /// Write what is new once it is this large
    #[arg(long, value_name = "SIZE", value_parser = bytes, default_value = "256MiB")]
    pub file_bytes: NonZeroU64,
    /// Write what is new now, and end
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub saving: SaveArgs,
}

#[derive(Args)]
pub(super) struct FileArgs {
    /// A file, or a folder with snapshots, a recording or a data set
    pub file: PathBuf,
    /// Say which dataset of a flat file is one of our keys, as in obs=sensors/joints
    #[arg(long = "key", value_name = "OURS=THEIRS", value_parser = pair)]
    keys: Vec<(String, String)>,
    /// End an episode after so many steps, in a file that does not mark its time limits
    #[arg(long, value_name = "N", value_parser = count::<NonZeroUsize>)]
    episode_length: Option<NonZeroUsize>,
    /// Resize the images among the observations, as in 224x224
    #[arg(long, value_name = "HEIGHTxWIDTH", value_parser = image_size)]
    image_size: Option<[usize; 2]>,
}

impl FileArgs {
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::new();
        options.reading.image_size = self.image_size;
        if let Some(steps) = self.episode_length {
            options = options.episode_length(steps.get());
        }
        self.keys.iter().fold(options, |options, (ours, theirs)| options.key(ours, theirs))
    }
}

#[derive(Args)]
pub(super) struct LoadArgs {
    #[command(flatten)]
    pub input: FileArgs,
    /// The buffer
    #[arg(value_parser = location())]
    pub name: Location,
    /// Steps over all lanes; if the file has more, the newest are kept
    #[arg(long, value_name = "N", value_parser = count::<NonZeroUsize>)]
    pub capacity: Option<NonZeroUsize>,
    /// Spread the episodes over so many lanes
    #[arg(long, value_name = "N", value_parser = count::<NonZeroUsize>)]
    pub lanes: Option<NonZeroUsize>,
    /// lossless or jpeg, for the images among the observations; or KEY=CODEC, as often as needed
    #[arg(long, value_name = "C", value_parser = codec_choice)]
    pub compression: Vec<(Option<String>, Option<Codec>)>,
    /// The most memory to take; if the steps need more, the newest are kept
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pub max_bytes: Option<NonZeroU64>,
    /// If the buffer was loaded from this file before, leave it as it is
    #[arg(long)]
    pub exist_ok: bool,
    /// Add the steps to a buffer that exists
    #[arg(long, conflicts_with_all = ["capacity", "lanes", "compression", "max_bytes", "exist_ok"])]
    pub append: bool,
}

/// `jpeg`, `obs/depth=lossless` or `obs/mask=none`.
pub(super) fn codec_choice(text: &str) -> crate::Result<(Option<String>, Option<Codec>)> {
    match text.rsplit_once('=') {
        None => Ok((None, Some(text.parse()?))),
        Some((key, "none")) => Ok((Some(key.into()), None)),
        Some((key, name)) => Ok((Some(key.into()), Some(name.parse()?))),
    }
}

#[derive(Args)]
pub(super) struct ExportArgs {
    #[command(flatten)]
    pub target: BufferArgs,
    /// The file to write; for minari and lerobot, the folder
    pub file: PathBuf,
    /// tianshou, tianshou-frames, d4rl, npz, ding, minari or lerobot
    #[arg(long, value_name = "F")]
    pub format: ExportFormat,
    /// Leave out an extra, or with next_obs the last observation of each episode
    #[arg(long, value_name = "KEY")]
    pub without: Vec<String>,
    #[command(flatten)]
    pub video: VideoArgs,
}

#[derive(Args)]
pub(super) struct VideoArgs {
    /// For lerobot: steps in a second [default: that of the data set that was loaded, or 30]
    #[arg(long, value_name = "N")]
    pub fps: Option<u32>,
    /// For lerobot: make a video of each camera, even if it is not stored as JPEG
    #[arg(long)]
    pub video: bool,
}

fn location() -> impl TypedValueParser<Value = Location> {
    OsStringValueParser::new().try_map(|word: OsString| match word.to_str() {
        Some(text) => Ok(Location::from(text)),
        None if word.as_encoded_bytes().contains(&b'/') => Ok(Location::File(word.into())),
        None => Err("a name must be UTF-8"),
    })
}

fn image_size(text: &str) -> Result<[usize; 2], &'static str> {
    let sides = text.split_once(['x', ',']).map(|(height, width)| (height.parse(), width.parse()));
    match sides {
        Some((Ok(height), Ok(width))) => Ok([height, width]),
        _ => Err("give a height and a width, as in 224x224"),
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (ours, theirs) =
        text.split_once('=').ok_or("give our key and the file's, as in obs=joints")?;
    Ok((ours.into(), theirs.into()))
}
