//! The demonstrations of robomimic and Isaac Lab: a group `demo_N` for each episode.

use crate::Result;
use crate::dataset::import::Reading;
use crate::dataset::import::assign::assign;
use crate::dataset::import::episodes::{EpisodeRules, PLAIN};
use crate::dataset::import::layout::{StepGroups, in_order_of_numbers};
use crate::dataset::import::marks::{TERMINATED, TRUNCATED};
use crate::dataset::import::spelling::{self, StepPart};
use crate::dataset::import::values::{ColumnData, row_of};
use crate::dataset::{Group, Member};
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
    ending: |table| Ok(if table.ends_with(StepPart::Done)? { TERMINATED } else { TRUNCATED }),
    ..PLAIN
};

/// The demonstrations that a list under `mask` names, if the user has chosen one.
pub(super) fn split(root: &Group, reading: &Reading) -> Result<Option<StepGroups>> {
    let Some(choice) = reading.groups().map(|it| it.trim_matches('/')) else { return Ok(None) };
    let path = format!("mask/{}", choice.strip_prefix("mask/").unwrap_or(choice));
    if (path != choice && root.has(choice)?) || !root.has("mask")? || !root.has("data")? {
        return Ok(None);
    }
    let list = match root.get(&path)? {
        Some(Member::Array(list)) => ColumnData::Stored(list),
        _ if path != choice => return Ok(None),
        _ => {
            let splits = root.group("mask")?.names()?;
            return Err(root.error(format_args!("has no split {path:?}; it has {splits:?}")));
        }
    };
    let field = list.field()?.ok().filter(|it| !it.dtype.is_number() && it.shape.is_empty());
    let (Some(field), Some(count @ 1..)) = (field, list.rows()) else {
        return Err(root.error(format_args!("has no names of demonstrations in {path:?}")));
    };
    let names = list.read(0..count, &field)?;
    let holder = |row| {
        let name = String::from_utf8_lossy(row_of(&names, row));
        format!("data/{}", name.trim_end_matches('\0'))
    };
    let mut holders: Vec<_> = (0..count).map(holder).collect();
    holders.sort_by_cached_key(|path| in_order_of_numbers(path));
    holders.dedup();
    Ok(Some(StepGroups { holders, others: Vec::new() }))
}
