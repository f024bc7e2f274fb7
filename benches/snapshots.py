"""Snapshots against a plain write of as many bytes, and what they cost collectors and memory.

    python benches/snapshots.py [--gb 2] [--lanes 8] [--shapes atari mujoco] [--folder DIR]

Both writes end with fsync. The collector is one Python process with a vector writer and no
environment, so it writes far faster than a real one.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import stepring as sr

SHAPES = {
    "atari": (sr.Field((84, 84), "uint8", stack=4), sr.Field((), "int64")),
    "mujoco": (sr.Field((17,), "float32"), sr.Field((6,), "float32")),
}
BLOCK = np.random.default_rng(0).bytes(4 << 20)


def values(field, count):
    random = np.random.default_rng(0).integers(0, 256, (count, *field.shape))
    return random.astype(field.dtype)


def filled(shape, size, lanes):
    obs, action = SHAPES[shape]
    row_bytes = values(obs, 1).nbytes + values(action, 1).nbytes + 37
    buffer = sr.create(None, sr.Schema(obs, action), int(size / row_bytes), lanes)
    frames, never = values(obs, 1001), np.zeros(1000, bool)
    episode = {"obs": frames[:-1], "next_obs": frames[1:], "action": values(action, 1000)}
    episode |= {"reward": never, "terminated": never, "truncated": np.arange(1000) == 999}
    writers = [buffer.writer() for _ in range(lanes)]
    for writer in writers:
        writer.add({key: column[0] for key, column in episode.items()})
    for writer in writers:
        for _ in range(buffer.capacity // lanes // 1000 + 1):
            writer.extend(episode)
        writer.close()
    return buffer


def collect(buffer, shape, longest):
    obs, action = (values(field, buffer.lanes) for field in SHAPES[shape])
    never = np.zeros(buffer.lanes, bool)
    writer = buffer.vector_writer(buffer.lanes, autoreset="disabled")
    writer.reset(obs)
    while True:
        start = time.perf_counter()
        writer.step(action, obs, never, never, never)
        longest.value = max(longest.value, time.perf_counter() - start)


def private_bytes():
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def extra_memory(work):
    before = peak = private_bytes()
    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        peak = max(peak, private_bytes())
        time.sleep(0.005)
    return peak - before


def seconds(work, path):
    """The time to make `path` afresh, with nothing else waiting for the disk."""
    path.unlink(missing_ok=True)
    os.sync()
    start = time.perf_counter()
    work(path)
    return time.perf_counter() - start


def write_plainly(path, size):
    with open(path, "wb", buffering=0) as file:
        for start in range(0, size, len(BLOCK)):
            file.write(BLOCK[: size - start])
        os.fsync(file.fileno())


def measure(shape, arguments, path):
    buffer = filled(shape, arguments.gb * 1e9, arguments.lanes)
    memory = extra_memory(lambda: buffer.save(path))
    size, plain, saving = path.stat().st_size, [], []
    for _ in range(arguments.repeats):
        plain.append(seconds(lambda path: write_plainly(path, size), path))
        saving.append(seconds(buffer.save, path))
    plain, saving = statistics.median(plain), statistics.median(saving)
    start = time.perf_counter()
    assert len(sr.load(path)) == len(buffer)
    loading = time.perf_counter() - start
    print(
        f"{shape}: {buffer.nbytes / 1e9:.2f} GB in {buffer.lanes} lanes, {size / 1e9:.2f} GB saved"
    )
    print(f"  plain write {size / plain / 1e6:,.0f} MB/s, load {size / loading / 1e6:,.0f} MB/s")
    print(
        f"  save {size / saving / 1e6:,.0f} MB/s ({plain / saving:.0%}), {memory >> 20} MiB extra"
    )

    context = multiprocessing.get_context("fork")
    longest = context.RawValue("d")
    collector = context.Process(target=collect, args=(buffer, shape, longest), daemon=True)
    collector.start()
    # Its first lap maps the pages.
    buffer.wait_for(buffer.steps_written + min(buffer.capacity, 2_000_000))
    figures = []

    def watched(work):
        steps, start, longest.value = buffer.steps_written, time.perf_counter(), 0
        work()
        figures.append(
            ((buffer.steps_written - steps) / (time.perf_counter() - start), longest.value)
        )

    watched(lambda: time.sleep(1))
    busy = seconds(lambda path: watched(lambda: buffer.save(path)), path)
    collector.kill()
    collector.join()
    (alone, _), (during, stall) = figures
    print(f"  beside a collector: save {size / busy / 1e6:,.0f} MB/s ({plain / busy:.0%})")
    print(
        f"  the collector: {alone:,.0f} steps/s alone, {during:,.0f} ({during / alone:.0%})", end=""
    )
    print(f" during the save, longest step {stall * 1e3:.0f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--lanes", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for shape in arguments.shapes:
            measure(shape, arguments, Path(folder, "snapshot.h5"))
