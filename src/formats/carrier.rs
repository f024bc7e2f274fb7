//! Chooses the container that carries a file's arrays.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Result;
use crate::dataset::{ArraySink, Group};

/// The root group of the file at `path`, whichever container it is.
pub(super) fn open_any(path: &Path) -> Result<Group> {
    match container(path) {
        Container::Zip => super::npz::open(path),
        Container::Pickle => super::pickle::open(path),
        Container::Other => open(path),
    }
}

/// The root group of the HDF5 file at `path`.
pub(super) fn open(path: &Path) -> Result<Group> {
    #[cfg(feature = "hdf5")]
    return super::hdf5::open(path);
    #[cfg(not(feature = "hdf5"))]
    Err(needs_hdf5(path))
}

pub(super) fn is_pickle(path: &Path) -> bool {
    matches!(container(path), Container::Pickle)
}

pub(super) fn is_zip(path: &Path) -> bool {
    matches!(container(path), Container::Zip)
}

enum Container {
    Zip,
    Pickle,
    Other,
}

fn container(path: &Path) -> Container {
    match first_bytes(path) {
        [b'P', b'K', ..] => Container::Zip,
        [0x80, 2..=5, ..] => Container::Pickle,
        _ => Container::Other,
    }
}

/// Zeros stand for those that cannot be read, and match no kind of file.
fn first_bytes(path: &Path) -> [u8; 8] {
    let mut bytes = [0; 8];
    if path.is_file() {
        let _ = File::open(path).and_then(|mut file| file.read(&mut bytes));
    }
    bytes
}

/// Has `fill` write a new file at `draft`, which errors call `path`.
pub(super) fn create(
    draft: &Path,
    path: &Path,
    fill: impl FnOnce(&dyn ArraySink) -> Result<()>,
) -> Result<()> {
    #[cfg(feature = "hdf5")]
    return super::hdf5::Hdf5Sink::create(draft, path)
        .and_then(|it| fill(&it).and_then(|()| it.close()));
    #[cfg(not(feature = "hdf5"))]
    Err((needs_hdf5(path), draft, fill).0)
}

#[cfg(not(feature = "hdf5"))]
pub(super) fn needs_hdf5(path: &Path) -> crate::Error {
    crate::Error::Format(format!("{path:?} needs HDF5; build stepring with its `hdf5` feature"))
}
