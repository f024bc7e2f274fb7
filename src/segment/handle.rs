//! Passing a segment to another process as text, which is how Python pickles a buffer.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Location, Segment, os};
use crate::Result;
use crate::error::bail;

/// What another process needs to open the same segment.
#[derive(Serialize, Deserialize)]
struct Handle {
    name: Option<String>,
    path: Option<OsString>,
    pid: u32,
    fd: i32,
    inode: u64,
    identity: u64,
}

impl Segment {
    /// Text from which [`Self::from_handle`] opens this segment, in any process of the machine.
    pub fn handle(&self) -> String {
        let handle = Handle {
            name: if let Location::Named(name) = &self.location {
                Some(name.clone())
            } else {
                None
            },
            path: self.path.clone().map(Into::into),
            pid: std::process::id(),
            fd: self.file.as_raw_fd(),
            inode: self.file.metadata().map_or(0, |metadata| metadata.ino()),
            identity: self.header.identity,
        };
        serde_json::to_string(&handle).expect("strings and numbers always serialise")
    }

    /// Opens the very segment while the handle's maker has it open, and else the one of its name.
    pub fn from_handle(handle: &str) -> Result<Self> {
        let Ok(handle) = serde_json::from_str::<Handle>(handle) else {
            bail!(Format, "this is not the handle of a buffer")
        };
        let path = handle.path.map(PathBuf::from);
        let location = match (handle.name, &path) {
            (Some(name), _) => Location::Named(name),
            (None, Some(path)) => Location::File(path.clone()),
            (None, None) => Location::Temporary,
        };
        let through_maker = os::foreign_path(handle.pid, handle.fd);
        if fs::metadata(&through_maker)
            .is_ok_and(|found| found.is_file() && found.ino() == handle.inode)
        {
            let file = Location::Temporary.open(&through_maker, true)?;
            let segment = Self::read(location.clone(), path.clone(), file)?;
            if segment.header.identity == handle.identity {
                return Ok(segment);
            }
        }
        let Some(path) = path else {
            bail!(
                NotFound,
                "process {} no longer has the temporary buffer open, or cannot be seen from here; \
                 keep the buffer until its handle has been opened, or give it a name",
                handle.pid
            )
        };
        Self::open_at(location, path, false)
    }
}
