//! Mixes, hindsight and returns from Rust. tests/python has their many cases.

use std::time::Duration;

use stepring::{
    Buffer, Column, DType, Error, Field, Fifo, Goals, Hindsight, Location, Mix, Prioritized,
    Record, Result, Schema, Step, discounted_returns,
};

const NOW: Duration = Duration::ZERO;

/// One episode that achieves the goals 1 to `steps`, and never its own.
fn walk(steps: i32) -> Result<Buffer> {
    let goal = Field::scalar(DType::I32);
    let keys = ["obs/achieved_goal", "obs/desired_goal", "action"];
    let schema = Schema::new(keys.map(|key| (key, goal.clone())))?;
    let buffer = Buffer::options(&schema, 100).create(Location::Temporary)?;
    let obs = |at: i32| Record::new().with("achieved_goal", at).with("desired_goal", -1);
    let mut writer = buffer.writer(NOW)?;
    writer.reset(obs(0))?;
    for at in 1..=steps {
        writer.step(Step::new(0, obs(at), -1.0, at == steps, false))?;
    }
    Ok(buffer)
}

#[test]
fn a_mix_interleaves_routes_priorities_and_loses_nothing_to_a_failure() -> Result<()> {
    let (long, short) = (walk(20)?, walk(3)?);
    let queue = short.sampler().order(Fifo::new()).build()?;
    let replay = long.sampler().order(Prioritized::default()).build()?;
    let mut mix = Mix::new(vec![queue, replay], Some(&[1.0, 2.0]))?;
    assert!(matches!(mix.sample(12), Err(Error::NotEnoughData(_))));

    let batch = mix.sample(9)?;
    assert_eq!(batch.column("source")?.as_slice::<i64>()?, [1, 0, 1, 1, 0, 1, 1, 0, 1]);
    assert_eq!(mix.update_priorities(batch.ids()?, 5.0, batch.column("source")?)?, 9);
    assert!(short.read()?.view::<f32>("priority")?.iter().all(|&priority| priority > 4.9));
    Ok(())
}

#[test]
fn hindsight_rewards_the_step_that_reaches_the_final_goal() -> Result<()> {
    let hindsight = Hindsight::new(|achieved, desired| {
        let hits = &achieved.view::<i32>()? - &desired.view::<i32>()?;
        Column::new(&hits.mapv(|distance| distance == 0))
    });
    let buffer = walk(3)?;
    let hindsight = hindsight.goals(Goals::Final).k(f64::INFINITY);
    let batch = buffer.sampler().order(Fifo::new()).hindsight(hindsight).build()?.sample(3)?;
    assert_eq!(batch.column("next_obs/desired_goal")?.as_slice::<i32>()?, [3, 3, 3]);
    assert_eq!(batch.column("reward")?.as_slice::<f32>()?, [0.0, 0.0, 1.0]);

    let stored = discounted_returns(&buffer.read()?, 0.5, None)?;
    assert_eq!(stored.as_slice::<f32>()?, [-1.75, -1.5, -1.0]);
    Ok(())
}

#[test]
fn a_shortage_has_its_facts_and_counts_the_steps_only_when_shown() -> Result<()> {
    let buffer = walk(3)?;
    let mut sampler = buffer.sampler().order(Fifo::new()).build()?;
    let Err(Error::NotEnoughData(shortage)) = sampler.sample(5) else { panic!("3 are too few") };
    assert_eq!((shortage.wanted, shortage.available), (5, 3));
    assert!(shortage.to_string().contains("among 3 steps held"), "{shortage}");
    buffer.clear();
    assert!(shortage.to_string().contains("among 0 steps held"), "{shortage}");
    Ok(())
}
