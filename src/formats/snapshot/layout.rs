//! The datasets of a file. Most have a value for every row.

use crate::lane::Flags;
use crate::schema::{Leaf, Role};
use crate::{Codec, DType, Schema};

/// How much is moved at once.
pub(crate) const PIECE_BYTES: usize = 4 << 20;

/// The bit that a file adds to the ring's flags for a step that is disabled.
pub(crate) const DISABLED: u8 = 128;

/// Where a dataset's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A leaf of the schema.
    Field(usize),
    /// The offsets of a leaf that lies in the heap. A lossless one has a keyframe for each lane too.
    Items {
        rows: ItemColumns,
        keyframes: Option<ItemColumns>,
    },
    /// Another dataset that such a leaf names.
    PartOfItems,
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

/// The positions of the datasets that hold a list of values whose sizes vary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ItemColumns {
    pub offsets: usize,
    pub values: usize,
    /// Only of a compressed field.
    pub codings: Option<usize>,
}

/// How long a dataset is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Length {
    /// The number of rows, and so many more.
    Rows(usize),
    /// The number of lanes, and so many more.
    Lanes(usize),
    /// What its offsets say.
    Any,
}

/// One dataset.
pub(crate) struct FileColumn {
    pub name: String,
    pub dtype: DType,
    pub row_shape: Vec<usize>,
    pub width: usize,
    pub length: Length,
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
        length: Length::Rows(0),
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
    let own = own.into_iter().map(|(name, dtype, content, shift)| FileColumn {
        content,
        shift,
        ..FileColumn::part(name.into(), dtype, Length::Rows(0))
    });
    let mut columns: Vec<_> = fields.chain(own).collect();
    for (at, leaf) in schema.leaves().iter().enumerate().filter(|(_, it)| it.field.is_in_heap()) {
        let (offsets, rows) = add_items(&mut columns, leaf, &leaf.key, Length::Rows);
        let rows = ItemColumns { offsets: at, ..rows };
        let keyframes = (leaf.field.compression == Some(Codec::Lossless)).then(|| {
            let group = format!("{}/keyframes", leaf.key);
            let (offsets, keyframes) = add_items(&mut columns, leaf, &group, Length::Lanes);
            columns.push(offsets);
            keyframes
        });
        let (content, shift) = (Content::Items { rows, keyframes }, columns[at].shift);
        columns[at] = FileColumn { content, shift, ..offsets };
    }
    columns
}

/// Adds the values and codings of a list in `group`. Gives its offsets, as if they came next.
fn add_items(
    columns: &mut Vec<FileColumn>,
    Leaf { field, .. }: &Leaf,
    group: &str,
    length: fn(usize) -> Length,
) -> (FileColumn, ItemColumns) {
    let part = |name, dtype, length| FileColumn::part(format!("{group}/{name}"), dtype, length);
    let (values, bytes) = (columns.len(), part("values", DType::U8, Length::Any));
    columns.push(match field.has_varying_axis() {
        true => FileColumn {
            dtype: field.dtype,
            row_shape: field.shape.clone(),
            width: field.entry_bytes(),
            ..bytes
        },
        false => bytes,
    });
    let codings = field.compression.map(|_| {
        columns.push(part("codings", DType::U8, length(0)));
        values + 1
    });
    (
        part("offsets", DType::I64, length(1)),
        ItemColumns { offsets: columns.len(), values, codings },
    )
}

impl FileColumn {
    fn part(name: String, dtype: DType, length: Length) -> Self {
        let (row_shape, width, content) = (Vec::new(), dtype.size(), Content::PartOfItems);
        Self { name, dtype, row_shape, width, length, content, shift: 0 }
    }
}

/// How many rows of `width` bytes to move at once.
pub(crate) fn rows_at_once(width: usize) -> usize {
    (PIECE_BYTES / width.max(1)).max(1)
}

/// Divides values whose sizes vary into runs to move at once, each with its bytes.
pub(crate) fn pieces<T>(
    mut items: &[T],
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = (&[T], usize)> {
    std::iter::from_fn(move || {
        let (mut count, mut bytes) = (1, size(items.first()?));
        while let Some(more) = items.get(count).map(&size).filter(|it| bytes + it <= PIECE_BYTES) {
            (count, bytes) = (count + 1, bytes + more);
        }
        Some((items.split_off(..count)?, bytes))
    })
}

/// Where each of several runs of these lengths begins, and then where the last ends.
pub(crate) fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = lengths.scan(0_usize, |end, length| {
        *end = end.saturating_add(length);
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// The bytes of a row over all datasets, but for its values in the heap.
pub(crate) fn row_bytes(columns: &[FileColumn]) -> usize {
    columns.iter().filter(|it| matches!(it.length, Length::Rows(_))).map(|it| it.width).sum()
}
