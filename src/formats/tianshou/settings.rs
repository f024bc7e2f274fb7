//! What the Python adapter needs of a file, besides its steps, to make the buffer that saved it.

use std::collections::BTreeMap;
use std::path::Path;

use super::import::{SETTINGS, is_its, is_pickled, number, rings};
use crate::Result;
use crate::formats::carrier;

/// Tianshou's numbers by name; for each lane its steps, and its oldest slot counted from the
/// lane's start; and the pickled columns by their paths.
pub(crate) type SavedBuffer =
    (BTreeMap<&'static str, f64>, Vec<(usize, usize)>, BTreeMap<String, Vec<u8>>);

pub(crate) fn read(path: &Path) -> Result<SavedBuffer> {
    let (root, mut numbers, mut pickles) = (carrier::open(path)?, BTreeMap::new(), BTreeMap::new());
    if !is_its(&root)? {
        return Err(root.error("is not from save_hdf5 of Tianshou: use stepring.load"));
    }
    for name in SETTINGS.split(' ') {
        numbers.extend(number(&root, name)?.map(|value| (name, value)));
    }
    for (name, array) in root.group("_meta")?.arrays()? {
        let array = array.map_err(|why| root.error(format!("has {name:?}, which is {why}")))?;
        if is_pickled(&array)? {
            pickles.insert(name, array.read_all()?.bytes().to_vec());
        }
    }
    let lanes = rings(&root)?.into_iter().map(|[old, new]| (old.len() + new.len(), new.len()));
    Ok((numbers, lanes.collect(), pickles))
}
