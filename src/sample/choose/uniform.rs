//! Every eligible item alike.

use rand::{Rng, RngExt};
use smallvec::SmallVec;

use super::Generator;
use crate::Result;
use crate::batch::memory;
use crate::batch::memory::check_memory;
use crate::sample::eligible::{ItemPool, Pick, Rule, TransitionRule};
use crate::sample::plan::Plan;

/// With more lanes than this, a draw looks only at those that it hits.
const FEW_LANES: usize = 64;
/// The flags of so many rows are still in the first cache when their turn comes.
const TRIES_AT_ONCE: usize = 384;

/// Adds `n` picks to `plan`.
pub(crate) fn uniformly(
    pool: &mut ItemPool,
    generator: &mut Generator,
    replace: bool,
    n: usize,
    plan: &mut Plan,
) -> Result<()> {
    let picks = &mut plan.picks;
    memory::reserve(picks, with_spare(n))?;
    // Nearly every row anchors a transition, so trying random rows is cheaper than an index.
    if let (Rule::Transitions(rule), true) = (pool.rule, replace && pool.selection.is_none()) {
        if pool.views.len() > FEW_LANES && pool.has_whole_views() {
            let (views, rows) = (pool.views.len(), pool.lanes.lane_capacity());
            try_rows(pool, &rule, generator, (views, rows), |view| view as u32, n, picks);
        }
        if picks.len() < n {
            pool.refresh_views();
            let filled = (0..).zip(&pool.views).filter(|(_, view)| view.rows() > 0);
            let filled: SmallVec<[u32; FEW_LANES]> = filled.map(|(at, _)| at).collect();
            let filled = &filled[..];
            if let Some(rows @ 1..) = pool.views.iter().map(|view| view.rows()).max() {
                try_rows(pool, &rule, generator, (filled.len(), rows), |at| filled[at], n, picks);
            }
        }
        if picks.len() == n {
            return Ok(());
        }
    }

    let items = pool.refresh(|_| {});
    if items < if replace { 1 } else { n as u64 } {
        return Err(pool.shortage(n, items, None));
    }
    // For each view, the rank over all lanes of its first item.
    let lengths = pool.indexes.iter().map(|index| index.len());
    let starts = lengths.scan(0, |total, len| Some(std::mem::replace(total, *total + len)));
    let starts: Vec<u64> = starts.collect();
    let pick = |item: u64| {
        let view = starts.partition_point(|&start| start <= item) - 1;
        Pick { view: view as u32, row: pool.indexes[view].row(item - starts[view]) }
    };
    if replace {
        picks.extend((picks.len()..n).map(|_| pick(generator.random_range(0..items))));
    } else {
        // `rand` lists every item, but only if they are at most some hundred times as many.
        check_memory((items as usize).min(512 * n), 4)?;
        let ranks = rand::seq::index::sample(generator, items as usize, n);
        picks.extend(ranks.iter().map(|item| pick(item as u64)));
    }
    Ok(())
}

/// How many rows to try, so that `n` of them are likely to anchor a transition.
#[inline]
fn with_spare(n: usize) -> usize {
    n + n / 32 + 4
}

/// Rejection sampling: tries random offsets below `rows` in random views, and keeps those that
/// anchor a transition. Stops at `n` picks, or once under a quarter of a round's tries hit.
#[inline(never)]
fn try_rows(
    pool: &mut ItemPool,
    rule: &TransitionRule,
    generator: &mut Generator,
    (views, rows): (usize, u64),
    view_at: impl Fn(usize) -> u32,
    n: usize,
    picks: &mut Vec<Pick>,
) {
    while picks.len() < n {
        let kept = picks.len();
        let count = with_spare(n - kept);
        let random = |generator: &mut Generator| {
            // One random number serves both: the product's low half keeps over 40 random bits.
            let across = u128::from(generator.next_u64()) * views as u128;
            let down = u128::from(across as u64) * u128::from(rows);
            Pick { view: view_at((across >> 64) as usize), row: (down >> 64) as u64 }
        };
        for done in (0..count).step_by(TRIES_AT_ONCE) {
            let first = picks.len();
            picks.resize(first + TRIES_AT_ONCE.min(count - done), Pick::default());
            // The compiler keeps a copy of the generator in registers.
            let (tried, mut local) = (&mut picks[first..], generator.clone());
            let hits = if views > FEW_LANES {
                tried.fill_with(|| random(&mut local));
                pool.refresh_picked(tried);
                keep_hits(pool, rule, tried, |pick| pick)
            } else {
                keep_hits(pool, rule, tried, |_| random(&mut local))
            };
            *generator = local;
            picks.truncate(first + hits);
        }
        let hits = picks.len() - kept;
        picks.truncate(n);
        if 4 * hits < count {
            return;
        }
    }
}

/// Fills `tried` with the rows at the offsets that `offset` gives, moves those that anchor a
/// transition to the front, and counts them.
#[inline(always)]
fn keep_hits(
    pool: &ItemPool,
    rule: &TransitionRule,
    tried: &mut [Pick],
    mut offset: impl FnMut(Pick) -> Pick,
) -> usize {
    let (lanes, views, flags, rule) =
        (&*pool.lanes, &pool.views[..], pool.lanes.all_flags(), *rule);
    let mut slots = [0; TRIES_AT_ONCE];
    for (pick, slot) in tried.iter_mut().zip(&mut slots) {
        *pick = offset(*pick);
        let view = &views[pick.view as usize];
        pick.row += view.first;
        *slot = view.held.slot(pick.row);
        flags.prefetch(*slot);
    }
    let mut hits = 0;
    for (at, &slot) in slots[..tried.len()].iter().enumerate() {
        let (pick, view) = (tried[at], &views[tried[at].view as usize]);
        tried[hits] = pick;
        hits += usize::from(pick.row < view.end && rule.admits(lanes, flags, view, pick.row, slot));
    }
    hits
}
