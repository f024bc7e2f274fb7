"""Memory and time of token sequences of varying length, against fixed rows of their mean size.

    python benches/tokens.py [--rows 100000] [--batch 256]

Lengths are log-normal, with a mean of about 1,000 and at most 32,768. The two buffers are timed
by turns, so that both see the same moments of a shared machine.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from speed.timing import TURN_SECONDS, TURNS, rounds

import stepring as sr

MEAN, LONGEST = 1000, 32_768


def filled(field, rows):
    """A table of `rows`, and the microseconds that writing one took."""
    buffer = sr.create(None, sr.Schema.table({"tokens": field}), len(rows))
    with buffer.writer() as writer:
        started = time.perf_counter()
        for row in rows:
            writer.add({"tokens": row})
        return buffer, (time.perf_counter() - started) / len(rows) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(MEAN) - 0.5, 1, options.rows).astype(int).clip(1, LONGEST)
    tokens, mean = random.integers(0, 150_000, LONGEST, "int32"), round(lengths.mean())
    tables = {
        "varying": filled(
            sr.Field((None,), "int32", max_length=LONGEST), [tokens[:length] for length in lengths]
        ),
        "fixed": filled(sr.Field((mean,), "int32"), [tokens[:mean]] * options.rows),
    }
    times = {name: [] for name in tables}
    for _ in range(TURNS):
        for name, (buffer, _) in tables.items():
            draw = partial(buffer.sampler().sample, options.batch)
            times[name] += rounds(draw, None, TURN_SECONDS)
    draws = {name: statistics.median(each) for name, each in times.items()}
    print(f"{options.rows:,} rows of int32, mean length {mean:,}, longest {lengths.max():,}\n")
    print(f"| | MB | x the tokens | a write, us | a draw of {options.batch}, us | x fixed |")
    print("|---|---|---|---|---|---|")
    for name, (buffer, write) in tables.items():
        memory = f"{buffer.nbytes / 1e6:.1f} | {buffer.nbytes / (4 * lengths.sum()):.3f}"
        draw = f"{draws[name]:.1f} | {draws[name] / draws['fixed']:.2f}"
        print(f"| {name} | {memory} | {write:.2f} | {draw} |")


if __name__ == "__main__":
    main()
