"""Makes docs/top.svg: `stepring top` in a real terminal, watching real collectors.

    python scripts/picture_of_top.py

The CartPole collectors act less randomly as time passes, so their return rises. One of them is
stopped, and one is killed.
"""

import html
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym

import stepring as sr

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests/python"))

from terminal import Terminal  # noqa: E402

SECONDS = 14
CELL, LINE, MARGIN = 8.4, 18, 12
# The terminal's colours, as the emulator names them.
COLOURS = {"00cd00": "#7ec97e", "cd0000": "#f07178", "cdcd00": "#e5c07b", "00cdcd": "#56b6c2"}
COLOURS |= {"7f7f7f": "#5c6370"}


def collect(name, env_id):
    env, began = gym.make(env_id), time.monotonic()
    with sr.attach(name).writer() as writer:
        while True:
            obs, _ = env.reset()
            writer.reset(obs)
            skill, done = (time.monotonic() - began) / SECONDS / 2, False
            while not done:
                is_skilled = env_id == "CartPole-v1" and random.random() < skill
                action = int(obs[2] + obs[3] > 0) if is_skilled else env.action_space.sample()
                obs, reward, terminated, truncated, _ = env.step(action)
                writer.step(action, obs, reward, terminated, truncated)
                done = terminated or truncated


def learn(name):
    for _ in sr.attach(name).sampler().batches(256):
        time.sleep(0.002)


def svg(screen):
    width, height = screen.columns * CELL + 2 * MARGIN, screen.lines * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" '
        f'width="{width:.0f}" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" '
        'font-size="14">',
        '<rect width="100%" height="100%" rx="6" fill="#1e2127"/>',
    ]
    for y in range(screen.lines):
        cells = [(x, screen.buffer[y][x]) for x in range(screen.columns)]
        shown = [(x, cell) for x, cell in cells if cell.data.strip()]
        for (colour, bold), run in itertools.groupby(shown, lambda it: (it[1].fg, it[1].bold)):
            # Each character is placed, so that no font can shift the columns.
            places, letters = zip(*((MARGIN + x * CELL, it.data) for x, it in run), strict=True)
            parts.append(
                f'<text x="{" ".join(f"{x:.1f}" for x in places)}" y="{MARGIN + 14 + y * LINE}" '
                f'fill="{COLOURS.get(colour, "#d7dae0")}" font-weight="{700 if bold else 400}">'
                f"{html.escape(''.join(letters))}</text>"
            )
    return "\n".join([*parts, "</svg>\n"])


def start(target, *args):
    process = multiprocessing.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def main():
    collectors = []
    for name, env_id, capacity, lanes in [
        ("cartpole", "CartPole-v1", 400_000, 5),
        ("pendulum", "Pendulum-v1", 100_000, 2),
    ]:
        sr.create(name, sr.Schema.from_env(gym.make(env_id)), capacity, lanes)
        collectors += [start(collect, name, env_id) for _ in range(lanes)]
    start(learn, "cartpole")
    with Terminal("top", "--interval", "500ms", columns=104, rows=14) as terminal:
        for second in range(SECONDS):
            time.sleep(1)
            terminal.text()
            if second == SECONDS // 2:
                os.kill(collectors[1].pid, signal.SIGSTOP)
                collectors[2].kill()
        print(terminal.text())
        (ROOT / "docs/top.svg").write_text(svg(terminal.screen))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as os.environ["STEPRING_DIR"]:
        try:
            main()
        finally:
            for child in multiprocessing.active_children():
                child.kill()
