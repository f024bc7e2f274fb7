//! Whole episodes from Rust. tests/python has their many cases.

use std::time::Duration;

use stepring::{Buffer, DType, Epochs, Field, Location, Record, Result, Schema, Step};

#[test]
fn demonstrations_are_added_listed_described_and_dealt_out() -> Result<()> {
    let number = Field::scalar(DType::I32);
    let flag = Field::scalar(DType::Bool);
    let schema = Schema::exactly([("obs", number.clone()), ("action", number), ("good", flag)])?;
    let buffer = Buffer::options(&schema, 100).create(Location::Temporary)?;
    let mut writer = buffer.writer(Duration::ZERO)?;
    let steps = Record::new().with("obs", &[1, 2, 3, 4, 5]).with("action", &[0, 0, 0, 0]);
    let ids = writer.add_episode(steps.with("good", &[true; 4]).with("terminated", true))?;
    writer.reset(10)?;
    writer.step(Step::new(0, 11, 0.5, false, false).extra("good", true))?;

    let episodes = buffer.episodes()?;
    assert_eq!(episodes.column("length")?.as_slice::<i64>()?, [4, 1]);
    assert_eq!(episodes.column("whole")?.as_slice::<bool>()?, [true, false]);
    assert!(!episodes.contains("total_reward"));
    assert_eq!(buffer.episode(ids[2])?.ids()?, ids);
    assert_eq!(buffer.episode_fields(ids[2], ["obs"])?, buffer.get_fields(&ids, ["obs"])?);

    assert_eq!(buffer.disable(&ids[..3])? - buffer.enable(ids[2])?, 2);
    assert_eq!(buffer.is_enabled(&ids)?, [false, false, true, true]);
    assert_eq!(buffer.describe(Some(&["obs"]), Some(&ids))?["obs"].mean, [3.5]);

    for rank in 0..2 {
        let order = Epochs::new().shuffle(false).share(rank, 2);
        let options = buffer.sampler().order(order).episodes([ids[0]]).where_key("good");
        let mut sampler = options.build()?;
        assert_eq!(sampler.batches_per_epoch(8)?, 1);
        assert_eq!(sampler.sample(8)?.ids()?, [ids[2 + rank]]);
    }
    Ok(())
}
