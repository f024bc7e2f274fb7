//! What people call their columns. Lists of spellings hold names in the form of [`plain`].

/// What a column means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StepPart {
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

impl StepPart {
    /// Its key in a batch, or in `keys`.
    pub fn key(self) -> &'static str {
        SPELLINGS.iter().find(|it| it.0 == self).map_or("", |it| it.1)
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
pub(crate) const REQUIRED: [StepPart; 3] = [StepPart::Obs, StepPart::Action, StepPart::Reward];

/// Each part with its key, and the names that it has in files.
pub(crate) const SPELLINGS: [(StepPart, &str, &str); 11] = [
    (StepPart::Obs, "obs", "ob observation state o s obs0 obs1 obst"),
    (
        StepPart::NextObs,
        "next_obs",
        "nextob obsnext nextobservation observationnext observationsnext nextstate statenext \
         statesnext newob newobservation newstate obs2 obstp1 state2 o2 s2 sprime snext",
    ),
    (StepPart::Action, "action", "action act ac a"),
    (StepPart::Reward, "reward", "reward rew r"),
    (
        StepPart::Terminated,
        "terminated",
        "terminated terminal termination terminate isterminal isterminated term terminal1 \
         terminals1",
    ),
    (
        StepPart::Truncated,
        "truncated",
        "truncated truncation truncate timeout istruncated trunc timelimit timedout istimeout",
    ),
    (StepPart::Done, "done", "done d isdone"),
    (StepPart::NotDone, "not_done", "notdone notterminal nonterminal notterminated"),
    (StepPart::EpisodeDone, "episode_done", "episodedone episodeterminal donesfloat"),
    (StepPart::HasNext, "has_next", "hasnext"),
    (StepPart::Priority, "priority", "priority prioritie"),
];

/// Extras that number the episodes.
pub(crate) const EPISODE: &str = "episode episodeid episodeindex episodeidx episodenum \
    episodenumber epid epidx trajid trajidx trajindex trajectoryid trajectoryindex";
/// Extras that number the environments.
pub(crate) const ENVIRONMENT: &str = "envid envidx envindex";
/// Extras that count the steps of an episode.
pub(crate) const STEP: &str = "step timestep stepid stepidx stepindex episodestep frameindex";
/// Extras that are set on an episode's first row, or that list those rows.
pub(crate) const IS_FIRST: &str = "isfirst episodestart";
/// Extras that are set on an episode's last step, or that list the rows after those.
pub(crate) const EPISODE_END: &str = "episodeend isend endofepisode";
/// RLDS's flag of an episode's last row.
pub(crate) const IS_LAST: &str = "islast";
/// dm_env's kind of row: 0 first, 1 middle, 2 last.
pub(crate) const STEP_TYPE: &str = "steptype";
/// Lists of the episodes' lengths.
pub(crate) const LENGTHS: &str =
    "episodelength episodelen eplength eplen trajlength trajlen trajectorylength pathlength";
/// Numbers that say how many rows of a preallocated file were filled.
pub(crate) const FILLED: &str = "size count length numstep nstep numtransition totalstep";
/// Numbers that say which row of a ring is written next.
pub(crate) const WRITE_POSITION: &str = "ptr pointer po idx index";
/// Groups that describe the steps, whatever their members are called.
pub(crate) const DESCRIPTIONS: &str =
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

pub(crate) fn is_one_of(name: &str, spellings: &str) -> bool {
    let name = plain(name);
    spellings.split(' ').any(|spelling| spelling == name)
}

/// The part of a path after its last `/`.
pub(crate) fn leaf(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The part that a column of this name usually plays.
pub(crate) fn part_of(name: &str) -> StepPart {
    // Only punctuation tells these from the observation.
    if matches!(name, "s_" | "s'" | "obs_" | "state_" | "states_" | "observation_") {
        return StepPart::NextObs;
    }
    let name = plain(name);
    let spelled = SPELLINGS.iter().find(|(.., all)| all.split(' ').any(|one| one == name));
    spelled.map_or(StepPart::Extra, |it| it.0)
}

/// Whether an extra of this key is an environment's report of a time limit.
pub(crate) fn is_time_limit(key: &str) -> bool {
    let info = key.strip_prefix("info/");
    is_one_of(info.unwrap_or(key), "timelimittruncated")
        || info.is_some_and(|name| part_of(name) == StepPart::Truncated)
}

/// What a name that has no known spelling suggests about a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hint {
    Start,
    TimeLimit,
    End,
}

pub(crate) fn hint(name: &str) -> Option<Hint> {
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
    part_of(name) == StepPart::Extra && !matches!(name, "infos" | "metadata")
}
