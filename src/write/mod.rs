//! Writers, which turn resets, steps and whole transitions into rows.
//!
//! This module owns the checks on what a caller gives, and the state of each open episode. It uses
//! `lane` to reserve and commit rows, and `values` to store their fields. It knows nothing of
//! samplers or files.
//!
//! Every call passes through four stages, in all of its lanes, so that a refused call adds no step:
//!
//! 1. **Check.** `check` converts each value and compares it with its entry in `fields`.
//! 2. **Reserve.** Each lane makes room. This may wait for a reader or a rate limit, and time out.
//! 3. **Fill.** `lane_writer` copies the values into the reserved rows, which no reader sees yet.
//! 4. **Commit.** The lane's counter moves, and readers see the step.
//!
//! `base`, `step` and `add` run these stages for a reset, a step and a whole transition. `single`
//! and `vector` are the public writers on top of them, and `claim` gets them their lanes. `episode`
//! turns a whole episode into transitions.
//! `plain` fills and commits the many rows of a large call that only go on with an episode.

mod add;
mod base;
mod check;
mod claim;
mod end;
mod episode;
mod fields;
mod jpegs;
mod labels;
mod lane_writer;
mod plain;
mod queue;
mod single;
mod step;
mod varying;
mod vector;

pub(crate) use base::{BaseWriter, ChosenEnvs};
#[cfg(feature = "python")]
pub(crate) use check::CallValues;
pub(crate) use check::RowCount;
pub(crate) use claim::WantedLanes;
#[cfg(feature = "python")]
pub(crate) use episode::EpisodeValues;
pub(crate) use fields::Argument;
#[cfg(feature = "python")]
pub(crate) use lane_writer::reward_sum;
pub use single::{Step, Writer};
pub use step::Autoreset;
pub use vector::{Envs, VectorWriter};
