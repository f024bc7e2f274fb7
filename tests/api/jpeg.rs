//! JPEG files in place of pixels.

use libjpeg_turbo_rs::{PixelFormat, Subsampling, compress};
use stepring::{Buffer, Codec, Column, DType, Error, Field, Location, Record, Result, Schema};

use crate::NOW;

/// An even grey, which JPEG keeps exactly at this quality.
fn file(side: usize, grey: u8) -> Vec<u8> {
    let pixels = vec![grey; side * side];
    compress(&pixels, side, side, PixelFormat::Grayscale, 100, Subsampling::S444).unwrap()
}

#[test]
fn a_field_takes_one_file_or_a_column_of_them() -> Result<()> {
    let camera = Field::new([32, 32], DType::U8).compressed(Codec::Jpeg { quality: 1 });
    let buffer =
        Buffer::options(&Schema::table([("camera", camera)])?, 8).create(Location::Temporary)?;
    let mut writer = buffer.writer(NOW)?;
    writer.add(Record::new().with("camera", &file(32, 11)))?;
    let files = Column::from_items(&[file(32, 22), file(32, 33)])?;
    writer.extend(Record::new().with("camera", &files))?;
    let files = Column::from_items(&[file(32, 44), file(16, 55)])?;
    let refusal = writer.extend(Record::new().with("camera", &files));
    assert!(matches!(refusal, Err(Error::Schema(why)) if why.contains("height 16")));
    let greys = [11, 22, 33].map(|grey| [grey; 32 * 32]).concat();
    assert_eq!(buffer.read()?.column("camera")?.bytes(), greys);
    Ok(())
}
