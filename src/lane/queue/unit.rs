//! What a queue's items are. These types are the stored form: their names are in files.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The unit that a queue was created with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum QueueUnit {
    Transitions,
    Sequences(StoredSequences),
    Episodes(StoredEpisodes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredSequences {
    pub length: usize,
    pub burn_in: usize,
    pub stride: usize,
    pub pad: Option<bool>,
    pub cross_episodes: bool,
    pub closing_rows: Option<String>,
    pub first_only: Vec<String>,
    pub previous: Vec<String>,
    pub n_step: usize,
    pub gamma: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredEpisodes {
    pub max_length: Option<usize>,
    pub closing_rows: Option<String>,
}

impl QueueUnit {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("strings and numbers always serialise")
    }

    /// How many steps before its anchor an item shows.
    pub fn steps_behind(&self) -> u64 {
        let Self::Sequences(unit) = self else { return 0 };
        (unit.burn_in as u64).saturating_add(u64::from(!unit.previous.is_empty()))
    }

    /// How many of an open episode's newest `steps` may become anchors only once more are written.
    pub fn steps_undecided(&self, steps: u64) -> u64 {
        match self {
            Self::Transitions => 0,
            Self::Sequences(unit) => {
                let ahead = unit.length.saturating_add(unit.n_step).saturating_sub(2) as u64;
                // A sequence that begins at a closing row has its episode's last step for an anchor.
                steps.min(ahead.max(unit.closing_rows.is_some().into()))
            }
            Self::Episodes(unit) if unit.max_length.is_some_and(|it| steps > it as u64) => 0,
            Self::Episodes(_) => steps,
        }
    }

    /// Whether an item may go on into its lane's next episode.
    pub fn crosses_episodes(&self) -> bool {
        matches!(self, Self::Sequences(unit) if unit.cross_episodes)
    }

    /// The fewest rows of a lane in which an item can be completed. `depth` is how many rows a
    /// step's observation reaches back.
    pub fn least_rows(&self, depth: u64) -> u64 {
        let ahead = if let Self::Sequences(_) = self { self.steps_undecided(u64::MAX) } else { 0 };
        let reset = if self.crosses_episodes() { depth } else { 0 };
        self.steps_behind().saturating_add(ahead).saturating_add(depth + reset + 1)
    }

    /// The same items, without the options that only change how a batch shows them.
    pub fn items(&self) -> Self {
        match self.clone() {
            Self::Transitions => Self::Transitions,
            Self::Sequences(unit) => Self::Sequences(StoredSequences {
                pad: Some(unit.pad == Some(true) && !unit.cross_episodes),
                closing_rows: unit.closing_rows.map(|_| String::new()),
                first_only: Vec::new(),
                previous: Vec::from_iter(unit.previous.first().map(|_| String::new())),
                gamma: None,
                ..unit
            }),
            Self::Episodes(unit) => Self::Episodes(StoredEpisodes { closing_rows: None, ..unit }),
        }
    }
}

/// As a user would write it, with the options that decide what the items are.
impl fmt::Display for QueueUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transitions => write!(f, "Transitions()"),
            Self::Episodes(StoredEpisodes { max_length: None, .. }) => write!(f, "Episodes()"),
            Self::Episodes(StoredEpisodes { max_length: Some(most), .. }) => {
                write!(f, "Episodes(max_length={most})")
            }
            Self::Sequences(unit) => {
                let pad = |pad| format!("pad={}", if pad { "True" } else { "False" });
                let options = [
                    (unit.burn_in > 0).then(|| format!("burn_in={}", unit.burn_in)),
                    (unit.stride > 1).then(|| format!("stride={}", unit.stride)),
                    unit.pad.map(pad),
                    unit.cross_episodes.then(|| "cross_episodes=True".into()),
                    unit.closing_rows.as_ref().map(|style| format!("closing_rows={style:?}")),
                    (!unit.previous.is_empty()).then(|| format!("previous={:?}", unit.previous)),
                    (unit.n_step > 1).then(|| format!("n_step={}", unit.n_step)),
                    unit.gamma.map(|gamma| format!("gamma={gamma}")),
                ];
                write!(f, "Sequences({}", unit.length)?;
                options.iter().flatten().try_for_each(|option| write!(f, ", {option}"))?;
                write!(f, ")")
            }
        }
    }
}
