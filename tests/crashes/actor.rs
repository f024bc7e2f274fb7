//! A real process that plays a role: this test program again, running only [`act`].

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::roles::Role;
use crate::stage::{Score, Stage, wait_until};

const PART: &str = "STEPRING_TEST_PART";

#[test]
#[ignore = "the body of the other tests' child processes"]
fn act() {
    let Ok(part) = env::var(PART) else { return };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let (role, folder, serial): (Role, std::path::PathBuf, u64) =
        serde_json::from_str(&part).unwrap();
    let stage = Stage::open(&folder);
    stage.set(Score::Turns(serial), 1);
    role.play(&stage, &mut || stage.add(Score::Turns(serial), 1) > 0);
}

/// Killed when it is dropped.
pub struct Actor<'a> {
    pub role: Role,
    stage: &'a Stage,
    serial: u64,
    child: Child,
}

impl<'a> Actor<'a> {
    pub fn start(stage: &'a Stage, role: Role) -> Self {
        let mut actor = Self::spawn(stage, role, "");
        actor.wait_for_turn(1);
        actor
    }

    /// Returns when it has stopped at a kill point, having passed that `visits` times.
    pub fn stopped_at(stage: &'a Stage, role: Role, point: &str, visits: usize) -> Self {
        Self::stopped_while(stage, role, point, visits, || ())
    }

    /// Like [`Self::stopped_at`], and calls `help` again and again until then.
    pub fn stopped_while(
        stage: &'a Stage,
        role: Role,
        point: &str,
        visits: usize,
        help: impl Fn(),
    ) -> Self {
        let mut actor = Self::spawn(stage, role, &format!("{point}:{visits}"));
        actor.wait_until_stopped(help);
        actor
    }

    fn spawn(stage: &'a Stage, role: Role, stop_at: &str) -> Self {
        let serial = stage.add(Score::Serial, 1);
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", "actor::act", "--ignored", "--nocapture"])
            .env(PART, serde_json::to_string(&(role, &stage.folder, serial)).unwrap())
            .env("STEPRING_STOP_AT", stop_at)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { role, stage, serial, child }
    }

    fn wait_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        wait_until(&format!("{:?} to {what}", self.role), || {
            done(self)
                || self.child.try_wait().unwrap().is_some_and(|it| panic!("{:?}: {it}", self.role))
        });
    }

    fn wait_for_turn(&mut self, turn: u64) {
        self.wait_until("go on", |it| it.stage.get(Score::Turns(it.serial)) >= turn);
    }

    /// Waits until it has done so many whole turns from now.
    pub fn advance(&mut self, turns: u64) {
        self.wait_for_turn(self.stage.get(Score::Turns(self.serial)) + turns + 1);
    }

    fn wait_until_stopped(&mut self, help: impl Fn()) {
        let (pid, options) =
            (Pid::from_child(&self.child), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
        self.wait_until("stop", |_| {
            help();
            matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_)))
        });
    }

    pub fn stop(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        self.wait_until_stopped(|| ());
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "{:?} had failed", self.role);
    }
}

impl Drop for Actor<'_> {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
