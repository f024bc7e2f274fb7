"""The time to list episodes, and to draw when a filter leaves most items or very few.

python benches/episodes.py [--episodes 100000] [--length 50] [--batch 256]
"""

import argparse
import time
from functools import partial

import numpy as np
from speed.timing import microseconds

import stepring as sr

ORDERS = {"Uniform": sr.Uniform(), "Prioritized": sr.Prioritized()}


def filled(episodes, length):
    state, flag = sr.Field((17,), "float32"), sr.Field((), "bool")
    schema = sr.Schema(state, sr.Field((6,), "float32"), extras={"rare": flag})
    buffer, random = sr.create(None, schema, episodes * (length + 1)), np.random.default_rng(0)
    steps = {
        "obs": np.ones((length + 1, 17), "float32"),
        "action": np.ones((length, 6), "float32"),
        "reward": np.ones(length, "float32"),
    }
    with buffer.writer() as writer:
        for _ in range(episodes):
            writer.add_episode(steps | {"rare": random.random(length) < 0.001})
    return buffer


def milliseconds(work, repeats=5):
    def once():
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1e3

    return np.median([once() for _ in range(repeats)])


def draws(name, buffer, batch, **options):
    cells = []
    for order in ORDERS.values():
        first = milliseconds(lambda it=order: buffer.sampler(order=it, **options).sample(batch), 3)
        later = microseconds(partial(buffer.sampler(order=order, **options).sample, batch))
        cells += [f"{first:.1f}", f"{later:.1f}"]
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--length", type=int, default=50)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    buffer = filled(options.episodes, options.length)
    print(f"{options.episodes:,} episodes of {options.length} steps\n\n| | ms |\n|---|---|")
    for name, work in {
        "episodes()": buffer.episodes,
        "read of the reward and both flags": partial(
            buffer.read, fields=["reward", "terminated", "truncated"]
        ),
    }.items():
        print(f"| {name} | {milliseconds(work):.0f} |")

    heads = " | ".join(f"{name}: first draw, ms | later, us" for name in ORDERS)
    print(f"\n| batches of {options.batch} | {heads} |\n|---|{'---|---|' * len(ORDERS)}")
    one = buffer.episode(buffer.episodes().id[options.episodes // 2]).id
    draws("no filter", buffer, options.batch)
    draws("one episode", buffer, options.batch, episodes=one[:1])
    draws("where, true for 0.1%", buffer, options.batch, where="rare")
    buffer.disable(one)
    draws("one episode disabled", buffer, options.batch)
    buffer.disable(buffer.read(fields=[]).id)
    buffer.enable(one)
    draws("all others disabled", buffer, options.batch)


if __name__ == "__main__":
    main()
