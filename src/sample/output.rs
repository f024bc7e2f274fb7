//! The keys of a batch, and where each comes from.

use std::ops::Range;
use std::sync::Arc;

use super::plan::{Plan, StepList};
use crate::batch::Shape;
use crate::error::ensure;
use crate::lane::{Flags, Lanes};
use crate::schema::{Leaf, Role, is_under};
use crate::{Column, DType, Result, Schema};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ColumnSource {
    /// A leaf of the schema.
    Stored(usize),
    /// The discounted sum of a reward leaf.
    Return(usize, f64),
    Discount(f64),
    Flag(Flags),
    HasNext,
    Id,
    Lane,
    Episode,
    Step,
    Priority,
    Mask,
    /// Whether a position of a window lies in the episode.
    IsInside,
    /// Where in its sequence the observation is that a return bootstraps from.
    NextRow,
    IsLast,
    Probability,
    Weight,
    /// The numbers of a compressed leaf's frames, which stay coded.
    #[cfg(feature = "python")]
    FrameNumbers(usize),
    /// The frames that those numbers name, from the shard with this number. It comes last.
    #[cfg(feature = "python")]
    CodedFrames(u16),
}

/// Which of a plan's lists of slots an output reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SlotChoice {
    /// The side list, which has one position for each item.
    pub side: bool,
    /// The slots of `obs`, which lie one row before the steps' own.
    pub obs: bool,
    /// The number of a shifted list, which takes the place of the main one.
    pub shifted: Option<u32>,
    /// For a window, its number of offsets. They are an axis of the column.
    pub offsets: Option<usize>,
}

impl SlotChoice {
    #[inline]
    pub fn list(self, plan: &Plan) -> &StepList {
        match self.shifted {
            Some(list) => &plan.shifted[list as usize],
            None if self.side => &plan.side,
            None => &plan.main,
        }
    }

    /// Where these items are in the list.
    #[inline]
    pub fn positions(self, plan: &Plan, items: Range<usize>) -> Range<usize> {
        let each = self.offsets.or(plan.length.filter(|_| !self.side)).unwrap_or(1);
        items.start * each..items.end * each
    }

    #[inline]
    pub fn of(self, plan: &Plan) -> &[u32] {
        if self.obs { &self.list(plan).obs } else { &self.list(plan).step }
    }
}

/// One column of a batch.
#[derive(Clone, Debug)]
pub(crate) struct OutputColumn {
    pub key: Arc<str>,
    pub dtype: DType,
    /// The shape of the value at one position.
    pub(super) shape: Vec<usize>,
    /// Whether the values vary in length. `shape` is then that of one entry.
    pub varies: bool,
    pub(super) source: ColumnSource,
    pub(super) slots: SlotChoice,
    /// Whether hindsight changes it after the gather.
    pub(super) is_rewritten: bool,
}

impl OutputColumn {
    pub(super) fn scalar(key: &str, dtype: DType, source: ColumnSource) -> Self {
        Self {
            key: key.into(),
            dtype,
            shape: Vec::new(),
            varies: false,
            source,
            slots: SlotChoice::default(),
            is_rewritten: false,
        }
    }

    /// The leaf, if this output begins as a plain copy of one that never changes.
    pub(super) fn immutable_leaf(&self, lanes: &Lanes) -> Option<usize> {
        match self.source {
            ColumnSource::Stored(leaf) if !lanes.schema.leaves()[leaf].field.mutable => Some(leaf),
            _ => None,
        }
    }

    /// A column for a gather to fill. If the values vary, it is empty, and the gather replaces it.
    #[inline]
    pub fn unfilled(&self, items: usize, length: Option<usize>) -> Result<Column> {
        match self.varies {
            true => Column::unfilled(DType::U8, &[items, 0]),
            false => Column::unfilled(self.dtype, &self.column_shape(items, length)),
        }
    }

    /// The shape of the column, for `items` of `length` positions.
    pub fn column_shape(&self, items: usize, length: Option<usize>) -> Shape {
        let per_item = self.slots.side
            || matches!(self.source, ColumnSource::Probability | ColumnSource::Weight);
        let mut shape = Shape::new();
        shape.push(items);
        shape.extend(self.slots.offsets.or(length.filter(|_| !per_item)));
        shape.extend_from_slice(&self.shape);
        shape
    }
}

/// A step's fields, in the order that they happen.
pub(super) fn fields(schema: &Schema) -> Vec<OutputColumn> {
    let stored = |(at, leaf): (usize, &Leaf), key, obs| OutputColumn {
        key,
        dtype: leaf.field.dtype,
        shape: leaf.field.stacked_shape(),
        varies: leaf.field.varies(),
        source: ColumnSource::Stored(at),
        slots: SlotChoice { obs, ..SlotChoice::default() },
        is_rewritten: false,
    };
    let of = |role| schema.leaves().iter().enumerate().filter(move |(_, leaf)| leaf.role == role);
    let own = |role| of(role).map(move |it| stored(it, it.1.key.clone(), role == Role::Obs));
    let flags = [("terminated", Flags::TERMINATED), ("truncated", Flags::TRUNCATED)];
    let flags =
        flags.map(|(key, flag)| OutputColumn::scalar(key, DType::Bool, ColumnSource::Flag(flag)));
    (own(Role::Obs).chain(own(Role::Action)).chain(own(Role::Reward)))
        .chain(of(Role::Obs).map(|it| stored(it, it.1.next_key(), false)))
        .chain(flags.into_iter().filter(|_| schema.has_episodes()))
        .chain(own(Role::Extra))
        .collect()
}

/// What `read` adds to the fields, apart from `id`.
pub(super) fn bookkeeping(schema: &Schema) -> impl Iterator<Item = OutputColumn> {
    let columns = [
        OutputColumn::scalar("lane", DType::I64, ColumnSource::Lane),
        OutputColumn::scalar("episode", DType::I64, ColumnSource::Episode),
        OutputColumn::scalar("step", DType::I64, ColumnSource::Step),
        OutputColumn::scalar("priority", DType::F32, ColumnSource::Priority),
        OutputColumn::scalar("has_next", DType::Bool, ColumnSource::HasNext),
    ];
    let episodic = schema.has_episodes();
    columns.into_iter().filter(move |it| episodic || matches!(&*it.key, "lane" | "priority"))
}

pub(super) fn id() -> OutputColumn {
    OutputColumn::scalar("id", DType::I64, ColumnSource::Id)
}

/// The columns of `read` and `get`.
pub(crate) fn of_read(schema: &Schema) -> Vec<OutputColumn> {
    fields(schema).into_iter().chain([id()]).chain(bookkeeping(schema)).collect()
}

/// Those of `outputs` that lie under one of `keys`, and `id`.
pub(crate) fn narrowed(outputs: &[OutputColumn], keys: &[String]) -> Result<Vec<OutputColumn>> {
    check_keys("fields", keys, outputs)?;
    let is_wanted =
        |output: &&OutputColumn| output.source == ColumnSource::Id || is_among(output, keys);
    Ok(outputs.iter().filter(is_wanted).cloned().collect())
}

pub(super) fn is_among(output: &OutputColumn, keys: &[String]) -> bool {
    keys.iter().any(|key| is_under(&output.key, key))
}

pub(super) fn check_keys(option: &str, keys: &[String], outputs: &[OutputColumn]) -> Result<()> {
    for key in keys {
        ensure!(
            outputs.iter().any(|output| is_under(&output.key, key)),
            Schema,
            "{option} names {key:.300?}, which these batches do not have; choose among {:?}",
            outputs.iter().map(|output| &output.key).take(32).collect::<Vec<_>>()
        );
    }
    Ok(())
}
