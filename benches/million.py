"""Fills a lossless buffer with a million Atari steps, then samples, saves and restores it.

    python benches/million.py [--game breakout] [--steps 1000000] [--folder DIR]

A uniformly random policy plays. The frames are 84 x 84, grey, in stacks of 4. Each step carries a
checksum of the stacks that the env gave, with which the drawn batches are compared.
"""

import argparse
import tempfile
import zlib
from pathlib import Path

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import stepring as sr

ENVS, BATCHES = 8, 500


def checksums(obs, next_obs):
    return np.array([zlib.crc32(b, zlib.crc32(a)) for a, b in zip(obs, next_obs, strict=True)])


def filled(game, steps):
    envs = AtariVectorEnv(game, ENVS, num_threads=1, repeat_action_probability=0.25)
    envs.action_space.seed(0)
    extras = {"checksum": sr.Field((), "uint32")}
    schema = sr.Schema.from_env(envs, stack=4, pad="zero", extras=extras, compression="lossless")
    # First observations take rows too.
    buffer = sr.create(None, schema, steps + steps // 20, ENVS)
    with buffer.vector_writer(envs) as writer:
        obs = envs.reset(seed=0)[0]
        writer.reset(obs)
        while len(buffer) < steps:
            action = envs.action_space.sample()
            next_obs, *outcome, _ = envs.step(action)
            writer.step(action, next_obs, *outcome, extras={"checksum": checksums(obs, next_obs)})
            obs = next_obs
    return buffer


def check(buffer, steps):
    sampler = buffer.sampler(seed=0)
    for _ in range(BATCHES):
        batch = sampler.sample(32)
        assert np.array_equal(checksums(batch.obs, batch.next_obs), batch.checksum)
    assert len(buffer) == steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--folder", help="where to write the snapshot")
    arguments = parser.parse_args()
    buffer = filled(arguments.game, arguments.steps)
    check(buffer, len(buffer))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        buffer.save(path := Path(folder, "atari.h5"))
        restored, file_bytes = sr.load(path), path.stat().st_size
    check(restored, len(buffer))
    print(
        f"{len(buffer):,} steps of {arguments.game} take {buffer.nbytes / 1e6:,.0f} MB, their "
        f"snapshot {file_bytes / 1e6:,.0f} MB, and its copy {restored.nbytes / 1e6:,.0f}."
    )


if __name__ == "__main__":
    main()
