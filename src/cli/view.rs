//! `stepring view`, which finds an episode and has the Python package show it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::Args;
use serde_json::json;

use super::args::FileArgs;
use super::console::Console;
use super::text::safe;
use crate::error::{bail, ensure};
use crate::{Buffer, Error, Location, Result};

/// Shows the episode of this number under a title, or writes it to a file.
type Viewer = fn(Buffer, usize, &str, Option<&Path>) -> Result<()>;

static VIEWER: OnceLock<Viewer> = OnceLock::new();

/// Only the first call counts.
#[cfg(feature = "python")]
pub(crate) fn offer_viewer(viewer: Viewer) {
    let _ = VIEWER.set(viewer);
}

#[derive(Args)]
#[command(mut_arg("file", |it| it.value_name("SOURCE").help("What `load` reads, or a buffer")))]
pub(super) struct ViewArgs {
    #[command(flatten)]
    input: FileArgs,
    /// Which episode, counted from 0 and lane after lane
    #[arg(long, value_name = "N", default_value = "0")]
    episode: usize,
    /// Write a file for Rerun, and open no window
    #[arg(long, value_name = "FILE.rrd")]
    out: Option<PathBuf>,
}

pub(super) fn run(args: &ViewArgs, console: &Console) -> Result<()> {
    let Some(show) = VIEWER.get() else {
        bail!(Schema, "only the `stepring` command of the Python package has a viewer")
    };
    let (source, out) = (&args.input.file, args.out.as_deref());
    let (buffer, episode) = match live_buffer(source)? {
        Some(buffer) => (buffer, args.episode),
        None => (args.input.options().load_episode(source, args.episode)?, 0),
    };
    ensure!(buffer.schema().has_episodes(), Schema, "{source:?} is a table, which has no episodes");
    console.clear();
    show(buffer, episode, &format!("{}, episode {}", source.display(), args.episode), out)?;
    let Some(out) = out.map(Path::to_string_lossy) else { return Ok(()) };
    console.report(&json!({ "path": out }), || safe(&out))
}

/// The buffer that `source` is the file of or, if there is no such path, the name of.
fn live_buffer(source: &Path) -> Result<Option<Buffer>> {
    if crate::formats::atomic::is_buffer(source) {
        return Buffer::attach(Location::File(source.into())).map(Some);
    }
    match source.to_str().filter(|_| !source.exists()).map(Buffer::attach) {
        None | Some(Err(Error::NotFound(_) | Error::Schema(_))) => Ok(None),
        Some(attached) => attached.map(Some),
    }
}
