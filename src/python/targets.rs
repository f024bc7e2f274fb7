//! What learners compute from a batch: returns, advantages, and rewards in hindsight.

use pyo3::prelude::*;

use super::array::{self, Loans};
use super::batch::flatten;
use crate::schema::top_key;
use crate::{Column, Error, Hindsight, Record, Result};

type Object<'py> = Bound<'py, PyAny>;

fn to_array(py: Python<'_>, column: Column) -> PyResult<Object<'_>> {
    array::from_column(array::descr(py, column.dtype())?, column, true)
}

/// Runs `compute` on a batch, less the keys that would be costly to fetch from a device for nothing.
fn with_steps<'py, T>(
    batch: &Object<'py>,
    compute: impl for<'a> FnOnce(Record<'a>, &'a Loans<'py>) -> Result<T>,
) -> Result<T> {
    let (leaves, loans) = (flatten(batch, "the batch")?, Loans::new());
    let wanted = leaves.iter().filter(|(key, _)| crate::batch::STEP_KEYS.contains(&top_key(key)));
    let values = wanted.map(|(key, value)| Ok((&**key, loans.value(value, key)?)));
    compute(Record(values.collect::<Result<_>>()?), &loans)
}

#[pyfunction]
pub(super) fn discounted_returns<'py>(
    batch: &Object<'py>,
    gamma: f64,
    next_values: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let returns = with_steps(batch, |steps, loans| {
        let next_values = next_values.map(|it| loans.value(it, "next_values")).transpose()?;
        crate::discounted_returns(steps, gamma, next_values)
    })?;
    to_array(batch.py(), returns)
}

#[pyfunction]
pub(super) fn gae<'py>(
    batch: &Object<'py>,
    values: &Object<'py>,
    next_values: &Object<'py>,
    gamma: f64,
    lambda: f64,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (advantages, returns) = with_steps(batch, |steps, loans| {
        let values = loans.value(values, "values")?;
        crate::gae(steps, values, loans.value(next_values, "next_values")?, gamma, lambda)
    })?;
    Ok((to_array(batch.py(), advantages)?, to_array(batch.py(), returns)?))
}

/// Hindsight with a Python function for its rewards. That gets copies, which it may keep or change.
pub(super) fn hindsight(reward: Py<PyAny>) -> Hindsight {
    Hindsight::new(move |achieved, desired| {
        let call = |py: Python<'_>| {
            let goals = (to_array(py, achieved.clone())?, to_array(py, desired.clone())?);
            Column::new(Loans::new().value(&reward.bind(py).call1(goals)?, "reward")?)
        };
        Python::try_attach(call).unwrap_or(Err(Error::Interrupted))
    })
}
