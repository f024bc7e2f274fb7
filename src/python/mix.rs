//! The native half of `stepring.Mix`.

use parking_lot::MappedMutexGuard;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::Object;
use super::array::Loans;
use super::batch::BatchKeys;
use super::batches::{BatchSource, PyBatches};

use super::exit::argument;
use super::sampler::PySampler;
use super::threads::{Deadline, Shared};
use crate::error::ensure;
use crate::sample::{MixDraw, MixShares, PriorityUpdater, route};
use crate::{DType, Result};

#[pyclass(name = "Mix", frozen, module = "stepring._core")]
pub(super) struct PyMix {
    samplers: Vec<Py<PySampler>>,
    shares: Shared<MixShares>,
    feedbacks: Vec<PriorityUpdater>,
    pub layout: BatchKeys,
}

/// Locks by rising address, so that mixes which share samplers never wait for each other for ever.
fn lock_all<'a>(
    py: Python<'_>,
    samplers: &'a [Py<PySampler>],
    deadline: Deadline,
) -> Result<Vec<MappedMutexGuard<'a, crate::Sampler>>> {
    let mut turns: Vec<_> = samplers.iter().enumerate().collect();
    turns.sort_by_key(|(_, sampler)| sampler.as_ptr());
    ensure!(
        turns.windows(2).all(|pair| !pair[0].1.is(pair[1].1)),
        Schema,
        "a sampler is in the mix twice; give it once, with a larger weight"
    );
    let lock = |at: usize| Ok((at, samplers[at].get().sampler.lock_by(py, deadline)?));
    let mut locked = turns.into_iter().map(|(at, _)| lock(at)).collect::<Result<Vec<_>>>()?;
    locked.sort_by_key(|&(at, _)| at);
    Ok(locked.into_iter().map(|(_, guard)| guard).collect())
}

fn read_weights(weights: &Object<'_>) -> Result<Option<Vec<f64>>> {
    let loans = Loans::new();
    let weights = (!weights.is_none()).then(|| loans.value(weights, "weights")).transpose()?;
    Ok(weights.map(|weights| weights.floats().collect()))
}

impl PyMix {
    /// Runs `work` with every sampler locked, and without the GIL if it draws `n` large items.
    pub fn locked<T: Send>(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        n: usize,
        work: impl FnOnce(&mut MixDraw<'_>) -> Result<T> + Send,
    ) -> Result<T> {
        let shares = &mut *self.shares.lock_by(py, deadline)?;
        let mut locked = lock_all(py, &self.samplers, deadline)?;
        let mut mix = MixDraw { shares, samplers: locked.iter_mut().map(|it| &mut **it).collect() };
        self.samplers[0].get().run_draw(py, n, || work(&mut mix))
    }
}

#[pymethods]
impl PyMix {
    #[new]
    fn new(
        py: Python<'_>,
        samplers: Vec<Py<PySampler>>,
        weights: &Object<'_>,
        fill_up: bool,
    ) -> Result<Self> {
        let weights = read_weights(weights)?;
        let locked = lock_all(py, &samplers, Deadline::NEVER)?;
        let mut shares =
            MixShares::new(&locked.iter().map(|it| &**it).collect::<Vec<_>>(), weights.as_deref())?;
        drop(locked);
        shares.fills_up = fill_up;
        let columns = shares.columns.iter().map(|(key, dtype)| (&**key, *dtype));
        let layout = BatchKeys::new(py, columns.chain([("source", DType::I64)]))?;
        let feedbacks = shares.feedbacks.clone();
        Ok(Self { samplers, feedbacks, layout, shares: Shared::new("mix", shares) })
    }

    fn batches(
        this: Py<Self>,
        n: &Object<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> Result<PyBatches> {
        PyBatches::new(BatchSource::Mix(this), n, timeout)
    }

    fn weights(&self, py: Python<'_>) -> Result<Option<Vec<f64>>> {
        Ok(self.shares.lock(py)?.weights().map(<[f64]>::to_vec))
    }

    fn set_weights(&self, weights: &Object<'_>) -> Result<()> {
        let (py, weights) = (weights.py(), read_weights(weights)?);
        self.shares.lock(py)?.set_weights(weights.as_deref())
    }

    fn state(&self, py: Python<'_>) -> Result<String> {
        let state = self.locked(py, Deadline::NEVER, 0, |mix| Ok(mix.state()))?;
        Ok(serde_json::to_string(&state).expect("numbers always serialise"))
    }

    fn set_state(&self, py: Python<'_>, json: &str) -> Result<()> {
        let state = serde_json::from_str(json).map_err(|error| {
            let cause = error.to_string();
            crate::Error::Schema(format!(
                "this is no state_dict of a mix: {}",
                cause.escape_debug()
            ))
        })?;
        self.locked(py, Deadline::NEVER, 0, |mix| mix.set_state(state))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.samplers.iter().try_for_each(|sampler| visit.call(sampler))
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
