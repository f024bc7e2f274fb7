//! `stepring top`: the loop that looks, draws and listens for keys.

mod screen;
mod watch;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::DefaultTerminal;

use self::screen::Screen;
use self::watch::Watcher;
use super::args::TopArgs;
use super::buffers::observe;
use super::console::Console;
use crate::{Error, Host, Result};

/// A signal is noticed within this time.
const SLICE: Duration = Duration::from_millis(50);
/// The first figures come this soon, however long the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

pub(super) fn run(args: &TopArgs, console: &Console) -> Result<()> {
    args.names.iter().try_for_each(|name| observe(name.clone()).map(drop))?;
    let mut watch = Watcher::new(args.names.clone());
    watch.look()?;
    if args.once || console.json || !io::stdout().is_terminal() {
        let began = Instant::now();
        while began.elapsed() < args.interval && console.check().is_ok() {
            std::thread::sleep(SLICE.min(args.interval));
        }
        watch.look()?;
        return console.report(&watch.buffers, || screen::plain(&watch.buffers));
    }
    let shown = ratatui::try_init().map_err(failure).and_then(|mut terminal| {
        let shown = show(&mut terminal, &mut watch, args.interval, console);
        // Its drop would panic on a terminal that has hung up.
        if terminal.show_cursor().is_err() {
            std::mem::forget(terminal);
        }
        shown
    });
    shown.and(ratatui::try_restore().map_err(failure))
}

fn failure(error: io::Error) -> Error {
    Error::io("cannot use the terminal", error)
}

fn show(
    terminal: &mut DefaultTerminal,
    watch: &mut Watcher,
    interval: Duration,
    console: &Console,
) -> Result<()> {
    let mut screen = Screen::default();
    let (mut looked, mut pause, mut is_stale) =
        (Instant::now(), FIRST_INTERVAL.min(interval), true);
    while console.check().is_ok() {
        if looked.elapsed() >= pause {
            watch.look()?;
            (looked, pause, is_stale) = (Instant::now(), interval, true);
        }
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| screen.draw(frame, &watch.buffers)).map_err(failure)?;
        }
        if !event::poll(SLICE.min(interval)).map_err(failure)? {
            continue;
        }
        is_stale = true;
        let Event::Key(key) = event::read().map_err(failure)? else { continue };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
            KeyCode::Down | KeyCode::Char('j') | KeyCode::Tab => screen.select(1),
            KeyCode::Up | KeyCode::Char('k') => screen.select(-1),
            KeyCode::PageDown | KeyCode::Char(' ') => screen.turn_page(1),
            KeyCode::PageUp => screen.turn_page(-1),
            _ => {}
        }
    }
    Ok(())
}
