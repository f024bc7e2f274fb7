//! A sampler's state as it is stored, and the check that it speaks of this buffer's rows.
//!
//! The first release wrote `generator`, `order` and `policy_version` alone. Those states load as
//! they are, since nothing in them says whose rows they mean.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::order::{Generator, Position, UsedRows};
use super::output::{Source, of_read};
use super::pool::Pool;
use super::read::get;
use super::sampler::Sampler;
use crate::error::{bail, ensure};
use crate::lane::{Flags, Lineage};
use crate::segment::Generation;
use crate::values::Values;
use crate::{Order, Result};

/// A sampler's generator, position and use counts, to carry over a restart in any `serde` format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplerState {
    generator: Generator,
    order: Position,
    policy_version: Option<i64>,
    #[serde(default)]
    uses: Vec<UsedRows>,
    /// None if the position and the uses name no row.
    #[serde(default)]
    origin: Option<Origin>,
}

/// Whose rows a state speaks of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Origin {
    lineage: Option<Lineage>,
    /// The sampler's lanes, each with the row after its newest.
    lanes: Vec<(u32, u64)>,
    /// Some ids, and a hash of their steps. By these a data set is known again that each run
    /// writes into a new buffer.
    fingerprint: Option<(Vec<i64>, u64)>,
}

/// How many steps a fingerprint covers.
const FINGERPRINT_STEPS: u64 = 32;

impl Origin {
    fn of(pool: &Pool) -> Self {
        let lanes = &pool.lanes;
        let windows = pool.views.iter().map(|view| (view.lane, view.lane(lanes).held()));
        let windows: Vec<_> = windows.collect();
        let held: u64 = windows.iter().map(|(_, held)| held.end - held.first).sum();
        let (spacing, mut skip, mut ids) = (held.div_ceil(FINGERPRINT_STEPS), 0, Vec::new());
        for (lane, held) in &windows {
            while skip < held.end - held.first {
                let is_step = |&row: &u64| lanes.flags_at(held.slot(row)).intersects(Flags::STEP);
                let row = (held.first..held.end - skip).rfind(is_step);
                ids.extend(row.map(|row| lanes.ids().of(*lane as usize, row)));
                skip += spacing;
            }
            skip -= held.end - held.first;
        }
        Self {
            lineage: lanes.lineage().ok(),
            lanes: windows.iter().map(|(lane, held)| (*lane, held.end)).collect(),
            fingerprint: hash_steps(&pool.values, &ids).map(|hash| (ids, hash)),
        }
    }

    /// For each of the pool's views, the row below which the state means this buffer's steps.
    fn shared_rows(&self, pool: &Pool) -> Result<Vec<u64>> {
        let lanes = &pool.lanes;
        ensure!(
            self.lanes.iter().map(|it| it.0).eq(pool.views.iter().map(|view| view.lane)),
            Schema,
            "the state is that of a sampler of other lanes; give this one the same `lanes`"
        );
        let ours = lanes.lineage()?;
        if let Some(rows) =
            self.lineage.as_ref().and_then(|theirs| ours.shared_rows(theirs, lanes.count()))
        {
            let of_lane = |&(lane, _): &(u32, u64)| rows.get(lane as usize).copied().unwrap_or(0);
            return Ok(self.lanes.iter().map(of_lane).collect());
        }
        if pool.views.iter().all(|view| view.lane(lanes).held().end == 0) {
            return Ok(vec![0; pool.views.len()]);
        }
        match &self.fingerprint {
            Some((ids, hash)) if hash_steps(&pool.values, ids) == Some(*hash) => {
                Ok(self.lanes.iter().map(|it| it.1).collect())
            }
            _ => bail!(
                Schema,
                "the state is that of a sampler of another buffer, whose rows {} does not hold \
                 under the same ids; restore that buffer's snapshot at its own size, or start \
                 without the state",
                lanes.location()
            ),
        }
    }
}

/// A hash (FNV-1a) of what never changes in these steps, if all are held.
fn hash_steps(values: &Values, ids: &[i64]) -> Option<u64> {
    let lanes = &values.lanes;
    let mut outputs = of_read(&lanes.schema);
    outputs.retain(|output| {
        output.immutable_leaf(lanes).is_some() || matches!(output.source, Source::Step)
    });
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    ids.iter().try_fold(0xcbf2_9ce4_8422_2325, |hash, &id| {
        let step = get(values, &[id], &outputs).ok()?;
        Some(step.columns.iter().flat_map(|(_, column)| column.bytes()).fold(hash, mix))
    })
}

impl Sampler {
    /// The generator, the position and the use counts, as the last delivered batch left them.
    pub fn state(&self) -> SamplerState {
        let undelivered = &self.undelivered.batches;
        let (generator, bookmark) = match undelivered.front() {
            Some(oldest) => (oldest.generator.clone(), oldest.bookmark.clone()),
            None => (self.generator.clone(), self.chooser.bookmark()),
        };
        let order = bookmark.stored(self.beta());
        let mut ahead = HashMap::new();
        for pick in undelivered.iter().flat_map(|batch| &batch.picks) {
            *ahead.entry((pick.view, pick.row)).or_default() += 1;
        }
        let uses = self.chooser.uses().map_or(Vec::new(), |uses| uses.stored(&self.pool, &ahead));
        let origin = (order.names_rows() || !uses.is_empty()).then(|| Origin::of(&self.pool));
        SamplerState { generator, order, policy_version: self.policy_version(), uses, origin }
    }

    /// Goes on from a [`state`](Self::state).
    ///
    /// In a restore of an older snapshot, rows written since the restore count as unread. It fails,
    /// changing nothing, if the order or the lanes differ, or the position is in other rows than
    /// this buffer's.
    pub fn set_state(&mut self, state: SamplerState) -> Result<()> {
        let mut shared = match &state.origin {
            Some(origin) => origin.shared_rows(&self.pool)?,
            None => vec![u64::MAX; self.pool.views.len()],
        };
        for (row, view) in shared.iter_mut().zip(&self.pool.views) {
            *row = view.lane(&self.pool.lanes).held().end.min(*row);
        }
        self.rewind();
        let is_prioritized = matches!(self.options.order, Order::Prioritized(_));
        self.chooser.seek(&mut self.pool, state.order, is_prioritized, &state.uses, &shared)?;
        self.generator = state.generator;
        self.seeded_in = self.seeded_in.map(|_| Generation::now());
        match state.policy_version {
            Some(version) if self.pool.staleness.is_some() => self.set_policy_version(version),
            _ => Ok(()),
        }
    }
}
