//! Minari's images: one JPEG file in each row.
//!
//! The decoder is a port of libjpeg-turbo, so the pixels are those that Minari gets from Pillow.

use std::borrow::Cow;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libjpeg_turbo_rs::{PixelFormat, decompress_to, probe};

use crate::store::hdf5::{Dataset, Kind};
use crate::{Column, DType, Error, Result};

/// How Pillow starts a file. An observation of raw bytes could begin with just the first two.
const SIGNATURE: &[u8] = b"\xff\xd8\xff\xe0\x00\x10JFIF\0";
/// No byte of a Huffman-coded JPEG file stands for more bytes of pixels.
const EXPANSION: usize = 1024;

pub(super) struct Frames {
    /// It has plain rows if the files happen to be equally long.
    dataset: Dataset,
    /// Height, width, and 3 if in colour.
    shape: Vec<usize>,
}

impl Frames {
    /// The frames in `dataset` if it holds JPEG files, else the dataset as it is.
    pub fn detect(dataset: Dataset) -> Result<Result<Self, Dataset>> {
        if !matches!(
            (dataset.kind(), dataset.shape()),
            (Kind::Blobs, [(1..)]) | (Kind::Fixed(DType::U8), [(1..), _])
        ) {
            return Ok(Err(dataset));
        }
        let mut frames = Self { dataset, shape: Vec::new() };
        let first = frames.file(0)?;
        if !first.starts_with(SIGNATURE) {
            return Ok(Err(frames.dataset));
        }
        frames.shape = shape_of(&first).ok_or_else(|| frames.damaged(0))?;
        Ok(Ok(frames))
    }

    pub fn rows(&self) -> usize {
        self.dataset.rows()
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Column> {
        let mut frames = Column::unfilled(DType::U8, &[&[rows.len()], self.shape()].concat())?;
        let format = if self.shape.len() == 2 { PixelFormat::Grayscale } else { PixelFormat::Rgb };
        for (at, row) in rows.enumerate() {
            let (file, frame) = (self.file(row)?, frames.row_mut(at));
            let image = (shape_of(&file).filter(|shape| *shape == self.shape))
                .and_then(|_| guarded(|| decompress_to(&file, format)))
                .filter(|image| image.data.len() == frame.len());
            frame.copy_from_slice(&image.ok_or_else(|| self.damaged(row))?.data);
        }
        Ok(frames)
    }

    fn file(&self, row: usize) -> Result<Cow<'_, [u8]>> {
        if self.dataset.kind() != Kind::Blobs {
            return Ok(self.dataset.read(row..row + 1)?.bytes().to_vec().into());
        }
        self.dataset.blobs()?.get(row).map(Cow::from).ok_or_else(|| self.damaged(row))
    }

    fn damaged(&self, row: usize) -> Error {
        self.dataset
            .error(format_args!("has a damaged JPEG frame, or one of another size, in row {row}"))
    }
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
