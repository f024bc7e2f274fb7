//! Finds the holders, which are the groups of a file that hold steps, and
//! accounts for every member beside them.

use std::collections::BTreeSet;

use super::reading::{Reading, key_option, listing};
use super::spelling::{self, StepPart};
use crate::dataset::{Group, Member};
use crate::schema::{is_under, limits, top_key};
use crate::{Result, host};

/// No link takes fewer bytes of a file. Links can make a small file an endless tree.
const LINK_BYTES: u64 = 8;

/// Diffusion Policy and UMI have this list beside their steps, which are in `data`.
pub(crate) const EPISODE_ENDS: &str = "meta/episode_ends";

/// All members of a file, by their paths.
#[derive(Default)]
pub(crate) struct StepGroups {
    /// The groups that hold steps, in the order of their numbers. The root's path is empty.
    pub holders: Vec<String>,
    /// The members that are no holder, and neither in one nor above one.
    pub others: Vec<String>,
}

impl StepGroups {
    /// Finds at least one holder. If no group looks like one, it is the root.
    pub fn find(root: &Group, reading: &Reading) -> Result<Self> {
        let pattern = match reading.groups() {
            Some(pattern) => Some(pattern.to_owned()),
            None => implied_group(root, reading)?,
        };
        let choice: Vec<_> =
            pattern.iter().flat_map(|it| it.split('/')).filter(|it| !it.is_empty()).collect();
        let reading = &reading.within(&choice.join("/"));
        let mut layout = Self::default();
        // Two known names mark a group of steps. Failing that one does, so that the error can be
        // about the likeliest group and list its names.
        for parts in [2, 1] {
            let visits = root.file_bytes() / LINK_BYTES;
            let mut search =
                GroupSearch { reading, choice: &choice, parts, visits, layout: Self::default() };
            if search.visit(root, "", 0)? {
                layout = search.layout;
                break;
            }
        }
        if layout.holders.is_empty() && !choice.is_empty() {
            return Err(root.error(format_args!(
                "has no steps in {:?}, named in keys= (--key); it has {}",
                choice.join("/"),
                listing(&root.names()?)
            )));
        } else if layout.holders.is_empty() && root.has(EPISODE_ENDS)? && root.has("data")? {
            layout.holders.push("data".into());
            layout.others = root.names()?.into_iter().filter(|name| name != "data").collect();
        } else if layout.holders.is_empty() {
            layout.holders.push(String::new());
        }
        layout.holders.sort_by_cached_key(|path| in_order_of_numbers(path));
        let families: BTreeSet<_> = layout.holders.iter().map(|path| family(path)).collect();
        if families.len() > 1 && pattern.is_none() {
            let families = Vec::from_iter(families);
            return Err(root.error(format_args!(
                "has steps in each of {}; choose with {}, or take them all with {}",
                listing(&families),
                key_option("", &families[0]),
                key_option("", "/")
            )));
        }
        Ok(layout)
    }
}

/// The group that keys such as `train/observations` lead into, if it has the rewards too.
fn implied_group(root: &Group, reading: &Reading) -> Result<Option<String>> {
    let mut required =
        reading.paths().filter(|(ours, _)| spelling::REQUIRED.contains(&key_part(ours)));
    let Some((_, path)) = required.next() else { return Ok(None) };
    for (slash, _) in path.rmatch_indices('/') {
        let folder = &path[..slash];
        if let Some(Member::Group(group)) = root.get(folder)?
            && count_parts(&group, &group.names()?, &reading.within(folder))?
                == spelling::REQUIRED.len()
        {
            return Ok(Some(folder.into()));
        }
    }
    Ok(None)
}

fn key_part(ours: &str) -> StepPart {
    spelling::part_of(top_key(ours))
}

/// How many of the observations, actions and rewards a group with these `names` has.
fn count_parts(group: &Group, names: &[String], reading: &Reading) -> Result<usize> {
    let spelled: Vec<_> =
        names.iter().map(|name| (name.as_str(), spelling::part_of(name))).collect();
    let mut count = 0;
    for part in spelling::REQUIRED {
        let chosen =
            reading.paths().filter(|(ours, _)| key_part(ours) == part).map(|(_, path)| path);
        for path in chosen.chain(spelled.iter().filter(|it| it.1 == part).map(|it| it.0)) {
            match group.get(path)? {
                Some(Member::Array(array)) if array.shape().is_empty() => {}
                None => {}
                Some(_) => {
                    count += 1;
                    break;
                }
            }
        }
    }
    Ok(count)
}

struct GroupSearch<'a> {
    reading: &'a Reading,
    /// The first parts of every holder's path. One that ends in `*` is the start of a name.
    choice: &'a [&'a str],
    /// How many of the required parts make a group a holder.
    parts: usize,
    visits: u64,
    layout: StepGroups,
}

impl GroupSearch<'_> {
    /// Whether there is a holder at `path` or below. If not, nothing is noted of its members.
    fn visit(&mut self, group: &Group, path: &str, depth: usize) -> Result<bool> {
        host::check()?;
        let names = group.names()?;
        self.visits = self.visits.saturating_sub(names.len() as u64);
        if depth > limits::NESTING || self.visits == 0 {
            return Err(group.too_deep());
        }
        let wanted = self.choice.get(depth);
        if wanted.is_none() && count_parts(group, &names, self.reading)? >= self.parts {
            self.layout.holders.push(path.into());
            return Ok(true);
        }
        let (mut has_holder, mut others) = (false, Vec::new());
        for name in names {
            let is_wanted = match wanted.map(|it| (it, it.strip_suffix('*'))) {
                Some((_, Some(start))) => name.starts_with(start),
                Some((whole, None)) => name == *whole,
                None => !spelling::is_one_of(&name, spelling::DESCRIPTIONS),
            };
            let inner = if path.is_empty() { name.clone() } else { format!("{path}/{name}") };
            match if is_wanted { group.get(&name)? } else { None } {
                Some(Member::Group(group))
                    if group.try_names()?.is_ok() && self.visit(&group, &inner, depth + 1)? =>
                {
                    has_holder = true;
                }
                _ => others.push(inner),
            }
        }
        if has_holder {
            self.layout.others.append(&mut others);
        }
        Ok(has_holder)
    }
}

/// A path with `*` for the rest of each name from its first digit on, as in `data/demo_*`.
pub(crate) fn family(path: &str) -> String {
    let stem = |name: &str| match name.find(|it: char| it.is_ascii_digit()) {
        Some(digit) => format!("{}*", &name[..digit]),
        None => name.to_owned(),
    };
    path.split('/').map(stem).collect::<Vec<_>>().join("/")
}

/// Whether the last name of `path` is like `episode_7`, and not like `hopper-v2`.
pub(crate) fn is_numbered(path: &str) -> bool {
    let stem = path.trim_end_matches(|it: char| it.is_ascii_digit());
    stem.len() < path.len() && !stem.ends_with("-v") && !stem.ends_with("_v")
}

/// Sorts `episode_2` before `episode_10`.
pub(crate) fn in_order_of_numbers(path: &str) -> Vec<(usize, Vec<u8>)> {
    let pieces = path.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |piece: &[u8]| {
        let digits = &piece[piece.iter().take_while(|&&digit| digit == b'0').count()..];
        (if piece[0].is_ascii_digit() { digits.len() } else { usize::MAX }, digits.to_vec())
    };
    pieces.map(key).collect()
}

/// Refuses a holder's `columns` if a group among them has steps of its own.
pub(crate) fn refuse_nested_steps<'a>(
    holder: (&str, &Group),
    columns: impl Iterator<Item = &'a str>,
    reading: &Reading,
) -> Result<()> {
    let mut parts = BTreeSet::new();
    for name in columns.filter(|name| !reading.paths().any(|(_, path)| is_under(name, path))) {
        let top = top_key(name);
        if spelling::part_of(top) != StepPart::Extra
            || spelling::is_one_of(top, "info")
            || spelling::is_one_of(top, spelling::DESCRIPTIONS)
        {
            continue;
        }
        for (slash, _) in name.match_indices('/') {
            let (folder, part) = (&name[..slash], spelling::part_of(top_key(&name[slash + 1..])));
            parts.insert((folder, part.key()));
            if spelling::REQUIRED.iter().all(|part| parts.contains(&(folder, part.key()))) {
                let (path, group) = holder;
                let inner = format!("{path}/{}", family(folder));
                return Err(group.error(format_args!(
                    "has steps of its own, and more in {folder:?}; choose with {} or {}",
                    key_option("", if path.is_empty() { "/" } else { path }),
                    key_option("", inner.trim_start_matches('/'))
                )));
            }
        }
    }
    Ok(())
}
