//! Files: our own, and other libraries'.

#![allow(dead_code, unused_imports)] // Until loading and saving use all of it.

mod atomic;
mod hdf5;
mod import;
mod pickle;
mod placement;
mod source;
