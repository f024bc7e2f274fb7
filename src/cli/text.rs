//! Numbers, names and tables, for people.

use std::fmt::Display;

use indicatif::{DecimalBytes, HumanCount};

use crate::schema::describe;
use crate::{Location, Schema};

/// Text from a user or a file, with nothing in it that a terminal would obey.
pub(super) fn safe(text: &str) -> String {
    let shown = |it: char| match it {
        '"' | '\'' | '\\' => it.into(),
        _ => it.escape_debug().to_string(),
    };
    text.chars().map(shown).collect()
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
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(at, (cell, width))| {
            if left.contains(&at) { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(super) fn fields(schema: &Schema) -> String {
    let rows = schema.fields().map(|(key, field)| [safe(key), describe(field)]);
    table(["FIELD", "TYPE"], &[0, 1], rows)
}
