//! What DI-engine's `DequeBuffer.save_data` writes: one pickle of all records, inside a hickle file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;

use crate::dataset::import::lanes::{self, MarkedLane};
use crate::dataset::import::{
    Reading, assign::assign, doubts, marks, spelling, table::Table, values::NamedData,
};
use crate::dataset::{Array, Group, StepSource};
use crate::formats::pickle::{ColumnBuilder, Pickled, with_pickle};
use crate::schema::limits;

use crate::{Result, Value, host};

const FORMAT: &str = "ding-deque";
/// Entries of a record's `meta` that only its buffer can use, or that become the lane.
const BOOKKEEPING: [&str; 3] = ["meta/env", "meta/priority_idx", "meta/priority_IS"];
/// The members of its file. Only `data/data0` has records; the next two are indexes of them.
const MEMBERS: [&str; 5] = ["hickle_types_table", "data", "data/data0", "data/data1", "data/data2"];
/// What a value costs to visit, counted as bytes of its column.
const VISIT_BYTES: usize = 16;

pub(crate) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.attr("HICKLE_VERSION")?.is_some() && root.has("data/data0")?)
}

pub(crate) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    let array = root.array("data/data0")?;
    let mut others = root.names()?;
    others.extend(root.group("data")?.names()?.iter().map(|name| format!("data/{name}")));
    others.retain(|name| !MEMBERS.contains(&&**name));
    let left_out = others.iter().map(|name| format!("{name:?} (not part of the deque)")).collect();
    with_pickle(root, &array, |deque, most_bytes| {
        if !matches!(deque.call(), Some(("deque", _))) {
            return Err(array.error("is not the deque of a DI-engine buffer"));
        }
        let walk = || RecordWalk { array: &array, budget: most_bytes };
        let (mut by_env, mut sorting) = (BTreeMap::<_, Vec<_>>::new(), walk());
        for record in deque.items() {
            let env = record.get("meta").and_then(|meta| meta.get("env"));
            by_env
                .entry(env.map(|it| sorting.env_order(it)).transpose()?)
                .or_default()
                .push(record);
        }
        if by_env.is_empty() {
            return Ok(lanes::empty(FORMAT, 1, left_out));
        } else if by_env.len() > limits::LANES {
            return Err(array.error(format_args!("has more than {} environments", limits::LANES)));
        }
        let (mut records, mut envs) = (Vec::new(), Vec::new());
        for own in by_env.into_values() {
            envs.push(records.len()..records.len() + own.len());
            records.extend(own);
        }
        let columns = walk().columns(&records)?;
        let found = assign(root, columns, reading, spelling::part_of)?;
        let table = Table::new(root, found, false, reading)?;
        let has_flags = table.inputs.iter().any(|input| input.part.is_end_flag());
        let lane = |rows: Range<usize>| {
            let (mut lane, all) = (MarkedLane::default(), slice::from_ref(&rows));
            let mut marks = marks::from_flags(&table, all, true)?;
            let is_stated = marks::cut_at_markers(&table, rows.clone(), &mut marks)?;
            // If records have an end flag, a lane that never sets it is one open episode.
            if !has_flags {
                doubts::refuse_unknown_flags(&table, rows.clone(), &marks, true, reading)?;
                if !is_stated {
                    doubts::refuse_unmarked(&table, &marks, reading)?;
                }
            }
            lane.push((0, &table), all, marks, &[], reading).map(|()| lane)
        };
        let lanes = envs.into_iter().map(lane).collect::<Result<_>>()?;
        lanes::of_one_table(FORMAT, table, lanes, 1, left_out)
    })
}

/// Goes through records. They may share their parts, so that a small pickle stands for any
/// amount of data: hence the budget.
struct RecordWalk<'d> {
    array: &'d Array,
    budget: usize,
}

type Visit<'v, 'a> = dyn FnMut(&str, Option<Value<'a>>) -> Result<()> + 'v;

impl RecordWalk<'_> {
    /// Sorts environments by number, or else by name.
    fn env_order<'a>(&mut self, env: Pickled<'_, 'a>) -> Result<(Option<i64>, Option<&'a str>)> {
        let number = env.items().len() == 0;
        let value = number.then(|| env.value()).flatten();
        self.spend(value.as_ref().map_or(0, |value| value.bytes.len()))?;
        Ok((value.and_then(|value| value.floats().next()).map(|number| number as i64), env.text()))
    }

    fn columns(mut self, records: &[Pickled<'_, '_>]) -> Result<Vec<NamedData>> {
        let (rows, budget, array) = (records.len(), self.budget, self.array);
        let mut columns = BTreeMap::<String, ColumnBuilder>::new();
        for &record in records {
            self.record(record, &mut |key, value| {
                columns.entry(key.into()).or_default().measure(value.as_ref());
                if columns.len() > 2 * limits::FIELDS {
                    return Err(array.error(format_args!("has more than {} keys", limits::FIELDS)));
                }
                Ok(())
            })?;
        }
        self.budget = budget;
        columns.values_mut().try_for_each(|column| self.spend(column.settle(rows, rows)))?;
        self.budget = budget;
        for (row, &record) in records.iter().enumerate() {
            self.record(record, &mut |key, value| match columns.get_mut(key).zip(value) {
                Some((column, value)) => column.put(row, rows, value),
                None => Ok(()),
            })?;
        }
        if let Some(priority) = columns.remove("meta/priority") {
            columns.insert("priority".into(), priority);
        }
        columns.retain(|key, _| !BOOKKEEPING.contains(&key.as_str()));
        Ok(columns.into_iter().map(|(key, column)| (key, column.finish())).collect())
    }

    fn record<'a>(&mut self, record: Pickled<'_, 'a>, visit: &mut Visit<'_, 'a>) -> Result<()> {
        host::check()?;
        let Some(data) = record.get("data").filter(|data| data.entries().is_some()) else {
            return Err(self.array.error("holds records that are not dicts of one step each"));
        };
        self.leaves(data, "", 0, visit)?;
        let meta = record.get("meta").filter(|meta| !meta.is_none());
        meta.map_or(Ok(()), |meta| self.leaves(meta, "meta", 1, visit))
    }

    fn leaves<'a>(
        &mut self,
        item: Pickled<'_, 'a>,
        key: &str,
        depth: usize,
        visit: &mut Visit<'_, 'a>,
    ) -> Result<()> {
        let value = item.value();
        let bytes = value.as_ref().map_or(item.items().len(), |value| value.bytes.len());
        self.spend(VISIT_BYTES + bytes)?;
        let entries = item.entries().filter(|_| value.is_none());
        let Some(entries) = entries else { return visit(key, value) };
        if depth >= limits::NESTING {
            let limit = limits::NESTING;
            return Err(self.array.error(format_args!("nests deeper than the limit of {limit}")));
        }
        for (name, inner) in entries {
            // A key that could not be ours stands for the dict that has it.
            match name.text().filter(|name| name.len() <= limits::KEY_BYTES) {
                Some(name) if key.is_empty() => self.leaves(inner, name, depth + 1, visit)?,
                Some(name) => self.leaves(inner, &format!("{key}/{name}"), depth + 1, visit)?,
                None => return visit(key, None),
            }
        }
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.budget.checked_sub(bytes);
        self.budget =
            left.ok_or_else(|| self.array.error("stands for far more data than it holds"))?;
        Ok(())
    }
}
