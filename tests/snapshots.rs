//! Snapshots, recordings and the binary, from Rust. tests/python has their many cases.
#![cfg(feature = "cli")]

use std::ops::Range;
use std::process::Command;

use stepring::{
    Buffer, Compression, DType, Error, FOREVER, Field, Location, Mix, Recorder, Result,
    SaveOptions, Schema, Snapshotter, Step, load,
};

fn schema() -> Result<Schema> {
    Schema::new(["obs", "action"].map(|key| (key, Field::scalar(DType::I32))))
}

fn write(buffer: &Buffer, steps: Range<i32>) -> Result<()> {
    let mut writer = buffer.writer(FOREVER)?;
    writer.reset(steps.start)?;
    steps
        .into_iter()
        .try_for_each(|t| writer.step(Step::new(t, t + 1, 1.0, false, false)).map(drop))
}

#[test]
fn a_snapshotters_folder_restores_an_equal_buffer() -> Result<()> {
    let (folder, options) = (tempfile::tempdir().unwrap(), Buffer::options(&schema()?, 50));
    let options = options.restore(folder.path());
    let buffer = options.create(Location::Temporary)?;
    let compressed = SaveOptions::new().compression(Some(Compression::Gzip(1)));
    let snapshotter =
        Snapshotter::options().every_steps(30).save(compressed).start(&buffer, &folder)?;
    write(&buffer, 0..200)?;
    assert_eq!(load(snapshotter.finish()?, Location::Temporary)?.read()?, buffer.read()?);
    assert_eq!(options.create(Location::Temporary)?.read()?, buffer.read()?);
    Ok(())
}

#[test]
fn a_recording_holds_more_than_its_buffer() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let buffer = Buffer::options(&schema()?, 50).create(Location::Temporary)?;
    let recorder = Recorder::options().start(&buffer, &folder)?;
    write(&buffer, 0..500)?;
    let recorded = recorder.finish()?;
    assert_eq!((recorded.steps, recorded.missed), (500, 0));
    let steps = load(&folder, Location::Temporary)?.read()?;
    assert_eq!(steps.column("obs")?.as_slice::<i32>()?, Vec::from_iter(0..500));
    Ok(())
}

#[test]
fn the_binary_saves_and_loads() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let buffer = Buffer::options(&schema()?, 50).create(folder.path().join("ring"))?;
    write(&buffer, 0..20)?;
    for (words, status) in [
        ("snapshot ./ring saved", 0),
        ("load saved ./copy", 0),
        ("load saved ./copy", 1),
        ("load saved", 2),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stepring"));
        let done = command.args(words.split(' ')).current_dir(&folder).output().unwrap();
        assert_eq!(done.status.code(), Some(status), "{words}");
    }
    assert_eq!(Buffer::attach(folder.path().join("copy"))?.read()?, buffer.read()?);
    Ok(())
}

#[test]
fn a_job_resumes_from_one_moment_and_its_buffer_ends_with_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, snapshots) = (folder.path().join("ring"), folder.path().join("snapshots"));
    let options = Buffer::options(&schema()?, 50).owned(true).restore(&snapshots);
    let mix = |it: &Buffer| Mix::new(vec![it.sampler().build()?, it.sampler().build()?], None);

    let buffer = options.create(path.as_path())?;
    let mut writer = Buffer::attach(path.as_path())?.writer(FOREVER)?;
    writer.reset(0)?;
    (0..9).try_for_each(|t| writer.step(Step::new(t, t + 1, 1.0, false, false)).map(drop))?;
    writer.end(true)?;
    let mut first = mix(&buffer)?;
    first.sample(3)?;
    let state = first.state();
    let snapshotter = Snapshotter::options().metadata(move || Ok(state.clone()));
    snapshotter.start(&buffer, &snapshots)?.save_now()?;
    buffer.close()?;
    assert!(!path.exists() && matches!(writer.reset(0), Err(Error::Closed(_))));

    let restored = options.create(path.as_path())?;
    let mut resumed = mix(&restored)?;
    resumed.set_state(restored.metadata()?.unwrap())?;
    assert_eq!(resumed.sample(31)?.ids()?, first.sample(31)?.ids()?);
    assert_eq!(restored.stats()?.episodes, 1);
    drop((restored, resumed));
    assert!(!path.exists());
    Ok(())
}
