//! What a file holds: its datasets, and the manifest that describes and checks them.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::lane::{Flags, Lanes, Lineage, SavedLane};
use crate::schema::Role;
use crate::{DType, Schema};

pub(super) const VERSION: u64 = 1;
/// Attributes of the root. They are numbers, which HDF5's own checksums cover.
pub(super) const VERSION_ATTR: &str = "stepring_version";
pub(super) const CHECKSUM_ATTR: &str = "manifest_crc32";
pub(super) const TIME_ATTR: &str = "saved_at";
/// No schema has the key `source`.
pub(super) const MANIFEST: &str = "source/manifest";

/// All that a file says besides its rows, stored as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub schema: Box<RawValue>,
    pub lane_capacity: u64,
    pub default_priority: f32,
    /// That of the lineage.
    pub origin: u64,
    /// The first release wrote none.
    pub lineage: Option<Lineage>,
    pub lanes: Vec<SavedLane>,
    /// Only in a part of a recording.
    pub recording: Option<Chapter>,
    /// The CRC-32 of each dataset's bytes, by its name.
    pub crc32: std::collections::BTreeMap<String, u32>,
}

impl Manifest {
    pub fn new(
        lanes: &Lanes,
        lineage: Lineage,
        stretches: Vec<SavedLane>,
        recording: Option<Chapter>,
    ) -> Self {
        Self {
            schema: RawValue::from_string(lanes.schema.to_json())
                .expect("a schema's JSON is valid"),
            lane_capacity: lanes.lane_capacity(),
            default_priority: lanes.default_priority(),
            origin: lineage.origin,
            lineage: Some(lineage),
            lanes: stretches,
            recording,
            crc32: Default::default(),
        }
    }

    /// The file's row at which each lane begins, and then the number of its rows.
    pub fn offsets(&self) -> Vec<usize> {
        let ends = self.lanes.iter().scan(0_usize, |end, stretch| {
            *end = end.saturating_add(stretch.rows());
            Some(*end)
        });
        std::iter::once(0).chain(ends).collect()
    }
}

/// How a part stands in its recording.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Chapter {
    /// The id of the newest branch of the lineage.
    pub incarnation: u64,
    /// Over this part and all before it.
    pub steps: u64,
    pub missed: u64,
    /// For each lane, whether its first step goes on with the episode of the last one recorded.
    pub continues: Vec<bool>,
}

/// Where a dataset's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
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
pub(super) struct Track {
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
pub(super) fn tracks(schema: &Schema) -> Vec<Track> {
    let shift = usize::from(schema.has_episodes());
    let fields = schema.leaves().iter().enumerate().map(|(at, leaf)| Track {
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
        Track { name, dtype, row_shape, width, content, shift }
    });
    fields.chain(own).collect()
}

/// How many rows of `width` bytes to move at once.
pub(super) fn rows_at_once(width: usize) -> usize {
    ((4 << 20) / width.max(1)).max(1)
}

/// The bytes of a row over all datasets.
pub(super) fn row_bytes(tracks: &[Track]) -> usize {
    tracks.iter().map(|track| track.width).sum()
}
