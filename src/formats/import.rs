//! Tells other libraries' formats apart by their contents, whatever carries them.

use super::{
    aloha, d3rlpy, ding, dreamer, imitation, maniskill, minari, robohive, robomimic, sb3, tianshou,
};
use crate::Result;
use crate::dataset::import::layout::{self, StepGroups};
use crate::dataset::import::{Reading, episodes, flat, spelling};
use crate::dataset::{Group, StepSource};
use crate::error::ensure;

type Recognise = fn(&Group) -> Result<bool>;
type Open = fn(&Group, &Reading) -> Result<Box<dyn StepSource>>;

/// The formats that lay out a whole file in a way of their own.
const OWN_LAYOUTS: [(&str, Recognise, Open); 5] = [
    ("Tianshou", tianshou::import::is_its, tianshou::import::open),
    ("DI-engine", ding::import::is_its, ding::import::open),
    ("d3rlpy", d3rlpy::is_its, d3rlpy::open),
    ("Stable-Baselines3", sb3::is_its, sb3::open),
    ("imitation", imitation::is_its, imitation::open),
];

/// The library whose file `root` is, if its rows cannot be read as those of one episode.
pub(super) fn of_its_own(root: &Group) -> Result<Option<&'static str>> {
    for (library, is_its, _) in OWN_LAYOUTS {
        if is_its(root)? {
            return Ok(Some(library));
        }
    }
    Ok(if flat::is_ogbench(root)? {
        Some("OGBench")
    } else {
        (root.has("discrete_action")? && root.has("terminals")?).then_some("d3rlpy")
    })
}

/// The steps in the tree whose root is `root`.
pub(super) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    ensure!(reading.episode_length != Some(0), Schema, "episode_length is 0; use 1 or more");
    for (_, is_its, open) in OWN_LAYOUTS {
        if is_its(root)? {
            return open(root, reading);
        }
    }
    let layout = match robomimic::split(root, reading)? {
        Some(split) => split,
        None => StepGroups::find(root, reading)?,
    };
    if let Some((rules, losses)) = dreamer::rules(root, &layout.holders, reading)? {
        let mut source = episodes::in_groups(rules, root, layout, reading)?;
        source.relabel(None, losses);
        return Ok(source);
    }
    let (first, name) = (root.group(&layout.holders[0])?, spelling::leaf(&layout.holders[0]));
    // Alone, such a file shows no end, and so is refused like any other until it is given one.
    let is_aloha = aloha::is_episode(&first)?;
    let is_flat = layout.holders.len() == 1 && !layout::is_numbered(name);
    let rules = if is_flat && !(is_aloha && reading.episode_length.is_some()) {
        return flat::open(root, &layout, reading);
    } else if name.starts_with("episode_") && first.has("terminations")? {
        &minari::RULES
    } else if name.starts_with("demo_") && first.has("actions")? {
        &robomimic::RULES
    } else if maniskill::is_trajectory(name, &first)? {
        &maniskill::RULES
    } else if robohive::is_trial(name, &first)? {
        &robohive::RULES
    } else if imitation::is_trajectory(&first)? {
        &imitation::RULES
    } else if is_aloha {
        &aloha::RULES
    } else {
        &episodes::HAND_MADE
    };
    episodes::in_groups(rules, root, layout, reading)
}
