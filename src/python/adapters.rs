//! What `stepring.ray` and `stepring.ding` need of the core besides buffers and samplers.

use std::collections::HashMap;
use std::os::fd::IntoRawFd;

use pyo3::prelude::*;
use rustix::process::{Pid, PidfdFlags};

use super::Object;
use super::array::Loans;
use super::batch::{flatten, to_python};
use super::buffer::PyBuffer;
use super::sampler::PySampler;
use super::threads::Deadline;
use crate::sample::{BurnIn, FRAMES_KEY, ShardDraws, Supply, flat_ids};
use crate::values::CodedFrames;
use crate::{Batch, Column, Record, Result, Schema};

/// Gives the rows needed from each shard, and `count` batches of `n` end to end if all drew as many.
#[pyfunction]
pub(super) fn merge_shard_draws<'py>(
    py: Python<'py>,
    supplies: Vec<(u64, f64, Option<f64>)>,
    rows: Vec<Object<'py>>,
    draw: (usize, usize, bool, u64),
    beta: Option<f64>,
    trim: bool,
) -> PyResult<(Vec<usize>, Option<Object<'py>>)> {
    let ((n, count, replace, seed), loans) = (draw, Loans::new());
    let leaves = rows.iter().map(|it| flatten(it, "rows")).collect::<Result<Vec<_>>>()?;
    let rows = leaves.iter().map(|leaves| record(&loans, leaves));
    let supplies = supplies.into_iter().map(|(items, mass, least)| Supply { items, mass, least });
    let draws = ShardDraws { supplies: supplies.collect(), rows: rows.collect::<Result<_>>()? };
    let (picks, needed) = draws.choose(n * count, replace, seed)?;
    let mut batch = py.detach(|| draws.merge(&picks, trim))?;
    batch.iter_mut().zip(beta).try_for_each(|(batch, beta)| draws.weigh(batch, &picks, n, beta))?;
    Ok((needed, batch.map(|batch| to_python(py, batch)).transpose()?))
}

/// One batch of all the shards' rows. `places` says where in it each shard's go.
#[pyfunction]
pub(super) fn join_shard_rows<'py>(
    py: Python<'py>,
    rows: Vec<Object<'py>>,
    places: Vec<Vec<usize>>,
) -> PyResult<Object<'py>> {
    let leaves = rows.iter().map(|it| flatten(it, "rows")).collect::<Result<Vec<_>>>()?;
    let loans = Loans::new();
    let rows = leaves.iter().map(|leaves| record(&loans, leaves)).collect::<Result<Vec<_>>>()?;
    to_python(py, py.detach(|| crate::sample::join_in_places(&rows, &places))?)
}

fn record<'a, 'py>(
    loans: &'a Loans<'py>,
    leaves: &'a [(String, Object<'py>)],
) -> Result<Record<'a>> {
    let values =
        leaves.iter().map(|(key, it)| Ok((&**key, super::varying::column(loans, it, key)?)));
    values.collect::<Result<_>>().map(Record)
}

/// Rows, and the coded frames whose numbers they have in place of compressed fields.
pub(super) type CodedRows<'py> = (Object<'py>, Option<Object<'py>>);

#[pyfunction]
pub(super) fn draw_coded<'py>(
    py: Python<'py>,
    sampler: &PySampler,
    n: usize,
    shard: u16,
) -> PyResult<CodedRows<'py>> {
    let deadline = Deadline::after(std::time::Duration::ZERO);
    coded_rows(py, sampler.locked(py, deadline, n, |it| it.sample_coded(n, shard))?)
}

#[pyfunction]
pub(super) fn read_coded<'py>(
    py: Python<'py>,
    buffer: &PyBuffer,
    ids: Option<&Object<'py>>,
    shard: u16,
) -> PyResult<CodedRows<'py>> {
    let loans = Loans::new();
    let ids = ids.map(|ids| loans.value(ids, "ids")).transpose()?;
    let ids = ids.as_ref().map(flat_ids).transpose()?;
    coded_rows(py, py.detach(|| buffer.0.read_coded(ids.as_deref(), shard))?)
}

pub(super) fn coded_rows(py: Python<'_>, mut batch: Batch) -> PyResult<CodedRows<'_>> {
    let to_array = |frames| super::array::from_column(numpy::dtype::<u8>(py), frames, false);
    let frames = batch.remove(FRAMES_KEY).map(to_array).transpose()?;
    Ok((to_python(py, batch)?, frames))
}

/// The compressed columns that `numbers` stand for, from the `frames` of each shard.
#[pyfunction]
pub(super) fn decode_frames<'py>(
    schema: &str,
    numbers: &Object<'py>,
    frames: HashMap<u32, Object<'py>>,
) -> PyResult<Object<'py>> {
    let (py, loans, schema) = (numbers.py(), Loans::new(), Schema::from_json(schema.as_bytes())?);
    let leaves = flatten(numbers, "numbers")?;
    let numbers = leaves.iter().map(|(key, it)| Ok((&**key, loans.value(it, key)?)));
    let numbers = Record(numbers.collect::<Result<_>>()?);
    let frames = frames.iter().map(|(&shard, it)| Ok((shard, loans.value(it, "frames")?)));
    let frames = frames.collect::<Result<Vec<_>>>()?;
    let shards = frames.iter().map(|(shard, it)| Ok((*shard, CodedFrames::new(&it.bytes)?)));
    let shards = shards.collect::<Result<_>>()?;
    to_python(py, py.detach(|| crate::sample::decode_frames(&schema, &numbers, &shards))?)
}

#[pyfunction]
pub(super) fn draw_from_groups(
    labels: &Object<'_>,
    masses: Option<&Object<'_>>,
    unit: (Option<usize>, usize),
    draw: (usize, bool, u64),
) -> Result<Vec<(Vec<usize>, f64)>> {
    let loans = Loans::new();
    let (labels, masses) =
        (loans.value(labels, "labels")?, masses.map(|it| loans.value(it, "masses")));
    let masses: Option<Vec<_>> = masses.transpose()?.map(|it| it.floats().collect());
    crate::sample::draw_from_groups(&flat_ids(&labels)?, masses.as_deref(), unit, draw)
}

/// `burn_in` has the steps before an item's first, and the length of an item if that is fixed.
#[pyfunction]
pub(super) fn checked_priorities<'py>(
    ids: &Object<'py>,
    values: &Object<'py>,
    burn_in: Option<(usize, Option<usize>)>,
) -> PyResult<Object<'py>> {
    let (py, loans) = (ids.py(), Loans::new());
    let burn_in = burn_in.map(|(steps, item_length)| BurnIn { steps, item_length });
    let (ids, values) = (loans.value(ids, "ids")?, loans.value(values, "priority")?);
    let (ids, values) = crate::sample::checked_priorities(burn_in, &ids, &values)?;
    let columns = [("id".into(), Column::new(&ids)?), ("priority".into(), Column::new(&values)?)];
    to_python(py, Batch { columns: columns.into_iter().collect() })
}

/// `os.pidfd_open`, which a Python that was built against old kernel headers lacks.
#[pyfunction]
pub(super) fn pidfd_open(pid: i32) -> std::io::Result<i32> {
    let pid = Pid::from_raw(pid).ok_or(std::io::ErrorKind::InvalidInput)?;
    Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty())?.into_raw_fd())
}
