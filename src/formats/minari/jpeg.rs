//! The images of Minari and ALOHA: one JPEG file in each row.

use std::ops::Range;

use crate::dataset::{Array, ArrayKind, ArraySource};
use crate::schema::Picture;
use crate::values::codec::jpeg;
use crate::{Column, DType, Error, Result};

/// How Pillow and OpenCV start a file. An observation of raw bytes could begin with just the first two.
const SIGNATURE: &[u8] = b"\xff\xd8\xff\xe0\x00\x10JFIF\0";
/// No byte of a Huffman-coded JPEG file stands for more bytes of pixels.
const EXPANSION: usize = 1024;

struct JpegFrames {
    /// It has plain rows if the files happen to be equally long.
    files: Array,
    /// Rows, height, width, and 3 if in colour.
    shape: Vec<usize>,
    picture: Picture,
    /// Whether the channels are given in reverse.
    is_reversed: bool,
}

/// The frames in `files` if it holds JPEG files, and else the array as it is.
pub(crate) fn decoded(files: Array, is_reversed: bool) -> Result<Array> {
    let may_be = matches!(
        (files.kind(), files.shape()),
        (ArrayKind::Blobs, [(1..)]) | (ArrayKind::Fixed(DType::U8), [(1..), _])
    );
    let first = if may_be { file(&files, 0)? } else { Vec::new() };
    if !first.starts_with(SIGNATURE) {
        return Ok(files);
    }
    let picture = picture_in(&first).ok_or_else(|| damaged(&files, 0))?;
    let mut shape = vec![files.rows(), picture.height, picture.width];
    shape.extend((picture.channels > 1).then_some(picture.channels));
    Ok(Box::new(JpegFrames { files, shape, picture, is_reversed }))
}

impl ArraySource for JpegFrames {
    fn label(&self) -> String {
        self.files.label()
    }

    fn kind(&self) -> ArrayKind {
        ArrayKind::Fixed(DType::U8)
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        let mut frames = Column::unfilled(DType::U8, &[&[rows.len()], &self.shape[1..]].concat())?;
        for (at, row) in rows.enumerate() {
            jpeg::decode(self.picture, &file(&self.files, row)?, frames.row_mut(at))
                .map_err(|_| damaged(&self.files, row))?;
        }
        if self.is_reversed {
            frames.bytes_mut().chunks_exact_mut(self.picture.channels).for_each(<[u8]>::reverse);
        }
        Ok(frames)
    }
}

fn file(files: &Array, row: usize) -> Result<Vec<u8>> {
    if files.kind() != ArrayKind::Blobs {
        return Ok(files.read(row..row + 1)?.bytes().to_vec());
    }
    let mut file = Vec::new();
    files.for_each_string(row..row + 1, &mut |bytes| {
        file.extend_from_slice(bytes);
        Ok(())
    })?;
    Ok(file)
}

fn damaged(files: &Array, row: usize) -> Error {
    files.error(format_args!("has a damaged JPEG frame, or one of another size, in row {row}"))
}

fn picture_in(file: &[u8]) -> Option<Picture> {
    jpeg::picture_in(file).filter(|&Picture { height, width, channels, .. }| {
        matches!(channels, 1 | 3)
            && (1..=file.len() * EXPANSION).contains(&(height * width * channels))
    })
}
