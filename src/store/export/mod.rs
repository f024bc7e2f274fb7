//! Writing a buffer's steps in other libraries' formats, a few MB at a time.
//!
//! [`Steps`] reads the lanes, and each format's module lays the steps out. A format that has no
//! place for something that the buffer holds refuses it, and the draft is then thrown away.

mod flat;
mod minari;
mod pickler;
mod sink;
mod steps;
mod sum_tree;
mod tianshou;

use std::path::Path;
use std::str::FromStr;

use self::steps::Steps;
use super::atomic;
use super::hdf5::Output;
use crate::error::{bail, ensure};
use crate::schema::{Leaf, Role, is_under, top_key};
use crate::{Buffer, Error, Result, Schema};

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
    /// For DI-engine's `HDF5Dataset`.
    Ding,
    /// A Minari dataset: a folder with `data/` in it.
    Minari,
}

impl FromStr for ExportFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "tianshou" => Self::Tianshou,
            "tianshou-frames" => Self::TianshouFrames,
            "d4rl" => Self::D4rl,
            "ding" => Self::Ding,
            "minari" => Self::Minari,
            _ => bail!(
                Schema,
                "there is no format {name:?}; use tianshou, tianshou-frames, d4rl, ding or minari"
            ),
        })
    }
}

impl Buffer {
    /// Writes every step held to `path` in another library's format, or refuses what the format
    /// cannot hold. `path` is replaced atomically, and a failure leaves it as it was. Collectors
    /// may go on meanwhile.
    pub fn export(&self, path: impl AsRef<Path>, format: ExportFormat) -> Result<()> {
        self.export_without(path, format, &[] as &[&str])
    }

    /// Like [`Self::export`], but leaves out the extras under the keys in `without` and, if that
    /// has `next_obs`, the last observation of each episode.
    pub fn export_without(
        &self,
        path: impl AsRef<Path>,
        format: ExportFormat,
        without: &[impl AsRef<str>],
    ) -> Result<()> {
        let path = path.as_ref();
        ensure!(
            self.schema().has_episodes(),
            Schema,
            "these formats hold episodes, and the buffer is a table; save it, which h5py can read"
        );
        let mut without: Vec<_> = without.iter().map(AsRef::as_ref).collect();
        without.extend((format == ExportFormat::TianshouFrames).then_some("next_obs"));
        let mut steps = Steps::new(self, &without, format!("exporting {path:?}"))?;
        loop {
            match write(&mut steps, path, format) {
                Err(_) if steps.start_over() => {}
                written => return written,
            }
        }
    }
}

fn write(steps: &mut Steps<'_>, path: &Path, format: ExportFormat) -> Result<()> {
    let mut file = |write: &dyn Fn(&mut Steps<'_>, &Output) -> Result<()>| {
        atomic::replace_file(path, |draft| {
            let output = Output::create(draft, path)?;
            write(steps, &output)?;
            output.close()
        })
    };
    match format {
        ExportFormat::Tianshou => file(&|steps, to| tianshou::export(steps, to, false)),
        ExportFormat::TianshouFrames => file(&|steps, to| tianshou::export(steps, to, true)),
        ExportFormat::D4rl => file(&flat::d4rl),
        ExportFormat::Ding => file(&flat::ding),
        ExportFormat::Minari => minari::export(steps, path),
    }
}

/// A key without its first part: empty, or from the first `/` on.
fn below(key: &str) -> &str {
    &key[top_key(key).len()..]
}

/// An extra's key among the infos, where these formats keep everything else.
fn info_key<'k>(schema: &Schema, key: &'k str) -> &'k str {
    let is_taken = |inner: &&str| {
        let top = top_key(inner);
        let mut extras = schema.leaves().iter().filter(|it| it.role == Role::Extra);
        extras.any(|leaf| is_under(&leaf.key, top))
    };
    key.strip_prefix("info/").filter(|inner| !is_taken(inner)).unwrap_or(key)
}

/// The option that leaves `key` out, as Python and the command line spell it.
fn without(key: &str) -> String {
    format!("without=[{key:?}] (--without {key})")
}

fn refuse_text_extras(steps: &Steps<'_>, library: &str) -> Result<()> {
    match steps.leaves().find(|leaf| leaf.role == Role::Extra && !leaf.field.dtype.is_number()) {
        Some(Leaf { key, .. }) => bail!(
            Schema,
            "{library} cannot train beside text such as {key:?}; export to d4rl or minari, or \
             leave it out with {}",
            without(key)
        ),
        None => Ok(()),
    }
}

fn refuse_nested(schema: &Schema, format: &str, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| schema.field(key).is_none()) {
        Some(key) => {
            bail!(Schema, "a {format} file has one array for {key:?}, not a dict; export to d4rl")
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Once};

    use super::*;
    use crate::{DType, FOREVER, Field, Host, Location, Step, with_host};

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
