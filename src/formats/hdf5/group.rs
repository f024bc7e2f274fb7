//! Finding what is in a file, without following it to other files.

use std::path::Path;
use std::rc::Rc;

use rust_hdf5::{H5Dataset, H5Group, LinkClass, StorageLayout};

use super::dataset::Hdf5Dataset;
use super::file::{Hdf5File, attr_values};
use crate::dataset::{Attr, Group, GroupSource, Member, Readable};
use crate::{Column, Result, host};

/// Soft links followed to reach one member.
const LINK_HOPS: usize = 16;

/// What was passed on the way to a member.
#[derive(Default)]
struct Trail {
    hops: usize,
    is_in_virtual: bool,
}

/// A group of a file that is being read. It keeps the file open.
#[derive(Clone)]
struct Hdf5Group {
    file: Rc<Hdf5File>,
    inner: Rc<H5Group>,
    /// Its absolute path, through hard links only.
    place: String,
}

/// A member, whose groups can still be walked by their HDF5 links.
enum Linked {
    Group(Hdf5Group),
    Other(Member),
}

/// The root group of the file at `path`.
pub(crate) fn open(path: &Path) -> Result<Group> {
    Ok(Rc::new(Hdf5Group::root(&Rc::new(Hdf5File::open(path)?))))
}

impl GroupSource for Hdf5Group {
    fn label(&self) -> String {
        self.file.label(&self.place)
    }

    fn file_bytes(&self) -> u64 {
        self.file.bytes
    }

    fn try_names(&self) -> Result<Readable<Vec<String>>> {
        self.file.try_call(&self.place, || self.inner.link_names())
    }

    fn get(&self, path: &str) -> Result<Option<Member>> {
        Ok(self.walk(path, &mut Trail::default())?.map(|linked| match linked {
            Linked::Group(group) => Member::Group(Rc::new(group)),
            Linked::Other(member) => member,
        }))
    }

    fn attr_names(&self) -> Result<Vec<String>> {
        Ok(self.file.try_call(&self.place, || self.inner.attr_names())?.unwrap_or_default())
    }

    fn attr(&self, name: &str) -> Result<Option<Attr>> {
        self.file.attr(&self.place, name, || self.inner.attr_names(), || self.inner.attr(name))
    }

    fn attr_values(&self, name: &str) -> Result<Option<Column>> {
        self.file
            .call(&self.place, || Ok(self.inner.attr(name).ok().as_ref().and_then(attr_values)))
    }
}

impl Hdf5Group {
    fn root(file: &Rc<Hdf5File>) -> Self {
        Self { file: file.clone(), inner: Rc::new(file.inner.root_group()), place: "/".into() }
    }

    /// Follows links one at a time, since the library would follow them into other files.
    fn walk(&self, path: &str, trail: &mut Trail) -> Result<Option<Linked>> {
        let start = if path.starts_with('/') { Self::root(&self.file) } else { self.clone() };
        let mut at = Some(Linked::Group(start));
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            at = match at {
                Some(Linked::Group(group)) => group.follow(name, trail)?,
                Some(Linked::Other(Member::Unreadable(_))) => break,
                _ => return Ok(None),
            };
        }
        Ok(at)
    }

    fn follow(&self, name: &str, trail: &mut Trail) -> Result<Option<Linked>> {
        let (file, place) = (&self.file, format!("{}/{name}", self.place.trim_end_matches('/')));
        let reason = match file.call(&place, || unless_missing(self.inner.link_class(name)))? {
            None => return Ok(None),
            Some(LinkClass::Hard) => return self.open_member(name, place, trail).map(Some),
            Some(LinkClass::Soft { path }) => {
                trail.hops += 1;
                if trail.hops > LINK_HOPS {
                    return Err(file.error(&place, "is a link that leads in a circle; remove it"));
                } else if let Some(linked) = self.walk(&path, trail)? {
                    return Ok(Some(linked));
                }
                format!("a link to {path:?}, which is not in the file")
            }
            Some(LinkClass::External { file, .. }) => external("an external link to", &file),
            Some(LinkClass::UserDefined { .. }) => {
                "a link of a kind that only its writer knows".into()
            }
        };
        Ok(Some(Linked::Other(Member::Unreadable(reason))))
    }

    fn open_member(&self, name: &str, place: String, trail: &Trail) -> Result<Linked> {
        let file = self.file.clone();
        if let Some(inner) = file.call(&place, || unless_missing(self.inner.group(name)))? {
            return Ok(Linked::Group(Self { file, inner: inner.into(), place }));
        }
        let found = file.try_call(&place, || unless_missing(file.inner.dataset(&place[1..])))?;
        Ok(Linked::Other(match found {
            Ok(Some(inner)) => match self.outside_storage(&inner, &place, trail)? {
                Some(reason) => Member::Unreadable(reason),
                None => Member::Array(Box::new(Hdf5Dataset::new(file, inner, place)?)),
            },
            Ok(None) => Member::Unreadable("neither a dataset nor a group".into()),
            Err(reason) => Member::Unreadable(reason),
        }))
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
                && matches!(
                    Self::root(file).walk(name, &mut below)?,
                    Some(Linked::Other(Member::Array(_)))
                );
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
