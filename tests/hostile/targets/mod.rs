//! Ways to hand any bytes to each parser. They may be refused, but must not panic or hang.
//!
//! A target gives its input true checksums, as the writer of a hostile file would. `fuzz/` compiles
//! this folder too.

mod buffers;
pub mod damage;
pub mod hdf5;
mod heap;
mod npz;
mod pickle;
mod segment;
mod snapshot;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use stepring::{Error, Host, LoadOptions, Location, Result, with_host};

pub type Random = rand_xoshiro::Xoshiro256PlusPlus;

pub struct Target {
    pub name: &'static str,
    /// Inputs that open, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Makes one small change to an input.
    pub damage: fn(&mut Vec<u8>, &mut Random),
    /// Succeeds if the input opens.
    pub run: fn(&[u8]) -> Result<()>,
}

pub const ALL: [Target; 7] = [
    segment::SEGMENT,
    segment::SCHEMA,
    heap::HEAP,
    snapshot::SNAPSHOT,
    pickle::PICKLE,
    npz::NPZ,
    hdf5::IMPORTERS,
];

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// Ends long work, which a file that claims to be huge may rightly cause. It counts CPU time, so
/// that a busy machine does as much with an input as an idle one.
struct Hurried {
    deadline: Duration,
}

impl Host for Hurried {
    fn warn(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if cpu_time() < self.deadline { Ok(()) } else { Err(Error::Interrupted) }
    }

    fn block(&self, _: &(dyn Fn() + Sync)) {}
}

/// Runs `work` with an empty folder in memory.
fn in_folder(work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let host = Hurried { deadline: cpu_time() + Duration::from_millis(250) };
    with_host(Arc::new(host), || work(folder.path()))
        .inspect_err(|error| assert!(!error.to_string().contains(char::is_control), "{error:?}"))
}

fn with_file(bytes: &[u8], work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    in_folder(|folder| {
        fs::write(folder.join("file"), bytes).unwrap();
        work(&folder.join("file"))
    })
}

/// Loads `path` in one of several ways and uses the buffer. Trying every way would take several
/// times as long, so the checksum of `input` chooses.
fn load(path: &Path, input: &[u8]) -> Result<()> {
    let [way, unit, ..] = crc32fast::hash(input).to_le_bytes();
    let options = match way % 8 {
        0 => LoadOptions::new().capacity(9).lanes(1),
        1 => LoadOptions::new().lanes(3),
        2 => LoadOptions::new().episode_length(2),
        3 => LoadOptions::new().key("obs", "obs").key("reward", ""),
        _ => LoadOptions::new(),
    };
    let buffer = match options.load(path, Location::Temporary) {
        // Not every file has that key, or takes these options.
        Err(_) if matches!(way % 8, 2 | 3) => stepring::load(path, Location::Temporary),
        loaded => loaded,
    }?;
    if buffer.len() <= 1000 {
        buffers::use_up(&buffer, unit);
    }
    Ok(())
}

/// Every file below a folder of `tests`, in the order of their paths.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let tests = root.ancestors().map(|it| it.join("tests")).find(|it| it.is_dir()).unwrap();
    let entries = tests.join(folder).read_dir().into_iter().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|it| if it.is_dir() { files_in(it) } else { vec![it] }).collect()
}

/// The small files of other libraries and earlier releases that begin with `signature`, unpacked.
fn sample_files(signature: &[u8]) -> Vec<Vec<u8>> {
    let read = |path| unpacked(&fs::read(path).unwrap());
    let files = ["files", "filters", "stored"].into_iter().flat_map(files_in).map(read);
    files.filter(|it| it.starts_with(signature) && it.len() < 60_000).collect()
}

/// Bytes that are not in gzip's format stay as they are.
fn unpacked(stored: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let read = flate2::read::GzDecoder::new(stored).read_to_end(&mut bytes);
    if read.is_ok() { bytes } else { stored.to_vec() }
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|it| it == part)
}
