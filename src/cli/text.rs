//! Numbers, names and tables, for people.

use std::collections::BTreeMap;
use std::fmt::Display;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{DecimalBytes, HumanCount};

use crate::schema::describe;
use crate::{Location, QueueStats, Schema};

/// Text from a user or a file, with nothing in it that a terminal would obey.
pub(super) fn safe(text: &str) -> String {
    // Rust would escape these too, but they are harmless, and some languages need them.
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
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (at, column) in table.column_iter_mut().enumerate() {
        let side = if left.contains(&at) { CellAlignment::Left } else { CellAlignment::Right };
        column.set_padding((0, 2)).set_cell_alignment(side);
    }
    table.trim_fmt()
}

/// The memory in use, with its bound and how much smaller each field in the heap is than it could be.
pub(super) fn memory(nbytes: usize, bound: Option<u64>, ratios: &BTreeMap<String, f64>) -> String {
    let bound = bound.map(|_| " reserved".to_owned());
    let ratios = ratios.iter().map(|(key, ratio)| format!(", {} {ratio:.1}x smaller", safe(key)));
    [bytes(nbytes)].into_iter().chain(bound).chain(ratios).collect()
}

/// How much waits in a queue, and which side waits for the other.
pub(super) fn queue(stats: &QueueStats) -> String {
    let writers = counted(stats.waiting_lanes.len() as u64, "lane");
    let waiting = match (stats.waiting_lanes.is_empty(), stats.sampler_waits) {
        (true, false) => "nobody waits".into(),
        (true, true) => "a sampler waits for items".into(),
        (false, false) => format!("writers wait for room in {writers}"),
        (false, true) => format!("writers wait for room in {writers}, and a sampler for items"),
    };
    format!(
        "{} queued, {} passed over; {waiting}",
        counted(stats.depth, "step"),
        count(stats.passed_over)
    )
}

pub(super) fn fields(schema: &Schema) -> String {
    let rows = schema.fields().map(|(key, field)| [safe(key), describe(field)]);
    table(["FIELD", "TYPE"], &[0, 1], rows)
}
