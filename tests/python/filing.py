"""What the tests of files share."""

import warnings
from pathlib import Path

import h5py
import numpy as np

import stepring as sr

SAMPLES = Path(__file__).parents[1] / "files"
STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def write(path, columns, **options):
    """Write a file as people do, one dataset for each key."""
    with h5py.File(path, "w") as file:
        for key, value in columns.items():
            file.create_dataset(key, data=value, **(options if np.ndim(value) else {}))
    return path


def transitions(lengths=(4, 3, 5)):
    """Episodes that end terminated and truncated in turn. No observation occurs twice."""
    steps = sum(lengths)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    is_last = np.diff(episode, append=-1) != 0
    obs = (np.arange(steps) + 10 * episode)[:, None] + np.array([0, 0.5])
    return {
        "obs": obs.astype("f4"),
        "action": np.arange(steps) % 3,
        "reward": np.arange(steps, dtype="f4") / 2,
        "next_obs": (obs + 1).astype("f4"),
        "terminated": is_last & (episode % 2 == 0),
        "truncated": is_last & (episode % 2 == 1),
    }


def leaves(tree, prefix=""):
    """A batch or nested dict as one dict with flat keys."""
    flat = {}
    for key, value in tree.items():
        if hasattr(value, "items"):
            flat |= leaves(value, f"{prefix}{key}/")
        else:
            flat[prefix + key] = value
    return flat


def assert_holds(buffer, expected):
    held = leaves(buffer.read())
    for key, values in leaves(expected).items():
        np.testing.assert_array_equal(held[key], values, err_msg=key)


def steps_of(buffer, keys=STEP_KEYS):
    batch = buffer.read()
    return {key: batch[key] for key in keys}


def load_quietly(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sr.load(path, **options)
