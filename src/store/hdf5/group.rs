//! Finding what is in a file, without following it to other files.

use std::fmt;
use std::path::Path;
use std::rc::Rc;

use rust_hdf5::{H5Dataset, H5Group, LinkClass, StorageLayout};

use super::file::File;
use super::{Attr, Dataset, Readable};
use crate::schema::limits;
use crate::{Error, Result, host};

/// Soft links followed to reach one member.
const LINK_HOPS: usize = 16;
/// Members that one [`Group::datasets`] visits. Links can make a small file an endless tree.
const VISITS: usize = 16 * limits::FIELDS;

/// What was passed on the way to a member.
#[derive(Default)]
struct Trail {
    hops: usize,
    is_in_virtual: bool,
}

/// What a name in a group stands for.
pub(crate) enum Member {
    Group(Group),
    Dataset(Dataset),
    /// Something that is not read, for this reason.
    Unreadable(String),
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
        Ok(Self::root(&Rc::new(File::open(path)?)))
    }

    fn root(file: &Rc<File>) -> Self {
        Self { file: file.clone(), inner: Rc::new(file.inner.root_group()), place: "/".into() }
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

    /// The names of its members, unless one cannot be given, as one that is not UTF-8 cannot.
    pub fn try_names(&self) -> Result<Readable<Vec<String>>> {
        self.file.try_call(&self.place, || self.inner.link_names())
    }

    /// The member at `path`, which may have several parts.
    pub fn get(&self, path: &str) -> Result<Option<Member>> {
        self.walk(path, &mut Trail::default())
    }

    pub fn has(&self, path: &str) -> Result<bool> {
        Ok(self.get(path)?.is_some())
    }

    pub fn group(&self, path: &str) -> Result<Group> {
        match self.get(path)? {
            Some(Member::Group(group)) => Ok(group),
            Some(Member::Unreadable(why)) => Err(self.file.unreadable(&self.place_of(path), &why)),
            _ => Err(self.error(format_args!("lacks the group {path:?}"))),
        }
    }

    pub fn dataset(&self, path: &str) -> Result<Dataset> {
        match self.get(path)? {
            Some(Member::Dataset(dataset)) => Ok(dataset),
            Some(Member::Unreadable(why)) => Err(self.file.unreadable(&self.place_of(path), &why)),
            _ => Err(self.error(format_args!("lacks the dataset {path:?}"))),
        }
    }

    /// Every member below this group that is no group itself, with its path from here.
    pub fn datasets(&self) -> Result<Vec<(String, Readable<Dataset>)>> {
        let mut found = Vec::new();
        let mut visits = 0;
        let mut pending = vec![(String::new(), self.clone(), 0)];
        while let Some((prefix, group, depth)) = pending.pop() {
            host::check()?;
            let names = match group.try_names()? {
                Ok(names) => names,
                Err(reason) if depth == 0 => {
                    return Err(self.file.unreadable(&self.place, &reason));
                }
                Err(reason) => {
                    found.push((prefix.trim_end_matches('/').into(), Err(reason)));
                    continue;
                }
            };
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
                    Some(Member::Dataset(dataset)) => found.push((path, Ok(dataset))),
                    Some(Member::Unreadable(reason)) => found.push((path, Err(reason))),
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

    /// The attributes that are one number, and whose names are `wanted`.
    pub fn numbers(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, f64)>> {
        let mut numbers = Vec::new();
        let names = self.file.try_call(&self.place, || self.inner.attr_names())?;
        for name in names.unwrap_or_default().into_iter().filter(|name| wanted(name)) {
            let number = self.attr(&name)?.and_then(|attr| attr.number());
            numbers.extend(number.map(|number| (name, number)));
        }
        Ok(numbers)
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
    fn walk(&self, path: &str, trail: &mut Trail) -> Result<Option<Member>> {
        let mut at = Member::Group(if path.starts_with('/') {
            Self::root(&self.file)
        } else {
            self.clone()
        });
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let group = match at {
                Member::Group(group) => group,
                Member::Dataset(_) => return Ok(None),
                Member::Unreadable(_) => break,
            };
            let Some(member) = group.step(name, trail)? else { return Ok(None) };
            at = member;
        }
        Ok(Some(at))
    }

    fn place_of(&self, name: &str) -> String {
        format!("{}/{name}", self.place.trim_end_matches('/'))
    }

    fn step(&self, name: &str, trail: &mut Trail) -> Result<Option<Member>> {
        let (file, place) = (&self.file, self.place_of(name));
        let Some(link) = file.call(&place, || unless_missing(self.inner.link_class(name)))? else {
            return Ok(None);
        };
        Ok(Some(match link {
            LinkClass::Hard => self.open_member(name, place, trail)?,
            LinkClass::Soft { path } => {
                trail.hops += 1;
                if trail.hops > LINK_HOPS {
                    return Err(file.error(&place, "is a link that leads in a circle; remove it"));
                }
                let broken = || format!("a link to {path:?}, which is not in the file");
                self.walk(&path, trail)?.unwrap_or_else(|| Member::Unreadable(broken()))
            }
            LinkClass::External { file: name, .. } => {
                Member::Unreadable(external("an external link to", &name))
            }
            LinkClass::UserDefined { .. } => {
                Member::Unreadable("a link of a kind that only its writer knows".into())
            }
        }))
    }

    fn open_member(&self, name: &str, place: String, trail: &Trail) -> Result<Member> {
        let file = self.file.clone();
        if let Some(inner) = file.call(&place, || unless_missing(self.inner.group(name)))? {
            return Ok(Member::Group(Self { file, inner: inner.into(), place }));
        }
        let inner =
            match file.try_call(&place, || unless_missing(file.inner.dataset(&place[1..])))? {
                Ok(Some(inner)) => inner,
                Ok(None) => return Ok(Member::Unreadable("neither a dataset nor a group".into())),
                Err(reason) => return Ok(Member::Unreadable(reason)),
            };
        Ok(match self.outside_storage(&inner, &place, trail)? {
            Some(reason) => Member::Unreadable(reason),
            None => Member::Dataset(Dataset::new(file, inner, place)?),
        })
    }

    /// Why the values of the dataset at `place` are not all in this file, if they are not.
    fn outside_storage(
        &self,
        inner: &H5Dataset,
        place: &str,
        trail: &Trail,
    ) -> Result<Option<String>> {
        let file = &self.file;
        if let [first, ..] = &file.call(place, || inner.external_files())?[..] {
            return Ok(Some(external("a dataset with external storage in", &first.name)));
        } else if file.call(place, || inner.storage_layout())? != StorageLayout::Virtual {
            return Ok(None);
        }
        let mappings = file.call(place, || inner.virtual_mappings())?;
        if let Some(other) = mappings.iter().find(|it| it.source_file_name != ".") {
            return Ok(Some(external("a virtual dataset with parts in", &other.source_file_name)));
        }
        for name in mappings.iter().map(|it| &it.source_dset_name) {
            host::check()?;
            // A `%` makes the library look for other names, which may be links to other files.
            // Parts must be plain datasets, or checking them could take any time.
            let mut below = Trail { hops: 0, is_in_virtual: true };
            let is_here = !trail.is_in_virtual
                && !name.contains('%')
                && matches!(Self::root(file).walk(name, &mut below)?, Some(Member::Dataset(_)));
            if !is_here {
                return Ok(Some(format!(
                    "a virtual dataset whose part {name:?} is no plain dataset of this file"
                )));
            }
        }
        Ok(None)
    }
}

/// A downloaded file could name any of the user's own, and have its contents end up in a buffer.
fn external(what: &str, name: &str) -> String {
    format!(
        "{what} {name:?}; no other file is read, so load that one, or copy the data into this one"
    )
}

fn unless_missing<T>(found: rust_hdf5::Result<T>) -> rust_hdf5::Result<Option<T>> {
    match found {
        Err(rust_hdf5::Hdf5Error::NotFound(_)) => Ok(None),
        found => found.map(Some),
    }
}
