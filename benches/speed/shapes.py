"""The rows and buffers of the grid."""

from dataclasses import dataclass

import numpy as np

# The observation's shape and type, the action's floats, and the rows that a buffer holds.
WIDTHS = {
    "17": ((17,), "float32", 6, 1_000_000),
    "48": ((48,), "float32", 12, 1_000_000),
    "376": ((376,), "float32", 17, 131_072),
    "image": ((84, 84), "uint8", 6, 49_152),
}


@dataclass(frozen=True)
class Shape:
    width: str
    envs: int

    @property
    def capacity(self) -> int:
        return WIDTHS[self.width][3] // self.envs * self.envs

    def rows(self, count: int) -> dict[str, np.ndarray]:
        """Transitions that follow one another. The reward tells what each other value must be."""
        obs_shape, dtype, actions, _ = WIDTHS[self.width]
        numbers = np.arange(count) % 100

        def spread(numbers, shape, dtype):
            column = np.empty((count, *shape), dtype)
            column.T[:] = numbers.astype(dtype)
            return column

        return {
            "obs": spread((numbers - 1) % 100, obs_shape, dtype),
            "action": spread(numbers + 1, (actions,), "float32"),
            "reward": numbers.astype("float32"),
            "next_obs": spread(numbers, obs_shape, dtype),
            "terminated": np.zeros(count, bool),
            "truncated": np.zeros(count, bool),
        }


def check(batch) -> None:
    """Assert that the values of each of the first items belong together."""
    keys = "reward", "action", "next_obs"
    reward, action, next_obs = (np.asarray(batch[key][:256]) for key in keys)
    assert (reward + 1 == action.T).all() and (reward == next_obs.T).all()
