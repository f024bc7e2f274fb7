//! Collector processes play CartPole, a learner process attaches by name and does Q-learning from
//! the buffer, and this one dumps the buffer to HDF5 as they go.
//!
//!     cargo run -p cartpole [FOLDER [BATCHES]]

use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, process, thread};

use rand::RngExt;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use stepring::{
    Buffer, DType, Error, FOREVER, Field, RateLimit, Record, Schema, Snapshotter, Step, Transitions,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type State = [f32; 4];

const COLLECTORS: usize = 3;
const BATCH: usize = 256;
const BATCHES: usize = 4_000;
const SAMPLES_PER_STEP: usize = 8;
const MAX_STEPS: usize = 500;

fn main() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--collect", name] => as_child(|| collect(name)),
        ["--learn", name, batches] => as_child(|| learn(name, batches.parse()?)),
        [] => {
            supervise(&format!("{}/cartpole-{}", env::temp_dir().display(), process::id()), BATCHES)
        }
        [folder] if !folder.starts_with('-') => supervise(folder, BATCHES),
        [folder, batches] => supervise(folder, batches.parse()?),
        _ => Err("usage: cartpole [FOLDER [BATCHES]]".into()),
    }
}

/// Makes the buffers, starts the other processes, and reports until the learner is done.
fn supervise(folder: &str, batches: usize) -> Result {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let mut run = Run { name: format!("cartpole-{}", process::id()), children: Vec::new() };
    let schema =
        Schema::new([("obs", Field::new([4], DType::F32)), ("action", Field::scalar(DType::U8))])?;
    let buffer =
        Buffer::options(&schema, 120_000).lanes(COLLECTORS).owned(true).create(&*run.name)?;
    let weights = Schema::table([("weights", Field::new([WEIGHTS], DType::F32))])?;
    let _policy = Buffer::options(&weights, 1).owned(true).create(&*policy_of(&run.name))?;

    let steps = (batches * BATCH / SAMPLES_PER_STEP) as u64;
    let snapshotter = Snapshotter::options().every_steps(1 + steps / 5).start(&buffer, folder)?;
    println!("{COLLECTORS} collectors and a learner share the buffer {:?}", run.name);
    run.spawn("--learn", &[batches.to_string()])?;
    (0..COLLECTORS).try_for_each(|_| run.spawn("--collect", &[]))?;

    // Reports come ever more rarely, since most of the rise is early.
    let (mut report_at, mut ended) = (1_000, None);
    while ended.is_none() && !stop.load(Relaxed) {
        thread::sleep(Duration::from_millis(2));
        ended = run.children.iter_mut().find_map(|child| child.try_wait().ok()?);
        let stats = buffer.stats()?;
        if let Some(mean) = stats.mean_return
            && (stats.steps_written >= report_at || ended.is_some())
        {
            println!("{:>9} steps   mean return {mean:5.1}", stats.steps_written);
            report_at = 2 * stats.steps_written;
        }
    }
    drop(run);
    let last = snapshotter.finish()?;
    println!("the dumps are in {folder}; the newest is {}", last.display());
    match ended {
        Some(status) if !status.success() && !stop.load(Relaxed) => {
            Err(format!("a child ended with {status}").into())
        }
        _ => Ok(()),
    }
}

/// The processes of a run, which end when this is dropped.
struct Run {
    name: String,
    children: Vec<Child>,
}

impl Run {
    fn spawn(&mut self, role: &str, arguments: &[String]) -> Result {
        let mut command = Command::new(env::current_exe()?);
        command.args([role, &self.name]).args(arguments);
        self.children.push(command.spawn()?);
        Ok(())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // A writer may be killed at any moment: its rows stay whole. The learner goes last, or
        // the collectors would run free of its rate limit.
        for child in self.children.iter_mut().rev() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Runs `role`. The parent owns the buffers, so they end when it does, even if it is killed.
fn as_child(role: impl FnOnce() -> Result) -> Result {
    match role() {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Closed(_))) => Ok(()),
        outcome => outcome,
    }
}

/// The table through which the learner's weights reach the collectors.
fn policy_of(name: &str) -> String {
    format!("{name}-policy")
}

fn collect(name: &str) -> Result {
    let mut writer = Buffer::attach(name)?.writer(FOREVER)?;
    let mut policies = Buffer::attach(&*policy_of(name))?.sampler().build()?;
    let (mut policy, mut rng) = (stepring::Batch::new(), rand::rng());
    loop {
        policies.sample_into(1, &mut policy, FOREVER)?;
        let weights = policy.column("weights")?.as_slice()?;
        let mut state: State = std::array::from_fn(|_| rng.random_range(-0.05..0.05));
        writer.reset(&state)?;
        for step in 1..=MAX_STEPS {
            let [left, right] = q_values(weights, &tiles(&state));
            let explores = left == right || rng.random_bool(0.05);
            let pushes_right = if explores { rng.random() } else { right > left };
            let fell = advance(&mut state, pushes_right);
            writer.step(Step::new(pushes_right, &state, 1.0, fell, step == MAX_STEPS))?;
            if fell {
                break;
            }
        }
    }
}

fn learn(name: &str, batches: usize) -> Result {
    let mut sampler = (Buffer::attach(name)?.sampler())
        .unit(Transitions::new().n_step(5).gamma(0.99))
        .rate_limit(RateLimit::new(SAMPLES_PER_STEP as f64, 16.0 * BATCH as f64))
        .build()?;
    let mut publisher = Buffer::attach(&*policy_of(name))?.writer(FOREVER)?;
    let mut weights = vec![0.0_f32; WEIGHTS];
    publisher.add(Record::new().with("weights", &weights))?;
    for (done, batch) in sampler.batches(BATCH, FOREVER).take(batches).enumerate() {
        let batch = batch?;
        let floats = |key| batch.column(key)?.as_slice::<f32>();
        let (obs, next_obs) = (floats("obs")?.as_chunks().0, floats("next_obs")?.as_chunks().0);
        let (reward, discount) = (floats("reward")?, floats("discount")?);
        for (at, &action) in batch.column("action")?.as_slice::<u8>()?.iter().enumerate() {
            let [left, right] = q_values(&weights, &tiles(&next_obs[at]));
            let (tiles, action) = (tiles(&obs[at]), usize::from(action));
            let target = reward[at] + discount[at] * left.max(right);
            let change = 0.1 * (target - q_values(&weights, &tiles)[action]) / TILINGS as f32;
            tiles.iter().for_each(|tile| weights[tile + action] += change);
        }
        if done % 8 == 0 {
            publisher.add(Record::new().with("weights", &weights))?;
        }
    }
    Ok(())
}

// Q is linear in tiles: a few coarse grids over the states, each shifted against the others.
const TILINGS: usize = 8;
const BINS: usize = 7;
const WEIGHTS: usize = 2 * TILINGS * BINS.pow(4);
const BOUNDS: State = [2.4, 2.5, 0.21, 2.5];

/// For each grid, where the two weights of the cell that holds `state` are.
fn tiles(state: &State) -> [usize; TILINGS] {
    std::array::from_fn(|tiling| {
        2 * (0..4).fold(tiling, |cell, axis| {
            let place = (state[axis] / BOUNDS[axis] + 1.0) / 2.0 * (BINS - 1) as f32;
            let shift = (tiling * (2 * axis + 1) % TILINGS) as f32 / TILINGS as f32;
            cell * BINS + ((place + shift) as usize).min(BINS - 1)
        })
    })
}

fn q_values(weights: &[f32], tiles: &[usize]) -> [f32; 2] {
    [0, 1].map(|action| tiles.iter().map(|tile| weights[tile + action]).sum())
}

/// Moves the cart and its pole on by 20 ms, and says whether either has left its bounds.
fn advance(state: &mut State, pushes_right: bool) -> bool {
    let (gravity, mass, pole_mass, half_length) = (9.8, 1.1, 0.1, 0.5);
    let [_, speed, angle, spin] = *state;
    let (sin, cos) = angle.sin_cos();
    let force = if pushes_right { 10.0 } else { -10.0 };
    let push = (force + pole_mass * half_length * spin * spin * sin) / mass;
    let inertia = half_length * (4.0 / 3.0 - pole_mass * cos * cos / mass);
    let turning = (gravity * sin - cos * push) / inertia;
    let rates = [speed, push - pole_mass * half_length * turning * cos / mass, spin, turning];
    state.iter_mut().zip(rates).for_each(|(value, rate)| *value += 0.02 * rate);
    state[0].abs() > 2.4 || state[2].abs() > 12.0_f32.to_radians()
}
