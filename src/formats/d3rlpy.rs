//! What d3rlpy 2 dumps: `KEY_N` for each key of episode N, or `KEY_N_M` for the members of a tuple.

use std::collections::BTreeMap;

use crate::Result;
use crate::dataset::import::episodes::{self, EpisodeRules, PLAIN};
use crate::dataset::import::{Reading, marks, values::ColumnData};
use crate::dataset::{Group, StepSource};

const RULES: EpisodeRules = EpisodeRules {
    format: "d3rlpy",
    ending: |_| Ok(marks::TRUNCATED),
    has_attributes: false,
    ..PLAIN
};
const SETTINGS: [&str; 3] = ["columns", "num_episodes", "version"];

pub(super) fn is_its(root: &Group) -> Result<bool> {
    Ok(root.has("columns")? && root.has("num_episodes")? && root.has("actions_0")?)
}

pub(super) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn StepSource>> {
    let (mut episodes, mut left_out) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for name in root.names()?.into_iter().filter(|name| !SETTINGS.contains(&&**name)) {
        match episode_and_key(&name) {
            Some((episode, key)) => episodes.entry(episode).or_default().push((key, name)),
            None => left_out.push(format!("{name:?} (of no episode)")),
        }
    }
    let (root, episodes) = (root.clone(), Vec::from_iter(episodes.into_values()));
    let count = episodes.len();
    let columns = move |number: usize| {
        let open = |(key, name): &(String, String)| {
            Ok((key.clone(), ColumnData::Stored(root.array(name)?)))
        };
        Ok((root.clone(), episodes[number].iter().map(open).collect::<Result<_>>()?))
    };
    episodes::open(&RULES, count, Box::new(columns), reading, left_out)
}

fn episode_and_key(name: &str) -> Option<(u64, String)> {
    fn numbered(name: &str) -> Option<(&str, u64)> {
        name.rsplit_once('_').and_then(|(stem, number)| Some((stem, number.parse().ok()?)))
    }
    let (stem, last) = numbered(name)?;
    Some(
        numbered(stem)
            .map_or((last, stem.into()), |(key, episode)| (episode, format!("{key}/{last}"))),
    )
}
