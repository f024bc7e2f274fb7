//! Whatever is drawn while threads collect CartPole obeys CartPole's physics, bit for bit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ndarray::{Array2, aview2};
use rand::prelude::*;
use rand_xoshiro::Xoshiro256PlusPlus;
use stepring::{
    Autoreset, Buffer, DType, Envs, Field, Location, Prioritized, Result, Schema, Sequences, Step,
};

type State = [f64; 4];

const PATIENCE: Duration = Duration::from_secs(60);

/// One step of 20 ms: a pole of 0.1 kg and 1 m on a cart of 1 kg, pushed with 10 N.
fn advance([x, speed, angle, spin]: State, right: bool) -> State {
    let (sin, cos) = angle.sin_cos();
    let push = (if right { 10.0 } else { -10.0 } + 0.05 * spin * spin * sin) / 1.1;
    let torque = (9.8 * sin - cos * push) / (0.5 * (4.0 / 3.0 - 0.1 * cos * cos / 1.1));
    let thrust = push - 0.05 * torque * cos / 1.1;
    [x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * torque]
}

fn has_fallen([x, _, angle, _]: State) -> bool {
    x.abs() > 2.4 || angle.abs() > 12_f64.to_radians()
}

/// Two carts, which start again as a vector environment of this mode would.
fn collect(buffer: &Buffer, mode: Autoreset, stop: &AtomicBool) -> Result<()> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(mode as u64);
    let start =
        |random: &mut Xoshiro256PlusPlus| [(); 4].map(|()| random.random_range(-0.05..0.05));
    let mut writer = buffer.vector_writer(2, mode, PATIENCE)?;
    let mut states = [start(&mut random), start(&mut random)];
    writer.reset(Envs::All, &aview2(&states))?;
    while !stop.load(Relaxed) {
        let actions: [bool; 2] = random.random();
        let reached = [0, 1].map(|env| match has_fallen(states[env]) {
            true => start(&mut random),
            false => advance(states[env], actions[env]),
        });
        let fallen = reached.map(has_fallen);
        let restarts = |state| mode == Autoreset::SameStep && has_fallen(state);
        states = reached.map(|state| if restarts(state) { start(&mut random) } else { state });
        let (obs, last) = (aview2(&states), Array2::from(reached.to_vec()));
        let step = Step::new(&actions, &obs, &[1_f32; 2], &fallen, &[false; 2]);
        writer.step(Envs::All, step.final_obs(&last))?;
    }
    Ok(())
}

/// Gives the number of falls that it saw.
fn learn(buffer: &Buffer) -> Result<usize> {
    let mut sampler =
        buffer.sampler().unit(Sequences::new(4)).order(Prioritized::default()).build()?;
    let mut falls = 0;
    buffer.wait_for(2000, PATIENCE)?;
    for batch in sampler.batches(64, PATIENCE).take(100) {
        let batch = batch?;
        let states = |key| -> Result<&[State]> { Ok(batch.column(key)?.as_slice()?.as_chunks().0) };
        let (obs, next_obs) = (states("obs")?, states("next_obs")?);
        let (actions, ended) =
            (batch.column("action")?.as_slice()?, batch.column("terminated")?.bytes());
        for at in 0..obs.len() {
            let is_true = next_obs[at] == advance(obs[at], actions[at])
                && (ended[at] != 0) == has_fallen(next_obs[at])
                && !has_fallen(obs[at])
                && (at % 4 == 0 || obs[at] == next_obs[at - 1]);
            falls += usize::from(ended[at]);
            if !is_true {
                return Err(stepring::Error::Format(format!(
                    "{:?} to {:?}",
                    obs[at], next_obs[at]
                )));
            }
        }
    }
    Ok(falls)
}

#[test]
fn no_drawn_step_breaks_the_laws_of_motion() -> Result<()> {
    let fields = [("obs", Field::new([4], DType::F64)), ("action", Field::scalar(DType::Bool))];
    let buffer =
        &Buffer::options(&Schema::new(fields)?, 400).lanes(4).create(Location::Temporary)?;
    let stop = &AtomicBool::new(false);
    let falls = std::thread::scope(|scope| {
        for mode in [Autoreset::NextStep, Autoreset::SameStep] {
            scope.spawn(move || collect(buffer, mode, stop).unwrap());
        }
        let falls = learn(buffer);
        stop.store(true, Relaxed);
        falls
    })?;
    let stats = buffer.stats()?;
    assert!(falls > 0 && stats.mean_return == stats.mean_length, "{falls} falls, {stats:?}");
    Ok(())
}
