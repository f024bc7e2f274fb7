//! Any series of calls leaves a buffer with what a plain list would hold.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stepring::{
    Batch, Buffer, DType, Error, Field, Fifo, Location, Pad, Record, Result, Schema, Step, Uniform,
};

use crate::NOW;

#[derive(Clone, Debug)]
enum Call {
    Reset,
    Step {
        ends: bool,
    },
    BadStep,
    NewWriter,
    Clear,
    /// Of the step so many before the newest, which may be gone.
    Rewrite(usize),
}

#[derive(Clone, Debug, PartialEq)]
struct Transition {
    id: i64,
    obs: Vec<i32>,
    next_obs: Vec<i32>,
    terminated: bool,
    note: i32,
}

/// Every step ever written, each with the oldest row that it needs.
#[derive(Default)]
struct List {
    steps: Vec<(usize, Transition)>,
    cleared: usize,
    rows: usize,
    /// The observations of the open episode.
    episode: Vec<i32>,
}

impl List {
    fn stack(&self, frames: usize, pad: Pad) -> Vec<i32> {
        let padding = if pad == Pad::Zero { 0 } else { self.episode[0] };
        let padded = [vec![padding; frames], self.episode.clone()].concat();
        padded[padded.len() - frames..].to_vec()
    }

    fn held(&self, capacity: usize) -> Vec<Transition> {
        let kept = self.steps[self.cleared..].iter().filter(|(row, _)| row + capacity >= self.rows);
        kept.map(|(_, step)| step.clone()).collect()
    }
}

fn transitions(batch: &Batch) -> Result<Vec<Transition>> {
    let frames = |key, at| -> Result<_> {
        Ok(batch.view::<i32>(key)?.index_axis(ndarray::Axis(0), at).iter().copied().collect())
    };
    let transition = |at| {
        Ok(Transition {
            id: batch.ids()?[at],
            obs: frames("obs", at)?,
            next_obs: frames("next_obs", at)?,
            terminated: batch.view::<bool>("terminated")?[at],
            note: batch.view::<i32>("note")?[at],
        })
    };
    (0..batch.len()).map(transition).collect()
}

fn compare(capacity: usize, frames: usize, pad: Pad, calls: &[Call]) -> Result<()> {
    let number = Field::scalar(DType::I32);
    let obs = if frames > 1 { number.clone().stacked(frames, pad) } else { number.clone() };
    let schema =
        Schema::new([("obs", obs), ("action", number.clone()), ("note", number.mutable())])?;
    let buffer = Buffer::options(&schema, capacity).create(Location::Temporary)?;
    let (mut writer, mut list) = (buffer.writer(NOW)?, List::default());
    let mut everything = buffer.sampler().order(Uniform::new().replace(false)).seed(0).build()?;
    for (fresh, call) in (1..).zip(calls) {
        match *call {
            Call::Reset => {
                writer.reset(fresh)?;
                list.episode = vec![fresh];
            }
            Call::Step { ends } => {
                let written = writer.step(Step::new(0, fresh, 0, ends, false));
                if list.episode.is_empty() {
                    assert!(matches!(written, Err(Error::Episode(_))));
                    continue;
                }
                list.rows += 1 + usize::from(list.episode.len() == 1);
                let (obs, oldest) =
                    (list.stack(frames, pad), list.rows - 1 - list.episode.len().min(frames));
                list.episode.push(fresh);
                let next_obs = list.stack(frames, pad);
                list.steps.push((
                    oldest,
                    Transition { id: written?, obs, next_obs, terminated: ends, note: 0 },
                ));
                list.episode.retain(|_| !ends);
            }
            Call::BadStep => {
                assert!(matches!(
                    writer.step(Step::new(0.5, fresh, 0, false, false)),
                    Err(Error::Schema(_))
                ));
                list.episode.clear();
            }
            Call::NewWriter => {
                writer.close()?;
                writer = buffer.writer(NOW)?;
                list.episode.clear();
            }
            Call::Clear => {
                buffer.clear();
                list.cleared = list.steps.len();
            }
            Call::Rewrite(back) => {
                let is_held = back < list.held(capacity).len();
                let Some((_, step)) = list.steps.iter_mut().nth_back(back) else { continue };
                assert_eq!(buffer.update(step.id, Record::new().with("note", fresh))?, [is_held]);
                assert_eq!(matches!(buffer.get(&[step.id]), Err(Error::Gone(_))), !is_held);
                step.note = fresh;
            }
        }
        let held = list.held(capacity);
        assert_eq!(transitions(&buffer.read()?)?, held);
        assert_eq!((buffer.len(), buffer.steps_written()), (held.len(), list.steps.len() as u64));
        let mut drawn = transitions(&everything.sample(held.len())?)?;
        drawn.sort_by_key(|step| step.id);
        assert_eq!(drawn, held);
        assert!(matches!(everything.sample(held.len() + 1), Err(Error::NotEnoughData(_))));
    }
    let held = list.held(capacity);
    let queued = buffer.sampler().order(Fifo::new()).build()?.sample(held.len())?;
    assert_eq!(transitions(&queued)?, held);
    assert_eq!(
        list.steps.iter().map(|it| it.1.id).collect::<BTreeSet<_>>().len(),
        list.steps.len()
    );
    Ok(())
}

fn call() -> impl Strategy<Value = Call> {
    prop_oneof![
        8 => Just(Call::Reset),
        30 => prop::bool::weighted(0.1).prop_map(|ends| Call::Step { ends }),
        1 => Just(Call::BadStep),
        1 => Just(Call::NewWriter),
        1 => Just(Call::Clear),
        4 => (0..12_usize).prop_map(Call::Rewrite),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_buffer_holds_what_a_list_would(
        capacity in 5..20_usize,
        frames in 1..5_usize,
        pad in prop::sample::select(&[Pad::Repeat, Pad::Zero]),
        calls in prop::collection::vec(call(), 0..300),
    ) {
        compare(capacity, frames, pad, &calls).unwrap();
    }
}
