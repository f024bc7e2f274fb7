//! Steps that were disabled or enabled after a recording's file had taken them.
//!
//! Files never change, so the next one lists which of the earlier steps that are still held are
//! disabled now. A load believes the newest file that covers a step.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::lane::Lane;

/// The disabled steps of one lane, from row `first` up to the steps of the file that has this.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredDisabled {
    pub first: u64,
    /// In rising order, the first row of each run and the row after its last.
    runs: Vec<(u64, u64)>,
}

impl StoredDisabled {
    /// Of the steps that `lane` holds below row `end`.
    pub fn of(lane: Lane<'_>, end: u64) -> Self {
        let mut runs: Vec<(u64, u64)> = Vec::new();
        for row in lane.lanes.disabled_rows(lane.held()).take_while(|&row| row < end) {
            match runs.last_mut() {
                Some(run) if run.1 == row => run.1 += 1,
                _ => runs.push((row, row + 1)),
            }
        }
        // A row that was overwritten meanwhile looked enabled.
        Self { first: lane.held().first, runs }
    }
}

/// What later files say of the steps that one file has of a lane, oldest first.
#[derive(Default)]
pub(super) struct LateDisabled(Vec<Rc<StoredDisabled>>);

impl LateDisabled {
    pub fn push(&mut self, newer: &Rc<StoredDisabled>) {
        self.0.retain(|older| older.first < newer.first);
        self.0.push(newer.clone());
    }

    /// Whether the step in `row` is disabled. None if no later file covers it.
    pub fn get(&self, row: u64) -> Option<bool> {
        let covering = self.0.partition_point(|it| it.first <= row).checked_sub(1)?;
        let runs = &self.0[covering].runs;
        Some(runs.get(runs.partition_point(|run| run.1 <= row)).is_some_and(|run| run.0 <= row))
    }
}
