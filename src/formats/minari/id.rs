//! The id of a Minari dataset, which must be its folder's path below Minari's own folder.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::ensure;
use crate::{Error, Result};

/// Minari puts this file in the folder of each namespace.
const NAMESPACE_FILE: &str = "namespace_metadata.json";

/// The id, such as `lab/walk-v0`, of the dataset in `folder`.
///
/// Among Minari's datasets, one folder whose name it cannot parse stops it from listing any, so
/// that is refused. Elsewhere the folder may have any name, and the id is made from it.
pub(super) fn of(folder: &Path) -> Result<String> {
    let typed = std::path::absolute(folder)
        .map_err(|error| Error::io(format!("cannot use {folder:?}"), error))?;
    let name = typed.file_name().unwrap_or("dataset".as_ref());
    // Minari follows links, so the path may lie below its folder as typed, or only once resolved.
    let resolved = typed.parent().and_then(|it| it.canonicalize().ok()).map(|it| it.join(name));
    let spellings = [Some(typed.as_path()), resolved.as_deref()].into_iter().flatten();
    let mut ids = spellings.filter_map(below_datasets).filter(|id| !id.iter().any(|it| it == ".."));
    let Some(id) = ids.next().or_else(|| with_namespaces(resolved.as_deref()?)) else {
        return Ok(versioned(&name.to_string_lossy()));
    };
    let id = id.to_string_lossy();
    let (namespace, name) = id.rsplit_once('/').unwrap_or(("", &id));
    ensure!(
        versioned(name) == name,
        Schema,
        "Minari cannot open a dataset called {name:?}; export to {:?}",
        folder.with_file_name(versioned(name))
    );
    ensure!(
        namespace.chars().count() != 1 && namespace.chars().all(|it| it == '/' || is_allowed(it)),
        Schema,
        "{namespace:?} cannot be a namespace of Minari; use two or more letters, digits, - or _"
    );
    Ok(id.into())
}

/// The part of `folder` below Minari's folder of datasets.
fn below_datasets(folder: &Path) -> Option<&Path> {
    let chosen = env::var_os("MINARI_DATASETS_PATH").map(PathBuf::from);
    let datasets = chosen.or_else(|| Some(env::home_dir()?.join(".minari/datasets")));
    let datasets = datasets?.canonicalize().ok()?;
    let is_datasets = |above: &&Path| above.canonicalize().is_ok_and(|it| it == datasets);
    folder.strip_prefix(folder.ancestors().skip(1).find(is_datasets)?).ok()
}

/// The part of `folder` from its outermost namespace on.
fn with_namespaces(folder: &Path) -> Option<&Path> {
    let namespaces = folder.ancestors().skip(1).take_while(|it| it.join(NAMESPACE_FILE).exists());
    folder.strip_prefix(namespaces.last()?.parent()?).ok()
}

fn is_allowed(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

/// `name` in the form `walk-v0`, the only one that Minari parses.
fn versioned(name: &str) -> String {
    let name = name.replace(|it| !is_allowed(it), "_");
    let version = name.rsplit_once("-v").filter(|(stem, _)| !stem.is_empty());
    if version.is_some_and(|(_, number)| number.parse::<u64>().is_ok()) {
        name
    } else {
        name + "-v0"
    }
}
