//! The stated limits. Anything past one is refused before work is done for it.

/// Fields in a schema.
pub(crate) const FIELDS: usize = 1024;
/// Parts of a nested key.
pub(crate) const NESTING: usize = 16;
/// Bytes in one part of a key.
pub(crate) const KEY_BYTES: usize = 255;
/// Axes of a field.
pub(crate) const AXES: usize = 16;
/// Frames in a stack.
pub(crate) const STACK: usize = 256;
/// Bytes in one field's value, all frames of a stack together.
pub(crate) const VALUE_BYTES: usize = 1 << 30;
/// Bytes of a text, unless its field says otherwise.
pub(crate) const DEFAULT_TEXT_BYTES: usize = 1 << 16;
/// Bytes in a schema's JSON.
pub(crate) const SCHEMA_BYTES: usize = 32 << 20;
/// Bytes in the JSON of a snapshot's metadata.
pub(crate) const METADATA_BYTES: usize = 32 << 20;
/// Lanes in a buffer.
pub(crate) const LANES: usize = 1 << 16;
/// Rows in a buffer. With the spare ones, twice a slot's number still fits 32 bits.
pub(crate) const CAPACITY: usize = 2_000_000_000;
/// Offsets of one key of a window.
pub(crate) const OFFSETS: usize = 1 << 16;
/// Steps in one drawn batch, over all its items.
pub(crate) const BATCH_STEPS: usize = 1 << 27;
