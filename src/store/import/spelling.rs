//! What people call their columns. Lists of spellings hold names in the form of [`plain`].

/// What a column means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Obs,
    NextObs,
    Action,
    Reward,
    Terminated,
    Truncated,
    /// The episode ended, for either reason.
    Done,
    /// The opposite of `Done` or, beside it, of `Terminated`.
    NotDone,
    /// Every end, in a file whose other flags mark only some.
    EpisodeDone,
    HasNext,
    Priority,
    Extra,
}

impl Part {
    /// Its key in a batch, or in `keys`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Obs => "obs",
            Self::NextObs => "next_obs",
            Self::Action => "action",
            Self::Reward => "reward",
            Self::Terminated => "terminated",
            Self::Truncated => "truncated",
            Self::Done => "done",
            Self::NotDone => "not_done",
            Self::EpisodeDone => "episode_done",
            Self::HasNext => "has_next",
            Self::Priority => "priority",
            Self::Extra => "",
        }
    }

    /// Whether it may be a group of columns, each of any shape.
    pub fn is_nested(self) -> bool {
        matches!(self, Self::Obs | Self::NextObs | Self::Action | Self::Reward | Self::Extra)
    }

    /// Whether it tells where episodes end.
    pub fn is_end_flag(self) -> bool {
        !self.is_nested() && !matches!(self, Self::HasNext | Self::Priority)
    }
}

/// The parts that every step has.
pub(super) const REQUIRED: [Part; 3] = [Part::Obs, Part::Action, Part::Reward];

pub(super) const SPELLINGS: [(Part, &str); 11] = [
    (Part::Obs, "ob observation state o s obs0 obs1 obst"),
    (
        Part::NextObs,
        "nextob obsnext nextobservation observationnext observationsnext nextstate statenext \
         statesnext newob newobservation newstate obs2 obstp1 state2 o2 s2 sprime snext",
    ),
    (Part::Action, "action act ac a"),
    (Part::Reward, "reward rew r"),
    (
        Part::Terminated,
        "terminated terminal termination terminate isterminal isterminated term terminal1 \
         terminals1",
    ),
    (
        Part::Truncated,
        "truncated truncation truncate timeout istruncated trunc timelimit timedout istimeout",
    ),
    (Part::Done, "done d isdone"),
    (Part::NotDone, "notdone notterminal nonterminal notterminated"),
    (Part::EpisodeDone, "episodedone episodeterminal donesfloat"),
    (Part::HasNext, "hasnext"),
    (Part::Priority, "priority prioritie"),
];

/// Extras that number the episodes.
pub(super) const EPISODE: &str = "episode episodeid episodeindex episodeidx episodenum \
    episodenumber epid epidx trajid trajidx trajindex trajectoryid trajectoryindex";
/// Extras that number the environments.
pub(super) const ENVIRONMENT: &str = "envid envidx envindex";
/// Extras that count the steps of an episode.
pub(super) const STEP: &str = "step timestep stepid stepidx stepindex episodestep frameindex";
/// Extras that are set on an episode's first row, or that list those rows.
pub(super) const IS_FIRST: &str = "isfirst episodestart";
/// Extras that are set on an episode's last step, or that list the rows after those.
pub(super) const EPISODE_END: &str = "episodeend isend endofepisode";
/// RLDS's flag of an episode's last row.
pub(super) const IS_LAST: &str = "islast";
/// dm_env's kind of row: 0 first, 1 middle, 2 last.
pub(super) const STEP_TYPE: &str = "steptype";
/// Lists of the episodes' lengths.
pub(super) const LENGTHS: &str =
    "episodelength episodelen eplength eplen trajlength trajlen trajectorylength pathlength";
/// Numbers that say how many rows of a preallocated file were filled.
pub(super) const FILLED: &str = "size count length numstep nstep numtransition totalstep";
/// Numbers that say which row of a ring is written next.
pub(super) const WRITE_POSITION: &str = "ptr pointer po idx index";
/// Groups that describe the steps, whatever their members are called.
pub(super) const DESCRIPTIONS: &str =
    "meta metadata stat statistic normalization normalizer spec space config";

/// A name without case, punctuation or a plural's `s`.
fn plain(name: &str) -> String {
    let mut plain = name.to_lowercase();
    plain.retain(char::is_alphanumeric);
    if plain.len() > 1 && plain.ends_with('s') {
        plain.pop();
    }
    plain
}

pub(super) fn is_one_of(name: &str, spellings: &str) -> bool {
    let name = plain(name);
    spellings.split(' ').any(|spelling| spelling == name)
}

/// The part of a path after its last `/`.
pub(super) fn leaf(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The part that a column of this name usually plays.
pub(super) fn part_of(name: &str) -> Part {
    // Only punctuation tells these from the observation.
    if matches!(name, "s_" | "s'" | "obs_" | "state_" | "states_" | "observation_") {
        return Part::NextObs;
    }
    let name = plain(name);
    let spelled = SPELLINGS.iter().find(|(_, all)| all.split(' ').any(|one| one == name));
    spelled.map_or(Part::Extra, |&(part, _)| part)
}

/// Whether an extra of this key is an environment's report of a time limit.
pub(super) fn is_time_limit(key: &str) -> bool {
    let info = key.strip_prefix("info/");
    is_one_of(info.unwrap_or(key), "timelimittruncated")
        || info.is_some_and(|name| part_of(name) == Part::Truncated)
}

/// What a name that has no known spelling suggests about a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hint {
    Start,
    TimeLimit,
    End,
}

pub(super) fn hint(name: &str) -> Option<Hint> {
    let (name, mut words) = (leaf(name), vec![String::new()]);
    for (before, letter) in [' '].into_iter().chain(name.chars()).zip(name.chars()) {
        if !letter.is_alphabetic() || (before.is_lowercase() && letter.is_uppercase()) {
            words.push(String::new());
        }
        words.last_mut()?.extend(letter.to_lowercase().filter(|it| it.is_alphabetic()));
    }
    words.retain(|word| !word.is_empty());
    let starts_a_word =
        |stems: &str| stems.split(' ').any(|stem| words.iter().any(|word| word.starts_with(stem)));
    let last = words.last()?;
    if ["trunc", "timeout", "timedout", "timelimit"].iter().any(|it| plain(name).contains(it)) {
        Some(Hint::TimeLimit)
    } else if is_one_of(last, "first start begin") {
        Some(Hint::Start)
    } else if starts_a_word("done termin absorb finish continu alive dead reset gameover")
        || is_one_of(last, "term end ended last final over cont discount")
        || is_one_of(name, "mask")
    {
        Some(Hint::End)
    } else {
        None
    }
}

/// Whether a flat file's dataset of this name loads as an extra under the same name.
pub(crate) fn is_plain_extra(name: &str) -> bool {
    part_of(name) == Part::Extra && !matches!(name, "infos" | "metadata")
}
