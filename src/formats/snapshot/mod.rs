//! Snapshots, whose layout the parts of a recording share. `docs/snapshots.md` describes it.
//!
//! A file holds consecutive rows of each lane. A ring keeps a step with the observation that
//! followed it, and a file with the one before, so all but the observations move up by one row.
//!
//! `save` and `snapshotter` pin the rows, and `write` copies them into `columns` and adds the
//! `manifest`. `file` opens and checks a file, and `folder` finds the newest. `restore` then puts
//! its rows back as they were, or `source` serves them as `transitions`. Compressed and varying
//! values go through `heap_write` and `heap_read`.

mod columns;
pub(super) mod file;
pub(super) mod folder;
mod heap_read;
mod heap_write;
pub(super) mod late_disabled;
pub(super) mod layout;
pub(super) mod manifest;
mod metadata;
mod restore;
mod save;
mod snapshotter;
mod source;
mod transitions;
pub(super) mod write;

pub use columns::Compression;
pub(super) use folder::Prefer;
#[cfg(feature = "python")]
pub(crate) use metadata::encode as encode_metadata;
pub use save::SaveOptions;
pub use snapshotter::{Snapshotter, SnapshotterOptions};
pub(super) use source::SnapshotSource;
