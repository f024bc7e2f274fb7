//! DI-engine's files: `import` reads a saved deque, and `export` writes for its `HDF5Dataset`.

pub(super) mod export;
pub(super) mod import;
