//! The carrier for a folder: each file of arrays in it is a group, and each `.npy` file an array.

use std::collections::BTreeMap;
use std::path::Path;

use super::{carrier, import, npz};
use crate::dataset::Group;
use crate::dataset::listing::{Listed, Listing};
use crate::{Error, Result, host};

const EXTENSIONS: [&str; 7] = ["h5", "hdf5", "hdf", "npz", "npy", "pkl", "pickle"];
/// How many folders deep a file may lie, as in `task/seed_0/episode_3/steps.npz`.
const DEPTH: usize = 4;

/// The root group, and words for the files that are no part of it. None if it has no arrays.
pub(super) fn open(folder: &Path) -> Result<Option<(Group, Vec<String>)>> {
    let (mut listing, mut others) = (Listing::new(folder, 1 << 30), BTreeMap::new());
    list(folder, "", &mut listing, &mut others)?;
    let others = others.into_values().map(|(first, count)| match count {
        1 => format!("{first:?} (no file of arrays)"),
        _ => format!("{first:?} and {} more of its kind (no files of arrays)", count - 1),
    });
    Ok((!listing.is_empty()).then(|| (listing.root(), others.collect())))
}

/// `others` has, for each extension that is not read, its first file and how many there are.
fn list(
    folder: &Path,
    prefix: &str,
    listing: &mut Listing,
    others: &mut BTreeMap<String, (String, usize)>,
) -> Result<()> {
    let failed = |error| Error::io(format!("cannot list {folder:?}"), error);
    let entries = folder.read_dir().map_err(failed)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<std::io::Result<Vec<_>>>().map_err(failed)?;
    paths.sort();
    for path in paths {
        host::check()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
        let (whole, extension) = (format!("{prefix}{name}"), extension.to_lowercase());
        if name.starts_with('.') || matches!(stem, "README" | "LICENSE") {
            continue;
        } else if path.is_dir() && prefix.matches('/').count() < DEPTH {
            list(&path, &format!("{whole}/"), listing, others)?;
        } else if EXTENSIONS.contains(&&*extension) {
            let short = format!("{prefix}{stem}");
            let is_taken = listing.has(&short) || folder.join(stem).is_dir();
            let path = path.clone();
            listing.add_reopened(if is_taken { &whole } else { &short }, move || member(&path));
        } else {
            others.entry(extension).or_insert((whole, 0)).1 += 1;
        }
    }
    Ok(())
}

fn member(path: &Path) -> Result<Listed> {
    if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("npy")) {
        return npz::open_array(path);
    }
    let root = carrier::open_any(path)?;
    if let Some(format) = import::of_its_own(&root)? {
        return Err(root.error(format_args!(
            "is a whole data set of {format}, and no episode; give its own path, and add other files \
             with `buffer.load` (--append)"
        )));
    }
    Ok(Listed::Group(root))
}
