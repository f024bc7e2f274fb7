//! What the processes do. Each role goes on for as long as `again` says after a turn.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stepring::{
    Batch, Buffer, Episodes, Epochs, Error, Fifo, Host, Lease, Order, Prioritized, RateLimit,
    Record, Result, Sequences, Step, Transitions, Uniform, Unit, Value, with_host,
};

use crate::stage::{LANES, PATIENCE, Score, Stage, microseconds};
use crate::stamps::{self, check, check_lane, is_last, is_stack, step_of, words};
use crate::{archives, queue};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Collector(usize),
    /// Draws every unit in every order.
    Learner,
    /// Draws plain transitions, as fast as it can.
    Sampler,
    Leaser,
    Updater,
    RateLimiter,
    Clearer,
    Flusher,
    Creator,
    Snapshotter,
    Recorder,
    /// Takes batches from a queue.
    Consumer,
    LeasingConsumer,
}

pub type Again<'a> = &'a mut dyn FnMut() -> bool;

/// Samplers and recorders rightly warn of steps that they missed.
struct Silence;

impl Host for Silence {
    fn warn(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

pub fn silently<T>(work: impl FnOnce() -> Result<T>) -> T {
    with_host(Arc::new(Silence), work).unwrap()
}

impl Role {
    pub fn play(self, stage: &Stage, again: Again<'_>) {
        silently(|| self.try_to_play(stage, again));
    }

    fn try_to_play(self, stage: &Stage, again: Again<'_>) -> Result<()> {
        let buffer = &stage.buffer;
        match self {
            Self::Collector(lane) => collect(stage, lane, again),
            Self::Learner => learn(stage, again),
            Self::Sampler => {
                let (mut sampler, mut batch) = (buffer.sampler().build()?, Batch::new());
                repeat(again, || {
                    sampler.sample_into(batch_size(stage), &mut batch, Duration::ZERO)?;
                    stage.add(Score::Checked, check(&batch, 1));
                    Ok(())
                })
            }
            Self::Consumer => queue::consume(stage, false, again),
            Self::LeasingConsumer => queue::consume(stage, true, again),
            Self::Leaser => lease(stage, again),
            Self::Updater => update(stage, again),
            Self::RateLimiter => {
                let mut sampler =
                    buffer.sampler().rate_limit(RateLimit::new(4.0, 500.0)).build()?;
                repeat(again, || count(stage, sampler.sample(256), 1))
            }
            Self::Clearer => repeat(again, || {
                stage.set(Score::Cleared, 1);
                buffer.clear();
                sleep(Duration::from_millis(2));
                Ok(())
            }),
            Self::Snapshotter => repeat(again, || archives::snapshot(stage)),
            Self::Recorder => repeat(again, || archives::record(stage)),
            Self::Flusher => repeat(again, || buffer.flush()),
            Self::Creator => repeat(again, || {
                let path = stage.folder.join("created");
                let options = Buffer::options(buffer.schema(), 100).exist_ok(true);
                options.create(path.as_path())?.writer(Duration::ZERO)?;
                stepring::remove(path)
            }),
        }
    }

    /// Plays so many turns in this process.
    pub fn take_turns(self, stage: &Stage, turns: usize) {
        let mut later = 1..turns;
        self.play(stage, &mut || later.next().is_some());
    }
}

fn repeat(again: Again<'_>, mut turn: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        match turn() {
            Ok(()) => {}
            Err(Error::NotEnoughData(_)) => sleep(Duration::from_micros(100)),
            Err(error) => return Err(error),
        }
        if !again() {
            return Ok(());
        }
    }
}

fn batch_size(stage: &Stage) -> usize {
    (if cfg!(debug_assertions) { 64 } else { 1024 } / stage.width()).max(2)
}

fn count(stage: &Stage, batch: Result<Batch>, n_step: u64) -> Result<()> {
    stage.add(Score::Checked, check(&batch?, n_step));
    Ok(())
}

/// Checks that a lane without a running writer has lost nothing, and gives its steps so far.
pub fn audit(stage: &Stage, lane: usize) -> Result<u64> {
    let written = stage.buffer.stats()?.lanes[lane].steps_written;
    let acknowledged = stage.get(Score::Acknowledged(lane));
    // A writer may have died between a commit and its word of it.
    assert!(matches!(written.wrapping_sub(acknowledged), 0 | 1), "{written} of {acknowledged}");
    let steps = stage.buffer.read_lane(lane)?;
    let held = check_lane(&steps);
    if stage.get(Score::Cleared) == 0 {
        assert_eq!(held.last().unwrap_or(&0), &written);
        // Only the rows that lead into an episode, or serve as frames, hold no step.
        let starts = words(&steps, "action").iter().filter(|&&stamp| step_of(stamp) == 1).count();
        let is_full = held.len() + starts + 2 >= stage.buffer.capacity() / LANES;
        let is_full = is_full || stage.buffer.max_bytes().is_some();
        assert!(is_full || held.len() as u64 == written, "only {held:?} are held");
    }
    Ok(written)
}

/// Whether the collector ends the episode after this step, which the env did not.
fn is_given_up(stamp: u64) -> bool {
    step_of(stamp) == 5 && !is_last(stamp) && (stamp >> 8).is_multiple_of(2)
}

/// A turn is a step.
fn collect(stage: &Stage, lane: usize, again: Again<'_>) -> Result<()> {
    let mut writer = stage.buffer.lane_writer(lane, 10 * PATIENCE)?;
    let first = audit(stage, lane)? + 1;
    stage.set(Score::Acknowledged(lane), first - 1);
    let (mut stamp, mut frame) = (stage.add(Score::Serial, 1) << 40, vec![0; stage.width()]);
    let has_trails = stage.buffer.schema().field("trail").is_some();
    for ordinal in first.. {
        if ordinal == first || is_last(stamp) || is_given_up(stamp) {
            stamp = (stamp | 0xff) + 1;
            frame.fill(stamp);
            writer.reset(&frame)?;
        }
        stamp += 1;
        frame.fill(stamp);
        let step = Step::new(stamp, &frame, step_of(stamp) as f32, is_last(stamp), false);
        let (step, trail) = (step.extra("ordinal", ordinal), stamps::trail(stamp));
        writer.step(if has_trails { step.extra("trail", &trail) } else { step })?;
        stage.set(Score::Acknowledged(lane), ordinal);
        if is_given_up(stamp) {
            writer.end(false)?;
        }
        if ordinal == first {
            stage.set(Score::Resumed(lane), microseconds());
        }
        if !again() {
            break;
        }
    }
    writer.close()
}

/// In so many turns, a learner has drawn each unit in each order and read each lane.
pub const CURRICULUM: usize = 16 + LANES;

fn learn(stage: &Stage, again: Again<'_>) -> Result<()> {
    let units: [(Unit, u64); 4] = [
        (Transitions::new().into(), 1),
        (Transitions::new().n_step(3).gamma(1.0).into(), 3),
        (Sequences::new(3).burn_in(1).pad(true).into(), 1),
        (Episodes::new().into(), 1),
    ];
    let orders: [Order; 4] = [
        Uniform::new().into(),
        Prioritized::default().into(),
        Fifo::new().partial(true).into(),
        Epochs::new().into(),
    ];
    let mut samplers = Vec::new();
    for (unit, n_step) in units {
        for order in orders {
            samplers
                .push((stage.buffer.sampler().unit(unit.clone()).order(order).build()?, n_step));
        }
    }
    let mut turn = stage.get(Score::Serial) as usize;
    repeat(again, || {
        turn = (turn + 1) % CURRICULUM;
        if let Some((sampler, n_step)) = samplers.get_mut(turn) {
            return count(stage, sampler.sample(batch_size(stage)), *n_step);
        }
        let steps = stage.buffer.read_lane(turn - samplers.len())?;
        stage.add(Score::Checked, check_lane(&steps).len() as u64);
        stage.buffer.stats().map(drop)
    })
}

pub fn leased_stamps(lease: &Lease) -> Result<Vec<u64>> {
    let stamps = (0..lease.len()).map(|item| {
        let (obs, stamp) =
            (lease.view::<u64>(item, "obs")?, lease.view::<u64>(item, "action")?.sum());
        assert!(is_stack(obs.as_slice().unwrap(), stamp - 1), "{obs:x} is torn");
        let trail =
            lease.view::<u64>(item, "trail").map(|it| it.iter().copied().collect::<Vec<_>>());
        assert!(!lease.keys().any(|key| key == "trail") || trail? == stamps::trail(stamp));
        Ok(stamp)
    });
    stamps.collect()
}

fn lease(stage: &Stage, again: Again<'_>) -> Result<()> {
    let mut sampler = stage.buffer.sampler().build()?;
    repeat(again, || {
        let lease = sampler.lease(4, Duration::ZERO)?;
        let stamps = leased_stamps(&lease)?;
        sleep(Duration::from_micros(100));
        assert_eq!(leased_stamps(&lease)?, stamps);
        stage.add(Score::Checked, stamps.len() as u64);
        Ok(())
    })
}

fn update(stage: &Stage, again: Again<'_>) -> Result<()> {
    let (buffer, width) = (&stage.buffer, stage.width());
    let mut sampler = buffer.sampler().order(Prioritized::default()).build()?;
    let mut version = stage.add(Score::Serial, 1) * 100;
    repeat(again, || {
        let batch = sampler.sample(8)?;
        version += 1;
        let tags: Vec<_> =
            words(&batch, "action").iter().map(|it| it << 8 | version & 0xff).collect();
        let latents = ndarray::Array2::from_shape_fn((8, width), |(at, _)| tags[at]);
        buffer.update(batch.ids()?, Record::new().with("latent", &latents).with("tag", &tags))?;
        sampler.update_priorities(batch.ids()?, Value::from(version % 50 + 2))?;
        stage.add(Score::Checked, stamps::check(&batch, 1));
        sleep(Duration::from_micros(50));
        Ok(())
    })
}
