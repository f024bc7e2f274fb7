//! robomimic's demonstrations: a group `demo_N` for each episode.

use crate::dataset::import::assign::assign;
use crate::dataset::import::episodes::EpisodeRules;
use crate::dataset::import::marks::{TERMINATED, TRUNCATED};
use crate::dataset::import::spelling::{self, StepPart};
use crate::schema::top_key;

pub(super) const RULES: EpisodeRules = EpisodeRules {
    format: "robomimic",
    assign: |group, columns, reading| {
        // Raw demonstrations have only the simulator's states, which then serve as observations.
        let is_obs =
            |name: &str| name != "states" && spelling::part_of(top_key(name)) == StepPart::Obs;
        let has_obs = columns.iter().any(|(name, _)| is_obs(name));
        assign(group, columns, reading, |name| match spelling::part_of(name) {
            StepPart::Obs if has_obs && name == "states" => StepPart::Extra,
            // `dones` may mark success, on any number of steps. The group ends the episode.
            StepPart::Done => StepPart::Extra,
            part => part,
        })
    },
    ending: |table| {
        let dones = table.markers().find(|it| spelling::part_of(&it.name) == StepPart::Done);
        let last = table.rows - 1..table.rows;
        let is_set = dones.map(|it| table.test(it, &[last], |done| done != 0.0)).transpose()?;
        Ok(if is_set.is_some_and(|it| it[0]) { TERMINATED } else { TRUNCATED })
    },
};
