//! Making one batch of chosen rows from several.

use crate::{Batch, Column, Record, Result};

/// Copies the `picks`, each a part's number and a row of it. All parts have the same columns.
///
/// Episodes are padded or cut to `steps`. Without it, they are padded to the longest part's.
pub(crate) fn join_rows(
    parts: &[Record<'_>],
    picks: &[(usize, usize)],
    steps: Option<usize>,
) -> Result<Batch> {
    let mut batch = Batch::new();
    for (at, (key, first)) in parts.iter().take(1).flat_map(|part| &part.0).enumerate() {
        let values: Vec<_> = parts.iter().map(|part| &part.0[at].1).collect();
        let widest = values.iter().map(|value| &value.shape[1..]).max().unwrap_or_default();
        let mut shape = [&[picks.len()], widest].concat();
        shape.iter_mut().skip(1).zip(steps).for_each(|(axis, steps)| *axis = steps);
        if let Some(offsets) = &first.offsets {
            let each = offsets.split(&shape).0[1..].iter().product();
            let items = picks.iter().flat_map(|&(part, row)| {
                values[part].row_items(row).chain(std::iter::repeat(&[][..])).take(each)
            });
            batch.insert(key, Column::of_items(first.dtype, &shape, offsets.entry_axes, items)?)?;
            continue;
        }
        let mut column = Column::unfilled(first.dtype, &shape)?;
        for (to, &(part, row)) in picks.iter().enumerate() {
            let (from, to) = (values[part].row_bytes(row), column.row_mut(to));
            let (filled, padding) = to.split_at_mut(from.len().min(to.len()));
            filled.copy_from_slice(&from[..filled.len()]);
            padding.fill(if *key == "id" { u8::MAX } else { 0 });
        }
        batch.insert(key, column)?;
    }
    Ok(batch)
}

impl crate::Value<'_> {
    pub(super) fn row_bytes(&self, row: usize) -> &[u8] {
        let width = self.bytes.len() / self.shape[0];
        &self.bytes[row * width..][..width]
    }
}
