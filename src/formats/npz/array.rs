//! Reading a `.npy` array by ranges of rows.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use super::bytes::{Extent, MemberBytes};
use super::header::{self, Header};
use crate::batch::{byte_count, memory};
use crate::dataset::import::values::RECORDS;
use crate::dataset::listing::Listed;
use crate::dataset::{ArrayKind, ArraySource};
use crate::formats::pickle;
use crate::schema::limits;
use crate::{Column, DType, Result};

struct NpyArray {
    label: String,
    bytes: RefCell<MemberBytes>,
    /// Where its elements begin.
    start: u64,
    /// The type that is stored. A character of text is a `U32`.
    dtype: DType,
    is_swapped: bool,
    /// The characters in an element, if it holds text.
    characters: Option<usize>,
    shape: Vec<usize>,
}

/// The array in `extent`, which is the member at `place` of `file`.
pub(super) fn open(extent: Extent, file: &Path, place: &str) -> Result<Listed> {
    let (label, mut bytes) = (extent.label.clone(), MemberBytes::new(extent)?);
    let unreadable = |reason: &str| Ok(Listed::Unreadable(reason.into()));
    let (Some(Header { descr, fortran_order, shape }), start) = header::read(&mut bytes)? else {
        return unreadable(RECORDS);
    };
    let Some((order, code)) = descr.as_str().and_then(|it| it.split_at_checked(1)) else {
        return unreadable(RECORDS);
    };
    let rest = bytes.extent.bytes.saturating_sub(start) as usize;
    let whole = |bytes: &mut MemberBytes| {
        let mut whole = memory::zeros(rest)?;
        bytes.read(start, &mut whole).map(|()| whole)
    };
    if code == "O" {
        return pickle::member(whole(&mut bytes)?, bytes.extent.bytes, file, place);
    }
    let characters = code.strip_prefix('U').and_then(|count| count.parse().ok());
    let dtype = if characters.is_some() { Some(DType::U32) } else { pickle::numpy_type(code) };
    let Some(dtype) = dtype.filter(|_| shape.len() <= limits::AXES + 2) else {
        return unreadable("neither plain numbers nor strings");
    };
    let stored = [&shape[..], characters.as_slice()].concat();
    if byte_count(dtype, &stored).is_none_or(|needed| needed > rest) || characters == Some(0) {
        return Err(bytes.damaged(format_args!("it has too few bytes for the shape {shape:?}")));
    }
    let is_swapped = order == ">" && dtype.is_number();
    if fortran_order && shape.iter().filter(|&&axis| axis > 1).count() > 1 {
        // Each row is spread over the whole array.
        let whole = whole(&mut bytes)?;
        return match pickle::from_fortran(dtype, is_swapped, &shape, &whole) {
            Some(value) if characters.is_none() => Ok(Listed::Array(Rc::new(Column::new(value)?))),
            _ => unreadable("it has several texts in a row"),
        };
    }
    let bytes = RefCell::new(bytes);
    Ok(Listed::Array(Rc::new(NpyArray {
        label,
        bytes,
        start,
        dtype,
        is_swapped,
        characters,
        shape,
    })))
}

impl ArraySource for NpyArray {
    fn label(&self) -> String {
        self.label.clone()
    }

    fn kind(&self) -> ArrayKind {
        ArrayKind::Fixed(if self.characters.is_some() { DType::Str } else { self.dtype })
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn longest(&self) -> Option<usize> {
        self.characters.map(|count| count.saturating_mul(size_of::<char>()))
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        let mut shape = self.shape.clone();
        shape.iter_mut().take(1).for_each(|first| *first = rows.len());
        let stored = [&shape[..], self.characters.as_slice()].concat();
        let mut column = Column::unfilled(self.dtype, &stored)?;
        let offset = rows.start * (column.bytes().len() / rows.len().max(1));
        self.bytes.borrow_mut().read(self.start + offset as u64, column.bytes_mut())?;
        if self.is_swapped {
            column.bytes_mut().chunks_exact_mut(self.dtype.size()).for_each(<[u8]>::reverse);
        } else if self.dtype == DType::Bool {
            column.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        let Some(characters) = self.characters else { return Ok(column) };
        let text = |codes: &[u32]| {
            let end = codes.iter().rposition(|&code| code != 0).map_or(0, |last| last + 1);
            codes[..end].iter().map(|&code| char::from_u32(code)).collect()
        };
        let texts: Option<Vec<String>> = column.as_slice()?.chunks(characters).map(text).collect();
        let this: &dyn ArraySource = self;
        let texts = texts.ok_or_else(|| this.error("has a text that is not valid Unicode"))?;
        Column::of_items(DType::Str, &shape, 0, texts.iter().map(String::as_bytes))
    }
}
