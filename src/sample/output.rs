//! The keys of a batch, and where each comes from.

use std::sync::Arc;

use super::plan::{Plan, Track};
use super::{ClosingRows, Order, Unit};
use crate::batch::Shape;
use crate::error::ensure;
use crate::lane::Flags;
use crate::schema::{Leaf, Role, is_under, top_key};
use crate::{DType, Result, Schema};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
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
}

/// Which of a plan's lists of slots an output reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Slots {
    /// The side track, which has one position for each item.
    pub side: bool,
    /// The rows of `obs`, not those of the steps.
    pub obs: bool,
}

impl Slots {
    #[inline]
    pub fn track(self, plan: &Plan) -> &Track {
        if self.side { &plan.side } else { &plan.main }
    }

    #[inline]
    pub fn of(self, plan: &Plan) -> &[u32] {
        if self.obs { &self.track(plan).obs } else { &self.track(plan).step }
    }
}

/// One column of a batch.
#[derive(Clone, Debug)]
pub(crate) struct OutputColumn {
    pub key: Arc<str>,
    pub dtype: DType,
    /// Of one position.
    pub(super) shape: Vec<usize>,
    pub(super) source: Source,
    pub(super) slots: Slots,
    /// Whether hindsight changes it after the gather.
    pub(super) is_rewritten: bool,
}

impl OutputColumn {
    fn scalar(key: &str, dtype: DType, source: Source) -> Self {
        Self {
            key: key.into(),
            dtype,
            shape: Vec::new(),
            source,
            slots: Slots::default(),
            is_rewritten: false,
        }
    }

    /// The shape of the column, for `items` of `length` positions.
    pub fn column_shape(&self, items: usize, length: Option<usize>) -> Shape {
        let per_item =
            self.slots.side || matches!(self.source, Source::Probability | Source::Weight);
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
        source: Source::Stored(at),
        slots: Slots { side: false, obs },
        is_rewritten: false,
    };
    let of = |role| schema.leaves().iter().enumerate().filter(move |(_, leaf)| leaf.role == role);
    let own = |role| of(role).map(move |it| stored(it, it.1.key.clone(), role == Role::Obs));
    let flags = [("terminated", Flags::TERMINATED), ("truncated", Flags::TRUNCATED)];
    let flags = flags.map(|(key, flag)| OutputColumn::scalar(key, DType::Bool, Source::Flag(flag)));
    (own(Role::Obs).chain(own(Role::Action)).chain(own(Role::Reward)))
        .chain(of(Role::Obs).map(|it| stored(it, it.1.next_key(), false)))
        .chain(flags.into_iter().filter(|_| schema.has_episodes()))
        .chain(own(Role::Extra))
        .collect()
}

/// What `read` adds to the fields, apart from `id`.
fn bookkeeping(schema: &Schema) -> impl Iterator<Item = OutputColumn> {
    let keys = [
        ("lane", DType::I64, Source::Lane),
        ("episode", DType::I64, Source::Episode),
        ("step", DType::I64, Source::Step),
        ("priority", DType::F32, Source::Priority),
        ("has_next", DType::Bool, Source::HasNext),
    ];
    let episodic = schema.has_episodes();
    (keys.into_iter())
        .filter(move |(.., source)| episodic || matches!(source, Source::Lane | Source::Priority))
        .map(|(key, dtype, source)| OutputColumn::scalar(key, dtype, source))
}

fn id() -> OutputColumn {
    OutputColumn::scalar("id", DType::I64, Source::Id)
}

/// The columns of `read` and `get`.
pub(crate) fn of_read(schema: &Schema) -> Vec<OutputColumn> {
    fields(schema).into_iter().chain([id()]).chain(bookkeeping(schema)).collect()
}

/// Those of `outputs` that lie under one of `keys`, and `id`.
pub(crate) fn narrowed(outputs: &[OutputColumn], keys: &[String]) -> Result<Vec<OutputColumn>> {
    check_keys("fields", keys, outputs)?;
    let is_wanted = |output: &&OutputColumn| output.source == Source::Id || is_among(output, keys);
    Ok(outputs.iter().filter(is_wanted).cloned().collect())
}

/// The columns of a sampler's batches.
pub(super) fn of_sampler(
    schema: &Schema,
    unit: &Unit,
    order: &Order,
    wanted: Option<&[String]>,
) -> Result<Vec<OutputColumn>> {
    let mut optional = fields(schema);
    let mut always = vec![id()];
    let is_outcome = |output: &OutputColumn| match output.source {
        Source::Stored(leaf) => schema.leaves()[leaf].role == Role::Reward,
        source => matches!(source, Source::Flag(_)),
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
                    if let (Source::Stored(leaf), true) = (output.source, is_outcome(output)) {
                        output.source = Source::Return(leaf, gamma);
                        // A sum soon leaves the range of a narrower type.
                        output.dtype =
                            if output.dtype == DType::F64 { DType::F64 } else { DType::F32 };
                    }
                }
                always.push(OutputColumn::scalar("discount", DType::F32, Source::Discount(gamma)));
            }
        }
        Unit::Sequences(unit) => {
            check_keys("first_only", &unit.first_only, &optional)?;
            for output in &mut optional {
                output.slots.side = is_among(output, &unit.first_only);
                output.slots.obs |=
                    unit.closing_rows == Some(ClosingRows::Dreamer) && is_outcome(output);
            }
            always.push(OutputColumn::scalar("mask", DType::Bool, Source::Mask));
            always.push(OutputColumn::scalar("is_first", DType::Bool, Source::Flag(Flags::FIRST)));
            always.extend(
                unit.closing_rows
                    .map(|_| OutputColumn::scalar("is_last", DType::Bool, Source::IsLast)),
            );
        }
        Unit::Episodes(_) => always.push(OutputColumn::scalar("mask", DType::Bool, Source::Mask)),
    }
    if let Order::Prioritized(_) = order {
        always.push(OutputColumn::scalar("weight", DType::F32, Source::Weight));
        always.push(OutputColumn::scalar("probability", DType::F32, Source::Probability));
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
