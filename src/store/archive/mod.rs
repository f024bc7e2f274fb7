//! Our own files: snapshots and the parts of a recording. `docs/snapshots.md` has their layout.
//!
//! Both hold a stretch of each lane, row for row. A ring keeps a step with the observation that
//! followed it, and a file with the one before, so all but the observations move up by one row.

mod background;
mod folder;
mod layout;
mod part;
mod recorder;
mod restore;
mod save;
mod sink;
mod snapshotter;
mod source;
mod write;

#[cfg(feature = "cli")]
pub(crate) use background::Routine;
pub(super) use folder::{Prefer, moment_of, newest_moment};
pub use recorder::{Recorded, Recorder, RecorderOptions};
pub use save::{Compression, SaveOptions};
pub use snapshotter::{Snapshotter, SnapshotterOptions};
pub(super) use source::Archive;
