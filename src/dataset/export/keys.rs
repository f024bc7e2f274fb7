//! Our keys in other libraries' files, and the refusal of what such a file cannot hold.

use super::steps::StepReader;
use crate::error::bail;
use crate::schema::{Leaf, Role, is_under, top_key};
use crate::{Result, Schema};

/// A key without its first part: empty, or from the first `/` on.
pub(crate) fn below(key: &str) -> &str {
    &key[top_key(key).len()..]
}

/// An extra's key among the infos, where these formats keep everything else.
pub(crate) fn info_key<'k>(schema: &Schema, key: &'k str) -> &'k str {
    let is_taken = |inner: &&str| {
        let top = top_key(inner);
        let mut extras = schema.leaves().iter().filter(|it| it.role == Role::Extra);
        extras.any(|leaf| is_under(&leaf.key, top))
    };
    key.strip_prefix("info/").filter(|inner| !is_taken(inner)).unwrap_or(key)
}

/// The option that leaves `key` out, as Python and the command line spell it.
pub(crate) fn without(key: &str) -> String {
    format!("without=[{key:?}] (--without {key})")
}

pub(crate) fn refuse_text_extras(steps: &StepReader<'_>, library: &str) -> Result<()> {
    match steps.leaves().find(|leaf| leaf.role == Role::Extra && !leaf.field.dtype.is_number()) {
        Some(Leaf { key, .. }) => bail!(
            Schema,
            "{library} cannot train beside text such as {key:?}; export to d4rl or minari, or \
             leave it out with {}",
            without(key)
        ),
        None => Ok(()),
    }
}

pub(crate) fn refuse_nested(schema: &Schema, format: &str, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| schema.field(key).is_none()) {
        Some(key) => {
            bail!(Schema, "a {format} file has one array for {key:?}, not a dict; export to d4rl")
        }
        None => Ok(()),
    }
}
