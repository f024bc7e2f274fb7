//! A schema as segments and files keep it, and as Python hands it over.

use serde::{Deserialize, Serialize};

use super::{Codec, Field, Pad, Schema, limits};
use crate::error::{bail, ensure};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
struct StoredSchema {
    episodic: bool,
    fields: Vec<StoredField>,
}

/// The keys after `mutable` are left out unless they are used, so that the first release reads the rest.
#[derive(Serialize, Deserialize)]
struct StoredField {
    #[serde(skip_serializing_if = "String::is_empty")]
    key: String,
    /// An axis that varies is null.
    shape: Vec<Option<usize>>,
    dtype: String,
    stack: usize,
    pad: StoredPad,
    mutable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compression: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quality: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    join_axis: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    max_length: Option<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredPad {
    Repeat,
    Zero,
}

impl StoredField {
    fn new(key: &str, field: &Field) -> Self {
        let varying_axis = field.has_varying_axis().then_some(None);
        let (compression, quality) = match field.compression {
            None => (None, None),
            Some(Codec::Lossless) => (Some("lossless".into()), None),
            Some(Codec::Jpeg { quality }) => (Some("jpeg".into()), Some(quality.into())),
        };
        Self {
            key: key.into(),
            shape: varying_axis.into_iter().chain(field.shape.iter().copied().map(Some)).collect(),
            dtype: field.dtype.to_string(),
            stack: field.stack,
            pad: if field.pad == Pad::Zero { StoredPad::Zero } else { StoredPad::Repeat },
            mutable: field.mutable,
            compression,
            quality,
            join_axis: field.join_axis,
            max_length: field.max_length,
        }
    }

    fn into_field(self) -> Result<(String, Field)> {
        let Self { key, shape, stack, mutable, join_axis, max_length, .. } = self;
        let varies = shape.first() == Some(&None);
        let Some(shape) = shape.into_iter().skip(varies.into()).collect() else {
            bail!(Schema, "only the first axis of {key:?} may vary; give the others a length")
        };
        let mut compression = self.compression.map(|name| name.parse()).transpose()?;
        if let (Some(Codec::Jpeg { quality }), Some(given)) = (&mut compression, self.quality) {
            *quality = given.try_into().unwrap_or(u8::MAX);
        }
        let field = Field {
            shape,
            dtype: self.dtype.parse()?,
            stack,
            pad: if matches!(self.pad, StoredPad::Zero) { Pad::Zero } else { Pad::Repeat },
            mutable,
            compression,
            join_axis,
            max_length,
        };
        ensure!(
            varies == field.has_varying_axis(),
            Schema,
            "{key:?} cannot have this shape and max_length; give an array a first axis of None and \
             a max_length, or neither, and give text the shape ()"
        );
        Ok((key, field))
    }
}

impl Schema {
    /// Equal schemas give equal text.
    pub(crate) fn to_json(&self) -> String {
        let fields = self.fields().map(|(key, field)| StoredField::new(key, field)).collect();
        serde_json::to_string(&StoredSchema { episodic: self.has_episodes(), fields })
            .expect("strings and numbers always serialise")
    }

    /// The fields for a command's JSON.
    #[cfg(feature = "cli")]
    pub(crate) fn fields_by_key(&self) -> std::collections::BTreeMap<&str, impl Serialize> {
        self.fields().map(|(key, field)| (key, StoredField::new("", field))).collect()
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        ensure!(
            json.len() <= limits::SCHEMA_BYTES,
            Schema,
            "the schema is past the limit of 32 MiB"
        );
        let stored: StoredSchema = serde_json::from_slice(json).map_err(|error| {
            Error::Schema(format!("the schema is invalid: {}", error.to_string().escape_debug()))
        })?;
        let fields = stored.fields.into_iter().map(StoredField::into_field);
        Self::build(stored.episodic, fields.collect::<Result<Vec<_>>>()?)
    }
}
