"""What a pickle of a Tianshou adapter holds. Every later release must read it."""

from __future__ import annotations

from typing import Any, TypedDict

SLOT_ARRAYS = ("ids", "unfinished", "written", "newest")


class Stored(TypedDict):
    """Plain values, arrays and Tianshou's Batch, but no class of ours."""

    version: int
    #: The steps that a lane keeps, and the lanes.
    size: int
    lanes: int
    options: dict[str, Any]
    stack_num: int
    episode_length: int | None
    #: Since version 3.
    compression: Any
    random_state: Any
    snapshot: Any
    #: Each of `SLOT_ARRAYS`.
    slots: dict[str, Any]
    columns: dict[str, Any]
    lacks_info: Any
    #: For each lane, the return, length and first slot of its open episode.
    episodes: list[tuple[Any, int, int]]
    #: Tianshou's own for priorities and envs, and what a subclass has set.
    attributes: dict[str, Any]


_FIRST_RELEASE_ATTRIBUTES = {
    *("options", "maxsize", "stack_num", "_indices", "_save_obs_next", "_save_only_last_obs"),
    *("_sample_avail", "_meta", "_random_state", "_insertion_idx", "_size", "_ep_return"),
    *("_ep_len", "_ep_start_idx", "_envs", "_name", "_episode_length", "_slots", "_returns"),
    *("_lengths", "_checked", "_starts", "_buffer", "_writer", "_sampler", "_follower"),
    "_own_lanes",
}


def from_first_release(state: dict[str, Any]) -> Stored:
    """It pickled the object's attributes."""
    slots = vars(state["_slots"])
    episodes = []
    for lane, first in enumerate(range(0, len(slots["ids"]), slots["size"])):
        count = int(slots["written"][lane])
        # It began the next episode's counts with that episode's first step.
        if count and slots["unfinished"][first + (count - 1) % slots["size"]]:
            counts = state["_returns"][lane], state["_lengths"][lane], state["_starts"][lane]
            episodes.append((counts[0], int(counts[1]), int(counts[2])))
        else:
            episodes.append((0.0, 0, first + count % slots["size"]))
    return Stored(
        version=1,
        size=slots["size"],
        lanes=slots["lanes"],
        options=state["options"],
        stack_num=state["stack_num"],
        episode_length=state["_episode_length"],
        compression=None,
        random_state=state["_random_state"],
        snapshot=state["_buffer"],
        slots={key: slots[key] for key in SLOT_ARRAYS},
        columns=dict(vars(state["_meta"])),
        lacks_info=None,
        episodes=episodes,
        attributes={key: it for key, it in state.items() if key not in _FIRST_RELEASE_ATTRIBUTES},
    )
