//! Choosing which of a schema's fields are compressed.

use super::{Codec, DType, Field, Leaf, Picture, Role, Schema, is_under};
use crate::Result;
use crate::error::ensure;

/// JPEG would ruin a grid or a mask, so an image gets it unasked only if both sides have this length.
const SHORTEST_PHOTO_SIDE: usize = 32;

impl Leaf {
    /// Whether it is an observation of `uint8` with two axes or more.
    pub fn is_image(&self) -> bool {
        (self.role == Role::Obs || is_under(&self.key, "obs") || is_under(&self.key, "next_obs"))
            && self.field.dtype == DType::U8
            && self.field.shape.len() >= 2
            && self.width > 0
    }
}

impl Schema {
    /// The same schema with every image among the observations compressed: those of `uint8` with two
    /// axes or more. JPEG is applied only to three-channel images with sides of 32 or more, and the
    /// others are coded losslessly. In a table, the keys under `obs` and `next_obs` count.
    pub fn with_images_compressed(&self, compression: Codec) -> Result<Self> {
        let is_image = |leaf: &Leaf| leaf.is_image() && !leaf.field.mutable;
        let is_photo =
            |it: Picture| it.channels == 3 && it.height.min(it.width) >= SHORTEST_PHOTO_SIDE;
        ensure!(
            self.leaves().iter().any(is_image),
            Schema,
            "no observation is an image of uint8 with two axes or more, so nothing would be \
             compressed; name the fields by key, or leave compression out"
        );
        self.with_each(|leaf| match Picture::of(&leaf.field.shape) {
            _ if !is_image(leaf) => leaf.field.compression,
            Some(picture) if is_photo(picture) => Some(compression),
            _ => Some(Codec::Lossless),
        })
    }

    /// The same schema with this compression, or none, for a field or for every field of a group.
    /// A key among the observations may leave out its `obs/`.
    pub fn with_compression(&self, key: &str, compression: Option<Codec>) -> Result<Self> {
        let names_any =
            |group: &String| self.leaves().iter().any(|leaf| is_under(&leaf.key, group));
        let group = [key.to_owned(), format!("obs/{key}")].into_iter().find(names_any);
        let keys = || self.fields().take(24).map(|(key, _)| key).collect::<Vec<_>>();
        ensure!(group.is_some(), Schema, "compression names {key:.300?}; use one of {:?}", keys());
        self.with_each(|leaf| match &group {
            Some(group) if is_under(&leaf.key, group) => compression,
            _ => leaf.field.compression,
        })
    }

    /// The same schema with the compression that is chosen for each leaf.
    pub(crate) fn with_each(&self, compression: impl Fn(&Leaf) -> Option<Codec>) -> Result<Self> {
        self.with_fields(|leaf| {
            Some(Field { compression: compression(leaf), ..leaf.field.clone() })
        })
    }

    /// The same kind of schema with the field that is chosen for each leaf, or without that leaf.
    pub(crate) fn with_fields(&self, field: impl Fn(&Leaf) -> Option<Field>) -> Result<Self> {
        let fields = self.leaves().iter().filter_map(|leaf| Some((&leaf.key, field(leaf)?)));
        Self::build(self.has_episodes(), fields)
    }
}
