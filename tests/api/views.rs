//! Typed views of batches and leases.

use ndarray::{Array2, array};
use stepring::{
    Batch, Buffer, DType, Error, Field, Fifo, Location, Pad, Record, Result, Schema, Sequences,
    Step,
};

use crate::NOW;

fn images() -> Result<Buffer> {
    let schema = Schema::table([("image", Field::new([2, 3], DType::I16))])?;
    Buffer::options(&schema, 4).create(Location::Temporary)
}

fn image(corner: i16) -> Array2<i16> {
    array![[0, 1, 2], [3, 4, 5]] + corner
}

#[test]
fn a_view_has_the_type_and_the_shape_of_its_field() -> Result<()> {
    let buffer = images()?;
    let transposed = array![[0, 3], [1, 4], [2, 5_i64]];
    buffer.writer(NOW)?.add(Record::new().with("image", &transposed.t()))?;
    let batch = buffer.sample(1)?;
    assert_eq!(batch.view::<i16>("image")?, image(0).insert_axis(ndarray::Axis(0)).into_dyn());
    assert!(matches!(batch.view::<u16>("image"), Err(Error::Schema(_))));
    assert!(matches!(batch.view::<i16>("picture"), Err(Error::Schema(_))));
    Ok(())
}

#[test]
fn a_batch_is_filled_again_in_place() -> Result<()> {
    let (buffer, mut batch) = (images()?, Batch::new());
    let (mut writer, mut queue) =
        (buffer.writer(NOW)?, buffer.sampler().order(Fifo::new()).build()?);
    let mut addresses = Vec::new();
    for corner in 0..3 {
        writer.add(Record::new().with("image", &image(corner)))?;
        queue.sample_into(1, &mut batch, NOW)?;
        assert_eq!(batch.view::<i16>("image")?[[0, 1, 2]], corner + 5);
        addresses.push(batch.column("image")?.bytes().as_ptr());
    }
    assert_eq!(addresses, [addresses[0]; 3]);
    Ok(())
}

#[test]
fn a_lease_points_into_the_buffer_and_holds_its_rows_still() -> Result<()> {
    let buffer = images()?;
    let mut writer = buffer.writer(NOW)?;
    let mut add = |corner| writer.add(Record::new().with("image", &image(corner)));
    add(0)?;
    let lease = buffer.sampler().build()?.lease(2, NOW)?;
    let (view, twin) = (lease.view::<i16>(0, "image")?, lease.view::<i16>(1, "image")?);
    assert!(view.is_view() && view.as_ptr() == twin.as_ptr());
    assert!(matches!((1..1000).map(&mut add).find(Result::is_err), Some(Err(Error::Timeout(_)))));
    assert_eq!(view, image(0).into_dyn());
    assert!(matches!(lease.view::<i16>(2, "image"), Err(Error::Schema(_))));
    assert!(matches!(lease.view::<f32>(0, "image"), Err(Error::Schema(_))));
    drop(lease);
    (1..1000).try_for_each(|corner| add(corner).map(drop))
}

#[test]
fn the_stacks_of_a_leased_sequence_overlap_unless_they_need_padding() -> Result<()> {
    let byte = Field::scalar(DType::U8);
    let schema = Schema::new([("obs", byte.clone().stacked(2, Pad::Zero)), ("action", byte)])?;
    let buffer = Buffer::options(&schema, 10).create(Location::Temporary)?;
    let mut writer = buffer.writer(NOW)?;
    writer.reset(1)?;
    (2..5).try_for_each(|obs| writer.step(Step::new(0, obs, 0, false, false)).map(drop))?;
    let lease =
        buffer.sampler().unit(Sequences::new(2)).order(Fifo::new()).build()?.lease(2, NOW)?;
    let (padded, inner) = (lease.view::<u8>(0, "obs")?, lease.view::<u8>(1, "obs")?);
    assert!(padded.is_owned() && inner.is_view());
    assert_eq!(padded, array![[0, 1], [1, 2]].into_dyn());
    assert_eq!(inner, array![[1, 2], [2, 3]].into_dyn());
    Ok(())
}
