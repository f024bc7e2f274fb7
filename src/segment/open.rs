//! Making a segment, giving it its name, and opening one that exists.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::layout::{
    Blueprint, CONTROL_OFFSET, Header, MAGIC, SCHEMA_OFFSET, VERSION, features_and_queue,
};
use super::lock::Token;
use super::map::{Map, Region};
use super::{Location, Segment, draft, kill_point, os};
use crate::error::ensure;
use crate::schema::{check_features, limits};
use crate::{Error, Result};

impl Segment {
    /// A whole, empty segment that nobody else can find until it is [published](Self::publish).
    pub fn create(location: Location, mut blueprint: Blueprint, mode: u32) -> Result<Self> {
        let bytes = blueprint.add_region(0);
        ensure!(
            bytes < 1 << 46,
            NoSpace,
            "the buffer would take more than 64 TiB; lower the capacity"
        );
        let path = location.path()?;
        let folder = path.as_deref().map(|path| path.parent().unwrap_or(path));
        if let Some(advice) = path.as_deref().and_then(|path| location.advice_on_slash(path)) {
            return Err(Error::NotFound(format!("cannot create {location}: {advice}")));
        }
        let (file, hidden) = draft::create(folder, mode)?;
        kill_point("create.empty");
        os::reserve(&file, blueprint.header.reserved_bytes(), folder)?;
        file.set_len(bytes).map_err(|error| too_long(&location, &blueprint.header, error))?;
        let (description, header) = (blueprint.description(), &mut blueprint.header);
        header.identity = os::random();
        header.checksum = header.sum(&description);
        let write = |bytes: &[u8], offset: usize| {
            file.write_all_at(bytes, offset as u64)
                .map_err(|error| Error::io(format!("cannot create {location}"), error))
        };
        write(bytemuck::bytes_of(header), 0)?;
        kill_point("create.header");
        write(&description, SCHEMA_OFFSET)?;
        let mut segment = Self::read(location, path, file)?;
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

    pub(super) fn open_at(location: Location, path: PathBuf, any_owner: bool) -> Result<Self> {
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
        self.header_word(offset_of!(Header, version)).load(Relaxed)
    }

    /// Ends a migration. The version changes last, once all else is on the disk.
    pub fn set_current_version(&self) -> Result<()> {
        let header = Header { checksum: self.header.sum(&self.description), ..self.header };
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&header));
        for (at, &word) in words.iter().enumerate().skip(offset_of!(Header, place_stride) / 8) {
            self.header_word(8 * at).store(word, Relaxed);
        }
        self.sync()?;
        let version = self.header_word(offset_of!(Header, version));
        version.store(VERSION, Relaxed);
        self.sync_word(version)
    }

    fn header_word(&self, offset: usize) -> &AtomicU64 {
        &self.map.slice(offset, 1)[0]
    }

    pub(super) fn read(location: Location, path: Option<PathBuf>, file: File) -> Result<Self> {
        let (header, description) = describe(&file, &location)?;
        let map = Map::new(&file, header.file_bytes as usize)
            .map_err(|error| too_long(&location, &header, error))?;
        map.leave_out_of_core_dumps(header.reserved_bytes() as usize);
        let map = Arc::new(map);
        let segment = Self {
            control: Region::new(&map, CONTROL_OFFSET, 1).ok_or_else(|| damaged(&location))?,
            is_durable: !os::is_in_memory(&file),
            header,
            location,
            description,
            path,
            file,
            draft: None,
            is_published: true.into(),
            map,
            warmed: false.into(),
            checked_room: 0.into(),
            ownership: Default::default(),
        };
        segment.check_trailer().map(|_| segment)
    }
}

/// The error for a file that cannot be given its length, or be mapped at that length.
fn too_long(location: &Location, header: &Header, error: std::io::Error) -> Error {
    if !header.has_sparse_heap() {
        return Error::io(format!("cannot map {location}"), error);
    }
    Error::NoSpace(format!(
        "cannot map the {} MB that the values of {location} could grow to: {error}; create it with \
         max_bytes, or raise `ulimit -v` and `ulimit -f`",
        header.file_bytes / 1_000_000
    ))
}

pub(super) fn damaged(location: &Location) -> Error {
    Error::Format(format!("the header of {location} is damaged; restore it from a snapshot"))
}

/// Reads a file's header and the description after it, and sees that this release can use them.
fn describe(file: &File, location: &Location) -> Result<(Header, Vec<u8>)> {
    let failure = |error| Error::io(format!("cannot read the header of {location}"), error);
    let len = file.metadata().map_err(failure)?.len();
    let mut header = Header::zeroed();
    if len >= SCHEMA_OFFSET as u64 {
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0).map_err(failure)?;
    }
    ensure!(
        header.magic == MAGIC,
        Format,
        "{location} is not a stepring buffer; to read a saved file, load it"
    );
    if header.version > VERSION {
        let needs = format!("format version {}", header.version);
        return Err(Error::Newer { what: location.to_string(), needs });
    } else if header.version == 1 {
        bytemuck::bytes_of_mut(&mut header)[offset_of!(Header, place_stride)..].fill(0);
        (header.place_stride, header.priority_stride) = (24, 8);
    }
    ensure!(
        header.file_bytes <= len,
        Format,
        "{location} has {len} bytes where its header says {}; restore it from a snapshot",
        header.file_bytes
    );
    let bytes = header.heads.wrapping_sub(SCHEMA_OFFSET as u64);
    let text_bytes = header.schema_bytes.saturating_add(header.feature_bytes);
    if header.heads > header.file_bytes
        || !(text_bytes..2 * limits::SCHEMA_BYTES as u64).contains(&bytes)
    {
        return Err(damaged(location));
    }
    let mut description = vec![0; bytes as usize];
    file.read_exact_at(&mut description, SCHEMA_OFFSET as u64).map_err(failure)?;
    let is_whole = header.checksum == header.sum(&description);
    if !(header.version == 1 || header.version == VERSION && is_whole) {
        return Err(damaged(location));
    }
    let features = features_and_queue(&header, &description).0;
    check_features(location, String::from_utf8_lossy(features).split_whitespace())?;
    Ok((header, description))
}
