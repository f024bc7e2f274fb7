//! Opening a file and finding what is in it, without following it to other files.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fmt, fs, io};

use rust_hdf5::swmr::SwmrFileReader;
use rust_hdf5::{FileLocking, H5Attribute, H5File, H5Group, LinkClass};

use super::{Attr, Dataset, Failure, attempt};
use crate::error::{bail, ensure};
use crate::schema::limits;
use crate::{DType, Error, Result, host};

/// Soft links followed to reach one member.
const LINK_HOPS: usize = 16;
/// Members that one [`Group::datasets`] visits. Links can make a small file an endless tree.
const VISITS: usize = 16 * limits::FIELDS;

/// An open file.
pub(super) struct File {
    inner: H5File,
    /// The only reader that gives strings as raw bytes; opened when first needed.
    raw: OnceCell<RefCell<SwmrFileReader>>,
    path: PathBuf,
    pub bytes: u64,
}

impl File {
    fn open(path: &Path) -> Result<Rc<Self>> {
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
            Err(failure) => bail!(
                Format,
                "{path:?} is not an HDF5 file, or is truncated or damaged ({failure}); \
                 check the path, or copy the file again"
            ),
        };
        Ok(Rc::new(Self { inner, raw: OnceCell::new(), path: path.into(), bytes: metadata.len() }))
    }

    /// An error about the member at `place`. `problem` continues the sentence.
    pub fn error(&self, place: &str, problem: impl fmt::Display) -> Error {
        match place {
            "/" => Error::Format(format!("{:?} {problem}", self.path)),
            _ => Error::Format(format!("{:?} in {:?} {problem}", &place[1..], self.path)),
        }
    }

    /// Calls the library about the member at `place`.
    pub fn call<T>(&self, place: &str, call: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T> {
        attempt(call).map_err(|failure| match failure {
            Failure::System(error) if !is_bad_offset(&error) => {
                Error::io(format!("cannot read {place:?} in {:?}", self.path), error)
            }
            _ => self.error(
                place,
                format_args!("cannot be read ({failure}); if the file is damaged, copy it again"),
            ),
        })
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

    /// Refuses the member at `place`, which is `what`. A downloaded file could name any of the
    /// user's own, and have its contents end up in a buffer.
    pub fn external(&self, place: &str, what: &str) -> Error {
        let remedy = "no other file is read, so load that one, or copy the data into this one";
        self.error(place, format_args!("{what}; {remedy}"))
    }

    pub fn root(self: &Rc<Self>) -> Group {
        Group { file: self.clone(), inner: Rc::new(self.inner.root_group()), place: "/".into() }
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
                None | Some(DType::Bytes(_)) => attr.read_strings_lossy()?.pop().map(Attr::Text),
                Some(DType::Bool) => attr.read_raw()?.pop().map(|byte| Attr::Bool(byte != 0)),
                Some(dtype) if dtype.is_float() => attr.read_numeric_as()?.pop().map(Attr::Float),
                Some(_) => attr.read_numeric_as()?.pop().map(Attr::Int),
            })
        })
    }
}

/// Whether the system refused an address from the file, which is the file's fault.
fn is_bad_offset(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOVERFLOW))
}

/// What a name in a group stands for.
pub(crate) enum Member {
    Group(Group),
    Dataset(Dataset),
}

/// A group of a file that is being read. It keeps the file open.
#[derive(Clone)]
pub(crate) struct Group {
    file: Rc<File>,
    inner: Rc<H5Group>,
    /// Its absolute path, through hard links only.
    place: String,
}

impl Group {
    /// The root group of the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(File::open(path)?.root())
    }

    /// The size of the file that holds it.
    pub fn file_bytes(&self) -> u64 {
        self.file.bytes
    }

    /// A format error that names this group and its file. `problem` continues the sentence.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        self.file.error(&self.place, problem)
    }

    /// The names of its members.
    pub fn names(&self) -> Result<Vec<String>> {
        self.file.call(&self.place, || self.inner.link_names())
    }

    /// The member at `path`, which may have several parts.
    pub fn get(&self, path: &str) -> Result<Option<Member>> {
        self.walk(path, &mut 0)
    }

    pub fn has(&self, path: &str) -> Result<bool> {
        Ok(self.get(path)?.is_some())
    }

    pub fn group(&self, path: &str) -> Result<Group> {
        match self.get(path)? {
            Some(Member::Group(group)) => Ok(group),
            _ => Err(self.error(format_args!("lacks the group {path:?}"))),
        }
    }

    pub fn dataset(&self, path: &str) -> Result<Dataset> {
        match self.get(path)? {
            Some(Member::Dataset(dataset)) => Ok(dataset),
            _ => Err(self.error(format_args!("lacks the dataset {path:?}"))),
        }
    }

    /// Every dataset below this group, with its path from here.
    pub fn datasets(&self) -> Result<Vec<(String, Dataset)>> {
        let mut found = Vec::new();
        let mut visits = 0;
        let mut pending = vec![(String::new(), self.clone(), 0)];
        while let Some((prefix, group, depth)) = pending.pop() {
            host::check()?;
            let names = group.names()?;
            visits += names.len();
            // Formats put a group or two of their own above the user's keys.
            if depth > limits::NESTING + 2 {
                return Err(group.error(format_args!(
                    "contains itself, or nests deeper than the limit of {}; flatten it",
                    limits::NESTING
                )));
            } else if visits > VISITS {
                return Err(self.error(format_args!("has more than the limit of {VISITS} members")));
            }
            for name in names {
                let path = format!("{prefix}{name}");
                match group.get(&name)? {
                    Some(Member::Group(group)) => pending.push((path + "/", group, depth + 1)),
                    Some(Member::Dataset(dataset)) => found.push((path, dataset)),
                    None => {}
                }
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// The attribute `name`, if it is there and is one number or string.
    pub fn attr(&self, name: &str) -> Result<Option<Attr>> {
        self.file.attr(&self.place, name, || self.inner.attr_names(), || self.inner.attr(name))
    }

    /// An attribute that is a count or a flag.
    pub fn count(&self, name: &str) -> Result<Option<u64>> {
        match self.attr(name)? {
            None => Ok(None),
            Some(Attr::Bool(flag)) => Ok(Some(flag.into())),
            Some(Attr::Int(count @ 0..)) => Ok(Some(count.cast_unsigned())),
            Some(other) => Err(self.error(format_args!("has {other:?} as {name:?}, not a count"))),
        }
    }

    /// Follows links one at a time, as the library would follow them anywhere.
    fn walk(&self, path: &str, hops: &mut usize) -> Result<Option<Member>> {
        let mut at =
            Member::Group(if path.starts_with('/') { self.file.root() } else { self.clone() });
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let Member::Group(group) = at else { return Ok(None) };
            let Some(member) = group.step(name, hops)? else { return Ok(None) };
            at = member;
        }
        Ok(Some(at))
    }

    fn step(&self, name: &str, hops: &mut usize) -> Result<Option<Member>> {
        let file = &self.file;
        let place = format!("{}/{name}", self.place.trim_end_matches('/'));
        let link = file.call(&place, || unless_missing(self.inner.link_class(name)))?;
        if !matches!(link, None | Some(LinkClass::Hard)) {
            *hops += 1;
            if *hops > LINK_HOPS {
                return Err(file.error(&place, "is a link that leads in a circle; remove it"));
            }
        }
        match link {
            None | Some(LinkClass::UserDefined { .. }) => Ok(None),
            Some(LinkClass::Soft { path }) => self.walk(&path, hops),
            Some(LinkClass::External { file: name, .. }) => {
                Err(file.external(&place, &format!("is an external link to {name:?}")))
            }
            Some(LinkClass::Hard) => {
                if let Some(inner) = file.call(&place, || unless_missing(self.inner.group(name)))? {
                    return Ok(Some(Member::Group(Self {
                        file: file.clone(),
                        inner: inner.into(),
                        place,
                    })));
                }
                let inner =
                    file.call(&place, || unless_missing(file.inner.dataset(&place[1..])))?;
                inner
                    .map(|inner| Dataset::new(file.clone(), inner, place).map(Member::Dataset))
                    .transpose()
            }
        }
    }
}

fn unless_missing<T>(found: rust_hdf5::Result<T>) -> rust_hdf5::Result<Option<T>> {
    match found {
        Err(rust_hdf5::Hdf5Error::NotFound(_)) => Ok(None),
        found => found.map(Some),
    }
}
