//! ALOHA's demonstrations: a file for each episode, whose cameras may be padded JPEG files.

use super::minari::jpeg;
use crate::Result;
use crate::dataset::Group;
use crate::dataset::import::episodes::{EpisodeRules, HAND_MADE};
use crate::dataset::import::values::ColumnData;

pub(super) fn is_episode(group: &Group) -> Result<bool> {
    Ok(group.has("action")? && group.has("observations/qpos")?)
}

pub(super) const RULES: EpisodeRules = EpisodeRules {
    format: "aloha",
    assign: |group, columns, reading| {
        // A JPEG file marks its own end, so its length is not needed.
        let columns = columns.into_iter().filter(|(name, _)| name != "compress_len");
        let columns = columns.map(|(name, values)| match values {
            // OpenCV coded them, and gives its users the channels in reverse.
            ColumnData::Stored(array) if name.starts_with("observations/") => {
                Ok((name, ColumnData::Stored(jpeg::decoded(array, true)?)))
            }
            values => Ok((name, values)),
        });
        (HAND_MADE.assign)(group, columns.collect::<Result<_>>()?, reading)
    },
    own_attributes: &["compress"],
    ..HAND_MADE
};
