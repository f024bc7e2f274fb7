//! What a reader must understand to read a buffer or a file rightly.
//!
//! A segment and a snapshot each list the features that they use. So a release that lacks one
//! refuses them by its name, and can still read all that does without it.

use super::Schema;
use crate::{Error, Result};

/// The features that this release has.
const KNOWN: [&str; 0] = [];

impl Schema {
    /// The features that rows of this schema use.
    pub(crate) fn required_features(&self) -> Vec<&'static str> {
        Vec::new()
    }
}

/// Fails unless this release has every one of `required`. `what` names whatever needs them.
pub(crate) fn check_features<'a>(
    what: impl std::fmt::Display,
    required: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    match required.into_iter().find(|feature| !KNOWN.contains(feature)) {
        Some(feature) => Err(Error::Newer {
            what: what.to_string(),
            needs: format!("the feature {feature:.60?}"),
        }),
        None => Ok(()),
    }
}
