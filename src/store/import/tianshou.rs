//! What Tianshou's `save_hdf5` writes, from 0.3 to 2.x.

use super::input::{Gathering, Values};
use super::rings::{Ring, Rings};
use super::table::{Found, Part, Table};
use crate::schema::limits;
use crate::store::hdf5::{Attr, Dataset, Group, Member};
use crate::store::source::Source;
use crate::{Column, DType, Result, Value};

/// Our export of one lane has its size twice, for the plain classes and for the vector ones. When
/// Tianshou saves it again, this tells which of the two has moved on.
pub(crate) const EXPORTED_SIZE: &str = "_exported_size";

pub(super) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.has("_meta")? && count(root, ["maxsize", "_maxsize"])?.is_some())
}

pub(super) fn open(root: &Group) -> Result<Box<dyn Source>> {
    let capacity = count(root, ["maxsize", "_maxsize"])?.unwrap_or(0);
    let lanes = lanes(root, capacity)?;
    let meta = root.group("_meta")?;
    let datasets = meta.datasets()?;
    if datasets.is_empty() && lanes.iter().all(|lane| lane.slots.is_empty()) {
        return Ok(super::empty("tianshou", lanes.len()));
    }
    let mut found = Vec::new();
    for (name, dataset) in datasets {
        let (top, rest) = name.split_once('/').unwrap_or((&name, ""));
        let part = match top {
            "obs" => Part::Obs,
            "obs_next" => Part::NextObs,
            "act" => Part::Action,
            "rew" => Part::Reward,
            "terminated" => Part::Terminated,
            "truncated" => Part::Truncated,
            "done" => Part::Done,
            _ => Part::Extra,
        };
        let below = if part == Part::Extra { &name } else { rest }.into();
        let values = match dataset.attr("__data_type__")? {
            Some(Attr::Text(tag)) if tag != "ndarray" && tag != "Tensor" => {
                objects(root, &dataset, capacity, &lanes)?
            }
            _ if part != Part::Extra && dataset.rows() != capacity => {
                let rows = dataset.rows();
                return Err(
                    dataset.error(format_args!("has {rows} rows, and the capacity is {capacity}"))
                );
            }
            _ => Values::Stored(dataset),
        };
        found.push(Found { part, below, name, values });
    }
    if root.has("weight")? {
        let (part, below, name) = (Part::Priority, String::new(), "weight".into());
        found.push(Found { part, below, name, values: priorities(root, capacity)? });
    }
    let mut table = Table::new(&meta, found, false)?;
    if root.has("compute_reward_fn")? {
        table.left_out.push("\"compute_reward_fn\" (a Python function)".into());
    }
    let stack = count(root, ["stack_num", "_stack"])?.unwrap_or(1);
    Rings::open("tianshou", root, table, lanes, stack)
}

/// A field that is one number: an attribute, or a pickle if it was a NumPy scalar. All of them are
/// that once Tianshou has loaded a file and saved it again.
fn number(root: &Group, name: &str) -> Result<Option<f64>> {
    match (root.attr(name)?, root.get(name)?) {
        (Some(Attr::Bool(flag)), _) => Ok(Some(flag.into())),
        (Some(Attr::Int(number)), _) => Ok(Some(number as f64)),
        (Some(Attr::Float(number)), _) => Ok(Some(number)),
        (_, Some(Member::Dataset(dataset))) => super::with_pickle(root, &dataset, |pickle, _| {
            let scalar = pickle.value().filter(|it| it.shape.is_empty() && it.dtype.is_number());
            Ok(scalar.and_then(|scalar| scalar.floats().next()))
        }),
        _ => Ok(None),
    }
}

/// The count that versions call by one of `names`.
fn count<const N: usize>(root: &Group, names: [&str; N]) -> Result<Option<usize>> {
    for name in names {
        match number(root, name)? {
            Some(count) if count >= 0.0 && count.fract() == 0.0 => return Ok(Some(count as usize)),
            Some(other) => {
                return Err(root.error(format_args!("has {other} as {name:?}, not a count")));
            }
            None => {}
        }
    }
    Ok(None)
}

fn lanes(root: &Group, capacity: usize) -> Result<Vec<Ring>> {
    // A lane is `size` rows from `offset`, and `head` the next slot to write.
    let ring = |offset: usize, end: usize, size: usize, head: Option<usize>| {
        let head = head.filter(|&head| head <= size || size == 0);
        let slots = offset..offset.saturating_add(size);
        let head = head.filter(|_| slots.end <= end && end <= capacity)?;
        Some(Ring { slots, oldest: head.checked_rem(size).unwrap_or(0) })
    };
    if !root.has("_offset")? {
        let head = count(root, ["_insertion_idx", "_index"])?;
        let lane = count(root, ["_size"])?.and_then(|size| ring(0, capacity, size, head));
        let fault =
            "has a \"_size\" or write position that does not fit its capacity; it is damaged";
        return Ok(vec![lane.ok_or_else(|| root.error(fault))?]);
    }
    let [offsets, sizes, newest] =
        ["_offset", "_lengths", "last_index"].map(|name| per_lane(root, name));
    let (offsets, mut sizes, newest) = (offsets?, sizes?, newest?);
    if let (Some(exported), Some(size)) = (count(root, [EXPORTED_SIZE])?, count(root, ["_size"])?)
        && size != exported
    {
        sizes = vec![size];
    }
    let lanes = offsets.iter().enumerate().map(|(lane, &offset)| {
        let (size, end) = (*sizes.get(lane)?, *offsets.get(lane + 1).unwrap_or(&capacity));
        let head = newest.get(lane)?.checked_sub(offset).map(|slot| slot + 1);
        ring(offset, end, size, if size == 0 { Some(0) } else { head })
    });
    lanes.collect::<Option<_>>().ok_or_else(|| {
        root.error(
            "has \"_offset\", \"_lengths\" and \"last_index\" that do not agree; it is damaged",
        )
    })
}

fn per_lane(root: &Group, name: &str) -> Result<Vec<usize>> {
    let dataset = root.dataset(name)?;
    let fault = || dataset.error(format_args!("is not a list of 1 to {} counts", limits::LANES));
    if !matches!(dataset.shape(), [1..=limits::LANES]) {
        return Err(fault());
    }
    let counts = dataset.read_all()?.cast(DType::U32, name).map_err(|_| fault())?;
    Ok(counts.as_slice::<u32>()?.iter().map(|&count| count as usize).collect())
}

/// A column of Python objects. Strings are stored so as long as one slot is still unwritten.
fn objects(root: &Group, dataset: &Dataset, capacity: usize, lanes: &[Ring]) -> Result<Values> {
    super::with_pickle(root, dataset, |pickle, most_bytes| {
        let mut gathering = Gathering::default();
        let objects: Vec<_> = pickle.objects().into_iter().flatten().collect();
        if objects.len() != capacity {
            return Ok(gathering.finish());
        }
        let slots = lanes.iter().flat_map(|lane| lane.slots.clone());
        let present = slots.clone().filter(|&slot| !objects[slot].is_none());
        let mut bytes = 0;
        for slot in present.clone() {
            let value = objects[slot].value();
            gathering.measure(value.as_ref());
            // Many slots may refer to one large array.
            bytes += value.map_or(most_bytes + 1, |value| value.bytes.len());
            if bytes > most_bytes {
                return Ok(gathering.finish());
            }
        }
        if gathering.settle(capacity, slots.count()) <= most_bytes {
            for (slot, value) in present.filter_map(|slot| Some((slot, objects[slot].value()?))) {
                gathering.put(slot, capacity, value)?;
            }
        }
        Ok(gathering.finish())
    })
}

/// Each slot's priority before the exponent, from the leaves of the pickled sum tree.
fn priorities(root: &Group, capacity: usize) -> Result<Values> {
    let dataset = root.dataset("weight")?;
    let exponent = match number(root, "_alpha")? {
        Some(alpha) if alpha > 0.0 => alpha.recip(),
        _ => return Ok(Values::Unusable("without a positive alpha the tree holds no priorities")),
    };
    super::with_pickle(root, &dataset, |pickle, _| {
        let heap = pickle.get("_value").and_then(|heap| heap.value());
        let heap: Value<'_> = heap
            .filter(|heap| heap.floats().len() / 2 >= capacity)
            .ok_or_else(|| dataset.error("is not a sum tree with a leaf for each slot"))?;
        let leaves = heap.floats().skip(heap.floats().len() / 2).take(capacity);
        // A class without priorities leaves the slots that it fills at 0.
        let priority = |leaf: f64| if leaf == 0.0 { 1.0 } else { leaf.powf(exponent) };
        let priorities: Vec<_> = leaves.map(priority).collect();
        Ok(Values::Held(Column::new(&priorities)?))
    })
}
