//! Other libraries' files as sources of steps, recognised by their contents.
//!
//! A format's module lists the file's members as named columns (`input`), with the help of `layout`
//! if it has no fixed one. From there all formats take one way. `assign` gives each column its
//! part, `table` checks them against each other, `marks` and `conventions` find the ends of
//! episodes, `doubts` refuses what has two readings, and `lanes` serves the steps. A member that
//! is dropped on the way is named in the summary.

mod assign;
mod conventions;
mod d3rlpy;
mod deque;
mod doubts;
mod episodes;
mod flat;
mod input;
mod jpeg;
mod lanes;
mod layout;
mod marks;
mod reading;
mod spelling;
mod table;
mod tianshou;

pub(crate) use reading::Reading;
pub(crate) use spelling::is_plain_extra;
pub(crate) use tianshou::EXPORTED_SIZE;

use self::layout::Layout;
use super::hdf5::Group;
use super::source::Source;
use crate::Result;
use crate::error::ensure;

/// Opens the file whose root group is `root`.
pub(crate) fn open(root: &Group, reading: &Reading) -> Result<Box<dyn Source>> {
    ensure!(reading.episode_length != Some(0), Schema, "episode_length is 0; use 1 or more");
    if tianshou::is_its(root)? {
        return tianshou::open(root, reading);
    } else if deque::is_its(root)? {
        return deque::open(root, reading);
    } else if d3rlpy::is_its(root)? {
        return d3rlpy::open(root, reading);
    }
    let layout = Layout::find(root, reading)?;
    match &layout.holders[..] {
        [only] if !layout::is_numbered(only) => flat::open(root, &layout, reading),
        _ => episodes::in_groups(root, layout, reading),
    }
}

/// Opens the file of a Minari dataset, which has nothing in it before the first episode.
pub(crate) fn open_minari(root: &Group, reading: &Reading) -> Result<Box<dyn Source>> {
    if root.names()?.is_empty() {
        Ok(lanes::empty("minari", 1, Vec::new()))
    } else {
        open(root, reading)
    }
}

/// Fails if the user says anything about a file of our own, which leaves nothing open.
pub(crate) fn refuse_options(reading: &Reading, format: &str) -> Result<()> {
    ensure!(
        reading.keys.is_empty() && reading.episode_length.is_none(),
        Schema,
        "keys= (--key) and episode_length (--episode-length) are for other libraries' files, not \
         {format} ones; leave them out"
    );
    Ok(())
}
