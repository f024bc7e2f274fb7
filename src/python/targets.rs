//! What learners compute from a batch: returns, advantages, and rewards in hindsight.

use std::any::Any;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::Object;
use super::array::{self, Loans};
use super::batch::flatten;
use super::exit::argument;
use crate::sample::GoalFunction;
use crate::schema::top_key;
use crate::{Column, Error, Hindsight, Record, Result};

fn to_array(py: Python<'_>, column: Column) -> PyResult<Object<'_>> {
    super::varying::from_column(array::descr(py, column.dtype())?, column, true)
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
    #[pyo3(from_py_with = argument)] gamma: f64,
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
    #[pyo3(from_py_with = argument)] gamma: f64,
    #[pyo3(from_py_with = argument)] lambda: f64,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (advantages, returns) = with_steps(batch, |steps, loans| {
        let values = loans.value(values, "values")?;
        crate::gae(steps, values, loans.value(next_values, "next_values")?, gamma, lambda)
    })?;
    Ok((to_array(batch.py(), advantages)?, to_array(batch.py(), returns)?))
}

/// A function of goals, written in Python. It gets copies, which it may keep or change.
struct PythonFunction {
    function: Py<PyAny>,
    name: &'static str,
}

impl GoalFunction for PythonFunction {
    fn answer(&self, achieved: &Column, desired: &Column) -> Result<Column> {
        let call = |py: Python<'_>| {
            let goals =
                (to_array(py, Column::new(achieved)?)?, to_array(py, Column::new(desired)?)?);
            Column::new(Loans::new().value(&self.function.bind(py).call1(goals)?, self.name)?)
        };
        Python::try_attach(call).unwrap_or(Err(Error::Interrupted))
    }
}

pub(super) fn hindsight(reward: Py<PyAny>, terminated: Option<Py<PyAny>>) -> Hindsight {
    let wrap =
        |function, name| -> Arc<dyn GoalFunction> { Arc::new(PythonFunction { function, name }) };
    let mut hindsight = Hindsight::with_reward(wrap(reward, "reward"));
    hindsight.terminated = terminated.map(|function| wrap(function, "terminated"));
    hindsight
}

/// Shows the garbage collector these functions, which may refer back to their sampler.
pub(super) fn visit_functions(
    hindsight: &Hindsight,
    visit: &PyVisit<'_>,
) -> Result<(), PyTraverseError> {
    let functions = std::iter::once(&hindsight.reward).chain(&hindsight.terminated);
    (functions.filter_map(|it| (&**it as &dyn Any).downcast_ref::<PythonFunction>()))
        .try_for_each(|it| visit.call(&it.function))
}
