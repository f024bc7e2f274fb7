//! Whose steps a buffer holds: the run that it belongs to, and the restores that led to it.
//!
//! A restore, and a reboot that loses steps, each begin a new branch, on which the same ids come to
//! mean other steps. Snapshots, recordings and samplers' states carry the lineage of their buffer,
//! so that each can tell how much of its history another shares.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Lanes;
use crate::segment::os;
use crate::{Error, Result};

/// The oldest branches are forgotten past either limit, but never the newest few.
const MOST_BRANCHES: usize = 256;
const MOST_COUNTS: usize = 1 << 15;
const LEAST_BRANCHES: usize = 4;

/// The branch of whatever the first release saved, which did not tell branches apart.
const UNNAMED_BRANCH: u64 = 0;

/// This is a stored form: its names are in files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The identity of the run's first buffer.
    pub origin: u64,
    /// The Unix time at which the buffer was created or restored.
    began_at: f64,
    /// Oldest first. The last is the buffer's own.
    branches: Vec<Branch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Branch {
    id: u64,
    /// The steps that each lane had written on the branch before, where this one left it.
    parent_steps: Vec<u64>,
    /// The same in rows, if the steps kept their ids.
    parent_rows: Option<Vec<u64>>,
    /// If the steps moved to other lanes, how many each lane then counted as written.
    moved_steps: Option<Vec<u64>>,
}

/// What became of the steps that a new branch took over.
pub(crate) enum Inheritance {
    /// They kept their ids. Each lane has so many rows.
    SameIds(Vec<u64>),
    /// They kept their lanes, and their order in them.
    SameLanes,
    /// They went to other lanes, each of which now counts so many steps as written.
    Moved(Vec<u64>),
}

/// A moment in the life of a buffer, such as that of a snapshot.
#[derive(Clone, Debug)]
pub(crate) struct Moment {
    pub lineage: Lineage,
    /// The steps that each lane had written.
    pub steps: Vec<u64>,
    pub time: f64,
}

/// What a buffer is to a [`Moment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kinship {
    /// It has come through that moment, or was knowingly restored from an earlier one afterwards.
    Successor,
    /// It is of the same run, but another buffer has gone on without it.
    Behind,
    Stranger,
}

impl Lineage {
    fn new(origin: u64, id: u64, began_at: f64) -> Self {
        Self { origin, began_at, branches: vec![Branch { id, ..Branch::default() }] }
    }

    /// For the first release's files, which have only an origin and at times an `incarnation`.
    pub fn of_version_1(origin: u64, incarnation: Option<u64>, resumed_steps: Vec<u64>) -> Self {
        let mut lineage = Self::new(origin, UNNAMED_BRANCH, os::now());
        let branch = |id| Branch { id, parent_steps: resumed_steps, ..Branch::default() };
        lineage.branches.extend(incarnation.map(branch));
        lineage
    }

    /// A new branch, which leaves this one where its lanes have written `parent_steps`.
    pub fn branched(mut self, parent_steps: Vec<u64>, inheritance: Inheritance) -> Self {
        let (parent_rows, moved_steps) = match inheritance {
            Inheritance::SameIds(rows) => (Some(rows), None),
            Inheritance::SameLanes => (None, None),
            Inheritance::Moved(steps) => (None, Some(steps)),
        };
        let kept = (MOST_COUNTS / parent_steps.len().max(1)).clamp(LEAST_BRANCHES, MOST_BRANCHES);
        self.branches.push(Branch { id: os::random(), parent_steps, parent_rows, moved_steps });
        self.branches.drain(..self.branches.len().saturating_sub(kept));
        self
    }

    /// The id of the buffer's own branch.
    pub fn branch(&self) -> u64 {
        self.branches.last().map_or(UNNAMED_BRANCH, |branch| branch.id)
    }

    /// Whether `other` is this buffer, or one that it was restored from.
    pub fn descends_from(&self, other: &Self) -> bool {
        self.since_common_branch(other).is_some_and(|(_, theirs)| theirs.is_empty())
    }

    /// The branches that each has taken since the newest one that both have.
    fn since_common_branch<'a>(&'a self, other: &'a Self) -> Option<(&'a [Branch], &'a [Branch])> {
        let common = self.branches.iter().enumerate().rev().find_map(|(ours, branch)| {
            let theirs = other.branches.iter().rposition(|it| it.id == branch.id)?;
            Some((&self.branches[ours + 1..], &other.branches[theirs + 1..]))
        });
        common.filter(|_| self.origin == other.origin)
    }

    /// For each of `lanes` lanes, the row below which an id means the same step in both. None if
    /// they are unrelated, or a restore has renumbered the rows.
    pub fn shared_rows(&self, other: &Self, lanes: usize) -> Option<Vec<u64>> {
        let (ours, theirs) = self.since_common_branch(other)?;
        ours.iter().chain(theirs).try_fold(vec![u64::MAX; lanes], |rows, branch| {
            Some(least(rows, branch.parent_rows.as_ref().filter(|it| it.len() == lanes)?))
        })
    }

    /// For each of this buffer's lanes, how many of its steps had been written by `moment`. None if
    /// they are unrelated, or the steps have moved to other lanes so that no count can tell.
    pub fn steps_by(&self, moment: &Moment) -> Option<Vec<u64>> {
        let (ours, theirs) = self.since_common_branch(&moment.lineage)?;
        let cross = |steps: Vec<u64>, from: &Vec<u64>, to: &Vec<u64>| {
            (least(steps, from) == *from).then(|| to.clone())
        };
        let mut steps = moment.steps.clone();
        for Branch { parent_steps, moved_steps, .. } in theirs.iter().rev() {
            steps = match moved_steps {
                Some(moved) => cross(steps, moved, parent_steps)?,
                None => least(steps, parent_steps),
            };
        }
        ours.iter().try_fold(steps, |steps, branch| match &branch.moved_steps {
            Some(moved) => cross(steps, &branch.parent_steps, moved),
            None => Some(least(steps, &branch.parent_steps)),
        })
    }

    pub fn kinship(&self, moment: &Moment) -> Kinship {
        let came_through = match self.since_common_branch(&moment.lineage) {
            Some(([], [])) => true,
            Some(([next, ..], [])) => {
                least(moment.steps.clone(), &next.parent_steps) == moment.steps
            }
            _ => false,
        };
        if self.origin != moment.lineage.origin {
            Kinship::Stranger
        } else if came_through || moment.time <= self.began_at {
            Kinship::Successor
        } else {
            Kinship::Behind
        }
    }
}

impl Moment {
    /// The lineage of a buffer that is restored from this moment.
    pub fn restored(self, inheritance: Inheritance) -> Lineage {
        // The clock of the machine that saved it may be ahead of ours.
        let began_at = os::now().max(self.time);
        Lineage { began_at, ..self.lineage.branched(self.steps, inheritance) }
    }
}

fn least(mut counts: Vec<u64>, limits: &[u64]) -> Vec<u64> {
    counts.iter_mut().zip(limits).for_each(|(count, &limit)| *count = limit.min(*count));
    counts
}

/// The file that a buffer was loaded from, as it was then.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SourceFile {
    /// Canonical, with any bytes that are not UTF-8 replaced.
    pub path: PathBuf,
    pub inode: u64,
    pub bytes: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The options that decided how it was read.
    pub reading: String,
    /// The steps that room was asked for.
    pub capacity: Option<usize>,
}

impl SourceFile {
    /// Whether both are one file, unchanged, though it may have been moved or mounted elsewhere.
    pub fn is(&self, other: &Self) -> bool {
        (self.path == other.path || self.inode == other.inode)
            && (self.bytes, self.modified) == (other.bytes, other.modified)
    }
}

/// What a segment's trailer holds, as JSON. A buffer that was created empty needs none.
#[derive(Serialize, Deserialize)]
pub(crate) struct Provenance {
    pub lineage: Lineage,
    pub source: Option<SourceFile>,
    /// The user's own data in that file, if it was a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<serde_json::value::RawValue>>,
}

impl Lanes {
    pub fn provenance(&self) -> Result<Provenance> {
        let json = self.segment.trailer()?;
        if json.is_empty() {
            let created_at = f64::from_bits(self.control().created_at.load(Relaxed));
            let lineage = Lineage::new(
                self.segment.header.identity,
                self.segment.header.identity,
                created_at,
            );
            return Ok(Provenance { lineage, source: None, metadata: None });
        }
        serde_json::from_slice(&json).map_err(|_| {
            let location = self.location();
            Error::Format(format!(
                "the lineage of {location} is damaged; restore it from a snapshot"
            ))
        })
    }

    pub fn lineage(&self) -> Result<Lineage> {
        Ok(self.provenance()?.lineage)
    }

    /// Only for a process that has the buffer to itself.
    pub fn set_provenance(&self, provenance: &Provenance) -> Result<()> {
        self.segment.set_trailer(
            &serde_json::to_vec(provenance).expect("text and numbers always serialise"),
        )
    }

    /// The steps that each lane has written.
    pub fn steps_by_lane(&self) -> Vec<u64> {
        self.iter().map(|lane| lane.census().steps_written).collect()
    }
}
