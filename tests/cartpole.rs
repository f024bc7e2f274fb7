//! The CartPole example, run as a user would.
#![cfg(feature = "cli")]

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use stepring::Location;
use tempfile::{TempDir, tempdir};

struct Example {
    child: Child,
    segments: TempDir,
    dumps: TempDir,
}

impl Example {
    fn start(batches: &str) -> Self {
        let (segments, dumps) = (tempdir().unwrap(), tempdir().unwrap());
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["run", "--quiet", "--package", "cartpole"]).arg(dumps.path()).arg(batches);
        cargo.env("STEPRING_DIR", segments.path()).stdout(Stdio::piped()).process_group(0);
        Self { child: cargo.spawn().unwrap(), segments, dumps }
    }

    /// Hands each mean return to `watch`, and checks what the run leaves behind.
    fn follow(&mut self, mut watch: impl FnMut(f64, &Self)) {
        let mut last = String::new();
        for line in BufReader::new(self.child.stdout.take().unwrap()).lines() {
            last = line.unwrap();
            if let Some((_, mean)) = last.split_once("mean return") {
                watch(mean.trim().parse().unwrap(), self);
            }
        }
        assert!(self.child.wait().unwrap().success());
        assert!(test_kill_process_group(Pid::from_child(&self.child)).is_err());
        assert_eq!(files(self.segments.path()), 0);
        assert!(last.contains(self.dumps.path().to_str().unwrap()), "{last}");
        assert!(stepring::load(self.dumps.path(), Location::Temporary).unwrap().len() > 500);
    }
}

fn files(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

#[test]
fn the_return_rises_and_the_dumps_roll() {
    let (mut example, mut returns) = (Example::start("2000"), Vec::new());
    example.follow(|mean, _| returns.push(mean));
    // Pushing at random lasts about 22 steps.
    assert!(returns[returns.len() - 1] > returns[0].max(120.0), "{returns:?}");
    assert_eq!(files(example.dumps.path()), 3);
}

#[test]
fn ctrl_c_leaves_a_dump_and_no_segment() {
    let mut interrupted = false;
    Example::start("100000000").follow(|_, example| {
        if !std::mem::replace(&mut interrupted, true) {
            assert_eq!(files(example.segments.path()), 2);
            kill_process_group(Pid::from_child(&example.child), Signal::INT).unwrap();
        }
    });
}

/// It is a newcomer's first command, and these would make its build minutes longer.
#[test]
fn it_builds_neither_the_command_line_nor_the_test_dependencies() {
    let arguments = ["tree", "--package", "cartpole", "--prefix", "none"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    let builds = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    assert!(builds("stepring"), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(["clap", "ratatui", "criterion", "loom", "proptest"].map(builds), [false; 5]);
}
