//! The values of one call, checked and converted before anything is written.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::origin::{Origin, Origins};
use crate::batch::{Bytes, memory};
use crate::error::{bail, ensure};
use crate::lane::{Flags, stored_priority};
use crate::schema::{Role, is_under};
use crate::{DType, Error, Field, Record, Result, Schema, Value};

/// A part of a step that comes as an argument of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    NextObs,
    Action,
    Reward,
    Obs,
    Terminated,
    Truncated,
    /// The extras, under their own keys.
    Extras,
    /// A whole row, under the keys of a batch.
    Row,
}

impl Part {
    const NAMED: [Self; 6] =
        [Self::NextObs, Self::Action, Self::Reward, Self::Obs, Self::Terminated, Self::Truncated];

    /// What the part's keys begin with.
    pub fn key(self) -> &'static str {
        ["next_obs", "action", "reward", "obs", "terminated", "truncated", "", ""][self as usize]
    }
}

struct Port {
    key: Arc<str>,
    field: Field,
    width: usize,
    optional: bool,
}

/// Everything that a writer can be given. The schema's leaves come first, at their own positions,
/// with `next_obs` in the place of `obs`: that is the observation that a step's row stores.
pub(crate) struct Ports {
    pub schema: Schema,
    ports: Vec<Port>,
    by_key: HashMap<Arc<str>, usize>,
    groups: HashSet<String>,
    /// The port of each named part that is not nested.
    lone: [Option<usize>; 8],
    /// Where `obs` begins. Then come the two flags and `has_next`.
    obs: usize,
    terminated: usize,
}

impl Ports {
    pub fn new(schema: &Schema) -> Self {
        let port = |key, field: &Field, optional| Port {
            key,
            width: field.width(),
            field: field.clone(),
            optional,
        };
        let stored = schema.leaves().iter().map(|leaf| {
            let key = if leaf.role == Role::Obs { leaf.next_key() } else { leaf.key.clone() };
            port(key, &leaf.field, leaf.field.mutable && leaf.role == Role::Extra)
        });
        let mut ports: Vec<_> = stored.collect();
        let obs = ports.len();
        ports.extend(schema.observations().iter().map(|it| port(it.key.clone(), &it.field, false)));
        let terminated = ports.len();
        if schema.has_episodes() {
            let flags = [("terminated", false), ("truncated", false), ("has_next", true)];
            let flag = Field::scalar(DType::Bool);
            ports.extend(flags.map(|(key, optional)| port(key.into(), &flag, optional)));
        }
        let by_key: HashMap<_, _> = ports.iter().map(|port| port.key.clone()).zip(0..).collect();
        let groups =
            by_key.keys().flat_map(|key| key.match_indices('/').map(|(at, _)| key[..at].into()));
        let groups = groups.collect();
        let mut lone = [None; 8];
        for part in Part::NAMED {
            lone[part as usize] = by_key.get(part.key()).copied();
        }
        Self { schema: schema.clone(), ports, by_key, groups, lone, obs, terminated }
    }

    /// The port of a part that is one array.
    #[inline]
    pub fn lone(&self, part: Part) -> Option<usize> {
        self.lone[part as usize]
    }

    /// Whether `key` names a group of fields rather than one.
    pub fn is_group(&self, key: &str) -> bool {
        !self.groups.is_empty() && self.groups.contains(key)
    }

    /// Whether `key` names a field or a group.
    pub fn has(&self, key: &str) -> bool {
        self.by_key.contains_key(key) || self.is_group(key)
    }

    fn is_extra(&self, port: usize) -> bool {
        self.schema.leaves().get(port).is_some_and(|leaf| leaf.role == Role::Extra)
    }

    /// The port of a full key, or none for one that is not stored.
    pub fn find(&self, part: Part, key: &str) -> Result<Option<usize>> {
        let belongs = |port: &usize| part != Part::Extras || self.is_extra(*port);
        match self.by_key.get(key).copied().filter(belongs) {
            Some(port) => Ok(Some(port)),
            None if part == Part::Row && (Origins::takes(key) || key == "has_next") => Ok(None),
            None => {
                let wanted = if self.is_group(key) { key } else { part.key() };
                let known =
                    (0..self.ports.len()).filter(belongs).map(|port| &*self.ports[port].key);
                let known: Vec<_> =
                    known.filter(|it| wanted.is_empty() || is_under(it, wanted)).take(24).collect();
                if self.is_group(key) {
                    bail!(Schema, "{key:?} is nested; give a dict with {known:?}");
                }
                bail!(
                    Schema,
                    "the schema has no place for {key:.300?}; leave it out, and give {known:?}"
                )
            }
        }
    }

    pub fn key(&self, port: usize) -> &str {
        &self.ports[port].key
    }
}

/// One port's values, in its type.
struct Cell<'a> {
    bytes: Bytes<'a>,
    /// Bytes in one row: one value or frame, or a whole stack.
    stride: usize,
}

/// How many rows a call has.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    /// One, with no axis for it.
    One,
    Many(usize),
    /// As many as the first value has.
    Unknown,
}

pub(crate) struct Input<'p, 'a> {
    pub ports: &'p Ports,
    rows: Rows,
    cells: SmallVec<[Option<Cell<'a>>; 8]>,
    /// None, one for all rows, or one for each.
    priorities: SmallVec<[f32; 2]>,
    has_priorities: bool,
    origins: Option<Box<Origins<'a>>>,
}

impl<'p, 'a> Input<'p, 'a> {
    #[inline]
    pub fn new(ports: &'p Ports, rows: Rows) -> Self {
        let mut cells = SmallVec::new();
        cells.resize_with(ports.ports.len(), || None);
        Self {
            ports,
            rows,
            cells,
            priorities: SmallVec::new(),
            has_priorities: false,
            origins: None,
        }
    }

    #[inline]
    pub fn rows(&self) -> usize {
        match self.rows {
            Rows::One => 1,
            Rows::Many(rows) => rows,
            Rows::Unknown => 0,
        }
    }

    #[inline]
    pub fn set(&mut self, at: usize, value: Value<'a>) -> Result<()> {
        self.set_array(at, value.dtype, &value.shape, value.bytes)
    }

    #[inline(always)]
    pub fn set_array(
        &mut self,
        at: usize,
        dtype: DType,
        shape: &[usize],
        bytes: Bytes<'a>,
    ) -> Result<()> {
        let Port { key, field, width, .. } = &self.ports.ports[at];
        let is_plain = match (self.rows, shape) {
            (Rows::One, shape) => same(shape, &field.shape),
            (Rows::Many(rows), [first, shape @ ..]) => *first == rows && same(shape, &field.shape),
            _ => false,
        };
        let stride = if is_plain { *width } else { self.frames(at, shape)? * width };
        let bytes =
            if dtype == field.dtype { bytes } else { bytes.converted(dtype, field.dtype, key)? };
        let cell = &mut self.cells[at];
        ensure!(cell.is_none(), Schema, "{key:?} is given twice");
        *cell = Some(Cell { bytes, stride });
        Ok(())
    }

    /// How many frames a row of this shape has, if it is one that the port takes.
    fn frames(&mut self, port: usize, given: &[usize]) -> Result<usize> {
        let field = &self.ports.ports[port].field;
        if let (Rows::Unknown, Some(&rows)) = (self.rows, given.first()) {
            self.rows = Rows::Many(rows);
        }
        let shape = match self.rows {
            Rows::One => Some(given),
            _ => given.split_first().filter(|it| *it.0 == self.rows()).map(|it| it.1),
        };
        match shape {
            Some(shape) if same(shape, &field.shape) => Ok(1),
            Some([1]) if field.shape.is_empty() => Ok(1),
            Some([stack, frame @ ..])
                if field.stack > 1 && *stack == field.stack && same(frame, &field.shape) =>
            {
                Ok(*stack)
            }
            // Empty values are all alike.
            Some(shape) if field.width() == 0 && shape.contains(&0) => Ok(1),
            // An empty list cannot show the shape of its rows.
            Some([]) if self.rows() == 0 => Ok(1),
            _ => Err(self.wrong_shape(port, given)),
        }
    }

    #[cold]
    fn wrong_shape(&self, port: usize, given: &[usize]) -> Error {
        let Port { key, field, .. } = &self.ports.ports[port];
        let with_rows = |shape: &[usize]| match self.rows {
            Rows::One => format!("{shape:?}"),
            Rows::Many(rows) => format!("{:?}", [&[rows], shape].concat()),
            Rows::Unknown => format!("an axis of rows before {shape:?}"),
        };
        let stacked =
            (field.stack > 1).then(|| format!(" or {}", with_rows(&field.stacked_shape())));
        Error::Schema(format!(
            "{key:?} has shape {given:?}; give {}{}",
            with_rows(&field.shape),
            stacked.unwrap_or_default()
        ))
    }

    /// Sets the value of a full key that came as `part`.
    pub fn set_key(&mut self, part: Part, key: &str, value: Value<'a>) -> Result<()> {
        if part == Part::Row && key == "priority" {
            return self.set_priority(&value);
        }
        match self.ports.find(part, key)? {
            Some(port) => self.set(port, value)?,
            None => self.set_origin(key, value),
        }
        Ok(())
    }

    /// Sets a key that is not stored, but may say where episodes begin.
    pub fn set_origin(&mut self, key: &str, value: Value<'a>) {
        if self.ports.schema.has_episodes() {
            self.origins.get_or_insert_default().set(key, value);
        }
    }

    #[inline]
    pub(super) fn origin(&self, row: usize) -> Option<Origin> {
        self.origins.as_ref().map(|origins| origins.of(row, self.rows()))
    }

    /// Stands for the `next_obs` of a lone step, when that is unknown.
    #[cold]
    pub fn set_no_successor(&mut self) -> Result<()> {
        ensure!(
            matches!(self.rows, Rows::One),
            Schema,
            "\"next_obs\" is None; give a row for each env"
        );
        for (cell, leaf) in self.cells.iter_mut().zip(self.ports.schema.observations()) {
            let bytes = Bytes::Owned(memory::zeros(leaf.width)?.into());
            *cell = Some(Cell { bytes, stride: leaf.width });
        }
        self.set(self.ports.terminated + 2, false.into())
    }

    /// Whether `has_next` was set. In a step, only [`Self::set_no_successor`] does that.
    #[inline]
    pub(super) fn gives_has_next(&self) -> bool {
        self.cells[self.ports.terminated + 2].is_some()
    }

    /// Lets the extras be set again.
    pub fn forget_extras(&mut self) {
        let extras = (0..self.ports.obs).filter(|&port| self.ports.is_extra(port));
        extras.for_each(|port| self.cells[port] = None);
    }

    /// Whether nothing was set.
    pub(super) fn is_empty(&self) -> bool {
        self.cells.iter().all(Option::is_none)
    }

    /// Sets a part from a lone value, or from values whose keys are relative to the part's.
    #[inline]
    pub fn set_part(&mut self, part: Part, record: Record<'a>) -> Result<()> {
        record.0.into_iter().try_for_each(|(key, value)| {
            match (self.ports.lone(part), part.key(), key) {
                (Some(port), _, "") => self.set(port, value),
                (_, "", key) | (_, key, "") => self.set_key(part, key, value),
                (_, group, key) => self.set_key(part, &format!("{group}/{key}"), value),
            }
        })
    }

    /// Sets one priority for all rows, or one for each, in place of any set before.
    pub fn set_priority(&mut self, value: &Value<'_>) -> Result<()> {
        ensure!(
            value.dtype.is_number() && matches!(value.shape[..], [] | [_] | [_, 1]),
            Schema,
            "\"priority\" is {}{:?}; give a number, or one for each row",
            value.dtype,
            value.shape
        );
        let (floats, priorities) = (value.floats(), &mut self.priorities);
        priorities.clear();
        priorities.try_reserve(floats.len()).map_err(|_| memory::no_memory::<f32>(floats.len()))?;
        for float in floats {
            priorities.push(stored_priority(float)?);
        }
        self.has_priorities = true;
        Ok(())
    }

    /// Checks that all of `obs` was given.
    pub(super) fn require_obs(&self) -> Result<()> {
        self.require(self.ports.obs..self.ports.terminated)
    }

    /// Checks that all of a step was given, apart from `obs`. Extras are needed only if some row
    /// becomes a step: an env that is resetting gives none.
    #[inline(always)]
    pub(super) fn require_step(&self, has_steps: impl FnOnce() -> bool) -> Result<()> {
        let given = self.priorities.len();
        ensure!(
            !self.has_priorities || given == 1 || given == self.rows(),
            Schema,
            "\"priority\" has {given} values for {} rows; give one, or one for each",
            self.rows()
        );
        if let Err(error) = self.require(0..self.ports.obs) {
            if has_steps() {
                return Err(error);
            }
            self.require(
                0..(0..self.ports.obs).take_while(|&it| !self.ports.is_extra(it)).count(),
            )?;
        }
        self.require(self.ports.terminated..self.cells.len())
    }

    #[inline]
    fn require(&self, mut ports: Range<usize>) -> Result<()> {
        match ports.find(|&port| self.cells[port].is_none() && !self.ports.ports[port].optional) {
            Some(port) => bail!(Schema, "{:?} is missing; give every field", self.ports.key(port)),
            None => Ok(()),
        }
    }

    /// What a row stores of a leaf, which for an observation is `next_obs`. Empty if left out.
    #[inline(always)]
    pub(super) fn stored(&self, leaf: usize, row: usize) -> &[u8] {
        self.cells[leaf]
            .as_ref()
            .map_or(&[], |cell| &cell.bytes[row * cell.stride..][..cell.stride])
    }

    /// A frame of `obs`, or a whole stack.
    #[inline(always)]
    pub(super) fn obs(&self, leaf: usize, row: usize) -> &[u8] {
        self.stored(self.ports.obs + leaf, row)
    }

    #[inline(always)]
    pub(super) fn flags(&self, row: usize) -> Flags {
        let flag = |at: usize| {
            let cell = self.cells.get(self.ports.terminated + at)?.as_ref()?;
            Some(cell.bytes[row] != 0)
        };
        Flags::STEP
            | Flags::TERMINATED.when(flag(0) == Some(true))
            | Flags::TRUNCATED.when(flag(1) == Some(true))
            | Flags::NO_NEXT.when(flag(2) == Some(false))
    }

    #[inline(always)]
    pub(super) fn priority(&self, row: usize) -> Option<f32> {
        self.priorities.get(row).or(self.priorities.first()).copied()
    }
}

/// For so few axes, a loop beats the call to `memcmp` that `==` makes.
#[inline(always)]
fn same(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}
