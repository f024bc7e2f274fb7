//! Tianshou's `save_hdf5` files, which hold the fields of a buffer object.
//!
//! `import` reads the steps, and `settings` what else the Python adapter needs of such a file.
//! `export` writes one, with `pickler` and `sum_tree` for the fields that are Python objects.

pub(super) mod export;
pub(super) mod import;
mod pickler;
#[cfg(feature = "python")]
pub(crate) mod settings;
mod sum_tree;

/// The attribute that gives the Python type of a member.
const TAG: &str = "__data_type__";

/// Our export of one lane has its size twice, for the plain classes and for the vector ones. When
/// Tianshou saves it again, this tells which of the two has moved on.
const EXPORTED_SIZE: &str = "_exported_size";
