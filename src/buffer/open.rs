//! Creating buffers, and attaching to them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Buffer;
use crate::error::ensure;
use crate::lane::Lanes;
use crate::sample::setters;
use crate::segment::{Geometry, Segment, Wait};
use crate::{Error, Location, Result, Schema};

/// Fills a new buffer from a file.
type Loader = fn(&Path, &Buffer) -> Result<()>;

/// How to make a buffer, from [`Buffer::options`].
#[derive(Clone, Debug)]
pub struct CreateOptions {
    pub(crate) schema: Schema,
    pub(crate) capacity: usize,
    pub(crate) lanes: usize,
    pub(crate) exist_ok: bool,
    pub(crate) mode: u32,
    pub(crate) restore: Option<(PathBuf, Loader)>,
}

impl CreateOptions {
    pub(super) fn new(schema: &Schema, capacity: usize) -> Self {
        Self {
            schema: schema.clone(),
            capacity,
            lanes: 1,
            exist_ok: false,
            mode: 0o600,
            restore: None,
        }
    }

    setters! {
        /// Splits the capacity evenly among so many rings, one for each environment. By default 1.
        lanes(lanes: usize) = lanes;
        /// Attaches if the name is taken by a buffer of the same schema and size.
        exist_ok(exist_ok: bool) = exist_ok;
        /// The file's permissions, by default `0o600`. Whoever attaches needs to read and write.
        mode(mode: u32) = mode;
    }

    /// Makes the buffer. Nobody can attach before it is whole, and all its memory is reserved.
    pub fn create(&self, location: impl Into<Location>) -> Result<Buffer> {
        self.create_filled(location.into(), |buffer| {
            self.restore.as_ref().map_or(Ok(()), |(path, load)| load(path, buffer))
        })
    }

    /// Lets `fill` write to a buffer that has to be made, before anyone else can find it.
    pub(crate) fn create_filled(
        &self,
        location: Location,
        fill: impl FnOnce(&Buffer) -> Result<()>,
    ) -> Result<Buffer> {
        let geometry = Geometry::plan(&self.schema, self.capacity, self.lanes)?;
        ensure!(self.mode <= 0o777, Schema, "the mode {:#o} is no set of permissions", self.mode);
        if let Some(existing) = self.existing(&location, &geometry)? {
            return Ok(existing);
        }
        let segment = match Segment::create(
            location.clone(),
            self.schema.clone(),
            geometry.clone(),
            self.mode,
        ) {
            // A rival that was creating the same buffer may have taken the room.
            Err(full @ Error::NoSpace(_)) => {
                return self.existing(&location, &geometry)?.ok_or(full);
            }
            created => created?,
        };
        let buffer = Buffer::new(Lanes::new(segment));
        fill(&buffer)?;
        while !buffer.lanes.publish()? {
            if let Some(existing) = self.existing(&location, &geometry)? {
                return Ok(existing);
            }
        }
        buffer.lanes.flush_if_kept()?;
        Ok(buffer)
    }

    /// The buffer that has the name already, if that may serve. An error if it may not.
    fn existing(&self, location: &Location, wanted: &Geometry) -> Result<Option<Buffer>> {
        let Some(path) = location.path()?.filter(|path| path.symlink_metadata().is_ok()) else {
            return Ok(None);
        };
        let taken = format!("{location} exists already");
        ensure!(
            self.exist_ok,
            AlreadyExists,
            "{taken}; attach to it, set exist_ok, or remove it first"
        );
        let buffer = match Buffer::attach(location.clone()) {
            Err(Error::NotFound(_)) if !path.is_symlink() => return Ok(None),
            attached => attached?,
        };
        let size = |it: &Geometry| format!("{} lanes of {} rows", it.lanes, it.lane_capacity);
        let (found, wanted) = (size(&buffer.lanes.geometry), size(wanted));
        let other_size = (found != wanted).then(|| format!("it has {found}, not {wanted}"));
        match buffer.schema().difference(&self.schema).or(other_size) {
            Some(difference) => Err(Error::AlreadyExists(format!(
                "{taken}, and differs: {difference}; remove it, or use another name"
            ))),
            None => Ok(Some(buffer)),
        }
    }
}

/// How to attach to a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttachOptions {
    timeout: Duration,
    any_owner: bool,
}

impl AttachOptions {
    /// Without waiting, and to a buffer of this user.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Waits so long for the buffer to be created.
        timeout(timeout: Duration) = timeout;
        /// Trusts a buffer in the shared folder that belongs to another user.
        any_owner(any_owner: bool) = any_owner;
    }

    /// Opens the buffer.
    pub fn attach(&self, location: impl Into<Location>) -> Result<Buffer> {
        let (location, mut wait) = (location.into(), Wait::new(self.timeout));
        loop {
            match Segment::open(location.clone(), self.any_owner) {
                Err(missing @ Error::NotFound(_)) => wait.pause(missing)?,
                opened => return Buffer::from_segment(opened?),
            }
        }
    }
}
