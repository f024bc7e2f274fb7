//! Files: our own, and other libraries'.

mod archive;
pub(crate) mod atomic;
mod export;
mod fill;
mod hdf5;
mod import;
mod load;
mod pickle;
mod placement;
mod resume;
mod source;
mod transfer;

#[cfg(feature = "cli")]
pub(crate) use archive::Routine;
pub use archive::{
    Compression, Recorded, Recorder, RecorderOptions, SaveOptions, Snapshotter, SnapshotterOptions,
};
pub use export::ExportFormat;
pub use load::{FileInfo, LoadOptions, load};
