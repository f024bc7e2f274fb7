//! Writing whole transitions, or a table's rows: `add` and `extend`.

use std::ops::Range;

use super::base::{BaseWriter, ChosenEnvs};
use super::check::{CallValues, RowCount};
use super::claim::ClaimedLanes;
use super::lane_writer::{check_older_frames, lead_rows};
use super::plain::PlainSteps;
use crate::batch::memory;
use crate::error::ensure;
use crate::host::Checkpoints;
use crate::lane::{Flags, Lanes};
use crate::segment::Wait;
use crate::{Error, Result};

impl BaseWriter {
    /// Writes a whole transition, or a table's row, for each env.
    pub fn add<'a>(
        &mut self,
        envs: &ChosenEnvs<'_>,
        ids: &mut [i64],
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.claim.ensure_ours()?;
        let mut call = CallValues::new(&self.fields, envs.rows);
        give(&mut call)?;
        check_transitions(&self.claim.lanes, &call, envs.pairs.iter().map(|&(_, row)| row))?;
        self.claim.wait_to_add(&call, envs.pairs.iter().map(|&(env, row)| (env, row..row + 1)))?;
        add(&mut self.claim, &call, envs.pairs, ids)
    }

    /// Writes any number of transitions, in time order, into the lanes of `envs`. The rows are those
    /// of one env after another, and as many for each.
    pub fn extend_envs<'a>(
        &mut self,
        envs: Range<usize>,
        give: impl FnOnce(&mut CallValues<'_, 'a>) -> Result<()>,
    ) -> Result<Vec<i64>> {
        self.claim.ensure_ours()?;
        let mut call = CallValues::new(&self.fields, RowCount::Unknown);
        give(&mut call)?;
        let rows = call.rows();
        if rows == 0 {
            return Ok(Vec::new());
        }
        let each = rows / envs.len();
        ensure!(each * envs.len() == rows, Schema, "{} envs cannot share {rows} rows", envs.len());
        check_transitions(&self.claim.lanes, &call, 0..rows)?;
        for (at, leaf) in self.fields.schema.observations().iter().enumerate() {
            // Such a stack can be checked only against the rows before it. By then those would be
            // written, and a call that is refused must write nothing.
            ensure!(
                rows == 1
                    || leaf.field.varies()
                    || call.obs(at, 0).len() >= call.stored(at, 0).len(),
                Schema,
                "{:?} has single frames and {:?} whole stacks; give both in the same form",
                leaf.key,
                leaf.next_key()
            );
        }
        let shares = envs.zip((0..rows).step_by(each).map(|first| first..first + each));
        self.claim.wait_to_add(&call, shares.clone())?;
        let ClaimedLanes { values, writers, .. } = &self.claim;
        shares.clone().try_for_each(|(env, rows)| writers[env].check_room(values, &call, rows))?;
        let mut ids = memory::zeros(rows)?;
        extend(&mut self.claim, &call, shares, &mut ids).map(|()| ids)
    }
}

/// Writes checked rows, for each pair of an env and its rows.
fn extend(
    claim: &mut ClaimedLanes,
    call: &CallValues<'_, '_>,
    shares: impl Iterator<Item = (usize, Range<usize>)>,
    ids: &mut [i64],
) -> Result<()> {
    let (values, rows, mut checkpoints) = (claim.values.clone(), ids.len(), Checkpoints::new());
    let (plain, row_bytes) = (PlainSteps::of(&values, call, rows), row_work(&values.lanes));
    for (env, Range { start, end }) in shares {
        if let Some(plain) = plain.as_ref().filter(|_| end < rows) {
            plain.prefetch_run(&claim.writers[env + 1], end - start);
        }
        let (mut row, ids) = (start, &mut ids[..end]);
        while row < end {
            // A rate limit admits steps one at a time.
            let run = (plain.as_ref().filter(|_| row > start && !values.lanes.is_rate_limited()))
                .map_or(0, |plain| plain.write_run(&mut claim.writers[env], row, ids));
            if run > 0 {
                row += run;
                checkpoints.after(run * row_bytes)?;
                continue;
            }
            checkpoints.after(row_bytes)?;
            let written = |cause| format!("{cause}. The first {row} of {rows} rows were written");
            add(claim, call, &[(env, row)], ids).map_err(|error| match error {
                Error::Timeout(cause) => Error::Timeout(written(cause)),
                Error::NoSpace(cause) if row > 0 => Error::NoSpace(written(cause)),
                other => other,
            })?;
            row += 1;
        }
    }
    Ok(())
}

/// The time that writing a row takes, counted in bytes copied, for spacing the checks for Ctrl-C.
fn row_work(lanes: &Lanes) -> usize {
    lanes.schema.leaves().iter().map(|leaf| 512 + leaf.width * leaf.field.stack).sum()
}

/// Makes every check of whole transitions that does not depend on what their lanes hold.
fn check_transitions(
    lanes: &Lanes,
    call: &CallValues<'_, '_>,
    rows: impl Iterator<Item = usize>,
) -> Result<()> {
    call.require_step(|| true)?;
    call.require_obs()?;
    if lanes.schema.stack() > 1 {
        let (row_bytes, mut checkpoints) = (row_work(lanes), Checkpoints::new());
        for row in rows.filter(|&row| !call.flags(row).intersects(Flags::NO_NEXT)) {
            checkpoints.after(row_bytes)?;
            check_older_frames(
                lanes,
                |leaf| call.stored(leaf, row),
                |leaf, older| {
                    let obs = call.obs(leaf, row);
                    obs.len() <= older.len() || obs.ends_with(older)
                },
            )?;
        }
    }
    Ok(())
}

/// Writes one checked row for each pair of an env and a row.
#[inline]
fn add(
    claim: &mut ClaimedLanes,
    call: &CallValues<'_, '_>,
    pairs: &[(usize, usize)],
    ids: &mut [i64],
) -> Result<()> {
    let ClaimedLanes { lanes, values, locks, writers, timeout, .. } = claim;
    let mut wait = Wait::new(*timeout);
    // Reserve, and start an episode where a row does not continue the open one.
    let plain = PlainSteps::of(values, call, pairs.len());
    for (at, &(env, row)) in pairs.iter().enumerate() {
        plain.as_ref().inspect(|plain| plain.prefetch_newest(writers, &pairs[at..]));
        let (writer, obs) = (&mut writers[env], |leaf| call.obs(leaf, row));
        if !writer.is_at(values, obs)
            || call.labels(row).is_some_and(|it| !writer.may_continue(&it))
        {
            let given = |leaf| call.obs_bytes(leaf, row);
            writer.reserve(values, locks, lead_rows(lanes, obs), given, &mut wait)?;
            writer.begin(values, call, obs);
        }
        if !call.flags(row).intersects(Flags::NO_NEXT) {
            writer.check_stacks(values, |leaf| call.stored(leaf, row))?;
        }
        writer.reserve(values, locks, 1, |leaf| call.stored(leaf, row).len(), &mut wait)?;
    }
    lanes.admit(pairs.len(), locks, &mut wait)?;

    // Fill and commit.
    PlainSteps::write_each(
        plain.as_ref(),
        writers,
        pairs,
        ids,
        #[inline(always)]
        |writer, row| {
            writer.step(values, call, row, call.flags(row), (|leaf| call.stored(leaf, row), call))
        },
    );
    pairs.iter().for_each(|&(env, row)| writers[env].set_labels(call.labels(row)));
    Ok(())
}
