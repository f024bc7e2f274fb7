//! The commands that list, describe and remove buffers.

use serde::Serialize;
use serde_json::json;

use super::args::BufferArgs;
use super::console::Console;
use super::text::{self, count, counted, figure, optional, safe, table};
use crate::segment::location::remove_if_unused;
use crate::{AttachOptions, Buffer, Error, Host, Location, Result, Stats, list_buffers, remove};

#[derive(Serialize)]
struct Listed {
    name: String,
    #[serde(flatten)]
    stats: Option<Stats>,
    /// Why it has no totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Attaches only to look, which never waits for a file-backed buffer to be flushed.
pub(super) fn observe(location: impl Into<Location>) -> Result<Buffer> {
    AttachOptions::new().observing(true).attach(location)
}

pub(super) fn ls(console: &Console) -> Result<()> {
    let mut listed = Vec::new();
    for name in list_buffers()? {
        console.check()?;
        match observe(&name).and_then(|buffer| buffer.stats()) {
            Ok(stats) => listed.push(Listed { name, stats: Some(stats), error: None }),
            Err(Error::NotFound(_)) => {}
            Err(error) => {
                console.warn(&error.to_string())?;
                listed.push(Listed { name, stats: None, error: Some(error.to_string()) });
            }
        }
    }
    let row = |Listed { name, stats, .. }: &Listed| {
        let of = |cell: fn(&Stats) -> String| optional(stats.as_ref().map(cell));
        [
            safe(name),
            of(|it| count(it.steps)),
            of(|it| count(it.capacity as u64)),
            of(|it| count(it.lanes.len() as u64)),
            of(|it| count(it.lanes.iter().filter(|lane| lane.writer_pid.is_some()).count() as u64)),
            of(|it| text::bytes(it.nbytes)),
        ]
    };
    console.report(&listed, || {
        table(
            ["NAME", "STEPS", "CAPACITY", "LANES", "WRITERS", "SIZE"],
            &[0],
            listed.iter().map(row),
        )
    })
}

pub(super) fn stat(target: &BufferArgs, console: &Console) -> Result<()> {
    let buffer = target.observe()?;
    let stats = buffer.stats()?;
    let lanes = stats.lanes.iter().enumerate().map(|(at, lane)| {
        [
            at.to_string(),
            count(lane.steps),
            count(lane.steps_written),
            count(lane.episodes),
            figure(lane.mean_return),
            figure(lane.mean_length),
            optional(lane.writer_pid),
            optional(lane.blocked_by_pid),
        ]
    });
    let header =
        ["LANE", "STEPS", "WRITTEN", "EPISODES", "RETURN", "LENGTH", "WRITER", "HELD UP BY"];
    let queue = stats.queue.as_ref();
    let queue = queue.map(|it| format!("a queue of {}: {}\n", safe(&it.unit), text::queue(it)));
    console.report(&stats, || {
        format!(
            "{}: {} in {}, {}\n{} held, {} written, {} drawn\n{}\
             {} finished; recent ones have a return of {} and a length of {}\n\n{}\n\n{}",
            safe(&text::name(buffer.location())),
            counted(stats.capacity as u64, "row"),
            counted(stats.lanes.len() as u64, "lane"),
            text::memory(stats.nbytes, stats.max_bytes, &stats.ratios),
            counted(stats.steps, "step"),
            count(stats.steps_written),
            counted(stats.samples, "item"),
            queue.unwrap_or_default(),
            counted(stats.episodes, "episode"),
            figure(stats.mean_return),
            figure(stats.mean_length),
            text::fields(buffer.schema()),
            table(header, &[], lanes),
        )
    })
}

/// Removes all that it can, and fails if that is not all.
pub(super) fn rm(names: &[Location], force: bool, console: &Console) -> Result<()> {
    let (mut removed, mut failure) = (Vec::new(), None::<Error>);
    for name in names {
        match remove(name.clone()) {
            Ok(()) => removed.push(text::name(name)),
            Err(Error::NotFound(_)) if force => {}
            Err(error) => {
                failure.replace(error).map_or(Ok(()), |it| console.warn(&it.to_string()))?
            }
        }
    }
    console.report(&json!({ "removed": removed }), String::new)?;
    failure.map_or(Ok(()), Err)
}

pub(super) fn gc(dry_run: bool, console: &Console) -> Result<()> {
    let (mut unused, mut kept) = (Vec::new(), Vec::new());
    for name in list_buffers()? {
        console.check()?;
        match remove_if_unused(&name, dry_run) {
            Ok(true) => unused.push(name),
            Ok(false) => kept.push(name),
            Err(Error::NotFound(_)) => {}
            Err(Error::Io { source, .. })
                if source.kind() == std::io::ErrorKind::PermissionDenied =>
            {
                kept.push(name);
            }
            Err(error) => return Err(error),
        }
    }
    let verb = if dry_run { "would remove" } else { "removed" };
    console.report(&json!({ "removed": unused, "kept": kept, "dry_run": dry_run }), || {
        let lines: Vec<_> = unused.iter().map(|name| format!("{verb} {}", safe(name))).collect();
        if lines.is_empty() { "nothing to remove".into() } else { lines.join("\n") }
    })
}
