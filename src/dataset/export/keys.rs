//! Our keys in other libraries' files, and the refusal of what such a file cannot hold.

use std::ops::Range;

use super::steps::StepReader;
use crate::error::{bail, ensure};
use crate::schema::{Leaf, Role, is_under, top_key};
use crate::{Column, DType, Result, Schema};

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

/// Refuses the fields that vary in length, but for text if the format `holds_text`.
pub(crate) fn refuse_varying(steps: &StepReader<'_>, format: &str, holds_text: bool) -> Result<()> {
    let is_refused = |it: &&Leaf| it.field.has_varying_axis() || it.field.varies() && !holds_text;
    let Some(Leaf { key, field, .. }) = steps.leaves().find(is_refused) else { return Ok(()) };
    let (what, remedy) = match field.dtype {
        DType::Str => ("text", "export to d4rl or minari"),
        _ => ("values of varying length", "save a snapshot, which h5py reads"),
    };
    let leaving = !matches!(&**key, "obs" | "action");
    let leaving = leaving.then(|| format!(", or leave it out with {}", without(key)));
    bail!(
        Schema,
        "the format {format} has no place for {what} such as {key:?}; {remedy}{}",
        leaving.unwrap_or_default()
    )
}

/// These rows of a column of text, for HDF5, whose strings end at the first NUL.
pub(crate) fn texts<'c>(key: &str, column: &'c Column, rows: Range<usize>) -> Result<Vec<&'c str>> {
    let texts = rows.map(|row| column.text(row)).collect::<Result<Vec<_>>>()?;
    let key = key.strip_prefix("next_").filter(|key| top_key(key) == "obs").unwrap_or(key);
    ensure!(
        !texts.iter().any(|text| text.contains('\0')),
        Schema,
        "a text of {key:?} has a NUL character, at which this format may cut it short; save a snapshot, \
         or leave it out with {}",
        without(key)
    );
    Ok(texts)
}

pub(crate) fn refuse_nested(schema: &Schema, format: &str, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| schema.field(key).is_none()) {
        Some(&"reward") if !schema.has_reward() => {
            bail!(Schema, "a {format} file needs a reward, and the schema has none; export to d4rl")
        }
        Some(key) => {
            bail!(Schema, "a {format} file has one array for {key:?}, not a dict; export to d4rl")
        }
        None => Ok(()),
    }
}
