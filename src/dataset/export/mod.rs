//! A buffer's steps on their way to a sink, a few MB at a time.
//!
//! `steps` reads the lanes, and `arrays` appends their columns to the sink's arrays. A format only
//! chooses the places, with the help of `keys`. It refuses what it has no place for.

mod arrays;
mod keys;
mod steps;

pub(crate) use arrays::{GrowingArray, GrowingArrays};
pub(crate) use keys::*;
pub(crate) use steps::{LastObservations, ReadSteps, StepReader};
