"""Atari frames in a lossless field, beside raw frames, sb3-extra-buffers and TorchRL.

    python benches/pixels.py [--games Pong Enduro] [--steps 100000] [--played 3000] [--folder DIR]

A uniformly random policy plays each game, and its frames are 84 x 84, grey, in stacks of 4. The
steps played are repeated to fill stepring's buffers, which cannot gain from that: a frame refers
only to a keyframe just before it. The peers are too slow to fill, so they hold the first 1,000
steps, and only their compressed frames count as their memory. Both favour them.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
import zstd
from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, ReplayBuffer

import stepring as sr

sys.path.append(str(Path(__file__).parent / "speed"))
from snapshots import seconds, write_plainly

from ours import settled
from timing import TURNS, rounds

GAMES = ["BeamRider", "Enduro", "Riverraid", "Pong", "Breakout", "Seaquest"]
GAMES += ["SpaceInvaders", "MsPacman", "Qbert", "RoadRunner", "Asterix", "Alien"]
NOISE = "random bytes"
SHAPE, STACK, BATCH, PEER_STEPS = (84, 84), 4, 32, 1000
SB3_METHODS = ["rle", "zstd3", "zstd-5"]


def play(game, steps):
    """Episodes of `steps` steps in all, each as its frames."""
    if game == NOISE:
        return [np.random.default_rng(0).integers(256, size=(steps + 1, *SHAPE), dtype=np.uint8)]
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env.action_space.seed(0)
    episodes = [[env.reset(seed=0)[0]]]
    for _ in range(steps):
        frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
        episodes[-1].append(frame)
        if terminated or truncated:
            episodes.append([env.reset()[0]])
    return [np.array(frames) for frames in episodes if len(frames) > 1]


def transitions(episodes):
    """Each step's stack, the next stack, and whether the episode ends there."""
    for frames in episodes:
        padded = np.concatenate([frames[[0] * (STACK - 1)], frames])
        for at in range(len(frames) - 1):
            yield padded[at : at + STACK], padded[at + 1 : at + 1 + STACK], at == len(frames) - 2


def filled(episodes, steps, compression):
    obs = sr.Field(SHAPE, "uint8", stack=STACK, compression=compression)
    buffer = sr.create(None, sr.Schema(obs, sr.Field((), "int64")), steps, 1)
    with buffer.writer() as writer:
        begins = True
        for stack, after, ends in itertools.islice(itertools.cycle(transitions(episodes)), steps):
            if begins:
                writer.reset(stack)
            writer.step(0, after[-1], 0.0, ends, False)
            begins = ends
    return settled(buffer)


def stepping(buffer, episodes):
    """Writes the game's next frame at each call."""
    writer, frames = buffer.writer(), itertools.cycle(np.concatenate(episodes))
    writer.reset(next(frames))
    return lambda: writer.step(0, next(frames), 0.0, False, False)


def sb3_extra(steps, method):
    """Its bytes a step and its draw, with each stack stored once."""
    space = gym.spaces.Box(0, 255, (STACK, *SHAPE), np.uint8)
    buffer = CompressedReplayBuffer(
        len(steps) + 1,
        space,
        gym.spaces.Discrete(18),
        "cpu",
        optimize_memory_usage=True,
        handle_timeout_termination=False,
        dtypes=find_buffer_dtypes(space.shape),
        compression_method=method,
    )
    for stack, after, ends in steps:
        buffer.add(stack[None], after[None], np.zeros(1), np.zeros(1), np.array([ends]), [{}])
    return statistics.mean(map(len, buffer.observations.flat)), partial(buffer.sample, BATCH)


def torchrl(steps):
    """Its bytes a step and its draw, with zstd, which is its default from Python 3.14."""

    def compress(tensor):
        coded = zstd.compress(tensor.numpy().tobytes(), 3, 1)
        return torch.frombuffer(bytearray(coded), dtype=torch.uint8)

    def decompress(coded, metadata):
        plain = bytearray(zstd.decompress(coded.numpy().tobytes()))
        return torch.frombuffer(plain, dtype=metadata["dtype"]).reshape(metadata["shape"])

    storage = CompressedListStorage(
        len(steps), compression_fn=compress, decompression_fn=decompress
    )
    buffer = ReplayBuffer(storage=storage, batch_size=BATCH)
    for stack, after, _ in steps:
        buffer.add(TensorDict({"obs": torch.tensor(stack), "next_obs": torch.tensor(after)}))
    return storage.bytes() / len(steps), buffer.sample


def by_turns(works):
    """The median microseconds a call. Turns give each the same mix of good and bad moments."""
    times = {name: [] for name in works}
    for _ in range(TURNS // 2):
        for name, work in works.items():
            times[name] += rounds(work, None, 0.05)
    return {name: statistics.median(each) for name, each in times.items()}


def snapshot(buffer, path):
    """The file's size over `nbytes`, and the time to save it over that of a plain write."""
    buffer.save(path)
    size = path.stat().st_size
    plain = partial(write_plainly, size=size)
    times = [seconds(buffer.save, path) / seconds(plain, path) for _ in range(3)]
    return {"file / nbytes": size / buffer.nbytes, "save / plain write": statistics.median(times)}


def measure(game, arguments, path):
    episodes = play(game, arguments.played)
    raw, coded = (filled(episodes, arguments.steps, codec) for codec in (None, "lossless"))
    ours = {"raw": raw, "lossless": coded}
    expected, drawn = (buffer.sampler(seed=0).sample(BATCH) for buffer in ours.values())
    assert all(np.array_equal(expected[key], drawn[key]) for key in ("obs", "next_obs"))

    sizes = {name: buffer.nbytes / len(buffer) for name, buffer in ours.items()}
    draws = {name: partial(buffer.sampler().sample, BATCH) for name, buffer in ours.items()}
    if game != NOISE:
        steps = list(itertools.islice(transitions(episodes), PEER_STEPS))
        for method in SB3_METHODS:
            sizes[method], draws[method] = sb3_extra(steps, method)
        sizes["TorchRL"], draws["TorchRL"] = torchrl(steps)
    tables = {"Bytes a step": sizes, "Microseconds for a draw of 32": by_turns(draws)}
    if game != NOISE:
        for row in tables.values():
            row["sb3-extra-buffers"] = min(row.pop(method) for method in SB3_METHODS)
    saved = snapshot(coded, path)
    writes = {name: stepping(buffer, episodes) for name, buffer in ours.items()}
    tables["Microseconds for a write"] = by_turns(writes)
    for row in tables.values():
        ratios = [("raw", "lossless") if row is sizes else ("lossless", "raw")]
        ratios += [(peer, "lossless") for peer in row if peer not in ours]
        row |= {f"{one} / {other}": row[one] / row[other] for one, other in ratios}
    for buffer in ours.values():
        buffer.close()
    return tables | {"A snapshot": saved}


def table(rows):
    """A row for each game, then the games' median and extremes, then random bytes."""
    games = {game: row for game, row in rows.items() if game != NOISE}
    columns = list(next(iter(games.values())))
    summaries = {
        name: {column: of(row[column] for row in games.values()) for column in columns}
        for name, of in {"median": statistics.median, "least": min, "most": max}.items()
    }

    def figure(value):
        return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in (games | summaries | {NOISE: rows[NOISE]}).items():
        lines.append([name, *(figure(row.get(column)) for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--steps", type=int, default=100_000, help="steps in stepring's buffers")
    parser.add_argument("--played", type=int, default=3000, help="steps played of each game")
    parser.add_argument("--folder", help="where to write snapshots")
    arguments = parser.parse_args()
    gym.register_envs(ale_py)
    # At these sizes torch is fastest on one thread.
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="sb3_extra_buffers")
    tables = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for game in [*arguments.games, NOISE]:
            print(game, file=sys.stderr)
            for title, row in measure(game, arguments, Path(folder, "pixels.h5")).items():
                tables.setdefault(title, {})[game] = row
    print(f"A random policy played. sb3-extra-buffers has the best of {', '.join(SB3_METHODS)}.")
    for title, rows in tables.items():
        print(f"\n{title}:\n\n{table(rows)}")


if __name__ == "__main__":
    main()
