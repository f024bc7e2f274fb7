"""Items for each second of CPU from a LeRobot data set: LeRobotDataset beside a loaded buffer.

    python benches/demonstrations.py FOLDER [--steps 5000] [--seconds 5] [--stored NAME]

It runs in the environment that scripts/lerobot-env makes. lerobot's decoder torchcodec also needs
FFmpeg's shared libraries. If FOLDER is not there, lerobot first writes it with its default encoder:
two cameras of 480 x 640 that pan over a textured scene, with moving shapes and a sensor's noise. An
item is two observations and sixteen actions. On both sides a batch has its images as uint8 tensors
of [n, 2, 3, height, width].
"""

import argparse
import ctypes
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import cv2
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

import stepring as sr

FPS, HEIGHT, WIDTH, JOINTS, EPISODE_STEPS, BATCH = 30, 480, 640, 6, 250, 32
CAMERAS = ["top", "wrist"]
OBSERVED, ACTED = [-1, 0], range(16)
SMALL = (224, 224)
STORED = {
    "JPEG, full size": ("jpeg", None),
    "JPEG, 224 x 224": ("jpeg", SMALL),
    "raw, 224 x 224": (None, SMALL),
}


def camera(random):
    """Endless frames. The scene has detail at every scale, as a photograph has."""
    size, scene = (WIDTH + 64, HEIGHT + 64), 128.0
    for cells in (4, 8, 16, 32, 64, 128, 256):
        octave = random.normal(0, 1, (cells, cells, 1)) + random.normal(0, 0.4, (cells, cells, 3))
        scene = scene + 60 / cells**0.5 * cv2.resize(octave, size, interpolation=cv2.INTER_CUBIC)
    scene = scene.clip(0, 247).astype(np.uint8)
    noise = (random.normal(4, 2, (16, HEIGHT, WIDTH, 3))).round().clip(0, 8).astype(np.uint8)
    colours, speeds = random.integers(247, size=(6, 3)), random.uniform(0.01, 0.05, (7, 2))
    for step in range(2**62):
        (top, left), *shapes = 0.5 + 0.5 * np.sin(speeds * step)
        frame = scene[int(64 * top) :, int(64 * left) :][:HEIGHT, :WIDTH].copy()
        for (y, x), colour in zip(shapes, colours.tolist(), strict=True):
            cv2.circle(frame, (int(x * WIDTH), int(y * HEIGHT)), 40, colour, -1, cv2.LINE_AA)
        yield frame + noise[random.integers(len(noise))]


def write(folder, steps):
    random = np.random.default_rng(0)
    cameras = {f"observation.images.{name}": camera(random) for name in CAMERAS}
    joints = {"dtype": "float32", "shape": (JOINTS,), "names": None}
    video = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "rgb"]}
    features = {"observation.state": joints, "action": joints, **{it: {**video} for it in cameras}}
    data = LeRobotDataset.create(
        "bench/arm", FPS, features, folder, streaming_encoding=True, encoder_drop_on_full=False
    )
    for _ in range(-(-steps // EPISODE_STEPS)):
        for state, action in random.random((EPISODE_STEPS, 2, JOINTS), np.float32):
            frames = {key: next(frames) for key, frames in cameras.items()}
            data.add_frame({"observation.state": state, "action": action, "task": "Sort."} | frames)
        data.save_episode()
    data.finalize()


def items_per_cpu_second(batches, seconds, size):
    """All threads count. The first batch opens the files, and does not."""
    for image in next(batches):
        assert (image.shape, image.dtype) == (
            (BATCH, 2, 3, *(size or (HEIGHT, WIDTH))),
            torch.uint8,
        )
    started, items = time.process_time(), 0
    while (spent := time.process_time() - started) < seconds:
        items += len(next(batches)[0])
    return items / spent


def their_batches(folder, decoder, size):
    keys = [f"observation.images.{name}" for name in CAMERAS]
    offsets = dict.fromkeys([*keys, "observation.state"], OBSERVED) | {"action": ACTED}
    data = LeRobotDataset(
        "bench/arm",
        folder,
        delta_timestamps={key: [step / FPS for step in steps] for key, steps in offsets.items()},
        image_transforms=size and v2.Resize(size),
        video_backend=decoder,
        return_uint8=True,
    )
    while True:
        for batch in torch.utils.data.DataLoader(data, BATCH, shuffle=True, drop_last=True):
            yield [batch[key] for key in keys]


def our_batches(buffer, contiguous):
    sampler = buffer.sampler(sr.Windows({"obs": OBSERVED, "action": ACTED}), seed=0)
    while True:
        batch = sampler.sample(BATCH).to_torch()
        images = [batch[f"obs/images/{name}"].movedim(-1, -3) for name in CAMERAS]
        yield [image.contiguous() for image in images] if contiguous else images


def fastest_decoder(folder, seconds, size):
    rates = {}
    for decoder in ("torchcodec", "pyav"):
        try:
            rates[decoder] = items_per_cpu_second(
                their_batches(folder, decoder, size), seconds, size
            )
        except (ImportError, OSError, RuntimeError) as error:
            print(f"{decoder} does not run here: {str(error).strip().splitlines()[0]}")
    print(f"LeRobotDataset, resized to {size}:", *(f"{it} {rates[it]:.1f}" for it in rates))
    return max(rates.values())


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def load(folder, compression, size):
    """The buffer, the seconds on the clock and of CPU, and the most memory beyond the buffer."""
    # Freed memory that the allocator has kept would hide what the load takes.
    ctypes.CDLL(None).malloc_trim(0)
    clock, cpu, memory = time.perf_counter(), time.process_time(), [private_bytes()]
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(sr.load, folder, compression=compression, image_size=size)
        while not wait([loading], 0.05).done:
            memory.append(private_bytes())
    seconds = time.perf_counter() - clock, time.process_time() - cpu
    return loading.result(), *seconds, max(memory) - memory[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=5, help="of CPU, for each figure")
    parser.add_argument("--stored", choices=STORED, action="append", help="by default, all")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.folder.exists():
        write(options.folder, options.steps)
    chosen = {name: STORED[name] for name in options.stored or STORED}
    sizes = {size for _, size in chosen.values()}
    theirs = {size: fastest_decoder(options.folder, options.seconds, size) for size in sizes}
    print("| stored as | GB | load, s | of CPU | MiB beyond ", end="")
    print("| theirs | ours | ratio | if made contiguous | passes to pay |")
    print("|---" * 10 + "|")
    for name, (compression, size) in chosen.items():
        buffer, clock, cpu, beyond = load(options.folder, compression, size)
        ours, contiguous = (
            items_per_cpu_second(our_batches(buffer, it), options.seconds / 2, size)
            for it in (False, True)
        )
        saved_in_a_pass = len(buffer) * (1 / theirs[size] - 1 / ours)
        print(
            f"| {name} | {buffer.nbytes / 1e9:.2f} | {clock:.0f} | {cpu:.0f} | {beyond >> 20} "
            f"| {theirs[size]:.1f} | {ours:,.0f} | {ours / theirs[size]:.1f} "
            f"| {contiguous / theirs[size]:.1f} | {cpu / saved_in_a_pass:.2f} |",
            flush=True,
        )
        buffer.close()


if __name__ == "__main__":
    main()
