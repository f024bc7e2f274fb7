//! Moving an adapter's steps to another buffer, and following them there.

use pyo3::prelude::*;

use super::buffer::PyBuffer;
use super::progress::long_work;
use super::writer::PyVectorWriter;
use crate::{Result, Schema};

/// The buffer that has the steps now, if they have moved.
#[pyfunction]
pub(super) fn moved_buffer(buffer: &PyBuffer) -> Result<Option<PyBuffer>> {
    let follow = |mut moved: crate::Buffer| moved.follow().map(|()| PyBuffer(moved));
    buffer.0.lanes.segment().has_ended().then(|| follow(buffer.0.clone())).transpose()
}

#[pyfunction]
pub(super) fn move_steps(
    buffer: &Bound<'_, PyBuffer>,
    schema: &str,
    capacity: usize,
) -> Result<PyVectorWriter> {
    let (schema, old) = (Schema::from_json(schema.as_bytes())?, &buffer.get().0);
    long_work(buffer.py(), || old.move_to(&schema, capacity)).map(Into::into)
}

#[pyfunction]
pub(super) fn continuing_writer(buffer: &PyBuffer) -> Result<PyVectorWriter> {
    buffer.0.continuing_writer(|_| true).map(Into::into)
}

#[pyfunction]
pub(super) fn room_for(buffer: &PyBuffer, steps: u64, most_rows: u64) -> (u64, u64) {
    buffer.0.room_for(steps, most_rows)
}
