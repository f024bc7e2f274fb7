//! The columns of a file, each with a value for every row.

use crate::lane::Flags;
use crate::schema::Role;
use crate::{DType, Schema};

/// Where a dataset's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A leaf of the schema.
    Field(usize),
    Priority,
    /// The ring's own byte. The rest is for other readers, and follows from it and the manifest.
    Flags,
    Lane,
    Episode,
    Step,
    Mask,
    IsLast,
    HasNext,
    Flag(Flags),
}

/// A dataset with a value for each row.
pub(crate) struct FileColumn {
    pub name: String,
    pub dtype: DType,
    pub row_shape: Vec<usize>,
    pub width: usize,
    pub content: Content,
    /// By how many rows the ring is ahead of the file.
    pub shift: usize,
}

/// The datasets of a file: one for each leaf in the schema's order, the priorities, the flags,
/// then the rest.
pub(crate) fn columns(schema: &Schema) -> Vec<FileColumn> {
    let shift = usize::from(schema.has_episodes());
    let fields = schema.leaves().iter().enumerate().map(|(at, leaf)| FileColumn {
        name: leaf.key.to_string(),
        dtype: leaf.field.dtype,
        row_shape: leaf.field.shape.clone(),
        width: leaf.width,
        content: Content::Field(at),
        shift: if leaf.role == Role::Obs { 0 } else { shift },
    });
    let mut own = vec![
        ("priority", DType::F32, Content::Priority, shift),
        ("source/flags", DType::U8, Content::Flags, 0),
        ("lane", DType::U16, Content::Lane, 0),
    ];
    if schema.has_episodes() {
        own.extend([
            ("episode", DType::I64, Content::Episode, 0),
            ("step", DType::I64, Content::Step, 0),
            ("mask", DType::Bool, Content::Mask, 1),
            ("is_first", DType::Bool, Content::Flag(Flags::FIRST), 1),
            ("is_last", DType::Bool, Content::IsLast, 0),
            ("has_next", DType::Bool, Content::HasNext, 1),
            ("terminated", DType::Bool, Content::Flag(Flags::TERMINATED), 1),
            ("truncated", DType::Bool, Content::Flag(Flags::TRUNCATED), 1),
        ]);
    }
    let own = own.into_iter().map(|(name, dtype, content, shift)| {
        let (name, row_shape, width) = (name.into(), Vec::new(), dtype.size());
        FileColumn { name, dtype, row_shape, width, content, shift }
    });
    fields.chain(own).collect()
}

/// How many rows of `width` bytes to move at once.
pub(crate) fn rows_at_once(width: usize) -> usize {
    ((4 << 20) / width.max(1)).max(1)
}

/// The bytes of a row over all datasets.
pub(crate) fn row_bytes(columns: &[FileColumn]) -> usize {
    columns.iter().map(|spec| spec.width).sum()
}
