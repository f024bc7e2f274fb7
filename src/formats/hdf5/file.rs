//! An open file, and the wording of what goes wrong in it.

use std::cell::{OnceCell, RefCell};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use rust_hdf5::format::superblock::{
    FLAG_SWMR_WRITE, FLAG_WRITE_ACCESS, HDF5_SIGNATURE, SuperblockV2V3,
};
use rust_hdf5::swmr::SwmrFileReader;
use rust_hdf5::{FileLocking, H5Attribute, H5File};

use super::{Failure, attempt};
use crate::dataset::{Attr, Readable};
use crate::error::ensure;
use crate::{Column, DType, Error, Result};

/// How other files begin that people keep steps in, and what to say of them.
const OTHER_KINDS: [(&[u8], &str); 7] = [
    (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the data"),
    (b"/annex/objects/", "a git-annex pointer; run `git annex get` to get the data"),
    (b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (b"\x93NUMPY", "one NumPy array; give the folder that has one for each key"),
    (b"PAR1", "a Parquet table; save its columns with h5py"),
    (b"MATLAB 5", "a MATLAB file of before version 7.3; save it with -v7.3"),
];

const LEFT_OPEN: &str = "is still marked as open for writing, as under SWMR; let its writer close \
    it or, if that was killed, run `h5clear -s --increment` on it";

pub(super) struct Hdf5File {
    pub inner: H5File,
    /// The only reader that gives strings as raw bytes; opened when first needed.
    raw: OnceCell<RefCell<SwmrFileReader>>,
    path: PathBuf,
    pub bytes: u64,
}

impl Hdf5File {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::io(format!("cannot open {path:?}"), error);
        let metadata = fs::metadata(path).map_err(failed)?;
        ensure!(
            metadata.is_file(),
            Format,
            "{path:?} is not a file; give the path of an HDF5 file"
        );
        let inner = match attempt(|| H5File::options().no_locking().open(path)) {
            Ok(inner) => inner,
            Err(Failure::System(error)) if !is_bad_offset(&error) => return Err(failed(error)),
            Err(failure) => {
                return Err(Error::Format(format!("{path:?} {}", diagnose(path, &failure))));
            }
        };
        Ok(Self { inner, raw: OnceCell::new(), path: path.into(), bytes: metadata.len() })
    }

    /// How a message names the member at `place`.
    pub fn label(&self, place: &str) -> String {
        match place {
            "/" => format!("{:?}", self.path),
            _ => format!("{:?} in {:?}", &place[1..], self.path),
        }
    }

    /// An error about the member at `place`. `problem` continues the sentence.
    pub fn error(&self, place: &str, problem: impl fmt::Display) -> Error {
        Error::Format(format!("{} {problem}", self.label(place)))
    }

    /// Calls the library about the member at `place`.
    pub fn call<T>(&self, place: &str, call: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T> {
        self.try_call(place, call)?
            .map_err(|why| self.error(place, format!("cannot be read: {why}")))
    }

    /// Like [`call`](Self::call), but a feature that the library lacks is no error.
    pub fn try_call<T>(
        &self,
        place: &str,
        call: impl FnOnce() -> rust_hdf5::Result<T>,
    ) -> Result<Readable<T>> {
        match attempt(call) {
            Ok(value) => Ok(Ok(value)),
            Err(Failure::System(error)) if !is_bad_offset(&error) => {
                Err(Error::io(format!("cannot read {place:?} in {:?}", self.path), error))
            }
            Err(failure @ Failure::Unsupported(_)) => {
                Ok(Err(format!("{failure}; write it again with h5py, without that")))
            }
            Err(_) if is_left_open(&self.path, self.inner.userblock_size()) => {
                Err(self.error("/", LEFT_OPEN))
            }
            Err(failure) => Err(self.error(
                place,
                format_args!("cannot be read ({failure}); if the file is damaged, copy it again"),
            )),
        }
    }

    /// The stored bytes of a block of the dataset at `place`.
    pub fn read_raw(&self, place: &str, starts: &[u64], counts: &[u64]) -> Result<Vec<u8>> {
        self.call(place, || {
            let reader = match self.raw.get() {
                Some(reader) => reader,
                None => {
                    let opened =
                        SwmrFileReader::open_with_locking(&self.path, FileLocking::Disabled)?;
                    self.raw.get_or_init(|| RefCell::new(opened))
                }
            };
            reader.borrow_mut().read_slice_raw(&place[1..], starts, counts)
        })
    }

    /// The attribute `name` of the member at `place`, if it is one number or string.
    pub fn attr(
        &self,
        place: &str,
        name: &str,
        names: impl FnOnce() -> rust_hdf5::Result<Vec<String>>,
        open: impl FnOnce() -> rust_hdf5::Result<H5Attribute>,
    ) -> Result<Option<Attr>> {
        self.call(place, || {
            if !names()?.iter().any(|own| own == name) {
                return Ok(None);
            }
            let attr = open()?;
            if attr.is_null()? || attr.shape()?.iter().any(|&axis| axis != 1) {
                return Ok(None);
            }
            let datatype = attr.datatype()?;
            let is_text = matches!(datatype, rust_hdf5::DatatypeMessage::VarLenString { .. });
            Ok(match super::dtype(&datatype) {
                None if !is_text => None,
                // The library reads only IEEE floats as numbers.
                Some(DType::BF16) => None,
                None | Some(DType::Bytes(_)) => attr.read_strings_lossy()?.pop().map(Attr::Text),
                Some(DType::Bool) => attr.read_raw()?.pop().map(|byte| Attr::Bool(byte != 0)),
                Some(dtype) if dtype.is_float() => attr.read_numeric_as()?.pop().map(Attr::Float),
                Some(_) => attr.read_numeric_as()?.pop().map(Attr::Int),
            })
        })
    }
}

/// An attribute of numbers in its own type and shape, or of one string as text.
pub(super) fn attr_values(attr: &H5Attribute) -> Option<Column> {
    let datatype = attr.datatype().ok().filter(|_| attr.is_null().is_ok_and(|is_null| !is_null))?;
    let shape: Vec<_> = attr.shape().ok()?.iter().map(|&axis| axis as usize).collect();
    let is_text = matches!(datatype, rust_hdf5::DatatypeMessage::VarLenString { .. });
    let column = match super::dtype(&datatype) {
        None if !is_text => return None,
        None | Some(DType::Bytes(_)) => {
            let [text] = &attr.read_strings_lossy().ok()?[..] else { return None };
            return Column::new(text).ok();
        }
        Some(DType::Bool) => {
            Column::new(&Vec::from_iter(attr.read_raw().ok()?.iter().map(|&byte| byte != 0)))
        }
        Some(DType::U64) => Column::new(&attr.read_numeric_as::<u64>().ok()?),
        Some(dtype) if dtype.is_float() => {
            Column::new(&attr.read_numeric_as::<f64>().ok()?).ok()?.cast(dtype, "")
        }
        Some(dtype) => Column::new(&attr.read_numeric_as::<i64>().ok()?).ok()?.cast(dtype, ""),
    };
    column.ok()?.reshaped(&shape).ok()
}

/// The first bytes from `offset` on. Zeros stand for those that cannot be read, and match nothing.
fn header(path: &Path, offset: u64) -> [u8; 64] {
    let mut bytes = [0; 64];
    let _ = fs::File::open(path).and_then(|file| file.read_at(&mut bytes, offset));
    bytes
}

/// Whether the superblock at `offset` says that a writer has not closed the file. Its data may
/// then lie beyond the end that the superblock gives.
fn is_left_open(path: &Path, offset: u64) -> bool {
    let superblock = SuperblockV2V3::decode(&header(path, offset));
    superblock
        .is_ok_and(|it| it.file_consistency_flags & (FLAG_SWMR_WRITE | FLAG_WRITE_ACCESS) != 0)
}

/// Why the file at `path` did not open, as the rest of a sentence.
fn diagnose(path: &Path, failure: &Failure) -> String {
    let start = header(path, 0);
    // A block of the user's own may come first, whose size is a power of two.
    let mut offsets = [0].into_iter().chain((9..32).map(|power| 1 << power));
    if let Some((_, kind)) = OTHER_KINDS.iter().find(|(magic, _)| start.starts_with(magic)) {
        format!("is not an HDF5 file: it is {kind}")
    } else if !offsets.any(|offset| header(path, offset).starts_with(&HDF5_SIGNATURE)) {
        "is not an HDF5 file; check the path, or save the steps with h5py".into()
    } else if is_left_open(path, 0) {
        LEFT_OPEN.into()
    } else {
        format!("is truncated or damaged ({failure}); copy the file again")
    }
}

/// Whether the system refused an address from the file, which is the file's fault.
fn is_bad_offset(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOVERFLOW))
}
