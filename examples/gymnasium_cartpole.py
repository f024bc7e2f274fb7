"""Collector processes play Gymnasium's CartPole, a learner process attaches by name and does
Q-learning from the buffer in NumPy, and this one dumps the buffer to HDF5 as they go.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np

import stepring as sr
from stepring.gymnasium import Record

ENV, COLLECTORS, BATCH, SAMPLES_PER_STEP = "CartPole-v1", 3, 256, 8

# Q is linear in tiles: a few coarse grids over the states, each shifted against the others.
TILINGS, BINS = 8, 7
BOUNDS = np.array([2.4, 2.5, 0.21, 2.5])
SHIFTS = np.outer(np.arange(TILINGS), [1, 3, 5, 7]) % TILINGS / TILINGS


def tiles(obs):
    """For each grid, the row of weights of the cell that holds the observation."""
    place = (obs[..., None, :] / BOUNDS + 1) / 2 * (BINS - 1) + SHIFTS
    return place.clip(0, BINS - 1).astype(int) @ BINS ** np.arange(4) + np.arange(TILINGS) * BINS**4


def collect(name):
    env = Record(gym.make(ENV), name)
    policy, rng = sr.Weights(f"{name}-policy"), np.random.default_rng()
    while True:
        if (newest := policy.fetch()) is not None:
            weights = newest
        (obs, _), is_over = env.reset(), False
        while not is_over:
            left, right = weights[tiles(obs)].sum(0)
            explores = left == right or rng.random() < 0.05
            action = rng.integers(2) if explores else int(right > left)
            obs, _, terminated, truncated, _ = env.step(action)
            is_over = terminated or truncated


def learn(name, batches):
    limit = sr.RateLimit(SAMPLES_PER_STEP, tolerance=16 * BATCH)
    sampler = sr.attach(name).sampler(sr.Transitions(n_step=5, gamma=0.99), rate_limit=limit)
    policy = sr.Weights(f"{name}-policy")
    weights = policy.fetch()
    for done in range(batches):
        if done % 8 == 0:
            policy.publish(weights)
        batch = sampler.sample(BATCH, timeout=60)
        target = batch.reward + batch.discount * weights[tiles(batch.next_obs)].sum(1).max(1)
        cells = tiles(batch.obs), batch.action[:, None]
        # A cell that several items share moves once, for the last of them, and so never overshoots.
        weights[cells] += 0.3 * (target - weights[cells].sum(1))[:, None] / TILINGS


def as_child(role, *arguments):
    # Ctrl-C is the parent's business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The parent owns the buffers, so they end when it does, even if it is killed.
    with contextlib.suppress(sr.Closed):
        role(*arguments)


def report(buffer):
    stats = buffer.stats()
    if stats["mean_return"] is not None:
        print(
            f"{stats['steps_written']:9} steps   mean return {stats['mean_return']:5.1f}",
            flush=True,
        )


def train(name, folder, batches, context):
    with contextlib.ExitStack() as cleanup:
        schema = sr.Schema.from_env(gym.make(ENV))
        buffer = cleanup.enter_context(sr.create(name, schema, 120_000, COLLECTORS, owned=True))
        weights = np.zeros((TILINGS * BINS**4, 2), np.float32)
        cleanup.enter_context(sr.Weights(f"{name}-policy", weights))

        children = []
        for arguments in [(learn, name, batches), *[(collect, name)] * COLLECTORS]:
            children.append(context.Process(target=as_child, args=arguments, daemon=True))
            children[-1].start()
            # A writer may be killed at any moment: its rows stay whole.
            cleanup.callback(children[-1].join)
            cleanup.callback(children[-1].kill)
        print(f"{COLLECTORS} collectors and a learner share the buffer {name!r}", flush=True)

        steps, report_at = batches * BATCH // SAMPLES_PER_STEP, 1000
        with sr.Snapshotter(buffer, folder, every_steps=1 + steps // 5):
            while all(child.is_alive() for child in children):
                time.sleep(0.01)
                if buffer.steps_written >= report_at:
                    report(buffer)
                    report_at = 2 * buffer.steps_written
        report(buffer)
        if any(child.exitcode for child in children):
            sys.exit("a child failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="for the dumps; by default, a temporary one")
    parser.add_argument("--batches", type=int, default=4000)
    parser.add_argument("--start-method", choices=["spawn", "fork"], default="spawn")
    options = parser.parse_args()
    folder = options.folder or tempfile.mkdtemp(prefix="cartpole-")
    context = multiprocessing.get_context(options.start_method)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        train(f"cartpole-{os.getpid()}", folder, options.batches, context)
    print(f"the dumps are in {folder}")


if __name__ == "__main__":
    main()
