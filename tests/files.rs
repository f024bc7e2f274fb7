//! Loading, inspecting and exporting through the Rust interface.
#![cfg(feature = "hdf5")]

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use stepring::{Buffer, Error, ExportFormat, Host, LoadOptions, Location, Result, with_host};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files").join(name)
}

fn lanes_file() -> PathBuf {
    sample("tianshou210_vector_uneven.hdf5")
}

/// The bytes of each step. Other lanes hold the same steps in another order.
fn sorted_steps(buffer: &Buffer) -> Result<Vec<Vec<u8>>> {
    let batch = buffer.read()?;
    let mut steps = vec![Vec::new(); batch.len()];
    for key in ["obs", "next_obs", "terminated"] {
        let bytes = batch.column(key)?.bytes();
        let rows = bytes.chunks(bytes.len() / batch.len());
        steps.iter_mut().zip(rows).for_each(|(step, row)| step.extend(row));
    }
    steps.sort();
    Ok(steps)
}

#[test]
fn inspecting_tells_the_format_and_the_steps_of_each_lane() -> Result<()> {
    let info = LoadOptions::new().inspect(lanes_file())?;
    assert_eq!((info.format, &info.steps[..]), ("tianshou", &[7, 20, 0, 20][..]));
    for (name, format) in [
        ("d4rl_cartpole_nonext.hdf5", "d4rl"),
        ("ding_cartpole_collector_demos.hdf5", "ding"),
        ("ding_deque_collector.hkl", "ding-deque"),
        ("minari_pong_jpeg-v0", "minari"),
        ("minari_pong_jpeg-v0/data/main_data.hdf5", "minari"),
        ("robomimic_pendulum.hdf5", "robomimic"),
    ] {
        let info = LoadOptions::new().inspect(sample(name))?;
        let buffer = stepring::load(sample(name), Location::Temporary)?;
        assert_eq!((info.format, &info.schema), (format, buffer.schema()));
        assert_eq!(info.steps.iter().sum::<usize>(), buffer.len());
    }
    Ok(())
}

#[test]
fn every_export_can_be_appended_to_a_buffer_of_other_lanes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let buffer = stepring::load(lanes_file(), Location::Temporary)?;
    for name in ["tianshou", "d4rl", "ding", "minari"] {
        let path = folder.path().join(name);
        buffer.export(&path, name.parse()?)?;
        let other = Buffer::options(buffer.schema(), 90).lanes(3).create(Location::Temporary)?;
        other.load(&path)?;
        assert_eq!(sorted_steps(&buffer)?, sorted_steps(&other)?, "{name}");
    }
    Ok(())
}

/// Interrupts once half of a task is done.
#[derive(Default)]
struct Impatient(Mutex<Vec<(u64, u64)>>);

impl Host for Impatient {
    fn progress(&self, _task: &str, done: u64, total: u64) {
        self.0.lock().unwrap().push((done, total));
    }

    fn check(&self) -> Result<()> {
        match self.0.lock().unwrap().last() {
            Some((done, total)) if 2 * done > *total => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }
}

#[test]
fn work_that_is_interrupted_halfway_leaves_nothing() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("made");
    let buffer = stepring::load(lanes_file(), Location::Temporary)?;
    let tasks: [&dyn Fn() -> Result<()>; 4] = [
        &|| stepring::load(lanes_file(), path.as_path()).map(drop),
        &|| buffer.load(lanes_file()),
        &|| buffer.export(&path, ExportFormat::Tianshou),
        &|| buffer.export(&path, ExportFormat::Minari),
    ];
    for task in tasks {
        let host = Arc::new(Impatient::default());
        assert!(matches!(with_host(host.clone(), task), Err(Error::Interrupted)));
        assert!(host.0.lock().unwrap().len() > 1);
        assert_eq!((folder.path().read_dir().unwrap().count(), buffer.steps_written()), (0, 47));
    }
    Ok(())
}
