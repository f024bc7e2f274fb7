//! RoboHive's rollouts: a group `TrialN` for each episode, whose last row has NaN as its action.

use crate::Result;
use crate::dataset::Group;
use crate::dataset::import::conventions::close_at_ends;
use crate::dataset::import::episodes::{EpisodeRules, PLAIN};
use crate::dataset::import::marks::{END, TERMINATED, TRUNCATED};
use crate::dataset::import::spelling::StepPart;

pub(super) fn is_trial(name: &str, group: &Group) -> Result<bool> {
    Ok(name.starts_with("Trial") && group.has("done")? || group.has("env_infos/rwd_dict")?)
}

pub(super) const RULES: EpisodeRules = EpisodeRules {
    format: "robohive",
    rows: |table, marks, _| {
        let (last, last_row) = (table.rows - 1, table.rows - 1..table.rows);
        let Some(action) = table.find(StepPart::Action) else { return Ok(&[]) };
        if table.has_closing_row || !table.test(action, &[last_row], f64::is_nan)?[0] {
            return Ok(&[]);
        }
        // The group ends the episode. A rollout that is not done has reached its horizon.
        marks[..last].iter_mut().for_each(|mark| *mark &= !END);
        marks[last] |= if marks[last] & TERMINATED == 0 { TRUNCATED } else { 0 };
        close_at_ends(marks);
        Ok(&[StepPart::Reward, StepPart::Extra])
    },
    ..PLAIN
};
