//! The table of `stepring inspect --values`.

use std::collections::BTreeMap;
use std::ops::Range;

use super::text::{count, figure, safe, table};
use crate::FieldSummary;

/// A field of up to so many elements, as a robot's joints are, gets a line for each.
const MOST_LINES: usize = 32;

pub(super) fn shown(summaries: &BTreeMap<String, FieldSummary>) -> String {
    let mut lines = Vec::new();
    for (key, summary) in summaries {
        let (key, elements) = (safe(key), summary.mean.len());
        lines.push(line(key.clone(), summary, 0..elements, count(summary.nonfinite)));
        for at in (0..elements).filter(|_| (2..=MOST_LINES).contains(&elements)) {
            lines.push(line(format!("{key}[{at}]"), summary, at..at + 1, String::new()));
        }
    }
    table(["VALUES", "MEAN", "STD", "MIN", "MAX", "NONFINITE"], &[0], lines)
}

/// The figures of some elements together, each of which counts alike.
fn line(name: String, of: &FieldSummary, elements: Range<usize>, nonfinite: String) -> [String; 6] {
    let known = || elements.clone().filter(|&at| !of.mean[at].is_nan());
    let average = |value: &dyn Fn(usize) -> f64| {
        known().map(value).reduce(|a, b| a + b).map(|sum| sum / known().count() as f64)
    };
    let mean = average(&|at| of.mean[at]);
    let variance = average(&|at| of.std[at].powi(2) + (of.mean[at] - mean.unwrap_or(0.0)).powi(2));
    let min = known().map(|at| of.min[at]).reduce(f64::min);
    let max = known().map(|at| of.max[at]).reduce(f64::max);
    let [mean, std, min, max] = [mean, variance.map(f64::sqrt), min, max].map(figure);
    [name, mean, std, min, max, nonfinite]
}
