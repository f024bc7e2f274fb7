//! Every eligible item alike.

use rand::{Rng, RngExt};

use super::Generator;
use crate::Result;
use crate::sample::pool::{Pick, Pool, Shares};
use crate::sample::rule::{Rule, StepRule};
use crate::segment::prefetch;

/// With more lanes than this, a draw looks only at those that it hits.
const FEW_LANES: usize = 64;

pub(super) fn choose(
    pool: &mut Pool,
    generator: &mut Generator,
    replace: bool,
    n: usize,
    picks: &mut Vec<Pick>,
) -> Result<()> {
    // Nearly every row anchors a transition, so these need no index.
    if let (Rule::Transitions(rule), true) = (pool.rule, replace) {
        if pool.views.len() > FEW_LANES && pool.has_whole_views() {
            let (views, rows) = (pool.views.len(), pool.lanes.geometry.lane_capacity);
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
        picks.extend(
            rand::seq::index::sample(generator, items as usize, n)
                .iter()
                .map(|item| pick(item as u64)),
        );
    }
    Ok(())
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
    let lanes = pool.lanes.clone();
    let (heads, flags) = (lanes.heads(), lanes.flags());
    while picks.len() < n {
        let kept = picks.len();
        let darts = (n - kept) + (n - kept) / 32 + 4;
        // Each pass asks for the cache lines of the next.
        picks.extend((0..darts).map(|_| {
            // What is left of the product after the view still has over 40 random bits.
            let across = u128::from(generator.next_u64()) * views as u128;
            let down = u128::from(across as u64) * u128::from(rows);
            let view = view_at((across >> 64) as usize);
            if views > FEW_LANES {
                prefetch(&heads[pool.views[view as usize].lane as usize]);
            }
            Pick { view, row: (down >> 64) as u64 }
        }));
        for pick in &mut picks[kept..] {
            let view = pool.refresh_view(pick.view as usize);
            pick.row += view.first;
            prefetch(&flags[view.window.slot(pick.row) as usize]);
        }
        let mut hits = kept;
        for at in kept..kept + darts {
            let pick = picks[at];
            let view = &pool.views[pick.view as usize];
            picks[hits] = pick;
            hits += usize::from(pick.row < view.end && rule.admits(&lanes, view, pick.row));
        }
        picks.truncate(hits.min(n));
        if 4 * (hits - kept) < darts {
            return;
        }
    }
}
