//! All that a file says besides its rows. These types are the stored form: their names are in files.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::late_disabled::StoredDisabled;
use crate::dataset::{ArraySink, Group, SavedQueue};
use crate::lane::{Finished, Lanes, Lineage, Place, Queue, QueueUnit, SavedCursor, SavedLane};
use crate::schema::{QUEUE_FEATURE, check_features, limits};
use crate::segment::os;
use crate::{Error, Result, Schema};

/// The version that is written. Version 1 is read too, and differs only in listing no features.
const VERSION: u64 = 2;
/// Attributes of the root. They are numbers, which HDF5's own checksums cover.
const VERSION_ATTR: &str = "stepring_version";
pub(super) const CHECKSUM_ATTR: &str = "manifest_crc32";
pub(super) const TIME_ATTR: &str = "saved_at";
/// The array that holds the manifest as JSON. No schema has the key `source`.
const MANIFEST: &str = "source/manifest";

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// What a reader must know to read the file rightly.
    #[serde(default)]
    required_features: Vec<String>,
    schema: Box<RawValue>,
    pub lane_capacity: u64,
    /// The buffer's bound, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<u64>,
    pub default_priority: f32,
    /// The origin of the lineage.
    pub origin: u64,
    /// The first release wrote none.
    pub lineage: Option<Lineage>,
    pub lanes: Vec<StoredLane>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<StoredQueue>,
    /// Only in a part of a recording.
    pub recording: Option<StoredRecording>,
    /// The user's, as a JSON object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
    /// The CRC-32 of each column's bytes, by its name.
    pub crc32: BTreeMap<String, u32>,
}

/// The stored form of a [`SavedLane`].
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredLane {
    pub start: u64,
    pub first: u64,
    pub end: u64,
    pub steps: u64,
    place: StoredPlace,
    floor: u64,
    cleared_steps: u64,
    pub steps_written: u64,
    episodes_begun: u64,
    pub finished: Vec<StoredEpisode>,
}

#[derive(Serialize, Deserialize)]
struct StoredPlace {
    step: u64,
    lead: u64,
    episode: u64,
    count: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredEpisode {
    end: u64,
    pub number: u64,
    length: u64,
    /// The bits of an `f64`, since JSON has no NaN or infinity.
    return_bits: u64,
}

/// A queue's items and its position.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredQueue {
    unit: QueueUnit,
    /// For each lane, how many of its newest steps lie at or after its cursor.
    untaken: Vec<u64>,
    /// How many of those no item has shown.
    unseen: Vec<u64>,
    passed_over: u64,
}

impl StoredQueue {
    /// The position now, counted back from the ends of `lanes`.
    pub fn new(queue: Queue<'_>, lanes: &[SavedLane]) -> Self {
        let (cursors, passed_over) = queue.saved(lanes.iter().map(|lane| lane.steps_written));
        let (untaken, unseen) = cursors.iter().map(|it| (it.untaken, it.unseen)).unzip();
        Self { unit: queue.unit.clone(), untaken, unseen, passed_over }
    }

    pub fn saved(&self) -> SavedQueue {
        let cursors = self.untaken.iter().zip(&self.unseen);
        let cursors = cursors.map(|(&untaken, &unseen)| SavedCursor { untaken, unseen }).collect();
        SavedQueue { unit: self.unit.clone(), cursors, passed_over: self.passed_over }
    }
}

/// Where a part stands in its recording.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredRecording {
    /// The id of the newest branch of the lineage.
    pub incarnation: u64,
    /// Over this part and all before it.
    pub steps: u64,
    pub missed: u64,
    /// For each lane, whether its first step goes on with the episode of the last one recorded.
    pub continues: Vec<bool>,
    /// By lane, the flags that ended the last step of the earlier parts after it was recorded.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub late_ends: BTreeMap<usize, u8>,
    /// The buffer's count of the calls that disabled or enabled steps.
    #[serde(default)]
    pub disablings: u64,
    /// If that has changed since the part before, what each lane has disabled in the earlier parts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub late_disabled: Vec<StoredDisabled>,
}

impl Manifest {
    pub fn new(lanes: &Lanes, lineage: Lineage, saved: Vec<SavedLane>) -> Self {
        let schema = &lanes.schema;
        let features =
            schema.required_features().into_iter().chain(lanes.queue().map(|_| QUEUE_FEATURE));
        Self {
            required_features: features.map(Into::into).collect(),
            queue: lanes.queue().map(|queue| StoredQueue::new(queue, &saved)),
            schema: RawValue::from_string(schema.to_json()).expect("a schema's JSON is valid"),
            lane_capacity: lanes.lane_capacity(),
            max_bytes: Some(lanes.segment().header.max_bytes).filter(|&bytes| bytes != 0),
            default_priority: lanes.default_priority(),
            origin: lineage.origin,
            lineage: Some(lineage),
            lanes: saved.iter().map(StoredLane::new).collect(),
            recording: None,
            metadata: None,
            crc32: BTreeMap::new(),
        }
    }

    pub fn write(&self, output: &dyn ArraySink) -> Result<()> {
        let json = serde_json::to_vec(self).expect("strings and numbers always serialise");
        output.write(MANIFEST, (&json).into(), &[])?;
        output.set("", VERSION_ATTR, VERSION.into())?;
        output.set("", CHECKSUM_ATTR, u64::from(crc32fast::hash(&json)).into())?;
        output.set("", TIME_ATTR, os::now().into())
    }

    /// Reads and checks the manifest of the file at `path`. A later release's file gives
    /// [`Error::Newer`], so that nobody takes it for a damaged one.
    pub fn read(root: &Group, path: &Path) -> Result<(Self, Schema)> {
        /// Read by itself first, since a feature may change any other part of the manifest.
        #[derive(Deserialize)]
        struct Requirements {
            #[serde(default)]
            required_features: Vec<String>,
        }
        let what = format!("{path:?}");
        match root.count(VERSION_ATTR)? {
            Some(1..=VERSION) => {}
            None | Some(0) => return Err(damaged(path, "it has no format version")),
            Some(it) => return Err(Error::Newer { what, needs: format!("format version {it}") }),
        }
        let json = root.array(MANIFEST)?.read_all()?;
        if root.count(CHECKSUM_ATTR)? != Some(crc32fast::hash(json.bytes()).into()) {
            return Err(damaged(path, format_args!("{MANIFEST:?} fails its checksum")));
        }
        let invalid = || damaged(path, format_args!("{MANIFEST:?} makes no sense"));
        let needed: Requirements = serde_json::from_slice(json.bytes()).map_err(|_| invalid())?;
        check_features(what, needed.required_features.iter().map(String::as_str))?;
        let manifest = serde_json::from_slice(json.bytes()).ok();
        let manifest = manifest.filter(Self::is_plausible).ok_or_else(invalid)?;
        let schema = Schema::from_json(manifest.schema.get().as_bytes()).map_err(|_| invalid())?;
        Ok((manifest, schema))
    }

    fn is_plausible(&self) -> bool {
        let Self { lanes, lane_capacity, recording, .. } = self;
        (1..=limits::LANES).contains(&lanes.len())
            && (1..=limits::CAPACITY as u64).contains(lane_capacity)
            && lanes.iter().all(|lane| lane.saved().is_plausible())
            && self.metadata.as_ref().is_none_or(|it| super::metadata::encode(it).is_ok())
            && self.queue.iter().all(|it| [it.untaken.len(), it.unseen.len()] == [lanes.len(); 2])
            && match recording {
                Some(it) => it.continues.len() == lanes.len() && it.steps.max(it.missed) < 1 << 62,
                None => lanes.iter().all(|lane| lane.rows() as u64 <= *lane_capacity),
            }
    }

    /// The file's row at which each lane begins, and then the number of its rows.
    pub fn offsets(&self) -> Vec<usize> {
        super::layout::starts(self.lanes.iter().map(StoredLane::rows))
    }
}

impl StoredLane {
    fn new(lane: &SavedLane) -> Self {
        let Place { step, lead, episode, count } = lane.place;
        let finished =
            lane.finished.iter().map(|&Finished { end, number, length, total_reward }| {
                StoredEpisode { end, number, length, return_bits: total_reward.to_bits() }
            });
        Self {
            start: lane.start,
            first: lane.first,
            end: lane.end,
            steps: lane.steps,
            place: StoredPlace { step, lead, episode, count },
            floor: lane.floor,
            cleared_steps: lane.cleared_steps,
            steps_written: lane.steps_written,
            episodes_begun: lane.episodes_begun,
            finished: finished.collect(),
        }
    }

    pub fn saved(&self) -> SavedLane {
        let StoredPlace { step, lead, episode, count } = self.place;
        let finished =
            self.finished.iter().map(|&StoredEpisode { end, number, length, return_bits }| {
                Finished { end, number, length, total_reward: f64::from_bits(return_bits) }
            });
        SavedLane {
            start: self.start,
            first: self.first,
            end: self.end,
            steps: self.steps,
            place: Place { step, lead, episode, count },
            floor: self.floor,
            cleared_steps: self.cleared_steps,
            steps_written: self.steps_written,
            episodes_begun: self.episodes_begun,
            finished: finished.collect(),
        }
    }

    pub fn rows(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// The rows before the first whose step counts, which serve only as frames.
    pub fn frame_rows(&self) -> usize {
        (self.first - self.start) as usize
    }
}

/// Whether the file whose root this is was written by us, damaged or not.
pub(super) fn is_ours(root: &Group) -> Result<bool> {
    Ok(root.attr(VERSION_ATTR)?.is_some() || root.has(MANIFEST)?)
}

pub(super) fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Format(format!("{path:?} is damaged: {problem}; use an earlier file, or copy it again"))
}
