//! The first stage of a draw: choosing items, in the sampler's order.
//!
//! This folder owns the generator and the position of Fifo and Epochs. It uses `eligible`, and
//! gives the next stage a list of picks. `chooser` hands the choice to one order, each of which has
//! a file: `uniform`, `weighted` with its `tree`, `fifo` with `taker` for a queue, and `epochs` with its `pass`. An order
//! writes where it would move to, and the sampler moves there only in the commit. `totals` ends
//! a batch of Fifo or Epochs by the lengths of its items.

mod chooser;
mod epochs;
mod fifo;
mod pass;
mod taker;
mod totals;
mod tree;
mod uniform;
mod weighted;

pub(super) use chooser::{Bookmark, Chooser};
pub(super) use fifo::check_skips_no_step;
pub(super) use rand_xoshiro::Xoshiro256PlusPlus as Generator;
pub(super) use totals::Totals;
#[cfg(feature = "python")]
pub(crate) use weighted::Supply;
