//! What a user says about a file, and how errors advise it.

use std::collections::BTreeSet;

use super::spelling::{self, StepPart};
use crate::schema::top_key;

/// How errors name [`Reading::episode_length`], for Python and for the command line.
pub(crate) const EPISODE_LENGTH: &str = "episode_length=N (--episode-length N)";

/// What the user says about a file that does not say it itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reading {
    /// Our keys, each with the name of an array or group in the file. An empty name says that
    /// the file has no such column. The empty key names the groups that hold the steps.
    pub keys: Vec<(String, String)>,
    /// An episode is truncated after so many steps.
    pub episode_length: Option<usize>,
    /// The height and width to which images are resized.
    pub image_size: Option<[usize; 2]>,
}

impl Reading {
    /// The groups that were chosen to hold the steps, as a pattern.
    pub(crate) fn groups(&self) -> Option<&str> {
        self.keys.iter().find(|(ours, _)| ours.is_empty()).map(|(_, theirs)| theirs.as_str())
    }

    /// Our keys that name a column, each with its path.
    pub(crate) fn paths(&self) -> impl Iterator<Item = (&str, &str)> {
        let keys = self.keys.iter().map(|(ours, theirs)| (&**ours, theirs.trim_matches('/')));
        keys.filter(|(ours, path)| !ours.is_empty() && !path.is_empty())
    }

    /// Whether the user said that no column plays `part`.
    pub(crate) fn denies(&self, part: StepPart) -> bool {
        self.keys.iter().any(|(ours, theirs)| theirs.is_empty() && spelling::part_of(ours) == part)
    }

    /// The same, with each of `names` as a part of the observation, unless the user has named one.
    pub(crate) fn with_observations(&self, names: &[&str]) -> Self {
        let mut reading = self.clone();
        if self.paths().all(|(ours, _)| spelling::part_of(top_key(ours)) != StepPart::Obs) {
            let is_free = |name: &&&str| !self.paths().any(|(_, path)| top_key(path) == **name);
            let names: BTreeSet<_> = names.iter().filter(is_free).collect();
            reading.keys.extend(names.iter().map(|name| (format!("obs/{name}"), name.to_string())));
        }
        reading
    }

    /// The same, with the paths that lead into `group` given from there.
    pub(crate) fn within(&self, group: &str) -> Self {
        let mut within = self.clone();
        for (_, theirs) in within.keys.iter_mut().filter(|(ours, _)| !ours.is_empty()) {
            if let Some(rest) = theirs.trim_matches('/').strip_prefix(&format!("{group}/")) {
                *theirs = rest.into();
            }
        }
        within
    }
}

/// One entry of `keys`, as it is typed in Python and on the command line.
pub(crate) fn key_option(ours: &str, theirs: &str) -> String {
    let word = format!("{ours}={theirs}");
    let is_plain = word.chars().all(|it| it.is_alphanumeric() || "=/_.-".contains(it));
    // zsh expands a word that starts with `=`.
    let word = if is_plain && !ours.is_empty() { word } else { format!("{word:?}") };
    format!("keys={{{ours:?}: {theirs:?}}} (--key {word})")
}

/// The first few names, for a message.
pub(crate) fn listing(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 20;
    let shown: Vec<_> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    format!("{shown:?}{}", if names.len() > SHOWN { " and more" } else { "" })
}
