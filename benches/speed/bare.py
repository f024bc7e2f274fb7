"""Builds and calls the bare loops of `bare.rs`."""

import ctypes
import mmap
import os
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from shapes import Shape
from timing import Repeated

SOURCE = Path(__file__).with_suffix(".rs")


def build(shape: Shape) -> Path:
    row = shape.rows(1)
    sizes = {"OBS_BYTES": str(row["obs"].nbytes), "ACTION_BYTES": str(row["action"].nbytes)}
    library = SOURCE.parents[2] / "target" / "bare" / f"{'-'.join(sizes.values())}.so"
    if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
        library.parent.mkdir(parents=True, exist_ok=True)
        options = ["--edition=2024", "--crate-type=cdylib", "-Copt-level=3", "-Ctarget-cpu=native"]
        subprocess.run(
            ["rustc", *options, SOURCE, "-o", library], env=os.environ | sizes, check=True
        )
    return library


def huge_pages(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size + (2 << 20), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array.fill(0x3F)  # Read as a float, this is no denormal, which would be slow to add.
    return array


class Bare:
    """It knows no tensors, so both kinds of value get the same loop."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.loops = shape, ctypes.CDLL(str(build(shape)))
        row = shape.rows(1)
        # With spare rows, and odd, so that the lanes do not meet in one set of the cache.
        self.slots = (shape.capacity // shape.envs + 8) | 17
        record, slots = row["obs"].nbytes + row["action"].nbytes + 4, shape.envs * self.slots
        sizes = slots * record, slots, slots * 32, shape.envs * 192
        self.memory = [huge_pages(size) for size in sizes]

    def step(self, tensors: bool):
        return self._calling(self.loops.step, self.shape.envs), None

    def extend(self, rows: int):
        return self._calling(self.loops.extend, rows), None

    def draw(self, items: int, tensors: bool):
        return self._calling(self.loops.draw, items), None

    def draw_3_steps(self, items: int):
        return self._calling(self.loops.draw_3_steps, items), None

    def _calling(self, loop, count: int) -> Repeated:
        rows = self.shape.rows(count)
        self.arrays = [rows[key] for key in ("obs", "next_obs", "action", "reward", "terminated")]
        self.arrays.append(np.zeros(count, np.uint64))
        addresses = [array.ctypes.data for array in self.memory + self.arrays]
        state = (ctypes.c_size_t * 13)(self.shape.envs, self.slots, 0, *addresses)
        calls = max(1, 4096 // count)
        return Repeated(partial(loop, state, ctypes.c_size_t(count), ctypes.c_size_t(calls)), calls)
