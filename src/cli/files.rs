//! The commands that write and read files.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::args::{ExportArgs, FileArgs, LoadArgs, RecordArgs, SnapshotArgs};
use super::console::Console;
use super::text::{self, count, counted, safe};
use super::values;
use crate::formats::Routine;
use crate::{Buffer, Error, Location, Recorded, Recorder, Result, Snapshotter};

fn shown(path: &Path) -> String {
    safe(&path.to_string_lossy())
}

/// The files matter more than their list, so work that goes on outlives the list's reader.
fn unless_unread(reported: Result<()>) -> Result<()> {
    if let Err(Error::Io { .. }) = reported { Ok(()) } else { reported }
}

pub(super) fn snapshot(args: &SnapshotArgs, console: &Console) -> Result<()> {
    let buffer = args.target.attach()?;
    let mut options = Snapshotter::options().keep(args.keep.get()).save(args.saving.options());
    (options.every, options.every_steps) = (args.every, args.every_steps.map(Into::into));
    let mut rotation = options.rotation(&buffer, &args.folder)?;
    let report = |path: PathBuf| {
        unless_unread(console.report(&json!({ "path": path.to_string_lossy() }), || shown(&path)))
    };
    if args.every.is_some() || args.every_steps.is_some() {
        console.until_stopped(&buffer, || {
            // A folder that cannot take a snapshot should fail now, not in an hour.
            if buffer.steps_written() > 0 {
                report(rotation.take()?)?;
            }
            rotation.repeat(report)
        })?;
    }
    report(rotation.take()?)
}

pub(super) fn record(args: &RecordArgs, console: &Console) -> Result<()> {
    let buffer = args.target.attach()?;
    let options = Recorder::options().every(args.every).file_bytes(args.file_bytes.get());
    let mut recording = options.save(args.saving.options()).recording(&buffer, &args.folder)?;
    let report = |path: &Path, Recorded { steps, missed }| {
        let value = json!({ "path": path.to_string_lossy(), "steps": steps, "missed": missed });
        let line = || format!("{}: recorded {steps} steps in all, missed {missed}", shown(path));
        unless_unread(console.report(&value, line))
    };
    if !args.once {
        console.until_stopped(&buffer, || recording.repeat(|(path, now)| report(&path, now)))?;
    }
    let last = recording.write()?.map(|(path, _)| path);
    report(last.as_ref().unwrap_or(&args.folder), recording.totals())
}

pub(super) fn load(args: &LoadArgs, console: &Console) -> Result<()> {
    let (mut options, file) = (args.input.options().exist_ok(args.exist_ok), &args.input.file);
    (options.capacity, options.lanes) = (args.capacity.map(Into::into), args.lanes.map(Into::into));
    (options.codecs, options.max_bytes) =
        (args.compression.clone(), args.max_bytes.map(Into::into));
    let buffer = if args.append {
        let buffer = Buffer::attach(args.name.clone())?;
        options.append(file, &buffer)?;
        buffer
    } else {
        let buffer = options.load(file, args.name.clone())?;
        buffer.keep();
        buffer
    };
    let (name, steps, lanes) = (text::name(&args.name), buffer.len(), buffer.lanes());
    let value =
        json!({ "name": name, "steps": steps, "capacity": buffer.capacity(), "lanes": lanes });
    console.report(&value, || {
        let (steps, lanes) = (counted(steps as u64, "step"), counted(lanes as u64, "lane"));
        format!("{} holds {steps} in {lanes}, {}", safe(&name), text::bytes(buffer.nbytes()))
    })
}

pub(super) fn export(args: &ExportArgs, console: &Console) -> Result<()> {
    let format = args.format.with_video(args.video.fps, args.video.video)?;
    args.target.attach()?.export_without(&args.file, format, &args.without)?;
    console.report(&json!({ "path": args.file.to_string_lossy() }), || shown(&args.file))
}

pub(super) fn inspect(input: &FileArgs, with_values: bool, console: &Console) -> Result<()> {
    let info = input.options().inspect(&input.file)?;
    let steps = info.steps.iter().sum::<usize>() as u64;
    let describe = || input.options().load(&input.file, Location::Temporary)?.describe(None, None);
    let summaries = with_values.then(describe).transpose()?;
    let mut value = json!({
        "format": info.format,
        "steps": steps,
        "episodes": info.episodes,
        "lanes": info.steps.len(),
        "lane_steps": info.steps,
        "has_episodes": info.schema.has_episodes(),
        "fields": info.schema.fields_by_key(),
        "left_out": info.left_out,
    });
    if let Some(summaries) = &summaries {
        value["values"] = json!(summaries);
    }
    console.report(&value, || {
        let values = summaries.iter().map(|it| format!("\n\n{}", values::shown(it)));
        let left_out = info.left_out.iter().map(|it| format!("\nleft out: {}", safe(it)));
        format!(
            "format: {}\nsteps: {}\nepisodes: {}\nlanes: {}{}\n\n{}{}",
            info.format,
            count(steps),
            count(info.episodes as u64),
            count(info.steps.len() as u64),
            left_out.collect::<String>(),
            text::fields(&info.schema),
            values.collect::<String>()
        )
    })
}
