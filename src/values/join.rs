//! Stacks whose frames are joined along an inner axis.
//!
//! Frames that are joined along their first axis lie end to end, as any stack's do, and need nothing here.

use smallvec::SmallVec;

use super::{Access, Request, Values};
use crate::batch::Interleaving;
use crate::{Column, DType, Result};

impl Values {
    /// Gathers such stacks with their frames end to end, and then weaves them into their places.
    pub(super) fn gather_interleaved(
        &self,
        requests: &mut [Request<'_>],
        access: Access,
    ) -> Result<()> {
        let leaves = self.lanes.schema.leaves();
        let mut separate = SmallVec::<[_; 8]>::new();
        for Request { leaf, out, .. } in &*requests {
            let how = Interleaving::of(&leaves[*leaf].field);
            let room = |how| Column::unfilled(DType::U8, &[out.len()]).map(|frames| (how, frames));
            separate.push(how.map(room).transpose()?);
        }
        let redirected = requests.iter_mut().zip(&mut separate).map(|(request, separate)| {
            let out = separate.as_mut().map_or(&mut *request.out, |(_, frames)| frames.bytes_mut());
            Request {
                leaf: request.leaf,
                slots: request.slots,
                out,
                rows_after: request.rows_after,
            }
        });
        self.gather_end_to_end(&mut redirected.collect::<SmallVec<[_; 8]>>(), access)?;
        for (Request { leaf, out, .. }, separate) in requests.iter_mut().zip(&separate) {
            let Some((how, frames)) = separate else { continue };
            let stack = leaves[*leaf].width * how.parts;
            for (from, to) in frames.bytes().chunks_exact(stack).zip(out.chunks_exact_mut(stack)) {
                how.join(from, to);
            }
        }
        Ok(())
    }
}
