//! The progress bar of long work, for the command and for Python.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use super::text::safe;

const TEMPLATE: &str = "{wide_msg} {bar:24} {decimal_bytes}/{decimal_total_bytes}, {eta} left";

/// Shows a bar for the current task. The bar is wiped when the task changes or this is dropped.
pub(crate) struct ProgressLine {
    /// A task that ends sooner than this shows no bar.
    quiet: Duration,
    screen: fn() -> ProgressDrawTarget,
    /// The task's name, when it began, and its bar once that is shown.
    task: Mutex<Option<(String, Instant, Option<ProgressBar>)>>,
}

impl ProgressLine {
    pub fn new(quiet: Duration, screen: fn() -> ProgressDrawTarget) -> Self {
        Self { quiet, screen, task: Mutex::default() }
    }

    pub fn show(&self, name: &str, done: u64, total: u64) {
        let mut task = self.task.lock();
        task.take_if(|(shown, ..)| shown != name);
        let (_, began, bar) = task.get_or_insert_with(|| (name.into(), Instant::now(), None));
        if began.elapsed() >= self.quiet {
            let new_bar = || {
                ProgressBar::with_draw_target(Some(total), (self.screen)())
                    .with_style(ProgressStyle::with_template(TEMPLATE).expect("it is valid"))
                    .with_finish(ProgressFinish::AndClear)
                    .with_message(safe(name))
                    .with_position(done)
            };
            bar.get_or_insert_with(new_bar).set_position(done);
        }
    }

    pub fn clear(&self) {
        self.task.lock().take();
    }
}
