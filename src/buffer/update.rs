//! Writing back to steps that are held.

use super::Buffer;
use crate::error::{bail, ensure};
use crate::sample::{PriorityUpdater, flat_ids};
use crate::{Record, Result, Value};

impl Buffer {
    /// Rewrites mutable fields, and says for each id, flat, whether its step was still held.
    ///
    /// Each value has the shape of `ids` before that of its field. It never lands on a newer step,
    /// skips -1, and among duplicates the last wins. A reader gets a step's old values or its new.
    pub fn update<'a>(
        &self,
        ids: impl Into<Value<'a>>,
        values: impl Into<Record<'a>>,
    ) -> Result<Vec<bool>> {
        let (ids, leaves) = (ids.into(), self.schema().leaves());
        let mut columns = vec![None; leaves.len()];
        for (key, value) in values.into().0 {
            let Some(at) = self.schema().position(key).filter(|&at| leaves[at].field.mutable)
            else {
                let mutable = leaves.iter().filter(|leaf| leaf.field.mutable).map(|leaf| &leaf.key);
                let mutable: Vec<_> = mutable.take(24).collect();
                bail!(
                    Schema,
                    "{key:.300?} is not a mutable field; those of this schema are {mutable:?}"
                )
            };
            let field = &leaves[at].field;
            value.ensure_regular(key)?;
            let own = value.shape.strip_prefix(&ids.shape[..]);
            let fits =
                own.is_some_and(|own| own == field.shape || (own == [1] && field.shape.is_empty()));
            ensure!(
                fits || (ids.bytes.is_empty() && value.bytes.is_empty()),
                Schema,
                "{key:?} has shape {:?}; give {:?}",
                value.shape,
                [&ids.shape[..], &field.shape].concat()
            );
            columns[at] = Some(value.into_dtype(field.dtype, key)?);
        }
        ensure!(columns.iter().any(Option::is_some), Schema, "an update needs a field to rewrite");
        self.lanes.segment().ensure_owner()?;
        self.live_values()?.update(&flat_ids(&ids)?, |leaf, at| {
            Some(&columns[leaf].as_ref()?[at * leaves[leaf].width..][..leaves[leaf].width])
        })
    }

    /// Stores |value| + 1e-6 for each id, and returns how many it set.
    ///
    /// It skips ids that are gone or -1, and among duplicates the last wins. If a value is not
    /// finite, none is set. Every sampler in every process sees them by its next draw.
    pub fn update_priorities<'a>(
        &self,
        ids: impl Into<Value<'a>>,
        values: impl Into<Value<'a>>,
    ) -> Result<usize> {
        PriorityUpdater { lanes: self.lanes.clone(), burn_in: None, stride: None }
            .update_priorities(&ids.into(), &values.into())
    }
}
