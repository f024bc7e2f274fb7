"""Time and memory of importing and exporting a large flat file, against a plain h5py read.

    python benches/files.py [--gb 5] [--width 376] [--folder DIR] [--formats d4rl ...]

It needs that much free memory, and twice as much in the folder. The file is read from the page
cache, so the disk hides no cost. Each measurement has a process of its own.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

import stepring as sr

EPISODE = 1000
ACTIONS = 17


def write_file(path, size, width):
    rows = size // (8 * width + 4 * ACTIONS + 6) // EPISODE * EPISODE
    random = np.random.default_rng(0)
    obs = random.random((EPISODE + 1, width), "f4")
    episode = {
        "observations": obs[:-1],
        "next_observations": obs[1:],
        "actions": random.random((EPISODE, ACTIONS), "f4"),
        "rewards": random.random(EPISODE, "f4"),
        "terminals": np.zeros(EPISODE, bool),
        "timeouts": np.arange(EPISODE) == EPISODE - 1,
    }
    with h5py.File(path, "w") as file:
        for key, values in episode.items():
            dataset = file.create_dataset(key, (rows, *values.shape[1:]), values.dtype)
            for start in range(0, rows, EPISODE):
                dataset[start : start + EPISODE] = values
    os.sync()
    return rows


def private_bytes():
    """Resident memory that is neither a buffer nor a mapped file."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def measure(work):
    """Return the result of `work`, its seconds, and the most private memory that it added."""
    before = peak = private_bytes()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, private_bytes())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        return work(), time.perf_counter() - start, peak - before
    finally:
        done.set()


def read_with_h5py(path):
    with h5py.File(path) as file:
        return measure(lambda: {key: dataset[:] for key, dataset in file.items()})[1:]


def load(path, name):
    return measure(lambda: sr.load(path, name))[1:]


def export(name, path, format):
    buffer = sr.attach(name)
    return measure(lambda: buffer.export(path, format))[1:]


def report(label, size, work, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, memory = pool.submit(work, *args).result()
    print(f"{label:<16}{seconds:7.2f} s{size / seconds / 1e9:7.2f} GB/s{memory / 2**20:8.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, default=5)
    parser.add_argument("--width", type=int, default=376, help="floats in an observation")
    parser.add_argument("--folder")
    parser.add_argument("--formats", nargs="*", default=["d4rl", "tianshou", "ding", "minari"])
    args = parser.parse_args()
    name = f"bench-files-{os.getpid()}"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path, exported = Path(folder, "flat.h5"), Path(folder, "exported")
        rows = write_file(path, int(args.gb * 1e9), args.width)
        size = path.stat().st_size
        print(f"{size / 1e9:.2f} GB, {rows} steps; time, speed, memory beyond the buffer")
        report("h5py read", size, read_with_h5py, path)
        report("load", size, load, path, name)
        try:
            assert len(sr.attach(name)) == rows
            for format in args.formats:
                report(f"export {format}", size, export, name, exported, format)
                shutil.rmtree(exported) if exported.is_dir() else exported.unlink()
        finally:
            sr.remove(name)


if __name__ == "__main__":
    main()
