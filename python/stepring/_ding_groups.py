"""DI-engine's groups: rows that share a label, wherever in the buffer they lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import NotEnoughData


def draw_windows(
    random: np.random.Generator,
    labels: list[Any],
    size: int,
    replace: bool,
    length: int | None,
    sliced: bool,
    mass: Any,
) -> tuple[list[Any], Any]:
    """Choose `size` groups and `length` consecutive rows of each, or all of its rows.

    Groups are equally likely, unless rows have a `mass`: then each window is as likely as its
    first row's. Gives each window's rows, and its odds against the least likely one.
    """
    keys = np.stack([np.ravel(label) for label in labels])
    rows = np.lexsort(keys)
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (keys[:, rows[1:]] != keys[:, rows[:-1]]).any(0)
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=len(rows))
    firsts, counts = firsts[counts >= (length or 1)], counts[counts >= (length or 1)]
    if len(firsts) < (1 if replace or mass is not None else size):
        raise NotEnoughData(
            f"{size} are wanted, but {len(firsts)} groups have {length or 1} records or more"
        )
    spans = np.full_like(counts, length) if length else counts
    step = length if sliced and length else 1
    # The last slice moves back to end with its group.
    choices = -((spans - counts) // step) + 1

    def start(groups: Any, choice: Any) -> Any:
        return firsts[groups] + np.minimum(choice * step, (counts - spans)[groups])

    if mass is None:
        groups = random.choice(len(firsts), size, replace)
        starts, odds = start(groups, random.integers(choices[groups])), np.ones(size)
    else:
        groups = np.repeat(np.arange(len(firsts)), choices)
        starts = start(groups, np.arange(len(groups)) - (np.cumsum(choices) - choices)[groups])
        odds = mass[rows[starts]].astype(float)
        chosen = random.choice(len(odds), size, p=odds / odds.sum())
        groups, starts, odds = groups[chosen], starts[chosen], odds[chosen] / odds.min()
    return [rows[at : at + span] for at, span in zip(starts, spans[groups], strict=True)], odds
