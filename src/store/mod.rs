//! Files: our own, and other libraries'.

#![allow(dead_code, unused_imports)] // Until loading and saving use all of it.

mod archive;
mod atomic;
mod export;
mod hdf5;
mod import;
mod load;
mod pickle;
mod placement;
mod source;
mod transfer;

pub use archive::{
    Compression, Recorded, Recorder, RecorderOptions, SaveOptions, Snapshotter, SnapshotterOptions,
};
pub use export::ExportFormat;
pub use load::{FileInfo, LoadOptions, load};
