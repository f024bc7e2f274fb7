//! The keys of a batch, and where each comes from.

use std::sync::Arc;

use super::plan::{Plan, StepList};
use crate::batch::Shape;
use crate::error::ensure;
use crate::lane::{Flags, Lanes};
use crate::schema::{Leaf, Role, is_under, top_key};
use crate::{ClosingRows, Column, DType, Order, Result, SamplerOptions, Schema, Unit};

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
}

impl SlotChoice {
    #[inline]
    pub fn list(self, plan: &Plan) -> &StepList {
        if self.side { &plan.side } else { &plan.main }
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
        shape.extend(length.filter(|_| !per_item));
        shape.extend_from_slice(&self.shape);
        shape
    }
}

/// A step's fields, in the order that they happen.
fn fields(schema: &Schema) -> Vec<OutputColumn> {
    let stored = |(at, leaf): (usize, &Leaf), key, obs| OutputColumn {
        key,
        dtype: leaf.field.dtype,
        shape: leaf.field.stacked_shape(),
        varies: leaf.field.varies(),
        source: ColumnSource::Stored(at),
        slots: SlotChoice { side: false, obs },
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
fn bookkeeping(schema: &Schema) -> impl Iterator<Item = OutputColumn> {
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

fn id() -> OutputColumn {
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

/// The columns of a sampler's batches.
pub(super) fn of_sampler(options: &SamplerOptions) -> Result<Vec<OutputColumn>> {
    let SamplerOptions { source, unit, order, fields: wanted, .. } = options;
    let schema = &source.lanes.schema;
    let mut optional = fields(schema);
    let mut always = vec![id()];
    let mut add = |key, dtype, source| always.push(OutputColumn::scalar(key, dtype, source));
    let is_outcome = |output: &OutputColumn| match output.source {
        ColumnSource::Stored(leaf) => schema.leaves()[leaf].role == Role::Reward,
        source => matches!(source, ColumnSource::Flag(_)),
    };
    let is_next =
        |output: &OutputColumn| schema.has_episodes() && top_key(&output.key) == "next_obs";
    let by_default = optional.len();
    optional.extend(bookkeeping(schema));
    match unit {
        Unit::Transitions(unit) => {
            check_keys("from_last", &unit.from_last, &optional)?;
            if let Some(gamma) = unit.gamma {
                for output in &mut optional {
                    output.slots.side =
                        is_next(output) || is_outcome(output) || is_among(output, &unit.from_last);
                    if let (ColumnSource::Stored(leaf), true) = (output.source, is_outcome(output))
                    {
                        output.source = ColumnSource::Return(leaf, gamma);
                        // A sum soon leaves the range of a narrower type.
                        output.dtype =
                            if output.dtype == DType::F64 { DType::F64 } else { DType::F32 };
                    }
                }
                add("discount", DType::F32, ColumnSource::Discount(gamma));
            }
        }
        Unit::Sequences(unit) => {
            check_keys("first_only", &unit.first_only, &optional)?;
            for output in &mut optional {
                output.slots.side = is_among(output, &unit.first_only);
                output.slots.obs |=
                    unit.closing_rows == Some(ClosingRows::Dreamer) && is_outcome(output);
            }
            add("mask", DType::Bool, ColumnSource::Mask);
            add("is_first", DType::Bool, ColumnSource::Flag(Flags::FIRST));
            if unit.closing_rows.is_some() {
                add("is_last", DType::Bool, ColumnSource::IsLast);
            }
        }
        Unit::Episodes(_) => add("mask", DType::Bool, ColumnSource::Mask),
    }
    if let Order::Prioritized(_) = order {
        add("weight", DType::F32, ColumnSource::Weight);
        add("probability", DType::F32, ColumnSource::Probability);
    }
    if wanted.is_none() {
        optional.truncate(by_default);
    }
    if matches!(unit, Unit::Sequences(unit) if unit.closing_rows.is_some()) {
        optional.retain(|output| !is_next(output));
    }
    if let Some(wanted) = wanted {
        check_keys("fields", wanted, &[&optional[..], &always].concat())?;
        optional.retain(|output| is_among(output, wanted));
    }
    optional.extend(always);
    Ok(optional)
}

fn is_among(output: &OutputColumn, keys: &[String]) -> bool {
    keys.iter().any(|key| is_under(&output.key, key))
}

fn check_keys(option: &str, keys: &[String], outputs: &[OutputColumn]) -> Result<()> {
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
