//! Text and fields of varying length.

use ndarray::array;
use stepring::{
    Batch, Buffer, Column, DType, Error, Field, Fifo, Location, Record, Result, Schema,
};

use crate::NOW;

fn rows() -> Result<Batch> {
    let mut batch = Batch::new();
    batch.insert("note", Column::from_items(["é", "", "last"])?)?;
    batch.insert("tokens", Column::ragged(&[1, 2, 3], &[0, 2, 2, 3])?)?;
    Ok(batch)
}

fn table() -> Result<Buffer> {
    let fields = [("note", Field::text(4)), ("tokens", Field::scalar(DType::I16).varying(2))];
    Buffer::options(&Schema::table(fields)?, 8).create(Location::Temporary)
}

#[test]
fn batches_of_items_are_picked_and_joined() -> Result<()> {
    let (rows, mut other) = (rows()?, Batch::new());
    other.insert("note", Column::from_items(["new"])?)?;
    let joined = Batch::cat(&[rows.take(&[2, 0])?, other])?;
    assert_eq!(joined.column("tokens")?, &Column::from_items([&[3][..], &[1, 2], &[]])?);
    assert_eq!(joined.column("note")?, &Column::from_items(["last", "é", "new"])?);
    let second = Batch::stack(&[rows, joined])?.take(&[1])?;
    let tokens = second.column("tokens")?;
    assert_eq!((tokens.shape(), tokens.offsets()), (&[1, 3][..], Some(&[0, 1, 3, 3][..])));
    assert_eq!(tokens.item::<i32>(1)?, array![1, 2].into_dyn());
    assert!(tokens.item::<i32>(3).is_err() && tokens.text(0).is_err());
    assert!(Column::ragged(&[1, 2], &[0, 3, 2]).is_err());
    Ok(())
}

#[test]
fn items_are_written_drawn_and_leased() -> Result<()> {
    let buffer = table()?;
    let mut writer = buffer.writer(NOW)?;
    writer.add(Record::new().with("note", "one").with("tokens", &[7_u8]))?;
    writer.extend(&rows()?)?;
    let long = writer.add(Record::new().with("note", "fives").with("tokens", &[7]));
    assert!(matches!(long, Err(Error::Schema(cause)) if cause.contains("note")));
    let batch = buffer.sampler().order(Fifo::new()).build()?.sample(4)?;
    assert_eq!(batch.column("tokens")?, &Column::ragged(&[7_i16, 1, 2, 3], &[0, 1, 3, 3, 4])?);
    assert_eq!(batch.column("note")?.text(3)?, "last");
    let lease = buffer.sampler().order(Fifo::new()).build()?.lease(2, NOW)?;
    let tokens = lease.view::<i16>(1, "tokens")?;
    assert!(tokens.is_view() && tokens == array![1, 2].into_dyn());
    assert_eq!(lease.column(1, "note")?.text(0)?, "é");
    Ok(())
}
