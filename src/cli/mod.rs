//! The `stepring` command. The binary and the wheel's script both call [`run`].
//!
//! It owns the command line and all that is printed, and holds no replay logic: it calls `buffer`
//! and `formats`. `args` parses the words, and a function in `buffers`, `files` or `top` does the
//! work. Results, warnings and progress go out through `console`, worded with the help of `text`.

mod args;
mod buffers;
mod console;
mod convert;
mod files;
pub(crate) mod progress;
mod quantity;
mod text;
mod top;
mod values;
pub(crate) mod view;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};

use clap::Parser;

use self::args::{Command, CommandLine};
use self::console::Console;
use crate::{Error, Result, with_host};

/// Runs a command line whose first word is the program's name, and gives the exit status.
///
/// It takes over SIGINT, SIGTERM and SIGHUP for the rest of the process's life.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let line = match CommandLine::try_parse_from(words) {
        Ok(line) => line,
        Err(refusal) => {
            let _ = refusal.print();
            return if refusal.use_stderr() { 2 } else { 0 };
        }
    };
    let done = Console::new(line.json).and_then(|console| {
        let done = with_host(console.clone(), || dispatch(line.command, &console));
        console.clear();
        done
    });
    match done {
        Ok(()) => 0,
        // The reader has seen enough, as `head` does.
        Err(Error::Io { source, .. }) if source.kind() == ErrorKind::BrokenPipe => 0,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "stepring: {}", text::safe(&error.to_string()));
            1
        }
    }
}

fn dispatch(command: Command, console: &Console) -> Result<()> {
    match command {
        Command::Ls => buffers::ls(console),
        Command::Stat(target) => buffers::stat(&target, console),
        Command::Top(args) => top::run(&args, console),
        Command::Snapshot(args) => files::snapshot(&args, console),
        Command::Record(args) => files::record(&args, console),
        Command::Load(args) => files::load(&args, console),
        Command::Export(args) => files::export(&args, console),
        Command::Convert(args) => convert::run(&args, console),
        Command::Inspect { input, values } => files::inspect(&input, values, console),
        Command::View(args) => view::run(&args, console),
        Command::Rm { names, force } => buffers::rm(&names, force, console),
        Command::Gc { dry_run } => buffers::gc(dry_run, console),
    }
}
