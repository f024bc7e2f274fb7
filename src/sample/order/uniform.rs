//! Every eligible item alike.

use rand::{Rng, RngExt};

use super::Generator;
use crate::Result;
use crate::batch::memory;
use crate::lane::Lanes;
use crate::sample::plan::check_memory;
use crate::sample::pool::{Pick, Pool, Shares};
use crate::sample::rule::{Rule, StepRule};
use crate::sample::view::View;

/// With more lanes than this, a draw looks only at those that it hits.
const FEW_LANES: usize = 64;

pub(super) fn choose(
    pool: &mut Pool,
    generator: &mut Generator,
    replace: bool,
    n: usize,
    picks: &mut Vec<Pick>,
) -> Result<()> {
    memory::reserve(picks, with_spare(n))?;
    // Nearly every row anchors a transition, so these need no index.
    if let (Rule::Transitions(rule), true) = (pool.rule, replace) {
        if pool.views.len() > FEW_LANES && pool.has_whole_views() {
            let (views, rows) = (pool.views.len(), pool.lanes.lane_capacity());
            reject(pool, &rule, generator, (views, rows), |view| view as u32, n, picks);
        }
        if picks.len() < n {
            pool.refresh_views();
            let filled = (0..).zip(&pool.views).filter(|(_, view)| view.rows() > 0);
            let filled: smallvec::SmallVec<[u32; FEW_LANES]> = filled.map(|(at, _)| at).collect();
            if let Some(rows @ 1..) = pool.views.iter().map(|view| view.rows()).max() {
                reject(pool, &rule, generator, (filled.len(), rows), |at| filled[at], n, picks);
            }
        }
        if picks.len() == n {
            return Ok(());
        }
    }

    let items = pool.refresh(|_| {});
    if items < if replace { 1 } else { n as u64 } {
        return Err(pool.shortage(n, items, ""));
    }
    let shares = Shares::new(pool.indexes.iter().map(|index| index.len()));
    let pick = |item: u64| {
        let (view, older) = shares.locate(item);
        Pick { view: view as u32, row: pool.indexes[view].row(older) }
    };
    if replace {
        picks.extend((picks.len()..n).map(|_| pick(generator.random_range(0..items))));
    } else {
        // `rand` lists every item, but only if they are at most some hundred times as many.
        check_memory((items as usize).min(512 * n), 4)?;
        picks.extend(
            rand::seq::index::sample(generator, items as usize, n)
                .iter()
                .map(|item| pick(item as u64)),
        );
    }
    Ok(())
}

/// How many rows to try, so that `n` of them are likely to anchor a transition.
#[inline]
fn with_spare(n: usize) -> usize {
    n + n / 32 + 4
}

/// Throws darts at a grid of views and rows, and keeps those that hit a transition.
/// Stops at `n` picks, or once too few hit.
#[inline]
fn reject(
    pool: &mut Pool,
    rule: &StepRule,
    generator: &mut Generator,
    (views, rows): (usize, u64),
    view_at: impl Fn(usize) -> u32,
    n: usize,
    picks: &mut Vec<Pick>,
) {
    while picks.len() < n {
        let kept = picks.len();
        let count = with_spare(n - kept);
        picks.resize(kept + count, Pick::default());
        let darts = &mut picks[kept..];
        for dart in darts.iter_mut() {
            // What is left of the product after the view still has over 40 random bits.
            let across = u128::from(generator.next_u64()) * views as u128;
            let down = u128::from(across as u64) * u128::from(rows);
            *dart = Pick { view: view_at((across >> 64) as usize), row: (down >> 64) as u64 };
        }
        if views > FEW_LANES {
            pool.refresh_picked(darts);
        }
        let hits = keep_hits(&pool.lanes, &pool.views, rule, darts);
        picks.truncate((kept + hits).min(n));
        if 4 * hits < count {
            return;
        }
    }
}

/// Turns each dart's offset into a row, moves those that anchor a transition to the front, and counts them.
fn keep_hits(lanes: &Lanes, views: &[View], rule: &StepRule, darts: &mut [Pick]) -> usize {
    let (flags, rule) = (lanes.all_flags(), *rule);
    for dart in darts.iter_mut() {
        let view = &views[dart.view as usize];
        dart.row += view.first;
        flags.prefetch(view.held.slot(dart.row));
    }
    let mut hits = 0;
    for at in 0..darts.len() {
        let (dart, view) = (darts[at], &views[darts[at].view as usize]);
        darts[hits] = dart;
        hits += usize::from(dart.row < view.end && rule.admits(lanes, flags, view, dart.row));
    }
    hits
}
