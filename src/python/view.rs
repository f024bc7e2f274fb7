//! The package's viewer, for the command line.

use std::path::Path;

use pyo3::prelude::*;

use super::buffer::PyBuffer;
use super::callbacks::callbacks;
use super::exit::in_python;
use crate::{Buffer, Result};

pub(super) fn show(buffer: Buffer, episode: usize, title: &str, out: Option<&Path>) -> Result<()> {
    let arguments = (PyBuffer(buffer), episode, title, out);
    Ok(Python::attach(|py| in_python(py, || callbacks().view.call1(py, arguments).map(drop)))?)
}
