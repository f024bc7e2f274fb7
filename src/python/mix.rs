//! The native half of `stepring.Mix`.

use parking_lot::MappedMutexGuard;
use pyo3::prelude::*;

use super::array::Loans;
use super::batch::to_python;
use super::convert::count;
use super::sampler::{Sampler, patiently};
use super::threads::Shared;
use crate::Result;
use crate::error::ensure;
use crate::sample::{Blend, Feedback, route};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "stepring._core")]
pub(super) struct Mix {
    samplers: Vec<Py<Sampler>>,
    blend: Shared<Blend>,
    feedbacks: Vec<Feedback>,
}

/// Locks by rising address, so that mixes which share samplers never wait for each other for ever.
fn lock_all<'a>(
    py: Python<'_>,
    samplers: &'a [Py<Sampler>],
) -> Result<Vec<MappedMutexGuard<'a, crate::Sampler>>> {
    let mut turns: Vec<_> = samplers.iter().enumerate().collect();
    turns.sort_by_key(|(_, sampler)| sampler.as_ptr());
    ensure!(
        turns.windows(2).all(|pair| !pair[0].1.is(pair[1].1)),
        Schema,
        "a sampler is in the mix twice; give it once, with a larger weight"
    );
    let locked = turns.into_iter().map(|(at, sampler)| Ok((at, sampler.get().sampler.lock(py)?)));
    let mut locked = locked.collect::<Result<Vec<_>>>()?;
    locked.sort_by_key(|&(at, _)| at);
    Ok(locked.into_iter().map(|(_, guard)| guard).collect())
}

#[pymethods]
impl Mix {
    #[new]
    fn new(py: Python<'_>, samplers: Vec<Py<Sampler>>, weights: &Object<'_>) -> Result<Self> {
        let loans = Loans::new();
        let weights = (!weights.is_none()).then(|| loans.value(weights, "weights")).transpose()?;
        let weights: Option<Vec<_>> = weights.map(|weights| weights.floats().collect());
        let locked = lock_all(py, &samplers)?;
        let blend =
            Blend::new(&locked.iter().map(|it| &**it).collect::<Vec<_>>(), weights.as_deref())?;
        drop(locked);
        Ok(Self { samplers, feedbacks: blend.feedbacks.clone(), blend: Shared::new("mix", blend) })
    }

    fn sample<'py>(&self, n: &Object<'py>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        let (py, n) = (n.py(), count(n, "n")?);
        let is_large = self.samplers[0].get().is_large(n);
        let batch = patiently(timeout, || {
            let (blend, mut locked) = (&mut *self.blend.lock(py)?, lock_all(py, &self.samplers)?);
            let mut samplers: Vec<_> = locked.iter_mut().map(|guard| &mut **guard).collect();
            let mut draw = || blend.draw(&mut samplers, n);
            if is_large { py.detach(draw) } else { draw() }
        })?;
        to_python(py, batch)
    }

    fn update_priorities<'py>(
        &self,
        ids: &Object<'py>,
        values: &Object<'py>,
        source: &Object<'py>,
    ) -> Result<usize> {
        let loans = Loans::new();
        let (ids, values) = (loans.value(ids, "ids")?, loans.value(values, "priority")?);
        route(&self.feedbacks, &ids, &values, &loans.value(source, "source")?)
    }
}
