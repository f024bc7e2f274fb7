//! Chooses the writer of another library's format, and replaces its file atomically.

use std::path::Path;
use std::str::FromStr;

use super::{atomic, carrier, d4rl, ding, lerobot, npz, tianshou};
use crate::dataset::ArraySink;
use crate::dataset::export::StepReader;
use crate::error::{bail, ensure};
use crate::{Buffer, Error, Result};

/// A format that [`Buffer::export`] writes. It parses from its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// For `load_hdf5` of Tianshou's plain, vector and prioritized buffers.
    Tianshou,
    /// `tianshou-frames`: the same with single frames, which Tianshou stacks, and no `obs_next`.
    TianshouFrames,
    /// D4RL's flat file.
    D4rl,
    /// The same arrays in NumPy's archive.
    Npz,
    /// For DI-engine's `HDF5Dataset`.
    Ding,
    /// A Minari dataset: a folder with `data/` in it.
    Minari,
    /// A LeRobot data set of version 3, which is a folder. Only the Python package writes it.
    LeRobot {
        /// Steps in a second. By default 30, or that of the LeRobot data set that was loaded.
        fps: Option<u32>,
        /// Whether a camera becomes a video even if it is not stored as JPEG.
        video: bool,
    },
}

impl ExportFormat {
    /// The format with these options of LeRobot's, which the others refuse.
    #[cfg(feature = "cli")]
    pub(crate) fn with_video(self, fps: Option<u32>, video: bool) -> Result<Self> {
        let is_lerobot = matches!(self, Self::LeRobot { .. });
        ensure!(
            is_lerobot || (fps.is_none() && !video),
            Schema,
            "fps and video are only for the format lerobot; leave them out"
        );
        Ok(if is_lerobot { Self::LeRobot { fps, video } } else { self })
    }
}

impl FromStr for ExportFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "tianshou" => Self::Tianshou,
            "tianshou-frames" => Self::TianshouFrames,
            "d4rl" => Self::D4rl,
            "npz" => Self::Npz,
            "ding" => Self::Ding,
            "minari" => Self::Minari,
            "lerobot" => Self::LeRobot { fps: None, video: false },
            _ => bail!(
                Schema,
                "there is no format {name:?}; use tianshou, tianshou-frames, d4rl, npz, ding, \
                 minari or lerobot"
            ),
        })
    }
}

impl Buffer {
    /// Writes every enabled step to `path` in another library's format, or refuses what the format
    /// cannot hold. `path` is replaced atomically, and a failure leaves it as it was. Collectors
    /// may go on meanwhile.
    pub fn export(&self, path: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        self.export_without(path, format, &[] as &[&str])
    }

    /// Like [`Self::export`], but leaves out the extras and the fields of varying length under the
    /// keys in `without` and, if that has `next_obs`, the last observation of each episode.
    pub fn export_without(
        &self,
        path: impl AsRef<Path>,
        format: ExportFormat,
        without: &[impl AsRef<str>],
    ) -> Result<()> {
        self.lanes.segment().ensure_live()?;
        let path = path.as_ref();
        ensure!(
            self.schema().has_episodes(),
            Schema,
            "these formats hold episodes, and the buffer is a table; save it, which h5py can read"
        );
        let mut without: Vec<_> = without.iter().map(AsRef::as_ref).collect();
        without.extend((format == ExportFormat::TianshouFrames).then_some("next_obs"));
        let mut steps = StepReader::new(self, &without, format!("exporting {path:?}"))?;
        loop {
            match write(&mut steps, path, format) {
                Err(_) if steps.start_over() => {}
                written => return written,
            }
        }
    }
}

fn write(steps: &mut StepReader<'_>, path: &Path, format: ExportFormat) -> Result<()> {
    let mut file = |write: &dyn Fn(&mut StepReader<'_>, &dyn ArraySink) -> Result<()>| {
        atomic::replace_file(path, |draft| carrier::create(draft, path, |to| write(steps, to)))
    };
    match format {
        ExportFormat::Tianshou => file(&|steps, to| tianshou::export::write(steps, to, false)),
        ExportFormat::TianshouFrames => file(&|steps, to| tianshou::export::write(steps, to, true)),
        ExportFormat::D4rl => file(&|steps, to| d4rl::write(steps, to, "d4rl")),
        ExportFormat::Npz => atomic::replace_file(path, |draft| {
            npz::NpzSink::create(draft, path, |to| d4rl::write(steps, to, "npz"))
        }),
        ExportFormat::Ding => file(&ding::export::write),
        ExportFormat::LeRobot { fps, video } => lerobot::export::write(steps, path, fps, video),
        #[cfg(feature = "hdf5")]
        ExportFormat::Minari => super::minari::export::write(steps, path),
        #[cfg(not(feature = "hdf5"))]
        ExportFormat::Minari => Err(carrier::needs_hdf5(path)),
    }
}

#[cfg(all(test, feature = "hdf5"))]
mod tests {
    use std::sync::{Arc, Once};

    use super::*;
    use crate::{DType, FOREVER, Field, Host, Location, Schema, Step, with_host};

    /// Once the export is under way, ends the last lane with a step that has no successor.
    struct Collector(Buffer, Once);

    impl Host for Collector {
        fn progress(&self, _task: &str, _done: u64, _total: u64) {
            self.1.call_once(|| {
                let mut step = self.0.read().unwrap();
                step.column_mut("has_next").unwrap().bytes_mut().fill(0);
                let _first = self.0.writer(FOREVER).unwrap();
                self.0.writer(FOREVER).unwrap().extend(&step).unwrap();
            });
        }
    }

    #[test]
    fn an_export_starts_over_for_steps_that_its_layout_cannot_hold() -> Result<()> {
        let number = Field::scalar(DType::I64);
        let schema = Schema::new([("obs", number.clone()), ("action", number)])?;
        let buffer = Buffer::options(&schema, 40).lanes(2).create(Location::Temporary)?;
        for mut writer in [buffer.writer(FOREVER)?, buffer.writer(FOREVER)?] {
            writer.reset(1)?;
            writer.step(Step::new(0, 2, 0.0, true, false))?;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("steps.h5");
        let collector = Arc::new(Collector(buffer.clone(), Once::new()));
        with_host(collector, || buffer.export(&path, ExportFormat::D4rl))?;
        let steps = crate::load(&path, Location::Temporary)?.read()?;
        assert_eq!(steps.column("has_next")?.as_slice::<bool>()?, [true, true, false, false]);
        Ok(())
    }
}
