//! The user's own data in a snapshot, such as the number of the update that it belongs to.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::error::ensure;
use crate::schema::limits;
use crate::{Buffer, Error, Result};

/// A JSON object, kept as its text so that numbers of any size come back as they were.
pub(crate) type Metadata = Box<RawValue>;

pub(crate) fn encode(metadata: &impl Serialize) -> Result<Metadata> {
    let json = serde_json::value::to_raw_value(metadata)
        .map_err(|error| Error::Schema(format!("JSON cannot hold the metadata: {error}")))?;
    let (bytes, most) = (json.get().len(), limits::METADATA_BYTES);
    ensure!(json.get().starts_with('{'), Schema, "the metadata must be a map or a struct");
    ensure!(
        bytes <= most,
        Schema,
        "the metadata takes {bytes} bytes as JSON, and {most} are allowed; save the large part in \
         a file of its own, and put its name in the metadata"
    );
    Ok(json)
}

/// Gives the metadata of each snapshot.
#[derive(Clone)]
pub(crate) struct MetadataSource(Arc<dyn Fn() -> Result<Metadata> + Send + Sync>);

impl MetadataSource {
    pub fn new<T: Serialize>(function: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self(Arc::new(move || encode(&function()?)))
    }

    pub fn get(&self) -> Result<Metadata> {
        self.0()
    }
}

impl fmt::Debug for MetadataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MetadataSource").finish_non_exhaustive()
    }
}

impl Buffer {
    /// The metadata of the snapshot that it was loaded or restored from, if that has any.
    pub fn metadata<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let json = self.lanes.provenance()?.metadata;
        json.map(|json| serde_json::from_str(json.get())).transpose().map_err(|error| {
            Error::Schema(format!("the metadata of {} has another type: {error}", self.location()))
        })
    }
}
