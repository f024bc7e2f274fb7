//! Files: our snapshots and recordings, and a module for each of other libraries' formats.
//!
//! It owns how files are laid out, recognised and put in place, and it uses `dataset` for what all
//! formats share. A format sees a file only as a tree of arrays; `carrier` chooses the container,
//! such as `hdf5`, that holds them.
//!
//! `load` opens a path, has `snapshot` or `import` make a source of steps of it, and fills a buffer.
//! `export`, `snapshot` and `recording` write a draft, which `atomic` then moves into place.

pub(crate) mod atomic;
mod background;
mod carrier;
mod d3rlpy;
mod d4rl;
mod ding;
mod export;
#[cfg(feature = "hdf5")]
mod hdf5;
mod import;
mod input;
pub(crate) mod lerobot;
mod load;
mod minari;
mod pickle;
mod recording;
mod resume;
mod robomimic;
mod snapshot;
#[cfg(test)]
mod tests;
pub(crate) mod tianshou;

#[cfg(feature = "cli")]
pub(crate) use background::Routine;
pub use export::ExportFormat;
#[cfg(feature = "python")]
pub(crate) use input::{Input, Offered, offer_reader};
pub use load::{FileInfo, LoadOptions, load};
pub use recording::{Recorded, Recorder, RecorderOptions};
#[cfg(feature = "python")]
pub(crate) use snapshot::encode_metadata;
pub use snapshot::{Compression, SaveOptions, Snapshotter, SnapshotterOptions};
