"""Writes small files of many layouts into a corpus: `seeds.py importers|pickle|npz FOLDER`."""
# ruff: noqa: D103

import collections
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

Tree = dict[str, Any]

ROWS = 6
OBS = np.arange(2 * ROWS, dtype="f4").reshape(ROWS, 2)
ONES = np.ones(ROWS, "f4")
FIRST, LAST = (np.arange(ROWS) % 3 == at for at in (0, 2))
STEPS = {"obs": OBS, "action": np.arange(1, ROWS + 1), "reward": ONES}
PLURAL = dict(zip(["observations", "actions", "rewards"], STEPS.values(), strict=True))
FLAT = STEPS | {"done": LAST}
CLOSED = np.concatenate([OBS, OBS[:1]])
LED_TO = {"obs": OBS, "action": ONES * ~FIRST, "reward": ONES * ~FIRST, "discount": ONES * ~LAST}


def twice(name: str, episode: Tree) -> Tree:
    return {f"{name}{number}": episode for number in range(2)}


def in_pairs(tree: Tree) -> Tree:
    return {key: np.stack([array, array], axis=1) for key, array in tree.items()}


LAYOUTS: dict[str, Tree] = {
    "d4rl": PLURAL | {"terminals": LAST, "timeouts": LAST, "infos": {"x": ONES}},
    "successors": FLAT | {"next_obs": OBS + 2, "priority": ONES, "has_next": ~LAST},
    "types": FLAT | {"obs": {"a": np.asfortranarray(OBS), "b": OBS.astype(">i2")}, "c": 3.5},
    "strings": FLAT | {"name": np.array([b"ab"] * ROWS), "task": np.array(["é", "go"] * 3)},
    "markers": STEPS | {"episode": np.arange(ROWS) // 3, "step": np.arange(ROWS) % 3},
    "environments": FLAT | {"env_id": np.arange(ROWS) // 3, "size": 5, "ptr": 2},
    "lengths": STEPS | {"episode_lengths": np.array([2, 4])},
    "ends": {"data": STEPS, "meta": {"episode_ends": np.array([3, 6])}},
    "padded": {key: it.reshape(2, 3, -1) for key, it in STEPS.items()}
    | {"episode_lengths": np.array([3, 2])},
    "closed": {"obs": np.ones((2, 4, 1))}
    | {key: FLAT[key].reshape(2, 3) for key in ("action", "reward", "done")},
    "masked": {key: it.reshape(2, 3, -1) for key, it in STEPS.items()}
    | {"mask": np.array([[1, 1, 1], [1, 1, 0]])},
    "narrow": FLAT | {"next_obs": (OBS + 2).astype("f2").reshape(ROWS, 1, 2)},
    "vector": in_pairs(FLAT),
    "rlds": {"obs": OBS, "action": ONES * ~LAST, "reward": ONES * ~LAST, "is_last": LAST},
    "dm_env": LED_TO | {"step_type": np.arange(ROWS) % 3},
    "dreamer": LED_TO | {"is_first": FIRST, "is_last": LAST},
    "ogbench": {"observations": OBS, "actions": OBS, "terminals": LAST, "qpos": OBS, "qvel": OBS},
    "d3rlpy0": PLURAL | {"terminals": LAST, "discrete_action": True},
    "d3rlpy1": PLURAL | {"terminals": LAST, "episode_terminals": LAST},
    "d3rlpy2": {f"{key}_0": it for key, it in (PLURAL | {"terminated": True}).items()}
    | {"columns": 0, "num_episodes": 1},
    "sb3": in_pairs(PLURAL | {"dones": LAST}) | {"n_envs": 2, "pos": 2, "full": True},
    "imitation": {"obs": CLOSED, "acts": ONES[1:], "indices": np.array([2]), "terminal": LAST[1:3]},
    "episodes": twice("episode", STEPS | {"obs": CLOSED, "success": True}),
    "minari": twice("episode_", PLURAL | {"observations": CLOSED, "terminations": LAST & False}),
    "robomimic": {"data": twice("demo_", PLURAL | {"dones": LAST, "states": OBS})},
    "maniskill": twice("traj_", {"actions": OBS, "env_states": CLOSED, "terminated": LAST}),
    "robohive": twice("Trial", PLURAL | {"actions": np.append(ONES[1:], np.nan), "done": LAST}),
    "aloha": twice("episode_", {"action": OBS, "observations": {"qpos": OBS}}),
}


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, np.asanyarray(value)


def hdf5(tree: Tree, libver: str, more: Callable[[h5py.File], None] | None = None) -> bytes:
    out = io.BytesIO()
    with h5py.File(out, "w", libver=libver, meta_block_size=64) as file:
        for key, array in leaves(tree):
            file[key] = array.astype(object) if array.dtype.kind == "U" else array
        if more:
            more(file)
    return out.getvalue()


def add_chunks(file: h5py.File) -> None:
    for number, most in enumerate([(ROWS, 2), (None, 2), (None, None)]):
        file.create_dataset(f"plain{number}", data=OBS, chunks=(4, 1), maxshape=most)
        file.create_dataset(
            f"lzf{number}", data=OBS, chunks=(4, 2), maxshape=most, compression="lzf"
        )


def add_filters(file: h5py.File) -> None:
    zeros = np.zeros((ROWS, 32), "i4")
    file.create_dataset("gzip", data=zeros, chunks=(ROWS, 16), compression="gzip", shuffle=True)
    file.create_dataset("szip", data=zeros, compression="szip")
    file.create_dataset("scaled", data=STEPS["action"], scaleoffset=0)
    file.create_dataset("unwritten", (ROWS,), "f4", fillvalue=2, fletcher32=True)


def add_links(file: h5py.File) -> None:
    file["soft"], file["hard"] = h5py.SoftLink("/obs"), file["obs"]
    file["external"] = h5py.ExternalLink("other.h5", "obs")
    layout = h5py.VirtualLayout(OBS.shape, OBS.dtype)
    layout[:] = h5py.VirtualSource(".", "obs", OBS.shape)
    file.create_virtual_dataset("virtual", layout)
    file["records"] = np.zeros(ROWS, "i4,f4")
    file.attrs["size"] = ROWS


def add_attributes(file: h5py.File) -> None:
    numbers = {dtype: np.ones(2, dtype) for dtype in ("?", "i1", "u8", ">f4", "f2")}
    for episode in file.values():
        episode.attrs.update(numbers | {"task": "go", "name": np.bytes_("a"), "done": 1, "x": OBS})


def importers() -> Iterator[tuple[str, bytes]]:
    for number, (name, tree) in enumerate(LAYOUTS.items()):
        yield f"{name}.h5", hdf5(tree, "latest" if number % 3 else "earliest")
    for libver in "earliest", "latest":
        for more in add_chunks, add_filters, add_links:
            yield f"{more.__name__}-{libver}.h5", hdf5(FLAT, libver, more)
        yield f"attributes-{libver}.h5", hdf5(twice("episode", STEPS), libver, add_attributes)


class Call:
    """Pickles as a call of a function with this name, which need not be installed."""

    def __init__(self, name: str, *args: object) -> None:
        self.function, self.args = globals().setdefault(name, type(name, (), {})), args

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return self.function, self.args


def tensor(array: np.ndarray) -> Call:
    kind = Call("FloatStorage").function
    parts = [1, 1001, {}, ("storage", kind), []]
    storage = b"".join(pickle.dumps(part, 2) for part in parts) + bytes(8) + array.tobytes()
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Call("_rebuild_tensor_v2", Call("_load_from_bytes", storage), 0, array.shape, strides)


INFOS = [{"x": 1.5, "y": "a"}] * ROWS
OBJECTS: dict[str, Any] = {
    "lists": {key: it.tolist() for key, it in FLAT.items()} | {"infos": INFOS, "n": 1 << 70},
    "arrays": {key: list(it) for key, it in FLAT.items()} | {"infos": np.array(INFOS)},
    "ragged": FLAT | {"tokens": np.array([ONES[:at] for at in range(ROWS)], object), 3: None},
    "tensors": FLAT | {"obs": tensor(OBS), "task": ["go"] * ROWS},
    "empty": FLAT | {"infos": np.array([[{}, {}]] * ROWS)},
    "trajectories": [STEPS, STEPS],
    "deque": collections.deque(
        {"data": {"obs": tensor(OBS[at]), "action": at, "reward": 1.0, "done": at == 1}}
        | {"meta": {"env": at % 2, "priority": 2.0}}
        for at in range(3)
    ),
}


def pickles() -> Iterator[tuple[str, bytes]]:
    for number, (name, tree) in enumerate((LAYOUTS | OBJECTS).items()):
        yield name, pickle.dumps(tree, 3 + number % 3)


def listed(tree: Tree, prefix: str) -> bytes:
    """The form of input that `tests/hostile/targets/npz.rs` describes."""
    arrays = []
    for key, array in leaves(tree):
        np.save(out := io.BytesIO(), array)
        header, _, elements = out.getvalue()[10:].partition(b"\n")
        arrays.append(b"\n".join([f"{prefix}{key}.npy".encode(), header.rstrip(), elements]))
    return b"\n--\n".join(arrays)


def npz() -> Iterator[tuple[str, bytes]]:
    for name, tree in LAYOUTS.items():
        yield name, listed(tree, "steps.npz/")
    yield "objects", listed(FLAT | {"infos": np.array(INFOS)}, "steps.npz/")
    yield "arrays", listed(FLAT, "")
    yield "files", listed({"episode0.npz": STEPS, "episode1.npz": STEPS}, "")
    yield (
        "chunks",
        listed(dict.fromkeys(["1T1-a-b-6.npz", "1T2-b-0-6.npz"], LAYOUTS["dreamer"]), ""),
    )
    for save, width in (np.savez, 2), (np.savez_compressed, 2), (np.savez_compressed, 23_000):
        save(out := io.BytesIO(), **FLAT | {"obs": np.zeros((ROWS, width), "u1")})
        yield f"{save.__name__}-{width}", out.getvalue()


if __name__ == "__main__":
    target, folder = sys.argv[1:]
    for name, seed in {"importers": importers, "pickle": pickles, "npz": npz}[target]():
        Path(folder, f"seed-{name}").write_bytes(seed)
