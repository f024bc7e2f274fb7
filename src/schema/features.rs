//! What a reader must understand to read a buffer or a file rightly.
//!
//! A segment and a snapshot each list the features that they use. So a release that lacks one
//! refuses them by its name, and can still read all that does without it.

use super::{Codec, DType, Field, Schema};
use crate::{Error, Result};

type IsUsedBy = fn(&Field) -> bool;

/// The feature of a buffer that is a queue, whatever its fields.
pub(crate) const QUEUE_FEATURE: &str = "queue";

/// The features of fields that this release has.
const KNOWN: &[(&str, IsUsedBy)] = &[
    ("lossless", |field| field.compression == Some(Codec::Lossless)),
    ("jpeg", |field| matches!(field.compression, Some(Codec::Jpeg { .. }))),
    ("varying", Field::varies),
    ("join_axis", |field| field.join_axis.is_some()),
    ("bfloat16", |field| field.dtype == DType::BF16),
];

impl Schema {
    /// The features that rows of this schema use.
    pub(crate) fn required_features(&self) -> Vec<&'static str> {
        let used = KNOWN.iter().filter(|(_, is_used_by)| self.fields().any(|it| is_used_by(it.1)));
        used.map(|&(name, _)| name).collect()
    }
}

/// Fails unless this release has every one of `required`. `what` names whatever needs them.
pub(crate) fn check_features<'a>(
    what: impl std::fmt::Display,
    required: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    let is_known = |name: &str| name == QUEUE_FEATURE || KNOWN.iter().any(|it| it.0 == name);
    match required.into_iter().find(|feature| !is_known(feature)) {
        Some(feature) => Err(Error::Newer {
            what: what.to_string(),
            needs: format!("the feature {feature:.60?}"),
        }),
        None => Ok(()),
    }
}
