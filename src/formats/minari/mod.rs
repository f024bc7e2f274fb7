//! Minari's datasets: a group `episode_N` for each episode.
//!
//! The rules for reading one are here, with `jpeg` for its images. `export` writes one, and needs
//! the HDF5 carrier's own writer for very many small arrays.

#[cfg(feature = "hdf5")]
pub(super) mod export;
#[cfg(feature = "hdf5")]
mod id;
pub(super) mod jpeg;

use crate::dataset::import::episodes::{EpisodeRules, PLAIN};
use crate::dataset::import::values::ColumnData;
use crate::schema::top_key;

/// Minari stores images as JPEG files, and the members of a tuple as `_index_0` and so on.
pub(super) const RULES: EpisodeRules = EpisodeRules {
    format: "minari",
    assign: |group, columns, reading| {
        let columns = (PLAIN.assign)(group, columns, reading)?.into_iter().map(|mut column| {
            if matches!(top_key(&column.name), "observations" | "actions")
                && let ColumnData::Stored(array) = column.values
            {
                column.values = ColumnData::Stored(jpeg::decoded(array, false)?);
            }
            let names = column.below.split('/').map(|it| it.strip_prefix("_index_").unwrap_or(it));
            column.below = names.collect::<Vec<_>>().join("/");
            Ok(column)
        });
        columns.collect()
    },
    own_attributes: &[
        "id",
        "seed",
        "rewards_sum",
        "rewards_mean",
        "rewards_std",
        "rewards_min",
        "rewards_max",
    ],
    ..PLAIN
};
