//! Files: our snapshots and recordings, and a module for each of other libraries' formats.
//!
//! It owns how files are laid out, recognised and put in place, and it uses `dataset` for what all
//! formats share. A format sees a file only as a tree of arrays; `carrier` chooses the container,
//! `hdf5`, `npz` or `pickle`, that holds them, and a `folder` of such files is a tree too.
//!
//! `input` has `snapshot` or `import` make a source of steps of a path, and `load` fills a buffer.
//! `export`, `snapshot` and `recording` write a draft, which `atomic` then moves into place.

mod aloha;
pub(crate) mod atomic;
mod background;
mod carrier;
mod d3rlpy;
mod d4rl;
mod ding;
mod dreamer;
mod export;
mod folder;
#[cfg(feature = "hdf5")]
mod hdf5;
mod imitation;
mod import;
mod input;
pub(crate) mod lerobot;
mod load;
mod maniskill;
mod minari;
mod npz;
mod pickle;
mod recording;
mod resume;
mod robohive;
mod robomimic;
mod sb3;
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
