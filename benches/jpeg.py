"""A draw from a JPEG field, beside the codec's bare decodes and OpenCV's of the same files.

    python benches/jpeg.py [--cores 1] [--steps 512] [--rounds 30] [--photo FILE]

The frames pan across a photograph, with a sensor's noise. A draw of 32 steps decodes 64 images.
The others use one core, so only `--cores 1` compares the work. The bare decodes need cargo.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from matplotlib import cbook

import stepring as sr

BATCH = 32
QUALITY = 90
SHAPES = [(224, 224, 3), (3, 224, 224), (480, 640, 3)]


def camera_frames(photo, height, width, count):
    scene = cv2.resize(photo, (width + 64, height + 64), interpolation=cv2.INTER_AREA)
    random = np.random.default_rng(0)
    for top, left in random.integers(64, size=(count, 2)):
        view = scene[top : top + height, left : left + width]
        yield np.clip(view + random.normal(0, 2, view.shape), 0, 255).astype(np.uint8)


def seconds(call, *arguments):
    started = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - started, result


def decode_with_opencv(files):
    for file in files:
        cv2.imdecode(file, cv2.IMREAD_COLOR)


def measure(shape, photo, floor, folder, options):
    field = sr.Field(shape, "uint8", compression="jpeg", quality=QUALITY)
    buffer = sr.create(None, sr.Schema(field, sr.Field((), "int64")), options.steps + 1)
    is_first = shape[0] == 3
    frames = camera_frames(photo, *(shape[1:] if is_first else shape[:2]), options.steps + 1)
    times = {"write": [], "draw": [], "bare": [], "opencv": []}
    files = []
    with buffer.writer() as writer:
        for step, bgr in enumerate(frames):
            # OpenCV makes the files that the buffer makes.
            files.append(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1])
            files[-1].tofile(folder / f"{step}.jpg")
            obs = np.ascontiguousarray(np.moveaxis(bgr[..., ::-1], -1, 0 if is_first else -1))
            if step == 0:
                writer.reset(obs)
            else:
                times["write"].append(seconds(writer.step, step - 1, obs, 0, False, False)[0])
    sampler = buffer.sampler(seed=0)
    for _ in range(options.rounds):
        took, batch = seconds(sampler.sample, BATCH)
        times["draw"].append(took)
        shown = [*batch.action, *(batch.action + 1)]
        times["opencv"].append(seconds(decode_with_opencv, [files[at] for at in shown])[0])
        print(*(folder / f"{at}.jpg" for at in shown), sep="\t", file=floor.stdin, flush=True)
        times["bare"].append(float(floor.stdout.readline()))
    write, draw, bare, opencv = (1000 * statistics.median(it) for it in times.values())
    print(
        f"| {shape} | {buffer.nbytes / len(buffer) / 1000:.0f} | {write:.2f} | {draw:.1f} "
        f"| {bare:.1f} | {opencv:.1f} | {draw / bare:.2f} | {draw / opencv:.2f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--photo", default=cbook.get_sample_data("grace_hopper.jpg", False))
    options = parser.parse_args()
    cargo, root = ["cargo", "bench", "--quiet", "--bench", "jpeg_floor"], Path(__file__).parents[1]
    subprocess.run([*cargo, "--no-run"], cwd=root, check=True)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    cv2.setNumThreads(0)
    print("| shape | kB a step | write, ms | draw, ms | bare | OpenCV | / bare | / OpenCV |")
    print("|---" * 8 + "|")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*cargo, "--", "--serve"], cwd=root, **pipes) as floor,
        tempfile.TemporaryDirectory() as folder,
    ):
        for shape in SHAPES:
            measure(shape, cv2.imread(str(options.photo)), floor, Path(folder), options)


if __name__ == "__main__":
    main()
