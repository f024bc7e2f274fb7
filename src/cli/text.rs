//! Numbers, names and tables, for people.

use std::fmt::Display;

use indicatif::{DecimalBytes, HumanCount};
use ratatui::text::Span;

use crate::schema::describe;
use crate::{Location, Schema};

/// Text from a user or a file, with nothing in it that a terminal would obey.
pub(super) fn safe(text: &str) -> String {
    // Rust's escaping goes further than that: these are harmless, and some scripts need them.
    let is_harmless = |it| {
        matches!(
            it,
            '"' | '\'' | '\\' | '\u{a0}' | '\u{200c}' | '\u{200d}' | '\u{202f}' | '\u{3000}'
        )
    };
    let shown = |piece: &str| {
        // Escaping a whole string, unlike a character, keeps the marks that combine with a letter.
        let (rest, harmless) = piece.split_at(piece.trim_end_matches(is_harmless).len());
        format!("{}{harmless}", rest.escape_debug())
    };
    text.split_inclusive(is_harmless).map(shown).collect()
}

/// A buffer's name or path, as it is typed.
pub(super) fn name(location: &Location) -> String {
    match location {
        Location::Named(name) => name.clone(),
        Location::File(path) => path.to_string_lossy().into(),
        Location::Temporary => String::new(),
    }
}

pub(super) fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

/// Such as `1 lane` and `4,096 lanes`.
pub(super) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub(super) fn bytes(bytes: usize) -> String {
    DecimalBytes(bytes as u64).to_string()
}

pub(super) fn figure(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value != 0.0 && !(0.01..1e7).contains(&value.abs()) => {
            format!("{value:.2e}")
        }
        Some(value) => format!("{value:.2}"),
    }
}

pub(super) fn optional(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Rows under a header. The columns in `left` are aligned to the left, the others to the right.
pub(super) fn table<const N: usize>(
    header: [&str; N],
    left: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let columns = |cell: &str| Span::raw(cell).width();
    let width = |at: usize| rows.iter().map(|row| columns(&row[at])).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(at, (cell, width))| {
            let padding = " ".repeat(width - columns(cell));
            if left.contains(&at) { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(super) fn fields(schema: &Schema) -> String {
    let rows = schema.fields().map(|(key, field)| [safe(key), describe(field)]);
    table(["FIELD", "TYPE"], &[0, 1], rows)
}
