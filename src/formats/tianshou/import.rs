//! What Tianshou's `save_hdf5` writes, from 0.3 to 2.x.

use std::ops::Range;

use super::{EXPORTED_SIZE, TAG};
use crate::dataset::import::assign::{Assigned, assign};
use crate::dataset::import::lanes::{self, MarkedLane};
use crate::dataset::import::values::{ColumnData, stored};
use crate::dataset::import::{Reading, marks, spelling::StepPart, table::Table};
use crate::dataset::{Array, Attr, Group, Member, StepSource};
use crate::formats::pickle::{ColumnBuilder, with_pickle};
use crate::schema::{limits, top_key};

use crate::{Column, DType, Error, Result, Value};

/// The fields of Tianshou's classes that hold nothing of a step, or only a second copy.
const BOOKKEEPING: [&str; 15] = [
    "_meta",
    "options",
    "last_index",
    "_indices",
    "_offset",
    "_extend_offset",
    "_lengths",
    "buffers",
    "main_buffer",
    "cached_buffers",
    "_random_state",
    "_avail_index",
    "_original_meta",
    "_altered_indices",
    "weight",
];

/// The fields of Tianshou's classes that are numbers, in any version.
pub(super) const SETTINGS: &str = "maxsize _maxsize _size _index _insertion_idx stack_num _stack buffer_num \
    cached_buffer_num _save_obs_next _save_s_ _save_only_last_obs _last_obs _sample_avail _avail \
    _ep_rew _ep_return _ep_len _ep_idx _ep_start_idx _alpha _beta _max_prio _min_prio _weight_norm \
    _PrioritizedReplayBuffer__eps horizon future_p _exported_size";

/// The slots of a lane's steps from the oldest on: up to the end of its ring, and from the start.
pub(super) type RingSlots = [Range<usize>; 2];

pub(crate) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.has("_meta")? && capacity(root)?.is_some())
}

pub(crate) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    let (capacity, rings) = (capacity(root)?.unwrap_or(0), rings(root)?);
    let meta = root.group("_meta")?;
    let (mut columns, mut left_out) = (stored(&meta)?, others(root)?);
    if columns.is_empty() && rings.iter().flatten().all(Range::is_empty) {
        return Ok(lanes::empty("tianshou", rings.len(), left_out));
    }
    let misfit = |what, rows| {
        Error::Format(format!("{what} has {rows} rows, and the capacity is {capacity}"))
    };
    for (name, values) in &mut columns {
        let ColumnData::Stored(array) = values else { continue };
        if is_pickled(array)? {
            *values = objects(root, array, capacity, &rings)?;
        } else if part_of(top_key(name)) != StepPart::Extra && array.rows() != capacity {
            return Err(misfit(array.label(), array.rows()));
        }
    }
    let mut found = assign(&meta, columns, reading, part_of)?;
    if root.has("weight")?
        && !reading.denies(StepPart::Priority)
        && found.iter().all(|it| it.part != StepPart::Priority)
    {
        let (part, below, name) = (StepPart::Priority, String::new(), "weight".into());
        match priorities(root, capacity)? {
            Some(values) => found.push(Assigned { part, below, name, values, is_chosen: false }),
            None => {
                left_out.push("\"weight\" (it holds no priorities without a positive alpha)".into())
            }
        }
    }
    let table = Table::new(&meta, found, false, reading)?;
    if table.rows != capacity {
        return Err(misfit(meta.label(), table.rows));
    }
    let lane = |ring: &RingSlots| {
        let (mut lane, marks) = (MarkedLane::default(), marks::from_flags(&table, ring, false)?);
        lane.push((0, &table), ring, marks, &[], reading).map(|()| lane)
    };
    let lanes = rings.iter().map(lane).collect::<Result<_>>()?;
    let stack = count(root, ["stack_num", "_stack"])?.unwrap_or(1);
    lanes::of_one_table("tianshou", table, lanes, stack, left_out)
}

pub(super) fn is_pickled(array: &Array) -> Result<bool> {
    Ok(matches!(array.attr(TAG)?, Some(Attr::Text(tag)) if tag != "ndarray" && tag != "Tensor"))
}

fn part_of(name: &str) -> StepPart {
    match name {
        "obs" => StepPart::Obs,
        "obs_next" => StepPart::NextObs,
        "act" => StepPart::Action,
        "rew" => StepPart::Reward,
        "terminated" => StepPart::Terminated,
        "truncated" => StepPart::Truncated,
        "done" => StepPart::Done,
        _ => StepPart::Extra,
    }
}

/// Names the fields that a subclass or a user added to the buffer. Tianshou's own numbers are
/// members too once it has loaded a file and saved it again, and all their names are known.
fn others(root: &Group) -> Result<Vec<String>> {
    let is_own =
        |name: &str| BOOKKEEPING.contains(&name) || SETTINGS.split(' ').any(|it| it == name);
    let names = root.names()?.into_iter().filter(|name| !is_own(name));
    Ok(names.map(|name| format!("{name:?} (a field of the buffer, and of no step)")).collect())
}

/// A field that is one number: an attribute, or a pickle if it was a NumPy scalar. All of them are
/// that once Tianshou has loaded a file and saved it again.
pub(super) fn number(root: &Group, name: &str) -> Result<Option<f64>> {
    match (root.attr(name)?.and_then(|attr| attr.number()), root.get(name)?) {
        (Some(number), _) => Ok(Some(number)),
        (_, Some(Member::Array(array))) => with_pickle(root, &array, |pickle, _| {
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

fn capacity(root: &Group) -> Result<Option<usize>> {
    count(root, ["maxsize", "_maxsize"])
}

pub(super) fn rings(root: &Group) -> Result<Vec<RingSlots>> {
    let capacity = capacity(root)?.unwrap_or(0);
    // A lane is `size` rows from `offset`, and `head` the next slot to write.
    let ring = |offset: usize, end: usize, size: usize, head: Option<usize>| {
        let head = head.filter(|&head| head <= size || size == 0);
        let slots = offset..offset.saturating_add(size);
        let head = head.filter(|_| slots.end <= end && end <= capacity)?;
        let oldest = offset + head.checked_rem(size).unwrap_or(0);
        Some([oldest..slots.end, offset..oldest])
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
    let array = root.array(name)?;
    let fault = || array.error(format_args!("is not a list of 1 to {} counts", limits::LANES));
    if !matches!(array.shape(), [1..=limits::LANES]) {
        return Err(fault());
    }
    let counts = array.read_all()?.cast(DType::U32, name).map_err(|_| fault())?;
    Ok(counts.as_slice::<u32>()?.iter().map(|&count| count as usize).collect())
}

/// A column of Python objects. Strings are stored so as long as one slot is still unwritten.
fn objects(
    root: &Group,
    array: &Array,
    capacity: usize,
    rings: &[RingSlots],
) -> Result<ColumnData> {
    with_pickle(root, array, |pickle, most_bytes| {
        let mut gathering = ColumnBuilder::default();
        let objects: Vec<_> = pickle.objects().into_iter().flatten().collect();
        if objects.len() != capacity {
            return Ok(gathering.finish());
        }
        let slots = rings.iter().flatten().cloned().flatten();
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
fn priorities(root: &Group, capacity: usize) -> Result<Option<ColumnData>> {
    let array = root.array("weight")?;
    let exponent = match number(root, "_alpha")? {
        Some(alpha) if alpha > 0.0 => alpha.recip(),
        _ => return Ok(None),
    };
    with_pickle(root, &array, |pickle, _| {
        let heap = pickle.get("_value").and_then(|heap| heap.value());
        let heap: Value<'_> = heap
            .filter(|heap| heap.floats().len() / 2 >= capacity)
            .ok_or_else(|| array.error("is not a sum tree with a leaf for each slot"))?;
        let leaves = heap.floats().skip(heap.floats().len() / 2).take(capacity);
        // A class without priorities leaves the slots that it fills at 0.
        let priority = |leaf: f64| if leaf == 0.0 { 1.0 } else { leaf.powf(exponent) };
        let priorities: Vec<_> = leaves.map(priority).collect();
        Ok(Some(ColumnData::Stored(Box::new(Column::new(&priorities)?))))
    })
}
