"""Making one draw, as from one large buffer, out of each shard's draws from its own rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from ._shard import Columns, Part

Numbers = npt.NDArray[np.int64]


def enough(n: int, share: float) -> int:
    """Rows that nearly always cover a shard's part in `n` draws: its mean and three deviations."""
    return min(n, math.ceil(n * share + 3 * math.sqrt(n * share * (1 - share))))


def shares_of(parts: Mapping[int, Part]) -> dict[int, float]:
    total = sum(part.mass for part in parts.values())
    return {number: part.mass / total for number, part in parts.items() if part.items}


def with_replacement(random: np.random.Generator, shares: Mapping[int, float], n: int) -> Numbers:
    """The shard that each of `n` items comes from."""
    counts = random.multinomial(n, list(shares.values()))
    sources = np.repeat(np.fromiter(shares, np.int64), counts)
    return random.permutation(sources) if len(shares) > 1 else sources


def without_replacement(random: np.random.Generator, parts: Mapping[int, Part], n: int) -> Numbers:
    """The same, where each part is a draw of `n` without replacement, or all that its shard has.

    Drawing without replacement is a race in which each item arrives after an exponential time,
    at the rate of its mass. A part has its shard's first arrivals in order; only the times are
    missing, and each follows the one before at the rate of the mass that was left.
    """
    times = []
    for part in parts.values():
        taken = np.ones(len(part))
        if "probability" in part.rows:
            taken = part.rows["probability"].astype(np.float64) * part.mass
        undrawn = max(part.mass - taken.sum(), 0) if len(part) < part.items else 0
        left = undrawn + taken[::-1].cumsum()[::-1]
        times.append((random.standard_exponential(len(part)) / np.maximum(left, 1e-300)).cumsum())
    sources = np.repeat(np.fromiter(parts, np.int64), [len(part) for part in parts.values()])
    return sources[np.argsort(np.concatenate(times), kind="stable")[:n]]


def scatter(pieces: Sequence[tuple[npt.NDArray[np.intp], Columns]], n: int) -> Columns:
    """`n` rows, with each piece's first rows at its places. Shorter episodes are padded."""
    merged = {}
    whole = sum(len(places) for places, _ in pieces) == n
    for key, example in pieces[0][1].items():
        shapes = {rows[key].shape[1:] for _, rows in pieces}
        shape = (n, *max(shapes))
        if len(pieces) == 1 and len(example) == n and whole and example.flags.writeable:
            merged[key] = example
            continue
        column = (np.empty if whole and len(shapes) == 1 else np.zeros)(shape, example.dtype)
        if key == "id":
            column.fill(-1)
        for places, rows in pieces:
            values = rows[key][: len(places)]
            target = column[:, : values.shape[1]] if len(shapes) > 1 else column
            target[slice(None) if len(places) == n else places] = values
        merged[key] = column
    return merged


def trimmed(episodes: Columns) -> Columns:
    """Without the padding that only a spare episode needed."""
    longest = int(episodes["mask"].sum(axis=1).max(initial=0))
    return {
        key: np.ascontiguousarray(column[:, :longest]) if column.ndim > 1 else column
        for key, column in episodes.items()
    }


def weigh(rows: Columns, sources: Numbers, parts: Mapping[int, Part], n: int, beta: float) -> None:
    """Turn each shard's own `probability` into the cluster's, and weigh batches of `n` by it."""
    masses = np.zeros(max(parts) + 1)
    masses[list(parts)] = [part.mass for part in parts.values()]
    probability = rows["probability"] * (masses / masses.sum())[sources]
    batches = probability.reshape(-1, n)
    lowest = batches.min(axis=1, keepdims=True)
    if least := [part.least for part in parts.values() if part.items and part.least is not None]:
        lowest = np.minimum(lowest, min(least) / masses.sum())
    rows["probability"] = probability.astype(np.float32)
    rows["weight"] = ((lowest / batches) ** beta).astype(np.float32).ravel()
