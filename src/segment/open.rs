//! Making a segment, giving it its name, and opening one that exists.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytemuck::Zeroable;
use serde::{Deserialize, Serialize};

use super::layout::{Geometry, Header, MAGIC, SCHEMA_OFFSET, VERSION};
use super::lock::Token;
use super::map::Map;
use super::{Location, Segment, draft, kill_point, os};
use crate::error::{bail, ensure};
use crate::schema::limits;
use crate::{Error, Result, Schema};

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
    /// A whole, empty segment that nobody else can find until it is [published](Self::publish).
    pub fn create(
        location: Location,
        schema: Schema,
        geometry: Geometry,
        mode: u32,
    ) -> Result<Self> {
        let path = location.path()?;
        let folder = path.as_deref().map(|path| path.parent().unwrap_or(path));
        let (file, hidden) = draft::create(folder, mode)?;
        kill_point("create.empty");
        os::reserve(&file, geometry.file_bytes as u64, folder)?;
        let header = geometry.header(os::random());
        let write = |bytes: &[u8], offset: usize| {
            file.write_all_at(bytes, offset as u64)
                .map_err(|error| Error::io(format!("cannot create {location}"), error))
        };
        write(bytemuck::bytes_of(&header), 0)?;
        kill_point("create.header");
        write(schema.to_json().as_bytes(), SCHEMA_OFFSET)?;
        write(bytemuck::cast_slice(&geometry.fields), geometry.field_offsets)?;
        let mut segment = Self::map(location, path, file, schema, geometry, header.identity)?;
        (segment.draft, segment.is_published) = (hidden, false.into());
        segment.control().max_priority.store(1_f32.to_bits().into(), Relaxed);
        segment.control().created_at.store(os::now().to_bits(), Relaxed);
        Ok(segment)
    }

    /// Gives the segment its name, in one step. False if that is taken.
    pub fn publish(&self) -> Result<bool> {
        kill_point("create.unnamed");
        if let Some(path) = &self.path {
            if !draft::publish(&self.file, self.draft.as_ref(), path)? {
                return Ok(false);
            }
            // A sync of the file does not cover its entry in the folder.
            if let Some(folder) = path.parent().filter(|_| self.is_durable) {
                (File::open(folder).and_then(|folder| folder.sync_all()))
                    .map_err(|error| self.sync_failure(error))?;
            }
        }
        self.is_published.store(true, Relaxed);
        kill_point("create.named");
        Ok(true)
    }

    /// Whether it has been given its name, and still has it.
    pub fn is_published(&self) -> bool {
        self.is_published.load(Relaxed) && self.file.metadata().is_ok_and(|it| it.nlink() > 0)
    }

    pub fn open(location: Location, any_owner: bool) -> Result<Self> {
        let path = location.existing_path()?;
        Self::open_at(location, path, any_owner)
    }

    fn open_at(location: Location, path: PathBuf, any_owner: bool) -> Result<Self> {
        let file = location.open(&path, any_owner)?;
        Self::read(location, Some(path), file)
    }

    /// Counts this process among those that have the segment open, which keeps `gc` from it.
    pub fn attach(&self) -> Result<()> {
        // The collection of unused buffers holds this lock while it removes one.
        match (self.try_hold(&Token::Attached, true)?, &self.path) {
            (false, Some(path)) => Err(self.location.missing(path)),
            _ => Ok(()),
        }
    }

    /// The format version that the file has now.
    pub fn version(&self) -> u64 {
        self.version_word().load(SeqCst)
    }

    /// Ends a migration. What it has changed must be on the disk before.
    pub fn set_current_version(&self) -> Result<()> {
        self.version_word().store(VERSION, SeqCst);
        self.sync_word(self.version_word())
    }

    fn version_word(&self) -> &AtomicU64 {
        &self.map.slice(std::mem::offset_of!(Header, version), 1)[0]
    }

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
            identity: self.identity,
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
            if segment.identity == handle.identity {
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

    /// Whether `path` is this segment's own file.
    #[allow(dead_code)]
    pub fn is_at(&self, path: &Path) -> bool {
        let key = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        matches!((fs::metadata(path).map(key), self.file.metadata().map(key)), (Ok(a), Ok(b)) if a == b)
    }

    fn read(location: Location, path: Option<PathBuf>, file: File) -> Result<Self> {
        let (schema, geometry, identity) = describe(&file).map_err(|error| match error {
            Error::Io { .. } => error,
            _ => Error::Format(format!("{location} cannot be opened: {error}")),
        })?;
        let segment = Self::map(location, path, file, schema, geometry, identity)?;
        segment.check_trailer().map(|_| segment)
    }

    fn map(
        location: Location,
        path: Option<PathBuf>,
        file: File,
        schema: Schema,
        geometry: Geometry,
        identity: u64,
    ) -> Result<Self> {
        let map = Map::new(&file, geometry.file_bytes)
            .map_err(|error| Error::io(format!("cannot map {location}"), error))?;
        let (map, warmed) = (Arc::new(map), AtomicBool::new(false));
        let views = super::views::Views::new(map.clone(), &schema, &geometry);
        let is_durable = !os::is_in_memory(&file);
        if is_durable {
            map.expect_random_reads(geometry.values());
        }
        Ok(Self {
            schema,
            geometry,
            location,
            identity,
            path,
            file,
            draft: None,
            is_published: true.into(),
            is_durable,
            map,
            views,
            warmed,
        })
    }
}

/// Reads a file's schema and geometry, and checks every offset in it against its size.
fn describe(file: &File) -> Result<(Schema, Geometry, u64)> {
    let failure = |error| Error::io("cannot read the buffer's header", error);
    let len = file.metadata().map_err(failure)?.len();
    let mut header = Header::zeroed();
    if len >= SCHEMA_OFFSET as u64 {
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0).map_err(failure)?;
    }
    ensure!(
        header.magic == MAGIC,
        Format,
        "it is not a stepring buffer; to read a saved file, load it"
    );
    ensure!(
        (1..=VERSION).contains(&header.version),
        Format,
        "it has format version {}, and this release reads up to {VERSION}; upgrade stepring",
        header.version
    );
    ensure!(
        header.file_bytes <= len,
        Format,
        "it has {len} bytes where its header says {}; restore it from a snapshot",
        header.file_bytes
    );
    let damaged = "its header is damaged; restore it from a snapshot";
    let room = (len - SCHEMA_OFFSET as u64).min(limits::SCHEMA_BYTES as u64);
    ensure!(header.schema_bytes <= room, Format, "{damaged}");
    let mut json = vec![0; header.schema_bytes as usize];
    file.read_exact_at(&mut json, SCHEMA_OFFSET as u64).map_err(failure)?;
    let schema = Schema::from_json(&json)?;
    let geometry = Geometry::from_sizes(&schema, &header)?;
    let expected = Header { version: header.version, ..geometry.header(header.identity) };
    ensure!(expected == header, Format, "{damaged}");
    let mut fields = vec![[0_usize; 2]; geometry.fields.len()];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut fields), geometry.field_offsets as u64)
        .map_err(failure)?;
    ensure!(fields == geometry.fields, Format, "{damaged}");
    Ok((schema, geometry, header.identity))
}
