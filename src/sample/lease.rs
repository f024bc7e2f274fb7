//! Items read in place.

use std::fmt;
use std::sync::Arc;

use ndarray::{ArrayViewD, CowArray, IxDyn, ShapeBuilder};

use super::gather::varying_column;
use super::output::OutputColumn;
use super::plan::Plan;
use crate::batch::{Shape, byte_count, typed};
use crate::error::ensure;
use crate::lane::{NO_SLOT, Pins};
use crate::values::{Access, InPlace, Request, Values};
use crate::{Batch, Column, Element, Error, Result};

/// Items whose rows no writer overwrites until this is dropped, so that they need no copy.
///
/// A writer that comes round to them waits, so hold a lease briefly.
pub struct Lease {
    pub(super) pins: Pins,
    pub(super) values: Arc<Values>,
    pub(super) plan: Plan,
    pub(super) outputs: Arc<[OutputColumn]>,
    /// Mutable and computed keys, for all items, in the order of the outputs.
    pub(super) copied: Batch,
}

/// One key of one leased item. In place, strides are in bytes, and the stacks of a sequence overlap.
pub(crate) enum Leased<'a> {
    InPlace { bytes: &'a [u8], shape: Shape, strides: Shape },
    Copied(Column),
}

impl Lease {
    /// How many items it has.
    pub fn len(&self) -> usize {
        self.plan.items
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ids, flat, as a batch would have them.
    pub fn ids(&self) -> &[i64] {
        &self.plan.main.ids
    }

    /// The keys that an item has.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.outputs.iter().map(|output| &*output.key)
    }

    /// One key of one item, with no batch axis.
    ///
    /// It points into the buffer, except for mutable and computed keys, and where the item wraps
    /// the ring or needs padding. Fails if there is no such item or key, or `T` is not its type.
    ///
    /// The steps of a sequence that vary in length are copied end to end; see [`Self::column`].
    pub fn view<T: Element>(&self, item: usize, key: &str) -> Result<CowArray<'_, T, IxDyn>> {
        let output = self.output(key)?;
        let array = match self.value(item, output)? {
            Leased::InPlace { bytes, shape, strides } => {
                let elements = typed(output.dtype, bytes)?;
                let strides: Shape = strides.iter().map(|bytes| bytes / size_of::<T>()).collect();
                ArrayViewD::from_shape(IxDyn(&shape).strides(IxDyn(&strides)), elements)
                    .map(Into::into)
            }
            Leased::Copied(column) => Ok(column.view()?.to_owned().into()),
        };
        array.map_err(|error| Error::Schema(format!("{key:?} cannot be viewed: {error}")))
    }

    /// A copy of one key of one item, with no batch axis. It has the offsets and the text of a field
    /// that varies in length.
    pub fn column(&self, item: usize, key: &str) -> Result<Column> {
        self.copy(item, self.output(key)?)
    }

    fn output(&self, key: &str) -> Result<&OutputColumn> {
        self.outputs.iter().find(|output| &*output.key == key).ok_or_else(|| {
            let keys: Vec<_> = self.keys().collect();
            Error::Schema(format!("the lease has no key {key:?}; it has {keys:?}"))
        })
    }

    #[cfg(feature = "python")]
    pub(crate) fn lanes(&self) -> &Arc<crate::lane::Lanes> {
        self.pins.lanes()
    }

    #[cfg(feature = "python")]
    pub(crate) fn id_column(&self) -> Result<Column> {
        Column::new(self.copied.column("id")?)
    }

    pub(crate) fn value(&self, item: usize, output: &OutputColumn) -> Result<Leased<'_>> {
        let (mut shape, slots) = self.locate(item, output)?;
        let copy = || self.copy(item, output).map(Leased::Copied);
        let Some(leaf) = output.in_place(&self.values) else { return copy() };
        let field = &self.values.lanes.schema.leaves()[leaf].field;
        let view = match slots {
            _ if !output.varies => self.values.view(&self.pins, leaf, slots)?,
            // Only one step's array can be viewed: the bytes of several do not lie end to end.
            &[slot]
                if slot != NO_SLOT
                    && field.has_varying_axis()
                    && shape.len() == field.shape.len() =>
            {
                let (bytes, stride) =
                    (self.values.view_varying(&self.pins, leaf, slot)?, field.entry_bytes());
                shape.insert(0, bytes.map_or(0, <[u8]>::len) / stride);
                bytes.map(|bytes| InPlace { bytes, stride })
            }
            _ => None,
        };
        let Some(InPlace { bytes, stride }) = view else { return copy() };
        let row_axes = shape.len() - field.shape.len();
        let within = |axis: usize| byte_count(output.dtype, &shape[axis + 1..]).unwrap_or(0);
        let strides =
            (0..shape.len()).map(|axis| if axis < row_axes { stride } else { within(axis) });
        Ok(Leased::InPlace { bytes, strides: strides.collect(), shape })
    }

    fn copy(&self, item: usize, output: &OutputColumn) -> Result<Column> {
        let (shape, slots) = self.locate(item, output)?;
        let Some(leaf) = output.in_place(&self.values) else {
            return self.copied.column(&output.key)?.take(&[item])?.reshaped(&shape);
        };
        if output.varies {
            return varying_column(&self.values, leaf, &shape, &self.values.records(leaf, slots)?);
        }
        let mut column = Column::unfilled(output.dtype, &shape)?;
        self.values.gather(&mut [Request::new(leaf, slots, column.bytes_mut())], Access::Runs)?;
        Ok(column)
    }

    /// The shape of one item's value, and its slots.
    fn locate(&self, item: usize, output: &OutputColumn) -> Result<(Shape, &[u32])> {
        ensure!(
            self.pins.are_ours(),
            Closed,
            "this lease belongs to the process that this one was forked from; take a new one here"
        );
        ensure!(item < self.len(), Schema, "item {item} is not among the {} leased", self.len());
        let shape = Shape::from_slice(&output.column_shape(1, self.plan.length)[1..]);
        let positions = output.slots.positions(&self.plan, item..item + 1);
        Ok((shape, output.slots.of(&self.plan).get(positions).unwrap_or_default()))
    }
}

impl OutputColumn {
    /// The leaf, if a lease can point at this output.
    pub(super) fn in_place(&self, values: &Values) -> Option<usize> {
        self.immutable_leaf(&values.lanes)
            .filter(|&leaf| (self.varies || values.has_views(leaf)) && !self.is_rewritten)
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("items", &self.len()).finish_non_exhaustive()
    }
}
