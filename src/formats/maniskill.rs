//! ManiSkill's trajectories: a group `traj_N` for each episode.

use crate::Result;
use crate::dataset::Group;
use crate::dataset::import::assign::assign;
use crate::dataset::import::episodes::{EpisodeRules, PLAIN};
use crate::dataset::import::marks::{TERMINATED, TRUNCATED};
use crate::dataset::import::spelling::{self, StepPart};
use crate::schema::top_key;

pub(super) fn is_trajectory(name: &str, group: &Group) -> Result<bool> {
    let has_outcome = || Ok(group.has("success")? && group.has("terminated")?);
    let has_states = group.has("env_states")? || group.has("env_init_state")?;
    if name.starts_with("traj_") && !has_states {
        has_outcome()
    } else {
        Ok(name.starts_with("traj_"))
    }
}

pub(super) const RULES: EpisodeRules = EpisodeRules {
    format: "maniskill",
    assign: |group, columns, reading| {
        // Raw demonstrations have only the simulator's states, which then serve as observations.
        let has_obs = columns.iter().any(|it| spelling::part_of(top_key(&it.0)) == StepPart::Obs);
        assign(group, columns, reading, |name| match spelling::part_of(name) {
            _ if name == "env_states" && !has_obs => StepPart::Obs,
            // A recording goes on after success or the time limit. The group ends the episode.
            StepPart::Terminated | StepPart::Truncated => StepPart::Extra,
            part => part,
        })
    },
    ending: |table| {
        let mut ending = 0;
        for (part, mark) in [(StepPart::Terminated, TERMINATED), (StepPart::Truncated, TRUNCATED)] {
            ending |= if table.ends_with(part)? { mark } else { 0 };
        }
        Ok(ending)
    },
    ..PLAIN
};
