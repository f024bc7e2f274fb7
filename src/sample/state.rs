//! Taking and loading a sampler's state, and checking that it refers to this buffer's rows.

use std::collections::HashMap;

use super::choose::Bookmark;
use super::eligible::ItemPool;
use super::output::{ColumnSource, of_read};
use super::read::get;
use super::stored::{SamplerState, StoredBuffer, StoredOrder};
use crate::error::{bail, ensure};
use crate::lane::Flags;
use crate::segment::Generation;
use crate::values::Values;
use crate::{Result, Sampler};

/// How many steps a fingerprint covers.
const FINGERPRINT_STEPS: u64 = 32;

impl StoredBuffer {
    fn of(pool: &ItemPool) -> Self {
        let lanes = &pool.lanes;
        let held_rows: Vec<_> = pool.views.iter().map(|it| it.lane).zip(pool.held_rows()).collect();
        let held: u64 = held_rows.iter().map(|(_, held)| held.end - held.first).sum();
        let (spacing, mut skip, mut ids) = (held.div_ceil(FINGERPRINT_STEPS), 0, Vec::new());
        for (lane, held) in &held_rows {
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
            lanes: held_rows.iter().map(|(lane, held)| (*lane, held.end)).collect(),
            fingerprint: hash_steps(&pool.values, &ids).map(|hash| (ids, hash)),
        }
    }

    /// For each of the pool's views, the row below which the state means this buffer's steps.
    fn shared_rows(&self, pool: &ItemPool) -> Result<Vec<u64>> {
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
        if pool.held_rows().iter().all(|held| held.end == 0) {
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
        output.immutable_leaf(lanes).is_some() || matches!(output.source, ColumnSource::Step)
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
        let Bookmark { generator, position } = self.delivered().clone();
        let mut ahead = HashMap::new();
        for pick in self.undelivered.iter().flat_map(|batch| &batch.picks) {
            *ahead.entry((pick.view, pick.row)).or_default() += 1;
        }
        let (order, uses) = (self.chooser.stored(&position), self.pool.filter.uses.as_ref());
        let uses = uses.map_or(Vec::new(), |uses| uses.stored(&self.pool.held_rows(), &ahead));
        let names_rows = match &order {
            StoredOrder::Uniform | StoredOrder::Prioritized { .. } | StoredOrder::Queue { .. } => {
                false
            }
            StoredOrder::Fifo(fifo) => fifo.cursors.iter().any(|cursor| cursor.row > 0),
            StoredOrder::Epochs(pass) => !pass.runs.is_empty(),
        };
        let origin = (names_rows || !uses.is_empty()).then(|| StoredBuffer::of(&self.pool));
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
        let held = self.pool.held_rows();
        shared.iter_mut().zip(&held).for_each(|(row, held)| *row = held.end.min(*row));
        self.rewind();
        let uses = self.pool.filter.uses.as_ref();
        let uses = uses.map(|uses| uses.loaded(&held, &state.uses, &shared)).transpose()?;
        self.chooser.load(&mut self.pool, &state.order, &shared)?;
        if uses.is_some() {
            self.pool.filter.uses = uses;
            self.chooser.forget_items(&mut self.pool);
        }
        self.chooser.now.generator = state.generator;
        self.seeded_in = self.seeded_in.map(|_| Generation::now());
        match state.policy_version {
            Some(version) if self.pool.filter.staleness.is_some() => {
                self.set_policy_version(version)
            }
            _ => Ok(()),
        }
    }
}
