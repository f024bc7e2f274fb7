"""What a pickle of the SB3 adapter holds. Every later release must read it."""

from __future__ import annotations

from typing import Any, TypedDict

PUBLIC_ARGUMENTS = (
    *("observation_space", "action_space", "device", "n_envs"),
    *("handle_timeout_termination", "n_steps", "gamma"),
)


class Stored(TypedDict):
    """Plain values, arrays and spaces, but no class of ours."""

    version: int
    arguments: dict[str, Any]
    snapshot: Any
    uncounted: int
    #: What a subclass or a callback has set.
    attributes: dict[str, Any]


def from_first_release(state: dict[str, Any]) -> Stored:
    """It pickled the object's attributes."""
    envs = state["n_envs"]
    arguments = {key: state[key] for key in PUBLIC_ARGUMENTS}
    arguments |= {"buffer_size": state["buffer_size"] * envs, "name": state["_name"]}
    arguments |= {"extra_lanes": state["_lanes"] - envs, "episode_length": state["_episode_length"]}
    known = {*arguments, "obs_shape", "action_dim", "optimize_memory_usage", "_spaces", "_name"}
    known |= {"_lanes", "_episode_length", "_buffer", "_writer", "_samplers", "_stored_shapes"}
    known |= {"_sampled_shapes", "_action_shape", "_no_timeouts"}
    attributes = {key: it for key, it in state.items() if key not in known}
    return Stored(
        version=1,
        arguments=arguments,
        snapshot=state["_buffer"],
        uncounted=0,
        attributes=attributes,
    )
