//! Finds out what a path holds, and makes a source of steps of it.

use std::path::Path;
use std::sync::OnceLock;

use super::resume::sole_file;
use super::snapshot::{Prefer, SnapshotSource};
use super::{carrier, folder, import, lerobot, sb3};
use crate::Result;
use crate::dataset::import::{Reading, lanes};
use crate::dataset::{Group, StepSource, resize};
use crate::error::{bail, ensure};

/// Kinds of data set that this crate does not read, each with a file that tells it and a remedy.
const UNREAD_FOLDERS: [(&str, &str, &str); 5] = [
    (".zgroup", "a zarr store", IN_PYTHON),
    ("zarr.json", "a zarr store", IN_PYTHON),
    ("meta/info.json", "a LeRobot data set", IN_PYTHON),
    ("data/metadata.json", "a Minari data set in Arrow or Parquet", AS_MAPPING),
    ("dataset_info.json", "a data set of Hugging Face or TensorFlow", AS_MAPPING),
];
const IN_PYTHON: &str = "only the Python package and its `stepring` command read";
const AS_MAPPING: &str =
    "is not read; open it with its own library, and load a mapping of its arrays";

/// What is loaded.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Path(&'a Path),
    /// Arrays that the caller holds.
    #[cfg_attr(not(feature = "python"), allow(dead_code, reason = "only Python has mappings"))]
    Arrays(&'a Group),
}

/// What a front's reader has made of a path.
pub(crate) struct Offered {
    pub root: Group,
    pub format: &'static str,
    /// What the path has and `root` lacks, each as a quoted name and a reason.
    pub left_out: Vec<String>,
}

/// Opens a folder or a zip file, if it is of a kind that the reader knows.
type Reader = fn(&Path) -> Result<Option<Offered>>;

static READER: OnceLock<Reader> = OnceLock::new();

/// Lets every load of this process read more kinds of data set. Only the first call counts.
#[cfg(feature = "python")]
pub(crate) fn offer_reader(reader: Reader) {
    let _ = READER.set(reader);
}

impl<'a> Input<'a> {
    /// What messages call it.
    pub fn path(self) -> &'a Path {
        if let Self::Path(path) = self { path } else { Path::new("<mapping>") }
    }

    pub fn open(self, reading: &Reading) -> Result<Box<dyn StepSource>> {
        reading.image_size.into_iter().try_fold(self.open_as_stored(reading)?, resize::resized)
    }

    fn open_as_stored(self, reading: &Reading) -> Result<Box<dyn StepSource>> {
        let path = match self {
            Self::Arrays(root) => return import::open(root, reading),
            Self::Path(path) => path,
        };
        if let Some(source) = find(path, reading, Prefer::Recording)? {
            return Ok(source);
        } else if path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            bail!(NotFound, "the folder {path:?} is empty; save a snapshot there first");
        } else if let Some((_, kind, remedy)) =
            UNREAD_FOLDERS.iter().find(|it| path.join(it.0).is_file())
        {
            bail!(Format, "the folder {path:?} is {kind}, which {remedy}");
        } else if let Some((root, others)) = folder::open(path)? {
            let mut source = import::open(&root, reading)?;
            source.relabel(None, others);
            return Ok(source);
        }
        bail!(
            Format,
            "the folder {path:?} holds no snapshot, no recording and no files of arrays (.h5, \
             .hdf5, .npz, .npy or .pkl); give the path of a file in it"
        )
    }
}

/// Whether `folder` has a file that tells another library's data set.
pub(super) fn is_data_set(folder: &Path) -> bool {
    UNREAD_FOLDERS.iter().any(|(file, ..)| folder.join(file).is_file())
}

/// Opens a file or folder. None for a folder with nothing to load.
pub(super) fn find(
    path: &Path,
    reading: &Reading,
    prefer: Prefer,
) -> Result<Option<Box<dyn StepSource>>> {
    if let Some(read) = READER.get().filter(|_| path.is_dir() || carrier::is_zip(path))
        && let Some(Offered { root, format, left_out }) = read(path)?
    {
        if format == lerobot::FORMAT {
            return lerobot::open(&root, reading, left_out).map(Some);
        }
        let mut source = import::open(&root, reading)?;
        source.relabel(Some(format), left_out);
        return Ok(Some(source));
    }
    let archive = match sole_file(path) {
        None => SnapshotSource::from_folder(path, prefer)?,
        Some(file) => {
            let root = carrier::open_any(&file)?;
            let inner = carrier::is_pickle(&file).then(|| sb3::adapters_snapshot(&root));
            let root = inner.transpose()?.flatten().unwrap_or(root);
            match SnapshotSource::from_file(&root, &file)? {
                // The file of a Minari dataset has nothing in it before the first episode.
                None if file != path && root.names()?.is_empty() => {
                    return Ok(Some(lanes::empty("minari", 1, Vec::new())));
                }
                None => return import::open(&root, reading).map(Some),
                ours => ours,
            }
        }
    };
    let Some(archive) = archive else { return Ok(None) };
    ensure!(
        reading.keys.is_empty() && reading.episode_length.is_none(),
        Schema,
        "keys= (--key) and episode_length (--episode-length) are for other libraries' files, not \
         {} ones; leave them out",
        archive.summary().format
    );
    Ok(Some(Box::new(archive)))
}
