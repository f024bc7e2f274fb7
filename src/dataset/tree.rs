//! What importers read: a tree of named arrays with attributes, whatever carries it.
//!
//! A carrier implements [`GroupSource`] and [`ArraySource`]. A path is names joined by `/`.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use crate::batch::byte_count;
use crate::schema::limits;
use crate::{Column, DType, Error, Result, Value, host};

/// Members that one listing visits. Links can make a small file an endless tree.
const MOST_MEMBERS: usize = 16 * limits::FIELDS;
/// What a carrier is asked for at once, since it cannot be interrupted meanwhile.
pub(crate) const READ_BYTES: usize = 32 << 20;

/// A value, or the reason why a valid file does not give it to us.
pub(crate) type Readable<T> = std::result::Result<T, String>;
pub(crate) type Group = Rc<dyn GroupSource>;
pub(crate) type Array = Box<dyn ArraySource>;

/// What a name in a group stands for.
pub(crate) enum Member {
    Group(Group),
    Array(Array),
    /// Something that is not read, for this reason.
    Unreadable(String),
}

/// What an array's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArrayKind {
    Fixed(DType),
    /// Strings of bytes of any length, as HDF5 has them. Text is `Fixed(DType::Str)`.
    Text,
    /// Byte arrays of any length.
    Blobs,
    /// Compounds, as in a NumPy record array.
    Records,
    /// References and the like, or no data at all.
    Unsupported,
}

/// The value of a scalar attribute.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Attr {
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
}

macro_rules! attr_from {
    ($($type:ty => $variant:ident($convert:expr),)+) => {
        $(impl From<$type> for Attr {
            fn from(value: $type) -> Self {
                Self::$variant($convert(value))
            }
        })+
    };
}

attr_from! {
    bool => Bool(bool::from),
    i64 => Int(i64::from),
    u64 => Int(u64::cast_signed),
    usize => Int(|count| count as i64),
    f64 => Float(f64::from),
    &str => Text(String::from),
}

impl Attr {
    /// The value of an array that has one element.
    pub fn of_column(column: &Column) -> Option<Self> {
        if column.shape().iter().any(|&axis| axis != 1) {
            return None;
        }
        let number = || Value::from(column).floats().next();
        match column.dtype() {
            DType::Str | DType::Bytes(_) => {
                Some(Self::Text(String::from_utf8_lossy(column.bytes()).into()))
            }
            DType::Bool => Some(Self::Bool(number()? != 0.0)),
            dtype if dtype.is_float() => number().map(Self::Float),
            _ => Some(Self::Int(
                *column.clone().cast(DType::I64, "").ok()?.as_slice().ok()?.first()?,
            )),
        }
    }

    /// Its value, unless it is text.
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            Self::Text(_) => None,
        }
    }
}

/// Named arrays and groups, as a carrier holds them.
pub(crate) trait GroupSource {
    /// How a message names it, with its file.
    fn label(&self) -> String;

    /// The size of all that the carrier holds. It bounds the work that a hostile file can cause.
    fn file_bytes(&self) -> u64;

    /// The file that it is the root of, if the carrier tells.
    fn file(&self) -> Option<&Path> {
        None
    }

    /// The names of its members, unless one cannot be given, as one that is not UTF-8 cannot.
    fn try_names(&self) -> Result<Readable<Vec<String>>>;

    /// The member at `path`. The empty path is this group.
    fn get(&self, path: &str) -> Result<Option<Member>>;

    fn attr_names(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The attribute `name`, if it is there and is one number or string.
    fn attr(&self, _name: &str) -> Result<Option<Attr>> {
        Ok(None)
    }

    /// The attribute `name` in any shape, if it is there and holds numbers or one string.
    fn attr_values(&self, _name: &str) -> Result<Option<Column>> {
        Ok(None)
    }
}

/// An array that is read by ranges of its first axis.
pub(crate) trait ArraySource {
    /// How a message names it, with its file.
    fn label(&self) -> String;

    fn kind(&self) -> ArrayKind;

    /// The shape that it claims. Ask whether it is `readable` before sizing anything by that.
    fn shape(&self) -> &[usize];

    /// If it holds text or a [`Column`]'s items of varying length, the longest that is known.
    fn longest(&self) -> Option<usize> {
        None
    }

    /// Rows of a [`ArrayKind::Fixed`] array, in native byte order. A scalar is its own row 0.
    fn read(&self, rows: Range<usize>) -> Result<Column>;

    /// What each of `rows` has at position `at` of the second axis.
    fn read_across(&self, rows: &[usize], at: usize) -> Result<Column> {
        let one = |&row: &usize| self.read(row..row + 1)?.reshaped(&self.shape()[1..])?.take(&[at]);
        let columns = rows.iter().map(one).collect::<Result<Vec<_>>>()?;
        let Some(first) = columns.first() else { return self.read(0..0) };
        first.joined(&Vec::from_iter(columns.iter().map(|column| (Some(column), 1))))
    }

    /// Whether it repeats one value, and so marks no step.
    fn is_constant(&self) -> bool {
        false
    }

    /// Whether it can be decoded, and the file can back the size that it claims.
    fn readable(&self) -> Result<Readable<()>> {
        Ok(Ok(()))
    }

    /// The attribute `name`, if it is there and is one number or string.
    fn attr(&self, _name: &str) -> Result<Option<Attr>> {
        Ok(None)
    }

    /// Calls `visit` with each element in `rows` of a [`ArrayKind::Text`] or [`ArrayKind::Blobs`] array.
    fn for_each_string(&self, _rows: Range<usize>, _visit: &mut VisitBytes<'_>) -> Result<()> {
        Ok(())
    }
}

pub(crate) type VisitBytes<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

impl dyn GroupSource {
    /// A format error that names this group and its file. `problem` continues the sentence.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::Format(format!("{} {problem}", self.label()))
    }

    pub fn too_deep(&self) -> Error {
        let limit = limits::NESTING;
        self.error(format!(
            "contains itself, or nests deeper than the limit of {limit}; flatten it"
        ))
    }

    pub fn names(&self) -> Result<Vec<String>> {
        self.try_names()?.map_err(|reason| self.error(format_args!("cannot be read: {reason}")))
    }

    pub fn has(&self, path: &str) -> Result<bool> {
        Ok(self.get(path)?.is_some())
    }

    pub fn group(&self, path: &str) -> Result<Group> {
        match self.get(path)? {
            Some(Member::Group(group)) => Ok(group),
            other => Err(self.lacks("group", path, other)),
        }
    }

    pub fn array(&self, path: &str) -> Result<Array> {
        match self.get(path)? {
            Some(Member::Array(array)) => Ok(array),
            other => Err(self.lacks("dataset", path, other)),
        }
    }

    fn lacks(&self, kind: &str, path: &str, found: Option<Member>) -> Error {
        self.error(match found {
            Some(Member::Unreadable(why)) => format!("has {path:?}, which cannot be read: {why}"),
            _ => format!("lacks the {kind} {path:?}"),
        })
    }

    /// Every member below this group that is no group itself, with its path from here.
    pub fn arrays(self: &Rc<Self>) -> Result<Vec<(String, Readable<Array>)>> {
        let (mut found, mut visits) = (Vec::new(), 0);
        let mut pending = vec![(String::new(), self.clone(), self.names()?, 0)];
        while let Some((prefix, group, names, depth)) = pending.pop() {
            host::check()?;
            visits += names.len();
            // Formats put a group or two of their own above the user's keys.
            if depth > limits::NESTING + 2 {
                return Err(group.too_deep());
            } else if visits > MOST_MEMBERS {
                return Err(
                    self.error(format!("has more than the limit of {MOST_MEMBERS} members"))
                );
            }
            for name in names {
                let path = format!("{prefix}{name}");
                match group.get(&name)? {
                    Some(Member::Group(inner)) => match inner.try_names()? {
                        Ok(names) => pending.push((path + "/", inner, names, depth + 1)),
                        Err(reason) => found.push((path, Err(reason))),
                    },
                    Some(Member::Array(array)) => found.push((path, Ok(array))),
                    Some(Member::Unreadable(reason)) => found.push((path, Err(reason))),
                    None => {}
                }
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// The attributes that are one number, and whose names are `wanted`.
    pub fn numbers(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, f64)>> {
        let mut numbers = Vec::new();
        for name in self.attr_names()?.into_iter().filter(|name| wanted(name)) {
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
}

impl dyn ArraySource {
    /// A format error that names this array and its file. `problem` continues the sentence.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::Format(format!("{} {problem}", self.label()))
    }

    /// The length of its first axis; 1 without axes.
    pub fn rows(&self) -> usize {
        self.shape().first().copied().unwrap_or(1)
    }

    /// Fails unless it is readable.
    pub fn verify(&self) -> Result<()> {
        self.readable()?.map_err(|reason| self.error(format_args!("cannot be read: {reason}")))
    }

    pub fn dtype(&self) -> Result<DType> {
        match self.kind() {
            ArrayKind::Fixed(dtype) => Ok(dtype),
            _ => Err(self.error("holds neither plain numbers nor strings of a fixed width")),
        }
    }

    /// At least 1, so that it can be divided by.
    pub fn row_bytes(&self) -> Result<usize> {
        let row_shape = self.shape().get(1..).unwrap_or_default();
        Ok(byte_count(self.dtype()?, row_shape).unwrap_or(usize::MAX).max(1))
    }

    pub fn read_all(&self) -> Result<Column> {
        self.verify()?;
        let (rows, width) = (self.rows(), self.row_bytes()?);
        let at_once = (READ_BYTES / width).max(1);
        if rows <= at_once {
            return self.read(0..rows);
        }
        let mut column = Column::unfilled(self.dtype()?, self.shape())?;
        for (rows, out) in
            ranges(0..rows, at_once).zip(column.bytes_mut().chunks_mut(at_once * width))
        {
            host::check()?;
            out.copy_from_slice(self.read(rows)?.bytes());
        }
        Ok(column)
    }
}

/// An array that was computed, or taken out of a pickle.
impl ArraySource for Column {
    fn label(&self) -> String {
        "an array in memory".into()
    }

    fn kind(&self) -> ArrayKind {
        ArrayKind::Fixed(self.dtype())
    }

    fn shape(&self) -> &[usize] {
        self.shape()
    }

    fn longest(&self) -> Option<usize> {
        let lengths = self.offsets()?.windows(2).map(|ends| (ends[1] - ends[0]) as usize);
        Some(lengths.max().unwrap_or(0))
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        if self.shape().is_empty() { Ok(self.clone()) } else { self.take(&Vec::from_iter(rows)) }
    }
}

/// Divides `rows` into ranges of at most `at_once`.
pub(crate) fn ranges(rows: Range<usize>, at_once: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(at_once).map(move |start| start..rows.end.min(start + at_once))
}
