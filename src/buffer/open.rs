//! Creating buffers, and attaching to them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Buffer;
use crate::error::ensure;
use crate::lane::Geometry;
use crate::sample::{check_queue, setters};
use crate::schema::QUEUE_FEATURE;
use crate::segment::{Blueprint, FOREVER, Job, Locks, Segment, Token, Wait, remove_orphans};
use crate::{Error, Location, Result, Schema, Unit, values};

/// Creates a buffer with the steps of a file.
type Restorer = fn(&CreateOptions, &Path, Location) -> Result<Buffer>;

/// How to make a buffer, from [`Buffer::options`].
#[derive(Clone, Debug)]
pub struct CreateOptions {
    pub(crate) schema: Schema,
    pub(crate) capacity: usize,
    pub(crate) lanes: usize,
    pub(crate) exist_ok: bool,
    pub(crate) owned: bool,
    pub(crate) mode: u32,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) queue: Option<Unit>,
    pub(crate) restore: Option<(PathBuf, Restorer)>,
}

impl CreateOptions {
    pub(super) fn new(schema: &Schema, capacity: usize) -> Self {
        Self {
            schema: schema.clone(),
            capacity,
            lanes: 1,
            exist_ok: false,
            owned: false,
            mode: 0o600,
            max_bytes: None,
            queue: None,
            restore: None,
        }
    }

    setters! {
        /// Splits the capacity evenly among so many rings, one for each environment. By default 1.
        lanes(lanes: usize) = lanes;
        /// Attaches if the name is taken by a buffer of the same schema and size.
        exist_ok(exist_ok: bool) = exist_ok;
        /// Makes the buffer end when this process [closes](Buffer::close) it, drops all that keeps it
        /// open, or dies. Its name then goes, and writes and waits fail with [`Error::Closed`] in
        /// every process, within a second. What it holds can still be read and saved.
        owned(owned: bool) = owned;
        /// The file's permissions, by default `0o600`. Whoever attaches needs to read and write.
        mode(mode: u32) = mode;
        /// Bounds [`Buffer::nbytes`], and reserves that much now. A lane whose compressed and varying
        /// values have used its share drops its oldest steps.
        max_bytes(bytes: u64) = Some(bytes);
        /// Makes it a queue of single [`Transitions`](crate::Transitions), of
        /// [`Sequences`](crate::Sequences) or of [`Episodes`](crate::Episodes).
        ///
        /// Each item then goes to exactly one of all the [`Fifo`](crate::Fifo) samplers, in any
        /// process, and other orders look without taking. A writer waits rather than drop a step that
        /// an untaken item needs. A call that times out has written nothing, and may be repeated.
        queue(unit: impl Into<Unit>) = Some(unit.into());
    }

    /// Makes the buffer. Nobody can attach before it is whole, and all its memory is reserved,
    /// but for that of compressed and varying values without [`max_bytes`](Self::max_bytes).
    pub fn create(&self, location: impl Into<Location>) -> Result<Buffer> {
        let location = location.into();
        Geometry::plan(&self.schema, self.capacity, self.lanes)?;
        if self.owned {
            remove_orphans();
        }
        if let Some((path, restore)) = &self.restore {
            return restore(self, path, location);
        }
        find_or_make(&location, self.exist_ok, |it| self.check_same(it), || self.draft(&location))
    }

    /// An empty buffer that nobody else can find until [`find_or_make`] has named it.
    pub(crate) fn draft(&self, location: &Location) -> Result<Buffer> {
        let (blueprint, _) = self.blueprint()?;
        let buffer = Buffer::new(Segment::create(location.clone(), blueprint, self.mode)?)?;
        check_queue(buffer.sampler())?;
        if self.owned {
            buffer.lanes.segment().take_ownership()?;
        }
        buffer.lanes.begin().map(|()| buffer)
    }

    /// The smallest bound that a buffer of this schema and size can be given.
    pub(crate) fn least_max_bytes(&self) -> Result<u64> {
        self.blueprint().map(|(_, least)| least)
    }

    fn blueprint(&self) -> Result<(Blueprint, u64)> {
        let geometry = Geometry::plan(&self.schema, self.capacity, self.lanes)?;
        ensure!(self.mode <= 0o777, Schema, "the mode {:#o} is no set of permissions", self.mode);
        let schema = &self.schema;
        let queue = self.queue.as_ref().map(Unit::to_queue_unit).transpose()?;
        let (geometry, mut features) =
            (geometry.with_queue(queue.is_some()), schema.required_features());
        features.extend(queue.as_ref().map(|_| QUEUE_FEATURE));
        let queue = queue.map(|unit| unit.to_json());
        let mut blueprint =
            Blueprint::new(schema.to_json(), &features, queue, schema.leaves().len());
        geometry.lay_out(schema.has_mutable(), &mut blueprint);
        let least = values::lay_out(schema, &geometry, self.max_bytes, &mut blueprint)?;
        Ok((blueprint, least))
    }

    /// Fails unless `existing` has this schema and size.
    pub(crate) fn check_same(&self, existing: &Buffer) -> Result<()> {
        let size =
            |lanes, capacity: usize| format!("{lanes} lanes of {} rows", capacity.div_ceil(lanes));
        let (found, wanted) =
            (size(existing.lanes(), existing.capacity()), size(self.lanes, self.capacity));
        let other_size = (found != wanted).then(|| format!("it has {found}, not {wanted}"));
        let other_bound = (existing.max_bytes() != self.max_bytes).then(|| {
            let show = |bound: Option<u64>| bound.map_or("not set".into(), |it| it.to_string());
            format!(
                "its max_bytes is {}, and here {}",
                show(existing.max_bytes()),
                show(self.max_bytes)
            )
        });
        let wanted = self.queue.as_ref().map(Unit::to_queue_unit).transpose()?;
        let units = [existing.lanes.queue().map(|queue| queue.unit), wanted.as_ref()];
        let other_queue =
            (units[0].map(|it| it.items()) != units[1].map(|it| it.items())).then(|| {
                let [found, wanted] =
                    units.map(|it| it.map_or("not set".into(), ToString::to_string));
                format!("its queue is {found}, and here {wanted}")
            });
        let lacks_owner = self.owned && !existing.lanes.segment().is_owned();
        let other_owner = lacks_owner.then(|| "it is not owned".into());
        let other_options = other_size.or(other_bound).or(other_queue).or(other_owner);
        match existing.schema().difference(&self.schema).or(other_options) {
            Some(difference) => Err(differs(existing, difference)),
            None => Ok(()),
        }
    }
}

/// The error for a buffer that has the name which was asked for, and cannot serve.
pub(crate) fn differs(existing: &Buffer, difference: impl std::fmt::Display) -> Error {
    Error::AlreadyExists(format!(
        "{} exists already, and differs: {difference}; remove it, or use another name",
        existing.location()
    ))
}

/// The buffer at `location`, if there is one and `accept` takes it. Otherwise the
/// [draft](CreateOptions::draft) that `make` gives is named so.
pub(crate) fn find_or_make(
    location: &Location,
    exist_ok: bool,
    accept: impl Fn(&Buffer) -> Result<()>,
    make: impl FnOnce() -> Result<Buffer>,
) -> Result<Buffer> {
    let find = || existing(location, exist_ok)?.map(|it| accept(&it).map(|()| it)).transpose();
    if let Some(found) = find()? {
        return Ok(found);
    }
    let _turn = wait_for_turn(location)?;
    if let Some(found) = find()? {
        return Ok(found);
    }
    let buffer = make()?;
    buffer.flush()?;
    while !buffer.lanes.segment().publish()? {
        if let Some(found) = find()? {
            return Ok(found);
        }
    }
    Ok(buffer)
}

/// Lets one process at a time make a buffer of one name, since there may be room for only one.
fn wait_for_turn(location: &Location) -> Result<Option<Locks>> {
    let path = location.path()?.unwrap_or_default();
    let Some(locks) = path.parent().and_then(|folder| Locks::of_folder(folder).ok()) else {
        return Ok(None);
    };
    let name = BuildHasherDefault::<DefaultHasher>::new().hash_one(path.file_name());
    let (turn, mut wait) = (Token::Worker(Job::Creating, name), Wait::new(FOREVER));
    while locks.meets_rival(&turn, std::slice::from_ref(&turn)) {
        locks.unlock(&turn);
        wait.pause(|| Error::Timeout(format!("another process is creating {location}")))?;
    }
    Ok(Some(locks))
}

/// The buffer that has the name already. An error unless that is allowed.
fn existing(location: &Location, exist_ok: bool) -> Result<Option<Buffer>> {
    let Some(path) = location.path()? else { return Ok(None) };
    let (is_taken, mut wait) = (|| path.symlink_metadata().is_ok(), Wait::new(FOREVER));
    while location.remove_if_orphaned()? && is_taken() {
        wait.pause(|| Error::Timeout(format!("another process is removing {location}")))?;
    }
    if !is_taken() {
        return Ok(None);
    }
    ensure!(
        exist_ok,
        AlreadyExists,
        "{location} exists already; attach to it, set exist_ok, or remove it first"
    );
    match Buffer::attach(location.clone()) {
        Err(Error::NotFound(_)) if !path.is_symlink() => Ok(None),
        attached => attached.map(Some),
    }
}

/// How to attach to a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttachOptions {
    timeout: Duration,
    any_owner: bool,
    observing: bool,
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
        /// For a monitor: dropping the handle does not flush a buffer that is on a disk.
        observing(observing: bool) = observing;
    }

    /// Opens the buffer.
    pub fn attach(&self, location: impl Into<Location>) -> Result<Buffer> {
        let (location, mut wait) = (location.into(), Wait::new(self.timeout));
        let mut tries = 0;
        loop {
            let segment = Segment::open(location.clone(), self.any_owner);
            match segment.and_then(|segment| Buffer::from_segment(segment, self.observing)) {
                Err(missing @ Error::NotFound(_)) => wait.pause(|| missing)?,
                Ok(buffer) if buffer.lanes.segment().is_orphaned() => wait.pause(|| {
                    Error::NotFound(format!(
                        "{location} has ended with the process that created it; create it again"
                    ))
                })?,
                // `gc` may have removed it just before we came to count as attached.
                Ok(buffer) if !buffer.lanes.segment().is_published() && tries < 2 => tries += 1,
                attached => return attached,
            }
        }
    }
}
