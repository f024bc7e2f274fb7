//! Makes steps of named columns, whichever library or person wrote them.
//!
//! A format lists its columns (`values`), with the help of `layout` if they have no fixed place, and
//! `flat`, `padded` or `episodes` takes them from there. `assign` gives each column its part in a step, by
//! `spelling` or by the user's `reading`. `table` checks the columns against each other, `marks`
//! and `conventions` find the ends of episodes, `doubts` refuses what has two readings, and `lanes`
//! serves the steps. A member that is dropped on the way is named in the summary.

pub(crate) mod assign;
mod constants;
pub(crate) mod conventions;
pub(crate) mod doubts;
pub(crate) mod episodes;
pub(crate) mod flat;
pub(crate) mod lanes;
pub(crate) mod layout;
pub(crate) mod marks;
mod padded;
mod reading;
pub(crate) mod spelling;
pub(crate) mod table;
pub(crate) mod values;

pub(crate) use reading::{Reading, key_option};
