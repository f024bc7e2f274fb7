"""The buffers of the grid, each full. A method gives what to time, and what checks its result.

A buffer that has only arrays pays for `.numpy()` and `torch.from_numpy` where a cell has tensors.
One that has only tensors pays nothing where a cell has arrays.
"""

import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

from libraries import cpprb_layout, tensordict
from shapes import Shape, check

BLOCK = 2048


def first_release() -> str:
    """Build it if need be, and give the folder that it is imported from."""
    script = Path(__file__).parents[2] / "scripts" / "first-release"
    return subprocess.check_output([script, "--release"], text=True).strip()


def use_build(folder: str | None) -> None:
    """Have this process import stepring from `folder`, and not the installed one."""
    if folder and folder not in sys.path:
        assert "stepring" not in sys.modules
        sys.path.insert(0, folder)


def as_tensors(arrays: dict) -> dict:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


class Stepring:
    """A lane for each env, and a new batch from every draw."""

    def __init__(self, shape: Shape) -> None:
        import stepring as sr
        from ours import settled

        self.shape, rows = shape, shape.rows(shape.envs)
        fields = (sr.Field(rows[key].shape[1:], rows[key].dtype) for key in ("obs", "action"))
        self.buffer = settled(sr.create(None, sr.Schema(*fields), shape.capacity, shape.envs))
        self.writer = self.buffer.vector_writer(shape.envs, autoreset="next_step")
        self.writer.reset(rows["obs"])
        step, _ = self.step(False)
        # Until the spare rows have been written too.
        for _ in range(shape.capacity // shape.envs * 65 // 64 + 256):
            step()

    def step(self, tensors: bool):
        rows = self.shape.rows(self.shape.envs)
        _, action, reward, next_obs, *flags = (as_tensors(rows) if tensors else rows).values()
        step = partial(self.writer.step, action, next_obs, reward, *flags)
        return step, lambda ids: check(self.buffer.get(ids[:256]))

    def extend(self, rows: int):
        self.writer.close()
        extend = partial(self.buffer.writer().extend, self.shape.rows(rows))
        return extend, lambda ids: check(self.buffer.get(ids[-256:]))

    def draw(self, items: int, tensors: bool):
        sample = partial(self.buffer.sampler().sample, items)
        return (lambda: sample().to_torch()) if tensors else sample, check


class OfArrays:
    """A subclass has `add`, which takes a dict of arrays, and `sampling`."""

    shape: Shape

    def step(self, tensors: bool):
        rows = self.shape.rows(self.shape.envs)
        if not tensors:
            return partial(self.add, rows), None
        rows = as_tensors(rows)
        return lambda: self.add({key: value.numpy() for key, value in rows.items()}), None

    def draw(self, items: int, tensors: bool):
        sample = self.sampling(items)
        return (lambda: as_tensors(sample())) if tensors else sample, None


class Numpy(OfArrays):
    """Columns in the order of time, and `take` into arrays that are reused."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.rng = shape, np.random.default_rng()
        self.columns = {
            key: np.ones((shape.capacity, *row.shape[1:]), row.dtype)
            for key, row in shape.rows(1).items()
        }
        self.starts = itertools.cycle(range(0, shape.capacity, shape.envs))

    def add(self, rows: dict) -> None:
        start = next(self.starts)
        place = slice(start, start + self.shape.envs)
        for key, column in self.columns.items():
            column[place] = rows[key]

    def sampling(self, items: int):
        outs, capacity = self.shape.rows(items), self.shape.capacity

        def sample():
            rows = (self.rng.random(items) * capacity).astype(np.intp)
            for key, column in self.columns.items():
                column.take(rows, 0, outs[key], "clip")
            return outs

        return sample


class Cpprb(OfArrays):
    def __init__(self, shape: Shape) -> None:
        import cpprb

        block = shape.rows(BLOCK)
        self.shape, self.buffer = shape, cpprb.ReplayBuffer(shape.capacity, cpprb_layout(block))
        for _ in range(0, shape.capacity, BLOCK):
            self.add(block)

    def add(self, rows: dict) -> None:
        self.buffer.add(**rows)

    def sampling(self, items: int):
        return partial(self.buffer.sample, items)


class Sb3(OfArrays):
    def __init__(self, shape: Shape) -> None:
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import ReplayBuffer

        row = shape.rows(1)
        spaces = (Box(0, 255, row[key].shape[1:], row[key].dtype) for key in ("obs", "action"))
        self.shape, self.infos = shape, [{}] * shape.envs
        self.buffer = ReplayBuffer(shape.capacity, *spaces, "cpu", shape.envs)
        for column in vars(self.buffer).values():
            if isinstance(column, np.ndarray):
                column.fill(1)
        self.buffer.full = True

    def add(self, rows: dict) -> None:
        obs, action, reward, next_obs, done, _ = rows.values()
        self.buffer.add(obs, next_obs, action, reward, done, self.infos)

    def draw(self, items: int, tensors: bool):
        return partial(self.buffer.sample, items), None


class Torchrl:
    def __init__(self, shape: Shape) -> None:
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        storage = LazyTensorStorage(shape.capacity, compilable=True)
        self.shape, self.buffer = shape, ReplayBuffer(storage=storage, compilable=True)
        block = tensordict(shape.rows(BLOCK))
        for _ in range(0, shape.capacity, BLOCK):
            self.buffer.extend(block)

    def step(self, tensors: bool):
        return partial(self.buffer.extend, tensordict(self.shape.rows(self.shape.envs))), None

    def draw(self, items: int, tensors: bool):
        return partial(self.buffer.sample, items), None
