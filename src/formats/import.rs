//! Tells other libraries' formats apart by their contents, whatever carries them.

use super::{d3rlpy, ding, minari, robomimic, tianshou};
use crate::Result;
use crate::dataset::import::layout::{self, StepGroups};
use crate::dataset::import::{Reading, episodes, flat, spelling};
use crate::dataset::{Group, StepSource};
use crate::error::ensure;

/// The steps in the tree whose root is `root`.
pub(super) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    ensure!(reading.episode_length != Some(0), Schema, "episode_length is 0; use 1 or more");
    if tianshou::import::is_its(root)? {
        return tianshou::import::open(root, reading);
    } else if ding::import::is_its(root)? {
        return ding::import::open(root, reading);
    } else if d3rlpy::is_its(root)? {
        return d3rlpy::open(root, reading);
    }
    let layout = StepGroups::find(root, reading)?;
    let (first, name) = (root.group(&layout.holders[0])?, spelling::leaf(&layout.holders[0]));
    let rules = if layout.holders.len() == 1 && !layout::is_numbered(name) {
        return flat::open(root, &layout, reading);
    } else if name.starts_with("episode_") && first.has("terminations")? {
        &minari::RULES
    } else if name.starts_with("demo_") && first.has("actions")? {
        &robomimic::RULES
    } else {
        &episodes::HAND_MADE
    };
    episodes::in_groups(rules, root, layout, reading)
}
