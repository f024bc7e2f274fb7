//! Arrays that show a part of another array as their own rows, without holding it.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use super::tree::{ArrayKind, ArraySource, Readable, VisitBytes};
use crate::{Column, Result};

/// An array that several views can show.
pub(crate) type SharedArray = Rc<dyn ArraySource>;

/// Where the rows of a [`View`] lie in its array.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// From this row on.
    From(usize),
    /// Along the second axis of this row, as an episode lies in an [episode, time] array.
    Within(usize),
    /// All are this row, or the array's one value if it has no axes.
    Repeating(usize),
    /// At `env` of the second axis, in a ring of rows whose oldest is `first`.
    Ring { env: usize, first: usize },
}

pub(crate) struct View {
    array: SharedArray,
    part: Part,
    shape: Vec<usize>,
    /// The one row of `array` that all are taken from, if there is one.
    row: OnceCell<Column>,
}

impl View {
    /// The caller has seen that `array` has that part, with so many `rows`.
    pub fn new(array: SharedArray, part: Part, rows: usize) -> Self {
        let outer = if matches!(part, Part::From(_) | Part::Repeating(_)) { 1 } else { 2 };
        let shape = [&[rows], array.shape().get(outer..).unwrap_or_default()].concat();
        Self { array, part, shape, row: OnceCell::new() }
    }

    /// `value` in each of so many `rows`.
    pub fn constant(value: Column, rows: usize) -> Result<Self> {
        let shape = [&[1], value.shape()].concat();
        Ok(Self::new(Rc::new(value.reshaped(&shape)?), Part::Repeating(0), rows))
    }

    /// A row of the array, with `rows` of ours in it.
    fn row(&self, row: usize, rows: usize) -> Result<&Column> {
        if let Some(column) = self.row.get() {
            return Ok(column);
        }
        let column = self.array.read(row..row + 1)?;
        let column = column.reshaped(&[&[rows], &self.shape[1..]].concat())?;
        Ok(self.row.get_or_init(|| column))
    }
}

impl ArraySource for View {
    fn label(&self) -> String {
        self.array.label()
    }

    fn kind(&self) -> ArrayKind {
        match (self.part, self.array.kind()) {
            (Part::Ring { .. }, ArrayKind::Text | ArrayKind::Blobs) => ArrayKind::Unsupported,
            (_, kind) => kind,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn longest(&self) -> Option<usize> {
        self.array.longest()
    }

    fn is_constant(&self) -> bool {
        matches!(self.part, Part::Repeating(_))
    }

    fn readable(&self) -> Result<Readable<()>> {
        self.array.readable()
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        match self.part {
            Part::From(first) => self.array.read(first + rows.start..first + rows.end),
            Part::Within(row) => self.row(row, self.array.shape()[1])?.take(&Vec::from_iter(rows)),
            Part::Repeating(row) => self.row(row, 1)?.take(&vec![0; rows.len()]),
            Part::Ring { env, first } => {
                let size = self.array.rows();
                self.array.read_across(&Vec::from_iter(rows.map(|it| (first + it) % size)), env)
            }
        }
    }

    fn for_each_string(&self, rows: Range<usize>, visit: &mut VisitBytes<'_>) -> Result<()> {
        match self.part {
            Part::From(first) => {
                self.array.for_each_string(first + rows.start..first + rows.end, visit)
            }
            Part::Within(row) => {
                let (each, mut at) = (self.shape[1..].iter().product::<usize>(), 0..);
                self.array.for_each_string(row..row + 1, &mut |string| {
                    let is_wanted = at.next().is_some_and(|at: usize| rows.contains(&(at / each)));
                    if is_wanted { visit(string) } else { Ok(()) }
                })
            }
            Part::Repeating(row) => {
                let mut strings = Vec::new();
                self.array.for_each_string(row..row + 1, &mut |string| {
                    strings.push(string.to_vec());
                    Ok(())
                })?;
                rows.flat_map(|_| &strings).try_for_each(|string| visit(string))
            }
            Part::Ring { .. } => Ok(()),
        }
    }
}

/// Lets a carrier give out the same array again.
impl ArraySource for SharedArray {
    fn label(&self) -> String {
        (**self).label()
    }

    fn kind(&self) -> ArrayKind {
        (**self).kind()
    }

    fn shape(&self) -> &[usize] {
        (**self).shape()
    }

    fn longest(&self) -> Option<usize> {
        (**self).longest()
    }

    fn readable(&self) -> Result<Readable<()>> {
        (**self).readable()
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        (**self).read(rows)
    }

    fn read_across(&self, rows: &[usize], at: usize) -> Result<Column> {
        (**self).read_across(rows, at)
    }

    fn for_each_string(&self, rows: Range<usize>, visit: &mut VisitBytes<'_>) -> Result<()> {
        (**self).for_each_string(rows, visit)
    }
}
