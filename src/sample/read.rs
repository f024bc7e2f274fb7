//! Copying steps out by lane or by id, through the same plan, gather and validation as a draw.

use std::ops::Range;

use super::eligible::LaneView;
use super::gather::gather;
use super::output::OutputColumn;
use super::plan::{Plan, check_size};
use super::validate::until_whole;
use crate::batch::memory;
use crate::lane::{Flags, Lanes, Pins};
use crate::values::Values;
use crate::{Batch, Error, Result};

/// Gathers a plan of single steps. Unless they are pinned, the caller must validate them after.
fn copy(values: &Values, plan: &mut Plan, outputs: &[OutputColumn]) -> Result<Batch> {
    plan.items = plan.main.ids.len();
    let mut batch = Batch::new();
    gather(values, plan, outputs, &mut batch)?;
    Ok(batch)
}

/// Every step held in `chosen`, lane after lane, oldest first.
pub(crate) fn read(
    values: &Values,
    chosen: Range<usize>,
    outputs: &[OutputColumn],
) -> Result<Batch> {
    let lanes = &values.lanes;
    // This always needs the oldest rows, which a writer overwrites next, so it pins at once.
    let mut pins = Pins::new(lanes)?;
    let views: Vec<_> = chosen.map(|lane| LaneView::whole(lane, lanes.lane(lane).held())).collect();
    let mut plan = Plan { is_scan: true, ..Plan::default() };
    views.iter().filter(|view| view.rows() > 0).for_each(|view| plan.need(lanes, view, view.first));
    plan.keep_pinned(&mut pins);
    plan.main.reserve(views.iter().map(|view| view.rows() as usize).sum())?;
    for view in &views {
        values.read_all_ahead(view.lane(lanes), view.held.start..view.end);
        plan.push_held(lanes, view, view.first..view.end);
    }
    copy(values, &mut plan, outputs)
}

/// The steps in `rows`, which lie among `held` rows that the caller has pinned.
pub(crate) fn read_rows(
    values: &Values,
    lane: usize,
    held: crate::lane::HeldRows,
    rows: &[u64],
    outputs: &[OutputColumn],
) -> Result<Batch> {
    let lanes = &values.lanes;
    let view = LaneView::whole(lane, held);
    let mut plan = Plan { is_scan: true, ..Plan::default() };
    rows.iter().for_each(|&row| plan.main.push_step(lanes, &view, row));
    copy(values, &mut plan, outputs)
}

/// The steps with these ids, and zeros for -1.
pub(crate) fn get(values: &Values, ids: &[i64], outputs: &[OutputColumn]) -> Result<Batch> {
    let lanes = &values.lanes;
    check_size(ids.len() as u64)?;
    until_whole(lanes, |mut pins| {
        let mut plan = Plan { oldest: memory::with_capacity(ids.len())?, ..Plan::default() };
        plan.main.reserve(ids.len())?;
        lanes.find_held(ids, |at, lane, row, held| {
            let view = LaneView::whole(lane, *held);
            if plan.main.ids.len() < at {
                plan.main.pad_to(at);
            }
            plan.push_held(lanes, &view, row..row + 1);
            plan.need(lanes, &view, row);
        });
        plan.main.pad_to(ids.len());
        let gone = ids.iter().zip(&plan.main.ids).find(|(wanted, found)| wanted != found);
        gone.map_or(Ok(()), |(&id, _)| Err(Error::Gone(id)))?;
        pins.iter_mut().for_each(|pins| plan.keep_pinned(pins));
        match copy(values, &mut plan, outputs) {
            Err(error) if pins.is_none() && plan.explains(&error, lanes) => Ok(None),
            batch => Ok(Some(batch?).filter(|_| pins.is_some() || plan.was_intact(lanes))),
        }
    })
}

impl Plan {
    /// Adds the steps among `rows`, each as an item.
    #[inline]
    fn push_held(&mut self, lanes: &Lanes, view: &LaneView, rows: Range<u64>) {
        for row in rows.filter(|&row| view.flags(lanes, row).intersects(Flags::STEP)) {
            self.main.push_step(lanes, view, row);
        }
    }
}
