//! Pickles as inert data: a call is recorded, never made.
//!
//! Values refer to each other by number, so neither reading nor dropping recurses, and a cycle is
//! harmless to whoever bounds their own walk.

mod arrays;
mod columns;
mod machine;
#[cfg(test)]
mod tests;
mod tree;

pub(super) use arrays::{from_fortran, numpy_type};
pub(super) use columns::{ColumnBuilder, with_pickle};
pub(super) use tree::{member, open};

use crate::Result;

type Id = u32;

enum PickleNode<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// A class or function, by its name without the module: modules move between versions.
    Global(&'a str),
    /// A list, tuple or set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Object(Box<PickleObject>),
    /// An integer past 64 bits.
    Opaque,
}

/// The result of a call, with what was done to it afterwards.
struct PickleObject {
    callee: Id,
    args: Id,
    state: Option<Id>,
    items: Vec<Id>,
    entries: Vec<Id>,
}

/// A parsed pickle of protocol 2 to 5.
pub(crate) struct Pickle<'a> {
    nodes: Vec<PickleNode<'a>>,
    root: Id,
}

impl<'a> Pickle<'a> {
    /// Parses the pickle that `bytes` starts with, and leaves the rest there. Time and memory grow
    /// with the number of opcodes, which may not pass `most_opcodes`.
    ///
    /// A format error's message is only a reason, for the caller to put in context.
    pub fn parse(bytes: &mut &'a [u8], most_opcodes: usize) -> Result<Self> {
        machine::run(bytes, most_opcodes)
    }

    pub fn root(&self) -> Pickled<'_, 'a> {
        Pickled { pickle: self, id: self.root }
    }
}

/// One value in a [`Pickle`].
#[derive(Clone, Copy)]
pub(crate) struct Pickled<'p, 'a> {
    pickle: &'p Pickle<'a>,
    id: Id,
}

impl<'p, 'a> Pickled<'p, 'a> {
    pub fn is_none(self) -> bool {
        matches!(self.node(), PickleNode::None)
    }

    pub fn text(self) -> Option<&'a str> {
        if let PickleNode::Text(text) = self.node() { Some(text) } else { None }
    }

    /// The members of a list, a tuple or a deque; nothing for any other value.
    pub fn items(self) -> impl ExactSizeIterator<Item = Self> + Clone {
        let ids: &[Id] = match self.node() {
            PickleNode::List(ids) => ids,
            PickleNode::Object(object) => &object.items,
            _ => &[],
        };
        ids.iter().map(move |&id| self.at(id))
    }

    /// The keys and values of a dict, or of an object that stands for one: its own entries, or
    /// else its state.
    pub fn entries(self) -> Option<impl Iterator<Item = (Self, Self)>> {
        // A treetensor has its dict three levels down.
        const WRAPPERS: usize = 4;
        let mut inner = self;
        for _ in 0..WRAPPERS {
            let ids = match inner.node() {
                PickleNode::Dict(ids) => ids,
                PickleNode::Object(object) if !object.entries.is_empty() => &object.entries,
                _ => {
                    let state = inner.state()?;
                    inner = state.items().next().unwrap_or(state);
                    continue;
                }
            };
            return Some(ids.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1]))));
        }
        None
    }

    /// The entry or attribute `key`.
    pub fn get(self, key: &str) -> Option<Self> {
        // Objects have few attributes, and a search of a huge shared dict must not be repeated.
        let mut entries = self.entries()?.take(crate::schema::limits::FIELDS);
        entries.find(|(own, _)| own.text() == Some(key)).map(|(_, value)| value)
    }

    /// The name of the class or function that made this object, and its arguments.
    pub fn call(self) -> Option<(&'a str, Self)> {
        let PickleNode::Object(object) = self.node() else { return None };
        Some((self.at(object.callee).global()?, self.at(object.args)))
    }

    fn is_empty_dict(self) -> bool {
        matches!(self.node(), PickleNode::Dict(entries) if entries.is_empty())
    }

    fn global(self) -> Option<&'a str> {
        if let PickleNode::Global(name) = self.node() { Some(name) } else { None }
    }

    fn state(self) -> Option<Self> {
        let PickleNode::Object(object) = self.node() else { return None };
        object.state.map(|id| self.at(id))
    }

    fn member(self, at: usize) -> Option<Self> {
        self.items().nth(at)
    }

    fn node(self) -> &'p PickleNode<'a> {
        &self.pickle.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }
}
