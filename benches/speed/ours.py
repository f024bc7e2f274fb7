"""stepring, as a user would call it: 16 lanes, and a new batch from every draw."""

import time
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import stepring as sr
from workloads import (
    ALPHA,
    BETA,
    BLOCK,
    ENVS,
    GAMMA,
    LENGTH,
    N_STEP,
    SEQUENCES,
    STACK,
    Workload,
    priorities,
)


def filled(w: Workload, lanes: int = ENVS, name: str | None = None) -> sr.Buffer:
    obs, action = w.block["obs"], w.block["action"]
    frames = sr.Field(w.obs_shape, obs.dtype, stack=STACK if w.is_atari else 1)
    schema = sr.Schema(frames, sr.Field(action.shape[1:], action.dtype))
    buffer = sr.create(name, schema, w.capacity, lanes)
    steps = buffer.capacity // lanes
    # A first step in every lane, so that none wraps beside an unused one.
    for counts in ([1], [BLOCK] * (steps // BLOCK) + [steps % BLOCK]):
        for lane in range(lanes):
            with buffer.writer(lane) as writer:
                for count in counts:
                    # The check of returns expects no cut episode, and that of stacks no late start.
                    rows = slice(count) if w.is_atari else slice(BLOCK - count, None)
                    writer.extend({key: column[rows] for key, column in w.block.items()})
    return settled(buffer)


def settled(buffer: sr.Buffer) -> sr.Buffer:
    """Wait for the move onto huge pages, which the first writer or sampler starts."""
    buffer.sampler()
    time.sleep(0.05)
    while _is_moving():
        time.sleep(0.05)
    return buffer


def _is_moving() -> bool:
    try:
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    except OSError:
        return True
    return "stepring-pages\n" in names


class Stepring:
    """Each operation gives what to time, and what checks its result."""

    def __init__(self, w: Workload, lanes: int = ENVS, name: str | None = None) -> None:
        self.w, self.lanes, self.name = w, lanes, name

    @cached_property
    def buffer(self) -> sr.Buffer:
        return settled(sr.attach(self.name)) if self.name else filled(self.w, self.lanes)

    def sample(self):
        sampler, n = self.buffer.sampler(), self.w.batch
        return lambda: sampler.sample(n), self.w.check

    def prioritized(self):
        ids = (
            self.buffer.sampler(order=sr.Fifo(partial=True), fields=[]).sample(len(self.buffer)).id
        )
        self.buffer.update_priorities(ids, priorities(len(ids)))
        sampler, n = self.buffer.sampler(order=sr.Prioritized(ALPHA, BETA)), self.w.batch
        errors = priorities(n)

        def draw_and_update():
            batch = sampler.sample(n)
            assert sampler.update_priorities(batch.id, errors) == n
            return batch

        return draw_and_update, self.w.check

    def n_step(self):
        sampler, n = self.buffer.sampler(sr.Transitions(N_STEP, GAMMA)), self.w.batch
        return lambda: sampler.sample(n), partial(self.w.check, n_step=N_STEP)

    def sequences(self):
        sampler = self.buffer.sampler(sr.Sequences(LENGTH))
        return lambda: sampler.sample(SEQUENCES), self.w.check

    def step(self):
        return self._stepping(self.buffer.writer(), self.w.steps(0))

    def vector_step(self):
        envs = min(ENVS, self.lanes)
        writer = self.buffer.vector_writer(envs, autoreset="next_step")
        return self._stepping(writer, self.w.steps(np.arange(envs)))

    def _stepping(self, writer, row):
        obs, action, reward, next_obs, terminated, truncated = row.values()
        writer.reset(obs)

        def check(ids):
            stored = self.buffer.get(ids)
            assert all(np.array_equal(stored[key], row[key]) for key in row.keys() - {"obs"})

        return lambda: writer.step(action, next_obs, reward, terminated, truncated), check
