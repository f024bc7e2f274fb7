"""The names of LeRobot's features and our keys, in both directions."""

from __future__ import annotations

from collections.abc import Collection

#: The columns that every data set has, which say where a step is.
NUMBERING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
#: For each flag, the features that may hold it. The first is the usual one.
FLAGS = {
    "terminated": ("next.done", "next.terminated", "terminated", "done", "is_terminal"),
    "truncated": ("next.truncated", "truncated"),
}
_PARTS = {
    "obs": ("observation", "observations", "obs"),
    "action": ("action", "actions"),
    "reward": ("next.reward", "reward", "rewards"),
}


def keys_of(names: Collection[str], cameras: Collection[str]) -> dict[str, str]:
    """Our key for each feature. Dots become groups."""
    paths = {name: name.replace("/", ".") for name in names}
    for key, spellings in _PARTS.items():
        found = (it for it in spellings if any(_is_under(path, it) for path in paths.values()))
        if (theirs := next(found, None)) is not None:
            for name, path in paths.items():
                if _is_under(path, theirs):
                    paths[name] = key + path[len(theirs) :]
                elif _is_under(path, key):
                    paths[name] = f"info.{path}"
        elif key == "obs":
            # Data sets made for openpi call theirs `image`, `wrist_image` and `state`.
            paths |= {it: f"obs.{paths[it]}" for it in names if it in cameras or it == "state"}
    leaves = set(paths.values())
    keys: dict[str, str] = {}
    for name, path in paths.items():
        # A key is a field or a group, not both: beside `action`, `action.grip` is `action_grip`.
        key, *parts = path.split(".")
        for part in parts:
            key += ("_" if key.replace("/", ".") in leaves else "/") + part
        while key in keys.values():
            key += "_"
        keys[name] = key
    return keys


def name_of(key: str, is_image: bool) -> str:
    """The feature for one of our keys."""
    if key == "obs":
        return "observation.image" if is_image else "observation.state"
    top, *parts = key.split("/")
    return ".".join([_PARTS[top][0] if top in _PARTS else top, *parts])


def _is_under(path: str, group: str) -> bool:
    return path == group or path.startswith(f"{group}.")
