//! What people call their columns, and the user's word where that is not enough.

use std::collections::BTreeSet;

use super::input::Values;
use super::table::{Found, Part};
use crate::Result;
use crate::schema::{is_under, top_key};
use crate::store::hdf5::Group;

/// Names in the form of [`plain`].
const SPELLINGS: [(Part, &str); 9] = [
    (Part::Obs, "ob observation state o s obs1 obst"),
    (
        Part::NextObs,
        "nextob obsnext nextobservation observationnext observationsnext nextstate statenext \
         statesnext newob newobservation newstate obs2 obstp1 state2 o2 s2 sprime snext",
    ),
    (Part::Action, "action act ac a"),
    (Part::Reward, "reward rew r"),
    (Part::Terminated, "terminated terminal termination terminate isterminal isterminated"),
    (Part::Truncated, "truncated truncation truncate timeout istruncated"),
    (Part::Done, "done d isdone episodeterminal"),
    (Part::HasNext, "hasnext"),
    (Part::Priority, "priority prioritie"),
];

/// Extras that number the episodes.
pub(super) const EPISODE: &str = "episode episodeid episodeindex episodeidx trajid trajectoryid";
/// Extras that are set on an episode's first step.
pub(super) const IS_FIRST: &str = "isfirst episodestart";
/// Extras that tell a truncation among the steps that are `done`.
pub(super) const TIME_LIMIT: &str = "infotimelimittruncated timelimittruncated";

/// Our keys, each with the name of a dataset or group in the file.
pub(crate) type Keys = [(String, String)];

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

/// The part that a column of this name usually plays.
pub(super) fn part_of(name: &str) -> Part {
    // Only punctuation tells these from the observation.
    if matches!(name, "s_" | "s'" | "obs_" | "state_" | "states_" | "observation_") {
        return Part::NextObs;
    }
    let spelled = SPELLINGS.iter().find(|(_, spellings)| is_one_of(name, spellings));
    spelled.map_or(Part::Extra, |&(part, _)| part)
}

/// Whether a flat file's dataset of this name loads as an extra under the same name.
pub(crate) fn is_plain_extra(name: &str) -> bool {
    part_of(name) == Part::Extra && !matches!(name, "infos" | "metadata")
}

/// A dataset or group of the file, and what it becomes.
struct Claim {
    path: String,
    part: Part,
    below: String,
}

/// Gives each of the named `columns` of `origin` its part: by `keys`, else by its name.
pub(super) fn assign(
    origin: &Group,
    columns: Vec<(String, Values)>,
    keys: &Keys,
) -> Result<Vec<Found>> {
    let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
    let mut claims = Vec::new();
    for (ours, theirs) in keys {
        let path = theirs.trim_matches('/').to_owned();
        if !names.iter().any(|name| is_under(name, &path)) {
            let listed = listing(&names);
            return Err(
                origin.error(format_args!("lacks {theirs:?}, named in keys=; it has {listed}"))
            );
        }
        let (top, rest) = ours.split_once('/').unwrap_or((ours, ""));
        let part = part_of(top);
        claims.push(Claim {
            path,
            part,
            below: if part == Part::Extra { ours } else { rest }.into(),
        });
    }
    // Scalars describe the file, whatever they are called.
    let free: BTreeSet<_> = (columns.iter())
        .filter(|(_, values)| !matches!(values, Values::Stored(it) if it.shape().is_empty()))
        .filter(|(name, _)| !claims.iter().any(|claim| is_under(name, &claim.path)))
        .map(|(name, _)| top_key(name))
        .collect();
    let spelled =
        |part| free.iter().copied().filter(|top| part_of(top) == part).collect::<Vec<_>>();
    claim_successors(&mut claims, &names);
    // Successors of the observations that the user passed over are not the chosen ones'.
    let is_displaced =
        claims.iter().any(|it| it.part == Part::Obs) && !spelled(Part::Obs).is_empty();
    for (part, _) in SPELLINGS {
        if claims.iter().any(|claim| claim.part == part) || (part == Part::NextObs && is_displaced)
        {
            continue;
        }
        let key = part.key();
        match spelled(part)[..] {
            [only] => claims.push(Claim { path: only.into(), part, below: String::new() }),
            [first, second, ..] => {
                return Err(origin.error(format_args!(
                    "has both {first:?} and {second:?}, and either could be {key:?}; \
                     choose with keys={{{key:?}: {first:?}}}"
                )));
            }
            [] if matches!(part, Part::Obs | Part::Action) => {
                return Err(origin.error(format_args!(
                    "is in no known format and has nothing that looks like {key:?}; if it is among \
                     {}, name it with keys={{{key:?}: ...}}",
                    listing(&names)
                )));
            }
            [] => {}
        }
    }
    Ok(columns.into_iter().map(|(name, values)| place(&claims, name, values)).collect())
}

/// Where the user named only the observations, finds `next_NAME` or `NAME_next` for each.
fn claim_successors(claims: &mut Vec<Claim>, names: &[&str]) {
    let successor = |obs: &Claim| {
        let (folder, leaf) = obs.path.split_at(obs.path.rfind('/').map_or(0, |slash| slash + 1));
        let paths = [
            format!("{folder}next_{leaf}"),
            format!("next_{}", obs.path),
            format!("{}_next", obs.path),
        ];
        let path = paths.into_iter().find(|path| names.iter().any(|name| is_under(name, path)))?;
        Some(Claim { path, part: Part::NextObs, below: obs.below.clone() })
    };
    if claims.iter().all(|claim| claim.part != Part::NextObs) {
        let observations = claims.iter().filter(|claim| claim.part == Part::Obs);
        let successors: Option<Vec<_>> = observations.map(successor).collect();
        claims.extend(successors.into_iter().flatten());
    }
}

fn place(claims: &[Claim], name: String, values: Values) -> Found {
    let claim = claims.iter().filter(|it| is_under(&name, &it.path)).max_by_key(|it| it.path.len());
    let (part, below) = match (claim, name.strip_prefix("infos/")) {
        (Some(claim), _) => (claim.part, format!("{}{}", claim.below, &name[claim.path.len()..])),
        (None, Some(info)) => (Part::Extra, format!("info/{info}")),
        (None, None) => (Part::Extra, name.clone()),
    };
    Found { part, below: below.trim_start_matches('/').into(), name, values }
}

/// The first few names, for a message.
fn listing(names: &[&str]) -> String {
    const SHOWN: usize = 20;
    let more = if names.len() > SHOWN { " and more" } else { "" };
    format!("{:?}{more}", &names[..names.len().min(SHOWN)])
}
