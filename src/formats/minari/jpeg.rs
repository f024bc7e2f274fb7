//! Minari's images: one JPEG file in each row.
//!
//! The decoder is a port of libjpeg-turbo, so the pixels are those that Minari gets from Pillow.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libjpeg_turbo_rs::{PixelFormat, decompress_to, probe};

use crate::dataset::{Array, ArrayKind, ArraySource};
use crate::{Column, DType, Error, Result};

/// How Pillow starts a file. An observation of raw bytes could begin with just the first two.
const SIGNATURE: &[u8] = b"\xff\xd8\xff\xe0\x00\x10JFIF\0";
/// No byte of a Huffman-coded JPEG file stands for more bytes of pixels.
const EXPANSION: usize = 1024;

struct JpegFrames {
    /// It has plain rows if the files happen to be equally long.
    files: Array,
    /// Rows, height, width, and 3 if in colour.
    shape: Vec<usize>,
}

/// The frames in `files` if it holds JPEG files, and else the array as it is.
pub(super) fn decoded(files: Array) -> Result<Array> {
    let may_be = matches!(
        (files.kind(), files.shape()),
        (ArrayKind::Blobs, [(1..)]) | (ArrayKind::Fixed(DType::U8), [(1..), _])
    );
    let first = if may_be { file(&files, 0)? } else { Vec::new() };
    if !first.starts_with(SIGNATURE) {
        return Ok(files);
    }
    let shape = [vec![files.rows()], shape_of(&first).ok_or_else(|| damaged(&files, 0))?].concat();
    Ok(Box::new(JpegFrames { files, shape }))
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
        let format = if self.shape.len() == 3 { PixelFormat::Grayscale } else { PixelFormat::Rgb };
        for (at, row) in rows.enumerate() {
            let (file, frame) = (file(&self.files, row)?, frames.row_mut(at));
            let image = (shape_of(&file).filter(|shape| *shape == self.shape[1..]))
                .and_then(|_| guarded(|| decompress_to(&file, format)))
                .filter(|image| image.data.len() == frame.len());
            frame.copy_from_slice(&image.ok_or_else(|| damaged(&self.files, row))?.data);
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

fn shape_of(file: &[u8]) -> Option<Vec<usize>> {
    let info = guarded(|| probe(file))?;
    let shape = match info.components {
        1 => vec![info.height, info.width],
        3 => vec![info.height, info.width, 3],
        _ => return None,
    };
    (1..=file.len() * EXPANSION).contains(&shape.iter().product()).then_some(shape)
}

fn guarded<T>(decode: impl FnOnce() -> libjpeg_turbo_rs::Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(decode)).ok()?.ok()
}
