//! `stepring convert`, which loads a data set into a temporary buffer and writes that.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use serde_json::value::RawValue;

use super::args::{FileArgs, VideoArgs, codec_choice};
use super::console::Console;
use super::text::{counted, safe};
use crate::dataset::export::{LastObservations, StepReader};
use crate::error::ensure;
use crate::formats::atomic;
use crate::{Buffer, Codec, ExportFormat, Location, Result, SaveOptions};

#[derive(Args)]
#[command(mut_arg("file", |it| it.value_name("SOURCE").index(1)))]
pub(super) struct ConvertArgs {
    #[command(flatten)]
    input: FileArgs,
    /// The file to write; for minari and lerobot, the folder
    #[arg(index = 2)]
    target: PathBuf,
    /// snapshot, or a format of `export` [default: npz for a TARGET that ends so, else snapshot]
    #[arg(long, value_name = "F", value_parser = target_format)]
    format: Option<Target>,
    /// Leave an extra out of an export, or with next_obs the last observation of each episode
    #[arg(long, value_name = "KEY")]
    without: Vec<String>,
    /// Go without the parts of SOURCE that cannot be loaded, which `inspect` lists
    #[arg(long)]
    partial: bool,
    /// lossless or jpeg, for the images among the observations; or KEY=CODEC, as often as needed
    #[arg(long, value_name = "C", value_parser = codec_choice)]
    compression: Vec<(Option<String>, Option<Codec>)>,
    #[command(flatten)]
    video: VideoArgs,
}

#[derive(Clone, Copy)]
enum Target {
    Snapshot,
    Export(ExportFormat),
}

fn target_format(name: &str) -> Result<Target> {
    if name == "snapshot" { Ok(Target::Snapshot) } else { name.parse().map(Target::Export) }
}

/// An export to LeRobot only warns that it has no place for them.
fn keep_last_observations(buffer: &Buffer, without: &[String]) -> Result<()> {
    if buffer.is_empty() || !buffer.schema().has_episodes() {
        return Ok(());
    }
    let without: Vec<_> = without.iter().map(String::as_str).collect();
    ensure!(
        StepReader::new(buffer, &without, String::new())?.last_observations()
            == LastObservations::None,
        Schema,
        "LeRobot has no place for the observation after an episode's last action; leave those out \
         with --without next_obs"
    );
    Ok(())
}

pub(super) fn run(args: &ConvertArgs, console: &Console) -> Result<()> {
    let ConvertArgs { input, target, without, video, .. } = args;
    let is_npz = target.extension().is_some_and(|it| it == "npz");
    let usual = if is_npz { Target::Export(ExportFormat::Npz) } else { Target::Snapshot };
    let export = match args.format.unwrap_or(usual) {
        Target::Export(format) => Some(format.with_video(video.fps, video.video)?),
        Target::Snapshot => None,
    };
    ensure!(
        export.is_some() || (without.is_empty() && video.fps.is_none() && !video.video),
        Schema,
        "--without, --fps and --video are for exports, and a snapshot has everything; give --format"
    );
    ensure!(
        target.canonicalize().ok().is_none_or(|it| Some(it) != input.file.canonicalize().ok()),
        Schema,
        "{target:?} is the source itself; write to another path"
    );
    if !matches!(export, Some(ExportFormat::Minari | ExportFormat::LeRobot { .. })) {
        // Loading may take long, so a folder that is missing should show now.
        atomic::check_writable(atomic::folder_of(target))?;
    }
    let mut options = input.options();
    (options.codecs, options.needs_all) = (args.compression.clone(), !args.partial);
    let buffer = options.load(&input.file, Location::Temporary)?;
    if matches!(export, Some(ExportFormat::LeRobot { .. })) {
        keep_last_observations(&buffer, without)?;
    }
    match (export, buffer.metadata::<Box<RawValue>>()?) {
        (Some(format), _) => buffer.export_without(target, format, without)?,
        (None, Some(metadata)) => {
            SaveOptions::new().save_with_metadata(&buffer, target, &metadata)?
        }
        (None, None) => buffer.save(target)?,
    }
    let (path, steps) = (target.to_string_lossy(), buffer.len());
    let line = || format!("{}: {}", safe(&path), counted(steps as u64, "step"));
    console.report(&json!({ "path": path, "steps": steps }), line)
}
