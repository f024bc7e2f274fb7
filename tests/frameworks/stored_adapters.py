"""The SB3 and Tianshou buffers whose pickles and files are in tests/stored/v1.

Running this file with the first release wrote them. They must never change.
"""

import gzip
import pickle
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from tasks import Corridor
from tianshou.data import Batch

import stepring as sr
import stepring.sb3
import stepring.tianshou

STORED = Path(__file__).parent.parent / "stored" / "v1"

PLACE, FRAMES = spaces.Box(0, 999, (1,)), spaces.Box(0, 255, (2, 2, 2), np.uint8)
SB3 = {
    "empty": (FRAMES, 0, {}),
    "unwritten": (PLACE, 0, {}),
    "wrapped": (PLACE, 13, {}),
    "returns": (PLACE, 8, {"n_steps": 2, "gamma": 0.5, "handle_timeout_termination": False}),
    "stacked": (FRAMES, 13, {}),
    "dict": (spaces.Dict(place=PLACE, frames=FRAMES), 7, {"frame_stack": {"frames": 2}}),
    "named": (PLACE, 7, {"name": "stored", "extra_lanes": 1, "episode_length": 2}),
}

PRIORITIES = {"alpha": 0.5, "beta": 0.7}
TIANSHOU = {
    "empty": ("VectorReplayBuffer", (20, 2), 0, {}),
    "plain": ("ReplayBuffer", (10,), 13, {}),
    "stacked": ("ReplayBuffer", (10,), 7, {"stack_num": 2, "sample_avail": True}),
    "prioritized": ("PrioritizedReplayBuffer", (10,), 13, PRIORITIES),
    "vector": ("VectorReplayBuffer", (20, 2), 7, {}),
    "prioritized-vector": ("PrioritizedVectorReplayBuffer", (20, 2), 13, PRIORITIES),
    "named": ("ReplayBuffer", (10,), 7, {"name": "stored", "extra_lanes": 1}),
}


def observe(space, places):
    if isinstance(space, spaces.Dict):
        return {key: observe(part, places) for key, part in space.items()}
    if space is PLACE:
        return places[:, None].astype(np.float32)
    return (places[:, None, None, None] + np.arange(8).reshape(2, 2, 2) // 4).astype(np.uint8)


def fill_sb3(buffer, space, times):
    """Two envs, whose episodes end after every fourth step, the second's by a time limit."""
    for time in times:
        places, done = np.array([1, 100]) + time + time // 4, np.full(2, time % 4 == 3)
        infos = [{}, {"TimeLimit.truncated": done[1]}]
        before, after = observe(space, places), observe(space, places + 1)
        buffer.add(before, after, places % 3, places / 2, done, infos)
    return buffer


def fill_tianshou(buffer, times):
    envs = np.arange(getattr(buffer, "buffer_num", 1))
    for time in times:
        places, ends = 100 * envs + time + time // 4, np.full(len(envs), time % 4 == 3)
        obs, after = ({"place": it / 2, "turn": it.astype(str)} for it in (places, places + 1))
        flags = {"terminated": ends & (envs == 0), "truncated": ends & (envs == 1)}
        steps = Batch(obs=obs, act=places % 3, rew=places / 4, obs_next=after, **flags)
        steps.info = Batch(cost=places * 2.0)
        slots = buffer.add(steps, envs)[0]
        if hasattr(buffer, "update_weight"):
            buffer.update_weight(slots, places + 1.0)
    return buffer


def store(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content, mtime=0))


def make_files(folder):
    for case, (space, steps, options) in SB3.items():
        buffer = stepring.sb3.ReplayBuffer(20, space, spaces.Discrete(3), "cpu", 2, **options)
        fill_sb3(buffer, space, range(steps))
        store(STORED / "sb3" / f"{case}.pkl.gz", pickle.dumps(buffer))
    sr.remove("stored")
    for case, (kind, sizes, steps, options) in TIANSHOU.items():
        buffer = fill_tianshou(getattr(stepring.tianshou, kind)(*sizes, **options), range(steps))
        store(STORED / "tianshou" / f"{case}.pkl.gz", pickle.dumps(buffer))
        buffer.save_hdf5(folder / "file")
        store(STORED / "tianshou" / f"{case}.hdf5.gz", (folder / "file").read_bytes())
    sr.remove("stored")
    options = {"buffer_size": 50, "policy_kwargs": {"net_arch": []}, "seed": 0}
    options |= {"replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.5}}
    model = DQN("MlpPolicy", Corridor(), replay_buffer_class=stepring.sb3.ReplayBuffer, **options)
    model.learn(8).save(folder / "model.zip")
    store(STORED / "sb3" / "model.zip.gz", (folder / "model.zip").read_bytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_files(Path(scratch))
