//! The carrier for NumPy's files: a `.npy` array, and the `.npz` archive of them.
//!
//! `bytes` reads a member by blocks, compressed or not, and `array` makes rows of that. An array
//! of Python objects is a pickle, and is read as data. `output` is the sink for a new archive.

mod array;
mod bytes;
mod header;
mod output;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::rc::Rc;

use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use self::bytes::Extent;
pub(super) use self::output::NpzSink;
use crate::dataset::Group;
use crate::dataset::listing::{Listed, Listing};
use crate::error::ensure;
use crate::{Error, Result, host};

fn open_file(path: &Path) -> Result<(Rc<File>, u64)> {
    let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let (bytes, file) =
        opened.map_err(|error| Error::io(format!("cannot open {path:?}"), error))?;
    Ok((Rc::new(file), bytes))
}

/// The array in the `.npy` file at `path`.
pub(super) fn open_array(path: &Path) -> Result<Listed> {
    let (file, bytes) = open_file(path)?;
    let (label, stored, is_deflated) = (format!("{path:?}"), 0..bytes, false);
    array::open(Extent { file, label, stored, bytes, is_deflated, checksum: None }, path, "")
}

/// The root group of the archive at `path`.
pub(super) fn open(path: &Path) -> Result<Group> {
    let (file, file_bytes) = open_file(path)?;
    let failed = |error| match error {
        ZipError::Io(error) if error.raw_os_error().is_some_and(|it| it != libc::EINVAL) => {
            Error::io(format!("cannot read {path:?}"), error)
        }
        ZipError::UnsupportedArchive(kind) => {
            Error::Format(format!("{path:?} is a kind of zip archive that is not read: {kind}"))
        }
        other => Error::Format(format!(
            "{path:?} begins as a zip archive or .npz does, but is truncated or corrupt ({other}); \
             copy the file again"
        )),
    };
    let mut archive = ZipArchive::new(BufReader::new(&*file)).map_err(failed)?;
    let (mut listing, mut has_arrays) = (Listing::new(path, file_bytes), false);
    for at in 0..archive.len() {
        host::check()?;
        let entry = archive.by_index_raw(at).map_err(failed)?;
        let (name, method) = (entry.name().trim_start_matches('/'), entry.compression());
        let Some(place) = name.strip_suffix(".npy") else {
            if !entry.is_dir() {
                listing.add(name, Listed::Unreadable("no NumPy array".into()));
            }
            continue;
        };
        has_arrays = true;
        let is_deflated = method == CompressionMethod::DEFLATE;
        if entry.encrypted() || !(is_deflated || method == CompressionMethod::STORE) {
            let reason = "it is encrypted, or compressed in a way that NumPy does not use";
            listing.add(place, Listed::Unreadable(reason.into()));
            continue;
        }
        let start = entry.data_start().unwrap_or(file_bytes);
        let extent = Extent {
            file: file.clone(),
            label: listing.label(place),
            stored: start..start.saturating_add(entry.compressed_size()).min(file_bytes),
            bytes: entry.size(),
            is_deflated,
            checksum: Some(entry.crc32()),
        };
        let (path, own) = (path.to_owned(), place.to_owned());
        listing.add_kept(place, move || array::open(extent.clone(), &path, &own));
    }
    ensure!(
        has_arrays,
        Format,
        "{path:?} is a zip archive without NumPy arrays, as PyTorch's files and saved models are; \
         unpack it, or open it with its own library and load a mapping of its arrays"
    );
    Ok(listing.root())
}
