//! The tree of a carrier that knows its members as a flat list of paths: a zip file, a folder or
//! a pickle.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::tree::{Group, GroupSource, Member, Readable};
use super::views::SharedArray;
use crate::Result;

/// What a path stands for, in a form that can be kept.
#[derive(Clone)]
pub(crate) enum Listed {
    Group(Group),
    Array(SharedArray),
    Unreadable(String),
    /// It has turned out to hold nothing, as a list of empty dicts does.
    Nothing,
}

type Opener = Box<dyn Fn() -> Result<Listed>>;

pub(crate) struct Listing {
    file: PathBuf,
    bytes: u64,
    members: BTreeMap<String, Opener>,
}

impl Listing {
    /// For `file`, which takes so many `bytes`.
    pub fn new(file: &Path, bytes: u64) -> Self {
        Self { file: file.into(), bytes, members: BTreeMap::new() }
    }

    /// How a message names the member at `place`.
    pub fn label(&self, place: &str) -> String {
        match place {
            "" if self.file.is_dir() => format!("the folder {:?}", self.file),
            "" => format!("{:?}", self.file),
            _ => format!("{place:?} in {:?}", self.file),
        }
    }

    pub fn has(&self, place: &str) -> bool {
        self.members.contains_key(place)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn add(&mut self, place: &str, member: Listed) {
        self.add_reopened(place, move || Ok(member.clone()));
    }

    /// Adds a member that is opened when it is first needed.
    pub fn add_kept(&mut self, place: &str, open: impl Fn() -> Result<Listed> + 'static) {
        let kept = OnceCell::<Listed>::new();
        self.add_reopened(place, move || match kept.get() {
            Some(member) => Ok(member.clone()),
            None => open().map(|member| kept.get_or_init(|| member).clone()),
        });
    }

    /// Adds a member that is opened each time, as there may be too many to keep open.
    pub fn add_reopened(&mut self, place: &str, open: impl Fn() -> Result<Listed> + 'static) {
        self.members.insert(place.into(), Box::new(open));
    }

    pub fn root(self) -> Group {
        Rc::new(ListedGroup { listing: Rc::new(self), prefix: String::new() })
    }

    /// The rest of each path that starts with `prefix`.
    fn below<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.members.range(prefix.to_owned()..).map_while(move |(it, _)| it.strip_prefix(prefix))
    }
}

struct ListedGroup {
    listing: Rc<Listing>,
    /// Its path with a `/` after it. Empty for the root.
    prefix: String,
}

impl GroupSource for ListedGroup {
    fn label(&self) -> String {
        self.listing.label(self.prefix.trim_end_matches('/'))
    }

    fn file_bytes(&self) -> u64 {
        self.listing.bytes
    }

    fn file(&self) -> Option<&Path> {
        self.prefix.is_empty().then_some(&self.listing.file)
    }

    fn try_names(&self) -> Result<Readable<Vec<String>>> {
        let paths = self.listing.below(&self.prefix);
        let names: BTreeSet<_> = paths.flat_map(|path| path.split('/').next()).collect();
        Ok(Ok(names.into_iter().filter(|it| !it.is_empty()).map(Into::into).collect()))
    }

    fn get(&self, path: &str) -> Result<Option<Member>> {
        let (mut prefix, mut rest) = (self.prefix.clone(), path.trim_matches('/'));
        while !rest.is_empty() {
            let name;
            (name, rest) = rest.split_once('/').unwrap_or((rest, ""));
            prefix.push_str(name);
            if let Some(open) = self.listing.members.get(&prefix) {
                return match open()? {
                    Listed::Group(group) => group.get(rest),
                    Listed::Array(array) if rest.is_empty() => {
                        Ok(Some(Member::Array(Box::new(array))))
                    }
                    Listed::Unreadable(reason) => Ok(Some(Member::Unreadable(reason))),
                    Listed::Array(_) | Listed::Nothing => Ok(None),
                };
            }
            prefix.push('/');
        }
        let exists = prefix.is_empty() || self.listing.below(&prefix).next().is_some();
        Ok(exists.then(|| Member::Group(Rc::new(Self { listing: self.listing.clone(), prefix }))))
    }
}
