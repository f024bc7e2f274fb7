//! Keys that come from neighbouring steps.

use stepring::{
    Buffer, DType, Field, Fifo, Location, Pad, Result, Schema, Sequences, Step, Unit, Windows,
};

use crate::NOW;

/// One episode, in which step `t` goes from `t` to `t + 1` with the action `t + 10`.
fn draw(unit: impl Into<Unit>) -> Result<stepring::Batch> {
    let fields = [("obs", DType::I64), ("action", DType::I64), ("reward", DType::F32)];
    let schema = Schema::new(fields.map(|(key, dtype)| (key, Field::scalar(dtype))))?;
    let buffer = Buffer::options(&schema, 10).create(Location::Temporary)?;
    let mut writer = buffer.writer(NOW)?;
    writer.reset(0)?;
    for t in 0..3_i64 {
        writer.step(Step::new(t + 10, t + 1, 1.0, t == 2, false))?;
    }
    buffer.sampler().unit(unit).order(Fifo::new().partial(true)).build()?.sample(9)
}

#[test]
fn a_window_is_padded_as_it_asks() -> Result<()> {
    let chunks = Windows::new().offsets("action", 0..2);
    let repeated = draw(chunks.clone())?;
    assert_eq!(repeated.column("action")?.as_slice::<i64>()?, [10, 11, 11, 12, 12, 12]);
    assert_eq!(repeated.column("mask/action")?.as_slice::<bool>()?[4..], [true, false]);
    assert_eq!(draw(chunks.clone().pad(Pad::Zero))?.column("action")?.as_slice::<i64>()?[5], 0);
    assert_eq!(draw(chunks.pad(None))?.len(), 2);
    Ok(())
}

#[test]
fn a_sequence_has_previous_actions_and_returns() -> Result<()> {
    let batch = draw(Sequences::new(2).previous(["action"]).n_step(2).gamma(0.5))?;
    assert_eq!(batch.column("previous/action")?.as_slice::<i64>()?, [0, 10, 10, 11]);
    assert_eq!(batch.column("reward")?.as_slice::<f32>()?, [1.5, 1.5, 1.5, 1.0]);
    Ok(())
}
