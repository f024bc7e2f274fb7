//! Keeping a sampler to some episodes, or to the items whose anchor has a flag set.
//!
//! Neither answer ever changes for an item, so the index leaves the others out altogether. A draw
//! then takes no longer for what was left out, however few items remain.

use std::sync::Arc;

use super::rule::Rule;
use super::view::LaneView;
use crate::error::{bail, ensure};
use crate::sample::EpisodeSet;
use crate::schema::{Leaf, Role};
use crate::values::Values;
use crate::{DType, Result, SamplerOptions, Schema};

pub(crate) struct Selection {
    values: Arc<Values>,
    episodes: Option<EpisodeSet>,
    /// The leaf that must be true.
    flag: Option<usize>,
}

impl Selection {
    /// None if the options select nothing.
    pub fn new(options: &SamplerOptions) -> Result<Option<Self>> {
        let (values, lanes) = (options.source.clone(), &options.source.lanes);
        let episodes =
            options.episodes.as_ref().map(|ids| EpisodeSet::of(lanes, ids)).transpose()?;
        ensure!(
            episodes.as_ref().is_none_or(|episodes| episodes.len() > 0),
            Schema,
            "episodes is empty; give the id of a step of each episode, or leave it out for all"
        );
        let flag = options.where_key.as_ref().map(|key| flag(&lanes.schema, key)).transpose()?;
        Ok((episodes.is_some() || flag.is_some()).then_some(Self { values, episodes, flag }))
    }

    /// Gives `keep` the selected runs among `count` anchors of one episode, from `row` on.
    pub fn split(
        &self,
        rule: &Rule,
        view: &LaneView,
        (row, mut count): (u64, u64),
        mut keep: impl FnMut(u64, u64),
    ) {
        const CHUNK: u64 = 4096;
        let (lanes, stride) = (&*self.values.lanes, rule.stride());
        if let Some(episodes) = &self.episodes {
            let episode = |row| lanes.place_at(view.held.slot(row)).episode;
            let reaches = |last| episodes.has_all(view.lane as usize, episode(row), episode(last));
            if !reaches(row) {
                return;
            }
            // The last sequences of an episode may run on into one that is not selected.
            while matches!(rule, Rule::Sequences(rule) if rule.cross_episodes)
                && count > 0
                && !reaches(rule.rows_of(lanes, view, row + (count - 1) * stride).end - 1)
            {
                count -= 1;
            }
        }
        let Some(leaf) = self.flag else {
            if count > 0 {
                keep(row, count);
            }
            return;
        };
        for start in (0..count).step_by(CHUNK as usize) {
            let rows = (start..count.min(start + CHUNK)).map(|at| row + at * stride);
            let slots: Vec<_> = rows.map(|row| view.held.slot(row)).collect();
            let (mut flags, mut at) = (vec![0; slots.len()], start);
            self.values.gather_one(leaf, &slots, &mut flags).expect("bools need no decoding");
            for run in flags.chunk_by(|a, b| a == b) {
                if run[0] != 0 {
                    keep(row + at * stride, run.len() as u64);
                }
                at += run.len() as u64;
            }
        }
    }

    /// What it leaves out, for the message of a shortage.
    pub fn explain(&self) -> impl Iterator<Item = String> {
        let episodes = self.episodes.as_ref().map(EpisodeSet::len);
        let key = self.flag.map(|leaf| &self.values.lanes.schema.leaves()[leaf].key);
        let episodes = episodes.map(|count| format!("only {count} chosen episodes count"));
        episodes.into_iter().chain(key.map(|key| format!("an item's first step needs {key:?} set")))
    }
}

/// The position of the field that `where` names.
fn flag(schema: &Schema, key: &str) -> Result<usize> {
    let is_flag = |Leaf { role, field, width, .. }: &Leaf| {
        (*role, field.dtype, *width) == (Role::Extra, DType::Bool, 1) && !field.is_in_heap()
    };
    let Some(at) = schema.position(key).filter(|&at| is_flag(&schema.leaves()[at])) else {
        let flags = schema.leaves().iter().filter(|leaf| is_flag(leaf)).map(|leaf| &leaf.key);
        bail!(
            Schema,
            "where names {key:.300?}, which is no extra of one bool; those of this schema are {:?}",
            flags.take(32).collect::<Vec<_>>()
        )
    };
    ensure!(
        !schema.leaves()[at].field.mutable,
        Schema,
        "where names {key:?}, which is mutable, and a sampler reads it only once for each step; \
         make it immutable, or change your mind later with disable and enable"
    );
    Ok(at)
}
