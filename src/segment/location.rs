//! Names and paths of buffers.

use std::fmt;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::layout::MAGIC;
use super::lock::{self, Token};
use super::{FOREVER, Wait, os};
use crate::error::{bail, ensure};
use crate::{Error, Result};

const PREFIX: &str = "stepring.";
const NAME_BYTES: usize = 240;

/// Where a buffer lives. A string converts to a name or, if it has a `/`, to a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Memory without a name, freed when its last user ends.
    Temporary,
    /// `stepring.NAME` in `/dev/shm`, or in the folder that `STEPRING_DIR` names.
    Named(String),
    /// A file, which may be larger than memory.
    File(PathBuf),
}

impl From<&str> for Location {
    fn from(name: &str) -> Self {
        if name.contains('/') { Self::File(name.into()) } else { Self::Named(name.into()) }
    }
}

impl From<&String> for Location {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        Self::File(path.into())
    }
}

impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self::File(path)
    }
}

/// Quoted and escaped, so that it is safe on a terminal.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Temporary => f.write_str("the temporary buffer"),
            Self::Named(name) => write!(f, "buffer {name:?}"),
            Self::File(path) => write!(f, "buffer {path:?}"),
        }
    }
}

fn folder() -> PathBuf {
    let chosen = std::env::var_os("STEPRING_DIR").filter(|folder| !folder.is_empty());
    chosen.map_or(os::SHARED_MEMORY.into(), PathBuf::from)
}

fn is_valid(name: &str) -> bool {
    (1..=NAME_BYTES).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_control())
}

impl Location {
    /// The absolute path of the file; none for a temporary buffer.
    pub(crate) fn path(&self) -> Result<Option<PathBuf>> {
        let path = match self {
            Self::Temporary => return Ok(None),
            Self::File(path) => match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path.clone(),
            },
            Self::Named(name) if is_valid(name) => folder().join(format!("{PREFIX}{name}")),
            Self::Named(name) => bail!(
                Schema,
                "{name:.60?} cannot name a buffer; use 1 to {NAME_BYTES} bytes, with no control character"
            ),
        };
        std::path::absolute(&path)
            .map(Some)
            .map_err(|error| Error::io(format!("cannot use {path:?}"), error))
    }

    pub(super) fn existing_path(&self) -> Result<PathBuf> {
        self.path()?
            .ok_or_else(|| Error::NotFound("a temporary buffer has no name to find it by".into()))
    }

    /// Opens the file at `path`. In the shared folder, a link or a stranger's file may be a trap.
    pub(super) fn open(&self, path: &Path, any_owner: bool) -> Result<File> {
        let shared = matches!(self, Self::Named(_));
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY | if shared { libc::O_NOFOLLOW } else { 0 };
        let file = match File::options().read(true).write(true).custom_flags(flags).open(path) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ELOOP | libc::EISDIR)) => {
                bail!(
                    Format,
                    "{path:?} is a link or a folder, not a buffer; remove it, or use another name"
                )
            }
            opened => opened.map_err(|error| self.failure("open", path, error))?,
        };
        let metadata = file.metadata().map_err(|error| self.failure("open", path, error))?;
        ensure!(
            metadata.is_file(),
            Format,
            "{path:?} is not a buffer; remove it, or use another name"
        );
        if shared && !any_owner && metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(Error::Io {
                context: format!(
                    "{self} belongs to user {}; if you trust them, attach with `any_owner`",
                    metadata.uid()
                ),
                source: ErrorKind::PermissionDenied.into(),
            });
        }
        Ok(file)
    }

    /// Explains a path whose folder is missing, since it may have been meant as a name.
    pub(super) fn advice_on_slash(&self, path: &Path) -> Option<String> {
        let (Self::File(given), Some(folder)) = (self, path.parent()) else { return None };
        matches!(folder.try_exists(), Ok(false)).then(|| {
            let name = given.to_string_lossy().trim_start_matches(['.', '/']).replace('/', "-");
            format!(
                "a name with a \"/\" is taken for the path of a file, and there is no folder \
                 {folder:?}; for a buffer in shared memory replace each \"/\", as in {name:?}, and \
                 for a file make the folder first"
            )
        })
    }

    pub(super) fn missing(&self, path: &Path) -> Error {
        if let Some(advice) = self.advice_on_slash(path) {
            return Error::NotFound(format!("there is no {self}: {advice}"));
        }
        Error::NotFound(format!(
            "there is no {self} (looked for {path:?}); create it first, or see `stepring ls`"
        ))
    }

    fn unlink(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).map_err(|error| self.failure("remove", path, error))
    }

    fn failure(&self, verb: &str, path: &Path, error: std::io::Error) -> Error {
        match error.kind() {
            ErrorKind::NotFound => self.missing(path),
            _ => Error::io(format!("cannot {verb} {self}"), error),
        }
    }
}

pub(super) fn is_segment(file: &File) -> bool {
    let mut magic = [0; MAGIC.len()];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC
}

/// Removes a buffer's name. Processes that have it open go on; the last of them frees it.
///
/// A path that holds anything but a buffer is left alone, with [`Error::Format`].
pub fn remove(location: impl Into<Location>) -> Result<()> {
    let location = location.into();
    let path = location.existing_path()?;
    let file = match (&location, location.open(&path, true)) {
        (Location::File(_), opened) => {
            let file = opened?;
            ensure!(is_segment(&file), Format, "{path:?} is not a buffer, so it was left alone");
            Some(file)
        }
        (_, opened) => opened.ok(),
    };
    // If the name were freed under a collection of unused buffers, that could remove its next owner.
    let mut wait = Wait::new(FOREVER);
    while file.iter().any(|it| matches!(lock::try_lock_file(it, &Token::Attached, true), Ok(false)))
    {
        wait.pause(|| Error::Timeout(format!("`stepring gc` is removing {location}")))?;
    }
    location.unlink(&path)
}

/// Removes a named buffer of this user unless it is open or kept. Says whether it was unused.
#[cfg(feature = "cli")]
pub(crate) fn remove_if_unused(name: &str, dry_run: bool) -> Result<bool> {
    use super::layout::{CONTROL_OFFSET, Control};
    let location = Location::Named(name.into());
    let path = location.existing_path()?;
    let file = location.open(&path, false)?;
    let is_collectable = || {
        let (mut kept, at) = ([0; 8], CONTROL_OFFSET + std::mem::offset_of!(Control, kept));
        is_segment(&file) && !(file.read_exact_at(&mut kept, at as u64).is_ok() && kept != [0; 8])
    };
    if dry_run || !is_collectable() {
        return Ok(is_collectable() && !lock::is_held(&file, &Token::Attached)?);
    }
    // Nobody can attach while we hold this, and a file that was replaced meanwhile has no links.
    let unused = lock::try_lock_file(&file, &Token::Attached, false)?
        && is_collectable()
        && file.metadata().is_ok_and(|metadata| metadata.nlink() > 0);
    if unused {
        location.unlink(&path)?;
    }
    Ok(unused)
}

/// The names of the buffers in the shared folder, sorted.
pub fn list_buffers() -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => {
            entries.map_err(|error| Error::io(format!("cannot list {:?}", folder()), error))?
        }
    };
    let mut names: Vec<String> = entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()))
        .filter(|name| is_valid(name))
        .collect();
    names.sort();
    Ok(names)
}
