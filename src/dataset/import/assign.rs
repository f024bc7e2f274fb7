//! Gives each of a file's columns its part in a step: by the user's word, else by its name.

use std::collections::BTreeSet;

use super::reading::{Reading, key_option, listing};
use super::spelling::{self, StepPart};
use super::values::{ColumnData, NamedData};
use crate::Result;
use crate::dataset::Group;
use crate::error::ensure;
use crate::schema::{is_under, top_key};

/// A column and its part.
pub(crate) struct Assigned {
    pub part: StepPart,
    /// Its key below the part's, often empty; all of an extra's.
    pub below: String,
    /// What the file calls it.
    pub name: String,
    pub values: ColumnData,
    /// Whether `keys` named it, so that its part is in no doubt.
    pub is_chosen: bool,
}

/// A dataset or group of the file, and what it becomes.
struct Assignment {
    path: String,
    part: StepPart,
    below: String,
    is_chosen: bool,
}

/// `part_of` is the format's rule for a name that `reading` does not mention.
pub(crate) fn assign(
    origin: &Group,
    columns: Vec<NamedData>,
    reading: &Reading,
    part_of: impl Fn(&str) -> StepPart,
) -> Result<Vec<Assigned>> {
    let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
    let mut claims = chosen(origin, &names, reading)?;
    claim_successors(&mut claims, &names);
    // Scalars describe the file, whatever they are called.
    let free: BTreeSet<_> = (columns.iter())
        .filter(|(_, values)| !values.is_scalar())
        .filter(|(name, _)| !claims.iter().any(|claim| is_under(name, &claim.path)))
        .map(|(name, _)| top_key(name))
        .collect();
    let free: Vec<_> = free.into_iter().map(|top| (top, part_of(top))).collect();
    let spelled = |part| free.iter().filter(|it| it.1 == part).map(|it| it.0).collect::<Vec<_>>();
    // Successors of the observations that the user passed over are not the chosen ones'.
    let is_displaced =
        claims.iter().any(|it| it.part == StepPart::Obs) && !spelled(StepPart::Obs).is_empty();
    for (part, key, _) in spelling::SPELLINGS {
        if claims.iter().any(|claim| claim.part == part)
            || reading.denies(part)
            || (part == StepPart::NextObs && is_displaced)
        {
            continue;
        }
        match spelled(part)[..] {
            [only] => {
                claims.push(Assignment {
                    path: only.into(),
                    part,
                    below: "".into(),
                    is_chosen: false,
                });
            }
            [first, second, ..] => {
                return Err(origin.error(format_args!(
                    "has both {first:?} and {second:?}, and either could be {key:?}; choose with {}",
                    key_option(key, first)
                )));
            }
            [] if matches!(part, StepPart::Obs | StepPart::Action) => {
                return Err(origin.error(format_args!(
                    "is in no known format and has nothing that looks like {key:?}; if it is among \
                     {}, name it with {}{}",
                    listing(&names),
                    key_option(key, "NAME"),
                    first_unreadable(&columns)?
                )));
            }
            [] => {}
        }
    }
    Ok(columns.into_iter().map(|(name, values)| place(&claims, name, values)).collect())
}

/// The claims that the user made.
fn chosen(origin: &Group, names: &[&str], reading: &Reading) -> Result<Vec<Assignment>> {
    let mut claims = Vec::<Assignment>::new();
    for (ours, path) in reading.paths() {
        if !names.iter().any(|name| is_under(name, path)) {
            let listed = listing(names);
            return Err(origin
                .error(format_args!("lacks {path:?}, named in keys= (--key); it has {listed}")));
        }
        let (top, rest) = ours.split_once('/').unwrap_or((ours, ""));
        let part = spelling::part_of(top);
        let below = if part == StepPart::Extra { ours } else { rest };
        ensure!(
            !claims.iter().any(|it| it.path == path || (it.part == part && it.below == below)),
            Schema,
            "keys= (--key) names {ours:?} or {path:?} twice; give each key a column of its own"
        );
        claims.push(Assignment { path: path.into(), part, below: below.into(), is_chosen: true });
    }
    Ok(claims)
}

/// Where the user named only the observations, finds `next_NAME` or `NAME_next` for each.
fn claim_successors(claims: &mut Vec<Assignment>, names: &[&str]) {
    let successor = |obs: &Assignment| {
        let leaf = spelling::leaf(&obs.path);
        let folder = &obs.path[..obs.path.len() - leaf.len()];
        let paths = [
            Some(format!("{folder}next_{leaf}")),
            Some(format!("next_{}", obs.path)),
            Some(format!("{}_next", obs.path)),
            // As OpenAI Baselines calls them.
            (leaf == "obs0").then(|| format!("{folder}obs1")),
        ];
        let is_there = |path: &String| {
            names.iter().any(|name| is_under(name, path))
                && claims.iter().all(|claim| claim.path != *path)
        };
        let path = paths.into_iter().flatten().find(is_there)?;
        Some(Assignment {
            path,
            part: StepPart::NextObs,
            below: obs.below.clone(),
            is_chosen: false,
        })
    };
    if claims.iter().all(|claim| claim.part != StepPart::NextObs) {
        let observations = claims.iter().filter(|claim| claim.part == StepPart::Obs);
        let successors: Option<Vec<_>> = observations.map(successor).collect();
        claims.extend(successors.into_iter().flatten());
    }
}

fn place(claims: &[Assignment], name: String, values: ColumnData) -> Assigned {
    let claim = claims.iter().filter(|it| is_under(&name, &it.path)).max_by_key(|it| it.path.len());
    let (part, below) = match (claim, name.strip_prefix("infos/")) {
        (Some(claim), _) => (claim.part, format!("{}{}", claim.below, &name[claim.path.len()..])),
        (None, Some(info)) => (StepPart::Extra, format!("info/{info}")),
        (None, None) => (StepPart::Extra, name.clone()),
    };
    let is_chosen = claim.is_some_and(|claim| claim.is_chosen);
    Assigned { part, below: below.trim_start_matches('/').into(), name, values, is_chosen }
}

/// The steps that were not found may be in a member that cannot be read. Words that say so.
fn first_unreadable(columns: &[NamedData]) -> Result<String> {
    for (name, values) in columns.iter().filter(|(_, values)| !values.is_scalar()) {
        if let Err(reason) = values.field()? {
            return Ok(format!(". It also has {name:?}, which cannot be read: {reason}"));
        }
    }
    Ok(String::new())
}
