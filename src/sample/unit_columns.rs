//! The columns of a sampler's batches: how each unit changes those of a step, and what it adds.

use super::output::{
    ColumnSource, OutputColumn, SlotChoice, bookkeeping, check_keys, fields, id, is_among,
};
use super::shifted::{LAST_SUMMED, PREVIOUS};
use crate::error::{bail, ensure};
use crate::lane::Flags;
use crate::schema::{Role, is_under, limits, top_key};
use crate::{
    ClosingRows, DType, Order, Result, SamplerOptions, Schema, Sequences, Transitions, Unit,
    Windows,
};

/// The group of keys that [`Sequences::previous`] adds.
pub(super) const PREVIOUS_KEY: &str = "previous";

pub(super) fn of_sampler(options: &SamplerOptions) -> Result<Vec<OutputColumn>> {
    let SamplerOptions { source, unit, order, fields: wanted, .. } = options;
    let schema = &source.lanes.schema;
    let mut columns = Columns { schema, optional: fields(schema), always: vec![id()] };
    let on_request: Vec<_> = bookkeeping(schema).map(|output| output.source).collect();
    columns.optional.extend(bookkeeping(schema));
    match unit {
        Unit::Transitions(unit) => columns.transitions(unit)?,
        Unit::Sequences(unit) => columns.sequences(unit, options.hindsight.is_some())?,
        Unit::Episodes(unit) => {
            columns.add("mask", DType::Bool, ColumnSource::Mask);
            if let Some(style) = unit.closing_rows {
                columns.add("is_first", DType::Bool, ColumnSource::Flag(Flags::FIRST));
                columns.closing_rows(style);
            }
        }
        Unit::Windows(unit) => columns.windows(unit)?,
    }
    if let Order::Prioritized(_) = order {
        columns.add("weight", DType::F32, ColumnSource::Weight);
        columns.add("probability", DType::F32, ColumnSource::Probability);
    }
    let Columns { mut optional, always, .. } = columns;
    if let Some(wanted) = wanted {
        check_keys("fields", wanted, &[&optional[..], &always].concat())?;
        optional.retain(|output| is_among(output, wanted));
    } else {
        let needs_naming = |it: &OutputColumn| {
            on_request.contains(&it.source)
                || matches!(unit, Unit::Windows(_)) && is_next(schema, it)
        };
        optional.retain(|it| it.slots.offsets.is_some() || !needs_naming(it));
    }
    optional.extend(always);
    Ok(optional)
}

struct Columns<'a> {
    schema: &'a Schema,
    /// Those among which `fields` chooses.
    optional: Vec<OutputColumn>,
    always: Vec<OutputColumn>,
}

impl Columns<'_> {
    fn add(&mut self, key: &str, dtype: DType, source: ColumnSource) -> &mut OutputColumn {
        self.always.push(OutputColumn::scalar(key, dtype, source));
        self.always.last_mut().expect("one was added")
    }

    fn transitions(&mut self, unit: &Transitions) -> Result<()> {
        check_keys("from_last", &unit.from_last, &self.optional)?;
        if let Some(gamma) = unit.gamma {
            self.optional.iter_mut().for_each(|it| it.slots.side = is_among(it, &unit.from_last));
            self.returns(gamma, SlotChoice { side: true, ..SlotChoice::default() });
        }
        Ok(())
    }

    /// Sums the rewards, and takes what follows a return from its `last` step.
    fn returns(&mut self, gamma: f64, last: SlotChoice) {
        for output in self.optional.iter_mut().filter(|it| follows_action(self.schema, it)) {
            output.slots = last;
            if let (ColumnSource::Stored(leaf), true) =
                (output.source, is_outcome(self.schema, output))
            {
                output.source = ColumnSource::Return(leaf, gamma);
                // A sum soon leaves the range of a narrower type.
                output.dtype = if output.dtype == DType::F64 { DType::F64 } else { DType::F32 };
            }
        }
        self.add("discount", DType::F32, ColumnSource::Discount(gamma));
    }

    fn sequences(&mut self, unit: &Sequences, has_hindsight: bool) -> Result<()> {
        check_keys("first_only", &unit.first_only, &self.optional)?;
        self.previous(&unit.previous, has_hindsight)?;
        self.optional.iter_mut().for_each(|it| it.slots.side = is_among(it, &unit.first_only));
        if let Some(gamma) = unit.gamma {
            let mut summed = self.optional.iter().filter(|it| follows_action(self.schema, it));
            let rivals = [
                (has_hindsight, "hindsight"),
                (unit.closing_rows == Some(ClosingRows::Dreamer), "Dreamer's closing_rows"),
                (summed.any(|it| it.slots.side), "first_only for reward, next_obs or a flag"),
            ];
            if let Some((_, rival)) = rivals.iter().find(|(is_given, _)| *is_given) {
                bail!(
                    Schema,
                    "Sequences with a gamma cannot have {rival}; leave out one of the two"
                )
            }
            self.returns(gamma, SlotChoice { shifted: Some(LAST_SUMMED), ..SlotChoice::default() });
            if unit.closing_rows.is_some() {
                self.check_unused("next_row")?;
                self.add("next_row", DType::I64, ColumnSource::NextRow);
            }
        }
        self.add("mask", DType::Bool, ColumnSource::Mask);
        self.add("is_first", DType::Bool, ColumnSource::Flag(Flags::FIRST));
        unit.closing_rows.into_iter().for_each(|style| self.closing_rows(style));
        Ok(())
    }

    fn previous(&mut self, keys: &[String], has_hindsight: bool) -> Result<()> {
        check_keys("previous", keys, &self.optional)?;
        for output in self.optional.iter().filter(|output| is_among(output, keys)) {
            self.check_unused(PREVIOUS_KEY)?;
            ensure!(
                !(has_hindsight
                    && (follows_action(self.schema, output) || top_key(&output.key) == "obs")),
                Schema,
                "hindsight would not relabel the previous {:?}; leave out one of the two",
                output.key
            );
            self.always.push(OutputColumn {
                key: format!("{PREVIOUS_KEY}/{}", output.key).into(),
                slots: SlotChoice { shifted: Some(PREVIOUS), ..output.slots },
                ..output.clone()
            });
        }
        Ok(())
    }

    /// Fails if a field has this name, which schemas are free to use.
    fn check_unused(&self, key: &str) -> Result<()> {
        ensure!(
            !self.optional.iter().any(|output| is_under(&output.key, key)),
            Schema,
            "these sequences add the key {key:?}, which is a field of the schema; rename the field"
        );
        Ok(())
    }

    fn closing_rows(&mut self, style: ClosingRows) {
        self.optional.retain(|output| !is_next(self.schema, output));
        for output in &mut self.optional {
            output.slots.obs |= style == ClosingRows::Dreamer && is_outcome(self.schema, output);
        }
        self.add("is_last", DType::Bool, ColumnSource::IsLast);
    }

    fn windows(&mut self, unit: &Windows) -> Result<()> {
        for (list, (key, offsets)) in (0..).zip(&unit.offsets) {
            let key = std::slice::from_ref(key);
            check_keys("offsets", key, &self.optional)?;
            ensure!(
                (1..=limits::OFFSETS).contains(&offsets.len()),
                Schema,
                "{:?} needs from 1 to {} offsets",
                key[0],
                limits::OFFSETS
            );
            let window = SlotChoice {
                shifted: Some(list),
                offsets: Some(offsets.len()),
                ..SlotChoice::default()
            };
            for output in self.optional.iter_mut().filter(|output| is_among(output, key)) {
                ensure!(
                    output.slots.offsets.is_none(),
                    Schema,
                    "offsets has {:?} twice; name either a group or its keys",
                    output.key
                );
                output.slots = SlotChoice { obs: output.slots.obs, ..window };
            }
            self.add(&format!("mask/{}", key[0]), DType::Bool, ColumnSource::IsInside).slots =
                window;
        }
        Ok(())
    }
}

/// Whether it is a reward or a flag.
fn is_outcome(schema: &Schema, output: &OutputColumn) -> bool {
    match output.source {
        ColumnSource::Stored(leaf) => schema.leaves()[leaf].role == Role::Reward,
        source => matches!(source, ColumnSource::Flag(_)),
    }
}

fn is_next(schema: &Schema, output: &OutputColumn) -> bool {
    schema.has_episodes() && top_key(&output.key) == "next_obs"
}

fn follows_action(schema: &Schema, output: &OutputColumn) -> bool {
    is_outcome(schema, output) || is_next(schema, output)
}
